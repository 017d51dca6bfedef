//! The real CLIs and the OpenAI SDK, through the gateway.

use crate::agents::{Cli, sandbox};
use crate::for_each_cli;
use crate::provider::{Provider, looping, shell, usage, varied};
use crate::support::*;
use serde_json::{Value, json};

const GATED: &str = "loopwarden run --set gateway.enabled=true";

for_each_cli!(a_task_is_completed_and_metered_exactly);
fn a_task_is_completed_and_metered_exactly(cli: Cli) {
    let (sandbox, provider) = (sandbox(), Provider::start(varied(5)));
    let settings = || sandbox.sh("cat ~/.codex/config.toml ~/.gemini/settings.json");
    let before = settings();
    sandbox.sh(&cli.headless(&format!("{GATED} --"), &provider));
    let report = sandbox.report();
    assert_eq!((usage(&report), settings()), (provider.tokens(), before));
    assert_eq!((&report["blind_spots"], column(&report["agents"], "steps")), (&json!([]), vec![json!(5)]));
}

fn stopped(sandbox: &Sandbox, command: &str) -> Value {
    let output = sandbox.script(command).output().unwrap();
    assert_eq!(output.status.code(), Some(124), "{}", text(&output.stderr));
    sandbox.report()
}

for_each_cli!(the_call_that_spends_the_budget_is_the_last);
fn the_call_that_spends_the_budget_is_the_last(cli: Cli) {
    let sandbox = sandbox();
    let provider = Provider::start([shell("echo work >new.txt")].into_iter().chain(varied(30)));
    // Three calls spend 2,028 tokens.
    let report = stopped(&sandbox, &cli.headless(&format!("{GATED} --set budget.tokens=2000 --"), &provider));
    assert_eq!((&report["cause"]["kind"], provider.calls()), (&json!("budget"), 3));
    assert_eq!(sandbox.sh(&format!("git show {}:new.txt", report["checkpoint"])), "work");
}

#[test]
fn a_script_on_the_openai_sdk_is_stopped_on_a_loop_and_at_a_budget() {
    let agent = format!("{REPOSITORY}/tests/outside/sdk_agent.py");
    for (provider, setting, cause, calls) in [
        (Provider::start(looping()), "stall.action=stop", "stall", 11..=20),
        (Provider::start(varied(30)), "budget.tokens=2000", "budget", 3..=3),
    ] {
        let variables = format!("OPENAI_API_KEY=made-up OPENAI_BASE_URL={}/v1", provider.url);
        let report = stopped(&sandbox(), &format!("{variables} {GATED} --set {setting} -- python '{agent}'"));
        assert_eq!(report["cause"]["kind"], cause);
        assert!(calls.contains(&provider.calls()), "{} calls", provider.calls());
    }
}

#[test]
fn calls_that_bypass_the_gateway_show() {
    let (sandbox, provider) = (sandbox(), Provider::start(varied(3)));
    sandbox.sh(&Cli::Claude.headless(&format!("{GATED} -- env ANTHROPIC_BASE_URL={}", provider.url), &provider));
    assert_has(&sandbox.report()["blind_spots"], "gateway");
}
