//! A snapshot in Prometheus's text format.

use super::catalog::{Kind, Metric, PREFIX};
use super::snapshot::{Series, Snapshot, buckets};
use prometheus::proto::{self, MetricFamily, MetricType};

impl Snapshot {
    pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

    pub fn into_text(self) -> prometheus::Result<String> {
        let mut text = String::new();
        for (metric, series) in self.0.into_values() {
            prometheus::TextEncoder::new().encode_utf8(&[family(&metric, series)], &mut text)?;
        }
        Ok(text)
    }
}

fn family(metric: &Metric, series: Vec<Series>) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(format!("{PREFIX}{}", metric.name));
    family.set_help(metric.help.to_owned());
    family.set_field_type(match metric.kind {
        Kind::Counter => MetricType::COUNTER,
        Kind::Gauge => MetricType::GAUGE,
        Kind::Histogram(_) => MetricType::HISTOGRAM,
    });
    family.set_metric(series.into_iter().map(|series| sample(metric.kind, series)).collect());
    family
}

fn sample(kind: Kind, Series { labels, cells }: Series) -> proto::Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = proto::LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value);
        pair
    };
    let mut sample = proto::Metric::from_label(labels.into_iter().map(pair).collect());
    match kind {
        Kind::Counter => {
            let mut counter = proto::Counter::default();
            counter.set_value(cells[0]);
            sample.set_counter(counter);
        }
        Kind::Gauge => {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(cells[0]);
            sample.set_gauge(gauge);
        }
        Kind::Histogram(bounds) => {
            let ((counts, sum), mut histogram) = (buckets(&cells), proto::Histogram::default());
            let bucket = |(index, bound): (usize, &f64)| {
                let mut bucket = proto::Bucket::default();
                bucket.set_upper_bound(*bound);
                bucket.set_cumulative_count(counts[..=index].iter().sum());
                bucket
            };
            histogram.set_bucket(bounds.iter().enumerate().map(bucket).collect());
            histogram.set_sample_count(counts.iter().sum());
            histogram.set_sample_sum(sum);
            sample.set_histogram(histogram);
        }
    }
    sample
}
