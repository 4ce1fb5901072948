//! Collects the connections from /proc, where the kernel decides whose descriptors the caller may see.
//!
//! A process writes a row only for a connection that has proved busy or is native. The rest, and all counts of
//! bytes on TCP, come from the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, OpenOptions};
use std::io::Read;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use procfs::net::TcpState;
use procfs::process::{FDInfo, FDTarget};
use rsock::config::{BadSetting, Settings, Transport};
use rsock::observed::connection_table::{self, Row};
use rsock::observed::{FallbackCause, Reason, byte_counts, has_rdma, text_of};
use zerocopy::FromBytes;

use super::connection::{Connection, Counter, Counters, Snapshot};

/// The TCP sockets of one network namespace.
#[derive(Default)]
struct Namespace {
    ends: BTreeMap<u64, [SocketAddr; 2]>,
    listening: BTreeSet<u16>,
}

impl Namespace {
    fn of(folder: &Path) -> Self {
        let Ok(process) = procfs::process::Process::new_with_root(folder.into()) else {
            return Self::default();
        };
        let unmapped = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        let mut all = Self::default();
        for socket in [process.tcp(), process.tcp6()].into_iter().flatten().flatten() {
            if socket.state == TcpState::Listen {
                all.listening.insert(socket.local_address.port());
            } else {
                all.ends.insert(socket.inode, [socket.local_address, socket.remote_address].map(unmapped));
            }
        }
        all
    }
}

fn read_table(path: &Path) -> Option<Vec<Row>> {
    let mut file =
        OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok()?;
    let mut bytes = vec![0; size_of::<Row>()];
    file.read_exact(&mut bytes).ok()?;
    let (used, _) = u64::read_from_prefix(bytes.strip_prefix(&connection_table::FORMAT)?).ok()?;
    bytes.resize(connection_table::ROWS.min(used as usize) * size_of::<Row>(), 0);
    file.read_exact(&mut bytes).ok()?;
    Some(bytes.chunks(size_of::<Row>()).filter_map(|row| Row::read_from_bytes(row).ok()).collect())
}

/// The folder of a process in /proc, and its memory map. Once its main thread has ended, only another thread's has those.
fn living_folder(pid: u32) -> Result<(PathBuf, Vec<u8>)> {
    let own = PathBuf::from(format!("/proc/{pid}"));
    let maps = fs::read(own.join("maps"))?;
    let with_maps = |thread: PathBuf| {
        fs::read(thread.join("maps")).ok().filter(|maps| !maps.is_empty()).map(|maps| (thread, maps))
    };
    let of_thread =
        || fs::read_dir(own.join("task")).ok()?.flatten().find_map(|thread| with_maps(thread.path()));
    Ok(maps.is_empty().then(of_thread).flatten().unwrap_or((own, maps)))
}

struct Process {
    folder: PathBuf,
    /// Each socket's lowest descriptor, by inode.
    sockets: BTreeMap<u64, i32>,
    rows: BTreeMap<u64, Row>,
    counters: Vec<Row>,
    is_preloaded: bool,
    /// These are read first, since the process may end at any moment.
    program: String,
    started_at: u64,
}

impl Process {
    /// Reads a process's sockets and status table. Returns `None` if it does not run under rsock.
    fn open(pid: u32) -> Result<Option<Self>> {
        let (folder, maps) = living_folder(pid)?;
        let maps = String::from_utf8_lossy(&maps);
        let is_preloaded = maps.contains("/librsock_preload.so");
        let name = connection_table::NAME.to_string_lossy();
        if !is_preloaded && !maps.contains(&format!("/memfd:{name}")) && !maps.contains("/librsock.so") {
            return Ok(None);
        }
        let stat = procfs::process::Process::new(pid as i32)?.stat()?;
        let (mut sockets, mut rows) = (BTreeMap::new(), Vec::new());
        for FDInfo { fd, target, .. } in
            procfs::process::Process::new_with_root(folder.clone())?.fd()?.flatten()
        {
            match target {
                FDTarget::Socket(inode) => _ = sockets.entry(inode).or_insert(fd),
                FDTarget::MemFD(found) if found.starts_with(&*name) => {
                    rows.extend(read_table(&folder.join(format!("fd/{fd}"))).unwrap_or_default());
                }
                _ => {}
            }
        }
        let counters = rows.extract_if(.., |row| row.inode == connection_table::COUNTER).collect();
        let rows = rows.into_iter().map(|row| (row.inode, row)).collect();
        let (program, started_at) = (text_of(stat.comm.as_bytes()), stat.starttime);
        Ok(Some(Self { folder, sockets, rows, counters, is_preloaded, program, started_at }))
    }

