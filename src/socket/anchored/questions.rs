//! The questions that go with a connection's writes while its peer is on trial. See `proto::lane::chain::challenge`.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::anchor::Anchor;
use super::fall_back;
use crate::fd::table;
use crate::lane::Lane;
use crate::runtime::guard;
use crate::sys;

/// The longest that a write is held up, even on a non-blocking socket.
const ANSWER_LIMIT: Duration = Duration::from_millis(5);

/// Makes a write, with a question just before it or just after it if one is due.
#[inline]
pub fn around<T>(fd: RawFd, write: impl FnOnce() -> T) -> T {
    let toss = guard::run(|| {
        let anchor = table::find::<Anchor>(fd)?;
        let is_due =
            anchor.is_on_trial.load(Relaxed) && anchor.lane().is_some_and(|lane| lane.has_question());
        Ok(is_due.then(|| sys::random().ok().map(|[byte]| byte % 2 == 0)).flatten())
    });
    let Ok(Some(asks_first)) = toss else { return write() };
    if asks_first {
        ask(fd);
    }
    let result = write();
    if !asks_first {
        ask(fd);
    }
    result
}

#[cold]
fn ask(fd: RawFd) {
    let (start, mut has_asked) = (Instant::now(), false);
    let mut is_done = |lane: &Lane| {
        has_asked = has_asked || lane.try_to_ask();
        let is_late = start.elapsed() >= ANSWER_LIMIT;
        let is_answered = has_asked && !lane.awaits_answer();
        if is_late && !is_answered {
            lane.give_up_question();
        }
        is_answered || is_late
    };
    fall_back::wait_until(|| {
        table::find::<Anchor>(fd).ok().is_none_or(|anchor| anchor.lane().is_none_or(|lane| is_done(lane)))
    });
}
