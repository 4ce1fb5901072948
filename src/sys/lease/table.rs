//! A slot for each descriptor number.

use std::os::fd::RawFd;

use super::slot::{Found, Slot};
use crate::sys::process::PerProcess;

/// The slots that are allocated together, and how many such pages there can be. Higher numbers have no slot.
const PAGE: usize = 64;
const PAGES: usize = 4096;

struct Page<T>([Slot<T>; PAGE]);

impl<T> Default for Page<T> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Slot::default()))
    }
}

/// A forked child starts with an empty table, since the threads that held claims at the fork do not exist there.
pub struct LeaseTable<T>([PerProcess<Page<T>>; PAGES]);

impl<T: Send> LeaseTable<T> {
    pub const fn new() -> Self {
        Self([const { PerProcess::new() }; PAGES])
    }

    /// Looks whether something is lent in the descriptor's slot.
    #[inline]
    pub fn find(&self, fd: RawFd) -> Option<Found<'static, T>> {
        let index = fd as u32 as usize;
        self.0.get(index / PAGE)?.existing()?.0[index % PAGE].find()
    }

    /// The descriptor's slot, to lend something through.
    #[inline]
    pub fn slot(&self, fd: RawFd) -> Option<&'static Slot<T>> {
        let index = fd as u32 as usize;
        Some(&self.0.get(index / PAGE)?.get().0[index % PAGE])
    }
}
