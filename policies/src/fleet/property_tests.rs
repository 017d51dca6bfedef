//! Any traffic, on one host or several: every shared limit holds, and whatever waits is served in the end.

use super::*;
use crate::{Request, load};
use loopwarden_model::{ProviderError, ProviderErrorKind};
use proptest::prelude::*;
use proptest::sample::{Index, select};

const MAX_RUNS: usize = 3;
const MAX_CALLS: usize = 2;
const LAUNCHES_A_MINUTE: usize = 20;
const REQUESTS_A_MINUTE: usize = 30;
const BUDGET_IN_CALLS: u64 = 8;
const ONE_CALL: Spend = Spend { tokens: 10, cost: 0.0, calls: 1 };

#[derive(Clone, Debug)]
enum Event {
    Launch { host: Index, task: u8 },
    End { run: Index, has_failed: bool },
    Call(Index),
    Answer { call: Index, is_throttled: bool },
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        2 => (any::<Index>(), 0..6u8).prop_map(|(host, task)| Event::Launch { host, task }),
        1 => any::<(Index, bool)>().prop_map(|(run, has_failed)| Event::End { run, has_failed }),
        3 => any::<Index>().prop_map(Event::Call),
        3 => (any::<Index>(), prop::bool::weighted(0.2)).prop_map(|(call, is_throttled)| Event::Answer { call, is_throttled }),
    ]
}

/// Stands in for the runs, the ledger and the Valkey.
#[derive(Default)]
struct World {
    hosts: Vec<Fleet>,
    present: BTreeMap<String, HostState>,
    breakers: Option<Breakers>,
    now: Timestamp,
    numbers: u64,
    /// Each with its host and its task.
    runs: BTreeMap<RunId, (usize, u8)>,
    admitted: Vec<RunId>,
    held: Vec<(RunId, u64)>,
    in_flight: Vec<(RunId, u64)>,
    launched_at: Vec<Timestamp>,
    called_at: Vec<Timestamp>,
    spent: Spend,
}

fn pick<T: Clone>(index: Index, list: &[T]) -> Option<T> {
    (!list.is_empty()).then(|| index.get(list).clone())
}

impl World {
    fn send(&mut self, run: &RunId, message: RunMessage) {
        let Some((host, _)) = self.runs.get(run) else { return };
        let effects = self.hosts[*host].handle_message(self.now, run, message);
        self.apply(effects);
    }

    fn end(&mut self, run: &RunId) {
        if let Some((host, _)) = self.runs.remove(run) {
            self.hosts[host].remove_run(run);
        }
        self.admitted.retain(|other| other != run);
        for calls in [&mut self.held, &mut self.in_flight] {
            calls.retain(|(other, _)| other != run);
        }
    }

