//! Signals, deaths and commands that arrive between the phases of a run.

use crate::support::*;
use loopwarden_probes::processes::Entry;
use nix::sys::signal::Signal;
use serde_json::json;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Stdio;

const FAILING_CHECK: &str = "[[verify]]\ncommand = 'false'\n";
/// Leaves a child that holds up the sweep until the file `go` exists, and says when the sweep has begun.
const LEAVES_A_CHILD: &str = r#"sh -c 'trap "echo >../swept" TERM; echo >../child; until test -e ../go; do sleep 0.05; done' &
       until test -e ../child; do sleep 0.05; done"#;

/// While the file `slow` exists, `git status` says so and waits for the file `go`.
fn install_slow_git(sandbox: &Sandbox) {
    let root = sandbox.root().display();
    let wait = format!("echo >{root}/waiting; until test -e {root}/go; do sleep 0.05; done");
    sandbox.before_git(&format!("case $* in *status*) if test -e {root}/slow; then {wait}; fi; esac"));
}

fn wait_for_record(sandbox: &Sandbox, text: &str) {
    let journal = sandbox.journal(&sandbox.report());
    eventually(text, || std::fs::read_to_string(&journal).unwrap().contains(text).then_some(()));
}

#[test]
fn nothing_that_ends_a_run_during_the_sweep_makes_it_a_success() {
    for policy in [FAILING_CHECK, "[scope]\nautonomy = 'draft'\n"] {
        for (end, record) in [
            ("kill -TERM $guard", "signal_received"),
            ("kill -KILL $guard", "supervisor_died"),
            ("kill -KILL $keeper", "supervisor_died"),
            ("loopwarden stop last >/dev/null 2>&1 &", "stop_requested"),
        ] {
            let sandbox = Sandbox::with_policy(&format!("[run]\ngrace = '1m'\n{policy}"));
            let mut run = sandbox.start("", "", LEAVES_A_CHILD);
            sandbox.read("../swept");
            let pids = &sandbox.report()["pids"];
            sandbox.sh(&format!("guard={} keeper={}; {end}", pids["guard"], pids["keeper"]));
            wait_for_record(&sandbox, record);
            sandbox.write("../go", "");
            assert!(!finish(&mut run).success(), "{end}");
            let report = sandbox.report_when("its end", |run| run["state"] == "ended");
            assert!(!["done", "verified"].contains(&report["outcome"].as_str().unwrap()), "{end}: {report:#}");
        }
    }
}

#[test]
fn a_run_with_no_checks_keeps_its_agents_status_when_term_comes_during_the_sweep() {
    let sandbox = Sandbox::with_policy("[run]\ngrace = '1m'");
    let mut run = sandbox.start("", "", LEAVES_A_CHILD);
    sandbox.read("../swept");
    signal(run.id().cast_signed(), Signal::SIGTERM);
    wait_for_record(&sandbox, "signal_received");
    sandbox.write("../go", "");
    assert_eq!((finish(&mut run).code(), &sandbox.report()["outcome"]), (Some(0), &json!("done")));
}

#[test]
fn an_agent_that_answers_term_with_status_0_has_not_passed_its_checks() {
    let sandbox = Sandbox::with_policy(FAILING_CHECK);
    let mut run = sandbox.start("", "trap 'exit 0' TERM", UNTIL_GO);
    signal(run.id().cast_signed(), Signal::SIGTERM);
    assert_eq!(finish(&mut run).signal(), Some(Signal::SIGTERM as i32));
    assert_has(&sandbox.report()["cause"]["summary"], "its work was not checked");
}

