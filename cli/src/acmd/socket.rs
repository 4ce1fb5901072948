//! The names of `rsock acmd`'s sockets, which it shares with stock ibacm and with other runs of itself.

use std::fs::{self, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// Where librdmacm looks for the daemon. Stock ibacm makes it a link to its own socket, and leaves the link behind.
const LIBRDMACM_SOCKET: &str = "/run/ibacm.sock";

/// A socket's file, by device and inode. No other file gets that inode while the socket is open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileId(u64, u64);

impl FileId {
    fn of(file: io::Result<Metadata>) -> Option<Self> {
        file.ok().map(|file| Self(file.dev(), file.ino()))
    }

    /// Whether librdmacm's programs reach this socket.
    pub fn is_found_by_librdmacm(self) -> bool {
        Self::of(fs::metadata(LIBRDMACM_SOCKET)) == Some(self)
    }
}

/// A socket's name. Dropping it removes the name, unless another daemon has taken that since.
pub struct Name {
    pub path: PathBuf,
    pub file: FileId,
}

impl Drop for Name {
    fn drop(&mut self) {
        if FileId::of(fs::symlink_metadata(&self.path)) == Some(self.file) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Whether some process has the socket at `path` open.
///
/// A real connection would make systemd start stock ibacm. A datagram socket cannot connect to a stream socket, but
/// its error tells a live one (EPROTOTYPE) from a stale file (ECONNREFUSED), and the listener notices nothing.
fn is_held(path: &Path) -> Result<bool> {
    let error = UnixDatagram::unbound()?.connect(path).err().map(|error| error.kind());
    Ok(!matches!(error, Some(ErrorKind::ConnectionRefused | ErrorKind::NotFound)))
}

/// Listens at `path`, in place of a stale socket or of a link that leads to no daemon.
pub fn listen(path: &Path) -> Result<(UnixListener, Name)> {
    if fs::symlink_metadata(path).is_ok() {
        let is_other_file = fs::metadata(path).is_ok_and(|file| !file.file_type().is_socket());
        ensure!(!is_other_file, "{path:?} exists, and is not a socket");
        ensure!(
            !is_held(path)?,
            "another daemon has {path:?}; if that is ibacm, stop ibacm.socket and ibacm.service"
        );
        fs::remove_file(path).with_context(|| format!("cannot remove the stale {path:?}"))?;
    }
    let listener = UnixListener::bind(path).with_context(|| format!("cannot listen on {path:?}"))?;
    let file = FileId::of(fs::symlink_metadata(path)).with_context(|| format!("{path:?} has vanished"))?;
    let name = Name { path: path.into(), file };
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok((listener, name))
}

/// Removes stock ibacm's link if it leads to `name`. librdmacm's programs would otherwise come to depend on this
/// daemon unasked, and get SIGPIPE when it stops. ibacm makes the link again when it starts.
pub fn remove_leftover_link(name: &Name) {
    if Path::new(LIBRDMACM_SOCKET).is_symlink()
        && name.file.is_found_by_librdmacm()
        && fs::remove_file(LIBRDMACM_SOCKET).is_ok()
    {
        eprintln!("rsock: removed the link {LIBRDMACM_SOCKET:?}, which ibacm had left behind");
    }
}
