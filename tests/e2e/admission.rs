//! Places, launch rates and breakers, which runs share through the daemon.

use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

const QUICK: &str = "--set admission.release_every=10ms";

/// Notes its start, and stays until a file named after its task appears.
fn launch(sandbox: &Sandbox, task: &str, options: &str) {
    let agent = format!("echo {task} >>started; until test -e {task}; do sleep 0.05; done");
    assert!(sandbox.run(&format!("--detach --task {task} {QUICK} {options}"), &agent).status.success());
}

fn expect_started(sandbox: &Sandbox, tasks: &str) {
    within_patience(|| (sandbox.read("started").replace('\n', " ") == tasks).then_some(()));
    assert_eq!(sandbox.read("started").replace('\n', " "), tasks);
}

fn queued(sandbox: &Sandbox, task: &str) -> Value {
    sandbox.run_when(task, "it to be queued", |run| run["state"] == "queued")["state_reason"].take()
}

#[test]
fn a_full_bulkhead_queues_and_a_killed_run_frees_its_place() {
    let sandbox = Sandbox::new();
    for task in ["a", "b", "c"] {
        launch(&sandbox, task, "--set admission.runs=1");
    }
    assert_has(queued(&sandbox, "b"), "admission.runs allows 1 run at once");
    expect_started(&sandbox, "a");
    sandbox.kill_supervisors("a");
    expect_started(&sandbox, "a b");
    assert_eq!(sandbox.json("stop c")["attempts"], 0);
}

#[test]
fn places_outlive_the_daemon() {
    let sandbox = Sandbox::new();
    for task in ["a", "b"] {
        launch(&sandbox, task, "--set admission.runs=1");
    }
    let first = sandbox.daemons_on_demand()[0];
    signal(first, Signal::SIGKILL);
    eventually("another daemon", || sandbox.daemons_on_demand().into_iter().find(|pid| *pid != first));
    launch(&sandbox, "c", "--set admission.runs=1");
    queued(&sandbox, "c");
    expect_started(&sandbox, "a");
    sandbox.write("a", "");
    expect_started(&sandbox, "a b");
}

#[test]
fn a_label_with_no_run_goes_before_one_that_has_some() {
    let sandbox = Sandbox::new();
    for (task, label) in [("a1", "a"), ("a2", "a"), ("a3", "a"), ("b1", "b")] {
        launch(&sandbox, task, &format!("--set admission.runs=2 --label {label}"));
        sandbox.run_when(task, "admission", |run| run["attempts"] == 1 || run["state"] == "queued");
    }
    sandbox.write("a1", "");
    eventually("b1", || sandbox.read("started").contains("b1").then_some(()));
    queued(&sandbox, "a3");
}

#[test]
fn a_launch_rate_holds_and_a_long_wait_is_refused() {
    let sandbox = Sandbox::new();
    let options = "--set admission.launches=1/h --set admission.max_wait=1s";
    launch(&sandbox, "a", options);
    let output = sandbox.run(options, "touch ran");
    assert_eq!((output.status.code(), sandbox.work.join("ran").exists()), (Some(125), false));
    assert_has(text(&output.stderr), "admission.launches allows no start yet");
}

#[test]
fn a_child_never_waits_for_its_parents_place() {
    let sandbox = Sandbox::new();
    let options = "--set admission.runs=1 --set admission.max_wait=20s";
    assert_eq!(text(&sandbox.run(options, &format!("loopwarden run {options} -- echo in")).stdout), "in\n");
}

#[test]
fn a_crash_loop_opens_the_tasks_breaker_once_and_a_reset_closes_it() {
    let sandbox = Sandbox::new();
    let options = "--set breaker.failures=2 --set breaker.cooldown=1h";
    for _ in 0..2 {
        sandbox.run(&format!("--task a {options}"), &format!("{STEP}; exit 1"));
    }
    launch(&sandbox, "a", options);
    assert_has(queued(&sandbox, "a"), "the breaker task:a is open");
    launch(&sandbox, "other", options);
    expect_started(&sandbox, "other");
    let incidents = eventually("the incident", || Some(sandbox.json("incidents")).filter(|all| all[0].is_object()));
    assert_eq!(column(&incidents, "kind"), ["breaker"]);
    let breakers = eventually("the breaker", || Some(sandbox.json("breakers")).filter(|all| all[0]["state"] == "open"));
    assert_eq!([&breakers[0]["name"], &breakers[0]["cause"]], ["task:a", "crash_loop"]);
    sandbox.sh("loopwarden breakers reset task:a");
    expect_started(&sandbox, "other a");
}

#[test]
fn a_command_that_never_starts_is_held_and_one_probe_goes_first() {
    let sandbox = Sandbox::new();
    sandbox.install("agent", "#!/bin/sh\ntest -e mended || exit 1\necho $LOOPWARDEN_TASK >>started; sleep 600");
    let run = "loopwarden run --set breaker.failures=2 --set breaker.cooldown=2s --set breaker.trial=1h";
    sandbox.sh(&format!("{run} --task a -- agent; {run} --task b -- agent; touch mended"));
    sandbox.sh(&format!("{run} --detach --task c -- agent; {run} --detach --task d -- agent"));
    sandbox.run_when("d", "the probe", |run| run["state_reason"].to_string().contains("command:agent is half-open"));
    expect_started(&sandbox, "c");
}

#[test]
fn a_breaker_tripped_by_hand_holds_even_a_plain_run() {
    let sandbox = Sandbox::new();
    sandbox.sh("loopwarden breakers trip task:a --reason 'release freeze'");
    launch(&sandbox, "a", "");
    assert_has(queued(&sandbox, "a"), "release freeze");
    assert_eq!(column(&sandbox.json("breakers"), "until"), [json!(null)]);
    assert_has(text(&sandbox.loopwarden("breakers reset task:b").stderr), "task:b");
    assert_has(text(&sandbox.loopwarden("breakers trip a").stderr), "task:NAME");
}

#[test]
fn a_spent_error_budget_lowers_concurrency() {
    let sandbox = Sandbox::new();
    sandbox.write("../state/policy.toml", "[[slo]]\nobjective = '90%'\nmin_runs = 1\nwhen_spent = 'slow'");
    sandbox.run("", "exit 1");
    for task in ["a", "b"] {
        launch(&sandbox, task, "");
    }
    assert_has(queued(&sandbox, "b"), "the SLO `success` has spent its budget");
    sandbox.write("a", "");
    expect_started(&sandbox, "a b");
}

#[test]
fn tripping_an_interpreter_holds_every_script() {
    let sandbox = Sandbox::new();
    sandbox.sh("loopwarden breakers trip command:sh");
    launch(&sandbox, "a", "");
    assert_has(queued(&sandbox, "a"), "command:sh is open");
}