    fn apply(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Tell(run, Directive::Go) => {
                    self.admitted.push(run);
                    self.launched_at.push(self.now);
                }
                Effect::Tell(run, Directive::Refuse(_) | Directive::Budget { is_spent: true, .. }) => self.end(&run),
                Effect::Tell(_, Directive::Call { call, held: None }) => {
                    self.in_flight.extend(self.held.extract_if(.., |(_, id)| *id == call));
                    self.called_at.push(self.now);
                }
                _ => {}
            }
        }
        let in_a_minute =
            |times: &[Timestamp]| times.iter().filter(|at| **at + Duration::from_mins(1) > self.now).count();
        assert!(self.admitted.len() <= MAX_RUNS && self.in_flight.len() <= MAX_CALLS);
        assert!(
            in_a_minute(&self.launched_at) <= LAUNCHES_A_MINUTE && in_a_minute(&self.called_at) <= REQUESTS_A_MINUTE
        );
        let claims: BTreeMap<_, _> = self.admitted.iter().map(|run| (self.runs[run].1, self.runs[run].0)).collect();
        assert!(
            self.admitted.iter().all(|run| claims[&self.runs[run].1] == self.runs[run].0),
            "a task is on two hosts"
        );
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        for host in 0..self.hosts.len() {
            if self.hosts.len() > 1 {
                let fleet = &mut self.hosts[host];
                let (effects, state, breakers) =
                    fleet.sync_with_cluster(self.now, &host.to_string(), self.present.clone(), self.breakers.take());
                (fleet.memory.agreed, self.breakers) = (breakers.clone(), Some(breakers));
                self.present.insert(host.to_string(), state);
                self.apply(effects);
            }
            let (spend_queries, runs) = self.hosts[host].spend_queries();
            let answers = spend_queries.into_iter().map(|query| (query, self.spent)).collect();
            let effects = self.hosts[host].record_spend(self.now, answers, &runs);
            self.apply(effects);
        }
    }

    fn take(&mut self, event: &Event, policy: &Policy) -> Option<()> {
        self.numbers += 1;
        match *event {
            Event::Launch { host, task } => {
                let (run, host) = (RunId::from_random(self.numbers), host.index(self.hosts.len()));
                let member = Member {
                    run: run.clone(),
                    launched_at: self.now,
                    task: task.to_string(),
                    is_named: true,
                    ..Member::default()
                };
                self.hosts[host].add_run(member, policy.clone(), false);
                self.runs.insert(run.clone(), (host, task));
                self.send(&run, RunMessage::WantsAdmission);
            }
            Event::End { run, has_failed } => self.finish(&pick(run, &self.admitted)?, has_failed),
            Event::Call(run) => {
                let run = pick(run, &self.admitted)?;
                self.held.push((run.clone(), self.numbers));
                self.send(
                    &run,
                    RunMessage::WantsCall { call: self.numbers, account: String::new(), estimate: ONE_CALL },
                );
            }
            Event::Answer { call, is_throttled } => self.answer(&pick(call, &self.in_flight)?, is_throttled),
        }
        Some(())
    }

    fn finish(&mut self, run: &RunId, has_failed: bool) {
        let failed = RunResult::Failed { why: String::new(), at_start: true };
        self.send(run, RunMessage::Finished(if has_failed { failed } else { RunResult::Succeeded }));
        self.end(run);
    }

    fn answer(&mut self, (run, call): &(RunId, u64), is_throttled: bool) {
        let trouble =
            ProviderError { kind: ProviderErrorKind::Throttled, until: Some(self.now + Duration::from_secs(5)) };
        self.send(
            run,
            RunMessage::CallAnswered { call: *call, trouble: is_throttled.then(|| (trouble, String::new())) },
        );
        let used = if is_throttled { Spend::default() } else { ONE_CALL };
        self.spent = self.spent + used;
        self.in_flight.retain(|(_, id)| id != call);
        self.send(run, RunMessage::CallEnded { call: *call, used });
    }
}

proptest! {
    #![proptest_config(crate::seeded::config())]

    #[test]
    fn shared_limits_hold_and_nothing_waits_for_ever(
        (hosts, has_budget) in (1..=3usize, any::<bool>()),
        events in prop::collection::vec((select(vec![1, 300, 1500]), event()), 0..120),
    ) {
        let mut sets = vec![
            format!("admission.runs={MAX_RUNS}"),
            format!("admission.launches={LAUNCHES_A_MINUTE}/min"),
            format!("provider.concurrent_calls={MAX_CALLS}"),
            format!("provider.requests={REQUESTS_A_MINUTE}/min"),
            "breaker.failures=2".to_owned(),
            "breaker.provider_errors=2".to_owned(),
            "breaker.cooldown=2s".to_owned(),
        ];
        sets.extend(has_budget.then(|| format!("budget.fleet.calls={BUDGET_IN_CALLS}")));
        let policy = load(&Request { sets: &sets, ..Request::default() }).unwrap().policy;
        let mut world = World { now: "2026-01-01T00:00:00Z".parse().unwrap(), ..World::default() };
        world.hosts.resize_with(hosts, Fleet::default);
        world.pass(Duration::ZERO);
        for (milliseconds, event) in events {
            world.take(&event, &policy);
            world.pass(Duration::from_millis(milliseconds));
        }

        // From here on every call is answered, and a run succeeds once it has no call left.
        for _ in 0..1000 {
            world.in_flight.clone().iter().for_each(|call| world.answer(call, false));
            let is_done = |run: &&RunId| world.held.iter().chain(&world.in_flight).all(|(other, _)| other != *run);
            if let Some(run) = world.admitted.iter().find(is_done).cloned() {
                world.finish(&run, false);
            }
            if !world.runs.is_empty() {
                world.pass(Duration::from_secs(1));
            }
        }
        prop_assert!(world.runs.is_empty(), "{:?} still wait", world.runs);
        prop_assert!(!has_budget || world.spent.calls <= BUDGET_IN_CALLS, "{} calls", world.spent.calls);
    }
}
