//! Carries a person's answer to its run, once, whether it came by a command, the API or a chat.
//!
//! A live run takes it on its socket. An ended run gets it as a last record, and a reply starts that run again.

use crate::checkpoint::revert;
use crate::ipc::control::{self, LONGEST_TEXT, Request};
use crate::store::home::{Folder, Home, lock_file, open_private};
use crate::store::launch::Launch;
use crate::store::ledger::Ledger;
use crate::store::{journal, policy_secrets, secrets};
use anyhow::{Context, Result, bail, ensure};
use loopwarden_model::{Answer, CauseKind, Entry, Mode, Observation, Outcome, Review, RunReport, SensitiveText};
use loopwarden_policies::feedback;
use loopwarden_probes::{excerpts, processes, redact};
use std::io::Write;
use std::process::Stdio;

pub enum PersonAction {
    Acknowledge,
    Answer(Answer),
    RejectAndRevert,
    /// Tells what `RejectAndRevert` would undo.
    PreviewRevert,
    UndoRevert,
    /// With the end of a log.
    Fail(SensitiveText),
    /// With a message for the agent.
    Retry(Option<String>),
}

impl PersonAction {
    pub fn named(verb: &str, text: Option<&str>) -> Option<Self> {
        let text = text.map(str::trim).filter(|text| !text.is_empty());
        Some(match verb {
            "ack" => Self::Acknowledge,
            "approve" => Self::Answer(Answer::Approve),
            "reject" => Self::Answer(Answer::Reject),
            "reply" => Self::Answer(Answer::Reply(text?.to_owned())),
            "retry" => Self::Retry(text.map(str::to_owned)),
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
            ledger.acknowledge(name)?.iter().map(|incident| &*incident.id).collect::<Vec<_>>().join(", ")
        ));
    }
    if let PersonAction::Answer(Answer::Reply(text)) | PersonAction::Retry(Some(text)) = action {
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
    let newest = || {
        run.incidents
            .iter()
            .max_by_key(|incident| {
                (!incident.resolved, incident.tier, !incident.resolved && incident.kind.needs_approval())
            })
            .map(|incident| incident.id.clone())
    };
    let incident = named.map(|incident| incident.id).or_else(newest).unwrap_or_default();
    let done = match action {
        PersonAction::Acknowledge => unreachable!("it needs no run"),
        PersonAction::Answer(answer) => self::answer(&home, &run, incident, answer, by)?,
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
            let again = start_again(&home, &run, feedback::after_outside_failure(log).original())?;
            // The log was redacted before the run's own secrets were known.
            let log = SensitiveText::new(log.original().to_owned(), redact::text(log.redacted()));
            append(&home, &run, Observation::FailureReported { log }).map(|()| again)?
        }
        PersonAction::Retry(_) if run.is_live() && run.attempt_started_at.is_some() => {
            bail!("run {id} is still at work")
        }
        PersonAction::Retry(text) => {
            let text = text.clone().unwrap_or_else(|| "Go on with the task.".to_owned());
            if run.is_live() {
                self::answer(&home, &run, incident, &Answer::Reply(text), by)?
            } else {
                start_again(&home, &run, &briefing(&run, &text))?
            }
        }
    };
    ledger.catch_up().map(|()| done)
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
    if let Some(draft) = run.incidents.iter().rfind(|other| !other.resolved && other.kind.needs_approval()) {
        ensure!(
            *answer != Answer::Approve || draft.id == incident,
            "it is {} that waits for approval, and `ack` settles {incident}",
            draft.id
        );
    }
    let done = match answer {
        Answer::Reply(text) => start_again(home, run, &briefing(run, text))?,
        Answer::Approve => format!("run {id} is approved"),
        Answer::Reject => format!("run {id} is rejected"),
    };
    let answer = answer.with_text(excerpts::sensitive);
    append(home, run, Observation::Answered { incident, answer, by }).map(|()| done)
}

fn append(home: &Home, run: &RunReport, observation: Observation) -> Result<()> {
    let (mut writer, records) = journal::Writer::resume(&home.journal(&run.id))?;
    writer.append(records.last().map(|last| last.elapsed).unwrap_or_default(), Entry::Observed(observation))?;
    let _ = writer.sync();
    Ok(open_private(&home.path(Folder::Ended, &run.id)).map(drop)?)
}

/// A lost run's agent may still be at work, and a second agent would interfere with it.
pub fn ensure_abandoned(run: &RunReport) -> Result<()> {
    ensure!(!run.is_live(), "run {} is still live", run.id);
    let agent =
        run.pids.filter(|_| run.outcome == Some(Outcome::Lost)).and_then(|pids| processes::Entry::read(pids.agent));
    match agent.filter(|agent| agent.variable("LOOPWARDEN_RUN").is_some_and(|id| id == run.id.as_str())) {
        Some(agent) => bail!("the agent of run {} is still running, as pid {}; end it first", run.id, agent.id.pid),
        None => Ok(()),
    }
}

/// Starts a new, detached run with the same task, policy, directory and conversation, in our own environment.
fn start_again(home: &Home, run: &RunReport, message: &str) -> Result<String> {
    let launch = Launch::read(home, &run.id)?;
    ensure_abandoned(run)?;
    ensure!(
        run.cause.as_ref().is_none_or(|cause| cause.kind != CauseKind::Unobserved),
        "run {} was only watched",
        run.id
    );
    if let Some((checkpoint, repository)) =
        run.checkpoints.last().zip(run.repository.as_ref()).filter(|(saved, _)| !saved.worktree.exists())
    {
        crate::checkpoint::restore::restore_on_branch(
            repository,
            &checkpoint.commit,
            &checkpoint.worktree,
            run.branch.as_deref(),
        )?;
    }
    ensure!(run.directory.is_dir(), "{} is gone, and no checkpoint brings it back", run.directory.display());
    let mut file = tempfile::NamedTempFile::new_in(home.path(Folder::Runs, &run.id))?;
    file.write_all(&serde_json::to_vec(&RestartRequest {
        run: run.id.clone(),
        conversation: run.conversation().map(str::to_owned),
        message: message.to_owned(),
    })?)?;
    let mut command = crate::os::platform::own_command();
    command
        .args(["run", "--detach", &format!("--task={}", run.task), "--again"])
        .arg(file.path())
        .args((run.mode == Mode::WatchOnly).then_some("--watch-only"))
        .arg("--")
        .args(launch.command);
    home.pass_to(&mut command);
    let output = command.current_dir(&*run.directory).stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "{}", crate::os::stderr::message_from_stderr(&output.stderr));
    Ok(format!("run {} goes on as {}", run.id, String::from_utf8_lossy(&output.stdout).trim()))
}

/// What `run --again` reads: the run to follow, and what to tell its agent.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct RestartRequest {
    pub run: loopwarden_model::RunId,
    pub conversation: Option<String>,
    pub message: String,
}
