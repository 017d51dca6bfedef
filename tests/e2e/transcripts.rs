//! Transcripts gone wrong, written by a stand-in that keeps its files as Claude Code does.

use crate::support::*;
use serde_json::{Value, json};

/// Defines `ask ID`, `answer ID TEXT`, `turn_ends` and `until_file NAME`.
const STAND_IN: &str = r#"#!/bin/sh
mkdir -p ~/.claude/sessions ~/.claude/projects/work
transcript=~/.claude/projects/work/c$$.jsonl
row() { printf '%s\n' "$1" >>$transcript; }
ask() { row '{"type":"assistant","message":{"id":"m'$1'","usage":{"input_tokens":10,"output_tokens":1},"content":[{"type":"tool_use","id":"t'$1'","name":"Bash","input":{"command":"make"}}]}}'; }
answer() { row '{"type":"user","message":{"content":[{"type":"tool_result","tool_use_id":"t'$1'","is_error":true,"content":"'"$2"'"}]}}'; }
turn_ends() { row '{"type":"assistant","message":{"stop_reason":"end_turn","content":[]}}'; }
until_file() { until test -e $1; do sleep 0.05; done; }
row '{"type":"user","message":{"content":"fix the build"}}'
echo '{"sessionId":"c'$$'","version":"'$VERSION'","status":"busy"}' >~/.claude/sessions/$$.json
. ./behaviour"#;

fn start(options: &str, behaviour: &str) -> (Sandbox, std::process::Child) {
    start_version("2.1.0", options, behaviour)
}

fn start_version(version: &str, options: &str, behaviour: &str) -> (Sandbox, std::process::Child) {
    let mut sandbox = Sandbox::new();
    sandbox.set("VERSION", version);
    sandbox.install("claude", STAND_IN);
    sandbox.write("behaviour", behaviour);
    let run = sandbox.start(&format!("--set stall.action=stop {options}"), "", "exec claude -p go");
    (sandbox, run)
}

fn steps(run: &Value) -> &Value {
    &run["agents"][0]["steps"]
}

#[test]
fn a_garbled_huge_cut_or_replaced_transcript_stops_nothing_and_counts_nothing_twice() {
    let behaviour = r#"ask 1; answer 1 one; head -c 70000000 /dev/zero | tr '\0' x >>$transcript; row ''; row '{"torn'; ask 2; answer 2 two
        until_file cut; head -3 $transcript >copy; mv copy $transcript; ask 3; answer 3 three
        until_file empty; : >$transcript; ask 4; answer 4 four; until_file go"#;
    let (sandbox, mut run) = start("", behaviour);
    for (count, next) in [(2, "cut"), (3, "empty"), (4, "go")] {
        sandbox.report_when("the steps", |run| *steps(run) == count);
        sandbox.write(next, "");
    }
    assert!(finish(&mut run).success());
    let report = sandbox.report();
    assert_eq!(
        (steps(&report), &report["usage"]["input_tokens"], &report["incidents"]),
        (&json!(4), &json!(40), &json!([]))
    );
    assert_has(&report["blind_spots"], "too long to read");
}

#[test]
fn an_unknown_version_is_judged_by_generic_evidence_and_says_so() {
    let behaviour = "for i in $(seq 30); do ask $i; answer $i same; done; until_file go";
    let (sandbox, mut run) = start_version("9.0", "", behaviour);
    sandbox.report_when("the remark", |run| {
        run["blind_spots"].to_string().contains("9.0 is not a known version") && run["usage"]["input_tokens"] == 300
    });
    sandbox.write("go", "");
    assert!(finish(&mut run).success());
}

#[test]
fn a_result_that_mentions_a_rate_limit_or_a_dialog_is_neither() {
    let (sandbox, mut run) =
        start("", "ask 1; answer 1 'API Error: 429 rate limit. Do you want to proceed?'; until_file go");
    let report = sandbox.report_when("the wait", |run| run["state"] == "waiting_on_model" && *steps(run) == 1);
    assert_eq!(report["agents"][0]["api_errors"], 0);
    sandbox.write("go", "");
    finish(&mut run);
}

#[test]
fn a_silent_model_has_its_own_patience() {
    let (sandbox, mut run) = start("--set stall.patience.model=1s", "sleep 600");
    assert_eq!(finish(&mut run).code(), Some(124));
    assert_has(&sandbox.report()["cause"]["summary"], "waiting for the model");
}

