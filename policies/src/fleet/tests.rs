use super::*;
use crate::{Request, load};
use loopwarden_model::{ProviderError, ProviderErrorKind, QuotaWindow};

/// A fleet driven in seconds, whose runs are numbers.
#[derive(Default)]
struct Harness {
    fleet: Fleet,
    sets: Vec<String>,
    second: i64,
    effects: Vec<(i64, Effect)>,
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

fn id(run: u64) -> RunId {
    RunId::from_random(run)
}

fn trouble(kind: ProviderErrorKind, until: Option<i64>) -> (ProviderError, String) {
    (ProviderError { kind, until: until.map(at) }, "no".to_owned())
}

fn failed(at_start: bool) -> RunMessage {
    RunMessage::Finished(RunResult::Failed { why: "it crashed".to_owned(), at_start })
}

impl Harness {
    fn new(sets: &str) -> Self {
        Self { sets: sets.split_whitespace().map(str::to_owned).collect(), ..Self::default() }
    }

    fn send(&mut self, run: u64, message: RunMessage) -> &mut Self {
        let effects = self.fleet.handle_message(at(self.second), &id(run), message);
        self.effects.extend(effects.into_iter().map(|effect| (self.second, effect)));
        self
    }

    /// `group` is its task and its label.
    fn launch(&mut self, run: u64, group: &str) -> &mut Self {
        let launched_at = at(self.second) + Duration::from_nanos(run);
        let member =
            Member { run: id(run), launched_at, task: group.to_owned(), label: group.to_owned(), ..Member::default() };
        self.fleet.add_run(member, load(&Request { sets: &self.sets, ..Request::default() }).unwrap().policy, false);
        self.send(run, RunMessage::WantsAdmission)
    }

    fn end(&mut self, run: u64) -> &mut Self {
        self.fleet.remove_run(&id(run));
        self
    }

    fn call(&mut self, run: u64, call: u64, tokens: u64) -> &mut Self {
        self.send(
            run,
            RunMessage::WantsCall { call, account: String::new(), estimate: Spend { tokens, cost: 0.0, calls: 1 } },
        )
    }

    fn until(&mut self, second: i64) -> &mut Self {
        while self.second < second {
            self.second += 1;
            self.effects.extend(self.fleet.advance(at(self.second)).into_iter().map(|effect| (self.second, effect)));
        }
        self
    }

    /// Each as `(run, second)`.
    fn started(&self) -> Vec<(u64, i64)> {
        let number = |run: &RunId| (0..99).find(|number| id(*number) == *run).unwrap();
        let gone = |(second, effect): &(i64, Effect)| {
            if let Effect::Tell(run, Directive::Go) = effect { Some((number(run), *second)) } else { None }
        };
        self.effects.iter().filter_map(gone).collect()
    }

    fn sent(&self) -> Vec<(u64, i64)> {
        let sent = |(second, effect): &(i64, Effect)| {
            if let Effect::Tell(_, Directive::Call { call, held: None }) = effect {
                Some((*call, *second))
            } else {
                None
            }
        };
        self.effects.iter().filter_map(sent).collect()
    }

