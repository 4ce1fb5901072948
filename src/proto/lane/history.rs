//! What earlier connections to one address say about the next: whether it will be busy enough for a lane, and whether
//! looking for its peer has been paying.
//!
//! Traffic is measured in calls, and 8 KiB count as one more. A call costs TCP about 5 µs.

/// What it costs to join a group and to set one up, in calls that must take the lane to make up for that.
const JOIN_COST: u64 = 16;
const GROUP_COST: u64 = 256;
/// A connection that carries this many times the cost of a vain attempt has not been harmed by it.
const HARMLESS: u64 = 16;
/// After this many attempts that did not pay, one connection in 64 still makes one.
const MOST_FAILURES: u8 = 6;
/// One failure is forgotten in this many seconds.
const FORGETTING: u16 = 10;

/// How one connection went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// The traffic that a lane from the start would have carried.
    pub calls: u64,
    pub calls_on_lane: u64,
    pub has_joined: bool,
    /// It looked for its peer by name, as setting up a group needs.
    pub has_searched: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// A moving average of the connections' traffic, where 64 stands for a connection that is just busy.
    typical: u16,
    failures: u8,
    /// When `failures` last changed, in seconds that wrap.
    changed_at: u16,
}

impl Record {
    pub const BITS: u32 = 40;

    pub fn to_bits(self) -> u64 {
        u64::from(self.typical) | u64::from(self.changed_at) << 16 | u64::from(self.failures) << 32
    }

    /// The record as it stands at `now`. Any bits give a valid one.
    pub fn from_bits(bits: u64, now: u16) -> Self {
        let (failures, changed_at) = (((bits >> 32) as u8).min(MOST_FAILURES), (bits >> 16) as u16);
        let forgotten = (now.wrapping_sub(changed_at) / FORGETTING).min(failures.into());
        Self {
            typical: bits as u16,
            failures: failures - forgotten as u8,
            changed_at: changed_at.wrapping_add(forgotten * FORGETTING),
        }
    }

    /// Adds a connection that has ended. One of `busy` calls is just busy.
    pub fn add(&mut self, outcome: Outcome, busy: u64, now: u16) {
        // One long connection must not speak for the many that follow it.
        let sample = (outcome.calls.saturating_mul(64) / busy).min(256);
        self.typical = ((u64::from(self.typical) * 3 + sample + 2) / 4) as u16;
        let cost = match (outcome.has_searched, outcome.has_joined) {
            (true, _) => GROUP_COST,
            (false, true) => JOIN_COST,
            (false, false) => return,
        };
        if outcome.calls_on_lane >= 2 * cost {
            self.failures = self.failures.saturating_sub(1);
        } else if outcome.calls_on_lane < cost && outcome.calls < HARMLESS * cost {
            self.failures = (self.failures + 1).min(MOST_FAILURES);
            self.changed_at = now;
        }
    }

    /// Whether connections have lately come to half of what makes one busy. The next should then join at once.
    pub fn expects_traffic(self) -> bool {
        self.typical >= 32
    }

    /// Whether a connection that has made `calls` may spend anything on finding its peer.
    ///
    /// Each failure doubles the traffic that this takes, and halves the share of connections that may try sooner. Those
    /// are picked by the client's port, so that two ends that have failed equally often or not pick the same ones.
    pub fn allows_attempt(self, calls: u64, busy: u64, client_port: u16) -> bool {
        let draw = u32::from(client_port).wrapping_mul(0x9E37_79B1).leading_zeros();
        draw >= self.failures.into() || calls >> self.failures >= busy
    }
}

/// What a server has learnt from dialling a host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Unknown,
    HasRsock,
    Refused,
    /// A firewall has dropped or rejected the dial.
    Blocked,
}

/// A host's standing, and for how long it holds. A host may get rsock, or may run it for only some programs, so a refusal
/// is forgotten after a minute. Each further one is remembered twice as long, up to about an hour.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostRecord {
    standing: Standing,
    refusals: u8,
    /// In seconds.
    until: u32,
}

