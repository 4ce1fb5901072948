//! Keeps the records of how connections have gone, for each address that this process connects to or listens on.
//!
//! A process shares them with the children that it forks, since a server that forks for each connection could not learn
//! otherwise. They are only hints, so two processes may overwrite each other's updates.

use std::net::SocketAddr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::config::settings;
use crate::proto::lane::history::{Outcome, Record};
use crate::sys::shared::Mapping;
use crate::sys::{clock, seccomp};

/// A record has the top bits of its key beside it. Keys that fall on the same word displace each other.
const RECORDS: usize = 512;

static PRIVATE: [AtomicU64; RECORDS] = [const { AtomicU64::new(0) }; RECORDS];
static SHARED: OnceLock<Option<Mapping>> = OnceLock::new();

/// Names a record.
#[derive(Clone, Copy)]
pub struct Key(pub u64);

impl Key {
    pub fn of_server(address: SocketAddr) -> Self {
        let ip = match address.ip().to_canonical() {
            std::net::IpAddr::V4(ip) => ip.to_bits().into(),
            std::net::IpAddr::V6(ip) => ip.to_bits(),
        };
        Self::mixed((ip ^ ip >> 64) as u64 ^ u64::from(address.port()) << 32)
    }

    /// `number` tells one of the process's listeners from the others.
    pub fn of_listener(number: u64) -> Self {
        Self::mixed(!number)
    }

    fn mixed(value: u64) -> Self {
        let mixed = (value ^ value >> 29).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        Self(mixed ^ mixed >> 32)
    }

    fn word(self) -> &'static AtomicU64 {
        let index = self.0 as usize % RECORDS;
        SHARED
            .get()
            .and_then(Option::as_ref)
            .map_or(&PRIVATE[index], |shared| shared.word(index * size_of::<u64>()))
    }

    pub fn record(self) -> Record {
        match self.word().load(Relaxed) {
            word if (word ^ self.0) >> Record::BITS == 0 => Record::from_bits(word, seconds()),
            _ => Record::default(),
        }
    }

    pub fn add(self, outcome: Outcome) {
        let mut record = self.record();
        record.add(outcome, settings().upgrade_after.max(1), seconds());
        self.word().store(self.0 >> Record::BITS << Record::BITS | record.to_bits(), Relaxed);
    }
}

fn seconds() -> u16 {
    (clock::coarse_millis() / 1000) as u16
}

/// Moves the records to memory that the child will share. No other thread is in the library.
pub fn before_fork() {
    SHARED.get_or_init(|| {
        // A process that has had no busy connection is spared the trial of its seccomp filter.
        let is_allowed = !seccomp::may_be_filtered() || seccomp::has_allowed_own_calls();
        let shared = is_allowed.then(|| Mapping::uncounted(size_of_val(&PRIVATE)))?.ok()?;
        for (index, record) in PRIVATE.iter().enumerate() {
            shared.word(index * size_of::<u64>()).store(record.load(Relaxed), Relaxed);
        }
        Some(shared)
    });
}
