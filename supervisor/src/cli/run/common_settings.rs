//! The three commonest settings, as options of `run` that need no policy file.

use anyhow::{Context, Result, anyhow};
use clap::Args;
use loopwarden_policies::{Loaded, Notifier, Verify};

#[derive(Args, Default)]
pub struct CommonSettings {
    /// A command that must pass when the agent says that it is done; may be repeated
    #[arg(long, value_name = "CMD")]
    verify: Vec<String>,
    /// Stop the run when it has cost this much, in USD unless cost.currency is set
    #[arg(long, value_name = "AMOUNT", value_parser = amount)]
    budget: Option<f64>,
    /// Page you at this ntfy topic, Slack or Discord webhook, Alertmanager or other webhook; may be repeated
    #[arg(long, value_name = "URL")]
    notify: Vec<String>,
}

/// A shell turns an unquoted `$20` into `0`.
pub fn amount(text: &str) -> Result<f64> {
    let amount = text.trim().trim_start_matches('$').parse::<f64>().ok();
    amount.filter(|amount| amount.is_finite() && *amount > 0.0).context("expected a number above 0, such as 20 or 2.50")
}

impl CommonSettings {
    pub fn is_empty(&self) -> bool {
        self.verify.is_empty() && self.budget.is_none() && self.notify.is_empty()
    }

    /// The policy's own verifications and notifiers stay.
    pub fn add_to(&self, mut loaded: Loaded) -> Result<Loaded> {
        for command in &self.verify {
            loaded.add_block("verify", Verify::block(command), "--verify")?;
        }
        for url in &self.notify {
            let block = Notifier::block_for(url).map_err(|problem| anyhow!("--notify: {problem}"))?;
            loaded.add_block("notify", block, "--notify")?;
        }
        if let Some(amount) = self.budget {
            loaded.set(&format!("budget.cost={amount:?}"))?;
        }
        Ok(loaded)
    }
}
