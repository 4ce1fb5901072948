//! `epoll_create` and `epoll_ctl`.

use std::any::Any;
use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};
use rustix::event::epoll::{self, CreateFlags};

use super::exposure::Exposure;
use super::item::{Epoll, Item, ItemState};
use super::mode::Mode;
use super::set::EXCLUSIVE;
use super::{exec, sharing};
use crate::fd::file::{Backing, Entry, Registration, downcast};
use crate::fd::readiness::Reported;
use crate::fd::table;
use crate::runtime::notify::{ANY, Events, Watcher};
use crate::runtime::{Outcome, Stop, guard};
use crate::sys::{Errno, Result, heap, kernel, process};

/// Makes a set. Without `may_wait_in_kernel`, it is in library mode from the start.
pub fn create(flags: i32, may_wait_in_kernel: bool) -> Outcome<RawFd> {
    make(flags, || Epoll::new(may_wait_in_kernel))
}

/// Makes a set that the kernel's `poll` and `epoll` can watch.
pub fn create_exposed(flags: i32) -> Outcome<RawFd> {
    make(flags, Epoll::exposed)
}

fn make(flags: i32, new: impl FnOnce() -> Epoll) -> Outcome<RawFd> {
    guard::run(|| {
        if process::skipped_fork_handlers() || !heap::has_room() {
            return Err(Stop::Pass);
        }
        let fd = epoll::create(CreateFlags::from_bits_retain(flags as u32))?;
        Ok(table::adopt(fd, Arc::new(new()))?)
    })
}

/// Carries out `epoll_ctl` if `fd` is ours. `may_wait_in_kernel` applies if the set turns out to be a new one to us.
pub fn control(
    set_fd: RawFd,
    operation: i32,
    fd: RawFd,
    (events, data): (Events, u64),
    may_wait_in_kernel: fn() -> bool,
) -> Outcome<()> {
    if !table::is_tracked(set_fd) {
        exec::before_unknown_set(set_fd);
    } else if operation != EPOLL_CTL_DEL {
        sharing::before_arming(set_fd, fd);
    }
    let is_returning = guard::run(|| {
        let target = table::get(fd).ok_or(Stop::Pass)?;
        // The set may have been made where no hook saw it. Only an epoll set gives ENOENT here.
        if operation == EPOLL_CTL_ADD
            && !table::is_tracked(set_fd)
            && kernel::epoll_ctl(set_fd, EPOLL_CTL_MOD, fd, events & !EXCLUSIVE, data) == Err(Errno::NOENT)
        {
            let set = Epoll::new(may_wait_in_kernel());
            set.has_unknown_users.store(kernel::is_close_on_exec(set_fd) == Ok(false), Relaxed);
            table::insert(set_fd, Arc::new(set))?;
        }
        let set: Arc<Epoll> = table::get(set_fd).and_then(downcast).ok_or(Stop::Pass)?;
        let change = || apply(&set, operation, fd, target.clone(), events, data);
        // A look at a listener would make this process one that accepts there, and take connections from its workers.
        if set.exposure.as_ref().is_some_and(Exposure::is_unused) { change() } else { set.looking(change) }?;
        Ok(operation == EPOLL_CTL_ADD
            && target.is_switchable()
            && target.backing() != Backing::Kernel
            && !set.take_ownership())
    })?;
    if is_returning {
        sharing::return_new_member(fd);
    }
    Ok(())
}

fn apply(
    set: &Arc<Epoll>,
    operation: i32,
    fd: RawFd,
    target: Entry,
    events: Events,
    data: u64,
) -> Outcome<()> {
    let mut items = set.items.lock();
    let key = (fd, target.file().serial);
    match items.get(&key) {
        Some(item) => {
            let mut state = item.state.lock();
            if change(set, item, &mut state, operation, (events, data))? == Change::Remove {
                let removed = item.place(set, &mut state, Backing::Library);
                drop(state);
                item.detach();
                items.remove(&key);
                removed?;
            }
        }
        None if operation == EPOLL_CTL_ADD => _ = items.insert(key, add(set, fd, target, events, data)?),
        None if target.backing() == Backing::Kernel => return Err(Stop::Pass),
        None => return Err(Errno::NOENT.into()),
    }
    Ok(())
}

