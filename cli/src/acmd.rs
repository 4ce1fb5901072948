//! `rsock acmd`: the address service, for ibacm's clients. Each client has a thread, so none can delay another.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rsock::config::read_text;
use rsock::resolve::{self, Audience, Hosts, Infiniband, Roce, Service};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::config::Flags;
use crate::signals::Signals;

const MAX_CLIENTS: usize = 8192;
const MAX_CLIENTS_PER_USER: usize = 2048;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where ib_acme and `rsock route --socket` connect
    #[arg(long, value_name = "PATH", default_value = resolve::DEFAULT_SOCKET)]
    socket: PathBuf,
    /// Also serve librdmacm, which looks at /run/ibacm.sock. It gets InfiniBand paths only, and its programs get
    /// SIGPIPE if the daemon stops
    #[arg(long, value_name = "PATH")]
    librdmacm_socket: Option<PathBuf>,
    /// Names for this host's endpoints [default: /etc/rdma/ibacm_addr.cfg]
    #[arg(long, short = 'A', value_name = "FILE")]
    address_file: Option<PathBuf>,
    /// The GIDs of other hosts [default: /etc/rdma/ibacm_hosts.data]
    #[arg(long, value_name = "FILE")]
    hosts_file: Option<PathBuf>,
}

/// The default file need not exist.
fn load<T>(named: Option<&Path>, default: &str, parse: fn(&str) -> (T, Vec<usize>)) -> Result<T> {
    let path = named.unwrap_or(default.as_ref());
    let text = match read_text(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => String::new(),
        text => text.with_context(|| format!("cannot read {path:?}"))?,
    };
    let (parsed, skipped) = parse(&text);
    skipped
        .iter()
        .for_each(|line| eprintln!("rsock: {path:?}, line {line}: skipped, since it makes no sense"));
    Ok(parsed)
}

/// A socket's name, which is removed when this is dropped.
struct Name(PathBuf);

impl Drop for Name {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn listen(path: &Path) -> Result<(UnixListener, Name)> {
    if let Ok(file) = fs::symlink_metadata(path) {
        ensure!(file.file_type().is_socket(), "{path:?} exists, and is not a socket");
        match UnixStream::connect(path) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            _ => bail!("another daemon has {path:?}"),
        }
    }
    let bound =
        (UnixListener::bind(path).with_context(|| format!("cannot listen on {path:?}"))?, Name(path.into()));
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(bound)
}

/// One client's place, counted by user.
struct Place(Arc<Mutex<HashMap<u32, usize>>>, u32);

impl Place {
    fn take(clients: &Arc<Mutex<HashMap<u32, usize>>>, client: &UnixStream) -> Option<Self> {
        let user = rustix::net::sockopt::socket_peercred(client).ok()?.uid.as_raw();
        let mut counts = clients.lock().unwrap_or_else(PoisonError::into_inner);
        counts.retain(|_, count| *count > 0);
        let has_room = counts.values().sum::<usize>() < MAX_CLIENTS;
        *Some(counts.entry(user).or_default())
            .filter(|count| has_room && **count < MAX_CLIENTS_PER_USER)? += 1;
        Some(Self(clients.clone(), user))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(self.1).and_modify(|count| *count -= 1);
    }
}

fn serve(listener: &UnixListener, service: &Arc<Service>, audience: Audience) {
    let clients = Arc::default();
    for client in listener.incoming() {
        let Ok(client) = client else {
            std::thread::sleep(Duration::from_millis(50));
            continue;
        };
        if let Some(place) = Place::take(&clients, &client) {
            let service = service.clone();
            let _ = std::thread::Builder::new()
                .stack_size(512 << 10)
                .spawn(move || drop((resolve::serve_client(&service, &client, audience), place)));
        }
    }
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let signals = Signals::block([libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let names = load(arguments.address_file.as_deref(), resolve::ADDRESS_FILE, resolve::parse_address_file)?;
    let hosts = load(arguments.hosts_file.as_deref(), resolve::HOSTS_FILE, Hosts::parse)?;
    let roce = Roce::new(&Flags::default().settings()?.for_program("rsock"));
    let service = Arc::new(
        Service::new(vec![Box::new(hosts), Box::new(roce), Box::new(Infiniband)], names)
            .context("cannot follow the network")?,
    );
    let mut bound = Vec::new();
    for (path, audience) in [(arguments.socket, Audience::Tools)]
        .into_iter()
        .chain(arguments.librdmacm_socket.map(|path| (path, Audience::Librdmacm)))
    {
        let ((listener, name), service) = (listen(&path)?, service.clone());
        bound.push(name);
        std::thread::spawn(move || serve(&listener, &service, audience));
    }
    eprintln!("rsock: serving {} endpoints on {:?}", service.endpoints().len(), bound[0].0);
    signals.wait();
    Ok(ExitCode::SUCCESS)
}
