//! Carries a person's answer to its run, once, whether it came by a command, the API or a chat.
//!
//! A live run takes it on its socket. An ended run gets it as a last record, and a reply starts that run again.

mod requests;

use crate::checkpoint::revert;
use crate::ipc::control::{self, LONGEST_TEXT, Request};
use crate::restart::{Changes, ensure_abandoned, start_again};
use crate::store::home::{Folder, Home, lock_file, open_private};
use crate::store::ledger::Ledger;
use crate::store::{audit, journal, policy_secrets, secrets};
use anyhow::{Context, Result, bail, ensure};
use loopwarden_model::{Answer, Entry, Observation, Review, RunReport, SensitiveText};
use loopwarden_policies::feedback;
use loopwarden_probes::{excerpts, redact};

pub enum PersonAction {
    Acknowledge,
    Answer(Answer),
    /// Denies a request with words for the agent.
    RejectWith(String),
    RejectAndRevert,
    /// Tells what `RejectAndRevert` would undo.
    PreviewRevert,
    UndoRevert,
    /// With the end of a log.
    Fail(SensitiveText),
    /// With a message for the agent.
    Retry(Option<String>, Changes),
}

impl PersonAction {
    /// `None` if it changes nothing.
    fn verb(&self) -> Option<&'static str> {
        Some(match self {
            Self::Acknowledge => "ack",
            Self::Answer(Answer::Approve) => "approve",
            Self::Answer(Answer::Reply(_)) => "reply",
            Self::Answer(Answer::Reject) | Self::RejectWith(_) => "reject",
            Self::RejectAndRevert => "revert",
            Self::PreviewRevert => return None,
            Self::UndoRevert => "undo-revert",
            Self::Fail(_) => "fail",
            Self::Retry(..) => "retry",
        })
    }

    pub fn named(verb: &str, text: Option<&str>) -> Option<Self> {
        let text = text.map(str::trim).filter(|text| !text.is_empty());
        Some(match verb {
            "ack" => Self::Acknowledge,
            "approve" => Self::Answer(Answer::Approve),
            "reject" => text.map_or(Self::Answer(Answer::Reject), |text| Self::RejectWith(text.to_owned())),
            "reply" => Self::Answer(Answer::Reply(text?.to_owned())),
            "retry" => Self::Retry(text.map(str::to_owned), Changes::default()),
            "fail" => Self::Fail(excerpts::shortened(text?.as_bytes())),
            _ => return None,
        })
    }
}

/// `name` is an incident, or a run, which stands for its most pressing incident. Returns what was done, in words.
pub fn apply(ledger: &mut Ledger, name: &str, action: &PersonAction, by: &str) -> Result<String> {
    if matches!(action, PersonAction::Acknowledge) {
        return Ok(format!(
            "acknowledged {}",
            ledger.acknowledge(name, by)?.iter().map(|incident| &*incident.id).collect::<Vec<_>>().join(", ")
        ));
    }
    if let PersonAction::Answer(Answer::Reply(text))
    | PersonAction::Retry(Some(text), _)
    | PersonAction::RejectWith(text) = action
    {
        ensure!(text.len() <= LONGEST_TEXT, "the message has {} bytes, and the limit is {LONGEST_TEXT}", text.len());
        ensure!(!text.contains('\0'), "the message holds a NUL character, which no agent can be given");
    }
    let named = ledger.find_incidents(name).unwrap_or_default().into_iter().find(|incident| incident.id == name);
    let id = match &named {
        Some(incident) => incident.run.clone().context("an incident of the whole fleet can only be acknowledged")?,
        None => ledger.find(name)?.id,
    };
    // Of two answers at once, the second finds the first in the journal.
    let _lock = lock_file(&ledger.home.path(Folder::Runs, &id).join("answer.lock"))?;
    ledger.catch_up()?;
    let (run, home) = (ledger.find(id.as_str())?, ledger.home.clone());
    policy_secrets::register_stored(&home, Some(&id), &secrets::variable);
    let subject = named.as_ref().map_or(id.to_string(), |incident| incident.id.clone());
    let record = |ledger: &mut Ledger, detail: &str| {
        if let Some(verb) = action.verb() {
            audit::record(&home, by, verb, &subject, Some(detail));
        }
        ledger.catch_up()
    };
    let (given, words) = match action {
        PersonAction::Answer(answer) => (Some(answer.clone()), None),
        PersonAction::RejectWith(words) => (Some(Answer::Reject), Some(Answer::Reply(words.clone()))),
        _ => (None, None),
    };
    if let Some(answer) = &given
        && let Some(request) = requests::meant(&run, named.as_ref().map(|incident| &*incident.id), answer)?
    {
        let done = requests::answer(&home, &run, request, words.as_ref().unwrap_or(answer), by)?;
        return record(ledger, &request.summary()).map(|()| done);
    }
    let newest = || {
        run.incidents
            .iter()
            .filter(|incident| incident.request.is_none())
            .max_by_key(|incident| {
                (!incident.resolved, incident.tier, !incident.resolved && incident.kind.needs_approval())
            })
            .map(|incident| incident.id.clone())
    };
    let incident = named.map(|incident| incident.id).or_else(newest).unwrap_or_default();
    let done = match action {
        PersonAction::Acknowledge => unreachable!("it needs no run"),
        PersonAction::Answer(answer) => self::answer(&home, &run, incident, answer, by)?,
        PersonAction::RejectWith(_) => {
            self::answer(&home, &run, incident, &Answer::Reject, by)?
                + "; no request was open, so the agent got no words"
        }
        PersonAction::RejectAndRevert => {
            revert::ensure_possible(&run)?;
            if run.review != Some(Review::Rejected) {
                self::answer(&home, &run, incident, &Answer::Reject, by)?;
            }
            journal::wait_until_released(&home.journal(&id))?;
            ledger.catch_up()?;
            let ended = ledger.find(id.as_str())?;
            ensure_abandoned(&ended)?;
            revert::revert(ledger, &ended, false)?
        }
        PersonAction::PreviewRevert => revert::revert(ledger, &run, true)?,
        PersonAction::UndoRevert => revert::undo(&run)?,
        PersonAction::Fail(log) if run.is_live() => control::ask(
            &home,
            &run,
            &Request::Fail { log: log.redacted().to_owned(), original: Some(log.original().to_owned()) },
        )
        .map(|_| format!("run {id} has the failure"))?,
        PersonAction::Fail(log) => {
            let changes = Changes { follows_failure: true, ..Changes::default() };
            let again = start_again(&home, &run, feedback::after_outside_failure(log).original(), &changes)?;
            // The log was redacted before the run's own secrets were known.
            let log = SensitiveText::new(log.original().to_owned(), redact::text(log.redacted()));
            append(&home, &run, Observation::FailureReported { log }).map(|()| again)?
        }
        PersonAction::Retry(..) if run.is_live() && run.attempt_started_at.is_some() => {
            bail!("run {id} is still at work")
        }
        PersonAction::Retry(text, changes) => {
            let text = text.clone().unwrap_or_else(|| "Go on with the task.".to_owned());
            if run.is_live() {
                let is_unchanged = changes.sets.is_empty() && !changes.uses_current_env;
                ensure!(
                    is_unchanged,
                    "run {id} is live, and keeps its policy and variables; `stop` it, and then retry"
                );
                self::answer(&home, &run, incident, &Answer::Reply(text), by)?
            } else {
                start_again(&home, &run, &briefing(&run, &text), changes)?
            }
        }
    };
    record(ledger, &run.task).map(|()| done)
}

