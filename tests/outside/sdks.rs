//! A program starts the real CLIs through the Claude Agent SDK and the Codex SDK.

use crate::agents::sandbox;
use crate::provider::{Provider, looping, shell, usage, varied};
use crate::support::*;
use serde_json::json;

#[test]
fn each_agent_is_followed_and_those_that_loop_are_stopped_alone() {
    let sandbox = sandbox();
    let wait = || shell("until test -e ../stopped-claude -a -e ../stopped-codex; do sleep 0.2; done");
    let healthy = [(); 2].map(|()| Provider::start(varied(12).chain([wait()])));
    let loopers = [(); 2].map(|()| Provider::start(looping()));
    let agents = [&healthy, &loopers].map(|[claude, codex]| format!("claude={} codex={}", claude.url, codex.url));
    sandbox.sh(&format!(
        "ln -s '{REPOSITORY}/target/outside/sdks/node_modules' ..; cp '{REPOSITORY}/tests/outside/sdks.mjs' ..
        loopwarden run --set stall.action=stop -- node ../sdks.mjs {}",
        agents.join(" ")
    ));
    assert_eq!(sandbox.sh("sort ../finished | xargs"), "claude codex");
    let report = sandbox.report();
    assert_eq!((column(&report["stopped"], "kind"), &report["blind_spots"]), (vec![json!("stall"); 2], &json!([])));
    let agents = report["agents"].as_array().unwrap();
    for (kind, provider) in ["claude", "codex"].into_iter().zip(&healthy) {
        let is_it = |agent: &&serde_json::Value| agent["kind"] == kind && agent["failed_steps"] == 0;
        let agent = agents.iter().find(is_it).unwrap_or_else(|| panic!("{report:#}"));
        assert_eq!((usage(agent), &agent["steps"]), (provider.tokens(), &json!(13)));
    }
    assert!(agents.len() == 4 && loopers.iter().all(|looper| !looper.is_through()));
}
