//! `steps`, `logs`, and the scrollback of `attach`.

use crate::support::terminal::Terminal;
use crate::support::*;
use serde_json::json;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

#[test]
fn steps_are_listed_with_their_times_and_failures_as_they_come() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.start("", STEP, &format!("{UNTIL_GO}; {FAILED_STEP}"));
    let mut follower = sandbox.script("loopwarden steps last --follow").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_has(lines.next().unwrap(), "500ms  ok       agent  shell ls");
    sandbox.write("go", "");
    assert_has(lines.next().unwrap(), "failed   agent  shell make → no rule");
    assert!(lines.next().is_none() && finish(&mut follower).success() && finish(&mut run).success());
    let mut steps = sandbox.json("steps last");
    assert!(steps[0]["at"].take().as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
    let first = json!({ "at": null, "attempt": 1, "agent": "agent", "tool": "shell", "input": "ls", "output": "a.rs", "failed": false, "duration_ms": 500 });
    assert_eq!((&steps[0], &steps[1]["failed"]), (&first, &json!(true)));
    assert_eq!(sandbox.sh("loopwarden steps last --follow --json").lines().count(), 2);
}

#[test]
fn logs_show_a_progress_bars_last_state_and_a_screens_words() {
    let sandbox = Sandbox::new();
    sandbox.run("", r"printf 'get 10%%\rget 55%%\rget 100%%\nend\n'");
    assert_eq!(sandbox.sh("loopwarden logs last"), "get 100%\nend");
    sandbox.run("--pty", r"printf '\033[?1049h\033[2;1Hmanual\033[2;8Hmode\033[1;1Htitle\033[?1049l'");
    assert_eq!(sandbox.json("logs last")["output"], "title\nmanual mode\n");
}

#[test]
fn attach_gives_what_has_scrolled_off_the_screen() {
    let sandbox = Sandbox::new();
    sandbox.run("--detach", "seq -f 'row-%g.' 200; sleep 600");
    eventually("the output", || sandbox.sh("loopwarden logs last").ends_with("row-200.").then_some(()));
    let shown = Terminal::running(&sandbox, &[BINARY, "attach", "last"]).expect("row-200.");
    assert!(shown.starts_with("row-1.\r\nrow-2.\r\n"), "{shown:?}");
}

#[test]
fn the_report_names_the_runs_trace() {
    let sandbox = Sandbox::new();
    let given = text(&sandbox.run("", "echo $TRACEPARENT").stdout);
    assert_eq!(sandbox.json("ps --all")[0]["trace_id"].as_str(), given.split('-').nth(1));
}
