//! Telling the peer of a connection that was cut.
//!
//! Nothing is sent while the port is down. The message would be lost, and on Soft-RoCE it breaks the queue
//! pair that carries all of the host's connection management.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Key;
use super::connection::Connection;
use super::manager::Manager;
use crate::cm::steps::Id;

/// The kernel gives up on a disconnect before this, and a lane on its link.
const LIMIT: Duration = Duration::from_secs(120);
/// A queue pair can fail before its port shows as down. The port is looked at after this time, and this often.
pub(super) const SETTLING: Duration = Duration::from_millis(250);

pub(super) struct Parting {
    id: Id,
    connection: Arc<Connection>,
    /// A lane wants to know whether the peer's host has heard.
    awaits_answer: bool,
    until: Instant,
}

impl Manager {
    pub(super) fn begin_parting(
        &mut self,
        key: Key,
        id: Id,
        connection: Arc<Connection>,
        awaits_answer: bool,
    ) {
        let now = Instant::now();
        self.parting.insert(key, Parting { id, connection, awaits_answer, until: now + LIMIT });
        self.timers.set(key, Some(now + SETTLING));
    }

    pub(super) fn run_parting(&mut self, key: Key, now: Instant) {
        let Some(mut parting) = self.parting.remove(&key).filter(|parting| now < parting.until) else {
            return;
        };
        let next = if parting.connection.device.context.is_port_down(parting.id.port()) {
            now + SETTLING
        } else if parting.awaits_answer {
            let _ = parting.id.disconnect();
            parting.until
        } else {
            return;
        };
        self.parting.insert(key, parting);
        self.timers.set(key, Some(next));
    }

    /// The connection manager has done with it, on the peer's word or not.
    pub(super) fn end_parting(&mut self, key: Key, has_peer_spoken: bool) {
        if let Some(Parting { connection, .. }) = self.parting.remove(&key) {
            self.timers.set(key, None);
            has_peer_spoken.then(|| connection.handle_disconnect());
        }
    }
}
