use super::tests::Trial;
use super::*;
use loopwarden_model::{
    Activity, AgentKind, Answer, AttemptReview, Ending, Evidence, Mediation, ModelCall, Outcome, ProcessId,
    ProviderError, ProviderErrorKind, Signal, State, Step, Tokens, Verification,
};

pub fn started() -> Observation {
    Observation::AttemptStarted { process: ProcessId { pid: 1, start: 1 }, guard: 2, keeper: 3 }
}

pub fn agent() -> AgentId {
    AgentId("a".to_owned())
}

pub fn changed() -> Observation {
    Observation::EvidenceSeen { evidence: Evidence::Files, commit: None, age: Duration::ZERO }
}

pub fn checked(passed: bool) -> Observation {
    Observation::Verified {
        results: vec![Verification { passed, output: "1 failed".into(), ..Verification::default() }],
    }
}

pub fn at_the_limit() -> Observation {
    Observation::ApiFailed {
        agent: agent(),
        error: String::new(),
        trouble: Some(ProviderError { kind: ProviderErrorKind::QuotaSpent, until: None }),
    }
}

pub fn doing(activity: Activity) -> Observation {
    Observation::ActivityChanged { agent: Some(agent()), activity, is_unseen: false }
}

pub fn used(output_tokens: u64) -> Observation {
    Observation::TokensUsed {
        agent: agent(),
        call: ModelCall { tokens: Tokens { output_tokens, ..Tokens::default() }, ..ModelCall::default() },
    }
}

impl Trial {
    pub fn running(sets: &[&str]) -> Self {
        Self::new(Mode::Enforce, sets)
    }

    pub fn interface(sets: &[&str]) -> Self {
        let mut trial = Self::running(sets);
        trial.at(
            0,
            Observation::AgentFound {
                agent: agent(),
                kind: AgentKind::Claude,
                process: None,
                is_command: true,
                is_detached: false,
                is_interactive: true,
            },
        );
        trial
    }

    pub fn turn(&mut self, second: u64, work: Observation) -> &mut Self {
        self.at(second, Observation::PromptReceived { agent: agent(), text: String::new() })
            .at(second, work)
            .at(second, doing(Activity::Idle))
    }

    pub fn exits(&mut self, second: u64, code: u8) -> &mut Self {
        self.at(second, Observation::AttemptEnded { ending: Ending::Code(code) });
        self.at(second, Observation::AttemptSettled(AttemptReview { is_resumable: true, ..AttemptReview::default() }))
    }

    pub fn again(&mut self, second: u64) -> &mut Self {
        self.at(second, Observation::Admitted).at(second, started())
    }

    /// Waits in seconds, tiers, and the things done.
    pub fn story(&self) -> String {
        let word = |(_, action): &(Duration, Action)| match action {
            Action::AwaitAdmission { wait, .. } => Some(format!("{}s", wait.as_secs())),
            Action::OpenIncident(incident) => Some(format!("{}:{}", incident.kind, incident.tier)),
            Action::MoveIncident { tier: tier @ 2.., .. } => Some(format!("tier{tier}")),
            Action::StartAttempt { .. } => Some("start".to_owned()),
            Action::Send { .. } => Some("send".to_owned()),
            Action::Verify => Some("verify".to_owned()),
            Action::StopRun { .. } => Some("stop".to_owned()),
            _ => None,
        };
        self.decided.iter().filter_map(word).collect::<Vec<_>>().join(" ")
    }

    pub fn outcome(&self) -> Option<Outcome> {
        matches!(self.engine.phase, Phase::Closed(_)).then(|| self.engine.verdict().outcome)
    }
}

#[test]
fn retries_back_off_and_run_out_as_one_incident() {
    let mut trial = Trial::running(&["restart.retries=3"]);
    for second in 1..=3 {
        trial.at(second, changed()).exits(second, 1).again(second);
    }
    trial.at(9, changed()).exits(9, 1);
    assert_eq!(
        (&*trial.story(), trial.outcome()),
        ("failure:1 2s start 4s start 8s start tier3", Some(Outcome::HandedOver))
    );
}

