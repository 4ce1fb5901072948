//! A lane's link over RDMA, which is its slot in a group.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::group::{Group, Notifier, State};
use crate::lane::link::{Link, Silence};
use crate::proto::lane::mux::Phase;
use crate::proto::lane::{LaneStatus, SendWindow, View};
use crate::rdma::{Description, Take, Transport};
use crate::status::Reason;

/// Dropping it leaves the slot, which also withdraws an offer.
pub struct RdmaLink {
    pub group: Arc<Group>,
    index: usize,
    notifier: Arc<Notifier>,
    /// Something has been published or asked since the last flush.
    is_unflushed: bool,
    /// What the group said at the last view.
    obstacle: Option<Reason>,
    is_ending: bool,
    is_cut: bool,
    awaits_explanation: bool,
}

impl RdmaLink {
    /// `take` gets a slot of the group's for an observer.
    pub fn new(
        group: &Arc<Group>,
        notifier: Arc<Notifier>,
        take: impl FnOnce(&mut State, Arc<Notifier>) -> Option<usize>,
    ) -> Option<Self> {
        let (index, obstacle) = group.with(|state| Some((take(state, notifier.clone())?, state.obstacle)))?;
        Some(Self {
            group: group.clone(),
            index,
            notifier,
            is_unflushed: true,
            obstacle,
            is_ending: false,
            is_cut: false,
            awaits_explanation: false,
        })
    }

    /// Whether the server has claimed the offer. `None` once it never will.
    pub fn is_claimed(&self) -> Option<bool> {
        self.group.look(|state| match state.mux.is_claimed(self.index) {
            false if state.mux.phase() != Phase::Open => None,
            is_claimed => Some(is_claimed),
        })
    }

    #[inline]
    fn look<T>(&self, work: impl FnOnce(&mut State, usize) -> T) -> T {
        self.group.look(|state| work(state, self.index))
    }

    #[inline]
    fn with<T>(&self, work: impl FnOnce(&mut State, usize) -> T) -> T {
        self.group.with(|state| work(state, self.index))
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.with(|state, index| {
            state.mux.leave(index);
            state.mux.flush();
            // The supervisor must learn that the group may be idle.
            state.needs_supervisor |= state.mux.lane_count() == 0 && !state.is_watched;
        });
    }
}

impl Link for RdmaLink {
    #[inline]
    fn flush(&mut self) {
        if std::mem::take(&mut self.is_unflushed) {
            self.with(|state, _| state.mux.flush());
        }
    }

    fn is_within_process(&self) -> bool {
        self.group.is_within_process
    }

    fn has_news(&self) -> bool {
        self.notifier.has_news.load(SeqCst)
    }

    fn view(&mut self) -> View {
        self.notifier.has_news.store(false, SeqCst);
        // Reading the rail may leave answers to send.
        self.is_unflushed = true;
        self.group.with(|state| {
            state.catch_up();
            self.obstacle = state.obstacle.filter(|_| !state.mux.is_rail_up());
            self.is_ending = state.mux.phase() != Phase::Open;
            self.is_cut = state.mux.cut(self.index).is_some();
            self.awaits_explanation = state.mux.awaits_explanation(self.index);
            state.mux.view(self.index)
        })
    }

    fn obstacle(&self) -> Option<Reason> {
        self.obstacle
    }

    fn is_cut(&self) -> bool {
        self.is_cut
    }

    fn silence(&self) -> Option<Silence> {
        self.look(|state, index| {
            Some(Silence { since: state.silent_since?, has_lost_bytes: state.mux.cut(index)? })
        })
    }

    fn is_ending(&self) -> bool {
        self.is_ending
    }

    fn publish(&mut self, status: LaneStatus) {
        self.is_unflushed = true;
        self.look(|state, index| state.mux.publish(index, status));
    }

    fn handle_close(&mut self) {
        self.look(|state, index| state.mux.close(index));
    }

    fn handle_fin(&mut self) {
        self.is_unflushed = true;
        self.with(|state, index| {
            state.read_control();
            state.mux.report_fin(index);
        });
    }

    fn awaits_explanation(&self) -> bool {
        self.awaits_explanation
    }

    fn lose(&mut self) {
        self.look(|state, index| state.mux.abandon(index));
        self.notifier.has_news.store(true, SeqCst);
    }

    fn check_peer(&mut self) {
        self.with(|state, _| state.read_control());
    }

    #[inline]
    fn write(&mut self, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        let sent = self.with(|state, index| state.mux.write(index, data, skip, limit));
        // A write may reap completions, and a program that only writes makes no other call that would act on them.
        if self.group.is_due.load(Relaxed) {
            self.group.pump();
        }
        sent
    }

    fn is_writable(&mut self) -> bool {
        self.look(|state, index| state.mux.is_writable(index))
    }

    fn acknowledged(&mut self) -> u32 {
        self.look(|state, index| state.mux.acknowledged(index))
    }

    fn send_window(&mut self) -> SendWindow {
        self.look(|state, index| SendWindow {
            acknowledged: state.mux.acknowledged(index),
            has_room: state.mux.is_writable(index),
        })
    }

    fn has_unconsumed(&mut self) -> Option<bool> {
        self.is_unflushed = true;
        self.look(|state, index| state.mux.has_unconsumed(index))
    }

    fn recall(&mut self) -> Vec<u8> {
        self.look(|state, index| state.mux.recall(index))
    }

    fn grow(&mut self, limit: usize) -> usize {
        self.look(|state, index| state.mux.grow(index, limit))
    }

    fn trim(&mut self) -> bool {
        self.look(|state, index| state.mux.trim(index))
    }

    fn unread(&mut self) -> usize {
        self.look(|state, index| state.mux.unread(index))
    }

    #[inline]
    fn read(&mut self, into: &mut [&mut [u8]], skip: usize, take: Take) -> usize {
        let (got, owes_report) = self.look(|state, index| {
            let got = state.mux.peek(index, into, skip, take.copy);
            (got, take.consume && got > 0 && state.mux.consume(index, got))
        });
        self.is_unflushed |= owes_report;
        got
    }

    fn skip(&mut self) {
        self.look(|state, index| state.mux.skip(index));
    }

    fn description(&self) -> Option<Description> {
        self.look(|state, _| state.mux.rail().map(|rail| rail.description().clone()))
    }
}
