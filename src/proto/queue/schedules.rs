//! What every stream protocol must pass: seeded schedules and faults, with a byte queue as the oracle.

use fastrand::Rng;

use super::fabric::{End, Pair};
use super::*;

/// A program that sends `data`, shuts down, and keeps what it reads.
struct Program {
    data: Vec<u8>,
    sent: usize,
    got: Vec<u8>,
    largest: usize,
}

impl Program {
    fn new(rng: &mut Rng) -> Self {
        let largest = 1 << rng.u32(0..19);
        let mut data = vec![0; rng.usize(..(largest * 2000).min(1 << 20))];
        rng.fill(&mut data);
        Self { data, sent: 0, got: Vec::new(), largest }
    }

    /// Writes only when told that it may, as a program with a poll loop does.
    fn write<S: Machine>(&mut self, end: &mut End<S>, most: usize) -> bool {
        let rest = &self.data[self.sent..];
        if rest.is_empty() {
            end.stream.shutdown(false);
        }
        if rest.is_empty() || !end.stream.is_writable() {
            return false;
        }
        let taken = end.write_all_that_fits(&rest[..most.min(rest.len())]);
        assert!(taken > 0, "writable, yet nothing was taken");
        self.sent += taken;
        true
    }

    fn read<S: Machine>(&mut self, end: &mut End<S>, most: usize) -> bool {
        let bytes = end.read(most);
        self.got.extend(&bytes);
        !bytes.is_empty()
    }

    fn act<S: Machine>(&mut self, rng: &mut Rng, end: &mut End<S>, other: &mut End<S>) {
        match rng.u8(..12) {
            0..3 => _ = self.write(end, rng.usize(1..=self.largest)),
            3 => _ = self.read(end, 1 << rng.u32(0..19)),
            4 | 5 => _ = end.transmit(rng.bool()),
            6..9 => _ = end.deliver(other),
            9 => _ = end.reap(rng.usize(1..20)) && end.transmit(rng.bool()),
            10 => end.host.borrow_mut().refuse_extra = rng.bool(),
            _ => {
                let (skip, mut bytes) = (rng.usize(..40_000), [0; 100]);
                let len = end.stream.peek(skip, &mut bytes);
                assert_eq!(len, end.stream.unread().saturating_sub(skip).min(100));
            }
        }
    }
}

fn run<S: Machine>(rng: &mut Rng, pair: &mut Pair<S>, a: &mut Program, b: &mut Program) {
    for _ in 0..rng.usize(..200) {
        // One end runs alone for a while, as when the other is stopped.
        let (is_a, steps) = (rng.bool(), 1 << rng.u32(0..9));
        for _ in 0..steps {
            if is_a { a.act(rng, &mut pair.a, &mut pair.b) } else { b.act(rng, &mut pair.b, &mut pair.a) }
        }
    }
}

pub fn every_byte_arrives_under_any_schedule<S: Machine>(random_pair: fn(&mut Rng) -> Pair<S>) {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let (mut pair, mut a, mut b) = (random_pair(rng), Program::new(rng), Program::new(rng));
        run(rng, &mut pair, &mut a, &mut b);
        let mut idle_rounds = 0;
        while idle_rounds < 2 {
            let moved = a.write(&mut pair.a, a.largest) | b.write(&mut pair.b, b.largest);
            let moved = moved | a.read(&mut pair.a, usize::MAX) | b.read(&mut pair.b, usize::MAX);
            pair.settle();
            idle_rounds = if moved { 0 } else { idle_rounds + 1 };
        }
        assert!(a.got == b.data && b.got == a.data, "seed {seed}");
        assert_eq!((pair.a.stream.peer(), pair.b.stream.peer()), (Peer::Shut, Peer::Shut), "seed {seed}");
    }
}

pub fn a_cut_link_never_looks_like_the_end_of_the_stream<S: Machine>(random_pair: fn(&mut Rng) -> Pair<S>) {
    let mut resets = 0;
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let (mut pair, mut a, mut b) = (random_pair(rng), Program::new(rng), Program::new(rng));
        run(rng, &mut pair, &mut a, &mut b);
        pair.b.reap(usize::MAX);
        pair.b.stream.handle_loss();
        b.read(&mut pair.b, usize::MAX);
        assert!(a.data.starts_with(&b.got), "seed {seed}");
        if pair.b.stream.peer() == (Peer::Reset { complete: false }) {
            resets += 1;
        } else {
            assert!(!pair.b.stream.peer().reads() && b.got.len() == a.data.len(), "seed {seed}");
        }
    }
    assert!((25..275).contains(&resets), "{resets}");
}
