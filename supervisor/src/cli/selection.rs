//! Chooses the runs for a command that takes several: by name, by label, or all.

use super::{FAILURE, SUCCESS};
use crate::os::stderr::print_message;
use crate::store::ledger::Ledger;
use anyhow::Result;
use clap::Args;
use loopwarden_model::{Ending, RunReport};

#[derive(Args)]
pub struct Selection {
    /// `last`, task names, or run ids or their prefixes
    #[arg(value_name = "RUN", required_unless_present_any = ["label", "all"], conflicts_with_all = ["label", "all"])]
    pub runs: Vec<String>,
    /// The runs with this label; may be repeated
    #[arg(long, value_name = "NAME", conflicts_with = "all")]
    label: Vec<String>,
    /// The runs of every label
    #[arg(long)]
    pub all: bool,
}

impl Selection {
    pub fn one(run: &str) -> Self {
        Self { runs: vec![run.to_owned()], label: Vec::new(), all: false }
    }

    /// The named runs, or else those of `candidates` that have the label. One unknown name fails them all.
    pub fn find(&self, ledger: &Ledger, candidates: impl FnOnce() -> Result<Vec<RunReport>>) -> Result<Vec<RunReport>> {
        if self.runs.is_empty() {
            // A run inside another goes with its parent.
            let is_chosen = |run: &RunReport| !run.is_inner() && (self.all || self.label.contains(&run.label));
            return Ok(candidates()?.into_iter().rev().filter(is_chosen).collect());
        }
        let mut found: Vec<RunReport> = Vec::new();
        for name in &self.runs {
            let run = ledger.find(name)?;
            if found.iter().all(|known| known.id != run.id) {
                found.push(run);
            }
        }
        Ok(found)
    }

    /// Acts on every run, whatever becomes of the others. A single named run's error is the command's own.
    pub fn for_each(&self, runs: &[RunReport], mut act: impl FnMut(&RunReport) -> Result<()>) -> Result<Ending> {
        let mut ending = SUCCESS;
        for run in runs {
            match act(run) {
                Err(error) if self.runs.len() == 1 => return Err(error),
                Err(error) => {
                    print_message(format_args!("{}: {error:#}", run.task));
                    ending = FAILURE;
                }
                Ok(()) => {}
            }
        }
        if runs.is_empty() {
            let label = (!self.all).then(|| format!(" with the label {}", self.label.join(" or ")));
            print_message(format_args!("this applies to no run{}", label.unwrap_or_default()));
        }
        Ok(ending)
    }

    /// One named run gives one value, and anything else a list.
    pub fn print_json(&self, values: &[impl serde::Serialize]) -> Result<()> {
        match values {
            [only] if self.runs.len() == 1 => super::print::json(only),
            _ => super::print::json(&values),
        }
    }
}
