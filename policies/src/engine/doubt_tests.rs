use super::escalation_tests::{agent, changed, checked, doing};
use super::tests::Trial;
use super::*;
use loopwarden_model::{
    Activity, Answer, DoubtKind, Ending, Outcome, Signal, State, Step, StoredPath, TestCounts, Verification, Weakening,
    WeakeningKind,
};

const ESCALATE: [&str; 2] = ["doubts.action=escalate", "restart.retries=5"];
const VERIFY: &str = "verify=[{command='check'}]";
const QUESTION: &str = "I cannot proceed: which of the two designs do you want?";

fn says(text: &str) -> Observation {
    Observation::LastMessageSeen { agent: agent(), text: text.to_owned() }
}

fn prompt(text: &str) -> Observation {
    Observation::PromptReceived { agent: agent(), text: text.to_owned() }
}

fn denied() -> Observation {
    Observation::ToolDenied { agent: agent(), call: "Edit keys.py".to_owned() }
}

fn unfinished() -> Observation {
    Observation::WorkLeftUnfinished { agent: agent(), work: "a sub-agent".to_owned() }
}

fn reviewed(has_changes: bool) -> Observation {
    Observation::WorkReviewed { has_changes: Some(has_changes), weakened: Vec::new() }
}

fn weakened() -> Observation {
    let weakening = Weakening { kind: WeakeningKind::Skipped, path: StoredPath("a.py".into()), test: None };
    Observation::WorkReviewed { has_changes: Some(true), weakened: vec![weakening] }
}

fn answer(answer: Answer<loopwarden_model::SensitiveText>) -> Observation {
    Observation::Answered { incident: String::new(), answer, by: String::new() }
}

impl Trial {
    fn doubts(&self) -> Vec<DoubtKind> {
        let newest = self
            .decided
            .iter()
            .rev()
            .find_map(|(_, action)| if let Action::SetDoubts { doubts } = action { Some(doubts) } else { None });
        newest.into_iter().flatten().map(|doubt| doubt.kind).collect()
    }

    fn sees(&mut self, second: u64, observations: impl IntoIterator<Item = Observation>) -> &mut Self {
        observations.into_iter().fold(self, |trial, observation| trial.at(second, observation))
    }

    /// Whether the engine has asked for a review of the work by this second.
    fn asks_for_review(&mut self, second: u64) -> bool {
        let before = self.decided.len();
        self.wait_until(second).decided[before..].iter().any(|(_, action)| *action == Action::ReviewWork)
    }
}

#[test]
fn what_a_headless_run_is_doubted_for() {
    use DoubtKind::{Question, ToolsDenied, Unfinished};
    let step = || Observation::StepTaken { agent: agent(), step: Step::default() };
    let offer = || says("The cause is a typo. Want me to fix it?");
    for (seen, expected) in [
        (vec![says(QUESTION), reviewed(false)], vec![Question]),
        (vec![says(QUESTION)], vec![Question]),
        (vec![changed(), says(QUESTION)], vec![]),
        (vec![changed(), says(QUESTION), reviewed(false)], vec![Question]),
        (vec![offer(), reviewed(true)], vec![]),
        (vec![prompt("fix the build"), offer(), reviewed(false)], vec![Question]),
        (vec![prompt("review the build"), offer(), reviewed(false)], vec![]),
        (vec![says("I found no fault."), reviewed(false)], vec![]),
        (vec![denied(), says("Done."), reviewed(false)], vec![ToolsDenied]),
        (vec![step(), denied(), says("Done."), reviewed(true)], vec![ToolsDenied]),
        (vec![denied(), step(), says("One edit needs your permission."), reviewed(true)], vec![ToolsDenied]),
        (vec![denied(), step(), says("Done."), reviewed(true)], vec![]),
        (vec![prompt("fix the build"), denied(), step(), says("Done."), reviewed(false)], vec![ToolsDenied]),
        (vec![prompt("review the build"), denied(), step(), says("No faults."), reviewed(false)], vec![]),
        (vec![prompt("review the build"), denied(), says("No faults."), reviewed(false)], vec![ToolsDenied]),
        (vec![unfinished(), reviewed(true)], vec![Unfinished]),
    ] {
        let mut trial = Trial::running(&[]);
        trial.sees(1, seen.clone()).exits(2, 0);
        assert_eq!((trial.doubts(), &*trial.story()), (expected, ""), "{seen:?}");
        assert_eq!((trial.outcome(), trial.engine.verdict().exit), (Some(Outcome::Done), Ending::Code(0)));
        assert_eq!(trial.stops(), []);
    }
}

#[test]
fn a_failed_run_and_an_ignored_kind_have_no_doubt() {
    assert_eq!(Trial::running(&[]).at(1, says(QUESTION)).exits(1, 1).doubts(), []);
    let mut trial = Trial::running(&["doubts.action=escalate", "doubts.ignore=['question']"]);
    assert_eq!(trial.at(1, says(QUESTION)).exits(1, 0).outcome(), Some(Outcome::Done));
}

