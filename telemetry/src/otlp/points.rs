//! A snapshot as OTLP metrics, under the names that a scrape gives, so that one query serves both.

use super::attributes::{nanoseconds, pair};
use crate::metrics::catalog::{Kind, Metric, PREFIX};
use crate::metrics::{Series, Snapshot, buckets};
use jiff::{SignedDuration, Timestamp};
use opentelemetry_proto::tonic::metrics::v1 as wire;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The series sent so far. A metrics store takes a series' first sample as its baseline, so a zero is sent first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SentSeries(BTreeMap<u64, Start>);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Start {
    at: Timestamp,
    has_arrived: bool,
}

impl SentSeries {
    /// Records that the last points arrived. Returns whether any series was new.
    pub fn confirm(&mut self) -> bool {
        let has_new = self.0.values().any(|start| !start.has_arrived);
        self.0.values_mut().for_each(|start| start.has_arrived = true);
        has_new
    }

    pub fn points(&mut self, snapshot: Snapshot, now: Timestamp) -> Vec<wire::Metric> {
        snapshot.0.into_values().map(|(metric, series)| self.metric(&metric, &series, now)).collect()
    }

    fn metric(&mut self, metric: &Metric, all: &[Series], now: Timestamp) -> wire::Metric {
        let mut samples = Vec::new();
        for series in all {
            let new = Start { at: now - SignedDuration::from_secs(1), has_arrived: false };
            // Gauges need no baseline, and those of single runs would fill the map.
            let start = if metric.kind == Kind::Gauge { new } else { *self.0.entry(series.key(metric)).or_insert(new) };
            let zero = (metric.kind != Kind::Gauge && !start.has_arrived).then(|| (start.at, metric.zero()));
            for (at, cells) in zero.into_iter().chain([(now, series.cells.clone())]) {
                let attributes = series.labels.iter().filter_map(|(name, value)| pair(*name, value.as_str())).collect();
                samples.push((attributes, nanoseconds(start.at), nanoseconds(at), cells));
            }
        }
        let number = |(attributes, start_time_unix_nano, time_unix_nano, cells): (_, _, _, Vec<f64>)| {
            let value = Some(wire::number_data_point::Value::AsDouble(cells[0]));
            wire::NumberDataPoint { attributes, start_time_unix_nano, time_unix_nano, value, ..Default::default() }
        };
        let samples = samples.into_iter();
        let aggregation_temporality = wire::AggregationTemporality::Cumulative.into();
        let data = match metric.kind {
            Kind::Gauge => wire::metric::Data::Gauge(wire::Gauge { data_points: samples.map(number).collect() }),
            Kind::Counter => {
                let data_points = samples.map(number).collect();
                wire::metric::Data::Sum(wire::Sum { data_points, aggregation_temporality, is_monotonic: true })
            }
            Kind::Histogram(bounds) => {
                let point = |(attributes, start_time_unix_nano, time_unix_nano, cells): (_, _, _, Vec<f64>)| {
                    let (bucket_counts, sum) = buckets(&cells);
                    wire::HistogramDataPoint {
                        attributes,
                        start_time_unix_nano,
                        time_unix_nano,
                        count: bucket_counts.iter().sum(),
                        sum: Some(sum),
                        bucket_counts,
                        explicit_bounds: bounds.to_vec(),
                        ..Default::default()
                    }
                };
                let data_points = samples.map(point).collect();
                wire::metric::Data::Histogram(wire::Histogram { data_points, aggregation_temporality })
            }
        };
        let (name, description) = (format!("{PREFIX}{}", metric.name), metric.help.to_owned());
        wire::Metric { name, description, data: Some(data), ..Default::default() }
    }
}