#[test]
fn the_same_failure_with_nothing_new_goes_to_the_mediator_whose_rounds_are_bounded() {
    let mut trial = Trial::running(&["restart.retries=5", "mediator.command=x", "mediator.rounds=1"]);
    trial.exits(1, 1).again(3).exits(4, 1).at(5, Observation::MediatorAnswered(Mediation::Retry { advice: "".into() }));
    assert_eq!(trial.again(5).exits(6, 1).story(), "failure:1 2s start tier2 0s start tier3");
}

#[test]
fn a_signal_or_a_budget_ends_the_run_whenever_it_comes() {
    let term = Observation::SignalReceived { signal: Signal::TERM, sender: None };
    assert_eq!(Trial::running(&["restart.retries=5"]).at(1, term.clone()).exits(2, 1).story(), "");
    assert_eq!(Trial::running(&["restart.retries=5"]).exits(1, 1).at(2, term).outcome(), Some(Outcome::Stopped));
    let mut trial = Trial::running(&["restart.retries=5", "budget.tokens=100"]);
    assert_eq!(trial.at(1, used(80)).at(2, used(20)).exits(3, 1).story(), "budget_warning:3 budget:3 stop");
}

#[test]
fn a_burn_rate_forgets_what_is_older_than_its_period() {
    let mut trial = Trial::running(&["budget.burn=100/min", "budget.warn_at=100%"]);
    assert_eq!(trial.at(1, used(60)).at(62, used(60)).story(), "");
    assert_eq!(trial.at(70, used(60)).story(), "budget:3 stop");
}

#[test]
fn a_budget_with_no_meter_or_no_price_is_an_incident() {
    assert_eq!(Trial::running(&["budget.tokens=9"]).wait_until(600).story(), "unmetered:3");
    assert_eq!(Trial::running(&["budget.cost=9"]).at(1, used(1)).at(2, used(1)).wait_until(600).story(), "unmetered:3");
}

#[test]
fn parking_spends_no_retry_and_no_deadline_and_a_silent_restart_is_told() {
    let mut trial = Trial::running(&["quota.park=true", "run.deadline=10m"]);
    trial.at(0, used(1)).at(1, at_the_limit()).exits(1, 1).wait_until(9000);
    assert_eq!(trial.state(), State::Parked);
    assert_eq!(trial.again(9000).wait_until(9400).story(), "900s start needs_human:3");
}

#[test]
fn a_parked_interface_needs_nobody_and_is_not_typed_into_if_it_went_on_by_itself() {
    for (goes_on, expected) in [(false, "900s send"), (true, "900s")] {
        let mut trial = Trial::interface(&["quota.park=true"]);
        trial.at(1, at_the_limit()).at(1, doing(Activity::IdleAfterError { error: String::new() })).wait_until(800);
        assert_eq!(trial.state(), State::Parked);
        if goes_on {
            trial.at(850, doing(Activity::Thinking));
        }
        assert_eq!(trial.at(901, Observation::Admitted).story(), expected);
    }
}

#[test]
fn an_interfaces_last_verdict_is_its_outcome_however_its_terminal_closes() {
    let hang_up = Observation::SignalReceived { signal: Signal("SIGHUP".into()), sender: None };
    for (passes, outcome) in [(true, Outcome::Verified), (false, Outcome::HandedOver)] {
        let mut trial = Trial::interface(&["verify=[{command='x'}]", "restart.retries=5"]);
        trial
            .turn(1, used(1))
            .turn(2, changed())
            .at(3, checked(false))
            .at(5, Observation::Admitted)
            .turn(6, used(1))
            .at(7, checked(passes));
        assert!(trial.story().starts_with("verify verification:1 2s send verify"), "{}", trial.story());
        assert_eq!(trial.at(9, hang_up.clone()).exits(9, 0).outcome(), Some(outcome));
    }
}

