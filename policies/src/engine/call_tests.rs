use super::escalation_tests::{agent, doing};
use super::tests::Trial;
use super::*;
use loopwarden_model::{
    Activity, AgentRequest, Answer, ChangedFile, ForbiddenCommand, Novelty, ProposedCall, RequestId, State, Step,
    StoredPath,
};

fn request(id: RequestId) -> AgentRequest {
    AgentRequest { id, detail: format!("deploy {id}"), ..AgentRequest::default() }
}

fn asking(id: RequestId) -> Observation {
    Observation::CallProposed(ProposedCall { id, needs_approval: Some(request(id)), ..ProposedCall::default() })
}

fn editing(id: RequestId, path: &str) -> Observation {
    let files = vec![ChangedFile { path: StoredPath(path.into()), is_deleted: false }];
    Observation::CallProposed(ProposedCall { id, files, ..ProposedCall::default() })
}

fn pushing(id: RequestId) -> Observation {
    let forbidden = vec![ForbiddenCommand { command: "git push".into(), destruction: None }];
    Observation::CallProposed(ProposedCall { id, forbidden, ..ProposedCall::default() })
}

fn approved(request: RequestId) -> Observation {
    Observation::RequestAnswered { request, answer: Answer::Approve, by: String::new() }
}

fn step(is_new: bool) -> Observation {
    let novelty = Novelty { lines: 2, new_lines: 2 * u32::from(is_new), new_result: is_new, ..Novelty::default() };
    Observation::StepTaken { agent: agent(), step: Step { failed: true, novelty, ..Step::default() } }
}

impl Trial {
    /// Each decision on a call: its second, the call, and whether it may run.
    fn calls(&self) -> Vec<(u64, RequestId, bool)> {
        let decision = |(at, action): &(Duration, Action)| {
            if let Action::AllowCall { call, .. } | Action::RefuseCall { call, .. } = action {
                Some((at.as_secs(), *call, matches!(action, Action::AllowCall { .. })))
            } else {
                None
            }
        };
        self.decided.iter().filter_map(decision).collect()
    }

    fn count(&self, is_wanted: fn(&Action) -> bool) -> usize {
        self.decided.iter().filter(|(_, action)| is_wanted(action)).count()
    }
}

#[test]
fn the_third_edit_out_of_scope_hands_the_run_over() {
    let mut trial = Trial::running(&["scope.allow=['src']"]);
    trial.at(1, editing(1, "a")).at(2, editing(2, "src/a")).at(3, editing(3, "b")).wait_until(60);
    assert_eq!(trial.incidents(), []);
    trial.at(60, editing(4, "c")).at(61, editing(5, "src/b")).wait_until(70);
    assert_eq!(trial.calls(), [(1, 1, false), (2, 2, true), (3, 3, false), (60, 4, false), (61, 5, false)]);
    assert!(matches!(trial.incidents()[..], [(IncidentKind::Scope, summary)] if summary.contains("the file c is")));
}

#[test]
fn a_refused_command_does_not_count_as_run_and_an_approval_allows_it() {
    let mut trial = Trial::interface(&["risk.commands=['git push*']"]);
    let seen = Observation::RiskyCommandSeen { command: "git push".into(), destruction: None };
    trial.at(1, pushing(1)).at(2, seen).wait_until(10);
    let summary = "a call was refused before it ran: `git push` is in risk.commands";
    assert_eq!(trial.incidents(), [(IncidentKind::Scope, summary)]);
    trial.at(20, Observation::Answered { incident: String::new(), answer: Answer::Approve, by: String::new() });
    assert_eq!(trial.at(30, pushing(2)).calls(), [(1, 1, false), (30, 2, true)]);
}

#[test]
fn an_approval_lets_only_its_own_call_go_and_the_other_is_refused_in_time() {
    let mut trial = Trial::running(&["risk.ask=['deploy*']", "risk.ask_timeout=2h", "stall.action=stop"]);
    trial.at(0, asking(1)).at(0, asking(2)).at(3600, approved(2));
    assert_eq!(trial.state(), State::NeedsHuman);
    assert!(trial.engine.refusal(&approved(2)).is_some() && trial.engine.refusal(&approved(1)).is_none());
    assert_eq!(trial.wait_until(7210).calls(), [(3600, 2, true), (7200, 1, false)]);
    assert_eq!(trial.count(|action| matches!(action, Action::ResolveIncident { .. })), 2);
    assert_eq!(trial.stops(), [], "the wait for a person is no stall");
}

#[test]
fn a_held_call_is_refused_before_the_sweep_ends_its_hook() {
    let mut trial = Trial::running(&["risk.ask=['deploy*']"]);
    trial.at(0, asking(1)).at(5, Observation::StopRequested { by: None, person: None });
    let place =
        |is_wanted: fn(&Action) -> bool| trial.decided.iter().position(|(_, action)| is_wanted(action)).unwrap();
    assert!(
        place(|action| matches!(action, Action::RefuseCall { .. }))
            < place(|action| matches!(action, Action::Settle { .. }))
    );
}

#[test]
fn a_held_call_ends_with_its_turn() {
    let mut trial = Trial::interface(&["risk.ask=['deploy*']"]);
    let prompt = Observation::PromptReceived { agent: agent(), text: "Deploy.".into() };
    trial.at(0, prompt).at(0, doing(Activity::Thinking)).at(1, asking(1)).at(5, doing(Activity::Idle));
    assert_eq!(trial.calls(), [(5, 1, false)]);
}

#[test]
fn each_dialog_has_its_own_incident_and_takes_only_its_own_answer() {
    let mut trial = Trial::interface(&[]);
    let showing = |id| Observation::DialogChanged { agent: agent(), request: Some(request(id)) };
    trial.at(0, showing(1)).at(0, doing(Activity::Dialog { text: "Proceed?".into() }));
    trial.at(70, super::escalation_tests::changed()).at(140, showing(2)).wait_until(300);
    assert!(
        matches!(trial.incidents()[..], [(_, one), (_, two)] if one.contains("deploy 1") && two.contains("deploy 2"))
    );
    assert_eq!(trial.count(|action| matches!(action, Action::ResolveIncident { .. })), 1);
    assert!(trial.engine.refusal(&approved(1)).is_some() && trial.engine.refusal(&approved(2)).is_none());
}

#[test]
fn a_streak_gets_one_hint_which_is_credited_only_for_a_later_step() {
    for (steps_after_hint, credits) in [(&[true][..], 0), (&[false, false, true], 1)] {
        let mut trial = Trial::interface(&["stall.hint=3"]);
        for _ in 0..3 {
            assert!(!trial.engine.is_hint_due());
            trial.at(1, step(false));
        }
        for is_new in steps_after_hint {
            trial.at(2, Observation::CallEnded { call: 1 }).at(2, step(*is_new));
        }
        assert_eq!(trial.count(|action| matches!(action, Action::GiveHint { .. })), 1);
        assert_eq!(trial.count(|action| *action == Action::CreditHint), credits);
    }
}
