//! Drives the real engine through a seeded model of a keeper, in which every action takes time and any input may
//! arrive in any phase. `SIMULATION_SEEDS=FIRST..END` chooses the seeds, and a failing seed replays exactly.

mod inputs;
mod keeper;
mod promises;

use super::phase::{Attempt, Phase};
use inputs::Input;
use keeper::World;
use std::collections::BTreeSet;
use strum::VariantArray;

/// `Queued`, `Starting`, `Running`, `Settling`, `Closed`, six follow-ups with a live agent and five without.
const PHASES: usize = 16;

fn name_of(phase: &Phase) -> String {
    let variant = |debug: String| debug.split('(').next().unwrap().to_owned();
    if let Phase::FollowUp(attempt, follow_up) = phase {
        format!("{}, live: {}", variant(format!("{follow_up:?}")), matches!(attempt, Attempt::Live))
    } else {
        variant(format!("{phase:?}"))
    }
}

#[test]
fn every_promise_holds_for_any_input_in_any_phase() {
    #[expect(clippy::disallowed_methods, reason = "the test's own setting")]
    let seeds = std::env::var("SIMULATION_SEEDS").unwrap_or_else(|_| "0..8000".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let mut tried = BTreeSet::new();
    for seed in seeds.clone() {
        let mut world = World::new(seed);
        for _ in 0..world.random.usize(..150) {
            world.pass_some_time();
            if !world.has_exited {
                let input = inputs::choose(&mut world.random, &world.engine.phase);
                tried.insert((name_of(&world.engine.phase), input));
                world.receive(input);
            }
        }
        world.bring_to_an_end();
        world.check_replay();
    }
    if seeds.count() >= 8000 {
        let phases: BTreeSet<_> = tried.iter().map(|(phase, _)| phase.clone()).collect();
        let all = phases.iter().flat_map(|phase| Input::VARIANTS.iter().map(|input| (phase.clone(), *input)));
        let missed: Vec<_> = all.filter(|pair| !tried.contains(pair)).collect();
        assert_eq!((phases.len(), missed), (PHASES, Vec::new()), "{phases:?}");
    }
}
