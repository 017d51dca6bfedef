//! The callback that we ship, in a real LangGraph graph.

use crate::agents::sandbox;
use crate::support::*;
use serde_json::json;

fn run(manner: &str) -> (Option<i32>, serde_json::Value) {
    let mut sandbox = sandbox();
    sandbox.set("PYTHONPATH", format!("{REPOSITORY}/integrations"));
    let agent = format!("python3 -B '{REPOSITORY}/tests/outside/langgraph_agent.py' {manner}");
    (sandbox.run("--set stall.action=stop", &format!("exec {agent}")).status.code(), sandbox.report())
}

#[test]
fn a_loop_is_stopped() {
    let (status, report) = run("loop");
    assert_eq!(status, Some(124));
    assert_has(&report["cause"]["summary"], "the token has expired");
}

#[test]
fn work_is_left_alone_and_metered() {
    let (status, report) = run("work");
    assert_eq!(
        (status, &report["agents"][0]["name"], &report["agents"][0]["steps"]),
        (Some(0), &json!("scraper"), &json!(20))
    );
    assert_eq!(
        report["usage"],
        json!({ "input_tokens": 2100, "cached_tokens": 840, "output_tokens": 210, "cost": null })
    );
}
