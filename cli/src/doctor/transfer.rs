//! Tries a short transfer, and names what stands in its way.

use std::net::SocketAddr;

use super::findings::{Findings, Level};
use crate::bench::{self, BenchTransport, STAYED_ON_TCP};

const SAME_KEY: &str = "give both hosts the same key: compare `rsock key` on each";
const OPEN_PORTS: &str = "let that host open TCP connections to this one; to narrow that down to a few ports, set control_ports on both";
const CHECK_FABRIC: &str = "check that RDMA works between the hosts, as with rping; RoCE needs UDP port 4791";

/// What to do about each reason for which a lane to another host may fail.
const FIXES: [(&str, &str); 14] = [
    ("no_key", SAME_KEY),
    ("failed_proof", SAME_KEY),
    ("not_on_link", "add that host's subnet to rdma_subnets, on both hosts"),
    ("peer_has_no_rsock", OPEN_PORTS),
    ("control_blocked", OPEN_PORTS),
    ("meeting", OPEN_PORTS),
    ("translated", "connect by an address that no NAT or proxy rewrites"),
    ("peer_declined", "run `rsock doctor` on that host"),
    ("no_route", "give the hosts' RDMA interfaces addresses in one subnet, or routes to each other"),
    ("no_answer", CHECK_FABRIC),
    ("unreliable", CHECK_FABRIC),
    ("path_mtu", "set the same MTU on every host and switch, or write a rule with a lower mtu"),
    ("protected", "to send this traffic over RDMA unencrypted, write a rule with bypass_protection = true"),
    ("out_of_memory", "raise ulimit -l"),
];

impl Findings {
    pub fn transfer(&mut self, transport: BenchTransport, server: SocketAddr, is_local: bool) -> bool {
        let topic = &format!("{} to {}", transport.name(), server.ip());
        let error = match bench::try_out(transport, server, is_local) {
            Ok(figures) => {
                self.ok(topic, format!("{:.0} round trips/s, {:.1} Gb/s", figures[0], figures[1]));
                return true;
            }
            Err(error) => format!("{error:#}"),
        };
        let place = if is_local { "--local " } else { "" };
        let again = format!(
            "for the reason: RSOCK_LOG=1 rsock bench {place}{} --transport {}",
            server.ip(),
            transport.name()
        );
        let known = FIXES
            .iter()
            .find(|(code, _)| !is_local && error.starts_with(&format!("{STAYED_ON_TCP} ({code})")));
        let fix = match (transport, known) {
            _ if error.contains("busy with") => "try again once that client has finished".into(),
            (BenchTransport::Tcp, _) if error.starts_with("no answer from TCP port") => {
                "on that host, let TCP in to that port, or choose another with --data-port".into()
            }
            (BenchTransport::Tcp, _) if !is_local => {
                format!("on that host: rsock bench --server --port {}", server.port())
            }
            (BenchTransport::Shm, _) => format!("sudo modprobe tcp_diag; {again}"),
            (_, Some((_, fix))) => (*fix).into(),
            _ => again,
        };
        // A native connection needs an address that is on the RDMA interface, and nothing uses one unasked.
        let is_optional = !is_local && matches!(transport, BenchTransport::Rsocket | BenchTransport::Sdp);
        if is_optional && self.is_ok(&format!("rdma to {}", server.ip())) {
            self.add(
                Level::Note,
                topic,
                error,
                "name the host by the address of its RDMA interface, if you use this transport",
            );
        } else {
            self.add(Level::Fail, topic, error, fix);
        }
        false
    }
}
