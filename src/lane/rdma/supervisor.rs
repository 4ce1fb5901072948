//! What the progress thread does for one group: it watches the rail and the control connection, and ends the group.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::devices::Devices;
use super::group::Group;
use super::rail::{Failure, Rails};
use super::will::WillReader;
use super::{groups, waiting};
use crate::cm::loading::load_in_background;
use crate::proto::lane::mux::frame::Message;
use crate::proto::lane::mux::{Phase, TICK, Verdict, Watchdog};
use crate::status::Reason;
use crate::sys::clock;

/// A group outlasts its last lane by this long.
const LINGER: Duration = Duration::from_secs(60);
/// How often to look while rdma-core is being loaded, and how soon for the control connection's acknowledgement.
const SOON: Duration = Duration::from_millis(2);
/// A control connection that has gone unacknowledged for this long shows that TCP does not work either.
const CONTROL_SILENCE: Duration = Duration::from_millis(500);
/// How long the lanes have to end, or the peer's will to arrive, once the control connection is lost.
const ENDING_LIMIT: Duration = Duration::from_secs(5);
/// How long bytes that a will lists may still take to come out of this host's device.
const LAST_BYTES: Duration = Duration::from_millis(100);
/// The buffers of idle lanes are given back this often.
const TRIM_EVERY: Duration = Duration::from_secs(1);
/// A client remembers this many of the ports that a server has named last.
const MAX_PORTS: usize = 256;

pub struct Supervisor {
    pub group: Arc<Group>,
    pub rails: Rails,
    watchdog: Watchdog,
    /// The attempt that the watchdog is watching, by its key.
    watched: u64,
    next_tick: Option<Instant>,
    next_trim: Option<Instant>,
    /// When the last rail fell silent.
    rail_lost_at: Option<Instant>,
    /// How much the control connection had delivered when it was found to owe more, and the time.
    control_wait: Option<(u64, Instant)>,
    /// When the group was found without lanes, and its time of the last join then.
    idle_since: Option<(Instant, u64)>,
    /// Once the control connection is lost: when the group ends at the latest, and the will unless it has been read.
    ending: Option<(Instant, Option<WillReader>)>,
}

impl Supervisor {
    pub fn new(group: Arc<Group>, now: Instant) -> Self {
        groups::add(&group);
        Self {
            rails: Rails::new(group.clone(), now),
            group,
            watchdog: Watchdog::default(),
            watched: 0,
            next_tick: None,
            next_trim: None,
            rail_lost_at: None,
            control_wait: None,
            idle_since: None,
            ending: None,
        }
    }

    /// Does all that is due. Returns false once the group has ended.
    pub fn advance(&mut self, devices: &mut Devices, now: Instant) -> bool {
        let (phase, fault) = self.group.with(|state| {
            state.read_control();
            state.catch_up();
            state.mux.flush();
            (state.mux.phase(), state.rail_fault)
        });
        if let Some(obstacle) = fault {
            self.rails.fail(Failure::Own(Reason::of_own(obstacle)), now);
        }
        if phase != Phase::Gone && !load_in_background() {
            let messages = self.group.look(|state| std::mem::take(&mut state.messages));
            for message in messages.into_iter().filter(|_| phase == Phase::Open) {
                match message {
                    Message::Serves(port) => self.serve(port),
                    message => self.rails.handle_message(message, devices, now),
                }
            }
            self.rails.advance(devices, phase == Phase::Open, now);
        }
        self.watch_rail(now);
        self.watch_control(now);
        let goes_on = match phase {
            Phase::Open => self.linger(now),
            Phase::Ending => self.wind_down(now),
            Phase::Gone => false,
        };
        if !goes_on {
            self.rails.tear_down(None);
            self.group.with(|state| state.close());
            groups::remove(&self.group);
        }
        goes_on
    }

    /// The client may offer its connections to this port, and should try this server first.
    pub fn serve(&self, port: u16) {
        let mut ports = self.group.served_ports.lock();
        ports.retain(|known| *known != port);
        if ports.len() == MAX_PORTS {
            ports.remove(0);
        }
        ports.push(port);
        drop(ports);
        self.group.last_joined.store(clock::coarse_millis(), Relaxed);
        waiting::wake_all(&self.group.context.hosts);
    }

