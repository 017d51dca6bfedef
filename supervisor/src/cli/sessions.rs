//! `sessions`: lists Agent Orchestrator's sessions, and whether each has a live, supervised agent.

use super::{JsonFlag, print};
use anyhow::{Context, Result};
use loopwarden_probes::orchestrator::{self, Listed, SessionState};

pub fn list(options: &JsonFlag) -> Result<()> {
    let sessions = orchestrator::list(&std::env::home_dir().context("HOME is not set")?, crate::http::get_body)?;
    if options.json {
        return print::json(&sessions);
    }
    let row = |Listed { session, state, run, pid, .. }| {
        let state = match state {
            SessionState::Supervised => format!("supervised by run {}", run.unwrap_or_default()),
            SessionState::Bypassed => {
                format!("bypassed the shim; `loopwarden watch {}` observes it", pid.unwrap_or_default())
            }
            SessionState::Ghost => "a ghost: it has no live agent".to_owned(),
            SessionState::Starting => "starting".to_owned(),
        };
        [session, state]
    };
    print::table_or("Agent Orchestrator lists no live session", sessions.into_iter().map(row))
}
