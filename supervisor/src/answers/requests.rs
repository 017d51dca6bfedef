//! Binds an answer to the dialog or held call that the person saw, and refuses it if another has taken its place.

use crate::ipc::control::{self, Request};
use crate::store::home::Home;
use anyhow::{Result, bail, ensure};
use loopwarden_model::{AgentRequest, Answer, Incident, IncidentKind, RunReport};

fn what_waits(run: &RunReport) -> String {
    let describe = |(request, incident): (&AgentRequest, Option<&Incident>)| {
        let name = incident.map_or("a request that has no incident yet", |incident| &incident.id);
        format!("; {name} waits now: {}", request.summary())
    };
    run.open_requests().into_iter().map(describe).collect()
}

fn refuse_stale<T>(run: &RunReport, incident: &Incident) -> Result<T> {
    let fate = if run.answered.contains(&incident.id) { "has been answered already" } else { "no longer waits" };
    bail!("the request of {} {fate}{}", incident.id, what_waits(run))
}

/// The request that this answer is for, or `None` if the answer is about the run. `named` is the incident's id, if given.
pub fn meant<'a>(run: &'a RunReport, named: Option<&str>, answer: &Answer) -> Result<Option<&'a AgentRequest>> {
    if let Some(incident) = run.incidents.iter().find(|incident| Some(&*incident.id) == named) {
        let Some(request) = incident.request.as_deref() else { return Ok(None) };
        let is_open = run.is_live() && run.open_requests().iter().any(|(open, _)| open.id == request.id);
        return if is_open { Ok(Some(request)) } else { refuse_stale(run, incident) };
    }
    if !run.is_live() {
        return Ok(None);
    }
    let last_gone = run.incidents.iter().rfind(|incident| incident.request.is_some() && incident.resolved);
    let has_other_matter =
        |kinds: fn(IncidentKind) -> bool| run.incidents.iter().any(|other| !other.resolved && kinds(other.kind));
    match (&run.open_requests()[..], last_gone) {
        // A late denial of a dialog must not become a rejection of the whole run.
        ([], Some(gone)) if !matches!(answer, Answer::Reply(_)) && !has_other_matter(|_| true) => {
            refuse_stale(run, gone)
        }
        ([], _) => Ok(None),
        ([(request, _)], None) if !has_other_matter(IncidentKind::needs_approval) => Ok(Some(request)),
        // After a request that this command did not answer, the person may still have that request in mind.
        ([(request, _)], Some(gone))
            if run.answered.contains(&gone.id) && !has_other_matter(IncidentKind::needs_approval) =>
        {
            Ok(Some(request))
        }
        _ => bail!("name the incident that you mean, since run {} has had several{}", run.id, what_waits(run)),
    }
}

/// Returns once the agent has the answer.
pub fn answer(home: &Home, run: &RunReport, request: &AgentRequest, answer: &Answer, by: &str) -> Result<String> {
    control::ask(home, run, &Request::AnswerAgent { request: request.id, answer: answer.clone(), by: by.to_owned() })?;
    let verb = match answer {
        Answer::Approve => "allowed once",
        Answer::Reply(_) if request.is_question => "answered",
        Answer::Reply(_) | Answer::Reject => "denied",
    };
    Ok(format!("{verb}: {}", request.summary()))
}

/// An agent may wait for something that is no request, such as a password. Approving that would only silence it.
pub fn ensure_approvable(run: &RunReport, incident: &str) -> Result<()> {
    let waits = |open: &Incident| open.id == incident && open.kind == IncidentKind::NeedsHuman && !open.resolved;
    ensure!(
        !run.is_live() || !run.incidents.iter().any(waits),
        "{incident} has no request that can be approved from here; see to it at the agent's terminal, or `ack` it"
    );
    Ok(())
}