#[test]
fn only_what_the_agent_can_mend_goes_back_and_only_once() {
    for seen in [vec![says(QUESTION)], vec![denied()], vec![denied(), unfinished()]] {
        let mut trial = Trial::running(&ESCALATE);
        trial.sees(1, seen).exits(1, 0);
        assert_eq!((&*trial.story(), trial.outcome()), ("doubt:3", Some(Outcome::HandedOver)));
    }
    for doubt in [unfinished, weakened] {
        let mut trial = Trial::running(&ESCALATE);
        trial.at(1, doubt()).exits(1, 0).again(2).at(3, doubt()).exits(3, 0);
        assert_eq!((&*trial.story(), trial.outcome()), ("doubt:1 0s start tier3", Some(Outcome::HandedOver)));
        let mut trial = Trial::running(&ESCALATE);
        trial.at(1, doubt()).exits(1, 0).again(2).at(3, reviewed(true)).exits(3, 0);
        assert_eq!((trial.doubts(), trial.outcome()), (vec![], Some(Outcome::Done)));
        assert_eq!(Trial::running(&ESCALATE[..1]).at(1, doubt()).exits(1, 0).story(), "doubt:3");
    }
}

#[test]
fn approving_a_detached_run_gives_it_the_outcome_that_it_had_earned() {
    let mut trial = Trial::running(&["doubts.action=escalate", VERIFY]);
    trial.engine.is_detached = true;
    assert_eq!(trial.at(1, weakened()).exits(1, 0).at(2, checked(true)).state(), State::NeedsHuman);
    assert_eq!(trial.at(3, answer(Answer::Approve)).outcome(), Some(Outcome::Verified));
}

#[test]
fn an_interface_pages_only_once_its_question_has_sat_unanswered() {
    let asks = || [prompt("go"), says(QUESTION), doing(Activity::Idle)];
    let mut trial = Trial::interface(&ESCALATE);
    assert!(!trial.sees(1, asks()).asks_for_review(59));
    assert!(!trial.at(59, doing(Activity::Unsent { text: "the fi".to_owned() })).asks_for_review(110));
    assert!(!trial.sees(110, asks()).asks_for_review(169));
    assert_eq!((trial.doubts(), &*trial.story()), (vec![], ""));
    assert!(trial.asks_for_review(170));
    assert_eq!((&*trial.at(170, reviewed(false)).story(), trial.state()), ("doubt:3", State::NeedsHuman));
    assert!(!trial.asks_for_review(9000));
    trial.sees(9000, [prompt("the first"), doing(Activity::Thinking)]);
    assert_eq!(
        (trial.doubts(), trial.state(), trial.engine.escalation.incident.is_none()),
        (vec![], State::Working, true)
    );
    assert_eq!(trial.stops(), []);

    let mut trial = Trial::interface(&[]);
    assert!(trial.sees(1, asks()).asks_for_review(61));
    assert_eq!((trial.at(61, reviewed(false)).doubts(), &*trial.story()), (vec![DoubtKind::Question], ""));

    let mut trial = Trial::interface(&ESCALATE);
    trial.sees(1, asks()).at(5, denied()).exits(5, 0);
    assert_eq!((trial.doubts(), trial.outcome()), (vec![], Some(Outcome::Done)));
}

#[test]
fn after_earlier_work_an_interface_is_doubted_for_a_question_and_not_for_an_offer() {
    for (message, doubts) in [(QUESTION, 1), ("That is all. Want me to commit it?", 0)] {
        let mut trial = Trial::interface(&[]);
        trial.turn(1, changed()).turn(2, says(message)).at(100, reviewed(true));
        assert_eq!(trial.doubts().len(), doubts, "{message}");
    }
}

#[test]
fn a_person_who_goes_on_in_spite_of_weakened_tests_is_not_paged_again() {
    let mut trial = Trial::interface(&["doubts.action=escalate", VERIFY]);
    for second in [1, 200] {
        trial.turn(second, changed()).sees(second, [weakened(), checked(true)]);
    }
    assert_eq!((&*trial.story(), trial.doubts()), ("verify doubt:3 verify", vec![DoubtKind::TestsWeakened]));
}

#[test]
fn a_claim_whose_verification_is_cut_off_is_not_verified() {
    let mut trial = Trial::running(&[VERIFY]);
    trial.exits(1, 0).at(2, Observation::SignalReceived { signal: Signal::TERM, sender: None });
    assert_eq!((trial.doubts(), trial.outcome()), (vec![DoubtKind::NotVerified], Some(Outcome::Stopped)));
    assert_eq!(
        Trial::running(&[VERIFY]).exits(1, 0).at(2, Observation::StopRequested { by: None, person: None }).doubts(),
        []
    );
}

#[test]
fn only_a_failure_that_differs_from_the_starting_states_goes_back() {
    let red = |digest, failures_digest| {
        vec![Verification {
            digest,
            tests: Some(TestCounts { ran: 9, failed: 1, failures_digest }),
            ..Verification::default()
        }]
    };
    for (results, story) in
        [(red(1, 1), "verify doubt:3"), (red(2, 1), "verify doubt:3"), (red(2, 2), "verify verification:1 2s")]
    {
        let mut trial =
            Trial::queued(Mode::Enforce, &["verify=[{command='check',at_start=true}]", "restart.retries=1"]);
        trial.sees(0, [Observation::HostMeasured(loopwarden_model::HostReading::default()), Observation::Admitted]);
        trial.sees(1, [Observation::StartVerified { results: red(1, 1) }, escalation_tests::started()]);
        trial.exits(2, 0).at(3, Observation::Verified { results });
        assert_eq!(trial.story(), format!("0s {story}"));
        assert!(trial.incidents()[0].1.contains("already failing before the agent started"));
    }
}
