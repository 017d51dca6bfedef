//! `breakers`: listing them, and tripping or resetting one by hand.

use super::print;
use crate::daemon;
use crate::ipc::daemon::{FromDaemon, ToDaemon, reach};
use crate::store::home::{Home, create_private_folder};
use crate::views::plain;
use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use loopwarden_model::text::excerpt;
use loopwarden_policies::Period;
use loopwarden_policies::fleet::Breakers;

const DETAILS: &str = "\
A breaker that you trip holds every run that it covers, whatever that run's policy. Each command line of a shell or \
an interpreter has a breaker of its own, such as command:sh-411766, and command:sh covers them all.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

fn name(name: &str) -> Result<String> {
    let is_valid =
        name.split_once(':').is_some_and(|(scope, rest)| Breakers::SCOPES.contains(&scope) && !rest.is_empty());
    ensure!(is_valid, "a breaker is called task:NAME, command:PROGRAM or provider:ACCOUNT");
    Ok(name.to_owned())
}

#[derive(Subcommand)]
enum Action {
    /// Open a breaker: hold launches, and for a provider also its calls through the gateway
    Trip {
        /// task:NAME, command:PROGRAM or provider:ACCOUNT
        #[arg(value_parser = name)]
        name: String,
        /// For how long [default: until it is reset]
        #[arg(long = "for", value_name = "TIME")]
        length: Option<Period>,
        /// The reason, which waiting runs show
        #[arg(long)]
        reason: Option<String>,
    },
    /// Close a breaker, and forget its failures
    Reset {
        #[arg(value_parser = name)]
        name: String,
    },
}

pub fn execute(options: Options) -> Result<()> {
    let home = Home::locate()?;
    let now = Timestamp::now();
    let request = options.action.map(|action| match action {
        Action::Reset { name } => ToDaemon::Reset(name),
        Action::Trip { name, length, reason } => {
            let reason = reason.map(|reason| format!(": {}", excerpt(&reason, 200))).unwrap_or_default();
            let why = format!("tripped by {}{reason}", super::user());
            ToDaemon::Trip { name, why, until: length.map_or(Timestamp::MAX, |length| now + length.0) }
        }
    });
    if let Some(request) = request {
        create_private_folder(&home.state)?;
        if let (_, FromDaemon::Refused(why)) = reach(&home, &request, &mut None)? {
            bail!(why);
        }
        match &request {
            ToDaemon::Trip { name, why, .. } => super::record(&home, "trip", name, Some(why)),
            ToDaemon::Reset(name) => super::record(&home, "reset", name, None),
            _ => {}
        }
    }
    if let Some(corruption) = daemon::fleet_memory_corruption(&home) {
        bail!("{corruption}; the next daemon sets it aside");
    }
    let breakers = daemon::stored_memory(&home).breakers.report(now);
    if options.json {
        return print::json(&breakers);
    }
    let rows = breakers.into_iter().map(|breaker| {
        let until = plain::or_dash(breaker.until.filter(|until| *until > now).map(plain::local_time));
        let why = excerpt(&breaker.summary.unwrap_or_default(), 100);
        [breaker.name, breaker.state.to_string(), breaker.failures.to_string(), until, why]
    });
    print::headed_table_or("every breaker is closed", &["BREAKER", "STATE", "FAILURES", "UNTIL", "WHY"], rows)
}
