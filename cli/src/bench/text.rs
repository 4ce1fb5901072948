//! A report as a table, with a column for each transport.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use super::case::{Case, Direction, Test, size_text};
use super::figures::{Cost, Run};
use super::latency::Latency;
use super::report::{Column, Report, Summary};

impl Report {
    fn row(
        &self,
        f: &mut fmt::Formatter<'_>,
        label: &str,
        case: &Case,
        cell: impl Fn(&Summary) -> Option<String>,
    ) -> fmt::Result {
        let cells = self
            .results
            .iter()
            .map(|column| format!(" {:>14}", column.of(case).and_then(&cell).unwrap_or("-".into())));
        writeln!(f, "{label:26}{}", cells.collect::<String>())
    }

    fn write_case(&self, f: &mut fmt::Formatter<'_>, case: &Case) -> fmt::Result {
        let mut row = |label: &str, cell: &dyn Fn(&Summary) -> Option<String>| self.row(f, label, case, cell);
        let mark = |summary: &Summary| if summary.notes.is_empty() { "" } else { "* " };
        row(&case.label(), &|summary| {
            Some(format!("{}{}", mark(summary), case.headline_text(summary.per_second)))
        })?;
        if case.direction == Direction::Both {
            row("  to the server", &|summary| {
                Some(case.headline_text(summary.per_second - summary.reverse_per_second))
            })?;
            row("  from the server", &|summary| Some(case.headline_text(summary.reverse_per_second)))?;
        }
        if self.runs > 1 {
            row("  slowest run", &|summary| Some(case.headline_text(summary.least_per_second)))?;
            row("  fastest run", &|summary| Some(case.headline_text(summary.most_per_second)))?;
        }
        if case.test.has_latency() {
            let mut time = |name: &str, pick: fn(&Latency) -> Option<f64>| {
                row(&format!("  {name} (us)"), &|summary| {
                    Some(format!("{:.1}", pick(summary.latency.as_ref()?)?))
                })
            };
            time("min", |latency| Some(latency.min_us))?;
            time("mean", |latency| Some(latency.mean_us))?;
            time("p50", |latency| latency.p50_us)?;
            time("p99", |latency| latency.p99_us)?;
            time("p99.9", |latency| latency.p999_us)?;
            time("max", |latency| Some(latency.max_us))?;
            row("  samples", &|summary| Some(summary.latency.as_ref()?.samples.to_string()))?;
        }
        row("  CPU %, client + server", &|summary| {
            Some(format!("{:.0} + {:.0}", summary.client_cpu_percent, summary.server_cpu_percent))
        })
    }

    fn write_histogram(&self, f: &mut fmt::Formatter<'_>, case: &Case) -> fmt::Result {
        let latencies = self.results.iter().filter_map(|column| column.of(case)?.latency.as_ref());
        let bounds: BTreeSet<u64> = latencies
            .flat_map(|latency| &latency.histogram)
            .map(|bucket| bucket.below_us.to_bits())
            .collect();
        if !bounds.is_empty() {
            writeln!(f, "\n{}, counted by their time", case.label().trim_end_matches("/s"))?;
        }
        bounds.into_iter().map(f64::from_bits).try_for_each(|bound| {
            self.row(f, &format!("  under {bound} us"), case, |summary| {
                Some(
                    summary
                        .latency
                        .as_ref()?
                        .histogram
                        .iter()
                        .find(|bucket| bucket.below_us == bound)?
                        .count
                        .to_string(),
                )
            })
        })
    }
}

impl Column {
    /// The counters that have moved at one end, over all the runs.
    fn moved_counters(&self, end: fn(&Run) -> &Cost) -> String {
        let mut totals = BTreeMap::<&str, u64>::new();
        for (name, count) in
            self.tests.iter().flat_map(|summary| &summary.runs).flat_map(|run| &end(run).counters)
        {
            let total = totals.entry(name).or_default();
            *total = total.saturating_add(*count);
        }
        let moved: Vec<_> = totals
            .iter()
            .filter(|(_, count)| **count > 0)
            .map(|(name, count)| format!("{name} {count}"))
            .collect();
        if moved.is_empty() { "none".into() } else { moved.join(", ") }
    }

    fn remarks(&self, runs: u32) -> Vec<String> {
        let mut remarks = Vec::new();
        // The test with the most bytes shows how far the window grows.
        let bulkiest =
            self.tests.iter().max_by_key(|summary| (summary.case.test != Test::Connect, summary.case.size));
        if let Some(Summary { path, .. }) = bulkiest {
            let facts = [
                Some(format!("path {}", path.name)),
                path.device.as_ref().map(|device| format!("device {device}")),
                path.mtu.map(|mtu| format!("MTU {mtu}")),
                path.traffic_class.map(|class| format!("class {class}")),
                path.window_bytes.map(|bytes| format!("window {}", size_text(bytes.next_multiple_of(1024)))),
            ];
            remarks.push(facts.into_iter().flatten().collect::<Vec<_>>().join(", "));
            let (client, server) =
                (self.moved_counters(|run| &run.client), self.moved_counters(|run| &run.server));
            remarks
                .push(format!("retransmits and congestion on the client: {client}; on the server: {server}"));
        }
        let mut noted = BTreeMap::<&str, Vec<String>>::new();
        for summary in &self.tests {
            summary.notes.iter().for_each(|note| noted.entry(note).or_default().push(summary.case.label()));
        }
        remarks.extend(noted.iter().map(|(note, labels)| format!("* {}: {note}", labels.join(", "))));
        let finished = self.tests.iter().map(|summary| summary.runs.len()).max();
        let kept = finished.map(|finished| format!(" (the figures are from {finished} of {runs} runs)"));
        remarks.extend(self.error.as_ref().map(|error| format!("{error}{}", kept.unwrap_or_default())));
        remarks
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let conditions = self.cases.first().into_iter().flat_map(|case| {
            [
                (case.streams > 1).then(|| format!("{} streams", case.streams)),
                (case.direction == Direction::Reverse).then(|| "reverse".into()),
                case.rate.map(|rate| format!("{rate}/s")),
            ]
        });
        write!(f, "{:26}", conditions.flatten().collect::<Vec<_>>().join(", "))?;
        self.results.iter().try_for_each(|column| write!(f, " {:>14}", column.transport))?;
        writeln!(f)?;
        self.cases.iter().try_for_each(|case| self.write_case(f, case))?;
        // A sweep's histograms would drown its table, and are left to the JSON.
        let timed: Vec<_> = self.cases.iter().filter(|case| case.test.has_latency()).collect();
        timed.iter().filter(|_| timed.len() <= 2).try_for_each(|case| self.write_histogram(f, case))?;
        writeln!(f)?;
        for column in &self.results {
            for remark in column.remarks(self.runs) {
                writeln!(f, "{}: {}", column.transport, remark.replace(char::is_control, "?"))?;
            }
        }
        Ok(())
    }
}
