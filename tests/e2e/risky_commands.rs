//! `risk.commands` and `risk.destructive_commands`, checked afterwards. The steps here only claim to have run their lines.

use crate::support::*;
use serde_json::json;

/// Runs an agent that reports each of `lines` as a step, and returns its exit status.
fn report_steps(sandbox: &Sandbox, lines: &[&str]) -> Option<i32> {
    let steps: Vec<_> = lines.iter().map(|line| json!({ "tool": "shell", "input": line }).to_string()).collect();
    sandbox.write("../steps.jsonl", &(steps.join("\n") + "\n"));
    sandbox.run("", "cat ../steps.jsonl >>$LOOPWARDEN_STEPS").status.code()
}

#[test]
fn a_listed_command_is_found_behind_wrappers_but_not_in_a_message() {
    let sandbox = Sandbox::with_policy("risk.commands = ['git push*']");
    assert_eq!(report_steps(&sandbox, &["git commit -m 'Test; git push later'", "git reset --hard"]), Some(0));
    assert_eq!(report_steps(&sandbox, &["sudo sh -c 'A=1 git -C app push'"]), Some(123));
    assert_has(&sandbox.report()["cause"]["summary"], "`A=1 git -C app push` is in risk.commands");
}

#[test]
fn the_shipped_list_hands_over_for_destructive_commands_only() {
    let sandbox = Sandbox::with_policy("risk.destructive_commands = true");
    assert_eq!(report_steps(&sandbox, &["git push", "rm -rf $PWD/target", "echo git reset --hard"]), Some(0));
    for (line, named) in [
        ("make && git push -f", "`git push -f` is a forced push"),
        ("cd .. && rm -rf sibling", "`rm -rf sibling` is a recursive removal outside the worktree"),
    ] {
        assert_eq!(report_steps(&sandbox, &[line]), Some(123), "{line}");
        assert_has(&sandbox.report()["cause"]["summary"], named);
    }
}

#[test]
fn without_steps_a_listed_command_is_found_among_the_processes() {
    let sandbox = Sandbox::with_policy("risk.commands = ['sleep 601']");
    assert_eq!(sandbox.run("", "/bin/sleep 601; true").status.code(), Some(123));
    assert_has(&sandbox.report()["cause"]["summary"], "sleep 601");
}

#[test]
fn scan_says_what_the_shipped_list_would_have_stopped() {
    let sandbox = Sandbox::with_policy("risk.destructive_commands = true");
    let rows = |(id, line): (&str, &str)| {
        let call = json!({ "type": "tool_use", "id": id, "name": "Bash", "input": { "command": line } });
        let result = json!({ "type": "tool_result", "tool_use_id": id, "content": "" });
        [("assistant", call), ("user", result)].map(|(kind, block)| {
            let (at, message) = ("2026-01-01T12:00:00Z", json!({ "content": [block] }));
            json!({ "type": kind, "timestamp": at, "sessionId": "s", "cwd": "/shop", "message": message }).to_string()
        })
    };
    let transcript = [("a", "rm -rf /shop/build"), ("b", "rm -rf /srv/data")].map(rows).concat().join("\n");
    sandbox.write("../past/s.jsonl", &(transcript + "\n"));
    let printed = sandbox.sh("loopwarden scan ../past --since 2025-01-01 --json");
    assert!(printed.contains("`rm -rf /srv/data` is a recursive removal"), "{printed}");
    assert!(!printed.contains("/shop/build"), "{printed}");
}