impl HostRecord {
    /// It takes [`Record::BITS`].
    pub fn to_bits(self) -> u64 {
        u64::from(self.until) | (self.standing as u64) << 32 | u64::from(self.refusals) << 34
    }

    pub fn from_bits(bits: u64) -> Self {
        use Standing::*;
        let standing = [Unknown, HasRsock, Refused, Blocked][(bits >> 32) as usize % 4];
        Self { standing, refusals: (bits >> 34) as u8 % 8, until: bits as u32 }
    }

    pub fn standing(self, now: u32) -> Standing {
        if now < self.until { self.standing } else { Standing::Unknown }
    }

    pub fn after(self, standing: Standing, now: u32) -> Self {
        match standing {
            Standing::HasRsock | Standing::Unknown => Self { standing, refusals: 0, until: now + 600 },
            _ => Self { standing, refusals: (self.refusals + 1).min(6), until: now + (60 << self.refusals) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_without_rsock_is_asked_ever_less_often() {
        let (mut record, mut asked_at) = (HostRecord::default(), Vec::new());
        for now in 0..12_000 {
            if record.standing(now) == Standing::Unknown {
                asked_at.push(now / 60);
                record = HostRecord::from_bits(record.after(Standing::Refused, now).to_bits());
            }
        }
        assert_eq!(asked_at, [0, 1, 3, 7, 15, 31, 63, 127, 191]);
        assert_eq!(
            record.after(Standing::HasRsock, 0).after(Standing::Blocked, 0).standing(60),
            Standing::Unknown
        );
    }

    const BUSY: u64 = 32;

    fn after(count: usize, outcome: Outcome) -> Record {
        let mut record = Record::default();
        (0..count).for_each(|_| record.add(outcome, BUSY, 0));
        record
    }

    fn share_allowed(record: Record) -> usize {
        (32768..61000).step_by(2).filter(|port| record.allows_attempt(BUSY, BUSY, *port)).count() * 1000
            / 14116
    }

    #[test]
    fn traffic_is_expected_once_the_sum_of_it_would_pay() {
        let expects = |count, calls| after(count, Outcome { calls, ..Outcome::default() }).expects_traffic();
        assert_eq!(
            [expects(1, 40), expects(2, 40), expects(100, 4), expects(100, 14)],
            [false, true, false, false]
        );
        let mut record = after(1, Outcome { calls: u64::MAX, ..Outcome::default() });
        (0..4).for_each(|_| record.add(Outcome::default(), BUSY, 0));
        assert!(!record.expects_traffic());
    }

    #[test]
    fn groups_that_go_unused_become_rare_until_one_pays_or_time_passes() {
        let unused = Outcome { calls: 40, calls_on_lane: 6, has_joined: true, has_searched: true };
        let mut record = after(20, unused);
        assert_eq!([Record::default(), after(1, unused), record].map(share_allowed), [1000, 500, 15]);
        assert!(record.allows_attempt(64 * BUSY, BUSY, 1) && !record.allows_attempt(63 * BUSY, BUSY, 1));
        assert_eq!(
            [9, 10, 60].map(|now| share_allowed(Record::from_bits(record.to_bits(), now))),
            [15, 31, 1000]
        );
        record.add(Outcome { calls: 1000, calls_on_lane: 960, ..unused }, BUSY, 0);
        assert_eq!(share_allowed(record), 31);
    }

    #[test]
    fn a_long_connection_to_a_plain_peer_holds_nobody_back() {
        let plain = Outcome { calls: 10_000, has_searched: true, ..Outcome::default() };
        assert_eq!(share_allowed(after(20, plain)), 1000);
    }

    #[test]
    fn the_end_that_has_failed_less_tries_whenever_the_other_does() {
        let failure = Outcome { has_searched: true, ..Outcome::default() };
        let [less, more] = [2, 5].map(|count| after(count, failure));
        assert!(
            (1..=u16::MAX)
                .all(|port| less.allows_attempt(1, BUSY, port) || !more.allows_attempt(1, BUSY, port))
        );
    }
}
