//! Sums up the runs of a comparison. The names are those of the JSON output.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Serialize;

use super::case::{Case, Direction, Test, size_text};
use super::control::Versions;
use super::figures::{Cost, Path, Run};
use super::latency::Latency;
use super::options::BenchTransport;

/// With the default settings, a connection's buffers grow to these sizes, within half of `ulimit -l`.
const SEND_BUFFER: u64 = 256 << 10;
const RECEIVE_BUFFER: u64 = 1 << 20;

#[derive(Serialize)]
pub struct Report {
    pub version: u32,
    pub server: IpAddr,
    pub seconds: f64,
    pub warm_up: f64,
    pub runs: u32,
    /// In seconds since 1970.
    pub started_at: u64,
    pub client_versions: Versions,
    pub server_versions: Option<Versions>,
    #[serde(skip)]
    pub cases: Vec<Case>,
    pub results: Vec<Column>,
}

/// What one transport has done.
#[derive(Serialize)]
pub struct Column {
    pub transport: &'static str,
    /// The headline figures of the default tests.
    #[serde(flatten)]
    pub figures: BTreeMap<&'static str, Option<f64>>,
    /// Why it has fewer runs than were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub tests: Vec<Summary>,
}

/// All the finished runs of one case on one transport. A figure is their median.
#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub case: Case,
    pub per_second: f64,
    pub least_per_second: f64,
    pub most_per_second: f64,
    pub reverse_per_second: f64,
    pub gbit_per_second: f64,
    pub client_cpu_percent: f64,
    pub server_cpu_percent: f64,
    /// Over the samples of all the runs.
    pub latency: Option<Latency>,
    /// That of the run which had least of the fast path.
    pub path: Path,
    /// What a reader must know so as not to be misled by the figures.
    pub notes: Vec<String>,
    pub runs: Vec<Run>,
}

/// With an even number of values, it is the mean of the middle two.
fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// Says so if an end's limit on locked memory is too low for its buffers to reach their full size.
fn memory_note(
    case: &Case,
    path: &Path,
    end: &str,
    cost: &Cost,
    sends: bool,
    receives: bool,
) -> Option<String> {
    let queue_pairs = if path.name == "rdma" { 1 } else { u64::from(case.streams) };
    let mut wanted = u64::from(sends) * SEND_BUFFER + u64::from(receives) * RECEIVE_BUFFER;
    match case.test {
        Test::Writes | Test::Throughput | Test::Riowrite => {}
        Test::Latency if case.size > 8 << 10 => {
            wanted = (SEND_BUFFER + RECEIVE_BUFFER).min(2 * u64::from(case.size))
        }
        _ => return None,
    }
    let needed = 2 * wanted * queue_pairs;
    let limit = cost.locked_memory_limit.filter(|limit| path.is_rdma() && *limit < needed)?;
    Some(format!(
        "throttled by ulimit -l on the {end}, which is {}; full buffers need {}",
        size_text(limit),
        size_text(needed)
    ))
}

impl Summary {
    fn new(transport: BenchTransport, case: Case, mut runs: Vec<Run>) -> Option<Self> {
        let worst = runs.iter().min_by(|a, b| a.path.fast_share.total_cmp(&b.path.fast_share))?;
        let (path, rates) = (worst.path.clone(), || runs.iter().map(|run| run.per_second));
        let (per_second, lost) = (median(rates()), runs.iter().map(|run| run.lost).sum::<u64>());
        let reason = path.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let kernels = if case.test == Test::Datagram { "UDP" } else { "TCP" };
        let [forward, reverse] =
            [Direction::Reverse, Direction::Forward].map(|other| case.direction != other);
        let notes = [
            match path.fast_share {
                _ if transport == BenchTransport::Tcp => None,
                0.0 => Some(format!("ran on {kernels}{reason}")),
                share @ ..0.95 => Some(format!("{:.0}% ran on {kernels}{reason}", 100.0 * (1.0 - share))),
                _ => None,
            },
            memory_note(&case, &path, "client", &worst.client, forward, reverse),
            memory_note(&case, &path, "server", &worst.server, reverse, forward),
            case.rate
                .filter(|rate| per_second < 0.95 * rate)
                .map(|rate| format!("could not keep up {rate} in a second")),
            (lost > 0).then(|| format!("{lost} datagrams were lost")),
        ];
        Some(Self {
            case,
            per_second,
            least_per_second: rates().fold(f64::MAX, f64::min),
            most_per_second: rates().fold(0.0, f64::max),
            reverse_per_second: median(runs.iter().map(|run| run.reverse_per_second)),
            gbit_per_second: case.gigabits(per_second),
            client_cpu_percent: median(runs.iter().map(|run| run.client.cpu_percent)),
            server_cpu_percent: median(runs.iter().map(|run| run.server.cpu_percent)),
            latency: Latency::of(runs.iter().flat_map(|run| &run.times)),
            path,
            notes: notes.into_iter().flatten().collect(),
            runs: runs.iter_mut().map(|run| Run { times: Vec::new(), ..std::mem::take(run) }).collect(),
        })
    }

