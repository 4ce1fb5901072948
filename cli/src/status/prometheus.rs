//! Prometheus's text format.

use std::collections::BTreeMap;

use super::connection::Connection;
use super::groups;
use super::totals::{BYTES, EVENTS, Totals};

fn labels(pairs: &[(&str, &str)]) -> String {
    let escape =
        |value: &str| value.replace('\\', r"\\").replace('"', r#"\""#).replace(char::is_control, "?");
    pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect::<Vec<_>>().join(",")
}

/// Writes the series of one name. The format allows each set of labels once, so of several the last counts.
fn family(name: &str, kind: &str, help: &str, series: impl IntoIterator<Item = (String, u64)>) -> String {
    let lines = BTreeMap::from_iter(series)
        .into_iter()
        .map(|(labels, value)| format!("{name}{{{labels}}} {value}\n"));
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{}", lines.collect::<String>())
}

/// The series by program, path and reason.
pub fn totals(connections: &[Connection], totals: &Totals) -> String {
    let series = |([program, path, reason], total): ([&str; 3], u64)| {
        (labels(&[("program", program), ("path", path), ("reason", reason)]), total)
    };
    let groups = groups::of(connections);
    let open = groups.iter().map(|group| {
        series(([group.program, group.path, group.reason_code.unwrap_or("")], group.connections))
    });
    let events = EVENTS
        .map(|(event, name, help)| family(name, "counter", help, totals.named(event.name()).map(series)));
    family("rsock_connections", "gauge", "Connections that are open.", open)
        + &family(
            "rsock_bytes_total",
            "counter",
            "Bytes sent and received, by the path that they took.",
            totals.named(BYTES).map(series),
        )
        + &events.concat()
}

/// The series of each connection.
pub fn each(connections: &[Connection]) -> String {
    // A socket that has been reset can have the addresses of a newer one, which has the higher inode.
    let mut newest = BTreeMap::new();
    for row in connections {
        let name = labels(&[
            ("pid", &row.pid.to_string()),
            ("program", &row.program),
            ("local", &row.local),
            ("peer", &row.peer),
        ]);
        let known = newest.entry(name).or_insert(row);
        *known = std::cmp::max_by_key(*known, row, |row| (row.tcp_sent.is_some(), row.inode));
    }
    let info = newest.iter().map(|(name, row)| {
        let [device, reason] = [&row.device, &row.reason_code].map(|text| text.as_deref().unwrap_or(""));
        (format!("{name},{}", labels(&[("path", &row.path), ("device", device), ("reason", reason)])), 1)
    });
    let bytes = newest.iter().flat_map(|(name, row)| {
        let counts = [
            ("fast", "received", Some(row.fast_received)),
            ("fast", "sent", Some(row.fast_sent)),
            ("tcp", "received", row.tcp_received),
            ("tcp", "sent", row.tcp_sent),
        ];
        counts.into_iter().filter_map(move |(via, direction, count)| {
            Some((format!("{name},{}", labels(&[("via", via), ("direction", direction)])), count?))
        })
    });
    family("rsock_connection_info", "gauge", "A connection's path, and the reason if that is TCP.", info)
        + &family("rsock_connection_bytes_total", "counter", "Bytes on and off the fast path.", bytes)
}
