//! What a later run does to an earlier run's incidents.

use crate::support::*;
use serde_json::{Value, json};

/// Returns the id of a run that ended with an open incident.
fn miss_deadline(sandbox: &Sandbox) -> Value {
    sandbox.run("--task job --set run.deadline=50ms", "sleep 600");
    sandbox.report()["id"].take()
}

/// Asks every reader about the run's only incident, and again once the ledger has been rebuilt.
#[track_caller]
fn assert_state(sandbox: &Sandbox, run: &Value, state: &str) {
    let id = run.as_str().unwrap();
    let find = |list: Value, key: &str| list.as_array().unwrap().iter().find(|item| item[key] == *run).unwrap().clone();
    for _ in 0..2 {
        assert_eq!(find(sandbox.json("incidents --all"), "run")["state"], state);
        for report in [
            sandbox.json(&format!("show {id}")),
            find(sandbox.json("ps --all"), "id"),
            sandbox.json(&format!("bundle {id}"))["report"].take(),
            sandbox.serve("").call("GET", &format!("/api/v1/runs/{id}")).1,
        ] {
            assert_eq!(column(&report["incidents"], "resolved"), [state == "resolved"]);
        }
        // The rebuild then reads this run's journal last.
        sandbox.sh(&format!("rm -f ../state/ledger.sqlite*; touch ../state/runs/{id}/journal.jsonl"));
    }
}

#[test]
fn a_later_success_resolves_an_incident_for_every_reader() {
    let sandbox = Sandbox::new();
    sandbox.run("--task job", "true");
    let run = miss_deadline(&sandbox);
    sandbox.sh("mkdir other; cd other; loopwarden run --task job -- true");
    assert_state(&sandbox, &run, "open");
    sandbox.run("--task job", "true");
    assert_state(&sandbox, &run, "resolved");
}

#[test]
fn a_success_counts_in_a_linked_worktree_and_not_in_another_repository() {
    let sandbox = Sandbox::with_repository();
    let run = miss_deadline(&sandbox);
    sandbox.sh(&format!("mkdir ../other; cd ../other; {}; loopwarden run --task job -- true", Sandbox::FIRST_COMMIT));
    assert_state(&sandbox, &run, "open");
    sandbox.sh("git worktree add -q ../linked; cd ../linked; loopwarden run --task job -- true");
    assert_state(&sandbox, &run, "resolved");
}

#[test]
fn a_draft_outlasts_later_successes_until_a_run_that_follows_it_is_approved() {
    let sandbox = Sandbox::with_repository();
    sandbox.run("--task job --set scope.autonomy=draft", "touch draft");
    let run = sandbox.report()["id"].take();
    assert!(sandbox.run("--task job", "true").status.success());
    assert_state(&sandbox, &run, "open");
    // The first retry is stopped, so the success is two steps away from the draft.
    let retry = |run: &Value| {
        sandbox.sh(&format!("loopwarden retry {run}"));
        sandbox.report_when("the new draft", |next| next["follows"] == *run && next["state"] == "needs_human")["id"]
            .take()
    };
    let stopped = retry(&run);
    sandbox.sh("loopwarden stop last");
    retry(&stopped);
    sandbox.sh("loopwarden approve last; loopwarden wait last");
    assert_state(&sandbox, &run, "resolved");
    assert_eq!(sandbox.json("incidents"), json!([]));
}
