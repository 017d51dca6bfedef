//! The real CLIs go on with no person's prompt: after a hook's refusal, or after a compaction.

use crate::agents::{Cli, sandbox};
use crate::provider::{Provider, Turn, looping, usage, varied};
use crate::support::*;
use serde_json::json;

const STOPPING: &str = "loopwarden run --set stall.action=stop --set stall.steps=5 --";

#[test]
fn a_hook_that_refuses_every_stop_is_a_stall_that_names_it() {
    let hook = json!([{ "hooks": [{ "type": "command", "command": "echo 'the changelog is missing' >&2; exit 2" }] }]);
    let auth = json!({ "auth": { "selectedType": "gemini-api-key" } });
    for (cli, file, settings, option) in [
        (
            Cli::Claude,
            ".claude/settings.json",
            json!({ "hooks": { "Stop": hook }, "env": { "CLAUDE_CODE_STOP_HOOK_BLOCK_CAP": "500" } }),
            "",
        ),
        (Cli::Codex, ".codex/hooks.json", json!({ "hooks": { "Stop": hook } }), "--dangerously-bypass-hook-trust"),
        (Cli::Gemini, ".gemini/settings.json", json!({ "hooks": { "AfterAgent": hook }, "security": auth }), ""),
    ] {
        let sandbox = sandbox();
        sandbox.write(&format!("../home/{file}"), settings.to_string());
        let provider =
            Provider::start(["Done.", "It is complete.", "Nothing is left.", "I have finished."].map(Turn::Say));
        let output = sandbox.script(&format!("{} {option}", cli.headless(STOPPING, &provider))).output().unwrap();
        assert_eq!(output.status.code(), Some(124), "{cli:?}: {}", text(&output.stderr));
        let report = sandbox.report();
        for part in ["model calls with no step", " hook: ", "the changelog is missing"] {
            assert_has(&report["cause"]["summary"], part);
        }
        assert_eq!(report["agents"][0]["prompts"], 1);
    }
}

#[test]
fn opencode_that_compacts_after_every_step_of_a_loop_is_stalled() {
    let (mut sandbox, provider) = (sandbox(), Provider::start(looping()));
    let (_, config) = sandbox.variables.iter().find(|(name, _)| name == "OPENCODE_CONFIG_CONTENT").unwrap().clone();
    let small = config.to_str().unwrap().replace(r#""one":{}"#, r#""one":{"limit":{"context":1000,"output":100}}"#);
    sandbox.set("OPENCODE_CONFIG_CONTENT", small);
    assert_eq!(sandbox.script(&Cli::OpenCode.headless(STOPPING, &provider)).output().unwrap().status.code(), Some(124));
    let report = sandbox.report();
    assert_has(&report["cause"]["summary"], "ls missing");
    assert!(
        number(&report["agents"][0]["context"]["compactions"]) >= 4 && report["agents"][0]["prompts"] == 1,
        "{report:#}"
    );
}

#[test]
fn codex_that_compacts_healthy_work_is_counted_and_left_alone() {
    let (sandbox, provider) = (sandbox(), Provider::start(varied(7)));
    sandbox.sh(&format!("{} -c model_auto_compact_token_limit=10", Cli::Codex.headless(STOPPING, &provider)));
    let report = sandbox.report();
    assert_eq!((usage(&report), &report["agents"][0]["context"]["compactions"]), (provider.tokens(), &json!(7)));
}
