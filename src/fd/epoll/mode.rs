//! The state machine that decides where a thread waits for an epoll set. It does no I/O, and `model` checks it.
//!
//! A set is in *kernel mode* while the kernel can report everything in it, and threads then call the real
//! `epoll_wait`. It is in *library mode* while it has a token, or for good once it has held a file that the kernel
//! cannot report. Two things can happen while threads wait:
//!
//! - The set enters library mode. The threads in the kernel are then *recalled*: a one-shot event wakes one of
//!   them, and each passes the recall on as it leaves.
//! - An item *moves* between the program's data and a token. It is in the kernel's set under neither for a moment,
//!   so a wait that overlaps a move could miss the item, or see it both ways. A wait compares [`Mark`]s to find out.

use zerocopy::{FromBytes, IntoBytes};

const HAS_TOKENS: u16 = 1;
const LIBRARY_FOR_GOOD: u16 = 2;

/// It fits in one atomic word, so each transition is a single step for other threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Mode {
    /// Counts the starts and ends of moves, so it is odd during one.
    moves: u32,
    kernel_waiters: u16,
    /// Why the set is in library mode, or 0.
    reasons: u16,
}

/// The count of moves at the start of a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mark(u32);

impl Mode {
    pub fn new(may_wait_in_kernel: bool) -> Self {
        Self { moves: 0, kernel_waiters: 0, reasons: if may_wait_in_kernel { 0 } else { LIBRARY_FOR_GOOD } }
    }

    pub fn is_library(self) -> bool {
        self.reasons != 0
    }

    pub fn has_kernel_waiters(self) -> bool {
        self.kernel_waiters > 0
    }

    /// Whether threads wait in the kernel that must wait in the library. A thread checks this, and recalls them,
    /// after it has given the kernel a token, left the kernel, or taken a recall that was meant for another.
    pub fn needs_recall(self) -> bool {
        self.is_library() && self.has_kernel_waiters()
    }

    pub fn set_has_tokens(&mut self, has_tokens: bool) {
        self.reasons = self.reasons & !HAS_TOKENS | if has_tokens { HAS_TOKENS } else { 0 };
    }

    /// Puts the set in library mode for good. Returns whether the caller must recall a thread.
    pub fn leave_kernel_mode(&mut self) -> bool {
        let is_new = self.reasons & LIBRARY_FOR_GOOD == 0;
        self.reasons |= LIBRARY_FOR_GOOD;
        is_new && self.needs_recall()
    }

    /// Counts a thread into the kernel. `None` means that it must wait in the library.
    pub fn enter_kernel(&mut self) -> Option<Mark> {
        self.kernel_waiters = self.kernel_waiters.checked_add(1).filter(|_| !self.is_library())?;
        Some(self.mark())
    }

    /// Counts a thread out of the kernel. Returns whether it must recall the next one.
    pub fn leave_kernel(&mut self) -> bool {
        // A signal handler may have forked during the wait, and the child's count then starts from zero.
        self.kernel_waiters = self.kernel_waiters.saturating_sub(1);
        self.needs_recall()
    }

    /// A forked child has none of its parent's other threads.
    pub fn forget_kernel_waiters(&mut self) {
        self.kernel_waiters = 0;
    }

    /// Notes the start or the end of a move. Only one item moves at a time.
    pub fn count_move(&mut self) {
        self.moves = self.moves.wrapping_add(1);
    }

    pub fn is_moving(self) -> bool {
        self.moves % 2 == 1
    }

    pub fn mark(self) -> Mark {
        Mark(self.moves)
    }

    /// Whether an item was moving at any time since `mark`. A wait that has found nothing must then look again.
    pub fn has_moved_since(self, mark: Mark) -> bool {
        mark.0 % 2 == 1 || self.mark() != mark
    }

    /// Whether a wait in the kernel is over. The kernel gave `got` events, of which `kept` are the program's.
    pub fn ends_kernel_wait(self, mark: Mark, got: usize, kept: usize) -> bool {
        kept > 0 || (got == 0 && !self.has_moved_since(mark))
    }

    /// Whether a wait may add an item from the ready list to the `kept` events that the kernel gave it. After a
    /// move, one of those could be the same item.
    pub fn may_add_item(self, mark: Mark, kept: usize) -> bool {
        kept == 0 || self.mark() == mark
    }
}
