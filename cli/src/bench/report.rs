//! Results as a table or as JSON.

use std::fmt;
use std::net::IpAddr;

use serde::Serialize;

use super::client::Figures;

type Field = fn(&mut Figures) -> &mut f64;

/// Label, decimals and field of each row.
const ROWS: [(&str, usize, Field); 7] = [
    ("64 B round trips/s", 0, |figures| &mut figures.round_trips_per_second),
    ("  p50 (us)", 1, |figures| &mut figures.round_trip_p50_us),
    ("  p99 (us)", 1, |figures| &mut figures.round_trip_p99_us),
    ("  p99.9 (us)", 1, |figures| &mut figures.round_trip_p999_us),
    ("64 B writes/s", 0, |figures| &mut figures.small_writes_per_second),
    ("64 KiB writes (Gb/s)", 3, |figures| &mut figures.throughput_gbit_per_second),
    ("connects/s", 0, |figures| &mut figures.connects_per_second),
];

#[derive(Serialize)]
pub struct Report {
    version: u32,
    server: IpAddr,
    seconds: f64,
    runs: u32,
    results: Vec<Column>,
}

#[derive(Serialize)]
struct Column {
    transport: &'static str,
    #[serde(flatten)]
    figures: Option<Figures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

/// Each figure's median; with an even number of runs, the mean of the middle two.
fn median(mut runs: Vec<Figures>) -> Option<Figures> {
    let mut result = *runs.first()?;
    for (_, _, field) in ROWS {
        let mut values: Vec<f64> = runs.iter_mut().map(|run| *field(run)).collect();
        values.sort_by(f64::total_cmp);
        *field(&mut result) = values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]);
    }
    Some(result)
}

impl Report {
    /// A transport that failed in any run has an error instead of figures.
    pub fn new(
        server: IpAddr,
        seconds: f64,
        runs: u32,
        samples: impl Iterator<Item = (&'static str, Vec<anyhow::Result<Figures>>)>,
    ) -> Self {
        let column =
            |(transport, samples): (_, Vec<_>)| match samples.into_iter().collect::<anyhow::Result<_>>() {
                Ok(runs) => Column { transport, figures: median(runs), error: None },
                Err(error) => Column { transport, figures: None, error: Some(format!("{error:#}")) },
            };
        Self { version: 1, server, seconds, runs, results: samples.map(column).collect() }
    }

    pub fn is_complete(&self) -> bool {
        self.results.iter().all(|column| column.figures.is_some())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:20}", "")?;
        self.results.iter().try_for_each(|column| write!(f, " {:>12}", column.transport))?;
        for (label, decimals, field) in ROWS {
            write!(f, "\n{label:20}")?;
            for column in &self.results {
                match column.figures {
                    Some(mut figures) => write!(f, " {:12.decimals$}", field(&mut figures))?,
                    None => write!(f, " {:>12}", "-")?,
                }
            }
        }
        writeln!(f)?;
        let mut failures =
            self.results.iter().filter_map(|column| Some((column.transport, column.error.as_ref()?)));
        failures.try_for_each(|(transport, error)| writeln!(f, "{transport}: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figures(value: f64) -> anyhow::Result<Figures> {
        Ok(Figures {
            round_trips_per_second: value,
            round_trip_p50_us: -value,
            round_trip_p99_us: 0.0,
            round_trip_p999_us: 0.0,
            small_writes_per_second: 0.0,
            throughput_gbit_per_second: 0.0,
            connects_per_second: value * value,
        })
    }

    #[test]
    fn each_figure_is_a_median_and_one_failed_run_spoils_its_column() {
        let samples = [
            ("tcp", vec![figures(9.0), figures(-5.0), figures(2.0)]),
            ("stock", vec![figures(1.0), Err(anyhow::anyhow!("broke"))]),
        ];
        let report = Report::new([127, 0, 0, 1].into(), 1.0, 3, samples.into_iter());
        let json = serde_json::to_value(&report).unwrap();
        assert_eq!(json["results"][0]["round_trips_per_second"], 2.0);
        assert_eq!(json["results"][0]["connects_per_second"], 25.0);
        assert_eq!(json["results"][1], serde_json::json!({"transport": "stock", "error": "broke"}));
        assert!(!report.is_complete() && report.to_string().ends_with("-\nstock: broke\n"));
    }
}