fn add(set: &Arc<Epoll>, fd: RawFd, target: Entry, events: Events, data: u64) -> Result<Arc<Item>> {
    if target.may_leave_kernel() && set.change_mode(Mode::leave_kernel_mode) {
        set.recall();
    }
    let item = Item::new(set, target, fd, events, data);
    item.target.file().items.lock().push(item.clone());
    let placed = {
        // The backing is read under the lock, so that a change of it cannot be overtaken.
        let mut state = item.state.lock();
        item.place(set, &mut state, item.target.backing())
    };
    placed.inspect_err(|_| item.detach())?;
    item.target.file().source.subscribe(item.clone());
    item.arm(events);
    Ok(item)
}

#[derive(PartialEq)]
enum Change {
    Keep,
    Remove,
}

/// Applies an operation to an item that exists, though the program may have removed it.
fn change(
    set: &Epoll,
    item: &Arc<Item>,
    state: &mut ItemState,
    operation: i32,
    (events, data): (Events, u64),
) -> Result<Change> {
    let target = &item.target;
    item.follow_removal(set, state);
    // Another process that shares the set may have removed such an entry, so only the kernel knows if it exists.
    let is_kernels = state.backing == Some(Backing::Kernel) && target.backing() == Backing::Kernel;
    match operation {
        EPOLL_CTL_ADD if !state.is_removed && !is_kernels => return Err(Errno::EXIST),
        EPOLL_CTL_MOD | EPOLL_CTL_DEL if state.is_removed => return Err(Errno::NOENT),
        EPOLL_CTL_MOD if (events | state.events) & EXCLUSIVE != 0 => return Err(Errno::INVAL),
        EPOLL_CTL_DEL => {
            let may_keep_token =
                target.is_switchable() && !target.is_shared() && target.backing() == Backing::Both;
            if !may_keep_token || state.token.is_none() {
                return Ok(Change::Remove);
            }
            state.is_removed = true;
            item.disarm();
        }
        _ => {
            let backing = target.backing();
            if state.backing == Some(Backing::Kernel) && (is_kernels || backing == Backing::Kernel) {
                set.kernel_ctl(operation, item.fd, events, data)?;
            }
            state.events = events;
            state.data = data;
            state.is_removed = false;
            state.reported = Reported::default();
            (state.questions, state.has_fired_in_kernel) = (0, false);
            item.arm(events);
            item.place(set, state, backing)?;
            item.clone().notify(ANY);
        }
    }
    Ok(Change::Keep)
}

/// Has `replace` put a new file behind each descriptor of `old`, and gives it the same places in epoll sets.
pub fn carry_over(old: Entry, replace: impl Fn(RawFd) -> Result<()>) {
    let items = old.file().items.lock().clone();
    let fds = old.file().fds.lock().clone();
    let place = |item: &Arc<dyn Registration>| {
        let item: &Item = (&**item as &dyn Any).downcast_ref()?;
        let (set, state) = (item.set.upgrade()?, item.state.lock());
        Some((set, item.fd, state.events, state.data))
    };
    let places: Vec<_> = items.iter().filter_map(place).collect();
    for (set, fd, ..) in &places {
        let _ = apply(set, EPOLL_CTL_DEL, *fd, old.clone(), 0, 0);
    }
    for fd in fds {
        let _ = replace(fd);
    }
    for (set, fd, events, data) in places {
        if let Some(new) = table::get(fd) {
            let _ = apply(&set, EPOLL_CTL_ADD, fd, new, events, data);
        }
    }
}

/// Lists the switchable files in the set `fd`, with the numbers that they were added under.
pub fn members(fd: RawFd) -> Vec<(RawFd, Entry)> {
    let Ok(set) = table::find::<Epoll>(fd) else { return Vec::new() };
    let items = set.items.lock();
    let members = items.values().filter(|item| item.target.is_switchable() && item.is_registered());
    members.map(|item| (item.fd, item.target.clone())).collect()
}

/// The serial numbers of the switchable files in those sets whose descriptors `is_chosen` picks.
pub fn members_of_sets(is_chosen: impl Fn(RawFd) -> bool) -> BTreeSet<u64> {
    let sets = table::all::<Epoll>().filter(|(fd, _)| is_chosen(*fd));
    sets.flat_map(|(fd, _)| members(fd)).map(|(_, member)| member.file().serial).collect()
}

/// Whether `fd` is a set that this process got through a fork.
pub fn is_inherited(fd: RawFd) -> bool {
    table::find::<Epoll>(fd).is_ok_and(|set| set.is_inherited.load(Relaxed))
}
