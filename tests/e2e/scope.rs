//! What a run may change, and a person's verdict on it.

use crate::support::*;
use serde_json::{Value, json};

const COMMIT: &str = "git add -A; commit work";

#[test]
fn a_hit_hands_the_run_over_at_once_with_no_retry() {
    let push = STEP.replace("\"ls\"", "\"cd app && git push --force\"");
    let push_in = STEP.replace("\"ls\"", r#"{"command":"git push","workdir":"app"}"#);
    for (policy, deed, named) in [
        ("scope.allow = ['src/**']", "mkdir src; touch src/fine stray".to_owned(), "stray is outside scope.allow"),
        ("scope.allow = ['src/**']", format!("echo two >tracked.txt; {COMMIT}"), "tracked.txt"),
        ("scope.autonomy = 'advise'", "rm tracked.txt".to_owned(), "may only advise"),
        ("risk.paths = ['*.sql']", "mkdir db; touch db/drop.sql".to_owned(), "db/drop.sql is in risk.paths"),
        ("risk.paths = ['./db/']", "mkdir db; touch db/drop.sql".to_owned(), "db/drop.sql is in risk.paths"),
        ("risk.commands = ['git push*']", push_in, "git push"),
        ("risk.deleted_tests = true", "rm login_test.py".to_owned(), "login_test.py is a test"),
        ("risk.commands = ['git push*']", push, "git push"),
    ] {
        let sandbox = Sandbox::with_policy(&format!("restart.retries = 5\n{policy}"));
        sandbox.sh("touch login_test.py; git add .; commit test");
        assert_eq!(sandbox.run("", &format!("{deed}; sleep 600")).status.code(), Some(123), "{policy}");
        let report = sandbox.report();
        assert_eq!(
            [&report["outcome"], &report["cause"]["kind"], &report["attempts"]],
            [&json!("handed_over"), &json!("scope"), &json!(1)]
        );
        assert_has(&report["cause"]["summary"], named);
    }
}

#[test]
fn a_last_moment_change_is_caught_and_earlier_or_verifications_own_are_not() {
    let sandbox = Sandbox::with_policy("scope.allow = ['src']\n[[verify]]\ncommand = 'touch coverage.xml'");
    sandbox.sh("echo mine >>tracked.txt; touch notes");
    assert!(sandbox.run("", "mkdir src; touch src/a").status.success());
    assert_eq!(sandbox.run("", "echo theirs >>tracked.txt").status.code(), Some(123));
}

#[test]
fn rules_catch_no_more_than_they_say() {
    let sandbox = Sandbox::with_policy("scope.allow = ['.']\nrisk = { paths = ['./db/'], commands = ['git push*'] }");
    let contents = [
        r#"{"content":"make && git push"}"#,
        r#""{ \"content\": \"make && git push\" }""#,
        r#""*** Begin Patch +Run `git push`""#,
    ];
    let writes = contents.map(|input| STEP.replace("\"ls\"", input)).join("; ");
    assert!(sandbox.run("", &format!("mkdir -p src/db; touch a src/db/b; {writes}")).status.success());
    assert_eq!(sandbox.report()["agents"][0]["steps"], 3);
}

/// Has a run handed over for `kind`, and approves the incident that a budget with no meter opens beside it.
fn approve_another_incident(policy: &str, kind: &str) -> (Sandbox, Value) {
    let sandbox = Sandbox::with_policy(&format!("{policy}\nbudget.tokens = 100"));
    sandbox.run("--detach", "true");
    let report = sandbox.report_when("the hand-over", |run| run["state"] == "needs_human");
    assert_eq!(column(&report["incidents"], "kind"), ["unmetered", kind]);
    sandbox.sh(&format!("loopwarden approve {}", report["incidents"][0]["id"]));
    (sandbox, report)
}

#[test]
fn approving_another_incident_does_not_approve_the_draft() {
    let (sandbox, _) = approve_another_incident("scope.autonomy = 'draft'", "approval");
    assert_eq!((sandbox.open_kinds(), &sandbox.report()["state"]), (vec![json!("approval")], &json!("needs_human")));
    sandbox.sh("loopwarden approve last; loopwarden wait last");
    assert_eq!(sandbox.report()["review"], "approved");
    sandbox.run("", "true");
    let other = sandbox.report()["incidents"][0]["id"].take();
    assert_has(sandbox.sh(&format!("! loopwarden approve {other} 2>&1")), "waits for approval");
}

#[test]
fn approving_another_incident_leaves_a_failed_run_waiting() {
    let (sandbox, report) =
        approve_another_incident("verify = [{ command = 'false' }]\nrestart.retries = 1", "verification");
    sandbox.sh("loopwarden reply last again");
    assert_eq!(sandbox.report_when("another attempt", |run| number(&run["attempts"]) > 2)["id"], report["id"]);
}

#[test]
fn a_scope_that_cannot_be_checked_refuses_the_run() {
    let output = Sandbox::new().run("--set scope.autonomy=advise", "true");
    assert_eq!(output.status.code(), Some(125));
    assert_has(text(&output.stderr), "not a git repository");
}

#[test]
fn a_draft_waits_for_a_verdict_which_counts_once_toward_the_error_budget() {
    let sandbox = Sandbox::with_policy("scope.autonomy = 'draft'\n[[slo]]\nobjective = '50%'");
    sandbox.run("--detach", "touch one");
    sandbox.report_when("the draft", |run| run["state"] == "needs_human");
    sandbox.sh("loopwarden approve last; loopwarden wait last");
    assert_has(text(&sandbox.loopwarden("reject last").stderr), "approved already");
    assert_eq!(sandbox.run("", "touch two").status.code(), Some(123));
    sandbox.sh("loopwarden reject last");
    assert_eq!([&sandbox.json("slo")[0]["runs"], &sandbox.json("slo")[0]["bad"]], [2, 1]);
    assert_eq!(sandbox.json("incidents"), json!([]));
}

#[test]
fn a_revert_undoes_only_the_runs_changes_and_keeps_them() {
    let sandbox = Sandbox::with_policy("scope.autonomy = 'draft'");
    let head = sandbox.sh("echo mine >notes; git rev-parse HEAD");
    sandbox.run("", &format!("echo two >tracked.txt; {COMMIT}; echo new >new; echo new >edited"));
    let done = sandbox.sh("echo later >edited; loopwarden reject last --revert");
    assert_has(done, "because they changed later: edited");
    assert_eq!(sandbox.sh("git rev-parse HEAD"), head);
    assert_eq!(
        sandbox.sh("git status --short | xargs; cat tracked.txt notes edited"),
        "?? edited ?? notes\none\nmine\nlater"
    );
    let kept = format!("refs/loopwarden-rejected/{}", sandbox.report()["id"].as_str().unwrap());
    assert_eq!(sandbox.sh(&format!("git show {kept}:tracked.txt {kept}:new")), "two\nnew");
}
