//! Claude Code ends its turn while a command or a sub-agent goes on in the background.

use crate::agents::{Cli, sandbox};
use crate::pane::Pane;
use crate::provider::{Provider, Turn, shell, usage};
use crate::support::*;
use serde_json::json;

const UNTIL_GO: &str = "until test -e ../go; do sleep 0.2; done; touch built";

fn in_background(command: &str) -> Turn {
    Turn::Tool("Bash", json!({ "command": command, "run_in_background": true }))
}

fn delegated(turn: Turn) -> Turn {
    Turn::Delegated(turn.into())
}

#[test]
fn a_headless_agent_that_waits_for_its_background_command_finishes() {
    let (sandbox, provider) = (sandbox(), Provider::start([in_background(UNTIL_GO), Turn::Say("Waiting.")]));
    let wrapper = "loopwarden run --detach --set stall.action=stop --set stall.patience.exit=4s --";
    sandbox.sh(&Cli::Claude.headless(wrapper, &provider));
    let waiting =
        sandbox.report_when("the wait", |run| run["last_message"] == "Waiting." && run["state"] == "waiting_on_tool");
    assert_has(&waiting["state_reason"], "waits for `until test");
    sandbox.write("../go", "");
    let report = sandbox.json("wait last");
    assert_eq!(
        [&report["exit"], &report["last_message"], &report["doubts"]],
        [&json!({ "code": 0 }), &json!("All finished."), &json!([])]
    );
}

#[test]
fn a_workflows_agents_are_counted() {
    let script = "export const meta = { name: 'w', description: 'd' };\nawait agent('help'); return 1";
    let workflow = Turn::Tool("Workflow", json!({ "script": script }));
    let provider = Provider::start([
        workflow,
        Turn::Say("Waiting."),
        delegated(shell("echo helped")),
        delegated(Turn::Say("Helped.")),
    ]);
    let sandbox = sandbox();
    sandbox.sh(&Cli::Claude.headless("loopwarden run --", &provider).replace("=Bash", "=Bash,Workflow"));
    let report = sandbox.report();
    assert_eq!((usage(&report), &report["agents"][0]["steps"]), (provider.tokens(), &json!(2)));
    assert_eq!(usage(&sandbox.json("scan")), provider.tokens());
}

#[test]
fn verification_of_an_interface_waits_for_its_sub_agent() {
    let sandbox = sandbox();
    sandbox.write("../state/policy.toml", "verify = [{ command = 'echo >>../verified; test -e built' }]");
    let helper = Turn::Tool("Agent", json!({ "description": "build it", "prompt": "help", "run_in_background": true }));
    let provider = Provider::start([shell("touch begun"), helper, Turn::Say("Launched."), delegated(shell(UNTIL_GO))]);
    let pane = Pane::open(&sandbox, "one", &Cli::Claude.interactive("loopwarden run --", &provider));
    pane.submit(Cli::Claude);
    pane.expect("Launched.");
    sandbox.report_when("the wait", |run| {
        run["state"] == "waiting_on_tool" && run["state_reason"].to_string().contains("build it")
    });
    assert!(!sandbox.root().join("verified").exists());
    sandbox.write("../go", "");
    let report = sandbox.report_when("the verification", |run| run["verifications"][0]["passed"] == true);
    assert_eq!(report["incidents"], json!([]));
}

#[test]
fn an_interface_is_idle_after_a_compaction_beside_a_background_server() {
    let sandbox = sandbox();
    let provider = Provider::start([
        in_background("sleep 600"),
        Turn::Say("Serving."),
        Turn::Say("<summary>A server runs.</summary>"),
    ]);
    let pane = Pane::open(&sandbox, "one", &Cli::Claude.interactive("loopwarden run --", &provider));
    pane.submit(Cli::Claude);
    pane.expect("Serving.");
    sandbox.sh("loopwarden send last /compact");
    let report = sandbox
        .report_when("the compaction", |run| run["agents"][0]["context"]["compactions"] == 1 && run["state"] == "idle");
    assert_eq!((&report["agents"][0]["prompts"], &report["usage"]["cost"]["partial"]), (&json!(1), &json!(true)));
    sandbox.sh("loopwarden send last 'go on'");
    pane.expect("All finished.");
}
