//! A loop is caught, and work is not.

use crate::support::*;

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
fn promise_somebody_is_told() {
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
    let output = sandbox
        .run("--policy overnight", &format!("{STEPS} for i in $(seq 60); do step 'cargo test' \"$i passed\"; done"));
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), String::new()));
    assert_eq!(sandbox.report()["agents"][0]["steps"], 60);
}
