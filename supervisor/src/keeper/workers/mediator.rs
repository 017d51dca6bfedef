//! Asks the mediator what to do about an incident. No answer, or one that cannot be read, escalates.

use super::helper_run::{Finished, HelperRun};
use crate::ipc::control::LONGEST_TEXT;
use crate::notify::{self, Message};
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use crate::store::secrets;
use anyhow::{Context, Result, bail, ensure};
use loopwarden_model::{Incident, Mediation, RunReport};
use loopwarden_policies::MediatorSettings;
use loopwarden_probes::{excerpts, redact};
use loopwarden_telemetry::web;

const LONGEST_ANSWER: usize = 128 << 10;

pub fn ask(helper: &HelperRun, settings: &MediatorSettings, run: &RunReport, incident: &Incident) -> Mediation {
    let _ = Home::locate().map(|home| crate::recovery::close_all(&home));
    let others = Home::locate().and_then(|home| Ledger::open_on_disk(&home)?.runs(false)).unwrap_or_default();
    let message =
        Message::of_run(run, incident, "mediate", settings.content || settings.command.0.is_some()).beside(&others);
    let clean = |reason: String| redact::quote(&reason, 8000);
    match fetch(helper, settings, &message).and_then(|answer| decision(&String::from_utf8_lossy(&answer))) {
        Ok(Mediation::Retry { advice }) if advice.original().len() > LONGEST_TEXT => {
            Mediation::Escalate { reason: format!("its advice is over the limit of {LONGEST_TEXT} bytes") }
        }
        Ok(Mediation::Retry { advice }) => Mediation::Retry { advice: excerpts::sensitive(advice.original()) },
        Ok(Mediation::Stop { reason }) => Mediation::Stop { reason: clean(reason) },
        Ok(Mediation::Escalate { reason }) => Mediation::Escalate { reason: clean(reason) },
        Err(error) => Mediation::Escalate { reason: clean(format!("{error:#}")) },
    }
}

fn fetch(helper: &HelperRun, settings: &MediatorSettings, message: &Message) -> Result<Vec<u8>> {
    let body = serde_json::to_vec(message)?;
    if let Some(script) = &settings.command.0 {
        let Finished { problem, output: answer, .. } = helper.run(script, Some(&body), Some(settings.timeout.0))?;
        return problem.map_or(Ok(answer), |problem| bail!("it {problem}"));
    }
    let url: reqwest::Url =
        secrets::address("mediator.url", settings.url.0.as_ref().context("there is no mediator")?)?.parse()?;
    let key = settings.secret.0.as_ref().map(|secret| secrets::reveal("mediator.secret", secret)).transpose()?;
    let request = notify::signed(
        web::client_for(&url).timeout(settings.timeout.0).build()?.post(url),
        &message.id,
        body,
        key.as_deref(),
    );
    let fetched = async {
        let explain = |error| anyhow::anyhow!(web::explain(error));
        let (mut response, mut answer) = (request.send().await.map_err(explain)?, Vec::new());
        ensure!(response.status().is_success(), "it answered {}", response.status());
        while let Some(chunk) = response.chunk().await.map_err(explain)? {
            answer.extend(chunk);
            ensure!(answer.len() <= LONGEST_ANSWER, "its answer is over 128 KiB");
        }
        Ok(answer)
    };
    let cancelled = async {
        while !helper.is_cancelled() {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
        bail!("it was cancelled")
    };
    crate::runtime()?.block_on(async {
        tokio::select! { answer = fetched => answer, error = cancelled => error }
    })
}

/// Finds the last JSON object that is a decision, since a model puts words and fences around its answer.
fn decision(answer: &str) -> Result<Mediation> {
    let at = |(start, _): (usize, &str)| serde_json::Deserializer::from_str(&answer[start..]).into_iter().next()?.ok();
    answer
        .rmatch_indices('{')
        .take(1000)
        .find_map(at)
        .context("its answer holds no {\"decision\": \"retry\", \"stop\" or \"escalate\"}")
}