    fn figures(&self) -> Vec<(&'static str, Option<f64>)> {
        let (rate, latency) = (Some(self.case.headline(self.per_second)), self.latency.as_ref());
        match self.case.test {
            _ if self.case != Case::plain(self.case.test) => Vec::new(),
            Test::Latency => vec![
                ("round_trips_per_second", rate),
                ("round_trip_p50_us", latency.and_then(|latency| latency.p50_us)),
                ("round_trip_p99_us", latency.and_then(|latency| latency.p99_us)),
                ("round_trip_p999_us", latency.and_then(|latency| latency.p999_us)),
            ],
            Test::Writes => vec![("small_writes_per_second", rate)],
            Test::Throughput => vec![("throughput_gbit_per_second", rate)],
            Test::Connect => vec![("connects_per_second", rate)],
            Test::Riowrite | Test::Datagram => Vec::new(),
        }
    }
}

impl Column {
    pub fn new(
        transport: BenchTransport,
        cases: &[Case],
        mut runs: Vec<(Case, Run)>,
        error: Option<String>,
    ) -> Self {
        let mut summary = |case: &Case| {
            Summary::new(
                transport,
                *case,
                runs.extract_if(.., |(of, _)| of == case).map(|(_, run)| run).collect(),
            )
        };
        let tests: Vec<_> = cases.iter().filter_map(&mut summary).collect();
        Self {
            transport: transport.name(),
            figures: tests.iter().flat_map(Summary::figures).collect(),
            error,
            tests,
        }
    }

    pub fn of(&self, case: &Case) -> Option<&Summary> {
        self.tests.iter().find(|summary| summary.case == *case)
    }
}

impl Report {
    pub fn is_complete(&self) -> bool {
        self.results.iter().all(|column| column.error.is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(per_second: f64, path: &str, fast_share: f64, locked_memory_limit: Option<u64>) -> Run {
        let path = Path { name: path.into(), fast_share, ..Path::default() };
        Run { per_second, path, server: Cost { locked_memory_limit, ..Cost::default() }, ..Run::default() }
    }

    #[test]
    fn a_figure_is_the_median_of_the_runs_that_finished() {
        let (cases, case) = (Case::defaults(), Case::plain(Test::Writes));
        let runs = [9.0, 1.0, 2.0].map(|rate| (case, run(rate, "tcp", 0.0, None)));
        let json =
            serde_json::to_value(Column::new(BenchTransport::Tcp, &cases, runs.into(), Some("broke".into())))
                .unwrap();
        assert_eq!((&json["small_writes_per_second"], &json["error"]), (&2.0.into(), &"broke".into()));
        assert_eq!(
            (&json["tests"][0]["most_per_second"], &json["tests"][0]["notes"]),
            (&9.0.into(), &serde_json::json!([]))
        );
        assert!(json.get("connects_per_second").is_none());
    }

    #[test]
    fn one_run_that_misleads_is_enough_for_a_note() {
        let notes = |runs: Vec<Run>| {
            Summary::new(BenchTransport::Rdma, Case::plain(Test::Throughput), runs).unwrap().notes
        };
        assert!(notes(vec![run(1.0, "rdma", 0.99, Some(8 << 20))]).is_empty());
        assert_eq!(notes(vec![run(1.0, "rdma", 1.0, None), run(1.0, "rdma", 0.6, None)]), ["40% ran on TCP"]);
        assert_eq!(notes(vec![run(1.0, "tcp", 0.0, Some(64 << 10))]), ["ran on TCP"]);
        assert!(
            notes(vec![run(1.0, "rdma", 1.0, Some(64 << 10))])[0]
                .starts_with("throttled by ulimit -l on the server")
        );
    }
}
