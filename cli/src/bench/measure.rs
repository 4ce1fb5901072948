//! Runs one case in a client's worker: its streams side by side, first to warm up and then against the clock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::case::{Case, Direction, Test};
use super::client::Client;
use super::figures::{Interval, Run};
use super::job::{Event, Timing};
use super::latency::{Times, counts_of, new_times};
use super::load::Load;
use super::path::Before;

/// A stream's count of operations so far, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Progress(AtomicU64);

/// What one stream has done.
struct Outcome {
    operations: u64,
    lost: u64,
    elapsed: Duration,
    times: Times,
}

/// Repeats a stream's operation from `start` for `time`. `phase` spreads the streams of a paced case over its period.
fn drive(
    load: &mut Load,
    case: &Case,
    (start, time): (Instant, Duration),
    phase: f64,
    progress: &Progress,
) -> Result<Outcome> {
    // A small write takes less time than a look at the clock.
    let batch = if matches!(load, Load::Send { .. }) && case.rate.is_none() {
        (4096 / case.size).clamp(1, 64)
    } else {
        1
    };
    let period = case.rate.map(|rate| f64::from(case.streams) / rate);
    let (mut times, mut operations, mut steps, mut last) = (new_times(), 0, 0_u64, Instant::now());
    while steps == 0 || last - start < time {
        if let Some(period) = period {
            let due = Duration::from_secs_f64((steps as f64 + phase) * period);
            thread::sleep((start + due.min(time)).saturating_duration_since(last));
            if due >= time {
                break;
            }
            // A request that had to wait for the one before it counts from when it was due.
            last = if last > start + due && steps > 0 { start + due } else { Instant::now() };
        }
        let before = operations;
        for _ in 0..batch {
            operations += load.step()?;
        }
        let began = std::mem::replace(&mut last, Instant::now());
        if case.test.has_latency() && operations > before {
            times.saturating_record((last - began).as_nanos() as u64);
        }
        steps += 1;
        progress.0.store(operations, Relaxed);
    }
    load.settle()?;
    let lost = if case.test == Test::Datagram { steps - operations } else { 0 };
    Ok(Outcome { operations, lost, elapsed: start.elapsed(), times })
}

/// Runs every stream for `seconds`, and reports the rate after each `interval`.
fn run_streams(loads: &mut [Load], case: &Case, seconds: f64, interval: Option<f64>) -> Result<Vec<Outcome>> {
    let progress: Vec<Progress> = loads.iter().map(|_| Progress::default()).collect();
    let (start, time) = (Instant::now(), Duration::from_secs_f64(seconds));
    thread::scope(|scope| {
        let spawn = |(index, (load, progress))| {
            scope.spawn(move || {
                drive(load, case, (start, time), index as f64 / f64::from(case.streams), progress)
            })
        };
        let threads: Vec<_> = loads.iter_mut().zip(&progress).enumerate().map(spawn).collect();
        let (mut from, mut counted) = (0.0, 0);
        let ends =
            interval.into_iter().flat_map(|interval| (1..).map(move |index| f64::from(index) * interval));
        for end in ends.take_while(|end| *end < seconds + 1e-6) {
            thread::sleep(Duration::from_secs_f64(end).saturating_sub(start.elapsed()));
            let (to, count) =
                (start.elapsed().as_secs_f64(), progress.iter().map(|one| one.0.load(Relaxed)).sum());
            Event::Interval(Interval { from, to, per_second: (count - counted) as f64 / (to - from) })
                .print();
            (from, counted) = (to, count);
            if threads.iter().any(|thread| thread.is_finished()) && to < seconds {
                break;
            }
        }
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("a stream's thread has panicked"))?)
            .collect()
    })
}

pub fn measure(client: &Client, case: &Case, timing: Timing) -> Result<Run> {
    let ways: &[bool] = match case.direction {
        Direction::Forward => &[false],
        Direction::Reverse => &[true],
        Direction::Both => &[false, true],
    };
    let each_stream =
        ways.iter().flat_map(|is_reverse| std::iter::repeat_n(*is_reverse, case.streams as usize));
    let mut loads =
        each_stream.map(|is_reverse| Load::open(client, case, is_reverse)).collect::<Result<Vec<_>>>()?;
    // The counts come first, since a server that sends would fill every buffer while they are read.
    let before = Before::take(client, &loads)?;
    let warm_up = run_streams(&mut loads, case, timing.warm_up, None)?;
    Event::Began.print();
    let outcomes = run_streams(&mut loads, case, timing.seconds, timing.interval)?;
    Event::Ended.print();

    let seconds = outcomes.iter().map(|outcome| outcome.elapsed).max().unwrap_or_default().as_secs_f64();
    let sum = |outcomes: &[Outcome]| outcomes.iter().map(|outcome| outcome.operations).sum::<u64>();
    let from_server = if case.direction == Direction::Forward {
        0
    } else {
        sum(&outcomes[outcomes.len() - case.streams as usize..])
    };
    let operations = sum(&outcomes);
    Ok(Run {
        seconds,
        operations,
        per_second: operations as f64 / seconds,
        reverse_per_second: from_server as f64 / seconds,
        lost: outcomes.iter().map(|outcome| outcome.lost).sum(),
        times: outcomes.iter().flat_map(|outcome| counts_of(&outcome.times)).collect(),
        path: before.path(client, case.test, &loads, operations + sum(&warm_up))?,
        ..Run::default()
    })
}
