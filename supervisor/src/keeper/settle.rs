//! The steps that settle an attempt and close a run. They are the same however it ends, in the keeper or the guard.

use super::admission::membership;
use super::event_loop::{EventLoop, Step, Wait};
use super::events::Work;
use super::process::sweep::Sweep;
use super::workers::changes;
use super::workers::probes::Request;
use crate::store::home::create_private_folder;
use loopwarden_model::{
    AttemptEnd, AttemptReview, CauseKind, Confidence, Ending, Mode, Observation, Outcome, RunMessage, Verdict,
};
use loopwarden_probes::processes::Tree;
use loopwarden_probes::worktree;
use std::time::Duration;

/// Programs such as `tee` end by themselves once the agent has, and may have bytes left to write.
const SELF_EXIT_WITHIN: Duration = Duration::from_millis(200);
/// The longest wait for a thread or process of ours that normally answers at once.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
pub const LOOK_WITHIN: Duration = Duration::from_secs(10);

/// Leaves nothing of the attempt running, unsaved or unread.
pub const SETTLE: &[Step] = &[
    |_| Wait::as_long_as(|keeper| keeper.workers.is_busy_with(Work::Spawn)),
    stop_watching_agent,
    sweep,
    wait_for_agent_exit,
    clean_up_after_sweep,
    review_claimed_work,
    save_work,
    release_terminal,
    changes::count,
    end_output_unless_kept,
    wait_for_last_output,
    drain_output,
    review_attempt,
    |_| {
        Wait::as_long_as(|keeper| keeper.review.is_none() && keeper.workers.is_busy_with(Work::Probes))
            .at_most(LOOK_WITHIN)
    },
    |keeper| Wait::for_work(Work::Scope, git_time(keeper)),
    |keeper| Wait::for_work(Work::Review, git_time(keeper)),
    report_settled,
];

pub const END_WATCH: &[Step] = &[
    |keeper| {
        keeper.workers.look();
        Wait::for_work(Work::Look, LOOK_WITHIN)
    },
    save_work,
    changes::count,
    report_settled,
];

pub const CLOSE: &[Step] = &[
    wait_for_helper,
    |keeper| {
        keeper.workers.stop_checkpoints();
        Wait::for_work(Work::Checkpoint, git_time(keeper))
    },
    |keeper| {
        keeper.streams = None;
        end_output_unless_kept(keeper)
    },
    wait_for_last_output,
    |keeper| {
        keeper.workers.stop_logging();
        keeper.workers.ask_probes(Request::Finish);
        Wait::for_work(Work::Probes, ANSWER_WITHIN)
    },
    |_| Wait::for_work(Work::Log, ANSWER_WITHIN),
    write_verdict,
];

fn git_time(keeper: &EventLoop) -> Duration {
    keeper.run.policy.checkpoint.timeout.0 * 2 + ANSWER_WITHIN
}

/// Waits until a cancelled verification or mediator has been swept.
pub fn wait_for_helper(keeper: &mut EventLoop) -> Wait {
    Wait::for_work(Work::HelperRun, keeper.run.policy.run.grace.0 + ANSWER_WITHIN)
}

fn stop_watching_agent(keeper: &mut EventLoop) -> Wait {
    keeper.workers.stop_health_checks();
    keeper.thaw();
    wait_for_helper(keeper)
}

/// A run that only watches signals nothing, unless a person has asked it to stop.
fn may_sweep(keeper: &EventLoop) -> bool {
    keeper.run.opening.mode != Mode::WatchOnly || keeper.ended_by == AttemptEnd::Stop
}

fn sweep(keeper: &mut EventLoop) -> Wait {
    let opening = &keeper.run.opening;
    if opening.repository.is_none()
        && let Some(repository) = worktree::discover(&opening.directory)
    {
        keeper.observe(Observation::WorktreeEntered(repository));
    }
    if !may_sweep(keeper) {
        for spared in Sweep::spare_all(keeper.sparing.clone(), "the run only watches") {
            keeper.observe(spared);
        }
        return Wait::none();
    }
    let processes = Tree::supervised().lines();
    if !processes.is_empty() {
        keeper.observe(Observation::TreeRecorded { processes });
        // The sweep may take its whole grace period, and the worktree may not last that long.
        keeper.workers.checkpoint(keeper.trigger);
    }
    let delay = if keeper.ended_by == AttemptEnd::AgentExit { SELF_EXIT_WITHIN } else { Duration::ZERO };
    keeper.sweeps = vec![Sweep::new(keeper.sparing.clone(), None, delay, keeper.run.policy.run.grace.0)];
    Wait::as_long_as(|keeper| !keeper.sweeps.is_empty())
}

fn wait_for_agent_exit(_: &mut EventLoop) -> Wait {
    Wait::as_long_as(|keeper| may_sweep(keeper) && keeper.agent.is_some()).at_most(ANSWER_WITHIN)
}

fn clean_up_after_sweep(keeper: &mut EventLoop) -> Wait {
    if let Some(folder) = &keeper.run.private_tmux {
        let _ = std::fs::remove_dir_all(folder).and_then(|()| create_private_folder(folder));
    }
    if keeper.streams.is_none() {
        keeper.workers.stop_relaying();
    }
    // Earlier checkpoints go first, so that the last one is never dropped as one too many.
    Wait::for_work(Work::Checkpoint, git_time(keeper))
}

