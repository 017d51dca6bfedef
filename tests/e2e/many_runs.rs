//! `stop`, `pause`, `resume`, `retry` and `ps` on several runs.

use crate::support::*;

/// The runs `a` and `b` with the label `shop`, and `c` with none.
fn fleet() -> Sandbox {
    let sandbox = Sandbox::new();
    for options in ["a --label shop", "b --label shop", "c"] {
        sandbox.sh(&format!("loopwarden run --detach --task {options} -- sleep 600"));
    }
    sandbox
}

fn tasks(sandbox: &Sandbox, filters: &str) -> String {
    let mut tasks: Vec<_> =
        column(&sandbox.json(&format!("ps {filters}")), "task").iter().map(ToString::to_string).collect();
    tasks.sort();
    tasks.concat().replace('"', "")
}

#[test]
fn a_label_or_several_names_choose_the_runs() {
    let sandbox = fleet();
    assert_eq!([tasks(&sandbox, "--label shop"), tasks(&sandbox, "--agent claude")], ["ab", ""]);
    assert_has(text(&sandbox.loopwarden("ps --state asleep").stderr), "expected one of");
    sandbox.sh("loopwarden pause a c");
    assert_eq!(tasks(&sandbox, "--state paused"), "ac");
    sandbox.sh("loopwarden resume --label shop");
    assert_eq!(tasks(&sandbox, "--state paused"), "c");

    assert_has(text(&sandbox.loopwarden("stop a nobody").stderr), "no task or run is called `nobody`");
    assert_eq!(tasks(&sandbox, ""), "abc");
    assert_eq!(column(&sandbox.json("stop --label shop"), "task"), ["a", "b"]);
    assert_eq!([tasks(&sandbox, ""), tasks(&sandbox, "--state stopped")], ["c", "ab"]);

    let output = sandbox.loopwarden("retry c a go-on");
    assert_eq!(output.status.code(), Some(1));
    assert_has(text(&output.stderr), "c: run");
    assert_has(sandbox.sh("cat ../state/runs/*/feedback.txt"), "go-on");
    sandbox.sh("loopwarden run --task done -- true; loopwarden retry --all");
    assert_eq!(tasks(&sandbox, ""), "abc");
    sandbox.sh("loopwarden stop --all");
    assert_eq!(tasks(&sandbox, ""), "");
}

#[test]
fn pausing_all_holds_new_runs_until_all_are_resumed() {
    let sandbox = fleet();
    sandbox.sh("loopwarden pause --all");
    sandbox.sh("loopwarden run --detach --task d -- touch d; loopwarden run --detach --task e -- touch e");
    assert_eq!([tasks(&sandbox, "--state paused"), tasks(&sandbox, "--state queued")], ["abc", "de"]);
    assert_has(&sandbox.json("show d")["state_reason"], "resume --all");
    sandbox.sh("set -e; loopwarden pause --all; loopwarden stop e; loopwarden resume a; test ! -e d; loopwarden resume --all; loopwarden wait d");
    assert_eq!([sandbox.sh("ls"), tasks(&sandbox, "--state paused")], ["d", ""]);
}

#[test]
fn pausing_all_holds_a_run_that_was_queued_before() {
    let sandbox = Sandbox::new();
    sandbox.sh(
        "set -e; loopwarden breakers trip task:a; loopwarden run --detach --task a -- touch a; loopwarden pause --all",
    );
    sandbox.sh("loopwarden breakers reset task:a");
    eventually("the pause to hold it", || {
        sandbox.sh("cat ../state/runs/*/journal.jsonl").contains("all runs are paused").then_some(())
    });
    sandbox.sh("set -e; test ! -e a; loopwarden resume --all; loopwarden wait a; test -e a");
}
