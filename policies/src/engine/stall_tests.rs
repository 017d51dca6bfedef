use super::tests::Trial;
use super::*;
use loopwarden_model::{
    Activity, AgentKind, Ending, Evidence, Novelty, Outcome, ProcessId, Reply, Resource, State, Step, Tokens,
};

const HOUR: u64 = 3600;

fn name(agent: &str) -> AgentId {
    AgentId(agent.to_owned())
}

fn process(pid: i32) -> ProcessId {
    ProcessId { pid, start: 1 }
}

/// Pid 1 is the wrapped command.
fn found(agent: &str, kind: AgentKind, pid: i32) -> Observation {
    Observation::AgentFound {
        agent: name(agent),
        kind,
        process: Some(process(pid)),
        is_detached: false,
        is_interactive: false,
        is_command: pid == 1,
    }
}

fn doing(activity: Activity) -> Observation {
    Observation::ActivityChanged { agent: Some(name("a")), activity, is_unseen: false }
}

fn stopping() -> Trial {
    Trial::new(Mode::Enforce, &["stall.action=stop"])
}

fn with_claude() -> Trial {
    let mut trial = stopping();
    trial.at(0, found("a", AgentKind::Claude, 1));
    trial
}

/// New, Edit, Repeat, Failure repeated, Try with a known answer, Unsuccessful try with a known error, Little that is new
/// in an error, Search in vain, Hidden error, and slow (lower case).
fn step(agent: &str, letter: char) -> Observation {
    let (lines, new_lines, new_call, new_result) = match letter.to_ascii_uppercase() {
        'N' => (20, 20, true, true),
        'E' => (1, 0, true, false),
        'T' | 'U' | 'S' => (3, 0, true, false),
        'L' => (20, 1, true, true),
        _ => (5, 0, false, false),
    };
    let reply = match letter {
        'S' => Reply::Silent,
        'H' => Reply::HiddenError,
        _ => Reply::Ordinary,
    };
    let (novelty, duration) = (
        Novelty { lines, new_lines, new_call, new_result, reply, purpose: None },
        Duration::from_secs(if letter.is_lowercase() { 300 } else { 1 }),
    );
    let step = Step {
        input: "make".into(),
        output: "no rule".into(),
        failed: matches!(letter, 'F' | 'f' | 'S' | 'U' | 'L'),
        duration,
        novelty,
        ..Step::default()
    };
    Observation::StepTaken { agent: name(agent), step }
}

fn stopped_at(trial: Trial) -> Option<u64> {
    trial.stops().first().map(|(second, _)| *second)
}

#[test]
fn the_rule_on_steps() {
    for (pattern, expected) in [
        ("R", Some(10)),
        ("T", None),
        ("U", Some(10)),
        ("EF", Some(20)),
        ("Ef", Some(20)),
        ("EH", Some(20)),
        ("S", None),
        ("RRL", Some(10)),
        ("RRRRRRRRRN", None),
        ("ER", None),
        ("E", None),
        ("L", None),
        ("LR", None),
        ("r", None),
        ("f", None),
        ("EFN", None),
    ] {
        let mut trial = with_claude();
        for (second, letter) in (1..200).zip(pattern.chars().cycle()) {
            trial.at(second, step("a", letter));
        }
        assert_eq!(stopped_at(trial), expected, "{pattern}");
    }
}

#[test]
fn the_verdict_quotes_the_steps_and_what_they_cost() {
    let mut trial = with_claude();
    let used = Observation::TokensUsed {
        agent: name("a"),
        call: loopwarden_model::ModelCall {
            tokens: Tokens { input_tokens: 900, cached_tokens: 500, output_tokens: 100 },
            ..Default::default()
        },
    };
    trial.at(5, used.clone()).at(10, step("a", 'N'));
    for second in 1..=10 {
        trial.at(10 + 9 * second, used.clone()).at(10 + 9 * second, step("a", 'F'));
    }
    let summary =
        "a stalled: 10 steps with nothing new, 1m 30s and 5000 tokens since the last evidence: `make` → `no rule`";
    assert_eq!(trial.incidents(), [(IncidentKind::Stall, summary)]);
}

