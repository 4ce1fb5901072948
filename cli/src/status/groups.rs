//! `rsock status --summary`: the open connections, summed by program, path and reason.

use std::collections::BTreeMap;

use serde::Serialize;

use super::connection::Connection;
use crate::table;

/// The fields have the names of the JSON output.
#[derive(Default, Serialize)]
pub struct Group<'a> {
    pub program: &'a str,
    pub path: &'a str,
    pub reason_code: Option<&'a str>,
    /// The text of one of the connections' reasons.
    reason: Option<&'a str>,
    pub connections: u64,
    fast_bytes: u64,
    tcp_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    fast_bytes_per_second: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tcp_bytes_per_second: Option<u64>,
}

/// The groups with the most connections come first.
pub fn of(connections: &[Connection]) -> Vec<Group<'_>> {
    let mut groups = BTreeMap::new();
    let add = |sum: Option<u64>, more: Option<u64>| sum.into_iter().chain(more).reduce(u64::saturating_add);
    for row in connections {
        let (program, path, reason_code) = (&*row.program, &*row.path, row.reason_code.as_deref());
        let new = || Group { program, path, reason_code, reason: row.reason.as_deref(), ..Group::default() };
        let (group, [fast, tcp]) =
            (groups.entry((program, path, reason_code)).or_insert_with(new), row.totals());
        group.connections += 1;
        group.fast_bytes = group.fast_bytes.saturating_add(fast);
        group.tcp_bytes = group.tcp_bytes.saturating_add(tcp);
        group.fast_bytes_per_second = add(group.fast_bytes_per_second, row.fast_bytes_per_second);
        group.tcp_bytes_per_second = add(group.tcp_bytes_per_second, row.tcp_bytes_per_second);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.connections));
    groups
}

pub fn as_table(groups: &[Group], has_rates: bool) -> String {
    let line = |cells: [&str; 8]| -> Vec<String> {
        let is_shown = |(column, _): &(usize, &str)| has_rates || !(5..7).contains(column);
        cells.into_iter().enumerate().filter(is_shown).map(|(_, cell)| cell.into()).collect()
    };
    let mut rows = vec![line(["PROGRAM", "PATH", "CONNECTIONS", "FAST", "TCP", "FAST/S", "TCP/S", "REASON"])];
    for group in groups {
        let sizes = [
            Some(group.fast_bytes),
            Some(group.tcp_bytes),
            group.fast_bytes_per_second,
            group.tcp_bytes_per_second,
        ];
        let [fast, tcp, fast_rate, tcp_rate] = &sizes.map(|bytes| bytes.map_or("-".into(), table::size));
        let count = &group.connections.to_string();
        rows.push(line([
            group.program,
            group.path,
            count,
            fast,
            tcp,
            fast_rate,
            tcp_rate,
            group.reason.unwrap_or(""),
        ]));
    }
    table::render(&rows)
}
