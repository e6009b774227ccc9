//! Metric families from values that are counted elsewhere.

use prometheus::proto::{self, Metric, MetricFamily, MetricType};
use tracer_common::Histogram;

use crate::text::units::seconds;

#[derive(Default)]
pub struct Families(Vec<(MetricFamily, Vec<Metric>)>);

pub struct Family<'a>(&'a mut Vec<Metric>);

impl Families {
    pub fn counter(&mut self, name: &str, help: &str) -> Family<'_> {
        self.add(MetricType::COUNTER, name, help)
    }

    pub fn gauge(&mut self, name: &str, help: &str) -> Family<'_> {
        self.add(MetricType::GAUGE, name, help)
    }

    pub fn histogram(&mut self, name: &str, help: &str) -> Family<'_> {
        self.add(MetricType::HISTOGRAM, name, help)
    }

    fn add(&mut self, kind: MetricType, name: &str, help: &str) -> Family<'_> {
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(kind);
        Family(&mut self.0.push_mut((family, Vec::new())).1)
    }

    /// The families that have a series.
    pub fn finish(self) -> Vec<MetricFamily> {
        let filled = |(mut family, metrics): (MetricFamily, _)| {
            family.set_metric(metrics);
            family
        };
        self.0.into_iter().filter(|(_, metrics)| !metrics.is_empty()).map(filled).collect()
    }
}

impl Family<'_> {
    fn series(&mut self, labels: &[(&str, &str)]) -> &mut Metric {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = proto::LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        self.0.push_mut(Metric::from_label(labels.iter().map(pair).collect()))
    }

    /// A series of a counter or a gauge; the encoder reads the one that the family is.
    pub fn value(&mut self, labels: &[(&str, &str)], value: f64) {
        let mut counter = proto::Counter::default();
        let mut gauge = proto::Gauge::default();
        counter.set_value(value);
        gauge.set_value(value);
        let metric = self.series(labels);
        metric.set_counter(counter);
        metric.set_gauge(gauge);
    }

    pub fn observed(&mut self, labels: &[(&str, &str)], counts: &Histogram) {
        let mut below = 0;
        let bucket = |(index, count)| {
            below += count;
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(seconds(Histogram::edge_ns(index)?));
            bucket.set_cumulative_count(below);
            Some(bucket)
        };
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(counts.buckets.into_iter().enumerate().filter_map(bucket).collect());
        histogram.set_sample_count(counts.count());
        histogram.set_sample_sum(seconds(counts.sum_ns));
        self.series(labels).set_histogram(histogram);
    }
}

/// The text of whatever `export` adds.
#[cfg(test)]
pub fn text(export: impl FnOnce(&mut Families)) -> String {
    let mut families = Families::default();
    export(&mut families);
    prometheus::TextEncoder::new().encode_to_string(&families.finish()).unwrap()
}
