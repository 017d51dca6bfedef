//! `bundle`: writes the file to attach to a bug report.

use super::{RunArgs, print};
use crate::bundle::Bundle;
use crate::store::ledger::Ledger;
use anyhow::Result;
use clap::Args;
use std::path::PathBuf;

const DETAILS: &str = "\
The file has the report, findings, resources, process tree and policy, the newest 2,000 records as `timeline`, the \
last 64 KiB of `output`, and the last `screen` of a run that did not succeed. Credentials are redacted. Prompts, \
paths and output are not, so read the file before you post it.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    #[command(flatten)]
    reporting: RunArgs,
    /// Where to write it, or - for standard output [default: loopwarden-ID.json]
    #[arg(short, long, value_name = "FILE", conflicts_with = "json")]
    output: Option<PathBuf>,
}

pub fn write(options: &Options) -> Result<()> {
    let ledger = Ledger::open()?;
    let mut bundle = Bundle::gather(&ledger.home, &ledger.find(&options.reporting.target.run)?.id)?;
    ledger.apply_incident_states(&mut bundle.report)?;
    bundle.json["report"] = serde_json::to_value(&bundle.report)?;
    if options.reporting.json || options.output.as_ref().is_some_and(|file| file.as_os_str() == "-") {
        return print::json(&bundle.json);
    }
    let file = options.output.clone().unwrap_or_else(|| format!("loopwarden-{}.json", bundle.report.id).into());
    bundle.write(&file)?;
    print::line(file.display().to_string())
}
