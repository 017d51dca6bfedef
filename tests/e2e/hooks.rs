//! Hooks, called by a stand-in for Claude Code. `tests/outside/hooks.rs` has the real CLIs.

use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::json;
use std::process::Child;

/// Calls the hook that `--settings` names with each event in `~/events`, and keeps what it printed.
const STAND_IN: &str = r#"#!/bin/sh
echo "$@" >~/arguments
case $1 in --settings=*) hook=$(sed 's/.*"command":"\([^"]*\)".*/\1/' "${1#*=}") ;; *) exit ;; esac
for event in ~/events/*; do sh -c "$hook" <"$event" >>~/printed; echo >>~/printed; done"#;

fn start(sandbox: &Sandbox, calls: &[(&str, &str)]) -> Child {
    sandbox.install("claude", STAND_IN);
    for (number, (tool, subject)) in calls.iter().enumerate() {
        let input = json!({ "command": subject, "file_path": subject });
        let event =
            json!({ "hook_event_name": "PreToolUse", "cwd": sandbox.work, "tool_name": tool, "tool_input": input });
        sandbox.write(&format!("../home/events/{number}"), event.to_string());
    }
    sandbox.script("loopwarden run -- claude -p go 2>../errors").spawn().unwrap()
}

/// For each call, whether it was refused.
fn refusals(sandbox: &Sandbox) -> Vec<bool> {
    let printed = std::fs::read_to_string(sandbox.root().join("home/printed")).unwrap();
    printed.lines().map(|line| line.contains(r#""permissionDecision":"deny""#)).collect()
}

#[test]
fn hooks_are_attached_only_where_policy_has_a_use_for_them() {
    let rule = "risk.commands = ['halt']";
    for (policy, is_hooked) in
        [("", false), (rule, true), ("stall.hint = 5", true), (&format!("{rule}\nhooks.enabled = false"), false)]
    {
        let sandbox = Sandbox::with_policy(policy);
        assert!(finish(&mut start(&sandbox, &[("Bash", "ls")])).success());
        assert_eq!(sandbox.read("../home/arguments") != "-p go", is_hooked, "{policy}");
        assert_eq!(sandbox.report()["hooks"]["is_attached"] == true, is_hooked, "{policy}");
        assert!(!sandbox.journal(&sandbox.report()).with_file_name("hooks").exists());
    }
}

#[test]
fn an_edit_is_judged_by_where_its_path_leads() {
    let sandbox = Sandbox::with_policy("scope.allow = ['src']\nrisk.paths = ['.env']");
    sandbox.sh("mkdir src; ln -s .. src/up; printf 'build\n.env\n' >.git/info/exclude");
    let paths = ["src/new/a.rs", "build/out", "/tmp/notes", "src/../b.rs", "src/up/c.rs", ".env"];
    assert_eq!(finish(&mut start(&sandbox, &paths.map(|path| ("Write", path)))).code(), Some(123));
    assert_eq!(refusals(&sandbox), [false, false, false, true, true, true]);
    assert_has(&sandbox.report()["cause"]["summary"], "the file .env is in risk.paths");
}

#[test]
fn a_held_call_that_nobody_answers_is_refused_and_the_run_goes_on() {
    let sandbox = Sandbox::with_policy("risk.ask = ['deploy*']\nrisk.ask_timeout = '1s'");
    assert!(finish(&mut start(&sandbox, &[("Bash", "deploy now"), ("Bash", "ls")])).success());
    assert_eq!(refusals(&sandbox), [true, false]);
    assert_has(sandbox.read("../errors"), "loopwarden approve");
    let incident = sandbox.json("incidents --all")[0]["id"].take();
    assert_has(text(&sandbox.loopwarden(&format!("approve {}", incident.as_str().unwrap())).stderr), "no longer waits");
    assert_eq!(sandbox.report()["review"], json!(null));
}

#[test]
fn a_held_call_is_not_let_through_by_a_keeper_that_hangs() {
    // While the start is traced, a stopped keeper stops the agent too.
    let sandbox = Sandbox::with_policy("risk.ask = ['deploy*']\nrisk.ask_timeout = '3s'\ntrace.mode = 'off'");
    let mut run = start(&sandbox, &[("Bash", "deploy now")]);
    assert_has(sandbox.read("../errors"), "waits");
    let keeper = number(&sandbox.report()["pids"]["keeper"]);
    freeze(keeper);
    assert_has(sandbox.read("../home/printed"), "nobody approved it");
    signal(keeper, Signal::SIGCONT);
    finish(&mut run);
}

#[test]
fn a_held_call_is_paged_with_its_command_and_answered_through_the_api() {
    let notifier = "[[notify]]\nkind = 'command'\ncontent = true\ncommand = 'cat >>$HOME/paged; echo >>$HOME/paged'";
    let sandbox = Sandbox::with_policy(&format!("risk.ask = ['deploy*']\n{notifier}"));
    let served = sandbox.serve("");
    let secret = format!("deploy --token ghp_{}", "a1B2".repeat(9));
    let mut run = start(&sandbox, &[("Bash", &secret), ("Bash", "deploy again")]);
    let (first, request) = sandbox.request("deploy --token");
    assert_eq!(sandbox.json("incidents")[0]["request"], request);
    let paged = sandbox.read("../home/paged");
    assert!(paged.contains("| deploy --token") && paged.contains(&format!("loopwarden approve {first}")), "{paged}");
    assert!(!paged.contains("a1B2") && !sandbox.sh("cat ../state/runs/*/journal.jsonl").contains("a1B2"));

    let post = |incident: &str, verb: &str, body: &str| {
        let url = format!("{}/api/v1/incidents/{incident}/{verb}", served.url);
        web::client().post(url).header("authorization", &served.token).send(body).unwrap().status().as_u16()
    };
    assert_eq!(post(&first, "approve", ""), 200);
    let (second, _) = sandbox.request("deploy again");
    assert_eq!(post(&first, "approve", ""), 409);
    assert_eq!(post(&second, "reject", r#"{"text":"not twice"}"#), 200);
    assert!(finish(&mut run).success());
    assert_eq!(refusals(&sandbox), [false, true]);
    assert_has(sandbox.read("../home/printed"), "not twice");
}

#[test]
fn without_hooks_a_command_that_needed_approval_hands_the_run_over() {
    let sandbox = Sandbox::with_policy("risk.ask = ['ls']");
    let output = sandbox.run("", STEP);
    assert_eq!(output.status.code(), Some(123));
    assert_has(text(&output.stderr), "no command in risk.ask can be held");
    assert_has(sandbox.sh("loopwarden show last"), "rules are checked only afterwards");
}

#[test]
fn a_hook_whose_run_is_gone_prints_nothing_and_succeeds() {
    let output = Sandbox::new().script("echo '{}' | loopwarden hook /nowhere").output().unwrap();
    assert_eq!(
        (output.status.code(), text(&output.stdout), text(&output.stderr)),
        (Some(0), String::new(), String::new())
    );
}
