//! A scripted agent prints its half of the Agent Client Protocol.

use crate::support::*;
use serde_json::{Value, json};

fn update(session: &str, update: &Value) -> Value {
    json!({ "method": "session/update", "params": { "sessionId": session, "update": update } })
}

fn failing_call(session: &str, number: usize) -> Value {
    let (input, output) = (json!({ "command": "make" }), json!({ "output": "no rule", "exitCode": 2 }));
    let call = json!({ "sessionUpdate": "tool_call", "toolCallId": number.to_string(), "kind": "execute", "status": "completed", "rawInput": input, "rawOutput": output });
    update(session, &call)
}

fn end_of_turn(input: u64, output: u64) -> Value {
    let usage = json!({ "inputTokens": input, "outputTokens": output, "totalTokens": input + output });
    json!({ "id": 1, "result": { "stopReason": "end_turn", "usage": usage } })
}

/// Writes the messages to a file beside the worktree, and returns them as they are written.
fn write(sandbox: &Sandbox, file: &str, messages: impl IntoIterator<Item = Value>) -> String {
    let line = |mut message: Value| {
        message["jsonrpc"] = "2.0".into();
        message.to_string() + "\n"
    };
    let lines: String = messages.into_iter().map(line).collect();
    sandbox.write(&format!("../{file}"), &lines);
    lines
}

#[test]
fn bytes_pass_unchanged_and_a_replayed_history_is_not_counted() {
    let sandbox = Sandbox::new();
    let history = [update("s", &json!({ "sessionUpdate": "user_message_chunk" }))];
    let history = history.into_iter().chain((0..30).map(|number| failing_call("s", number)));
    let rest = [json!({ "id": 0, "result": {} }), failing_call("s", 30), end_of_turn(100, 10)];
    let lines = write(&sandbox, "messages", history.chain(rest));
    let output = sandbox.run("--set stall.action=stop", "cat ../messages");
    assert_eq!((output.status.code(), text(&output.stdout)), (Some(0), lines));
    let agent = sandbox.report()["agents"][0].take();
    assert_eq!([&agent["kind"], &agent["steps"], &agent["failed_steps"]], [&json!("acp"), &json!(1), &json!(1)]);
}

#[test]
fn a_total_for_the_session_is_not_added_up_again() {
    for (second_turn, expected) in [(end_of_turn(250, 25), 250), (end_of_turn(150, 10), 250)] {
        let sandbox = Sandbox::new();
        write(&sandbox, "messages", [failing_call("s", 0), end_of_turn(100, 10), failing_call("s", 1), second_turn]);
        sandbox.run("", "cat ../messages");
        assert_eq!(sandbox.report()["usage"]["input_tokens"], expected);
    }
}

#[test]
fn a_request_for_permission_needs_a_person_until_the_agent_goes_on() {
    let sandbox = Sandbox::new();
    let call = json!({ "toolCallId": "0", "kind": "execute", "rawInput": { "command": "make install" } });
    write(
        &sandbox,
        "request",
        [json!({ "id": 0, "method": "session/request_permission", "params": { "sessionId": "s", "toolCall": call } })],
    );
    write(&sandbox, "rest", [failing_call("s", 0), end_of_turn(1, 1)]);
    let mut run = sandbox.start("", "cat ../request", &format!("{UNTIL_GO}; cat ../rest; sleep 600"));
    assert_has(
        &sandbox.report_when("the request", |run| run["state"] == "needs_human")["state_reason"],
        "make install",
    );
    sandbox.write("go", "");
    sandbox.report_when("the turn's end", |run| run["state"] == "idle");
    sandbox.loopwarden("stop last");
    finish(&mut run);
}

#[test]
fn a_run_with_no_steps_says_so_once_with_the_setting_that_gives_them() {
    let sandbox = Sandbox::new();
    let [silent, stepping] = [("silent", ""), ("stepping", STEP)].map(|(task, step)| {
        let script = format!("loopwarden run --task {task} -- sh -c \"$0\" 2>../{task}");
        sandbox.script(&script).arg(format!("{step}\n{UNTIL_GO}")).spawn().unwrap()
    });
    assert_has(sandbox.read("../silent"), "gateway.enabled=true");
    sandbox.write("go", "");
    assert!([silent, stepping].iter_mut().all(|run| finish(run).success()));
    assert_eq!(sandbox.sh("cat ../silent ../stepping | wc -l"), "1");
    assert_eq!(
        ["silent", "stepping"].map(|task| sandbox.sh(&format!("loopwarden show {task}")).contains("no steps")),
        [true, false]
    );
}