#[test]
fn term_between_two_attempts_ends_the_run() {
    let check = "[[verify]]\ncommand = 'touch ../slow; false'";
    let sandbox = Sandbox::with_policy(&format!("[restart]\nretries = 3\nbackoff = '1ms'\n{check}"));
    install_slow_git(&sandbox);
    let mut run = sandbox.start("", "", "test $LOOPWARDEN_ATTEMPT = 1 || exec sleep 600");
    wait_for_record(&sandbox, r#""action":"start_attempt""#);
    signal(run.id().cast_signed(), Signal::SIGTERM);
    wait_for_record(&sandbox, "signal_received");
    sandbox.write("../go", "");
    assert_eq!((finish(&mut run).signal(), &sandbox.report()["attempts"]), (Some(Signal::SIGTERM as i32), &json!(1)));
}

#[test]
fn term_before_the_first_attempt_starts_nothing() {
    let sandbox = Sandbox::with_policy(FAILING_CHECK);
    install_slow_git(&sandbox);
    sandbox.write("../slow", "");
    let mut run = sandbox.supervised("", "touch started").spawn().unwrap();
    sandbox.read("../waiting");
    signal(run.id().cast_signed(), Signal::SIGTERM);
    sandbox.write("../go", "");
    assert_eq!((finish(&mut run).signal(), &sandbox.report()["attempts"]), (Some(Signal::SIGTERM as i32), &json!(0)));
}

#[test]
fn a_hang_up_under_nohup_does_not_end_a_verification() {
    let sandbox = Sandbox::with_policy(&format!("[[verify]]\ncommand = 'echo >checking; {UNTIL_GO}'"));
    let mut run = sandbox.script("trap '' HUP; exec loopwarden run -- true").spawn().unwrap();
    sandbox.read("checking");
    signal(run.id().cast_signed(), Signal::SIGHUP);
    signal(run.id().cast_signed(), Signal::SIGUSR1);
    wait_for_record(&sandbox, "SIGUSR1");
    sandbox.write("go", "");
    assert_eq!((finish(&mut run).code(), &sandbox.report()["outcome"]), (Some(0), &json!("verified")));
}

#[test]
fn a_retry_cancels_the_verification_whose_changes_would_be_excused() {
    let check = "test $LOOPWARDEN_ATTEMPT = 2 || { echo $$ >../check; exec sleep 600; }";
    let sandbox = Sandbox::with_policy(&format!("[scope]\nallow = ['src']\n[[verify]]\ncommand = '{check}'"));
    let agent = "test $LOOPWARDEN_ATTEMPT = 1 || { kill -0 $(cat ../check) && touch ../overlap; touch stray; }";
    sandbox.run("--detach --set escalate.wait=1ms", agent);
    sandbox.pid("../check");
    sandbox.sh("loopwarden retry last");
    let report = sandbox.report_when("its end", |run| run["state"] == "ended");
    assert_eq!((&report["outcome"], sandbox.root().join("overlap").exists()), (&json!("handed_over"), false));
    assert_has(&report["cause"]["summary"], "stray is outside scope.allow");
}

#[test]
fn a_detached_agent_that_job_control_stops_is_an_incident_and_keeps_its_deadline() {
    for stop in ["TTIN", "TTOU", "STOP", "TSTP"] {
        let sandbox = Sandbox::new();
        let agent = format!("kill -{stop} $$; echo >continued; {UNTIL_GO}");
        sandbox.run("--detach", &agent);
        eventually("the incident", || (sandbox.open_kinds() == ["needs_human"]).then_some(()));
        assert_eq!(sandbox.loopwarden("health last").status.code(), Some(1));
        sandbox.sh("loopwarden resume last");
        sandbox.read("continued");
        eventually("the incident to resolve", || sandbox.open_kinds().is_empty().then_some(()));
        sandbox.run("--detach --set run.deadline=1s", &agent);
        sandbox.report_when("the deadline", |run| run["cause"]["kind"] == "deadline");
    }
}

#[test]
fn a_pause_holds_a_run_that_has_no_agent_until_resume() {
    let sandbox = Sandbox::with_policy(&format!(
        "[restart]\nretries = 1\nbackoff = '1ms'\n[[verify]]\ncommand = 'echo >checking; {UNTIL_GO}; false'"
    ));
    let mut run = sandbox.start("", "", "");
    sandbox.read("checking");
    sandbox.sh("loopwarden pause last; touch go");
    let journal = sandbox.journal(&sandbox.report());
    let admissions = || std::fs::read_to_string(&journal).unwrap().matches("turn_came").count();
    eventually("the backoff to end", || (admissions() == 2).then_some(()));
    let report = sandbox.report();
    assert_eq!((&report["state"], &report["attempts"]), (&json!("paused"), &json!(1)));
    sandbox.sh("loopwarden resume last");
    assert_eq!((finish(&mut run).code(), &sandbox.report()["attempts"]), (Some(123), &json!(2)));
}

/// `KILLED_RUNS` sets the number of runs.
#[test]
fn no_kill_at_any_moment_gives_a_good_outcome_without_verification() {
    let runs = std::env::var("KILLED_RUNS").map_or(12, |count| count.parse().unwrap());
    let mut outcomes = std::collections::BTreeMap::<String, u32>::new();
    for seed in 0..runs {
        let mut random = fastrand::Rng::with_seed(seed);
        let check = "[[verify]]\ncommand = 'sleep 0.1; test $LOOPWARDEN_ATTEMPT = 2 && touch ../passed'";
        let sandbox =
            Sandbox::with_policy(&format!("[run]\ngrace = '300ms'\n[restart]\nretries = 1\nbackoff = '50ms'\n{check}"));
        let agent = "echo $PPID >../keeper; echo work >>tracked.txt; (trap '' TERM; sleep 600) & sleep 0.1";
        let mut run = sandbox.supervised("", agent).process_group(0).stderr(Stdio::null()).spawn().unwrap();
        let keeper = Entry::read(sandbox.pid("../keeper"));
        // The delay chooses the moment of the kill, and no result depends on its length.
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..2200)));
        let guard = run.id().cast_signed();
        let target = random.choice([
            guard,
            -guard,
            keeper.and_then(|keeper| Entry::find(keeper.id)).map_or(guard, |keeper| keeper.id.pid),
        ]);
        let sent = random.choice([Signal::SIGTERM, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGINT, Signal::SIGKILL]);
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(target.unwrap()), sent);
        let status = finish(&mut run);
        let report = sandbox.report_when("its end", |run| run["state"] == "ended");
        let outcome = report["outcome"].as_str().unwrap();
        let is_good = status.success() || ["done", "verified"].contains(&outcome);
        assert!(!is_good || outcome == "verified" && sandbox.root().join("passed").exists(), "seed {seed}: {report:#}");
        *outcomes.entry(outcome.to_owned()).or_default() += 1;
    }
    println!("{outcomes:?}");
}

#[test]
fn an_agent_stopped_in_a_run_with_no_terminal_keeps_its_deadline() {
    let sandbox = Sandbox::new();
    let mut run =
        sandbox.script("exec setsid -w loopwarden run --set run.deadline=1s -- sh -c 'kill -STOP $$'").spawn().unwrap();
    assert_eq!(finish(&mut run).code(), Some(124));
    assert_eq!(column(&sandbox.report()["incidents"], "kind"), ["needs_human", "deadline"]);
}

#[test]
fn a_retry_that_the_run_could_not_carry_out_leaves_its_verification_alone() {
    let sandbox = Sandbox::with_policy(&format!("[[verify]]\ncommand = 'echo >checking; {UNTIL_GO}'"));
    let mut run = sandbox.start("", "", "");
    sandbox.read("checking");
    assert_has(text(&sandbox.loopwarden("retry last").stderr), "cannot start its agent again");
    sandbox.write("go", "");
    assert!(finish(&mut run).success());
}
