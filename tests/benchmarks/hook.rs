//! What our hook adds to a tool call, beside hooks that do nothing. Run it with `cargo bench --bench hook`.
#![allow(clippy::unwrap_used, clippy::cast_precision_loss, reason = "a benchmark may panic, and prints three digits")]

mod figures;
#[path = "../support/mod.rs"]
mod support;

use figures::{median, seconds};
use serde_json::{Value, json};
use support::Sandbox;

const POLICY: &str = "stall.hint = 5\nscope.allow = ['src']\n\
    [risk]\ncommands = ['git push*']\nask = ['terraform apply*']\ndestructive_commands = true";
const COMMAND: &str =
    "cd src && cargo test --workspace 2>&1 | tail -20; git add -A && git commit -m \"$(cat message)\"";
const ROUNDS: usize = 501;

fn main() {
    let sandbox = Sandbox::with_policy(POLICY);
    sandbox.install("claude", "#!/bin/sh\necho \"${1#*=}\" >~/settings; sleep 600");
    sandbox.sh("loopwarden run --detach -- claude");
    let settings: Value = serde_json::from_slice(&std::fs::read(sandbox.read("../home/settings")).unwrap()).unwrap();
    let ours = settings["hooks"]["PreToolUse"][0]["hooks"][0]["command"].as_str().unwrap();
    let (shell, edit) =
        (json!({ "command": COMMAND }), json!({ "file_path": "src/a.rs", "content": "x".repeat(10_000) }));
    let cases = [
        ("ours, before a command", ours, "PreToolUse", "Bash", &shell),
        ("ours, before an edit", ours, "PreToolUse", "Write", &edit),
        ("ours, after a command", ours, "PostToolUse", "Bash", &shell),
        ("cat", "cat >/dev/null || true", "PreToolUse", "Bash", &shell),
        (
            "python3 that reads the JSON",
            "python3 -c 'import json,sys; json.load(sys.stdin)'",
            "PreToolUse",
            "Bash",
            &shell,
        ),
    ];
    println!("{:<28} {:>10} {:>8}", "", "median, ms", "p99, ms");
    for (name, line, event, tool, input) in cases {
        let output = (event == "PostToolUse").then(|| "y".repeat(30_000));
        let event = json!({ "hook_event_name": event, "cwd": sandbox.work, "tool_name": tool, "tool_input": input, "tool_response": output });
        sandbox.write("../event", event.to_string());
        let call = || {
            let event = std::fs::File::open(sandbox.root().join("event")).unwrap();
            assert!(sandbox.command("sh").args(["-c", line]).stdin(event).output().unwrap().stdout.is_empty());
        };
        let mut times: Vec<_> = (0..ROUNDS).map(|_| 1000.0 * seconds(call)).collect();
        times.sort_by(f64::total_cmp);
        println!("{name:<28} {:>10.1} {:>8.1}", median(times.clone()), times[ROUNDS * 99 / 100]);
    }
    assert_eq!(sandbox.report()["hooks"]["is_attached"], true);
}
