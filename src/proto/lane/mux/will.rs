//! A process's *last will*: the state of each of its lanes, in memory that its kernel sends to the peer if it is killed.
//!
//! From it the peer learns whether every byte that the process wrote has arrived, and which bytes it had read. The
//! stream can then end as it would on TCP.

use crate::proto::lane::status::{REPORT_LEN, Report};

/// An entry is the lane's id as a 64-bit number, or 0, and then its report.
pub const ENTRY_LEN: usize = 8 + REPORT_LEN;

pub trait Will {
    /// Stores one word, after all that were stored before. A will may be too short for it.
    fn store(&mut self, at: usize, bytes: [u8; 8]);
}

/// The place of one lane in a will. A kill between any two stores leaves it true, or unused.
#[derive(Clone, Copy)]
pub struct Entry(pub usize);

impl Entry {
    #[inline]
    fn store(self, will: &mut impl Will, word: usize, value: u64) {
        will.store(self.0 * ENTRY_LEN + word * 8, value.to_be_bytes());
    }

    pub fn open(self, will: &mut impl Will, id: u32, report: &Report) {
        self.set(will, report);
        self.store(will, 0, id.into());
    }

    pub fn close(self, will: &mut impl Will) {
        self.store(will, 0, 0);
    }

    pub fn set(self, will: &mut impl Will, report: &Report) {
        self.store(will, 2, report.status.sending.tcp_start);
        self.set_reading(will, report);
        self.set_sending(will, report);
    }

    #[inline]
    pub fn set_sending(self, will: &mut impl Will, report: &Report) {
        self.store(will, 1, report.status.sending.to_word(report.written));
    }

    #[inline]
    pub fn set_reading(self, will: &mut impl Will, report: &Report) {
        self.store(will, 3, report.status.reading.to_word(report.consumed));
    }
}

/// The lanes that a will lists, by id.
pub fn parse(bytes: &[u8]) -> impl Iterator<Item = (u32, Report)> {
    bytes.as_chunks::<ENTRY_LEN>().0.iter().filter_map(|entry| {
        let id = u32::try_from(u64::from_be_bytes(*entry.first_chunk()?)).ok().filter(|id| *id != 0)?;
        Some((id, Report::parse(*entry.last_chunk()?)?))
    })
}
