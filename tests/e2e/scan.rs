//! `scan` on small conversations that have the shapes of real ones.

use crate::support::*;
use serde_json::{Value, json};

const PROJECT: &str = "../home/.claude/projects/shop";

/// Writes rows as Claude Code does, a second apart.
struct Transcript {
    text: String,
    at: jiff::Timestamp,
}

impl Transcript {
    fn on(day: &str) -> Self {
        Self { text: String::new(), at: format!("{day}T12:00:00Z").parse().unwrap() }
    }

    fn after(mut self, seconds: i64) -> Self {
        self.at += jiff::SignedDuration::from_secs(seconds - 1);
        self
    }

    fn row(mut self, mut row: Value) -> Self {
        self.at += jiff::SignedDuration::from_secs(1);
        (row["timestamp"], row["sessionId"], row["cwd"]) = (json!(self.at), json!("s"), json!("/shop"));
        self.text += &(row.to_string() + "\n");
        self
    }

    fn prompt(self, text: &str) -> Self {
        self.row(json!({ "type": "user", "message": { "content": text } }))
    }

    /// A call of 1,000 tokens in and 100 out, which cost 0.0015 USD. Its first row has a placeholder for its output.
    fn ask(self, id: &str, tool: &str) -> Self {
        let blocks = [
            (1, json!({ "type": "thinking" })),
            (100, json!({ "type": "tool_use", "id": id, "name": tool, "input": { "command": "make" } })),
        ];
        blocks.into_iter().fold(self, |transcript, (output, block)| {
            let usage = json!({ "input_tokens": 1000, "output_tokens": output });
            transcript.row(json!({ "type": "assistant", "message": { "id": format!("m{id}"), "model": "claude-haiku-4-5", "usage": usage, "content": [block] } }))
        })
    }

    fn answer(self, id: &str, output: &str) -> Self {
        let result = json!({ "type": "tool_result", "tool_use_id": id, "is_error": true, "content": output });
        self.row(json!({ "type": "user", "message": { "content": [result] } }))
    }

    fn step(self, id: &str) -> Self {
        self.ask(id, "Bash").answer(id, &format!("{id} is not built"))
    }

    fn save(&self, sandbox: &Sandbox, name: &str) {
        sandbox.write(&format!("{PROJECT}/{name}.jsonl"), &self.text);
    }
}

fn totals(scan: &Value) -> [&Value; 2] {
    [&scan["model_calls"], &scan["usage"]["output_tokens"]]
}

#[test]
fn each_call_counts_once_with_its_final_usage_and_nothing_is_changed() {
    let sandbox = Sandbox::new();
    let first = Transcript::on("2026-03-01").prompt("build it").step("a").step("b");
    first.save(&sandbox, "first");
    Transcript::on("2026-03-01").step("c").save(&sandbox, "first/subagents/workflows/w1/agent-1");
    first.after(24 * 3600).prompt("and again").step("d").save(&sandbox, "fork");
    sandbox.write(&format!("{PROJECT}/notes.jsonl"), "{\"note\": 1}\n");
    let listing =
        "touch -d yesterday ~/.claude/projects/shop/first.jsonl; find ~ ../state -type f | sort | xargs cksum";
    let before = sandbox.sh(listing);
    let scan = sandbox.json("scan");
    assert_eq!(totals(&scan), [4, 400]);
    assert_eq!(
        json!([column(&scan["conversations"], "id"), column(&scan["conversations"], "steps")]),
        json!([["first", "fork"], [3, 1]])
    );
    assert_eq!(scan["conversations"][0]["context"], json!({ "used": 1000, "limit": 200_000, "compactions": 0 }));
    assert_eq!(
        [&scan["projects"]["/shop"]["top_conversation"], &scan["days"]["2026-03-02"]["top_conversation"]],
        ["first", "fork"]
    );
    assert_eq!(totals(&sandbox.json("scan --since 2026-03-02")), [1, 100]);
    assert_eq!(totals(&sandbox.json(&format!("scan {PROJECT}/first.jsonl"))), [3, 300]);
    assert_has(sandbox.sh("loopwarden scan"), "they cost 0.0060 USD.");
    assert_eq!(sandbox.sh(listing), before);
}

