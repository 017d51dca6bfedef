//! `show`: one run.

use super::{RunArgs, print};
use crate::store::journal;
use crate::store::ledger::Ledger;
use anyhow::Result;

pub fn show(options: &RunArgs) -> Result<()> {
    let ledger = Ledger::open()?;
    let mut run = ledger.find(&options.target.run)?;
    run.changes = crate::views::changes::count(&ledger.home, &run);
    // A report that version 0.1.0 stored has no trace id.
    run.trace_id = run.trace_id.or_else(|| journal::opening(&ledger.home.journal(&run.id)).ok()?.trace_id());
    if options.json { print::json(&run) } else { print::raw(crate::views::run::text(&run)?) }
}