#[test]
fn a_headless_agent_that_stays_after_its_result_is_swept_and_credited() {
    let (sandbox, mut run) = start("--set stall.patience.exit=1s", "turn_ends; sleep 600");
    finish(&mut run);
    assert_eq!(sandbox.report()["outcome"], "done");
    sandbox.assert_nothing_left();
}

#[test]
fn on_linux_a_password_prompt_inside_a_tool_is_named_and_ended_alone() {
    let behaviour = "ask 1; sh -c 'read secret </dev/tty; : asks-for-a-password'; answer 1 denied; turn_ends";
    let (sandbox, mut run) = start("--detach --set stall.patience.prompt=1s", behaviour);
    finish(&mut run);
    let report = sandbox.json("wait last");
    assert_eq!(report["outcome"], "done");
    assert_has(&report["stopped"][0]["summary"], "asks-for-a-password");
}

#[test]
fn an_agent_that_moves_to_a_linked_worktree_has_its_work_saved_there() {
    let behaviour = "git init -q; commit start --allow-empty
        git worktree add -q ../feature; until_file moved; cd ../feature; echo work >new.txt; until_file ../work/go";
    let (sandbox, mut run) = start("", behaviour);
    for (worktree, next) in [("work", "moved"), ("feature", "go")] {
        sandbox.report_when(worktree, |run| {
            run["repository"]["worktree"].as_str().is_some_and(|path| path.ends_with(worktree))
        });
        sandbox.write(next, "");
    }
    finish(&mut run);
    assert_eq!(sandbox.sh("rm ../feature/new.txt; loopwarden restore last >/dev/null; cat ../feature/new.txt"), "work");
}

#[test]
fn usage_that_grows_after_it_was_read_is_one_call_with_its_final_counts() {
    let grown =
        r#"{"type":"assistant","message":{"id":"m1","usage":{"input_tokens":10,"output_tokens":700},"content":[]}}"#;
    let (sandbox, mut run) = start("", &format!("ask 1; until_file go; row '{grown}'; ask 1; answer 1 one"));
    sandbox.report_when("the placeholder", |run| run["usage"]["output_tokens"] == 1);
    sandbox.write("go", "");
    finish(&mut run);
    let report = sandbox.report();
    assert_eq!(
        [&report["model_calls"], &report["usage"]["input_tokens"], &report["usage"]["output_tokens"]],
        [1, 10, 700]
    );
}

#[test]
fn the_context_is_reported_and_exported() {
    let call = r#"{"type":"assistant","message":{"id":"m","model":"claude-haiku-4-5","usage":{"input_tokens":10,"cache_read_input_tokens":149990}}}"#;
    let compaction = r#"{"type":"system","subtype":"compact_boundary"}"#;
    let (sandbox, mut run) =
        start("", &format!("ask 1; answer 1 one; row '{compaction}'; row '{call}'; until_file go"));
    let expected = json!({ "used": 150_000, "limit": 200_000, "compactions": 1 });
    sandbox.report_when("the context", |run| run["agents"][0]["context"] == expected);
    let served = sandbox.serve("");
    assert_eq!([served.metric("context_used_ratio"), served.metric("compactions_total")], [0.75, 1.0]);
    sandbox.write("go", "");
    finish(&mut run);
}

#[test]
fn the_incident_of_a_usage_limit_follows_its_reset() {
    let limit = |reset: u64| {
        let limits = json!({ "status": "rejected", "resetsAt": reset });
        json!({ "type": "assistant", "isApiErrorMessage": true, "quotaLimits": limits, "message": { "content": "spent" } })
    };
    let behaviour =
        format!("row '{}'; until_file moved; row '{}'; until_file go", limit(4_102_444_800), limit(4_133_980_800));
    let (sandbox, mut run) = start("--set breaker.provider_errors=3", &behaviour);
    for (reset, next) in [("2100-01-01", "moved"), ("2101-01-01", "go")] {
        let has_reset = |summaries: &Vec<Value>| summaries.len() == 1 && summaries[0].to_string().contains(reset);
        eventually(reset, || Some(column(&sandbox.json("incidents --all"), "summary")).filter(has_reset));
        sandbox.write(next, "");
    }
    finish(&mut run);
}