#[test]
fn loops_waits_and_compactions_are_found_and_a_policy_is_tried() {
    let sandbox = Sandbox::new();
    let looping = (0..14).fold(Transcript::on("2026-03-01").prompt("build it"), |transcript, number| {
        transcript.ask(&number.to_string(), "Bash").answer(&number.to_string(), "no rule to make it")
    });
    looping.step("way-out").step("done").save(&sandbox, "looping");
    let limit = json!({ "type": "assistant", "isApiErrorMessage": true, "error": "rate_limit", "message": { "content": "You've hit your limit · resets 2pm (UTC)" } });
    let asked =
        Transcript::on("2026-03-01").prompt("plan it").ask("q", "AskUserQuestion").after(600).answer("q", "the first");
    let slow = asked.ask("slow", "Bash").after(900).answer("slow", "built");
    let limited = slow.row(limit).after(3599).step("on");
    limited.row(json!({ "type": "system", "subtype": "compact_boundary" })).save(&sandbox, "waiting");
    let screen = sandbox.sh("loopwarden scan --policy overnight");
    for line in [
        "Loops: 1, which used 0.0210 USD.\n  looping",
        "Waiting at dialogs: 10m in 1 conversation; 10m in waiting.",
        "Waiting at usage limits: 59m 59s in 1 conversation",
        "Compactions: 1 in 1 conversation",
        "they cost at least ",
        "Policy overnight would have stopped 1 conversation, and parked 1 conversation.",
    ] {
        assert_has(&screen, line);
    }
    assert_has(sandbox.sh("loopwarden scan --json"), "→ `no rule to make it`");
    assert_has(sandbox.sh("loopwarden scan --set stall.steps=20"), "Loops: none.");
    assert_has(
        sandbox.sh("loopwarden scan --set stall.steps=20 --set budget.cost=0.01"),
        "would have stopped 1 conversation.",
    );
}

#[test]
fn damaged_and_unknown_rows_are_counted_and_cost_no_other_row() {
    let sandbox = Sandbox::new();
    let mut transcript = Transcript::on("2026-03-01").prompt("build it").ask("a", "Bash");
    transcript.text += "{\"torn\n";
    let transcript = transcript.answer("a", "half an emoji: HALF").step("b");
    let saved = format!("\u{feff}{}", transcript.text.replace("HALF", r"\ud83d").replace('\n', "\r\n").trim_end());
    sandbox.write(&format!("{PROJECT}/damaged.jsonl"), saved);
    let scan = sandbox.json("scan");
    assert_eq!((&scan["conversations"][0]["steps"], &scan["usage"]["cost"]["partial"]), (&json!(2), &json!(true)));
    assert_has(&scan["unreadable"][0], "damaged.jsonl has a line that is not a JSON object");
    let format_check = || {
        let checks: Value = serde_json::from_slice(&sandbox.loopwarden("doctor --json").stdout).unwrap();
        checks.as_array().unwrap().iter().find(|check| check["name"] == "claude format").unwrap().clone()
    };
    assert_eq!(format_check()["status"], "ok");
    let renamed = Transcript::on("2026-03-01").step("c").step("d").text.replace("assistant", "model_reply");
    sandbox.write(&format!("{PROJECT}/newer.jsonl"), renamed);
    assert_eq!(sandbox.json("scan")["unknown_rows"], json!({ "claude": { "model_reply": 4 } }));
    assert_eq!(format_check()["status"], "warning");
    assert_has(&format_check()["summary"], "model_reply (4)");
}

#[test]
fn a_total_says_that_a_sub_agents_transcript_is_missing() {
    let sandbox = Sandbox::new();
    let delegating = Transcript::on("2026-03-01").ask("a", "Agent").answer("a", "done").text;
    sandbox.write(&format!("{PROJECT}/parent.jsonl"), delegating.replace(r#""is_error":true,"#, ""));
    for part in ["they cost at least ", "Not counted: the sub-agents of 1 conversation"] {
        assert_has(sandbox.sh("loopwarden scan"), part);
    }
    Transcript::on("2026-03-01").step("b").save(&sandbox, "parent/subagents/agent-1");
    assert_has(sandbox.sh("loopwarden scan"), "they cost 0.0030 USD.");
}

#[test]
fn a_machine_with_no_conversations_and_a_missing_path_are_told_apart() {
    let sandbox = Sandbox::new();
    assert_has(sandbox.sh("loopwarden scan"), "No conversation was found in ");
    let missing = sandbox.loopwarden("scan nowhere");
    assert_eq!(missing.status.code(), Some(1));
    assert_has(text(&missing.stderr), "cannot read nowhere");
}
