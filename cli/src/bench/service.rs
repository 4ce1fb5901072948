//! `rsock bench --server`: takes one client at a time, and starts the workers that it asks for.

use std::fmt::Display;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};

use super::c_api::cpu_seconds;
use super::child::Worker;
use super::control::{Channel, GREETING, Request, SILENCE, Versions};
use super::job::{Event, Job, Task};
use super::options::{BenchTransport, SocketOptions};
use super::usage::Usage;

/// How long a new connection has to greet the server.
const GREETING_LIMIT: Duration = Duration::from_secs(2);
/// This many connections may be waiting to be greeted or refused. Further ones are closed.
const MOST_CALLERS: usize = 64;

pub struct Service {
    listener: TcpListener,
    /// The port on which workers listen, or 0 for any.
    data_port: u16,
    is_logging: bool,
    /// The client that is being served.
    client: Mutex<Option<SocketAddr>>,
}

/// A worker, and what the log will say of it.
struct Running {
    worker: Worker,
    transport: BenchTransport,
    start: Instant,
    seconds: f64,
}

impl Service {
    pub fn new(listener: TcpListener, data_port: u16, is_logging: bool) -> Self {
        Self { listener, data_port, is_logging, client: Mutex::new(None) }
    }

    fn log(&self, client: SocketAddr, text: impl Display) {
        if self.is_logging {
            let _ = writeln!(std::io::stderr(), "rsock: {}: {text}", client.ip().to_canonical());
        }
    }

    /// Serves until it is stopped. With `is_once`, it returns after its first client.
    pub fn run(&self, is_once: bool) {
        thread::scope(|scope| {
            let mut callers = Vec::<thread::ScopedJoinHandle<()>>::new();
            loop {
                callers.retain(|caller| !caller.is_finished());
                match self.listener.accept() {
                    Ok((stream, client)) if callers.len() < MOST_CALLERS => {
                        callers.push(scope.spawn(move || match self.take_call(stream, client, is_once) {
                            Ok(()) => self.log(client, "done"),
                            Err(error) => self.log(client, format!("{error:#}")),
                        }))
                    }
                    Ok(_) => {}
                    // The listener has been shut down.
                    Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return,
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        });
    }

    fn take_call(&self, stream: TcpStream, client: SocketAddr, is_once: bool) -> Result<()> {
        let mut channel = Channel::new(stream)?;
        channel.stream().set_read_timeout(Some(GREETING_LIMIT))?;
        let refusal = if channel.read_line()?.as_deref() == Some(GREETING) {
            let other =
                *self.client.lock().map_err(|_| anyhow!("a session has panicked"))?.get_or_insert(client);
            (other != client).then(|| format!("busy with {}", other.ip().to_canonical()))
        } else {
            Some(format!("this is {GREETING}; both hosts need the same release of rsock"))
        };
        if let Some(refusal) = refusal {
            channel.answer(Err::<(), _>(anyhow!("{refusal}")))?;
            bail!("refused: {refusal}");
        }
        let result = self.serve(&mut channel, client);
        // The client takes the end of the connection to mean that the server is free.
        if is_once {
            rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Read)?;
        } else if let Ok(mut current) = self.client.lock() {
            *current = None;
        }
        result
    }

    fn serve(&self, channel: &mut Channel, client: SocketAddr) -> Result<()> {
        channel.stream().set_read_timeout(Some(SILENCE))?;
        channel.answer(Ok(Versions::here()))?;
        let (mut running, mut idle_since) = (None::<Running>, Instant::now());
        while let Some(line) = channel.read_line()? {
            let is_late = |running: &Running| running.start.elapsed().as_secs_f64() > running.seconds;
            ensure!(
                !running.as_ref().map_or(idle_since.elapsed() > SILENCE, is_late),
                "it has overrun its time"
            );
            match serde_json::from_str(&line).map_err(|_| anyhow!("it has sent a bad request"))? {
                Request::Start { transport, options, has_datagrams, seconds } => {
                    drop(running.take());
                    let started =
                        self.start(channel.stream().local_addr()?, transport, options, has_datagrams);
                    let started = started
                        .inspect_err(|error| self.log(client, format!("{}: {error:#}", transport.name())));
                    channel.answer(started.map(|(worker, port)| {
                        running = Some(Running { worker, transport, start: Instant::now(), seconds });
                        port
                    }))?;
                    idle_since = Instant::now();
                }
                Request::Usage => {
                    channel.answer(Ok(running.as_ref().map(|running| Usage::of(running.worker.pid()))))?
                }
                Request::Ping => channel.answer(Ok(()))?,
                Request::Stop => {
                    if let Some(Running { worker, transport, start, .. }) = running.take() {
                        let (seconds, cpu) = (start.elapsed().as_secs_f64(), cpu_seconds(worker.pid()));
                        self.log(
                            client,
                            format!("{} ran for {seconds:.1} s, on {cpu:.1} s of CPU", transport.name()),
                        );
                        idle_since = Instant::now();
                    }
                    channel.answer(Ok(()))?;
                }
            }
        }
        ensure!(running.is_none(), "it has hung up in a run");
        Ok(())
    }

    fn start(
        &self,
        local: SocketAddr,
        transport: BenchTransport,
        options: SocketOptions,
        has_datagrams: bool,
    ) -> Result<(Worker, u16)> {
        let mut address = local;
        address.set_ip(local.ip().to_canonical());
        address.set_port(self.data_port);
        let mut worker = Worker::start(&Job {
            transport,
            address,
            source: None,
            options,
            task: Task::Serve { has_datagrams },
        })?;
        match worker.next(SILENCE)? {
            Some(Event::Listening(port)) => Ok((worker, port)),
            _ => bail!("the worker has not started"),
        }
    }
}
