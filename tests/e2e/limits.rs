//! A tool that breaks a limit is ended, with a receipt, and its agent goes on.

use crate::support::*;
use serde_json::{Value, json};

const HOG: &str = "dd if=/dev/zero bs=150M count=1 | sleep 600";

/// Runs a tool that never ends by itself beside a harmless one, and returns the report.
#[track_caller]
fn offend(limit: &str, tool: &str) -> Value {
    let sandbox = Sandbox::new();
    sandbox.write("tool.sh", tool);
    let agent = "tail -f /dev/null & harmless=$!; sh tool.sh; kill $harmless";
    assert!(sandbox.run(&format!("--set {limit}"), agent).status.success());
    let report = sandbox.report();
    assert_eq!(column(&report["stopped"], "kind"), ["limit"]);
    assert_has(&report["swept"], "sh tool.sh");
    report
}

#[test]
fn memory_and_its_slope() {
    assert_has(&offend("limits.memory=100MiB", HOG)["stopped"], "over limits.memory of 100.0 MiB");
    assert_has(&offend("limits.memory_growth=100MiB", HOG)["stopped"], "within a minute");
}

#[test]
fn process_count() {
    offend("limits.processes=20", "for i in $(seq 40); do sleep 600 & done; wait");
}

#[test]
fn on_linux_disk_growth_names_the_file() {
    let flood = "exec >../flood.log; for i in $(seq 200); do printf %1000000s; sleep 0.1; done; sleep 600";
    assert_has(&offend("limits.disk_growth=20MiB", flood)["stopped"], "flood.log fills its disk");
}

#[test]
fn the_age_of_a_tool() {
    let sandbox = Sandbox::new();
    assert_eq!(text(&sandbox.run("--set limits.tool_age=1s", "sleep 600; echo went on").stdout), "went on\n");
}

#[test]
fn an_agent_that_breaks_a_limit_by_itself_is_stopped() {
    let sandbox = Sandbox::new();
    let output = sandbox.run("--set limits.memory=100MiB", "exec dd if=/dev/zero of=/dev/null bs=150M");
    assert_eq!((output.status.code(), &sandbox.report()["cause"]["kind"]), (Some(124), &json!("limit")));
}

#[test]
fn only_the_oldest_copies_of_a_server_are_ended() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.start(
        "--set limits.copies=3",
        "for i in $(seq 8); do sleep 600 & echo $! >$i; sleep 0.02; done",
        "wait",
    );
    let alive = || (1..=8).map(|copy| is_alive(sandbox.pid(&copy.to_string()))).collect::<Vec<_>>();
    eventually("five to end", || (alive() == [false, false, false, false, false, true, true, true]).then_some(()));
    assert_eq!((run.try_wait().unwrap(), column(&sandbox.report()["incidents"], "kind")), (None, vec![json!("limit")]));
}

#[test]
fn a_leftover_is_listed_while_the_run_lives() {
    let sandbox = Sandbox::new();
    sandbox.run("--detach", "(sleep 600 & echo $! >leak); exec sleep 601");
    let line = format!("pid {}: ", sandbox.pid("leak"));
    eventually("the listing", || sandbox.sh("loopwarden show last").contains(&line).then_some(()));
}

#[test]
fn leftovers_are_swept_at_their_age_unless_spared() {
    let sandbox = Sandbox::new();
    let options = r#"--set limits.leftover_age=3s --set sweep.spare=["tail"]"#;
    let mut run =
        sandbox.start(options, "(tail -f /dev/null & echo $! >spared; sleep 600 & echo $! >leak)", "exec sleep 601");
    let leak = sandbox.pid("leak");
    sandbox.report_when("the receipt", |run| column(&run["swept"], "pid") == [leak]);
    assert_eq!((is_alive(sandbox.pid("spared")), run.try_wait().unwrap()), (true, None));
}

#[test]
fn a_launch_waits_while_the_host_is_saturated() {
    let sandbox = Sandbox::new();
    sandbox.sh("loopwarden run --detach --set host.memory=1MiB -- touch started");
    assert_eq!(sandbox.report()["state"], "queued");
    assert_eq!(sandbox.json("stop last")["outcome"], "stopped");
    assert!(!sandbox.work.join("started").exists());
    let output = sandbox.run("--set host.memory=1MiB --set host.max_wait=1ms --set run.deadline=1m", "true");
    assert!(output.status.success());
    assert_has(text(&output.stderr), "waiting to start");
}
