//! A blocking call's hold on its file, which outlasts a close by another thread, as the kernel's does.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, OnceLock, Weak};

use super::Socket;
use super::table::{self, Entry};
use crate::runtime::notify::ANY;
use crate::runtime::wait::{self, Turn};
use crate::runtime::{Outcome, Stop};
use crate::sys::Errno;
use crate::sys::own_fd::{self, OwnFd};

/// Shared by the calls that sleep on a file. Once the program closes a descriptor under them, it has
/// one of its own.
#[derive(Default)]
pub(super) struct Pin(OnceLock<OwnFd>);

/// A file's pin. The file keeps it from one sleep to the next, until it may get a descriptor.
#[derive(Default)]
pub(super) struct PinSlot {
    current: Weak<Pin>,
    kept: Option<Arc<Pin>>,
}

impl PinSlot {
    fn share(&mut self) -> Arc<Pin> {
        self.current.upgrade().unwrap_or_else(|| {
            let pin = self.kept.insert(Arc::default());
            self.current = Arc::downgrade(pin);
            pin.clone()
        })
    }

    /// Whether calls sleep on the file, and so will keep it open.
    pub fn is_held(&self) -> bool {
        self.current.strong_count() > usize::from(self.kept.is_some())
    }

    /// The pin, if calls sleep on it. It ends with the last of them.
    fn give_up(&mut self) -> Option<Arc<Pin>> {
        self.kept = None;
        self.current.upgrade()
    }
}

impl Pin {
    pub fn keep_open(fd: RawFd, entry: Entry) {
        wait::let_go();
        let pin = entry.file().pin.lock().give_up();
        if let Some(pin) = pin.filter(|pin| pin.0.get().is_none())
            && let Ok(own) = OwnFd::duplicate(fd)
        {
            let own = pin.0.get_or_init(|| own).as_raw_fd();
            let _ = table::insert(own, entry.clone());
            // They sleep on the old number, which may soon be another file's.
            entry.file().source.notify(ANY);
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.get().filter(|own| own.is_here()).into_iter().for_each(|own| table::remove(own.as_raw_fd()));
    }
}

/// The descriptors of pins, which the table lists among the program's.
pub(super) fn pinned() -> impl Iterator<Item = RawFd> {
    own_fd::within(0, RawFd::MAX).into_iter().filter(|fd| table::is_tracked(*fd))
}

/// It owns nothing, so nothing leaks if the call never returns.
pub(super) struct Handle {
    pub fd: RawFd,
    serial: Option<u64>,
}

impl Handle {
    pub fn new(fd: RawFd) -> Self {
        Self { fd, serial: None }
    }

    /// Also watches the file. EBADF if another thread closed it before the call first slept.
    #[inline]
    pub fn entry(&mut self, turn: &mut Turn) -> Outcome<Entry> {
        let entry = match (table::get(self.fd), self.serial) {
            (None, None) => return Err(Stop::Pass),
            (Some(entry), _) if *self.serial.get_or_insert(entry.file().serial) == entry.file().serial => {
                entry
            }
            _ => self.follow_pin().ok_or(Errno::BADF)?,
        };
        turn.watch(&entry.file().source);
        turn.hold(|| entry.file().pin.lock().share());
        Ok(entry)
    }

    #[cold]
    fn follow_pin(&mut self) -> Option<Entry> {
        let is_ours = |(_, entry): &(RawFd, Entry)| Some(entry.file().serial) == self.serial;
        let (fd, entry) = pinned().filter_map(|fd| Some((fd, table::get(fd)?))).find(is_ours)?;
        self.fd = fd;
        Some(entry)
    }

    #[inline]
    pub fn socket(&mut self, turn: &mut Turn) -> Outcome<Arc<Socket>> {
        match self.entry(turn)? {
            Entry::Socket(socket) => Ok(socket),
            _ => Err(Stop::Pass),
        }
    }
}
