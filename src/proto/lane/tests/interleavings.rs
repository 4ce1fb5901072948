//! The chain, the offer and the wake bitmap under loom, which tries every order that the memory model allows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

use super::super::chain::{Block, HEADER_LEN, Header, Request, Side, Windows};
use super::super::group::offer::Tenancy;
use super::super::group::wake_bitmap::{self, Mark, WakeBitmap};
use super::super::status::{ReaderStatus, SenderStatus};
use super::super::*;
use super::TAKEN;
use crate::proto::fuzz::ChainEnd;

const SIZE: usize = 4;

/// Each byte is a relaxed atomic, so a missing barrier shows as a stale value.
#[derive(Clone)]
struct Cells(Arc<BTreeMap<usize, AtomicU64>>);

impl Cells {
    fn at(offsets: impl Iterator<Item = usize>) -> Self {
        Self(Arc::new(offsets.map(|offset| (offset, AtomicU64::new(0))).collect()))
    }

    fn fenced<T>(&self, word: usize, change: impl FnOnce(&AtomicU64) -> T) -> T {
        fence(SeqCst);
        let result = change(&self.0[&word]);
        fence(SeqCst);
        result
    }
}

impl Shared for Cells {
    fn size(&self) -> usize {
        4096
    }
    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.0[&word].load(order)
    }
    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.0[&word].store(value, order)
    }
    fn set_bits(&self, word: usize, bits: u64) -> u64 {
        self.fenced(word, |cell| cell.fetch_or(bits, SeqCst))
    }
    fn clear_bits(&self, word: usize, bits: u64) -> u64 {
        self.fenced(word, |cell| cell.fetch_and(!bits, SeqCst))
    }
    fn replace(&self, word: usize, old: u64, new: u64) -> bool {
        self.fenced(word, |cell| cell.compare_exchange(old, new, SeqCst, SeqCst).is_ok())
    }
    fn fence(&self) {
        fence(SeqCst)
    }
    fn read(&self, at: usize, into: &mut [u8]) {
        into.iter_mut().zip(at..).for_each(|(byte, at)| *byte = self.0[&at].load(Relaxed) as u8)
    }
    fn write(&self, at: usize, from: &[u8]) {
        from.iter().zip(at..).for_each(|(byte, at)| self.0[&at].store((*byte).into(), Relaxed))
    }
}

/// Each side has two blocks of two bytes, and so a write may need both of them and their links.
fn open_lane() -> (ChainEnd<Cells>, ChainEnd<Cells>) {
    let blocks = |side: Side| {
        [0, 8].map(|offset| Block { start: (HEADER_LEN + side as usize * 16 + offset) as u32, len: 2 })
    };
    let words = [0, 8, 16, 128, 192].into_iter().flat_map(|word| [word, word + 256]);
    let in_blocks =
        blocks(Side::Host).into_iter().flat_map(|block| block.start as usize..block.start as usize + 3);
    let (memory, windows) =
        (Cells::at(words.chain(in_blocks)), Windows { usual: SIZE as u32, largest: SIZE as u32 });
    let mut ends = [Side::Host, Side::Guest].map(|side| ChainEnd::new(&memory, side, windows, blocks(side)));
    ends.iter_mut().for_each(|end| end.both().publish(TAKEN));
    ends.iter_mut().for_each(|end| _ = end.both().view());
    ends.into()
}

#[test]
fn bytes_keep_their_order_through_links_and_reused_blocks() {
    loom::model(|| {
        let (mut writer, mut reader) = open_lane();
        let data = [1, 2, 3, 4, 5, 6];
        let writing = thread::spawn(move || {
            let first = writer.send(&data[..3]).0;
            first + writer.send(&data[first..]).0
        });
        let mut got = [reader.receive(SIZE).0, reader.receive(SIZE).0].concat();
        let sent = writing.join().unwrap();
        got.extend(reader.receive(SIZE).0);
        assert_eq!((&got[..], reader.both().view().health), (&data[..sent], Health::Up));
    });
}

