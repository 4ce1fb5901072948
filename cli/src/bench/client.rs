//! Opens a worker's connections, and gets them onto the path that is to be measured.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use socket2::Socket;

use super::c_api::{self, RDMA_SQSIZE, SOL_RDMA};
use super::job::Job;
use super::options::BenchTransport;
use super::wire::{HELLO, REGION, START, new_socket};

/// How long a connection has to get onto a lane.
pub const LANE_LIMIT: Duration = Duration::from_secs(10);
/// Under `auto`, a reason for TCP that has stood this long is taken as the answer.
const REASON_LIMIT: Duration = Duration::from_secs(1);
/// These reasons say only that a lane has not come yet.
const PASSING_REASONS: [&str; 4] = ["not_busy", "not_paying", "meeting", "held_back"];
/// The start of the message for a connection that has found no lane. The reason's code and its text follow.
pub const STAYED_ON_TCP: &str = "the connection stayed on TCP";

/// `tcp_info`'s counts of segments with data. Unlike its byte counts, they exclude what a fast path carries.
pub fn segments_on_tcp(socket: &Socket) -> Option<Vec<u8>> {
    Some(c_api::option::<160>(socket, libc::IPPROTO_TCP, libc::TCP_INFO)?.get(152..)?.to_vec())
}

/// The code and the text of the reason why one of this process's connections is on TCP.
fn reason_for_tcp() -> Result<Option<(String, String)>> {
    let rows = crate::status::connections(Some(std::process::id()))?;
    Ok(rows.into_iter().find_map(|row| row.reason_code.zip(row.reason)))
}

pub struct Client<'a> {
    pub job: &'a Job,
    /// The transport is `auto`, and has turned out to be TCP.
    stays_on_tcp: AtomicBool,
}

impl<'a> Client<'a> {
    pub fn new(job: &'a Job) -> Self {
        Self { job, stays_on_tcp: AtomicBool::new(false) }
    }

    pub fn connect(&self, socket: Socket) -> Result<Socket> {
        if let Some(source) = self.job.source {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        socket.connect(&self.job.address.into())?;
        Ok(socket)
    }

    /// Connects, and sends the bytes that name a test.
    pub fn open(&self, greeting: &[u8]) -> Result<Socket> {
        let socket = new_socket(self.job.address, self.job.options)?;
        if greeting[0] == REGION {
            c_api::allow_region(&socket)?;
        }
        let mut socket = self.connect(socket)?;
        socket.write_all(greeting)?;
        Ok(socket)
    }

    /// Makes a connection with one round trip.
    pub fn say_hello(&self) -> Result<Socket> {
        let mut socket = self.open(&[HELLO])?;
        socket.read_exact(&mut [0])?;
        Ok(socket)
    }

    /// Opens a connection for messages of this size, and starts its test once it is on the fast path.
    pub fn start(&self, test: u8, size: u32) -> Result<Socket> {
        let socket = self.open(&[&[test][..], &size.to_be_bytes()].concat())?;
        socket.set_tcp_nodelay(true)?;
        let exchange =
            |byte| Ok((&socket).write_all(&[byte]).and_then(|()| (&socket).read_exact(&mut [0]))?);
        self.reach_fast_path(&socket, || exchange(0))?;
        exchange(START)?;
        Ok(socket)
    }

    /// Repeats an exchange on a socket until that takes the transport's path.
    pub fn reach_fast_path(&self, socket: &Socket, exchange: impl Fn() -> Result<()>) -> Result<()> {
        let (transport, start) = (self.job.transport, Instant::now());
        if transport.is_native() {
            ensure!(
                c_api::option::<4>(socket, SOL_RDMA, RDMA_SQSIZE).is_some(),
                "the connection fell back to TCP"
            );
            return Ok(());
        }
        let (is_auto, mut next_look) = (transport == BenchTransport::Auto, REASON_LIMIT);
        while transport != BenchTransport::Tcp && !self.stays_on_tcp.load(Relaxed) {
            let before = segments_on_tcp(socket);
            exchange()?;
            if segments_on_tcp(socket) == before {
                break;
            }
            let is_late = start.elapsed() > LANE_LIMIT;
            if is_auto && start.elapsed() > next_look {
                next_look += REASON_LIMIT;
                let is_final = reason_for_tcp()?.is_some_and(|(code, _)| !PASSING_REASONS.contains(&&*code));
                self.stays_on_tcp.store(is_final || is_late, Relaxed);
            } else if is_late && !is_auto {
                let reason = reason_for_tcp()?.map(|(code, text)| format!(" ({code}): {text}"));
                bail!("{STAYED_ON_TCP}{}", reason.unwrap_or_default());
            }
        }
        Ok(())
    }
}
