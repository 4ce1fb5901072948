//! Keeps the TCP connection in the network's sight while its bytes take the lane.
//!
//! A stateful firewall forgets a connection that is silent, and a new rule can only cut one that sends. So while the
//! program writes to the lane, the kernel sends keep-alive probes on the anchor. If those go unanswered while the
//! lane works, the stream returns to TCP, where it meets the same fate as without rsock.
//!
//! The first beat that finds the lane idle also gives back the memory that a burst took.

use std::time::{Duration, Instant};

use super::driver::Driver;
use super::{Path, protection};
use crate::status::Reason;

const INTERVAL: Duration = Duration::from_secs(2);
/// An outage of the whole network can look like a firewall in the interval in which it begins, and in the one in
/// which it ends.
const MAX_STRIKES: u8 = 3;
/// The kernel would end the connection at 127 unanswered probes, far sooner than TCP gives up on data.
const MAX_PROBES: u8 = 60;

#[derive(Default)]
pub struct Heartbeat {
    pub due: Option<Instant>,
    /// As of the last beat: the bytes written to the lane, and how far the peer was seen to have come.
    written: u64,
    peer_progress: (u32, u64),
    /// Beats that found the lane moving and a probe unanswered.
    strikes: u8,
}

impl Driver {
    /// The program has written to the lane.
    pub fn start_heartbeat(&mut self) {
        self.heartbeat.due.get_or_insert_with(|| Instant::now() + INTERVAL);
    }

    /// Does the beat, if one is due.
    pub fn beat(&mut self) {
        let now = Instant::now();
        if self.heartbeat.due.take_if(|due| *due <= now).is_none() || self.has_lost_socket() {
            return;
        }
        let (Some(link), false) = (&mut self.link, self.is_leaving) else { return };
        let [received, written] = self.tcp.traffic.card.fast();
        let (beat, progress, probes) =
            (&mut self.heartbeat, (link.acknowledged(), received), self.tcp.unanswered_probes());
        let is_busy = std::mem::replace(&mut beat.written, written) != written;
        let has_moved = std::mem::replace(&mut beat.peer_progress, progress) != progress;
        beat.strikes = if probes == 0 { 0 } else { beat.strikes + u8::from(has_moved) };
        if beat.strikes >= MAX_STRIKES {
            return self.fall_back(Reason::AnchorSilent);
        }
        // The kernel applies a new IPsec policy to a connection when that next sends, as a probe has just done.
        if self.path == Path::Rdma && is_busy && has_moved && protection::applies(self.tcp.fd(), &self.ends) {
            return self.fall_back(Reason::Protected);
        }
        let goes_on = (is_busy || probes > 0) && probes < MAX_PROBES;
        beat.due = (goes_on || !link.trim()).then(|| now + INTERVAL);
        if goes_on {
            self.tcp.start_probing()
        } else {
            self.tcp.stop_probing()
        }
        // A firewall may have answered with a reset.
        self.ask_kernel();
    }
}
