//! `rsock acmd`: the address service, for ibacm's clients. Each client has a thread, so none can delay another.

mod socket;

use std::collections::HashMap;
use std::io::{ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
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

/// Prints a line. Unlike `eprintln`, it does not panic once the terminal has hung up.
fn log(text: &str) {
    let _ = writeln!(std::io::stderr(), "rsock: {text}");
}

/// Reads and parses the named file, or else the default one, which need not exist.
fn load<T>(
    named: Option<&Path>,
    (default, form): (&str, &str),
    parse: fn(&str) -> (T, Vec<usize>),
) -> Result<T> {
    let path = named.unwrap_or(default.as_ref());
    let text = match read_text(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => String::new(),
        text => text.with_context(|| format!("cannot read {path:?}"))?,
    };
    let (parsed, skipped) = parse(&text);
    for line in skipped {
        log(&format!("{path:?}, line {line}: skipped, since it does not have the form `{form}`"));
    }
    Ok(parsed)
}

/// Counts one client against its user's limit, until it is dropped.
struct ClientSlot(Arc<Mutex<HashMap<u32, usize>>>, u32);

impl ClientSlot {
    fn take(clients: &Arc<Mutex<HashMap<u32, usize>>>, client: &UnixStream) -> Option<Self> {
        let user = rustix::net::sockopt::socket_peercred(client).ok()?.uid.as_raw();
        let mut counts = clients.lock().unwrap_or_else(PoisonError::into_inner);
        counts.retain(|_, count| *count > 0);
        let has_room = counts.values().sum::<usize>() < MAX_CLIENTS;
        let count = counts.entry(user).or_default();
        if !has_room || *count >= MAX_CLIENTS_PER_USER {
            return None;
        }
        *count += 1;
        Some(Self(clients.clone(), user))
    }
}

impl Drop for ClientSlot {
    fn drop(&mut self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(self.1).and_modify(|count| *count -= 1);
    }
}

/// The service that new clients get. SIGHUP replaces it.
type Current = Mutex<Arc<Service>>;

fn serve(listener: &UnixListener, file: socket::FileId, current: &Current, audience: Audience) {
    let clients = Arc::default();
    for client in listener.incoming() {
        let Ok(client) = client else {
            std::thread::sleep(Duration::from_millis(50));
            continue;
        };
        if let Some(slot) = ClientSlot::take(&clients, &client) {
            let service = current.lock().unwrap_or_else(PoisonError::into_inner).clone();
            // A link may lead librdmacm to the socket for tools, whose RoCE paths would break its programs.
            let audience = if file.is_found_by_librdmacm() { Audience::Librdmacm } else { audience };
            let _ = std::thread::Builder::new()
                .stack_size(512 << 10)
                .spawn(move || drop((resolve::serve_client(&service, &client, audience), slot)));
        }
    }
}

/// A service with the files and settings as they are now.
fn read_service(arguments: &Arguments) -> Result<Arc<Service>> {
    let names = load(
        arguments.address_file.as_deref(),
        (resolve::ADDRESS_FILE, "name device port pkey"),
        resolve::parse_address_file,
    )?;
    for name in names.iter().filter(|name| !Path::new("/sys/class/infiniband").join(&name.device).exists()) {
        log(&format!(
            "the address file names the device {:?}, which this host does not have just now",
            name.device
        ));
    }
    let hosts = load(arguments.hosts_file.as_deref(), (resolve::HOSTS_FILE, "name GID"), Hosts::parse)?;
    let roce = Roce::new(&Flags::default().settings()?.for_program("rsock"));
    let service = Service::new(vec![Box::new(hosts), Box::new(roce), Box::new(Infiniband)], names);
    Ok(Arc::new(service.context("cannot follow the network")?))
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let signals = Signals::block([libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let service = read_service(&arguments)?;
    let (endpoints, current) = (service.endpoints().len(), Arc::new(Current::new(service)));
    let mut names = Vec::new();
    for (path, audience) in [(&arguments.socket, Audience::Tools)]
        .into_iter()
        .chain(arguments.librdmacm_socket.as_ref().map(|path| (path, Audience::Librdmacm)))
    {
        let (listener, name) = socket::listen(path)?;
        if audience == Audience::Tools {
            socket::remove_leftover_link(&name);
        }
        let (file, current) = (name.file, current.clone());
        names.push(name);
        std::thread::spawn(move || serve(&listener, file, &current, audience));
    }
    eprintln!("rsock: serving {endpoints} endpoints on {:?}", names[0].path);
    while signals.wait().0 == libc::SIGHUP {
        let message = match read_service(&arguments) {
            Ok(service) => {
                *current.lock().unwrap_or_else(PoisonError::into_inner) = service;
                "read the files again".into()
            }
            Err(error) => format!("{error:#}; going on with what was read before"),
        };
        log(&message);
    }
    Ok(ExitCode::SUCCESS)
}
