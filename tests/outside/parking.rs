//! Claude Code and Codex at a usage limit, with no gateway.

use crate::agents::{Cli, sandbox};
use crate::pane::Pane;
use crate::provider::{Provider, Turn, shell};
use crate::support::*;

const PARKING: &str = "loopwarden run --policy overnight --set host.load=off --set quota.margin=1s --";

fn subscribed() -> (Sandbox, Provider) {
    let mut sandbox = sandbox();
    sandbox.variables.retain(|(name, _)| name != "ANTHROPIC_API_KEY");
    sandbox.set("CLAUDE_CODE_OAUTH_TOKEN", "not-a-real-token");
    (sandbox, Provider::start([shell("echo before-the-limit"), Turn::Limit(20), shell("echo on >after")]))
}

fn assert_it_parks_and_goes_on(sandbox: &Sandbox, provider: &Provider) {
    assert_has(&sandbox.report_when("the limit", |run| run["state"] == "parked")["state_reason"], "resets at");
    sandbox.read("after");
    assert_has(provider.conversation(), "before-the-limit");
    assert_eq!(column(&sandbox.json("incidents --all"), "kind"), ["quota"]);
}

fn headless(cli: Cli) {
    let (sandbox, provider) = subscribed();
    let mut run = sandbox.script(&format!("{} >/dev/null 2>&1", cli.headless(PARKING, &provider))).spawn().unwrap();
    assert_it_parks_and_goes_on(&sandbox, &provider);
    assert!(finish(&mut run).success());
}

fn interactive(cli: Cli) {
    let (sandbox, provider) = subscribed();
    let pane = Pane::open(&sandbox, "one", &cli.interactive(PARKING, &provider));
    pane.submit(cli);
    assert_it_parks_and_goes_on(&sandbox, &provider);
}

#[test]
fn claude_headless() {
    headless(Cli::Claude);
}

#[test]
fn codex_headless() {
    headless(Cli::Codex);
}

#[test]
fn claude_in_its_interface() {
    interactive(Cli::Claude);
}

#[test]
fn codex_in_its_interface() {
    interactive(Cli::Codex);
}

#[test]
fn a_paused_run_stays_parked_past_its_reset_until_resume() {
    let (sandbox, provider) = subscribed();
    let mut run =
        sandbox.script(&format!("{} >/dev/null 2>&1", Cli::Claude.headless(PARKING, &provider))).spawn().unwrap();
    let journal = sandbox.journal(&sandbox.report_when("the limit", |run| run["state"] == "parked"));
    sandbox.sh("loopwarden pause last");
    eventually("the reset", || {
        (std::fs::read_to_string(&journal).unwrap().matches("turn_came").count() == 2).then_some(())
    });
    let report = sandbox.report();
    assert_eq!((report["state"].as_str(), number(&report["attempts"])), (Some("paused"), 1));
    sandbox.sh("loopwarden resume last");
    sandbox.read("after");
    assert!(finish(&mut run).success());
}

#[test]
fn a_parked_run_is_a_hold_with_its_end_and_lifting_it_resumes_the_run() {
    let (sandbox, _) = subscribed();
    let (provider, served) = (Provider::start([Turn::Limit(7200)]), sandbox.serve(""));
    sandbox.sh(&Cli::Codex.headless(&PARKING.replace("run ", "run --detach "), &provider));
    let until = sandbox.report_when("the limit", |run| run["state"] == "parked")["parked_until"].take();
    let left = until.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().duration_since(jiff::Timestamp::now());
    assert!((110..=122).contains(&left.as_mins()), "{left}");
    let parked = served.call("GET", "/api/v1/holds").1[0].take();
    assert_eq!((&parked["kind"], &parked["until"]), (&"usage_limit".into(), &until));
    assert_eq!(served.post("/api/v1/holds/lift", &serde_json::json!({ "id": parked["id"] })).0, 200);
    sandbox.report_when("the next attempt", |run| run["attempts"] == 2);
}