    fn incidents(&self) -> Vec<String> {
        let named = |(_, effect): &(i64, Effect)| match effect {
            Effect::Raise { kind, .. } => Some(kind.to_string()),
            Effect::Clear(_) => Some("cleared".to_owned()),
            Effect::Update { .. } | Effect::Tell(..) => None,
        };
        self.effects.iter().filter_map(named).collect()
    }
}

#[test]
fn places_go_to_the_label_with_fewest_and_one_at_a_time() {
    let mut harness = Harness::new("admission.runs=3 admission.release_every=2s");
    for (run, label) in [(1, "a"), (2, "a"), (3, "a"), (4, "a"), (5, "a"), (6, "b")] {
        harness.launch(run, label);
    }
    harness.until(10).end(1).end(2).until(20);
    assert_eq!(harness.started(), [(1, 0), (2, 0), (3, 0), (6, 11), (4, 13)]);
}

#[test]
fn a_full_label_holds_no_other_and_the_strictest_limit_wins_among_those_that_have_one() {
    let mut harness = Harness::new("admission.per_label=1");
    harness.launch(1, "a").sets = vec!["admission.per_label=5".to_owned()];
    harness.launch(2, "a").launch(3, "b").sets.clear();
    assert_eq!(harness.launch(4, "a").started(), [(1, 0), (3, 0), (4, 0)]);
}

#[test]
fn no_minute_holds_more_launches_than_the_rate() {
    let mut harness = Harness::new("admission.launches=20/min admission.release_every=0s");
    for run in 1..=50 {
        harness.launch(run, "a");
    }
    let starts = harness.until(200).started();
    assert!(starts.len() == 50 && starts.windows(21).all(|starts| starts[20].1 - starts[0].1 >= 59), "{starts:?}");
}

#[test]
fn a_crash_loop_opens_once_probes_alone_backs_off_and_closes_on_survival() {
    let mut harness = Harness::new("breaker.failures=2 breaker.cooldown=10s breaker.trial=30s");
    harness.launch(1, "t").send(1, failed(false)).end(1).launch(2, "t").send(2, failed(false)).end(2);
    harness
        .launch(3, "t")
        .launch(4, "t")
        .launch(5, "t")
        .launch(6, "other")
        .until(12)
        .send(3, failed(false))
        .end(3)
        .until(200);
    assert_eq!(harness.started()[2..], [(6, 0), (3, 10), (4, 32), (5, 62)]);
    assert_eq!(harness.incidents(), ["breaker", "cleared"]);
}

#[test]
fn a_command_that_starts_for_no_task_is_held_and_a_vanished_probe_frees_its_place() {
    let mut harness = Harness::new("breaker.failures=2 breaker.cooldown=10s");
    harness.launch(1, "a").send(1, failed(true)).launch(2, "b").send(2, failed(true));
    harness.launch(3, "c").launch(4, "d").launch(5, "e").until(15).end(3).until(20).send(4, RunMessage::Progressed);
    assert_eq!(harness.started()[2..], [(3, 10), (4, 16), (5, 20)]);
}

#[test]
fn twenty_lost_logins_are_one_incident_and_throttling_is_another() {
    let mut harness = Harness::new("breaker.provider_errors=3");
    harness.launch(1, "a");
    for (kind, expected) in
        [(ProviderErrorKind::Throttled, &["throttled"][..]), (ProviderErrorKind::LoginLost, &["throttled", "login"])]
    {
        for _ in 0..20 {
            harness.send(1, RunMessage::ProviderAnswered(Some(trouble(kind, None))));
        }
        assert_eq!(harness.incidents(), expected);
    }
}

#[test]
fn a_spent_quota_holds_launches_until_its_reset_across_a_restart() {
    let mut harness = Harness::new("breaker.provider_errors=3");
    harness
        .launch(1, "a")
        .send(1, RunMessage::ProviderAnswered(Some(trouble(ProviderErrorKind::QuotaSpent, Some(500)))))
        .send(1, RunMessage::ProviderAnswered(None));
    let memory = serde_json::from_str(&serde_json::to_string(&harness.fleet.memory).unwrap()).unwrap();
    harness.fleet = Fleet { memory, ..Fleet::default() };
    assert_eq!(harness.launch(2, "a").until(600).started()[1], (2, 500));
}

#[test]
fn a_used_share_of_the_week_holds_launches_and_one_of_a_session_does_not() {
    let mut harness = Harness::new("quota.hold_at=80% quota.window=week");
    let used = |window| RunMessage::QuotaRead(Quota { window, used: 0.8, resets_at: Some(at(50)) });
    harness
        .launch(1, "a")
        .send(1, used(QuotaWindow::Session))
        .launch(2, "a")
        .send(1, used(QuotaWindow::Week))
        .launch(3, "a");
    assert!(matches!(&harness.fleet.quota_holds()[..], [(_, _, until)] if *until == at(50)));
    assert_eq!(harness.until(60).started(), [(1, 0), (2, 0), (3, 50)]);
    assert_eq!(harness.incidents(), ["quota", "cleared"]);
}

#[test]
fn a_crowd_meets_retry_after_once_and_follows_one_probe() {
    let mut harness = Harness::new("gateway.enabled=true");
    for run in 1..=4 {
        harness.launch(run, "a").call(run, run, 0);
    }
    harness
        .send(1, RunMessage::CallAnswered { call: 1, trouble: Some(trouble(ProviderErrorKind::Throttled, Some(30))) });
    harness.until(33).send(2, RunMessage::CallAnswered { call: 2, trouble: None });
    assert_eq!(harness.sent(), [(1, 0), (2, 30), (3, 33), (4, 33)]);
}

#[test]
fn calls_wait_for_a_free_slot_and_for_tokens_and_a_killed_run_frees_its_own() {
    let mut harness = Harness::new("provider.concurrent_calls=1 provider.tokens=1000/min");
    harness.launch(1, "a").launch(2, "a").call(1, 1, 10).call(2, 2, 5000).call(2, 3, 10).until(5).end(1).until(10);
    harness.send(2, RunMessage::CallEnded { call: 2, used: Spend { tokens: 1000, cost: 0.0, calls: 1 } });
    assert_eq!(harness.until(99).sent(), [(1, 0), (2, 6), (3, 70)]);
}

#[test]
fn calls_near_a_shared_budget_go_one_at_a_time_and_a_spent_one_refuses() {
    let mut harness = Harness::new("budget.fleet.tokens=1000");
    let read = |harness: &mut Harness, tokens| {
        let (spend_queries, runs) = harness.fleet.spend_queries();
        let spent = spend_queries.into_iter().map(|query| (query, Spend { tokens, cost: 0.0, calls: 1 })).collect();
        harness.effects.extend(
            harness
                .fleet
                .record_spend(at(harness.second), spent, &runs)
                .into_iter()
                .map(|effect| (harness.second, effect)),
        );
    };
    assert_eq!(harness.launch(1, "a").launch(2, "b").started(), []);
    read(&mut harness, 850);
    assert_eq!(harness.call(1, 1, 100).call(2, 2, 100).until(9).sent(), [(1, 0)]);
    read(harness.launch(3, "c"), 1000);
    assert!(matches!(harness.effects.last(), Some((_, Effect::Tell(_, Directive::Refuse(_))))));
    assert_eq!(
        (harness.started().len(), harness.incidents()),
        (2, vec!["budget_warning".to_owned(), "budget".to_owned()])
    );
}

#[test]
fn a_run_that_spends_a_budget_and_ends_during_a_reading_is_judged_by_the_next() {
    let mut harness = Harness::new("budget.fleet.calls=1");
    harness.launch(1, "a");
    let holds_after_reading = |harness: &mut Harness, calls, ending| {
        let (spend_queries, runs) = harness.fleet.spend_queries();
        let spent = spend_queries.into_iter().map(|query| (query, Spend { calls, ..Spend::default() })).collect();
        harness.end(ending).fleet.record_spend(at(0), spent, &runs);
        harness.fleet.memory.spent_budgets.len()
    };
    assert_eq!([0, 1].map(|calls| holds_after_reading(&mut harness, calls, 1)), [0, 1]);
    assert!(harness.fleet.spend_queries().0.is_empty());
    assert_eq!(holds_after_reading(harness.launch(2, "b"), 1, 2), 1, "a run that is refused does not end the hold");
}

#[test]
fn a_new_run_does_not_overtake_runs_that_wait_for_the_release_gap() {
    let mut harness = Harness::new("admission.runs=3 admission.release_every=5s");
    for run in 1..=5 {
        harness.launch(run, "a");
    }
    harness.end(1).end(2).end(3).until(2).launch(6, "a").until(20);
    assert_eq!(harness.started()[3..], [(4, 1), (5, 6), (6, 11)]);
}

#[test]
fn what_other_releases_read_keeps_its_field_names() {
    let mut fleet = Fleet::default();
    fleet.memory.breakers.trip("task:a", String::new(), at(9));
    assert_eq!(serde_json::json!(fleet.memory)["breakers"]["task:a"]["open"]["is_firm"], true);
    assert!(serde_json::json!(HostState::default())["placed"].is_array());
    for (second, state) in [(0, "open"), (9, "half_open")] {
        assert_eq!(serde_json::json!(fleet.memory.breakers.report(at(second)))[0]["state"], state);
    }
}

#[test]
fn resetting_a_breaker_clears_all_its_incidents_at_once() {
    for (kind, incident) in [(ProviderErrorKind::QuotaSpent, "quota"), (ProviderErrorKind::LoginLost, "login")] {
        let mut harness = Harness::new("breaker.provider_errors=1");
        let refusal = |account: &str, kind| RunMessage::ProviderErrorRecalled {
            account: account.to_owned(),
            said: trouble(kind, Some(500)),
        };
        harness.launch(1, "a").send(1, refusal("work", ProviderErrorKind::Throttled)).send(1, refusal("work", kind));
        harness.send(1, refusal("work-2", kind));
        assert!(harness.fleet.reset_breaker("provider:work"));
        assert_eq!(harness.until(1).incidents(), ["throttled", incident, incident, "cleared", "cleared"]);
    }
}

#[test]
fn a_usage_limit_whose_reset_moves_keeps_its_incident_and_gets_the_new_time() {
    let mut harness = Harness::new("breaker.provider_errors=3");
    harness.launch(1, "a");
    for reset in [3600, 3630, 600] {
        harness.send(1, RunMessage::ProviderAnswered(Some(trouble(ProviderErrorKind::QuotaSpent, Some(reset)))));
    }
    let updated = |(_, effect): &(i64, Effect)| match effect {
        Effect::Update { summary, .. } => Some(summary.contains(&loopwarden_model::text::moment(at(600)))),
        _ => None,
    };
    assert_eq!(harness.effects.iter().filter_map(updated).collect::<Vec<_>>(), [true]);
    assert_eq!(harness.incidents(), ["quota"]);
    assert_eq!(harness.launch(2, "b").until(700).started()[1..], [(2, 600)]);
}
