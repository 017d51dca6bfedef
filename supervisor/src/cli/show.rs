//! `show`: one run.

use super::{RunArgs, print};
use crate::store::ledger::Ledger;
use anyhow::Result;
use std::io::{Write, stdout};

pub fn show(options: &RunArgs) -> Result<()> {
    let run = Ledger::open()?.find(&options.target.run)?;
    if options.json { print::json(&run) } else { Ok(stdout().write_all(crate::views::run::text(&run)?.as_bytes())?) }
}
