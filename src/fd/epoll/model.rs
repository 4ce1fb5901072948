//! stateright visits every history of threads that wait on a set while its one level-triggered item changes places.
//!
//! The decisions are made by the real [`Mode`]. The steps around them follow `kernel_call`, `wait` and `Item::place`,
//! and each is one atomic operation, system call or locked section there.

use stateright::{Checker, Model, Property};

use super::mode::{Mark, Mode};

const LOST_WAKE_UP: &str = "no thread stays asleep while the file is ready";
const REPORTED_TWICE: &str = "no call reports the item twice";
const MISSED: &str = "a call that does not wait reports what was ready before it";

/// One step of the thread that changes the set.
#[derive(Clone, Copy, Debug)]
enum Change {
    LockItem,
    CountMove,
    RemoveFromKernel,
    SetHasToken(bool),
    SetIsKernels(bool),
    AddToKernel(KernelEntry),
    CheckRecall,
    LeaveKernelMode,
    Recall,
    /// Records whether the library reports the item, and releases its lock.
    UnlockItem(bool),
    Notify,
    /// The lane's unread bytes are resent over TCP.
    FallBack,
}

/// A socket gets a lane, and later falls back to TCP.
const TO_LANE_AND_BACK: &[Change] = {
    use Change::*;
    &[
        LockItem,
        CountMove,
        RemoveFromKernel,
        SetIsKernels(false),
        SetHasToken(true),
        AddToKernel(KernelEntry::Token),
        CheckRecall,
        Recall,
        CountMove,
        UnlockItem(true),
        Notify,
        FallBack,
        LockItem,
        CountMove,
        SetHasToken(false),
        RemoveFromKernel,
        AddToKernel(KernelEntry::ProgramsData),
        CountMove,
        SetIsKernels(true),
        UnlockItem(false),
        Notify,
    ]
};
/// The first part of that, after which the lane stays.
const TO_LANE: &[Change] = TO_LANE_AND_BACK.split_at(11).0;
/// The program adds a native socket, which is never in the kernel's set.
const ADD_NATIVE: &[Change] = {
    use Change::*;
    &[LeaveKernelMode, Recall, SetIsKernels(false), UnlockItem(true), Notify]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum KernelEntry {
    Absent,
    ProgramsData,
    Token,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Stage {
    Start,
    InKernel(Mark),
    TakeTokensAfterKernel(Mark),
    Decide(Mark),
    Leave { is_over: bool },
    PassRecallOn { is_over: bool },
    Subscribe,
    AskKernel(Mark),
    TakeTokens(Mark),
    Pop(Mark),
    Check(Mark),
    Conclude(Mark),
    AwaitMove,
    Asleep,
    Return,
    Done,
}

/// One call of `epoll_wait`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Waiter {
    stage: Stage,
    /// How many events the kernel last gave it, and whether the item's token was among them.
    got: usize,
    got_token: bool,
    took_recall: bool,
    is_woken: bool,
    reports: usize,
    was_ready_at_start: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    mode: Mode,
    waiters: Vec<Waiter>,
    /// How many of the changes have been made.
    changes: usize,
    must_recall: bool,
    entry: KernelEntry,
    has_token_edge: bool,
    is_recall_armed: bool,
    has_token: bool,
    is_item_locked: bool,
    is_ours: bool,
    is_kernels: bool,
    is_queued: bool,
    /// Where the socket's bytes have arrived. Nobody reads them.
    has_tcp_bytes: bool,
    has_library_bytes: bool,
    has_fallen_back: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Waiter(usize),
    Change,
    BytesOnTcp,
    BytesInLibrary,
}

/// A rule that a test leaves out, to show that the model notices.
#[derive(Clone, Copy, PartialEq)]
enum Omit {
    Nothing,
    PassingRecallOn,
    RepeatingRecall,
    MayAddItem,
    LookingAgain,
}

struct Scenario {
    changes: &'static [Change],
    starts_in_kernel: bool,
    waiters: usize,
    /// The calls have no time-out. Otherwise theirs is zero.
    blocks: bool,
    omit: Omit,
}

impl World {
    fn is_ready(&self) -> bool {
        self.has_tcp_bytes || self.has_library_bytes
    }

    fn kernel_reports_item(&self) -> bool {
        self.entry == KernelEntry::ProgramsData && self.has_tcp_bytes
    }

    fn kernel_has_events(&self) -> bool {
        self.kernel_reports_item() || self.has_token_edge || self.is_recall_armed
    }

    /// The kernel's `epoll_wait` returns.
    fn take_kernel_events(&mut self, index: usize) {
        let reports = usize::from(self.kernel_reports_item());
        let waiter = &mut self.waiters[index];
        waiter.reports = reports;
        waiter.got_token = std::mem::take(&mut self.has_token_edge);
        let got_recall = std::mem::take(&mut self.is_recall_armed);
        waiter.took_recall |= got_recall && !matches!(waiter.stage, Stage::InKernel(_));
        waiter.got = reports + usize::from(waiter.got_token) + usize::from(got_recall);
    }

    fn take_tokens(&mut self, index: usize) {
        if std::mem::take(&mut self.waiters[index].got_token) && self.has_token {
            self.notify();
        }
    }

    fn notify(&mut self) {
        if !self.is_kernels && !std::mem::replace(&mut self.is_queued, true) {
            for waiter in &mut self.waiters {
                waiter.is_woken = true;
            }
        }
    }

    fn bytes_arrive_on_tcp(&mut self) {
        self.has_tcp_bytes = true;
        self.has_token_edge = self.entry == KernelEntry::Token;
    }

    fn change(&mut self, change: Change) {
        match change {
            Change::LockItem => self.is_item_locked = true,
            Change::CountMove => self.mode.count_move(),
            Change::RemoveFromKernel => {
                self.entry = KernelEntry::Absent;
                self.has_token_edge = false;
            }
            Change::SetHasToken(has_token) => {
                self.has_token = has_token;
                self.mode.set_has_tokens(has_token);
            }
            Change::SetIsKernels(is_kernels) => self.is_kernels = is_kernels,
            Change::AddToKernel(entry) => {
                self.entry = entry;
                self.has_token_edge = entry == KernelEntry::Token && self.has_tcp_bytes;
            }
            Change::CheckRecall => self.must_recall = self.mode.needs_recall(),
            Change::LeaveKernelMode => self.must_recall = self.mode.leave_kernel_mode(),
            Change::Recall => self.is_recall_armed |= std::mem::take(&mut self.must_recall),
            Change::UnlockItem(is_ours) => {
                self.is_ours = is_ours;
                self.is_item_locked = false;
            }
            Change::Notify => self.notify(),
            Change::FallBack => {
                self.has_fallen_back = true;
                if std::mem::take(&mut self.has_library_bytes) {
                    self.bytes_arrive_on_tcp();
                }
            }
        }
        self.changes += 1;
    }
}

impl Scenario {
    /// Takes one step of a call. Returns `None` if the call is blocked or over.
    fn step(&self, world: &mut World, index: usize) -> Option<Stage> {
        let waiter = world.waiters[index];
        let after_kernel = |is_over| if is_over { Stage::Done } else { Stage::Subscribe };
        Some(match waiter.stage {
            Stage::Start => {
                world.waiters[index].was_ready_at_start = world.is_ready();
                world.mode.enter_kernel().map_or(Stage::Subscribe, Stage::InKernel)
            }
            Stage::InKernel(mark) if world.kernel_has_events() || !self.blocks => {
                world.take_kernel_events(index);
                Stage::TakeTokensAfterKernel(mark)
            }
            Stage::TakeTokensAfterKernel(mark) => {
                world.take_tokens(index);
                Stage::Decide(mark)
            }
            Stage::Decide(mark) => {
                Stage::Leave { is_over: world.mode.ends_kernel_wait(mark, waiter.got, waiter.reports) }
            }
            Stage::Leave { is_over } => match world.mode.leave_kernel() && self.omit != Omit::PassingRecallOn
            {
                true => Stage::PassRecallOn { is_over },
                false => after_kernel(is_over),
            },
            Stage::PassRecallOn { is_over } => {
                world.is_recall_armed = true;
                after_kernel(is_over)
            }
            Stage::Subscribe => {
                world.waiters[index].is_woken = false;
                Stage::AskKernel(world.mode.mark())
            }
            Stage::AskKernel(mark) => {
                world.take_kernel_events(index);
                Stage::TakeTokens(mark)
            }
            Stage::TakeTokens(mark) => {
                world.take_tokens(index);
                Stage::Pop(mark)
            }
            Stage::Pop(mark) if std::mem::take(&mut world.is_queued) => Stage::Check(mark),
            Stage::Pop(mark) => Stage::Conclude(mark),
            Stage::Check(mark) if !world.is_item_locked => {
                if !world.mode.may_add_item(mark, waiter.reports) && self.omit != Omit::MayAddItem {
                    world.notify();
                } else if world.is_ours && world.is_ready() {
                    world.waiters[index].reports += 1;
                    world.notify();
                }
                Stage::Conclude(mark)
            }
            Stage::Conclude(_) if waiter.reports > 0 => Stage::Return,
            Stage::Conclude(mark) if world.mode.has_moved_since(mark) && self.omit != Omit::LookingAgain => {
                Stage::AwaitMove
            }
            Stage::Conclude(_) if self.blocks => Stage::Asleep,
            Stage::Conclude(_) => Stage::Return,
            // A mark that is already out of date is one that was taken during a move.
            Stage::AwaitMove if !world.mode.has_moved_since(world.mode.mark()) => Stage::Subscribe,
            Stage::Asleep if waiter.is_woken || world.kernel_has_events() => Stage::Subscribe,
            Stage::Return
                if waiter.took_recall && world.mode.needs_recall() && self.omit != Omit::RepeatingRecall =>
            {
                Stage::PassRecallOn { is_over: true }
            }
            Stage::Return => Stage::Done,
            Stage::InKernel(_) | Stage::Check(_) | Stage::AwaitMove | Stage::Asleep | Stage::Done => {
                return None;
            }
        })
    }

    fn is_stuck(&self, world: &World) -> bool {
        let is_waiting = |index: usize| world.waiters[index].stage != Stage::Done;
        let can_step = |index: usize| self.step(&mut world.clone(), index).is_some();
        world.changes == self.changes.len()
            && (0..self.waiters).any(is_waiting)
            && !(0..self.waiters).any(can_step)
    }
}

impl Model for Scenario {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let waiter = Waiter {
            stage: Stage::Start,
            got: 0,
            got_token: false,
            took_recall: false,
            is_woken: false,
            reports: 0,
            was_ready_at_start: false,
        };
        // The set may be in library mode from the start, because of some other item.
        [true, false]
            .map(|may_wait_in_kernel| World {
                mode: Mode::new(may_wait_in_kernel),
                waiters: vec![waiter; self.waiters],
                changes: 0,
                must_recall: false,
                entry: if self.starts_in_kernel { KernelEntry::ProgramsData } else { KernelEntry::Absent },
                has_token_edge: false,
                is_recall_armed: false,
                has_token: false,
                is_item_locked: false,
                is_ours: false,
                is_kernels: true,
                is_queued: false,
                has_tcp_bytes: false,
                has_library_bytes: false,
                has_fallen_back: false,
            })
            .into()
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        actions.extend((0..self.waiters).map(Action::Waiter));
        actions.push(Action::Change);
        if !world.is_ready() && self.starts_in_kernel {
            actions.push(Action::BytesOnTcp);
        }
        if !world.is_ready() && world.is_ours && !world.has_fallen_back {
            actions.push(Action::BytesInLibrary);
        }
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let mut world = world.clone();
        match action {
            Action::Waiter(index) => world.waiters[index].stage = self.step(&mut world, index)?,
            Action::Change => world.change(*self.changes.get(world.changes)?),
            Action::BytesOnTcp => world.bytes_arrive_on_tcp(),
            Action::BytesInLibrary => {
                world.has_library_bytes = true;
                world.notify();
            }
        }
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always(LOST_WAKE_UP, |model, world| {
                !(world.is_ready() && model.is_stuck(world))
            }),
            Property::<Self>::always(REPORTED_TWICE, |_, world| {
                world.waiters.iter().all(|waiter| waiter.reports < 2)
            }),
            Property::<Self>::always(MISSED, |model, world| {
                let must_report = |waiter: &&Waiter| {
                    waiter.stage == Stage::Done && (model.blocks || waiter.was_ready_at_start)
                };
                world.waiters.iter().filter(must_report).all(|waiter| waiter.reports > 0)
            }),
            Property::<Self>::sometimes("a thread is recalled", |_, world| world.is_recall_armed),
            Property::<Self>::sometimes("every call reports bytes that the kernel never saw", |_, world| {
                world.has_library_bytes && world.waiters.iter().all(|waiter| waiter.reports == 1)
            }),
        ]
    }
}

