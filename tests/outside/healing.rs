//! The real CLIs fail verification, and hear of it in the same conversation.

use crate::agents::{Cli, sandbox};
use crate::for_each_cli;
use crate::pane::Pane;
use crate::provider::{Provider, Turn, shell};
use crate::support::*;
use serde_json::json;

fn careless(restart: &str) -> (Sandbox, Provider) {
    let sandbox = sandbox();
    let check = "test -e mended || { expr 6000 + 543; false; }";
    sandbox.write("../state/policy.toml", format!("restart = {{ {restart} }}\nverify = [{{ command = '{check}' }}]"));
    (sandbox, Provider::start([shell("touch first-try"), Turn::Say("Done."), shell("touch mended")]))
}

fn assert_it_was_told(provider: &Provider) {
    for part in ["touch first-try", "ended with:\\n6543"] {
        assert!(provider.conversation().contains(part), "the model was not shown {part}");
    }
}

for_each_cli!(headless_it_is_resumed_and_ends_verified);
fn headless_it_is_resumed_and_ends_verified(cli: Cli) {
    let (sandbox, provider) = careless("retries = 5, backoff = '10ms'");
    sandbox.sh(&cli.headless("loopwarden run --", &provider));
    let report = sandbox.report();
    assert_eq!((&report["outcome"], &report["attempts"]), (&json!("verified"), &json!(2)));
    assert_it_was_told(&provider);
    assert_eq!(crate::provider::usage(&report), provider.tokens());
}

for_each_cli!(its_interface_is_told_and_its_last_verdict_stands);
fn its_interface_is_told_and_its_last_verdict_stands(cli: Cli) {
    let (sandbox, provider) = careless("retries = 5, backoff = '10ms'");
    let pane = Pane::open(&sandbox, "one", &cli.interactive("loopwarden run --", &provider));
    pane.submit(cli);
    sandbox.report_when("the verification", |run| run["verifications"][0]["passed"] == true && run["state"] == "idle");
    sandbox.sh("tmux kill-server");
    let report = sandbox.json("wait last");
    assert_eq!(report["outcome"], "verified", "{report:#}");
    assert_it_was_told(&provider);
}

#[test]
fn a_reply_to_an_ended_run_goes_on_with_its_conversation() {
    for cli in [Cli::Claude, Cli::Codex] {
        let (sandbox, provider) = careless("");
        assert_eq!(
            sandbox.script(&cli.headless("loopwarden run --", &provider)).output().unwrap().status.code(),
            Some(123)
        );
        sandbox.sh(&format!("ANTHROPIC_BASE_URL={} loopwarden reply last 'mend it'", provider.url));
        assert_eq!(sandbox.json("wait last")["outcome"], "verified");
        assert_it_was_told(&provider);
    }
}
