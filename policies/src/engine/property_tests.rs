//! Any night, under any policy: the journal replays, budgets and retries hold, and the run comes to an end.

use super::ladder_tests::{agent, at_the_limit, changed, checked, doing, started, used};
use super::tests::Trial;
use super::*;
use loopwarden_model::{AgentKind, Answer, Mediation, Novelty, Step};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

const BUDGET: u64 = 5000;
const RETRIES: usize = 2;
const KEYS: [&str; 9] = [
    "stall.action=stop",
    "stall.steps=3",
    "stall.quiet=10m",
    "run.deadline=3h",
    "restart.retries=2",
    "quota.park=true",
    "mediator.command=ask",
    "verify=[{command='check'}]",
    "scope.autonomy=draft",
];

#[derive(Clone, Debug)]
enum Event {
    Seen(Box<Observation>),
    Exits(u8),
    /// The keeper does the oldest thing that it was asked to, and it goes well or badly.
    Obeys(bool),
    Answers(Answer),
}

fn event() -> impl Strategy<Value = Event> {
    let step = |new_result| {
        let novelty = Novelty { lines: 1, new_lines: u32::from(new_result), new_result, ..Novelty::default() };
        Observation::StepTaken { agent: agent(), step: Step { novelty, ..Step::default() } }
    };
    let others = vec![
        changed(),
        at_the_limit(),
        doing(Activity::Idle),
        doing(Activity::Thinking),
        doing(Activity::Dialog { text: String::new() }),
        Observation::PromptReceived { agent: agent(), text: String::new() },
        Observation::RunPaused { reason: String::new() },
        Observation::RunResumed,
        Observation::FailureReported { log: String::new() },
    ];
    let seen = prop_oneof![2 => prop::bool::weighted(0.2).prop_map(step), 1 => (0..2000u64).prop_map(used), 3 => select(others)];
    prop_oneof![
        12 => seen.prop_map(|observation| Event::Seen(observation.into())),
        1 => (0..2u8).prop_map(Event::Exits),
        5 => any::<bool>().prop_map(Event::Obeys),
        1 => select(vec![Answer::Approve, Answer::Reject, Answer::Reply("go on".to_owned())]).prop_map(Event::Answers),
    ]
}

/// Stands in for the keeper.
struct World {
    trial: Trial,
    second: u64,
    is_interactive: bool,
    is_live: bool,
    obeyed: usize,
}

impl World {
    fn see(&mut self, observation: Observation) {
        self.trial.at(self.second, observation);
    }

    fn start(&mut self) {
        let (kind, is_interactive) = (AgentKind::Claude, self.is_interactive);
        self.see(started());
        self.see(Observation::AgentFound {
            agent: agent(),
            kind,
            process: None,
            is_command: true,
            is_detached: false,
            is_interactive,
        });
        self.is_live = true;
    }

    fn exit(&mut self, code: u8) {
        if std::mem::take(&mut self.is_live) {
            self.see(Observation::AgentLeft { agent: agent(), had_nothing_new: false });
            self.trial.exits(self.second, code);
        }
    }

    /// `None` when nothing is asked of it.
    fn obey(&mut self, goes_well: bool) -> Option<()> {
        loop {
            let action = self.trial.decided.get(self.obeyed)?.1.clone();
            self.obeyed += 1;
            match action {
                Action::StopRun { .. } => self.exit(143),
                Action::AwaitAdmission { .. } => self.see(Observation::Admitted),
                Action::StartAttempt { .. } => self.start(),
                Action::Verify => self.see(checked(goes_well)),
                Action::AskMediator { .. } => self.see(Observation::MediatorAnswered(if goes_well {
                    Mediation::Retry { advice: String::new() }
                } else {
                    Mediation::Escalate { reason: String::new() }
                })),
                _ => continue,
            }
            return Some(());
        }
    }

    fn is_over(&self) -> bool {
        !self.is_live && !self.trial.engine.is_running()
    }

    fn count(&self, is_wanted: impl Fn(&Action) -> bool) -> usize {
        self.trial.decided.iter().filter(|(_, action)| is_wanted(action)).count()
    }
}

proptest! {
    #![proptest_config(crate::seeded::config())]

    #[test]
    fn a_run_replays_keeps_its_limits_and_ends(
        keys in subsequence(KEYS.to_vec(), 0..=KEYS.len()),
        (is_watching, is_interactive) in (prop::bool::weighted(0.1), any::<bool>()),
        events in prop::collection::vec((select(vec![0, 1, 5, 90, 2000]), event()), 0..60),
    ) {
        let (mode, budget) = (if is_watching { Mode::WatchOnly } else { Mode::Enforce }, format!("budget.tokens={BUDGET}"));
        let trial = Trial::new(mode, &[&keys[..], &[&budget]].concat());
        let (mut world, mut spent) = (World { trial, second: 0, is_interactive, is_live: false, obeyed: 0 }, 0);
        world.start();
        for (wait, event) in events {
            world.second += wait;
            world.trial.wait_until(world.second);
            match event {
                _ if world.is_over() => break,
                Event::Seen(observation) if world.is_live => {
                    if let Observation::TokensUsed { call, .. } = &*observation {
                        spent += call.tokens.spent();
                    }
                    world.see(*observation);
                }
                Event::Seen(_) => {}
Event::Answers(_) if is_watching => {}
                Event::Exits(code) => world.exit(code),
                Event::Obeys(goes_well) => drop(world.obey(goes_well)),
                Event::Answers(answer) => world.see(Observation::Answered { incident: String::new(), answer, by: String::new() }),
            }
            if spent >= BUDGET && !is_watching {
                while world.obey(true).is_some() {}
                prop_assert!(!world.is_live, "the agent lives on with its budget spent");
            }
        }

        // From here on nobody answers, and every attempt and check fails.
        let is_start = |action: &Action| matches!(action, Action::StartAttempt { is_retry: true, .. });
        let starts = world.count(is_start);
        world.see(Observation::RunResumed);
        for _ in 0..20 {
            world.exit(1);
            while world.obey(false).is_some() {}
        }
        prop_assert!(world.is_over(), "it is stuck as {:?}", world.trial.state());
        // One more may have been granted already, by a person or the mediator.
        prop_assert!(world.count(is_start) - starts <= RETRIES + 1);
        let acts = |action: &Action| action.cause().is_some() || matches!(action, Action::StartAttempt { .. } | Action::Send { .. });
        prop_assert!(!is_watching || world.count(acts) == 0);
        world.trial.stops();
    }
}
