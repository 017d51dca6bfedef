//! Builds a run's bug-report bundle, and the artifacts for a CI runner whose disk is discarded afterwards.
//!
//! Both are made from the journal and the log, which were redacted as they were written.

use crate::store::home::{Folder, Home};
use crate::store::{journal, output_log};
use anyhow::{Context, Result};
use loopwarden_model::text::printable;
use loopwarden_model::{Entry, Observation, RunId, RunReport};
use loopwarden_probes::processes::{self, Tree};
use loopwarden_probes::{command, host, worktree};
use serde_json::{Value, json};
use std::collections::VecDeque;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

const FORMAT: u32 = 1;
const RECORDS_KEPT: usize = 2000;
const OUTPUT_KEPT: u64 = 64 << 10;
const PATCH_TIMEOUT: Duration = Duration::from_mins(1);

pub struct Bundle {
    pub report: RunReport,
    pub json: Value,
}

impl Bundle {
    pub fn gather(home: &Home, id: &RunId) -> Result<Self> {
        let mut report = RunReport::default();
        let mut timeline = VecDeque::new();
        let mut dropped = 0;
        let mut opening = None;
        let mut tree = Vec::new();
        let mut screen = None;
        journal::read(&home.journal(id), 0, |record| {
            report.absorb(record.clone());
            if let Entry::Opened(first) = record.entry {
                opening = Some(first);
            } else if let Entry::Observed(Observation::TreeRecorded { processes }) = record.entry {
                tree = processes;
            } else if let Entry::Observed(Observation::ScreenRecorded { lines }) = record.entry {
                screen = Some(lines);
            } else {
                timeline.push_back(record);
            }
            dropped += timeline.drain(..timeline.len().saturating_sub(RECORDS_KEPT)).count();
        })?;
        let report = report.with_observed_round();
        let opening = opening.context("the run's journal has no first record")?;
        if let Some(pids) = report.pids.filter(|_| report.is_live() && opening.pid_space == processes::pid_space()) {
            tree = Tree::below(pids.keeper).lines();
        }
        let log = output_log::end(&home.path(Folder::Runs, id), OUTPUT_KEPT);
        let system = nix::sys::utsname::uname().ok();
        let kernel = system.map(|name| format!("{} {}", name.release().display(), name.machine().display()));
        let json = json!({
            "format": FORMAT,
            "loopwarden": env!("CARGO_PKG_VERSION"),
            "host": { "kernel": kernel, "memory": host::memory().map(|memory| memory.total) },
            "findings": report.findings,
            "resources": report.resources,
            "processes": tree,
            "output": crate::views::output::readable(&log),
            "screen": screen,
            "policy": opening.policy,
            "report": report,
            "timeline": timeline,
            "timeline_dropped": dropped,
        });
        Ok(Self { report, json })
    }

    pub fn write(&self, file: &Path) -> Result<()> {
        write(file, format!("{:#}\n", self.json))
    }

    pub fn write_artifacts(&self, folder: &Path) -> Result<()> {
        self.write(&folder.join("bundle.json"))?;
        write(&folder.join("summary.md"), self.summary()?)?;
        let patch = folder.join("checkpoint.patch");
        let Some((repository, newest)) = self.report.repository.as_ref().zip(self.report.checkpoints.last()) else {
            // Remove an earlier run's patch, so that it is not mistaken for this run's.
            let _ = fs::remove_file(patch);
            return Ok(());
        };
        let mut diff = worktree::git(&repository.common_dir);
        diff.args(["--git-dir=.", "diff-tree", "--root", "--binary", "--no-commit-id", "-p", &newest.commit]);
        write(&patch, command::output(&mut diff, b"", Instant::now() + PATCH_TIMEOUT)?)
    }

    /// The summary in Markdown. The run's text goes in indented blocks, so that it is never read as markup.
    fn summary(&self) -> Result<String> {
        let indented = |lines: &mut dyn Iterator<Item = &str>| {
            lines.flat_map(|line| ["    ".to_owned(), printable(line), "\n".to_owned()]).collect::<String>()
        };
        let outcome = self.report.outcome.map_or_else(|| "live".to_owned(), |outcome| outcome.to_string());
        let page = crate::views::run::text(&self.report)?;
        let output: Vec<&str> = self.json["output"].as_str().unwrap_or_default().lines().collect();
        let last_lines = indented(&mut output[output.len().saturating_sub(30)..].iter().copied());
        let output = if output.is_empty() { String::new() } else { format!("\n## Last output\n\n{last_lines}") };
        Ok(format!("# loopwarden run {}: {outcome}\n\n{}{output}", self.report.id, indented(&mut page.lines())))
    }
}

fn write(file: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    fs::write(file, content).with_context(|| format!("cannot write {}", file.display()))
}
