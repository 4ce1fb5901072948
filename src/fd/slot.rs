//! One place in the descriptor table. Reading it takes no lock, and clones nothing.
//!
//! A reader counts itself in, and then loads a pointer to the value. A writer swaps that pointer, and keeps the old
//! value until the count is next zero. Whoever finds it zero drops the old value, so a writer never waits for a
//! reader, which may be its own caller.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::sync::{AtomicPtr, AtomicU8, AtomicUsize, Lock};

/// The bit of `readers` that says that replaced values are waiting to be dropped.
const HAS_REPLACED: usize = 1;
const ONE_READER: usize = 2;

/// Each slot has a cache line to itself, so threads that use different descriptors do not contend.
#[repr(align(64))]
pub struct Slot<T> {
    /// A summary of the value that needs no counting to read. It is 0 in a new slot.
    tag: AtomicU8,
    readers: AtomicUsize,
    /// Null, or the address of the value in `owned.current`.
    current: AtomicPtr<T>,
    owned: Lock<Owned<T>>,
}

struct Owned<T> {
    current: Option<Arc<T>>,
    replaced: Vec<Arc<T>>,
}

/// A borrow of a slot's value, or of a part of it. It stays valid if the value is replaced meanwhile.
pub struct Ref<'a, T, Part: ?Sized = T> {
    part: NonNull<Part>,
    reader: Reader<'a, T>,
}

struct Reader<'a, T>(&'a Slot<T>);

impl<T> Slot<T> {
    pub fn new() -> Self {
        Self {
            tag: AtomicU8::new(0),
            readers: AtomicUsize::new(0),
            current: AtomicPtr::new(std::ptr::null_mut()),
            owned: Lock::new(Owned { current: None, replaced: Vec::new() }),
        }
    }

    #[inline]
    pub fn tag(&self) -> u8 {
        self.tag.load(Acquire)
    }

    #[inline(always)]
    pub fn read(&self) -> Option<Ref<'_, T>> {
        self.readers.fetch_add(ONE_READER, AcqRel);
        let reader = Reader(self);
        Some(Ref { part: NonNull::new(self.current.load(Acquire))?, reader })
    }

    /// Stores a value, or empties the slot, and sets the tag. Returns the value from before.
    pub fn replace(&self, new: Option<T>, tag: u8) -> Option<Arc<T>> {
        let new = new.map(Arc::new);
        let mut owned = self.owned.lock();
        let address = new.as_ref().map_or(std::ptr::null(), Arc::as_ptr);
        self.current.store(address.cast_mut(), Release);
        self.tag.store(tag, Release);
        let old = std::mem::replace(&mut owned.current, new)?;
        owned.replaced.push(old.clone());
        // A reader that counts itself in after this sees the new pointer.
        self.readers.fetch_or(HAS_REPLACED, AcqRel);
        drop(owned);
        self.drop_replaced();
        Some(old)
    }

    /// Changes the tag, if the slot still has the value that the caller means.
    pub fn retag(&self, tag: u8, is_meant: impl FnOnce(&T) -> bool) {
        let owned = self.owned.lock();
        if owned.current.as_deref().is_some_and(is_meant) {
            self.tag.store(tag, Release);
        }
    }

    /// Sets the tag to 0, if it is this one.
    pub fn clear_tag(&self, tag: u8) {
        let _ = self.tag.compare_exchange(tag, 0, AcqRel, Relaxed);
    }

    /// Drops the replaced values, unless there is a reader. In that case the last reader calls this again.
    #[cold]
    fn drop_replaced(&self) {
        let mut owned = self.owned.lock();
        if self.readers.compare_exchange(HAS_REPLACED, 0, AcqRel, Relaxed).is_ok() {
            let replaced = std::mem::take(&mut owned.replaced);
            // A value's destructor may use the table.
            drop(owned);
            drop(replaced);
        }
    }
}

impl<T> Drop for Reader<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.readers.fetch_sub(ONE_READER, AcqRel) == ONE_READER | HAS_REPLACED {
            self.0.drop_replaced();
        }
    }
}

impl<'a, T, Part: ?Sized> Ref<'a, T, Part> {
    /// Narrows the borrow to what `pick` finds in it.
    #[inline(always)]
    pub fn narrow<New: ?Sized>(self, pick: impl FnOnce(&Part) -> Option<&New>) -> Option<Ref<'a, T, New>> {
        Some(Ref { part: NonNull::from(pick(&self)?), reader: self.reader })
    }
}

impl<T, Part: ?Sized> Deref for Ref<'_, T, Part> {
    type Target = Part;

    #[inline]
    fn deref(&self) -> &Part {
        // SAFETY: the value was current after this reader had been counted. The slot owns it until it has been
        // replaced and the count has then been zero, and nobody borrows it mutably.
        unsafe { self.part.as_ref() }
    }
}
