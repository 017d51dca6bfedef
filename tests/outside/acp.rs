//! The real `acpx` drives real agents over the Agent Client Protocol. Qwen Code has no adapter.

use crate::agents::sandbox;
use crate::provider::{Provider, looping, usage, varied};
use crate::support::*;
use serde_json::json;

const STOPPING: &str = "loopwarden run --set stall.action=stop --";
const QWEN: &str = "qwen --auth-type openai --acp --yolo";

fn variables(provider: &Provider) -> String {
    let url = &provider.url;
    format!("OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY=made-up OPENAI_MODEL=one MODEL_URL={url}")
}

fn acpx(agent: &str) -> String {
    format!("acpx --agent '{agent}' --approve-all --format json exec begin")
}

#[track_caller]
fn assert_counted_once(sandbox: &Sandbox, provider: &Provider, kind: &str) {
    let report = sandbox.report();
    assert_eq!(
        (column(&report["agents"], "kind"), column(&report["agents"], "steps")),
        (vec![json!(kind)], vec![json!(12)])
    );
    assert_eq!((usage(&report), &report["last_message"]), (provider.tokens(), &json!("All finished.")));
    assert_eq!((&report["outcome"], &report["incidents"]), (&json!("done"), &json!([])));
}

#[test]
fn an_agent_with_no_adapter_is_read_from_the_output_of_its_client() {
    let (sandbox, provider) = (sandbox(), Provider::start(varied(12)));
    // The calls by which Qwen Code takes notes and suggests a prompt are not reported over the protocol.
    let memory = json!({ "enableManagedAutoMemory": false, "enableManagedAutoDream": false });
    sandbox.write(
        "../home/.qwen/settings.json",
        json!({ "memory": memory, "ui": { "enableFollowupSuggestions": false } }).to_string(),
    );
    sandbox.sh(&format!("{} {STOPPING} {}", variables(&provider), acpx(QWEN)));
    assert_counted_once(&sandbox, &provider, "acp");
    assert_eq!(sandbox.report()["prompt"], "begin");
}

#[test]
fn an_agent_with_an_adapter_is_counted_once() {
    let (sandbox, provider) = (sandbox(), Provider::start(varied(12)));
    sandbox.sh(&format!("{} {STOPPING} {}", variables(&provider), acpx("opencode acp")));
    assert_counted_once(&sandbox, &provider, "opencode");
}

#[test]
fn a_loop_is_stopped_where_the_client_starts_us_as_an_editor_does() {
    let (sandbox, provider) = (sandbox(), Provider::start(looping()));
    sandbox.sh(&format!("{} {}", variables(&provider), acpx(&format!("{STOPPING} {QWEN}"))));
    let report = sandbox.json("wait last");
    // The cause may be another: acpx kills the whole tree if the agent is slow to exit after its turn.
    assert_has(&report["incidents"][0]["summary"], "qwen-code stalled");
    assert_has(&report["incidents"][0]["summary"], "ls missing");
    assert!(!provider.is_through());
}