    /// Whether the process has too few descriptors left to make a status table, in which it could report that itself.
    fn is_out_of_descriptors(&self) -> bool {
        let limits = fs::read_to_string(self.folder.join("limits")).unwrap_or_default();
        let limit = |line: &str| line.strip_prefix("Max open files")?.split_whitespace().next()?.parse().ok();
        let open = fs::read_dir(self.folder.join("fd")).map_or(0, Iterator::count);
        self.rows.is_empty() && limits.lines().find_map(limit).is_some_and(|limit: usize| limit < open + 4)
    }

    /// Whether a seccomp filter may forbid lanes. Such a filter also keeps the process from making a status table.
    fn may_be_confined(&self) -> bool {
        let status = fs::read_to_string(self.folder.join("status")).unwrap_or_default();
        self.rows.is_empty() && status.contains("\nSeccomp:\t2")
    }

    /// The settings that the process would get if it read them now.
    fn settings(&self) -> Result<Settings, BadSetting> {
        let [environment, words] =
            ["environ", "cmdline"].map(|name| fs::read(self.folder.join(name)).unwrap_or_default());
        let variable = |name: &str| {
            environment
                .split(|byte| *byte == 0)
                .find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        };
        let command = text_of(&words);
        Settings::read_for(command.rsplit('/').next().unwrap_or(""), &self.folder.join("root"), |name| {
            variable(name).map(|value| OsStr::from_bytes(value).into())
        })
    }
}

/// Why a socket for which its process has written no row is on TCP.
fn inferred_reason(
    settings: &Result<Settings, BadSetting>,
    [local, peer]: [SocketAddr; 2],
    is_server: bool,
    fd: i32,
    bytes: u64,
) -> Reason {
    let Ok(settings) = settings else { return Reason::BadSettings };
    match settings.transport_for(peer.ip(), if is_server { local.port() } else { peer.port() }) {
        Transport::Tcp => Reason::Settings,
        transport if transport.is_native() && !has_rdma() => Reason::NoDevice,
        transport if transport.is_native() && is_server => Reason::ClientUsedTcp,
        _ if fd <= 2 => Reason::Exposed(FallbackCause::StandardDescriptor),
        // With this many bytes, rsock would have looked for a lane if it saw the socket. The 8 MiB allow for bytes
        // that the kernel has received and the program has not read.
        transport if transport.is_native() || bytes > (settings.upgrade_after << 13) + (8 << 20) => {
            Reason::Unseen
        }
        _ => Reason::NotBusy,
    }
}

fn from_row(row: &Row) -> Connection {
    let optional = |field: &[u8]| Some(text_of(field)).filter(|text| !text.is_empty());
    Connection {
        local: text_of(&row.local),
        peer: text_of(&row.peer),
        path: text_of(&row.path),
        device: optional(&row.device),
        fast_received: row.received,
        fast_sent: row.sent,
        reason_code: optional(&row.reason_code),
        reason: optional(&row.reason),
        ..Connection::default()
    }
}

pub fn connections(only: Option<u32>) -> Result<Vec<Connection>> {
    snapshot(only).map(|snapshot| snapshot.connections)
}

fn counters_of(pid: u32, process: &Process) -> Counters {
    let counter = |row: &Row| Counter {
        event: text_of(&row.local),
        path: text_of(&row.path),
        reason: text_of(&row.reason_code),
        count: row.sent,
        bytes: row.received,
    };
    let all = process.counters.iter().map(counter).collect();
    Counters { pid, started_at: process.started_at, program: process.program.clone(), all }
}

