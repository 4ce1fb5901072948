//! Finds out which path a case's bytes have taken, by the kernel's counts and the library's.

use anyhow::{Context, Result};
use rsock::Route;
use socket2::Socket;

use super::c_api::{RDMA_ROUTE, RSOCK_WINDOW, SOL_RDMA, option};
use super::case::Test;
use super::client::{Client, segments_on_tcp};
use super::figures::Path;
use super::load::Load;
use super::options::BenchTransport;
use super::usage::snmp_counter;
use crate::status::{self, Connection};

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The rows of `rsock status` for these sockets.
fn rows(transport: BenchTransport, sockets: &[&Socket]) -> Result<Vec<Connection>> {
    if matches!(transport, BenchTransport::Tcp | BenchTransport::Stock) || sockets.is_empty() {
        return Ok(Vec::new());
    }
    let inodes: Vec<_> = sockets.iter().flat_map(rustix::fs::fstat).map(|status| status.st_ino).collect();
    Ok(status::connections(Some(std::process::id()))?
        .into_iter()
        .filter(|row| inodes.contains(&row.inode))
        .collect())
}

fn totals(rows: &[Connection]) -> [u64; 2] {
    [0, 1].map(|path| rows.iter().map(|row| row.totals()[path]).sum())
}

fn sent_by_udp(client: &Client) -> Result<u64> {
    let over_v6 = || {
        let text = std::fs::read_to_string("/proc/net/snmp6").ok()?;
        text.lines().find_map(|line| line.strip_prefix("Udp6OutDatagrams")?.trim().parse().ok())
    };
    let count = if client.job.address.is_ipv6() { over_v6() } else { snmp_counter("Udp", "OutDatagrams") };
    count.context("cannot read the kernel's count of datagrams")
}

/// The counts from before a measurement.
pub struct Before {
    bytes: [u64; 2],
    sent_by_udp: u64,
}

impl Before {
    pub fn take(client: &Client, loads: &[Load]) -> Result<Self> {
        let sockets: Vec<_> = loads.iter().filter_map(Load::socket).collect();
        Ok(Self { bytes: totals(&rows(client.job.transport, &sockets)?), sent_by_udp: sent_by_udp(client)? })
    }

    pub fn path(self, client: &Client, test: Test, loads: &[Load], operations: u64) -> Result<Path> {
        let transport = client.job.transport;
        let named = |name: &str, fast_share| Path { name: name.into(), fast_share, ..Path::default() };
        if test == Test::Datagram {
            let share =
                1.0 - ((sent_by_udp(client)? - self.sent_by_udp) as f64 / operations.max(1) as f64).min(1.0);
            return Ok(if transport.is_native() && share > 0.0 {
                named(transport.name(), share)
            } else {
                named("udp", 0.0)
            });
        }
        let one_more = (test == Test::Connect).then(|| client.say_hello()).transpose()?;
        let sockets: Vec<_> = loads.iter().filter_map(Load::socket).chain(&one_more).collect();
        let rows = rows(transport, &sockets)?;
        let [fast, tcp] = [0, 1].map(|path| totals(&rows)[path].saturating_sub(self.bytes[path]));
        let fast_row = rows.iter().find(|row| row.path != "tcp");
        let mut path = match (transport, fast_row) {
            (BenchTransport::Tcp, _) => named("tcp", 0.0),
            _ if transport.is_native() => named(transport.name(), 1.0),
            _ if one_more.as_ref().and_then(segments_on_tcp).is_some_and(|counts| counts != [0; 8]) => {
                Path { reason: Some("a connection this short gets no lane".into()), ..named("tcp", 0.0) }
            }
            (_, Some(row)) if fast > 0 => named(&row.path, fast as f64 / (fast + tcp) as f64),
            _ => named("tcp", 0.0),
        };
        path.reason = path.reason.or(rows.iter().find_map(|row| row.reason.clone()));
        path.device = fast_row.and_then(|row| row.device.clone());
        add_facts(&mut path, sockets[0]);
        Ok(path)
    }
}

fn add_facts(path: &mut Path, socket: &Socket) {
    if path.is_rdma() {
        let route = option::<144>(socket, SOL_RDMA, RDMA_ROUTE).and_then(|bytes| Route::parse(&bytes).ok());
        let first = route.as_ref().and_then(|route| route.0.first());
        path.mtu = first.and_then(|first| first.mtu_bytes());
        path.traffic_class = first.map(|first| first.traffic_class);
        path.window_bytes =
            option::<4>(socket, SOL_RDMA, RSOCK_WINDOW).and_then(|bytes| number(&bytes, 0)).map(u64::from);
    } else if let (Some(info), "tcp") =
        (option::<104>(socket, libc::IPPROTO_TCP, libc::TCP_INFO), &*path.name)
    {
        let field = |offset| number(&info, offset);
        let segments = field(std::mem::offset_of!(libc::tcp_info, tcpi_snd_cwnd));
        let segment_size = field(std::mem::offset_of!(libc::tcp_info, tcpi_snd_mss));
        let is_v6 = socket.local_addr().is_ok_and(|local| local.is_ipv6());
        path.mtu = field(std::mem::offset_of!(libc::tcp_info, tcpi_pmtu));
        path.traffic_class =
            if is_v6 { socket.tclass_v6() } else { socket.tos_v4() }.ok().map(|class| class as u8);
        path.window_bytes =
            segments.zip(segment_size).map(|(count, size)| u64::from(count) * u64::from(size));
    }
}
