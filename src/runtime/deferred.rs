//! Signals that arrive while their thread is inside the library. They stay blocked until it leaves.
//!
//! A standard signal is queued again, and the kernel delivers it when it is unblocked. A real-time signal would go
//! to the back of its queue, behind later ones, or be lost if that is full. So it is kept here, and its handler is
//! called directly.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libc::siginfo_t;

use crate::sys::signal::{self, Set, bit};

pub type Handler = unsafe extern "C-unwind" fn(i32, *mut siginfo_t, *mut c_void);

const FIRST_REAL_TIME: i32 = 32;

/// The part of a `siginfo_t` that the kernel stores. The rest is zeros.
type Info = [u64; 6];

/// One thread's deferred signals. Signal handlers may touch all of it.
pub struct Deferred {
    blocked: AtomicU64,
    /// A signal is blocked from its arrival on, so nothing else writes its place until that has been read.
    real_time: [Cell<Info>; 33],
    handler: Cell<Option<Handler>>,
}

pub fn is_real_time(signal: i32) -> bool {
    signal >= FIRST_REAL_TIME
}

impl Deferred {
    pub const fn new() -> Self {
        Self {
            blocked: AtomicU64::new(0),
            real_time: [const { Cell::new([0; 6]) }; 33],
            handler: Cell::new(None),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.blocked.load(Relaxed) == 0
    }

    /// Called from a signal's handler, with the context to which that will return.
    ///
    /// # Safety
    /// `handler` must be safe to call for this signal once the thread has left the library.
    pub unsafe fn add(
        &self,
        signal: i32,
        info: &siginfo_t,
        context: &mut libc::ucontext_t,
        handler: Handler,
    ) {
        signal::block(bit(signal));
        // SAFETY: the set is the mask that the kernel restores when the handler returns.
        unsafe { libc::sigaddset(&mut context.uc_sigmask, signal) };
        if is_real_time(signal) {
            // SAFETY: a `siginfo_t` is larger than `Info` and as aligned, and the kernel fills all of it.
            let info = unsafe { std::ptr::from_ref(info).cast::<Info>().read() };
            self.real_time[(signal - FIRST_REAL_TIME) as usize].set(info);
            self.handler.set(Some(handler));
        } else {
            signal::requeue(signal, info);
        }
        self.blocked.fetch_or(bit(signal), Relaxed);
    }

    /// Lets the handlers run. They may never return.
    #[cold]
    pub fn release(&self) {
        let blocked = self.blocked.swap(0, Relaxed);
        for signal in (FIRST_REAL_TIME..=64).filter(|signal| blocked & bit(*signal) != 0) {
            self.deliver(signal, blocked);
        }
        signal::unblock(blocked);
    }

    /// Calls the handler as the kernel would, with its mask in force.
    fn deliver(&self, signal: i32, blocked: Set) {
        let (Some(handler), Ok(action)) = (self.handler.get(), signal::current_action(signal)) else {
            return;
        };
        let mask = signal::block(signal::bits_of(&action.sa_mask));
        // SAFETY: all-zero is valid for both structures, the context is never resumed, and `add`'s caller has
        // vouched for the handler.
        unsafe {
            let (mut info, mut context): (siginfo_t, libc::ucontext_t) = std::mem::zeroed();
            (&raw mut info).cast::<Info>().write(self.real_time[(signal - FIRST_REAL_TIME) as usize].get());
            libc::getcontext(&mut context);
            context.uc_sigmask = signal::set_of(mask & !blocked);
            handler(signal, &mut info, (&raw mut context).cast());
        }
        signal::set_mask(mask);
    }
}
