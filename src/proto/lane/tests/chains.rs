//! A shared-memory lane's chains under seeded schedules, with an honest peer and with one that scribbles.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use fastrand::Rng;

use super::super::chain::{Block, HEADER_LEN, Side, Windows};
use super::super::status::{ReaderStatus, SenderStatus};
use super::super::*;
use super::TAKEN;
use crate::proto::fuzz::{ChainEnd, Plain, blocks_of};

const WINDOWS: Windows = Windows { usual: 64, largest: 256 };
const BLOCK: usize = 24;
const BLOCKS: usize = 14;

fn memory() -> Plain {
    Plain::new(HEADER_LEN + 2 * BLOCKS * (BLOCK + 8))
}

#[test]
fn scribbling_never_takes_an_end_outside_the_memory() {
    let mut noticed = 0;
    for seed in 0..2000 {
        let (mut rng, memory) = (Rng::with_seed(seed), memory());
        let side = if rng.bool() { Side::Host } else { Side::Guest };
        let mut end = ChainEnd::new(&memory, side, WINDOWS, blocks_of(side, BLOCKS, BLOCK));
        end.both().publish(TAKEN);
        for _ in 0..20 {
            let value =
                rng.choice([rng.clone().u64(..), rng.clone().u64(..100), rng.clone().u64(..2000) | 24 << 32]);
            let in_header = rng.choice([0, 8, 16, 128, 192]).unwrap() + 256 * rng.usize(..2);
            let word = if rng.u8(..4) > 0 { in_header } else { rng.usize(..Shared::size(&memory) / 8) * 8 };
            memory.store(word, value.unwrap(), Ordering::SeqCst);
            end.both().view();
            assert!(end.send(&[1; 128][..rng.usize(..128)]).0 <= WINDOWS.usual as usize);
            assert!(end.receive(rng.usize(..512)).0.len() <= WINDOWS.largest as usize);
            assert!(end.recall().len() <= WINDOWS.usual as usize);
        }
        noticed += usize::from(end.both().view().health == Health::Broken);
    }
    assert!(noticed > 1700, "{noticed}");
}

/// One direction of a lane, whose blocks come from a pool that other lanes write all over.
struct Stream {
    memory: Plain,
    sender: ChainEnd<Plain>,
    reader: ChainEnd<Plain>,
    pool: Vec<Block>,
    unread: VecDeque<u8>,
    round: u16,
}

impl Stream {
    fn new() -> Self {
        let memory = memory();
        let [sender, reader] =
            [Side::Host, Side::Guest].map(|side| ChainEnd::new(&memory, side, WINDOWS, []));
        let pool = blocks_of(Side::Host, BLOCKS, BLOCK).collect();
        let mut stream = Self { memory, sender, reader, pool, unread: VecDeque::new(), round: 0 };
        stream.start_round();
        stream
    }

    fn publish_stage(&mut self, stage: Stage) {
        let sending = SenderStatus { round: self.round, stage, ..TAKEN.sending };
        self.sender.both().publish(LaneStatus { sending, ..TAKEN });
    }

    fn publish_reading(&mut self, is_open: bool) {
        let reading = ReaderStatus { round: self.round, is_open, ..TAKEN.reading };
        self.reader.both().publish(LaneStatus { reading, ..TAKEN });
    }

    fn start_round(&mut self) {
        self.round += 1;
        self.publish_reading(true);
        self.publish_stage(Stage::Taken);
    }

    fn release_spares(&mut self) {
        self.sender.writer.recycle(&self.memory);
        self.sender.writer.release_spares(|block| {
            Shared::write(&self.memory, block.start as usize, &[0xEE; BLOCK + 8]);
            self.pool.push(block);
            true
        });
    }

    /// The sender recalls the unread bytes, which a reader that has yet to hear of that can still peek at.
    fn end_round(&mut self) {
        let mut peeked = vec![0; self.reader.reader.unread(&self.memory, usize::MAX)];
        self.publish_stage(Stage::Leaving);
        self.sender.both().view();
        assert_eq!(self.unread, self.sender.recall());
        self.publish_stage(Stage::Idle);
        self.release_spares();
        assert!(self.reader.reader.place().copy(&self.memory, &mut peeked) && self.unread == peeked);
        assert!(self.reader.receive(1).0.is_empty());
        self.reader.reader.skip(&self.memory);
        self.publish_reading(false);
        self.unread.clear();
    }
}

#[test]
fn a_lane_that_grows_gives_blocks_back_and_ends_rounds_keeps_every_byte() {
    let mut most_unread = 0;
    for seed in 0..400 {
        let (mut rng, mut stream) = (Rng::with_seed(seed), Stream::new());
        for _ in 0..400 {
            let len = rng.usize(1..=seed as usize % 150 + 1);
            match rng.u8(..40) {
                0..3 => stream.sender.writer.grow(rng.usize(..512)),
                3..6 => stream.release_spares(),
                // A write from a file starts a block and may then get nothing.
                6 => _ = stream.sender.writer.next_run(&stream.memory),
                7 => {
                    stream.end_round();
                    stream.start_round();
                }
                8..26 => {
                    let count = rng.usize(..=stream.pool.len().min(4));
                    stream.pool.drain(..count).for_each(|block| stream.sender.writer.add_block(block));
                    let bytes: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(len).collect();
                    stream.unread.extend(&bytes[..stream.sender.send(&bytes).0]);
                }
                _ => {
                    let limit = if rng.u8(..4) == 0 { usize::MAX } else { len };
                    let expected = stream.unread.drain(..limit.min(stream.unread.len()));
                    assert!(expected.eq(stream.reader.receive(limit).0), "seed {seed}");
                }
            }
            most_unread = most_unread.max(stream.unread.len());
        }
        stream.end_round();
        stream.release_spares();
        assert_eq!(stream.pool.len(), BLOCKS, "seed {seed}");
        assert_eq!(stream.reader.both().view().health, Health::Up);
    }
    assert_eq!(most_unread, WINDOWS.largest as usize);
}