fn briefing(run: &RunReport, text: &str) -> String {
    let cause = run
        .cause
        .as_ref()
        .map(|cause| format!("The last run ended because {}.\n\n", cause.summary))
        .unwrap_or_default();
    let output = run
        .verifications
        .iter()
        .find(|check| !check.passed)
        .map(|check| format!("Its output ended with:\n{}\n\n", check.output.redacted()));
    [cause, output.unwrap_or_default(), feedback::from_a_person(text)].concat()
}

fn answer(home: &Home, run: &RunReport, incident: String, answer: &Answer, by: &str) -> Result<String> {
    let is_reply = matches!(answer, Answer::Reply(_));
    if let Some(review) = run.review.filter(|_| !is_reply) {
        bail!("run {} has been {review} already", run.id);
    }
    if *answer == Answer::Approve {
        requests::ensure_approvable(run, &incident)?;
    }
    // A run that went on after one answer can still have its result approved or rejected.
    let is_repeat =
        run.answered.contains(&incident) && (is_reply || run.is_live()) && !(incident.is_empty() && run.is_live());
    ensure!(
        !is_repeat,
        "{} has been answered already; `loopwarden retry {}` starts an ended run again",
        if incident.is_empty() { run.id.as_str() } else { &incident },
        run.id
    );
    let (by, id) = (by.to_owned(), &run.id);
    if run.is_live() {
        return control::ask(home, run, &Request::Answer { incident, answer: answer.clone(), by })
            .map(|_| format!("run {id} has the answer"));
    }
    if let Some(draft) = run.awaiting_approval() {
        ensure!(
            *answer != Answer::Approve || draft.id == incident,
            "it is {} that waits for approval, and `ack` settles {incident}",
            draft.id
        );
    }
    let done = match answer {
        Answer::Reply(text) => start_again(home, run, &briefing(run, text), &Changes::default())?,
        Answer::Approve => format!("run {id} is approved"),
        Answer::Reject => format!("run {id} is rejected"),
    };
    let answer = answer.with_text(excerpts::sensitive);
    append(home, run, Observation::Answered { incident, answer, by }).map(|()| done)
}

pub fn append(home: &Home, run: &RunReport, observation: Observation) -> Result<()> {
    let (mut writer, records) = journal::Writer::resume(&home.journal(&run.id))?;
    let elapsed = records.last().map(|last| last.elapsed).unwrap_or_default();
    writer.append(elapsed, [(jiff::Timestamp::now(), Entry::Observed(observation))])?;
    let _ = writer.sync();
    Ok(open_private(&home.path(Folder::Ended, &run.id)).map(drop)?)
}
