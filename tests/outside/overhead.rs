//! What supervision adds to a real agent's run. This is a benchmark, which needs the rig of these tests.

use crate::agents::{Cli, sandbox};
use crate::provider::{Provider, shell};
use std::time::Instant;

const ROUNDS: usize = 31;

#[test]
#[ignore = "a benchmark: run `tests/outside/run --ignored --nocapture overhead`"]
fn a_headless_claude_bare_and_wrapped() {
    let released = std::env::var("RELEASED").ok().filter(|binary| !binary.is_empty());
    let mut wrappers = vec![String::new(), "loopwarden run --".to_owned()];
    wrappers.extend(released.map(|binary| format!("{binary} run --")));
    let mut contenders: Vec<_> = wrappers.iter().map(|wrapper| (wrapper, sandbox(), Vec::new())).collect();
    for _ in 0..ROUNDS {
        for (wrapper, sandbox, times) in &mut contenders {
            let provider = Provider::with_delay(std::time::Duration::ZERO, [shell("echo one")]);
            let began = Instant::now();
            sandbox.sh(&Cli::Claude.headless(wrapper, &provider));
            times.push(began.elapsed());
            assert!(provider.is_through());
        }
    }
    for (wrapper, _, mut times) in contenders {
        times.sort();
        println!("{:>6} ms  {wrapper} claude -p", times[ROUNDS / 2].as_millis());
    }
}
