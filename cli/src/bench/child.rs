//! A worker as its parent sees it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::client::STAYED_ON_TCP;
use super::job::{Event, Job};

/// Dropping it ends the process.
pub struct Worker {
    child: Child,
    events: Receiver<Event>,
    /// This gives the first line that the library has written to standard error, where it explains a failure.
    first_warning: Option<JoinHandle<Option<String>>>,
}

impl Worker {
    pub fn start(job: &Job) -> Result<Self> {
        let mut command = job.transport.command()?;
        command.args(["bench-worker", &serde_json::to_string(job)?]);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (output, errors) =
            child.stdout.take().zip(child.stderr.take()).context("the worker has no pipes")?;
        let (sender, events) = mpsc::channel();
        thread::spawn(move || {
            let lines = BufReader::new(output).lines().map_while(Result::ok);
            lines.flat_map(|line| serde_json::from_str(&line)).try_for_each(|event| sender.send(event))
        });
        let is_logging = std::env::var_os("RSOCK_LOG").is_some();
        let first_warning = thread::spawn(move || {
            let show = |line: &String| drop(is_logging.then(|| writeln!(std::io::stderr(), "{line}")));
            BufReader::new(errors)
                .lines()
                .map_while(Result::ok)
                .inspect(show)
                .filter(|line| line.starts_with("rsock"))
                .reduce(|first, _| first)
                .filter(|_| !is_logging)
        });
        Ok(Self { child, events, first_warning: Some(first_warning) })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the worker's next event, or `None` if it has none in this time. A failure of its own is an error.
    pub fn next(&mut self, time: Duration) -> Result<Option<Event>> {
        let text = match self.events.recv_timeout(time) {
            Ok(Event::Failed(text)) => text,
            Ok(event) => return Ok(Some(event)),
            Err(RecvTimeoutError::Timeout) => return Ok(None),
            Err(RecvTimeoutError::Disconnected) => format!("the worker ended with {}", self.child.wait()?),
        };
        let _ = self.child.kill();
        let warning = self.first_warning.take().and_then(|thread| thread.join().ok()?);
        Err(match warning.as_deref().and_then(|line| line.split_once(": ")) {
            Some((_, warning)) if !text.starts_with(STAYED_ON_TCP) => anyhow!("{text} ({warning})"),
            _ => anyhow!(text),
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
