//! The ring and the board under loom, which tries every order that the memory model allows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

use super::super::notes::{Reading, Sending};
use super::super::ring::{End, HEADER};
use super::super::wake_bitmap::WakeBitmap;
use super::super::*;
use super::TAKEN;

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

fn open_lane() -> (End<Cells>, End<Cells>) {
    let words = [0, 8, 16, 128, 256].into_iter().flat_map(|word| [word, word + 512]);
    let memory = Cells::at(words.chain(HEADER..HEADER + 2 * SIZE));
    let mut ends = [true, false].map(|is_host| End::new(memory.clone(), is_host, SIZE));
    ends.iter_mut().for_each(|end| end.publish(TAKEN));
    ends.iter_mut().for_each(|end| _ = (end.peer(), end.poll_calls()));
    ends.into()
}

fn send(end: &mut End<Cells>, data: &[u8]) -> usize {
    let len = end.write(data);
    end.commit();
    len
}

fn receive(end: &mut End<Cells>) -> Vec<u8> {
    let mut got = vec![0; end.unread(SIZE)];
    end.peek(0, &mut got);
    if got.is_empty() || end.consume(got.len()) { got } else { Vec::new() }
}

#[test]
fn bytes_keep_their_order_through_wraps_and_rewinds() {
    loom::model(|| {
        let (mut writer, mut reader) = open_lane();
        let data = [1, 2, 3, 4, 5, 6];
        let writing = thread::spawn(move || {
            let first = send(&mut writer, &data[..3]);
            first + send(&mut writer, &data[first..])
        });
        let mut got = [receive(&mut reader), receive(&mut reader)].concat();
        let sent = writing.join().unwrap();
        got.extend(receive(&mut reader));
        assert_eq!((&got[..], reader.is_spoiled()), (&data[..sent], false));
    });
}

#[test]
fn a_reader_that_sees_nothing_is_called() {
    loom::model(|| {
        let (mut writer, mut reader) = open_lane();
        let writing = thread::spawn(move || send(&mut writer, &[1]) == 1 && writer.poll_calls().for_data);
        reader.want(true, false);
        let has_seen = reader.unread(1) == 1;
        assert!(writing.join().unwrap() || has_seen);
    });
}

#[test]
fn a_writer_that_sees_no_room_is_called() {
    loom::model(|| {
        let (mut writer, mut reader) = open_lane();
        assert_eq!(send(&mut writer, &[1; SIZE]), SIZE);
        let reading =
            thread::spawn(move || !receive(&mut reader).is_empty() && reader.poll_calls().for_attention);
        writer.want(false, true);
        let has_room = writer.room(1) > 0;
        assert!(reading.join().unwrap() || has_room);
    });
}

#[test]
fn when_the_sender_freezes_each_byte_is_either_consumed_or_recalled() {
    loom::model(|| {
        let (mut writer, mut reader) = open_lane();
        send(&mut writer, &[1, 2]);
        let reading = thread::spawn(move || (receive(&mut reader), reader.is_spoiled()));
        writer.publish(Notes { sending: Sending { stage: Stage::Leaving, ..TAKEN.sending }, ..TAKEN });
        assert!(!writer.peer().reading.is_open);
        let mut recalled = vec![0; writer.unacknowledged()];
        writer.recall(&mut recalled);
        let (got, is_spoiled) = reading.join().unwrap();
        assert_eq!(([got, recalled].concat(), is_spoiled), (vec![1, 2], false));
    });
}

#[test]
fn when_the_reader_freezes_one_of_the_two_sees_the_other() {
    loom::model(|| {
        let (mut writer, mut reader) = open_lane();
        let writing = thread::spawn(move || send(&mut writer, &[1]) == 1 && writer.has_news());
        reader.publish(Notes { reading: Reading { is_open: false, ..TAKEN.reading }, ..TAKEN });
        let has_seen = reader.unread(1) == 1;
        assert!(writing.join().unwrap() || has_seen);
    });
}

#[test]
fn a_mark_is_collected_or_wakes_the_sleeper() {
    loom::model(|| {
        let side = [0, 128].into_iter().chain((4096..4096 + 64).step_by(8));
        let memory = Cells::at(side.flat_map(|word| [word, word + wake_bitmap::LEN / 2]));
        let (marker, sleeper) = (WakeBitmap::new(memory.clone(), true), WakeBitmap::new(memory, false));
        let marking = thread::spawn(move || marker.mark(70));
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
