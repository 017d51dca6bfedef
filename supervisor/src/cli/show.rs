//! `show`: one run.

use super::{RunArgs, print};
use crate::store::ledger::Ledger;
use anyhow::Result;

pub fn show(options: &RunArgs) -> Result<()> {
    let run = Ledger::open()?.find(&options.target.run)?;
    if options.json { print::json(&run) } else { print::raw(crate::views::run::text(&run)?) }
}