pub fn snapshot(only: Option<u32>) -> Result<Snapshot> {
    let mut processes = Vec::new();
    if let Some(pid) = only {
        ensure!(Path::new(&format!("/proc/{pid}")).exists(), "there is no process {pid}");
        let process = Process::open(pid).with_context(|| format!("cannot look into process {pid}"))?;
        processes.push((pid, process.with_context(|| format!("process {pid} does not run under rsock"))?));
    } else {
        let pids = fs::read_dir("/proc")
            .context("cannot list /proc")?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        processes.extend(pids.filter_map(|pid| Some((pid, Process::open(pid).ok()??))));
    }
    // A socket that several processes hold is shown once, with the one that has a row for it.
    let mut seen: BTreeSet<u64> =
        processes.iter().flat_map(|(_, process)| process.rows.keys().copied()).collect();
    let (counts, mut namespaces, mut all) = (byte_counts().unwrap_or_default(), BTreeMap::new(), Vec::new());
    let counters = processes.iter().map(|(pid, process)| counters_of(*pid, process)).collect();
    for (pid, process) in processes {
        let namespace = namespaces
            .entry(fs::read_link(process.folder.join("ns/net")).ok())
            .or_insert_with(|| Namespace::of(&process.folder));
        let (program, settings) = (&process.program, std::cell::LazyCell::new(|| process.settings()));
        let is_short = std::cell::LazyCell::new(|| process.is_out_of_descriptors());
        for (&inode, &fd) in &process.sockets {
            let mut on_tcp = counts.get(&inode).copied();
            let connection = match (process.rows.get(&inode), namespace.ends.get(&inode)) {
                // This is one of a link group's own connections.
                (Some(row), _) if row.path[0] == 0 => continue,
                (Some(row), _) => {
                    // A native connection has no bytes on TCP. The kernel forgets those of one that has been reset.
                    let is_native = text_of(&row.path).parse().is_ok_and(Transport::is_native);
                    on_tcp = on_tcp.or(is_native.then_some([0; 2]));
                    from_row(row)
                }
                (None, Some(&ends @ [local, peer])) if process.is_preloaded && seen.insert(inode) => {
                    let reason = inferred_reason(
                        &settings,
                        ends,
                        namespace.listening.contains(&local.port()),
                        fd,
                        on_tcp.iter().flatten().sum(),
                    );
                    let could_have_lane = matches!(reason, Reason::NotBusy | Reason::Unseen);
                    let reason = if could_have_lane && *is_short { Reason::OutOfDescriptors } else { reason };
                    let is_confined = reason == Reason::Unseen && process.may_be_confined();
                    let reason = if is_confined { Reason::Exposed(FallbackCause::Seccomp) } else { reason };
                    let (reason_code, reason) = (Some(reason.code().into()), Some(reason.to_string()));
                    Connection {
                        local: local.to_string(),
                        peer: peer.to_string(),
                        path: Transport::Tcp.to_string(),
                        reason_code,
                        reason,
                        ..Connection::default()
                    }
                }
                _ => continue,
            };
            let [tcp_received, tcp_sent] = [0, 1].map(|way| on_tcp.map(|counts| counts[way]));
            all.push(Connection {
                pid,
                program: program.clone(),
                inode,
                tcp_received,
                tcp_sent,
                ..connection
            });
        }
    }
    explain_silent_peers(&mut all);
    Ok(Snapshot { connections: all, counters })
}

/// A peer that could not say why it stays on TCP, as under a seccomp filter, may be in the list with its own reason.
fn explain_silent_peers(all: &mut [Connection]) {
    let is_among = |row: &Connection, reasons: &[Reason]| {
        reasons.iter().any(|reason| row.reason_code.as_deref() == Some(reason.code()))
    };
    let silent = [Reason::PeerHasNoRsock, Reason::Rendezvous];
    let mut by_ends = BTreeMap::new();
    for row in all.iter() {
        // Two network namespaces can have the same addresses, and then neither row can be trusted to be the peer.
        let has_reason = !is_among(row, &silent) && !is_among(row, &[Reason::NotBusy, Reason::NotPaying]);
        let reason = row.reason.clone().filter(|_| has_reason);
        by_ends
            .entry((row.local.clone(), row.peer.clone()))
            .and_modify(|reason| *reason = None)
            .or_insert(reason);
    }
    for row in all.iter_mut().filter(|row| is_among(row, &silent)) {
        if let Some(Some(reason)) = by_ends.get(&(row.peer.clone(), row.local.clone())) {
            row.reason_code = Some("peer_declined".into());
            row.reason = Some(format!("the peer declined: {reason}"));
        }
    }
}
