//! The distribution of round-trip times.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// Times in nanoseconds, to three digits.
pub type Times = Histogram<u64>;

/// Makes a histogram for times of up to an hour.
pub fn new_times() -> Times {
    Histogram::new_with_max(3_600_000_000_000, 3).expect("the bounds are valid")
}

/// Each time that has occurred, and how often.
pub fn counts_of(times: &Times) -> Vec<(u64, u64)> {
    times.iter_recorded().map(|step| (step.value_iterated_to(), step.count_at_value())).collect()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bucket {
    /// The bucket has the times below this that no earlier one has.
    pub below_us: f64,
    pub count: u64,
}

/// A percentile is `None` unless there are enough samples for some to lie beyond it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Latency {
    pub samples: u64,
    pub min_us: f64,
    pub mean_us: f64,
    pub max_us: f64,
    pub p50_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub p999_us: Option<f64>,
    /// Each bucket is twice as wide as the one before it. Empty ones are left out.
    pub histogram: Vec<Bucket>,
}

impl Latency {
    pub fn of<'a>(counts: impl IntoIterator<Item = &'a (u64, u64)>) -> Option<Self> {
        let mut times = new_times();
        counts.into_iter().for_each(|(time, count)| times.saturating_record_n(*time, *count));
        let micros = |nanos: u64| nanos as f64 / 1e3;
        let percentile =
            |share, least| (times.len() >= least).then(|| micros(times.value_at_quantile(share)));
        let mut histogram: Vec<Bucket> = Vec::new();
        for (time, count) in counts_of(&times) {
            let below_us = micros(250 * (time / 250 + 1).next_power_of_two());
            match histogram.last_mut().filter(|last| last.below_us == below_us) {
                Some(last) => last.count += count,
                None => histogram.push(Bucket { below_us, count }),
            }
        }
        (!times.is_empty()).then(|| Self {
            samples: times.len(),
            min_us: micros(times.min()),
            mean_us: times.mean() / 1e3,
            max_us: micros(times.max()),
            p50_us: percentile(0.5, 10),
            p99_us: percentile(0.99, 100),
            p999_us: percentile(0.999, 1000),
            histogram,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_needs_samples_beyond_it() {
        let of = |fast| Latency::of(&[(1500, fast), (900_000, 1)]).unwrap();
        let percentiles = |latency: Latency| [latency.p50_us, latency.p99_us, latency.p999_us];
        assert_eq!(percentiles(of(3)), [None; 3]);
        assert_eq!(percentiles(of(46)), [Some(1.5), None, None]);
        assert_eq!(percentiles(of(998)), [Some(1.5), Some(1.5), None]);
        assert_eq!(percentiles(of(999)), [Some(1.5); 3]);
        let buckets: Vec<_> = of(3).histogram.iter().map(|bucket| (bucket.below_us, bucket.count)).collect();
        assert_eq!(buckets, [(2.0, 3), (1024.0, 1)]);
    }
}