const SWITCHING: Scenario =
    Scenario { changes: TO_LANE, starts_in_kernel: true, waiters: 2, blocks: true, omit: Omit::Nothing };
const NATIVE: Scenario = Scenario { changes: ADD_NATIVE, starts_in_kernel: false, waiters: 3, ..SWITCHING };
const POLLING: Scenario = Scenario { changes: TO_LANE_AND_BACK, waiters: 1, blocks: false, ..SWITCHING };

fn check(scenario: Scenario) {
    let checker = scenario.checker().spawn_bfs().join();
    eprintln!("{} states", checker.unique_state_count());
    checker.assert_properties();
}

#[test]
fn two_threads_wait_while_a_socket_gets_a_lane() {
    check(SWITCHING);
}

#[test]
fn two_threads_wait_while_a_socket_gets_a_lane_and_loses_it() {
    check(Scenario { changes: TO_LANE_AND_BACK, ..SWITCHING });
}

#[test]
fn three_threads_wait_while_a_native_socket_is_added() {
    check(NATIVE);
}

#[test]
fn a_call_that_does_not_wait_overlaps_both_moves() {
    check(POLLING);
}

#[test]
fn each_rule_is_needed() {
    for (scenario, fault) in [
        (Scenario { omit: Omit::PassingRecallOn, ..NATIVE }, LOST_WAKE_UP),
        (Scenario { omit: Omit::RepeatingRecall, ..NATIVE }, LOST_WAKE_UP),
        (Scenario { omit: Omit::MayAddItem, changes: TO_LANE_AND_BACK, ..SWITCHING }, REPORTED_TWICE),
        (Scenario { omit: Omit::LookingAgain, ..POLLING }, MISSED),
    ] {
        scenario.checker().spawn_bfs().join().assert_any_discovery(fault);
    }
}
