//! Seeded schedules and faults, with a byte queue as the oracle.

use fastrand::Rng;

use super::super::*;
use super::fabric::{CONFIG, End, Pair};

fn random_pair(rng: &mut Rng) -> Pair {
    let mode = if rng.u8(..3) == 0 { Mode::Message } else { Mode::Immediate };
    let endian = |big: bool| if big { Endian::Big } else { Endian::Little };
    let first = rng.bool();
    // Message words are never swapped, so iWARP ends must agree on byte order.
    let second = if mode == Mode::Message { first } else { rng.bool() };
    let mut config = |big| Config {
        mode,
        endian: endian(big),
        send_depth: rng.choice([4, 16, 128]).unwrap(),
        credits: rng.choice([16, 17, 384]).unwrap(),
        send_buffer: 1 << rng.u32(13..20),
        receive_buffer: rng.usize(1..1 << 20),
    };
    Pair::with(config(first), config(second), |hello| hello)
}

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
    fn write(&mut self, end: &mut End, most: usize) -> bool {
        let rest = &self.data[self.sent..];
        if rest.is_empty() {
            end.stream.shutdown();
        }
        if rest.is_empty() || !end.stream.is_writable() {
            return false;
        }
        let taken = end.write_all_that_fits(&rest[..most.min(rest.len())]);
        assert!(taken > 0, "writable, yet nothing was taken");
        self.sent += taken;
        true
    }

    fn read(&mut self, end: &mut End, most: usize) -> bool {
        let bytes = end.read(most);
        self.got.extend(&bytes);
        !bytes.is_empty()
    }

    fn act(&mut self, rng: &mut Rng, end: &mut End, other: &mut End) {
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

fn run(rng: &mut Rng, pair: &mut Pair, a: &mut Program, b: &mut Program) {
    for _ in 0..rng.usize(..200) {
        // One end runs alone for a while, as when the other is stopped.
        let (is_a, steps) = (rng.bool(), 1 << rng.u32(0..9));
        for _ in 0..steps {
            if is_a { a.act(rng, &mut pair.a, &mut pair.b) } else { b.act(rng, &mut pair.b, &mut pair.a) }
        }
    }
}

#[test]
fn every_byte_arrives_under_any_schedule() {
    for seed in 0..600 {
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

#[test]
fn a_cut_link_never_looks_like_the_end_of_the_stream() {
    let mut resets = 0;
    for seed in 0..600 {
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
            assert_eq!((pair.b.stream.peer(), b.got.len()), (Peer::Closed, a.data.len()), "seed {seed}");
        }
    }
    assert!((50..550).contains(&resets), "{resets}");
}

#[test]
fn the_message_count_wraps() {
    let mut pair = Pair::with(CONFIG, Config { credits: 17, ..CONFIG }, |hello| hello);
    for round in 0..140_000_u32 {
        assert_eq!(pair.a.stream.write(&[round as u8]), 1);
        pair.settle();
        assert_eq!(pair.b.read(2), [round as u8]);
    }
}

#[test]
fn random_words_and_table_contents_stay_inside_our_buffers() {
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let mut end = Pair::new().a;
        let table = end.stream.hello().table.slice(0, 192);
        for _ in 0..50 {
            rng.fill(end.host.borrow_mut().bytes(table, true));
            let word = rng.choice([0, 0, 0, 4, 4, 6, 2]).unwrap() << 29 | rng.u32(..) >> rng.u32(15..32);
            end.inject(word, rng.u32(..2));
            end.read(rng.usize(..9000));
            end.stream.write(&[0; 500]);
            end.transmit(true);
            assert!(end.stream.unread() <= CONFIG.receive_buffer);
        }
    }
}
