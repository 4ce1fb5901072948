//! A client's time with a server. It starts a pair of workers for each run, and watches over them.

use std::net::{IpAddr, Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};

use super::case::{Case, Test};
use super::child::Worker;
use super::client::LANE_LIMIT;
use super::control::{Channel, GREETING, HEARTBEAT, Request, UsageAnswer, Versions};
use super::figures::{Interval, Run};
use super::job::{Check, Event, Job, Task, Timing};
use super::options::{BenchTransport, SocketOptions};
use super::usage::Usage;

/// How long a TCP port has to answer. The connection manager gets three times that.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// A case or check that takes this much longer than it should has hung.
const OVERRUN: Duration = Duration::from_secs(120);

/// What a measurement has found so far.
pub enum Progress {
    Interval(Case, Interval),
    Run(Case, Box<Run>),
}

pub struct Session {
    channel: Channel,
    pub server: SocketAddr,
    pub server_versions: Versions,
    source: Option<IpAddr>,
    options: SocketOptions,
    /// The control connection has failed, so it can no longer be told which answer belongs to which request.
    is_broken: bool,
}

impl Session {
    pub fn open(server: SocketAddr, source: Option<IpAddr>, options: SocketOptions) -> Result<Self> {
        let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
        if let Some(source) = source {
            socket
                .bind(&SocketAddr::new(source, 0).into())
                .with_context(|| format!("cannot connect from {source}"))?;
        }
        let connected = socket.connect_timeout(&server.into(), CONNECT_LIMIT);
        connected.with_context(|| {
            format!("cannot reach `rsock bench --server` on TCP port {} of {}", server.port(), server.ip())
        })?;
        let mut channel = Channel::new(socket.into())?;
        Ok(Self {
            server_versions: channel.ask(GREETING)?,
            channel,
            server,
            source,
            options,
            is_broken: false,
        })
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        ensure!(!self.is_broken, "the server has been lost");
        let answer = self.channel.ask(&serde_json::to_string(request)?);
        self.is_broken =
            answer.as_ref().is_err_and(|error| !error.to_string().starts_with("the server says"));
        answer.map_err(|error| if self.is_broken { error.context("the server has been lost") } else { error })
    }

    /// Runs a task whose `steps` each take this many `seconds`, and passes on what its worker reports.
    fn run(
        &mut self,
        (transport, task): (BenchTransport, Task),
        (steps, seconds): (usize, f64),
        mut handle: impl FnMut(&mut Self, &Worker, Event) -> Result<()>,
    ) -> Result<()> {
        let step_limit = Duration::from_secs_f64(seconds) + LANE_LIMIT + OVERRUN;
        let has_datagrams =
            matches!(&task, Task::Measure(cases, _) if cases.iter().any(|case| case.test == Test::Datagram));
        let (options, seconds) = (self.options, (steps + 1) as f64 * step_limit.as_secs_f64());
        let mut address = self.server;
        address.set_port(self.ask(&Request::Start { transport, options, has_datagrams, seconds })?);
        let job = Job { transport, address, source: self.source, options, task };
        let mut watch = || {
            let (mut worker, mut is_connected, mut last_ping) = (Worker::start(&job)?, false, Instant::now());
            let mut deadline = Instant::now() + CONNECT_LIMIT * if transport.is_native() { 3 } else { 1 };
            loop {
                match worker.next(HEARTBEAT)? {
                    Some(Event::Done) => return Ok(()),
                    Some(event) => {
                        if matches!(event, Event::Connected | Event::Measured(_)) {
                            (is_connected, deadline) = (true, Instant::now() + step_limit);
                        }
                        handle(self, &worker, event)?;
                    }
                    None if Instant::now() < deadline => {}
                    None if is_connected => bail!("the traffic has stalled"),
                    None if transport.is_native() => {
                        bail!(
                            "no answer over RDMA from port {} of {}; RoCE needs UDP port 4791",
                            address.port(),
                            address.ip()
                        )
                    }
                    None => bail!(
                        "no answer from TCP port {} of {}; open it in the firewall",
                        address.port(),
                        address.ip()
                    ),
                }
                if last_ping.elapsed() >= HEARTBEAT {
                    self.ask::<()>(&Request::Ping)?;
                    last_ping = Instant::now();
                }
            }
        };
        let result = watch();
        result.and(self.ask(&Request::Stop))
    }

    pub fn check(&mut self, transport: BenchTransport, check: Check, seconds: f64) -> Result<()> {
        self.run((transport, Task::Check(check, seconds)), (1, seconds), |_, _, _| Ok(()))
    }

    /// Makes one run of each case. What it has reported stands, even if it then fails.
    pub fn measure(
        &mut self,
        transport: BenchTransport,
        cases: &[Case],
        timing: Timing,
        mut report: impl FnMut(Progress),
    ) -> Result<()> {
        let (mut index, mut intervals, mut usages) = (0, Vec::new(), Vec::new());
        let task = (transport, Task::Measure(cases.to_vec(), timing));
        self.run(task, (cases.len(), timing.warm_up + timing.seconds), |session, worker, event| {
            match event {
                Event::Began | Event::Ended => {
                    let here = Usage::of(worker.pid());
                    usages.push([
                        here,
                        session.ask::<UsageAnswer>(&Request::Usage)?.context("the server has no worker")?,
                    ]);
                }
                Event::Interval(interval) => {
                    intervals.push(interval);
                    report(Progress::Interval(cases[index], interval));
                }
                Event::Measured(mut run) => {
                    if let (Some([client, server]), Some(before)) = (usages.pop(), usages.pop()) {
                        (run.client, run.server) = (client.since(&before[0]), server.since(&before[1]));
                    }
                    run.intervals = std::mem::take(&mut intervals);
                    report(Progress::Run(cases[index], run));
                    index += 1;
                }
                _ => {}
            }
            Ok(())
        })
    }
}

/// Waits until the server is free for the next client.
impl Drop for Session {
    fn drop(&mut self) {
        if !self.is_broken && self.channel.stream().shutdown(Shutdown::Write).is_ok() {
            let _ = self.channel.read_line();
        }
    }
}
