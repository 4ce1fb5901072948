//! Where two processes meet to prove the site key.
//!
//! Within one network namespace that is an abstract name. Between two it is a file in a folder that both have. Where
//! the ends may see different addresses, the name has only the client's port, so several connections can fit it.

use std::os::fd::AsRawFd;

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};

use crate::proto::lane::handshake::Ends;
use crate::sys::own_fd::opening_own_fds;
use crate::sys::packet::Port;
use crate::sys::{self, Errno, Result, files, seccomp};

/// The folder that containers on one host share. rsock never makes it, since having it is the user's way to ask.
pub const FOLDER: &str = "/run/rsock";
/// This many clients with the same port can wait at once. A killed one's file also takes a name from other users.
const NAMES_FOR_PORT: usize = 4;

/// What both ends know of the socket between them, and a process that passes messages on could not keep the same.
pub type Binding = Vec<u8>;

pub fn has_folder() -> bool {
    opening_own_fds(|| files::status(FOLDER)).is_ok()
}

pub enum Place {
    Name(String),
    File(String),
}

/// It removes its file when it is dropped.
pub struct Listener {
    pub port: Port,
    file: Option<(String, Binding)>,
}

/// Tells a socket's file from any other that has had its path.
fn identify_file(path: &str, prepare: impl FnOnce(i32)) -> Result<Binding> {
    opening_own_fds(|| {
        let file = fs::openat(CWD, path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        if files::status_of(file.as_raw_fd())?.st_mode & libc::S_IFMT != libc::S_IFSOCK {
            return Err(Errno::CONNREFUSED);
        }
        prepare(file.as_raw_fd());
        let status = files::status_of(file.as_raw_fd())?;
        Ok([status.st_ino as i64, status.st_ctime, status.st_ctime_nsec].map(i64::to_be_bytes).concat())
    })
}

fn remove(path: &str) -> Result<()> {
    fs::unlinkat(CWD, path, AtFlags::empty())
}

impl Place {
    /// The place of a connection whose ends see the same addresses.
    pub fn of_connection(ends: &Ends) -> Self {
        Self::Name(format!("{}/key", ends.rendezvous_name()))
    }

    /// The places at which a client with this port may wait, the best first.
    pub fn of_client_port(port: u16) -> impl Iterator<Item = Self> {
        let in_folder = if seccomp::allows_changing_files() && has_folder() { NAMES_FOR_PORT } else { 0 };
        let files = (0..in_folder).map(move |index| Self::File(format!("{FOLDER}/2-{port}-{index}")));
        files.chain([Self::Name(format!("rsock/2/port/{port}"))])
    }

    pub fn listen(self) -> Result<Listener> {
        let path = match self {
            Self::Name(name) => return Ok(Listener { port: Port::listen(&name)?, file: None }),
            Self::File(path) => path,
        };
        let port = Port::bind_file(&path).or_else(|errno| {
            let is_stale =
                errno == Errno::ADDRINUSE && Port::dial_file(&path).err() == Some(Errno::CONNREFUSED);
            if is_stale && remove(&path).is_ok() { Port::bind_file(&path) } else { Err(errno) }
        })?;
        // The peer may be any user. The mode is not changed by path, which another container could have made a link.
        let open_to_all =
            |fd| _ = fs::chmodat(CWD, format!("/proc/self/fd/{fd}"), Mode::from(0o666), AtFlags::empty());
        let binding = identify_file(&path, open_to_all)?;
        Ok(Listener { port: port.start_listening()?, file: Some((path, binding)) })
    }

    pub fn dial(&self) -> Result<(Port, Binding)> {
        match self {
            Self::Name(name) => {
                let own_name = sys::random::<16>()?;
                Ok((Port::dial_from(&own_name, name)?, own_name.into()))
            }
            Self::File(path) => {
                let identify = || identify_file(path, |_| {});
                let (binding, port) = (identify()?, Port::dial_file(path)?);
                if identify()? == binding { Ok((port, binding)) } else { Err(Errno::CONNREFUSED) }
            }
        }
    }
}

impl Listener {
    pub fn accept(&self) -> Result<(Port, Binding)> {
        let port = self.port.accept()?;
        let binding =
            self.file.as_ref().map_or_else(|| port.peer_name(), |(_, binding)| Ok(binding.clone()))?;
        Ok((port, binding))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((path, _)) = &self.file {
            let _ = remove(path);
        }
    }
}
