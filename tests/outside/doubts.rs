//! The real Claude Code ends well without having done its task.

use crate::agents::{Cli, sandbox};
use crate::pane::Pane;
use crate::provider::{Provider, Turn, shell};
use crate::support::web::Receiver;
use crate::support::*;
use serde_json::{Value, json};

const QUESTION: Turn = Turn::Say("I cannot proceed: which of the two designs do you want?");

/// A green repository whose policy pages this receiver.
fn green(pager: &Receiver) -> Sandbox {
    let sandbox = sandbox();
    let policy = format!("verify = [{{ command = 'true' }}]\nnotify = [{{ kind = 'webhook', url = '{}' }}]", pager.url);
    sandbox.write("../state/policy.toml", policy);
    sandbox
}

fn overnight() -> String {
    format!("loopwarden run {OVERNIGHT} --set stall.patience.person=1s --")
}

#[track_caller]
fn assert_doubted(sandbox: &Sandbox, kind: &str) -> Value {
    let (run, report) = (sandbox.report(), sandbox.json("report"));
    assert!(column(&run["doubts"], "kind").contains(&json!(kind)), "{run:#}");
    assert_eq!((column(&report["decisions"], "run"), &report["delivered"]), (vec![run["id"].clone()], &json!([])));
    run
}

#[test]
fn a_denied_edit_is_handed_over_with_a_page() {
    let pager = Receiver::start();
    let sandbox = green(&pager);
    let edit = Turn::Tool("Write", json!({ "file_path": sandbox.work.join("keys.py"), "content": "KEYS = []" }));
    let provider = Provider::start([edit, Turn::Say("I need permission to edit keys.py")]);
    let output = sandbox.script(&Cli::Claude.headless(&overnight(), &provider)).output().unwrap();
    let run = assert_doubted(&sandbox, "tools_denied");
    assert_eq!((output.status.code(), &run["attempts"]), (Some(123), &json!(1)));
    assert_eq!(pager.first().json()["incident"]["kind"], "doubt");
}

#[test]
fn by_default_a_question_is_only_reported() {
    let pager = Receiver::start();
    let sandbox = green(&pager);
    let provider = Provider::start([QUESTION]);
    // The log is in the worktree, and is no work of the agent's.
    sandbox.sh(&format!("{} | tee night.log", Cli::Claude.headless("loopwarden run --", &provider)));
    let run = assert_doubted(&sandbox, "question");
    assert_eq!((&run["outcome"], &run["incidents"]), (&json!("verified"), &json!([])));
}

#[test]
fn an_interface_that_sits_at_its_question_pages_and_takes_the_reply() {
    let pager = Receiver::start();
    let sandbox = green(&pager);
    let provider = Provider::start([QUESTION, shell("touch first"), Turn::Say("Done. Want me to commit it?")]);
    let pane = Pane::open(&sandbox, "one", &Cli::Claude.interactive(&overnight(), &provider));
    pane.submit(Cli::Claude);
    assert_eq!(pager.first().json()["incident"]["kind"], "doubt");
    assert_doubted(&sandbox, "question");
    sandbox.sh("loopwarden reply last 'the first'");
    let run =
        sandbox.report_when("the work", |run| run["verifications"][0]["passed"] == true && run["state"] == "idle");
    assert_eq!((&run["doubts"], &sandbox.json("report")["decisions"]), (&json!([]), &json!([])));
}

#[test]
fn a_background_sub_agent_is_unfinished_only_if_it_is_cut_off() {
    let delegated = |turn| Turn::Delegated(Box::new(turn));
    for (script, ceiling_ms, doubts) in [
        (vec![delegated(Turn::Hang)], 500, vec!["unfinished"]),
        // It ends during its parent's turn, and then after that turn.
        (
            vec![delegated(shell("touch ../ended")), shell("until test -e ../ended; do sleep 0.1; done; sleep 1")],
            60_000,
            vec![],
        ),
        (vec![delegated(shell("sleep 1"))], 60_000, vec![]),
    ] {
        let sandbox = sandbox();
        let delegation =
            Turn::Tool("Agent", json!({ "description": "port", "prompt": "help", "run_in_background": true }));
        let provider = Provider::start([delegation].into_iter().chain(script));
        let command = Cli::Claude.headless("loopwarden run --", &provider);
        sandbox.sh(&format!("CLAUDE_CODE_PRINT_BG_WAIT_CEILING_MS={ceiling_ms} {command}"));
        assert_eq!(column(&sandbox.report()["doubts"], "kind"), doubts);
        assert_eq!(sandbox.json("report")["delivered"] == json!([]), !doubts.is_empty());
    }
}

#[test]
fn a_sub_agent_of_opencode_that_ended_at_a_refusal_is_not_unfinished() {
    let sandbox = sandbox();
    let provider = Provider::start([
        Turn::Tool("task", json!({ "description": "look", "prompt": "help", "subagent_type": "general" })),
        Turn::Delegated(Turn::Tool("read", json!({ "filePath": "/etc/hostname" })).into()),
        shell("touch built"),
    ]);
    sandbox.sh(&Cli::OpenCode.headless("loopwarden run --", &provider));
    assert_has(sandbox.sh("loopwarden steps last"), "The user rejected permission");
    assert_eq!(sandbox.report()["doubts"], json!([]));
}
