//! The verdict and the length of each step.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// The steps so far. One that fails does not keep the others from running.
pub struct Report {
    started: Instant,
    rows: Mutex<Vec<Row>>,
}

struct Row {
    name: String,
    passed: bool,
    length: Duration,
}

impl Report {
    pub fn new() -> Self {
        Self { started: Instant::now(), rows: Mutex::default() }
    }

    pub fn step<T>(&self, name: &str, work: impl FnOnce() -> Result<T>) -> Option<T> {
        eprintln!("\n== {name}");
        let started = Instant::now();
        let result = work().inspect_err(|error| eprintln!("xtask: {name}: {error:#}"));
        let row = Row { name: name.to_owned(), passed: result.is_ok(), length: started.elapsed() };
        row.print();
        self.rows.lock().unwrap_or_else(PoisonError::into_inner).push(row);
        result.ok()
    }

    pub fn finish(self) -> Result<()> {
        eprintln!("\n== summary, after {} s", self.started.elapsed().as_secs());
        let rows = self.rows.into_inner().unwrap_or_else(PoisonError::into_inner);
        rows.iter().for_each(Row::print);
        let failed = rows.iter().filter(|row| !row.passed);
        let failed: Vec<_> = failed.map(|row| row.name.as_str()).collect();
        ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
        Ok(())
    }
}

impl Row {
    fn print(&self) {
        let verdict = if self.passed { "ok" } else { "FAILED" };
        let seconds = self.length.as_secs_f64();
        eprintln!("{:<26}{verdict:<7}{seconds:>7.1} s", self.name);
    }
}
