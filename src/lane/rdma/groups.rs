//! The groups that this process has with other hosts, and the reading of their rails by whichever thread is at work.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Instant;

use libc::pollfd;
use smallvec::SmallVec;

use super::group::Group;
use super::{listeners, poller};
use crate::proto::lane::handshake::{Ends, Hosts};
use crate::runtime::due::DueList;
use crate::runtime::notify::{Events, Watcher};
use crate::runtime::progress::{self, Backend, PollSet};
use crate::sys::Lock;
use crate::sys::process::PerProcess;

pub type List = SmallVec<[Arc<Group>; 4]>;

#[derive(Default)]
pub struct Groups {
    by_hosts: Lock<BTreeMap<Hosts, Vec<Arc<Group>>>>,
    count: AtomicUsize,
    /// The groups whose rails have news.
    due: DueList<Arc<Group>>,
}

pub static GROUPS: PerProcess<Groups> = PerProcess::new();

pub fn add(group: &Arc<Group>) {
    let groups = GROUPS.get();
    groups.by_hosts.lock().entry(group.context.hosts.hosts()).or_default().push(group.clone());
    groups.count.fetch_add(1, Relaxed);
}

pub fn remove(group: &Arc<Group>) {
    let (groups, hosts) = (GROUPS.get(), group.context.hosts.hosts());
    let mut by_hosts = groups.by_hosts.lock();
    let list = by_hosts.entry(hosts).or_default();
    list.retain(|other| !Arc::ptr_eq(other, group));
    if list.is_empty() {
        by_hosts.remove(&hosts);
    }
    groups.count.fetch_sub(1, Relaxed);
}

pub fn any_exists() -> bool {
    GROUPS.existing().is_some_and(|groups| groups.count.load(Relaxed) > 0)
}

/// The groups between the hosts of a connection for which `is_wanted` holds.
pub fn between(ends: &Ends, is_wanted: impl Fn(&Group) -> bool) -> List {
    let Some(groups) = GROUPS.existing() else { return List::new() };
    let by_hosts = groups.by_hosts.lock();
    by_hosts.get(&ends.hosts()).into_iter().flatten().filter(|group| is_wanted(group)).cloned().collect()
}

pub fn has_group_with(ends: &Ends) -> bool {
    GROUPS.existing().is_some_and(|groups| groups.by_hosts.lock().contains_key(&ends.hosts()))
}

/// The groups that serve a client's connection, or that have offered a server's.
pub fn partners(ends: &Ends) -> List {
    if ends.is_client {
        return between(ends, |group| group.served_ports.lock().contains(&ends.peer.port()));
    }
    let mut list = between(ends, |group| group.offer_count.load(Relaxed) > 0);
    list.retain(|group| {
        group.look(|state| {
            group.offer_count.store(state.mux.offer_count(), Relaxed);
            state.mux.has_offer(ends.ports())
        })
    });
    list
}

/// Whether a connection could join a group that exists, and carry its bytes there.
pub fn has_partner(ends: &Ends) -> bool {
    any_exists() && partners(ends).iter().any(|group| !ends.is_client || group.has_rail.load(Relaxed))
}

pub fn end_idle_groups_if(is_chosen: impl Fn(&Group) -> bool) {
    let Some(groups) = GROUPS.existing() else { return };
    let chosen: List =
        groups.by_hosts.lock().values().flatten().filter(|group| is_chosen(group)).cloned().collect();
    chosen.iter().for_each(|group| group.close_if_idle());
}

/// Starts to end every group that has no lane.
pub fn end_idle_groups() {
    end_idle_groups_if(|_| true);
}

/// Lists a group as due whenever its rail changes.
pub struct RailWatcher(pub Weak<Group>);

impl Watcher for RailWatcher {
    fn notify(self: Arc<Self>, _: Events) {
        if let Some(group) = self.0.upgrade().filter(|group| !group.is_due.swap(true, SeqCst)) {
            GROUPS.get().due.push(group);
        }
    }
}

impl Backend for Groups {
    #[inline]
    fn drive(&self) {
        self.due.work_off(1, |group| {
            if group.is_due.load(SeqCst) {
                group.pump();
            }
        });
    }

    fn arm(&self, _: &mut PollSet) {
        self.drive();
        if self.due.has_any() {
            progress::kick();
        }
    }

    fn has_connections(&self) -> bool {
        false
    }

    fn end_lingering(&self) {
        listeners::close_all();
        end_idle_groups();
    }

    fn is_idle(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    fn service(&self, _: &[pollfd], _: &mut PollSet) -> Option<Instant> {
        self.drive();
        self.due.has_any().then(Instant::now)
    }

    fn close_idle_descriptors(&self) {
        poller::close();
    }
}