    fn watch_rail(&mut self, now: Instant) {
        if std::mem::replace(&mut self.watched, self.rails.key) != self.rails.key {
            self.rail_lost_at = std::mem::take(&mut self.watchdog).silent_since().or(self.rail_lost_at);
        }
        if self.next_trim.take_if(|at| *at <= now).is_some()
            && self.group.look(|state| state.mux.trim_idle_lanes())
        {
            self.next_trim = Some(now + TRIM_EVERY);
        }
        if self.next_tick.take_if(|at| *at <= now).is_some() {
            let verdict = self.group.with(|state| {
                state.mux.flush_all();
                let (sent, confirmed) = state.mux.rail_progress();
                let verdict = self.watchdog.tick(sent, confirmed, now);
                if verdict == Verdict::Ask {
                    state.mux.ask_for_confirmation();
                }
                state.is_watched = state.mux.is_unsettled();
                verdict
            });
            if verdict == Verdict::Dead {
                self.rails.fail_rail(now);
                return self.watch_rail(now);
            }
        }
        let (is_watched, is_up) = self.group.look(|state| (state.is_watched, state.mux.is_rail_up()));
        self.rail_lost_at.take_if(|_| is_up);
        if is_watched {
            self.next_tick.get_or_insert(now + TICK);
            self.next_trim.get_or_insert(now + TRIM_EVERY);
        }
    }

    fn watch_control(&mut self, now: Instant) {
        self.group.look(|state| {
            let progress = state.mux.control_progress().filter(|_| state.mux.phase() == Phase::Open);
            self.control_wait.take_if(|(delivered, _)| Some(*delivered) != progress);
            let since = progress.map(|delivered| self.control_wait.get_or_insert((delivered, now)).1);
            state.silent_since = since
                .filter(|since| now - *since >= CONTROL_SILENCE)
                .map(|since| self.rail_lost_at.unwrap_or(since).min(since));
        });
    }

    fn linger(&mut self, now: Instant) -> bool {
        let (is_idle, last_joined) =
            (self.group.look(|state| state.mux.lane_count() == 0), self.group.last_joined.load(Relaxed));
        self.idle_since.take_if(|(_, joined)| !is_idle || *joined != last_joined);
        if is_idle && now - self.idle_since.get_or_insert((now, last_joined)).0 >= LINGER {
            self.idle_since = None;
            self.group.close_if_idle();
        }
        true
    }

    /// If the peer lives, its lanes return to TCP over the rail meanwhile. If not, its will says how they ended.
    fn wind_down(&mut self, now: Instant) -> bool {
        let (deadline, reader) =
            self.ending.get_or_insert_with(|| (now + ENDING_LIMIT, Some(WillReader::default())));
        self.group.with(|state| {
            if let (Some(will), Some(socket), 1..) =
                (reader.as_mut(), &state.peers_will, state.mux.lane_count())
            {
                match will.read(socket) {
                    Ok(None) => {}
                    Ok(Some(bytes)) => {
                        state.catch_up();
                        *deadline = if state.mux.handle_will(bytes) { now + LAST_BYTES } else { now };
                        *reader = None;
                    }
                    Err(_) => {
                        *deadline = now + LAST_BYTES;
                        *reader = None;
                    }
                }
            }
            state.mux.lane_count() > 0 && now < *deadline
        })
    }

    /// When [`Self::advance`] must be called, if nothing happens before.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        if load_in_background() {
            return Some(now + SOON);
        }
        let control = self.control_wait.map(|(_, since)| now + ((now - since) / 2).clamp(SOON, TICK));
        let idle = self.idle_since.map(|(since, _)| since + LINGER);
        let ending = self.ending.as_ref().map(|(deadline, _)| *deadline.min(&(now + TICK)));
        [self.rails.deadline, self.next_tick, self.next_trim, control, idle, ending]
            .into_iter()
            .flatten()
            .min()
    }
}