fn review_claimed_work(keeper: &mut EventLoop) -> Wait {
    let is_claim = keeper.run.recorder.engine.attempt_verdict().is_some_and(|verdict| verdict.outcome.is_success());
    if is_claim && keeper.run.connections.reviewed_states.is_some() {
        keeper.review_work();
    }
    Wait::none()
}

fn save_work(keeper: &mut EventLoop) -> Wait {
    keeper.workers.checkpoint(keeper.trigger);
    Wait::for_work(Work::Checkpoint, git_time(keeper))
}

fn release_terminal(keeper: &mut EventLoop) -> Wait {
    keeper.origin.reclaim_terminal();
    if matches!(keeper.ended_by, AttemptEnd::Stop | AttemptEnd::SupervisorDeath) {
        keeper.origin.reset_terminal();
    }
    keeper.workers.read_scope_finally();
    Wait::none()
}

/// The streams are kept while another attempt may need them. A slow reader gets every byte, unless the run is hurried.
fn end_output_unless_kept(keeper: &mut EventLoop) -> Wait {
    if keeper.streams.is_some() {
        return Wait::none();
    }
    keeper.workers.stop_relaying();
    Wait::as_long_as(|keeper| keeper.workers.is_busy_with(Work::Relay) && !keeper.is_hurried)
}

fn wait_for_last_output(_: &mut EventLoop) -> Wait {
    Wait::as_long_as(|keeper| keeper.streams.is_none() && keeper.workers.is_busy_with(Work::Relay))
        .at_most(ANSWER_WITHIN)
}

fn drain_output(keeper: &mut EventLoop) -> Wait {
    if keeper.streams.is_none() {
        keeper.workers.stop_logging();
    }
    let is_read = |keeper: &EventLoop| {
        (keeper.streams.is_none() || keeper.workers.is_output_drained())
            && keeper.gateway.as_ref().is_none_or(|gateway| gateway.is_settled())
    };
    Wait::as_long_as(move |keeper| !is_read(keeper)).at_most(ANSWER_WITHIN).polling(Duration::from_millis(5))
}

fn review_attempt(keeper: &mut EventLoop) -> Wait {
    let needs_files = keeper.streams.is_some() || !keeper.run.policy.verify.is_empty();
    // The review of an earlier attempt may have come too late to be used.
    keeper.review = None;
    if let Some(verdict) = keeper.run.recorder.engine.attempt_verdict().cloned() {
        if std::mem::take(&mut keeper.run.connections.has_skipped_trace) && verdict.outcome == Outcome::Failed {
            let reason =
                "the start was not traced, because this program had started well before; its next start will be";
            keeper.observe(Observation::ReadingMissed { agent: None, reason: reason.to_owned() });
        }
        keeper.workers.ask_probes(Request::Review { verdict, needs_files });
    }
    Wait::for_work(Work::HealthCheck, ANSWER_WITHIN)
}

fn report_settled(keeper: &mut EventLoop) -> Wait {
    if keeper.workers.is_busy_with(Work::Scope) && keeper.run.policy.limits_paths() {
        keeper.observe(Observation::ChangesUnreadable { reason: "git did not answer in time".to_owned() });
    }
    let has_lost_conversation = keeper.update_conversation();
    let is_resumable = keeper.streams.is_some() && keeper.run.resume_command("").is_some();
    let review = AttemptReview { is_resumable, has_lost_conversation, ..keeper.review.take().unwrap_or_default() };
    keeper.observe(Observation::AttemptSettled(review));
    Wait::none()
}

fn write_verdict(keeper: &mut EventLoop) -> Wait {
    let run = &mut keeper.run;
    if let Some(daemon) = &run.connections.daemon_client
        && let Some(result) = membership::result(run, keeper.has_progressed)
    {
        daemon.send(RunMessage::Finished(result));
    }
    let exit = run.close();
    let Verdict { outcome, cause, .. } = run.recorder.engine.verdict();
    // A finding of high confidence was printed when it opened its incident.
    let finding = run.recorder.report.finding_behind_end().filter(|best| best.confidence == Confidence::Medium);
    if let Some(finding) = finding.filter(|_| outcome == Outcome::Failed) {
        run.recorder.stderr.print(finding.with_fix());
    }
    let more =
        run.recorder.home().map(|_| format!("; `loopwarden show {}` tells why", run.opening.id)).unwrap_or_default();
    if outcome == Outcome::HandedOver {
        run.recorder.stderr.print(format!("the run was handed over{more}"));
    } else if exit == Ending::STOPPED && cause.kind != CauseKind::Exited {
        run.recorder.stderr.print(format!("the run was stopped{more}"));
    } else if cause.kind == CauseKind::Unobserved {
        run.recorder.stderr.print(cause.summary);
    }
    run.recorder.stderr.release();
    // A check that answers a signal by exiting with status 0 has not passed.
    let is_false_pass = run.is_helper && !outcome.is_success() && exit == Ending::Code(0);
    keeper.exit = Some(if is_false_pass { Ending::STOPPED } else { exit });
    Wait::none()
}
