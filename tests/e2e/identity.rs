//! Tasks, ids, and runs inside runs.

use crate::support::*;
use serde_json::json;

#[test]
fn only_one_live_run_may_have_a_task() {
    let sandbox = Sandbox::new();
    let mut first = sandbox.start("--task ../fix/it", "", "exec sleep 600");
    let second = sandbox.run("--task ../fix/it", "touch started");
    assert_eq!(second.status.code(), Some(125));
    assert_has(text(&second.stderr), sandbox.report()["id"].as_str().unwrap());
    assert!(!sandbox.work.join("started").exists());
    sandbox.sh("loopwarden stop ../fix/it && loopwarden run --task ../fix/it -- true");
    finish(&mut first);
}

#[test]
fn equal_commands_share_a_task_without_excluding_each_other() {
    let sandbox = Sandbox::new();
    let runs = [(); 2].map(|()| sandbox.start("", "", "exec sleep 600"));
    let live = sandbox.json("ps");
    assert_eq!(live[0]["task"], live[1]["task"]);
    assert_ne!(live[0]["id"], live[1]["id"]);
    for mut run in runs {
        run.kill().and_then(|()| run.wait()).unwrap();
    }
}

#[test]
fn a_run_is_found_by_last_task_id_or_prefix() {
    let sandbox = Sandbox::new();
    let id = sandbox.sh("loopwarden run --task one -- sh -c 'echo $LOOPWARDEN_RUN'; loopwarden run --task two -- true");
    for name in ["one", &id, &id[..8]] {
        assert_eq!(sandbox.json(&format!("show {name}"))["id"], id);
    }
    assert_eq!(sandbox.report()["task"], "two");
    assert_has(text(&sandbox.loopwarden("show three").stderr), "no task or run is called `three`");
    assert_eq!(
        (sandbox.json("ps"), column(&sandbox.json("ps --all"), "task")),
        (json!([]), vec![json!("two"), json!("one")])
    );
}

#[test]
fn the_agent_is_told_who_it_is() {
    let sandbox = Sandbox::new();
    let told =
        sandbox.sh("loopwarden run --task t -- sh -c 'echo $LOOPWARDEN_TASK $LOOPWARDEN_ATTEMPT ${#TRACEPARENT}'");
    assert_eq!(told, "t 1 55");
}

#[test]
fn a_child_run_leaves_judgement_to_its_parent_and_still_closes_its_record() {
    let mut sandbox = Sandbox::new();
    sandbox.write("policy.toml", "[run]\ndeadline = '1ms'");
    sandbox.set("LOOPWARDEN_POLICY", "policy.toml");
    let child = "loopwarden run --task child -- sh -c \"trap '' TERM; echo >armed; sleep 600\"";
    let mut run = sandbox.start("--task parent --policy default --set run.grace=100ms", "", child);
    sandbox.read("armed");
    sandbox.report_when("the child's deadline", |run| run["task"] == "child" && run["withheld"] != json!([]));
    sandbox.sh("loopwarden stop parent");
    finish(&mut run);
    let child = sandbox.json("show child");
    assert_eq!((&child["parent"], &child["cause"]["kind"]), (&sandbox.json("show parent")["id"], &json!("signalled")));
    sandbox.assert_nothing_left();
}