#[test]
fn polling_a_job_that_is_at_work_is_no_loop() {
    for (age, expected) in [(100, None), (0, Some(110))] {
        let mut trial = with_claude();
        for second in 101..200 {
            let work = Observation::WorkSeen {
                agent: Some(name("a")),
                resource: Resource::Cpu,
                age: Duration::from_secs(age),
            };
            trial.at(second, work).at(second, step("a", 'R'));
        }
        assert_eq!(stopped_at(trial), expected);
    }
}

#[test]
fn each_activity_has_its_own_patience() {
    let text = String::new;
    for (activity, state, expected) in [
        (Activity::Starting { reads_stdin: true }, State::Working, Some(300)),
        (Activity::Thinking, State::WaitingOnModel, Some(900)),
        (Activity::RunningTool { call: text() }, State::WaitingOnTool, Some(HOUR)),
        (Activity::Blocked { command: text(), process: process(9) }, State::NeedsHuman, Some(120)),
        (Activity::Finished { error: None }, State::Idle, Some(120)),
        (Activity::Unknown, State::Unknown, Some(900)),
        (Activity::Idle, State::Idle, None),
        (Activity::Retrying { error: text(), is_throttled: true }, State::Throttled, None),
        (Activity::Dialog { text: text() }, State::NeedsHuman, None),
        (Activity::IdleAfterError { error: text() }, State::NeedsHuman, None),
        (Activity::Unsent { text: text() }, State::Idle, None),
    ] {
        let mut trial = with_claude();
        assert_eq!(trial.at(0, doing(activity.clone())).wait_until(30).state(), state, "{activity:?}");
        trial.wait_until(100 * HOUR);
        assert_eq!(stopped_at(trial), expected, "{activity:?}");
    }
}

#[test]
fn a_person_is_called_once_and_their_time_does_not_count() {
    let mut trial = with_claude();
    trial
        .at(0, doing(Activity::Dialog { text: "Proceed?".into() }))
        .at(13 * HOUR, doing(Activity::Thinking))
        .wait_until(13 * HOUR + 899);
    assert_eq!(
        trial.incidents(),
        [(IncidentKind::NeedsHuman, "a needs a person: for 1m, a dialog waits for an answer: Proceed?")]
    );
    assert_eq!(stopped_at(trial), None);
}

#[test]
fn a_blocked_tool_is_stopped_alone_and_a_finished_agent_keeps_its_result() {
    let mut trial = with_claude();
    trial
        .at(0, doing(Activity::Blocked { command: "less".into(), process: process(9) }))
        .at(125, doing(Activity::Finished { error: None }))
        .wait_until(HOUR);
    assert_eq!((trial.verdict().outcome, trial.verdict().exit), (Outcome::Done, Ending::STOPPED));
    assert!(matches!(
        trial.stops()[..],
        [(120, Action::StopProcess { process: ProcessId { pid: 9, .. }, .. }), (245, Action::StopRun { .. })]
    ));
}

#[test]
fn quiet_counts_from_the_last_sign_and_only_while_watched() {
    let mut trial = stopping();
    trial.at(800, Observation::EvidenceSeen { evidence: Evidence::Files, commit: None, age: Duration::ZERO });
    trial.at(1600, Observation::WorkSeen { agent: None, resource: Resource::Disk, age: Duration::ZERO });
    trial.at(1700, Observation::RunPaused { reason: String::new() }).at(11_700, Observation::RunResumed);
    trial.is_blind = true;
    trial
        .at(31_700, Observation::TimeLost { duration: Duration::from_secs(20_000) })
        .at(31_700, Observation::LookTaken);
    trial.is_blind = false;
    trial.wait_until(100 * HOUR);
    assert_eq!(stopped_at(trial), Some(32_500));
}

#[test]
fn silence_stops_nothing_that_could_not_be_seen() {
    let (mut hidden, mut unwatched) = (stopping(), stopping());
    hidden
        .at(0, Observation::ActivityChanged { agent: None, activity: Activity::Unknown, is_unseen: true })
        .wait_until(100 * HOUR);
    assert_eq!(
        (hidden.state(), hidden.incidents().len(), hidden.incidents()[0].0),
        (State::Unknown, 1, IncidentKind::Silence)
    );
    unwatched.is_blind = true;
    unwatched.wait_until(100 * HOUR);
    assert_eq!((stopped_at(hidden), stopped_at(unwatched)), (None, None));
}

