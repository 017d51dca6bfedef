//! `replay`, of a past run and of recorded steps.

use crate::stalls::STEPS;
use crate::support::*;

#[test]
fn replay_tries_another_policy_on_a_past_run() {
    let sandbox = Sandbox::new();
    sandbox.run(
        "",
        &format!(
            "{STEPS} for i in $(seq 15); do step make '[exit 2] no rule'; done
        until loopwarden show last | grep -q '^agents.*15 steps'; do sleep 0.05; done"
        ),
    );
    let actions = |options: &str| column(&sandbox.json(&format!("replay last {options}"))["actions"], "action");
    assert_eq!(actions(""), ["open_incident"]);
    assert_eq!(actions("--set stall.steps=20"), [""; 0]);
    assert_has(sandbox.sh("loopwarden replay last --policy overnight"), "stop run");
    sandbox.run("", "sleep 1");
    let [sooner, later] = [400, 700].map(|quiet| {
        number(&sandbox.json(&format!("replay last --policy ci --set stall.quiet={quiet}ms"))["stopped_at_ms"])
    });
    assert_eq!((sooner >= 400, later - sooner), (true, 300));
}

#[test]
fn replay_reads_whole_runs_a_line() {
    let sandbox = Sandbox::new();
    let same = serde_json::json!({ "tool": "sh", "input": "ls", "output": "[exit 2]\nno such file" });
    let lines = [("long", 30), ("short", 10)]
        .map(|(id, count)| serde_json::json!({ "id": id, "steps": vec![&same; count] }).to_string());
    sandbox.write("runs.jsonl", lines.join("\n"));
    let answers = sandbox.sh("loopwarden replay --steps runs.jsonl --json");
    let answers =
        answers.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["stalled_at"].as_u64());
    assert_eq!(answers.collect::<Vec<_>>(), [Some(11), None]);
}
