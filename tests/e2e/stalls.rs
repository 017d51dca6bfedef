//! A loop is caught, and work is not.

use crate::support::*;
use loopwarden_probes::processes::is_portable;

/// Defines `step INPUT OUTPUT [AGENT]`, and `loop [AGENT]`, which fails in the same way until `go` exists.
pub const STEPS: &str = r#"
    step() { printf '{"tool":"sh","input":"%s","output":"%s","agent":"%s","pid":%s}\n' "$1" "$2" "${3:-main}" $$ >>"$LOOPWARDEN_STEPS"; }
    loop() { until test -e go; do step make '[exit 2] no rule to make target' $1; sleep 0.02; done; }
"#;

#[test]
fn a_loop_is_stopped_with_its_steps_quoted() {
    let sandbox = Sandbox::new();
    let output = sandbox.run("--set stall.action=stop", &format!("{STEPS} loop"));
    assert_eq!(output.status.code(), Some(124));
    assert_eq!(sandbox.report()["cause"]["kind"], "stall");
    assert_has(text(&output.stderr), "`make` → `[exit 2] no rule to make target`");
}

#[test]
fn a_stall_that_goes_on_is_reported_once() {
    let sandbox = Sandbox::new();
    let run = sandbox.supervised("", &format!("{STEPS} loop")).stderr(std::process::Stdio::piped()).spawn().unwrap();
    sandbox.report_when("many steps", |run| run["state"] == "stalled" && run["agents"][0]["steps"].as_u64() > Some(40));
    sandbox.write("go", "");
    let output = run.wait_with_output().unwrap();
    assert!(output.status.success());
    assert_eq!(text(&output.stderr).lines().count(), 1);
    assert_eq!(column(&sandbox.report()["incidents"], "kind"), ["stall"]);
}

#[test]
fn promise_healthy_work_lives() {
    let sandbox = Sandbox::new();
    let output =
        sandbox.run(OVERNIGHT, &format!("{STEPS} for i in $(seq 60); do step 'cargo test' \"$i passed\"; done"));
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), String::new()));
    assert_eq!(sandbox.report()["agents"][0]["steps"], 60);
}

#[test]
fn one_looping_process_among_healthy_ones_is_stopped_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("looper.sh", format!("{STEPS} sleep 600 & echo $! >tool; loop looper"));
    sandbox.write(
        "worker.sh",
        format!("{STEPS} until test -e go; do i=$((i+1)); step read \"page $i\" worker; sleep 0.05; done"),
    );
    let mut run =
        sandbox.start("--set stall.action=stop", "sh worker.sh & echo $! >worker", "sh looper.sh; echo >ended; wait");
    sandbox.read("ended");
    eventually("its tool to end", || (!is_alive(sandbox.pid("tool"))).then_some(()));
    assert!(is_alive(sandbox.pid("worker")));
    sandbox.write("go", "");
    assert!(finish(&mut run).success());
    assert_has(&sandbox.report()["stopped"][0]["summary"], "looper stalled");
}

#[test]
fn a_bad_line_is_named_and_the_rest_is_read() {
    let sandbox = Sandbox::new();
    let lines = "\u{feff}{\"tool\":\"a\",\"output\":\"1\"}\r\n\n{\"tool\": oops}\n{\"input\":\"x\"}\n{\"tool\":\"b\",\"input\":{\"n\":2}}";
    sandbox.write("steps.jsonl", lines);
    assert!(sandbox.run("", "cat steps.jsonl >>$LOOPWARDEN_STEPS").status.success());
    let report = sandbox.report();
    assert_eq!(report["agents"][0]["steps"], 2);
    let spots = report["blind_spots"].as_array().unwrap();
    // The portable back end first says that it cannot trace.
    let [third, fourth] = &spots[usize::from(is_portable())..] else { panic!("{spots:?}") };
    assert_has(third, "line 3 of LOOPWARDEN_STEPS");
    assert_has(fourth, "line 4 of LOOPWARDEN_STEPS was skipped: a step needs `tool`");
    let replayed = sandbox.loopwarden("replay --steps steps.jsonl");
    assert_eq!(replayed.status.code(), Some(1));
    assert_has(text(&replayed.stderr), "steps.jsonl: line 3: ");
}

#[test]
fn a_shell_loop_that_gets_nowhere_is_a_stall_of_the_task() {
    let sandbox = Sandbox::with_repository();
    let count_runs = |agent: &str| {
        sandbox.sh(&format!("n=0; while [ $n -lt 9 ] && loopwarden run --task t {OVERNIGHT} -- sh -c '{agent}' >/dev/null; do n=$((n+1)); export n; done; echo $n"))
    };
    assert_eq!(count_runs("echo item $n"), "9");
    assert_eq!(count_runs("echo $n >>tracked.txt"), "9");
    assert_eq!(count_runs("date; echo nothing to do"), "6");
    let report = sandbox.report();
    assert_eq!((&report["cause"]["kind"], &report["attempts"]), (&"stall".into(), &0.into()));
    assert_eq!(count_runs("date; echo nothing to do"), "0");
    sandbox.write("tracked.txt", "a fix");
    assert_eq!(count_runs("date; echo nothing to do"), "6");
}

#[test]
fn equal_answers_are_work_while_the_files_change() {
    let sandbox = Sandbox::with_repository();
    let batch =
        format!("{STEPS} for i in $(seq 25); do echo $i >>rows.txt; step migrate 'one batch done'; sleep 0.1; done");
    assert!(sandbox.run(OVERNIGHT, &batch).status.success());
    let idle = format!(
        "{STEPS} echo more >>rows.txt; sleep 0.2; for i in $(seq 15); do step migrate 'nothing to do'; done; sleep 600"
    );
    assert_eq!(sandbox.run(OVERNIGHT, &idle).status.code(), Some(124));
}

#[test]
fn a_parent_judges_the_steps_of_its_child() {
    let sandbox = Sandbox::new();
    sandbox.write("child.sh", format!("{STEPS} loop"));
    assert_eq!(
        sandbox.run(&format!("--task parent {OVERNIGHT}"), "loopwarden run -- sh child.sh").status.code(),
        Some(124)
    );
    assert_has(&sandbox.json("show parent")["cause"]["summary"], "no rule to make target");
}

#[test]
fn a_batch_of_runs_that_are_fed_different_input_is_no_loop() {
    let sandbox = Sandbox::with_repository();
    let run = format!("loopwarden run {OVERNIGHT} -- sh -c");
    sandbox.sh(&format!("set -e; for i in $(seq 9); do echo $i | {run} 'cat >>~/a'; N=$i {run} 'echo $N >>~/b'; done"));
}
