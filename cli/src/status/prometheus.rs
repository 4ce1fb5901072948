//! Prometheus's text format.

use super::connection::Connection;

fn labels(pairs: &[(&str, &str)]) -> String {
    let escape =
        |value: &str| value.replace('\\', r"\\").replace('"', r#"\""#).replace(char::is_control, "?");
    pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect::<Vec<_>>().join(",")
}

pub fn render(connections: &[Connection]) -> String {
    let mut info = String::from(
        "# HELP rsock_connection_info A connection's path, and the reason if that is TCP.\n# TYPE rsock_connection_info gauge\n",
    );
    let mut bytes = String::from(
        "# HELP rsock_connection_bytes_total Bytes on and off the fast path.\n# TYPE rsock_connection_bytes_total counter\n",
    );
    for row in connections {
        let name = labels(&[
            ("pid", &row.pid.to_string()),
            ("program", &row.program),
            ("local", &row.local),
            ("peer", &row.peer),
        ]);
        let [device, reason] = [&row.device, &row.reason_code].map(|text| text.as_deref().unwrap_or(""));
        info += &format!(
            "rsock_connection_info{{{name},{}}} 1\n",
            labels(&[("path", &row.path), ("device", device), ("reason", reason)])
        );
        let counts = [
            ("fast", [Some(row.fast_received), Some(row.fast_sent)]),
            ("tcp", [row.tcp_received, row.tcp_sent]),
        ];
        for (via, counts) in counts {
            for (direction, count) in ["received", "sent"]
                .into_iter()
                .zip(counts)
                .filter_map(|(direction, count)| Some((direction, count?)))
            {
                bytes += &format!(
                    "rsock_connection_bytes_total{{{name},{}}} {count}\n",
                    labels(&[("via", via), ("direction", direction)])
                );
            }
        }
    }
    info + &bytes
}