#[test]
fn a_breach_is_never_retried_and_counts_again_at_the_end_unless_it_was_approved() {
    let breach = || Observation::ScopeChecked { breaches: vec!["x is outside".to_owned()], is_whole: true };
    for (answer, outcome) in [(Answer::Approve, Outcome::Done), (Answer::Reply("undo it".into()), Outcome::HandedOver)]
    {
        let mut trial = Trial::interface(&["restart.retries=5"]);
        assert_eq!(trial.at(1, breach()).state(), State::NeedsHuman);
        trial
            .at(2, Observation::Answered { incident: String::new(), answer, by: String::new() })
            .at(2, Observation::Admitted);
        assert_eq!(trial.at(3, breach()).exits(4, 0).outcome(), Some(outcome));
    }
}

#[test]
fn the_digests_that_stored_advice_is_matched_by_stay_as_released() {
    let released = |text: &str| format!("{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{text} None").as_bytes()));
    let segv = Ending::Signal(Signal("SIGSEGV".into()));
    for (ending, text) in
        [(Ending::Code(3), "failure the agent exited with status 3"), (segv, "failure the agent crashed with SIGSEGV")]
    {
        let mut trial = Trial::running(&[]);
        trial.at(7, Observation::AttemptEnded { ending }).verdict();
        assert_eq!(trial.engine.failure_causes().unwrap().1[1], released(text));
    }
    let mut trial = Trial::interface(&["stall.action=stop"]);
    let step = Step { input: "make".into(), output: "no rule".into(), failed: true, ..Step::default() };
    for second in 1..=10 {
        trial.at(second, Observation::StepTaken { agent: agent(), step: step.clone() });
    }
    trial.verdict();
    assert_eq!(trial.engine.failure_causes().unwrap().1[1], released("stall make` → `no rule`"));
}

#[test]
fn a_parked_run_that_is_paused_outlasts_its_reset_until_resume() {
    let pause = Observation::PauseRequested { by: None, person: None };
    let mut trial = Trial::running(&["quota.park=true"]);
    trial.at(1, at_the_limit()).exits(1, 1);
    assert_eq!(trial.engine.refusal(&pause), None);
    assert_eq!(trial.at(2, pause).at(901, Observation::Admitted).wait_until(90_000).story(), "900s");
    assert_eq!(
        (trial.state(), &*trial.at(90_000, Observation::ResumeRequested).story()),
        (State::Paused, "900s start")
    );
}

#[test]
fn a_closed_terminal_opens_an_incident_only_if_it_cuts_work_off() {
    let hang_up = || Observation::SignalReceived { signal: Signal::HUP, sender: None };
    let in_a_call = || Activity::RunningTool { call: "make".to_owned() };
    for (activity, sign, status, is_cut_off) in [
        (in_a_call(), hang_up(), 0, true),
        (in_a_call(), Observation::TerminalClosed, 0, true),
        (Activity::Thinking, Observation::LookTaken, 129, true),
        (Activity::Idle, hang_up(), 129, false),
        (Activity::Idle, Observation::TerminalClosed, 0, false),
    ] {
        let mut trial = Trial::interface(&[]);
        trial.at(1, doing(activity.clone())).at(2, sign.clone());
        trial.at(2, Observation::AgentLeft { agent: agent(), had_nothing_new: false }).exits(3, status);
        assert_eq!(trial.engine.has_raised_an_incident(), is_cut_off, "{activity:?} {sign:?}");
        assert!(!is_cut_off || !trial.engine.verdict().outcome.is_success());
    }
}

#[test]
fn an_idle_interface_that_crashes_as_its_terminal_closes_is_not_started_again() {
    let mut trial = Trial::interface(&["restart.retries=3"]);
    trial.at(1, doing(Activity::Idle)).at(2, Observation::TerminalClosed);
    trial.at(3, Observation::AttemptEnded { ending: Ending::Signal(Signal("SIGABRT".into())) });
    trial.at(3, Observation::AttemptSettled(AttemptReview { is_resumable: true, ..AttemptReview::default() }));
    assert_eq!((trial.engine.verdict().outcome, trial.engine.has_raised_an_incident()), (Outcome::Stopped, false));
}
