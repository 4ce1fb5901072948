//! A value's owner holds a [`Lease`], and lends the value through a [`Slot`], where other threads can [`Claim`] it.
//!
//! Slots are never freed, so a thread may look at one at any time. The value is reached only through a successful
//! claim, and its owner waits for that claim to end before it uses the value or frees it.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicBool, AtomicPtr, pause};

/// The address in a slot that a lease has reserved, while its value is claimed or is with its owner.
const IN_USE: usize = 1;

/// It has a cache line to itself, since threads that use different slots would otherwise slow each other down.
#[repr(align(64))]
pub struct Slot<T> {
    /// Null if no lease has the slot, or else [`IN_USE`], or the value that is lent.
    value: AtomicPtr<T>,
    /// The owner is waiting for its value. Without this, a thread that claims in a tight loop could starve it.
    is_wanted_back: AtomicBool,
    /// Like a mutex, a slot passes its value between threads.
    marker: PhantomData<Mutex<T>>,
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self {
            value: AtomicPtr::new(ptr::null_mut()),
            is_wanted_back: AtomicBool::new(false),
            marker: PhantomData,
        }
    }
}

impl<T> Slot<T> {
    /// Looks whether a value is lent here.
    #[inline]
    pub fn find(&self) -> Option<Found<'_, T>> {
        let seen = self.value.load(Relaxed);
        (seen.addr() > IN_USE).then_some(Found { slot: self, seen })
    }
}

/// A value that was lent a moment ago.
pub struct Found<'a, T> {
    slot: &'a Slot<T>,
    seen: *mut T,
}

impl<'a, T> Found<'a, T> {
    /// Takes the value for this thread alone, if it is still lent and nobody else is using it. It never waits.
    #[inline]
    pub fn claim(self) -> Option<Claim<'a, T>> {
        let Self { slot, seen } = self;
        if slot.is_wanted_back.load(Relaxed) {
            return None;
        }
        let value =
            slot.value.compare_exchange(seen, ptr::without_provenance_mut(IN_USE), Acquire, Relaxed).ok()?;
        Some(Claim { slot, value })
    }
}

/// One thread's use of a lent value. The owner may be waiting for it to end, so it must be brief.
pub struct Claim<'a, T> {
    slot: &'a Slot<T>,
    value: *mut T,
}

impl<T> Deref for Claim<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: until this claim puts the pointer back, the owner neither uses the value nor frees it.
        unsafe { &*self.value }
    }
}

impl<T> DerefMut for Claim<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`, and only one claim can have taken the pointer out of the slot.
        unsafe { &mut *self.value }
    }
}

impl<T> Drop for Claim<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.slot.value.store(self.value, Release);
    }
}

/// Owns a value, as a `Box` does, and can lend it.
pub struct Lease<T: 'static> {
    value: NonNull<T>,
    /// The slot that this lease has reserved.
    slot: Option<&'static Slot<T>>,
    is_lent: bool,
}

// SAFETY: a lease owns its value, which only one thread uses at a time.
unsafe impl<T: Send> Send for Lease<T> {}

impl<T> Lease<T> {
    pub fn new(value: T) -> Self {
        Self { value: NonNull::from(Box::leak(Box::new(value))), slot: None, is_lent: false }
    }

    /// The value, unless it is lent.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        if self.is_lent {
            return None;
        }
        // SAFETY: a value that is not lent has no claim on it, and lending it takes `&mut self`.
        Some(unsafe { self.value.as_ref() })
    }

    /// The value, which is no longer lent afterwards. This waits for a claim to end.
    #[inline]
    pub fn reclaim(&mut self) -> &mut T {
        if let (true, Some(slot)) = (self.is_lent, self.slot) {
            if !self.try_reclaim(slot) {
                self.await_claim(slot);
            }
            self.is_lent = false;
        }
        // SAFETY: the pointer is out of the slot, so there is no claim and can be none.
        unsafe { self.value.as_mut() }
    }

    #[inline]
    fn try_reclaim(&self, slot: &Slot<T>) -> bool {
        slot.value
            .compare_exchange(self.value.as_ptr(), ptr::without_provenance_mut(IN_USE), Acquire, Relaxed)
            .is_ok()
    }

    #[cold]
    fn await_claim(&self, slot: &Slot<T>) {
        slot.is_wanted_back.store(true, Relaxed);
        let mut tries = 0_u32;
        while !(slot.find().is_some() && self.try_reclaim(slot)) {
            pause(tries);
            tries = tries.saturating_add(1);
        }
        slot.is_wanted_back.store(false, Relaxed);
    }

    /// Lends the value through this slot and no other. With `None`, or if another lease has the slot, it is not lent.
    #[inline]
    pub fn lend(&mut self, slot: Option<&'static Slot<T>>) {
        self.reclaim();
        if self.slot.map(ptr::from_ref) != slot.map(ptr::from_ref) {
            if let Some(old) = self.slot {
                old.value.store(ptr::null_mut(), Release);
            }
            let in_use = ptr::without_provenance_mut(IN_USE);
            self.slot = slot
                .filter(|new| new.value.compare_exchange(ptr::null_mut(), in_use, Acquire, Relaxed).is_ok());
        }
        // A value of no size has an address that could be taken for `IN_USE`.
        const { assert!(size_of::<T>() > 0) };
        if let Some(slot) = self.slot {
            slot.value.store(self.value.as_ptr(), Release);
            self.is_lent = true;
        }
    }
}

impl<T> Drop for Lease<T> {
    fn drop(&mut self) {
        self.lend(None);
        // SAFETY: the pointer came from a box, and no slot has it any more.
        drop(unsafe { Box::from_raw(self.value.as_ptr()) });
    }
}
