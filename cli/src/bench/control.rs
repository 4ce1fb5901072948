//! The control connection. The client sends "rsock-bench 1 TRANSPORT", and the server answers "port N" or
//! "error TEXT". The server's worker lives until the client hangs up.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;

use super::options::{BenchTransport, MAX_SECONDS};
use super::worker;

const REQUEST_PREFIX: &str = "rsock-bench 1 ";
const MAX_LINE: u64 = 512;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const SESSION_TIMEOUT: Duration = Duration::from_secs(5 * MAX_SECONDS as u64);

fn read_line(from: impl Read) -> Result<String> {
    let mut line = String::new();
    BufReader::new(from.take(MAX_LINE)).read_line(&mut line)?;
    Ok(line.trim_end().to_owned())
}

/// Returns the session, which must stay open, and where the server's worker listens.
pub fn request(mut server: SocketAddr, transport: BenchTransport) -> Result<(TcpStream, SocketAddr)> {
    let mut session = TcpStream::connect_timeout(&server, ANSWER_TIMEOUT)
        .with_context(|| format!("cannot reach `rsock bench --server` at {server}"))?;
    session.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    session.write_all(format!("{REQUEST_PREFIX}{}\n", transport.name()).as_bytes())?;
    let answer = read_line(&session).context("no answer from the server")?;
    match answer.strip_prefix("port ").and_then(|port| port.parse().ok()) {
        Some(port) => server.set_port(port),
        None => bail!("the server says {:?}", answer.strip_prefix("error ").unwrap_or(&answer)),
    }
    Ok((session, server))
}

pub fn serve(listener: &TcpListener, sessions: usize) {
    for mut session in listener.incoming().take(sessions).flatten() {
        match start_worker(&session) {
            Ok((mut worker, port)) => {
                let _ = writeln!(session, "port {port}")
                    .and_then(|()| session.set_read_timeout(Some(SESSION_TIMEOUT)))
                    .and_then(|()| session.read(&mut [0]));
                let _ = worker.kill().and_then(|()| worker.wait());
            }
            Err(error) => _ = writeln!(session, "error {error:#}"),
        }
    }
}

fn start_worker(session: &TcpStream) -> Result<(Child, u16)> {
    session.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    let request = read_line(session)?;
    let name = request.strip_prefix(REQUEST_PREFIX).context("this is rsock-bench 1")?;
    let transport = BenchTransport::from_str(name, false).map_err(|_| anyhow!("unknown transport"))?;
    let mut address = session.local_addr()?;
    address.set_ip(address.ip().to_canonical());
    address.set_port(0);
    // The worker ends when its standard input does, even if this process is killed.
    let mut child = transport
        .worker(address)?
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    match child.stdout.as_mut().and_then(|output| read_line(output).ok()?.parse().ok()) {
        Some(port) => Ok((child, port)),
        None => bail!("{}", worker::failure_message(&child.wait_with_output()?)),
    }
}
