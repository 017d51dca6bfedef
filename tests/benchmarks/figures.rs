//! How the benchmarks take their figures.
#![allow(dead_code, reason = "each benchmark uses a part of it")]

use loopwarden_probes::processes::Entry;
use std::time::Instant;

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

pub fn median_seconds(repeats: usize, mut work: impl FnMut()) -> f64 {
    median((0..repeats).map(|_| seconds(&mut work)).collect())
}

pub fn first_number(text: &str) -> f64 {
    text.split_whitespace().next().unwrap().parse().unwrap()
}

/// One line of a file in `/proc`.
pub fn kibibytes(file: impl AsRef<std::path::Path>, label: &str) -> f64 {
    first_number(std::fs::read_to_string(file).unwrap().split(label).nth(1).unwrap())
}

pub fn pss_mib(process: &Entry) -> f64 {
    kibibytes(process.detail("smaps_rollup").unwrap(), "Pss:") / 1024.0
}

pub fn cpu_seconds(process: &Entry) -> f64 {
    let threads = std::fs::read_dir(process.detail("task").unwrap()).unwrap().flatten();
    threads.map(|thread| first_number(&std::fs::read_to_string(thread.path().join("schedstat")).unwrap()) / 1e9).sum()
}
