//! What the real CLIs say when they fail, and what they draw.

use crate::agents::{Cli, sandbox};
use crate::pane::Pane;
use crate::provider::{Provider, Turn, shell};
use crate::support::web::Receiver;
use crate::support::*;
use serde_json::json;

#[test]
fn a_truncated_claude_json_is_named() {
    let sandbox = sandbox();
    sandbox.write("../home/.claude.json", r#"{"hasCompletedOnb"#);
    sandbox.script(&Cli::Claude.headless("loopwarden run --", &Provider::start([]))).output().unwrap();
    assert_has(&sandbox.report()["cause"]["summary"], "/.claude.json");
    assert_has(&sandbox.json("report")["backlog"][0]["cause"], "/.claude.json");
}

#[test]
fn a_refusal_by_the_provider_is_quoted() {
    let (sandbox, provider) = (sandbox(), Provider::start(vec![Turn::Fail(400); 99]));
    sandbox.script(&Cli::Claude.headless("loopwarden run --", &provider)).output().unwrap();
    assert_has(&sandbox.report()["cause"]["summary"], "scripted failure 400");
}

#[test]
fn a_codex_that_fails_each_attempt_is_one_agent_with_its_own_status() {
    let attempt = |number| [shell(format!("touch {number}")), Turn::Fail(400)];
    let (sandbox, provider) = (sandbox(), Provider::start((1..=3).flat_map(attempt)));
    let wrapper = "loopwarden run --set restart.retries=2 --set restart.backoff=10ms --";
    assert_eq!(sandbox.script(&Cli::Codex.headless(wrapper, &provider)).output().unwrap().status.code(), Some(123));
    let report = sandbox.report();
    assert_eq!((column(&report["agents"], "name"), &report["attempts"]), (vec![json!("codex")], &json!(3)));
    let cause = sandbox.json("report")["backlog"][0]["cause"].take();
    assert_has(&cause, "codex exited with status 1: ");
    assert_has(&cause, "scripted failure 400");
}

#[test]
fn a_session_that_is_killed_in_a_tool_call_pages_and_its_pane_was_named() {
    let (sandbox, pager) = (sandbox(), Receiver::start());
    let provider = Provider::start([shell("echo >started; tail -f /dev/null")]);
    sandbox.write("../state/policy.toml", format!("[[notify]]\nkind = 'webhook'\nurl = '{}'", pager.url));
    // Under a script, only the agent gets the kernel's SIGHUP.
    sandbox.write(
        "../night.sh",
        format!("{} -- begin; echo over", Cli::Claude.interactive("loopwarden run --", &provider)),
    );
    sandbox.sh("tmux -f /dev/null new-session -d -s night -x 120 -y 40 'sh ../night.sh'");
    sandbox.read("started");
    sandbox.report_when("the call", |run| run["state"] == "waiting_on_tool" && run["pane"]["name"] == "night:0.0");
    assert_has(text(&sandbox.loopwarden("attach last").stderr), "attach -t %0");
    assert_has(sandbox.sh("loopwarden steps last"), "running");
    sandbox.sh("tmux kill-session -t night");
    assert_has(text(&pager.first().body), "terminal was closed");
    sandbox.json("wait last");
    assert_has(&sandbox.json("report")["died"][0]["cause"]["summary"], "tail -f /dev/null");
}

#[test]
fn the_log_of_an_interface_reads_as_its_screen_did() {
    let (sandbox, provider) = (sandbox(), Provider::start([Turn::Say("These words have spaces.")]));
    sandbox.sh(&format!("{} -- begin", Cli::Claude.asking("loopwarden run --detach --", &provider)));
    let log =
        eventually("the answer", || Some(sandbox.sh("loopwarden logs last")).filter(|log| log.contains("spaces.")));
    assert_has(&log, "These words have spaces.");
    assert_has(&log, "manual mode on");
}

#[test]
fn the_last_message_is_shown_and_is_sent_only_as_content() {
    let (sandbox, provider) = (sandbox(), Provider::start([Turn::Say("I moved the keys.")]));
    let pagers = [Receiver::start(), Receiver::start()];
    let block = |pager: &Receiver, content| {
        format!("[[notify]]\nkind = 'webhook'\nurl = '{}'\ncontent = {content}\n", pager.url)
    };
    let policy = ["verify = [{ command = 'false' }]\n", &block(&pagers[0], true), &block(&pagers[1], false)].concat();
    sandbox.write("../state/policy.toml", policy);
    sandbox.script(&Cli::Claude.headless("loopwarden run --", &provider)).output().unwrap();
    for view in ["show last", "report", "report --json"] {
        assert_has(sandbox.sh(&format!("loopwarden {view}")), "I moved the keys.");
    }
    let [with_content, without] = pagers.map(|pager| pager.first());
    assert_has(&with_content.json()["text"], "Last message: I moved the keys.");
    assert!(!text(&without.body).contains("moved the keys"));
}

#[test]
fn in_tmux_a_reason_is_read_from_the_pane_and_attach_fills_the_scrollback() {
    let sandbox = sandbox();
    sandbox.run("--detach --task counting", "seq 100; sleep 600");
    eventually("the output", || sandbox.sh("loopwarden logs counting").ends_with("100").then_some(()));
    let pane = Pane::open(&sandbox, "day", "loopwarden run --task typo -- sh -c claud; loopwarden attach counting");
    pane.expect("99\n100");
    assert_has(&sandbox.json("show typo")["cause"]["summary"], "claud: ");
    let history = || sandbox.sh("tmux capture-pane -p -S - -t day: | grep -x '[0-9][0-9]*'");
    eventually("each row to be there once", || (history() == sandbox.sh("seq 100")).then_some(()));
}
