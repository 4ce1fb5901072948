//! A program's connection, on either side.

use std::io;
use std::time::Duration;

use super::registry::{Registration, State};
use super::types::{Event, Info};
use crate::sys::Errno;

/// A connection that has been accepted or established. Dropping it disconnects.
pub struct Connection {
    pub(super) registration: Registration,
    pub(super) info: Info,
}

impl Connection {
    /// The connection's addresses and path.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// As [`crate::cm::Request::on_event`]. Events that have not been read come first.
    pub fn on_event(&self, callback: impl FnMut(Event) + Send + 'static) -> io::Result<()> {
        Ok(self.registration.set_callback(callback)?)
    }

    /// Waits for the next event. EINVAL if the connection has a callback, which takes its events.
    pub fn next_event(&self, timeout: Option<Duration>) -> io::Result<Event> {
        let next = self.registration.wait(timeout, |registry| {
            let entry = registry
                .entry(self.registration.key)
                .ok()
                .filter(|entry| entry.callback.is_none())
                .ok_or(Errno::INVAL)?;
            Ok(std::iter::from_fn(|| entry.events.pop_front()).find_map(Event::of))
        });
        Ok(next?)
    }

    /// Ends the connection. Both ends then get [`Event::Disconnected`].
    pub fn disconnect(&self) -> io::Result<()> {
        let disconnected =
            self.registration.with(|registry| match &mut registry.entry(self.registration.key)?.state {
                State::Open(id) => id.disconnect(),
                _ => Err(Errno::NOTCONN),
            });
        Ok(disconnected?)
    }
}