#[test]
fn a_looping_agent_never_takes_a_healthy_one_with_it() {
    let mut trial = stopping();
    trial.at(0, found("a", AgentKind::Custom, 1)).at(0, found("b", AgentKind::Custom, 1));
    for second in (10..2000).step_by(10) {
        trial.at(second, step("a", 'F'));
        if second <= 500 {
            trial.at(second, step("b", 'N'));
        }
    }
    assert_eq!(trial.incidents().len(), 1);
    assert_eq!(stopped_at(trial), Some(500 + 900));
}

#[test]
fn a_script_that_only_passes_on_its_agents_stop_was_stopped() {
    for (code, kind) in [(143, CauseKind::Stall), (0, CauseKind::Exited)] {
        let mut trial = stopping();
        trial.at(0, found("a", AgentKind::Codex, 5));
        for second in 1..=12 {
            trial.at(second, step("a", 'F'));
        }
        assert_eq!(trial.at(13, Observation::AttemptEnded { ending: Ending::Code(code) }).verdict().cause.kind, kind);
        assert!(matches!(trial.stops()[..], [(10, Action::StopProcess { .. })]));
    }
}

#[test]
fn a_script_that_starts_agent_after_agent_for_nothing_is_a_stall() {
    for (gap, overlaps, expected) in [(1, false, Some(66)), (300, false, None), (1, true, None)] {
        let mut trial = stopping();
        if overlaps {
            trial.at(0, found("other", AgentKind::Custom, 2));
        }
        for round in 0..12 {
            let start = round * (10 + gap);
            trial
                .at(start, found("a", AgentKind::Claude, 5))
                .at(start + 10, Observation::AgentLeft { agent: name("a"), had_nothing_new: round > 0 });
        }
        assert_eq!(stopped_at(trial), expected);
    }
}

fn continued(is_new: bool) -> Observation {
    Observation::TurnContinued { agent: name("a"), by: "a Stop hook: not yet".to_owned(), is_new }
}

fn prompted() -> Observation {
    Observation::PromptReceived { agent: name("a"), text: String::new() }
}

#[test]
fn model_calls_with_no_step_and_nothing_new_are_a_stall() {
    for (every_fifth, expected) in
        [(continued(false), Some(10)), (continued(true), None), (step("a", 'N'), None), (prompted(), None)]
    {
        let mut trial = with_claude();
        for second in 1..50 {
            trial.at(second, doing(Activity::Idle)).at(second, doing(Activity::Thinking));
            trial.at(second, if second % 5 == 0 { every_fifth.clone() } else { continued(false) });
        }
        assert!(trial.incidents().iter().all(|(_, summary)| summary.ends_with("asked for by a Stop hook: not yet")));
        assert_eq!(stopped_at(trial), expected, "{every_fifth:?}");
    }
}

#[test]
fn only_a_persons_prompt_or_a_long_rest_starts_the_count_afresh() {
    for (next_turn, rest, expected) in
        [(continued(true), 1, true), (prompted(), 1, false), (continued(false), 300, false)]
    {
        let mut trial = with_claude();
        for second in (1..30).map(|turn| turn * rest) {
            trial.at(second, next_turn.clone()).at(second, doing(Activity::Thinking));
            trial.at(second, step("a", 'F')).at(second, doing(Activity::Idle));
        }
        assert_eq!(stopped_at(trial).is_some(), expected, "{next_turn:?} every {rest} s");
    }
}

#[test]
fn a_background_command_has_a_tools_patience_and_the_result_before_it_stands() {
    let mut trial = with_claude();
    trial.at(10, doing(Activity::AwaitingBackground { command: "npm start".to_owned() })).wait_until(2 * HOUR);
    assert_eq!(trial.verdict().outcome, Outcome::Done);
    assert_eq!(stopped_at(trial), Some(10 + HOUR));
}
