//! The record says why a run ended, and who ended it.

use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::json;
use std::os::unix::process::ExitStatusExt;

#[test]
fn a_launchers_timeout_is_named() {
    let sandbox = Sandbox::new();
    for target in ["", "-"] {
        let mut run = sandbox.start("", "", "exec sleep 600");
        let mut killer =
            sandbox.script(&format!("kill -TERM {target}{}; sleep 600; : the-orchestrator", run.id())).spawn().unwrap();
        assert_eq!(finish(&mut run).signal(), Some(15));
        let report = sandbox.report();
        assert_eq!((&report["outcome"], &report["cause"]["kind"]), (&json!("stopped"), &json!("signalled")));
        assert_has(&report["cause"]["summary"], &format!("SIGTERM from pid {}", killer.id()));
        assert_has(&report["signals"][0]["sender"]["command"], "the-orchestrator");
        killer.kill().and_then(|()| killer.wait()).unwrap();
    }
}

#[test]
fn promise_honest() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.start("", "trap 'exit 0' TERM", "sleep 600 & wait");
    assert_eq!(sandbox.report()["usage"], json!(null));
    signal(run.id().cast_signed(), Signal::SIGTERM);
    assert_eq!(finish(&mut run).code(), Some(0));
    assert_eq!(sandbox.report()["outcome"], "stopped");
    sandbox.run("", "true");
    assert_eq!(sandbox.report()["outcome"], "done");
}

#[test]
fn a_crash_is_told_from_a_failure() {
    let sandbox = Sandbox::new();
    for (agent, kind) in
        [("exit 3", "exited"), ("ulimit -c 0; kill -SEGV $$", "crashed"), ("kill -KILL $$", "signalled")]
    {
        sandbox.run("", agent);
        assert_eq!(
            (&sandbox.report()["outcome"], &sandbox.report()["cause"]["kind"]),
            (&json!("failed"), &json!(kind))
        );
    }
}

#[test]
fn the_deadline_stops_a_run() {
    let sandbox = Sandbox::new();
    let output = sandbox.run("--set run.deadline=200ms", "sleep 600");
    assert_eq!(output.status.code(), Some(124));
    assert_has(text(&output.stderr), "reached its deadline of 200ms");
    assert_eq!(sandbox.report()["cause"]["kind"], "deadline");
    sandbox.assert_nothing_left();
}

#[test]
fn a_reader_that_never_reads_does_not_keep_a_stopped_run_alive() {
    let sandbox = Sandbox::new();
    let mut run =
        sandbox.supervised("--set run.deadline=300ms", "yes").stdout(std::process::Stdio::piped()).spawn().unwrap();
    assert_eq!(finish(&mut run).code(), Some(124));
}

#[test]
fn a_run_that_loses_guard_and_keeper_is_closed_by_the_next_command() {
    let sandbox = Sandbox::with_repository();
    let mut run = sandbox.start("--task night", "echo work >new.txt", "exec sleep 600");
    let pids = sandbox.kill_supervisors("night");
    finish(&mut run);
    let report = sandbox.json("wait night");
    assert_eq!(report["outcome"], "lost");
    assert_eq!(column(&report["spared"], "pid"), [pids["agent"].clone()]);
    assert_eq!(sandbox.sh(&format!("git show {}:new.txt", report["checkpoint"])), "work");
    assert!(sandbox.run("--task night", "true").status.success());
}

#[test]
fn a_guard_that_takes_over_records_each_commit_once() {
    let sandbox = Sandbox::with_repository();
    let agent = format!("{UNTIL_GO}; commit two --allow-empty; echo >made; exec sleep 600");
    let mut run = sandbox.start("--set trace.mode=off", &format!("commit one --allow-empty; {STEP}"), &agent);
    let report = sandbox.report_when("the first commit", |run| run["committed"][0].is_object());
    freeze(number(&report["pids"]["keeper"]));
    sandbox.write("go", "");
    sandbox.read("made");
    signal(number(&report["pids"]["keeper"]), Signal::SIGKILL);
    finish(&mut run);
    assert_eq!(column(&sandbox.report()["committed"], "subject"), ["one", "two"]);
}