#[test]
fn a_reader_that_sees_nothing_is_woken() {
    loom::model(|| {
        let (mut writer, mut reader) = open_lane();
        let writing = thread::spawn(move || writer.send(&[1]) == (1, true));
        Header::new(0, Side::Guest).request(&reader.memory, Request::FUTEX_FOR_DATA);
        let has_seen = reader.reader.unread(&reader.memory, 1) == 1;
        assert!(writing.join().unwrap() || has_seen);
    });
}

#[test]
fn a_writer_that_sees_no_room_is_woken() {
    loom::model(|| {
        let (mut writer, mut reader) = open_lane();
        assert_eq!(writer.send(&[1; SIZE]).0, SIZE);
        let reading = thread::spawn(move || reader.receive(SIZE).1);
        Header::new(0, Side::Host).request(&writer.memory, Request::MARK_FOR_ROOM);
        let has_room = writer.writer.is_window_open(&writer.memory);
        assert!(reading.join().unwrap() || has_room);
    });
}

#[test]
fn when_the_sender_freezes_each_byte_is_either_consumed_or_recalled() {
    loom::model(|| {
        let (mut writer, mut reader) = open_lane();
        writer.send(&[1, 2]);
        let reading = thread::spawn(move || (reader.receive(SIZE).0, reader));
        writer.both().publish(LaneStatus {
            sending: SenderStatus { stage: Stage::Leaving, ..TAKEN.sending },
            ..TAKEN
        });
        assert!(!writer.both().view().peer.reading.is_open);
        let recalled = writer.recall();
        let (got, mut reader) = reading.join().unwrap();
        assert_eq!(([got, recalled].concat(), reader.both().view().health), (vec![1, 2], Health::Up));
    });
}

/// The sender publishes, fences and then tests its attention word, as the data plane does.
#[test]
fn when_the_reader_freezes_one_of_the_two_sees_the_other() {
    loom::model(|| {
        let (mut writer, mut reader) = open_lane();
        let writing = thread::spawn(move || {
            writer.writer.write(&writer.memory, &[1]) == 1
                && writer.writer.commit(&writer.memory).has_new_status()
        });
        reader
            .both()
            .publish(LaneStatus { reading: ReaderStatus { is_open: false, ..TAKEN.reading }, ..TAKEN });
        let has_seen = reader.reader.unread(&reader.memory, 1) == 1;
        assert!(writing.join().unwrap() || has_seen);
    });
}

#[test]
fn an_offer_is_either_claimed_or_withdrawn() {
    loom::model(|| {
        let (memory, tenancy) = (Cells::at([64, 80].into_iter()), Tenancy { header: 0, generation: 1 });
        memory.store(64, 1 << 8 | 1, Relaxed);
        let server = memory.clone();
        let claiming = thread::spawn(move || tenancy.claim(&server, 7));
        let is_withdrawn = tenancy.withdraw(&memory);
        assert_ne!(claiming.join().unwrap(), is_withdrawn);
        assert_eq!(tenancy.answer(&memory), (!is_withdrawn).then_some(7));
    });
}

#[test]
fn a_mark_is_collected_or_wakes_the_sleeper() {
    loom::model(|| {
        let side = [0, 128].into_iter().chain((4096..4096 + 128).step_by(8));
        let memory = Cells::at(side.flat_map(|word| [word, word + wake_bitmap::LEN / 2]));
        let [marker, sleeper] =
            [Side::Host, Side::Guest].map(|side| WakeBitmap { memory: memory.clone(), side });
        let marking = thread::spawn(move || marker.set(&Mark::new(Side::Guest, 70)));
        let mut found = Vec::new();
        sleeper.fall_asleep();
        if sleeper.has_marks() {
            sleeper.collect(|mark| found.push(mark));
        }
        assert!(marking.join().unwrap() || found == [70]);
        sleeper.collect(|mark| found.push(mark));
        assert_eq!(found, [70]);
    });
}
