//! Leases under loom, which tries every order that the memory model allows, and fails on a data race.

use loom::cell::UnsafeCell;
use loom::thread;

mod sync {
    pub use loom::sync::atomic::{AtomicBool, AtomicPtr};

    pub fn pause(_: u32) {
        loom::thread::yield_now();
    }
}

#[allow(clippy::duplicate_mod, dead_code)]
#[path = "slot.rs"]
mod slot;

use slot::{Lease, Slot};

/// Stands for one direction of a lane. Its drop writes to it, so a claim that outlives it shows as a race.
struct Direction {
    connection: u8,
    writes: UnsafeCell<u32>,
}

impl Direction {
    fn of(connection: u8) -> Lease<Self> {
        Lease::new(Self { connection, writes: UnsafeCell::new(0) })
    }

    /// Returns the number of writes so far.
    fn write(&mut self) -> u32 {
        // SAFETY: the pointer is this cell's, and loom checks that no other thread can be using it.
        self.writes.with_mut(|writes| unsafe {
            *writes += 1;
            *writes
        })
    }
}

impl Drop for Direction {
    fn drop(&mut self) {
        self.write();
    }
}

fn new_slot() -> &'static Slot<Direction> {
    Box::leak(Box::default())
}

/// Returns the connection that the write went to, if any.
fn try_write(slot: &Slot<Direction>) -> Option<u8> {
    let mut direction = slot.find()?.claim()?;
    direction.write();
    Some(direction.connection)
}

#[test]
fn two_writers_and_the_control_plane_take_turns() {
    loom::model(|| {
        let (slot, mut lease) = (new_slot(), Direction::of(1));
        lease.lend(Some(slot));
        let writers = [(); 2].map(|()| thread::spawn(|| try_write(slot)));
        lease.reclaim().write();
        lease.lend(Some(slot));
        let taken = writers.map(|writer| writer.join().unwrap()).iter().flatten().count();
        assert_eq!(lease.reclaim().write() as usize, taken + 2);
    });
}

#[test]
fn a_lookup_that_races_with_close_never_reaches_a_freed_lane() {
    loom::model(|| {
        let (slot, mut closed) = (new_slot(), Direction::of(1));
        closed.lend(Some(slot));
        let writer = thread::spawn(|| try_write(slot));
        drop(closed);
        assert_eq!(try_write(slot), None);
        // Another connection gets the same descriptor number.
        let mut reopened = Direction::of(2);
        reopened.lend(Some(slot));
        let went_to = writer.join().unwrap();
        assert_eq!(reopened.reclaim().write(), 1 + u32::from(went_to == Some(2)));
    });
}

#[test]
fn a_slot_serves_one_lease_at_a_time() {
    loom::model(|| {
        let (slot, other) = (new_slot(), new_slot());
        let (mut first, mut second) = (Direction::of(1), Direction::of(2));
        first.lend(Some(slot));
        second.lend(Some(slot));
        assert_eq!((try_write(slot), second.get().is_some()), (Some(1), true));
        first.lend(Some(other));
        second.lend(Some(slot));
        assert_eq!([slot, other].map(try_write), [Some(2), Some(1)]);
    });
}
