//! Keeps the records of how connections have gone, for each address that this process connects to or listens on, and
//! of the hosts that it has dialled.
//!
//! A process shares them with the children that it forks, since a server that forks for each connection could not learn
//! otherwise. They are only hints, so two processes may overwrite each other's updates.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::config::settings;
use crate::proto::lane::history::{HostRecord, Outcome, Record, Standing};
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
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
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

    fn load(self) -> Option<u64> {
        Some(self.word().load(Relaxed)).filter(|word| (word ^ self.0) >> Record::BITS == 0)
    }

    fn store(self, bits: u64) {
        self.word().store(self.0 >> Record::BITS << Record::BITS | bits, Relaxed);
    }

    pub fn record(self) -> Record {
        self.load().map_or_else(Record::default, |bits| Record::from_bits(bits, seconds() as u16))
    }

    /// Whether a connection with traffic has ended there.
    pub fn is_known(self) -> bool {
        self.load().is_some()
    }

    pub fn add(self, outcome: Outcome) {
        let mut record = self.record();
        record.add(outcome, settings().upgrade_after.max(1), seconds() as u16);
        self.store(record.to_bits());
    }
}

/// A client's host, as a server remembers it.
#[derive(Clone, Copy)]
pub struct Host(pub IpAddr);

impl Host {
    /// No server has port 0.
    fn key(self) -> Key {
        Key::of_server((self.0, 0).into())
    }

    fn record(self) -> HostRecord {
        self.key().load().map(HostRecord::from_bits).unwrap_or_default()
    }

    pub fn standing(self) -> Standing {
        self.record().standing(seconds())
    }

    pub fn remember(self, standing: Standing) {
        self.key().store(self.record().after(standing, seconds()).to_bits());
    }
}

fn seconds() -> u32 {
    (clock::coarse_millis() / 1000) as u32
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
