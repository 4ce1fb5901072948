//! A table slot under loom, which tries every order of a lookup and a `close` that the memory model allows.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::thread;

#[allow(unsafe_code, clippy::duplicate_mod)]
#[path = "slot.rs"]
mod slot;

mod sync {
    pub use loom::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize};

    pub struct Lock<T>(loom::sync::Mutex<T>);

    impl<T> Lock<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

/// The memory of a file. It outlives the file, so that loom can report a read that is not ordered before the drop.
struct Memory {
    contents: UnsafeCell<()>,
    drops: AtomicUsize,
}

struct File(&'static Memory);

// SAFETY: the cell holds no data. It only records accesses for loom.
#[allow(unsafe_code)]
unsafe impl Sync for Memory {}

impl Drop for File {
    fn drop(&mut self) {
        self.0.contents.with_mut(|_| ());
        self.0.drops.fetch_add(1, Relaxed);
    }
}

fn memory() -> &'static Memory {
    Box::leak(Box::new(Memory { contents: UnsafeCell::new(()), drops: AtomicUsize::new(0) }))
}

fn look_up(slot: &slot::Slot<File>) {
    if let Some(memory) = slot.read().and_then(|file| file.narrow(|file| Some(&file.0))) {
        // Let the other threads run while the borrow is held.
        slot.tag();
        memory.contents.with(|_| ());
        assert_eq!(memory.drops.load(Relaxed), 0, "a lookup found a file that had been dropped");
    }
}

fn race(readers: usize, close: fn(&slot::Slot<File>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let (slot, first) = (std::sync::Arc::new(slot::Slot::new()), memory());
        slot.replace(Some(File(first)), 1);
        let spawn = |slot: std::sync::Arc<_>| thread::spawn(move || look_up(&slot));
        let threads: Vec<_> = (0..readers).map(|_| spawn(slot.clone())).collect();
        close(&slot);
        for thread in threads {
            thread.join().unwrap();
        }
        assert_eq!(first.drops.load(Relaxed), 1, "the closed file is dropped once its readers have left");
    });
}

#[test]
fn two_lookups_race_with_a_close() {
    race(2, |slot| drop(slot.replace(None, 0)));
}

#[test]
fn a_lookup_races_with_a_number_that_is_reused_and_closed_again() {
    race(1, |slot| {
        slot.replace(None, 0);
        slot.replace(Some(File(memory())), 1);
        slot.replace(None, 0);
    });
}

#[test]
fn a_thread_closes_the_descriptor_that_it_has_looked_up() {
    race(1, |slot| {
        let file = slot.read().unwrap();
        slot.replace(None, 0);
        slot.retag(2, |_| true);
        assert_eq!((file.0.drops.load(Relaxed), slot.tag()), (0, 0));
    });
}

#[test]
fn the_end_of_a_close_leaves_the_tag_of_the_numbers_next_file() {
    const CLOSING: u8 = 2;
    race(1, |slot| {
        slot.replace(None, CLOSING);
        slot.clear_tag(CLOSING);
        assert_eq!(slot.tag(), 0);
        slot.replace(Some(File(memory())), 1);
        slot.clear_tag(CLOSING);
        assert_eq!(slot.tag(), 1);
    });
}
