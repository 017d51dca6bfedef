//! What retention removes, and what it never does.

use crate::support::*;
use serde_json::json;

const PRUNE: &str = "prune --set retention.age=1ms";

fn tasks(sandbox: &Sandbox) -> Vec<serde_json::Value> {
    column(&sandbox.json("ps --all"), "task")
}

#[test]
fn a_live_run_and_an_open_incident_stay_and_the_counters_keep_what_goes() {
    let sandbox = Sandbox::new();
    sandbox.run("--task plain", STEP);
    sandbox.run("--task troubled --set run.deadline=50ms", "sleep 600");
    let mut live = sandbox.start("--task live", "", UNTIL_GO);
    assert_eq!(column(&sandbox.json(&format!("{PRUNE} --dry-run"))["kept"], "id").len(), 1);
    assert_eq!(tasks(&sandbox).len(), 3);
    assert_has(&sandbox.json(PRUNE)["kept"][0]["reason"], "open incident");
    assert_eq!(tasks(&sandbox), ["live", "troubled"]);
    sandbox.sh("loopwarden ack troubled");
    sandbox.json(PRUNE);
    assert_eq!((tasks(&sandbox), sandbox.sh("ls ../state/runs | wc -l")), (vec![json!("live")], "1".to_owned()));
    assert_eq!(sandbox.serve("").metric("steps_total"), 1.0);
    sandbox.write("go", "");
    assert!(finish(&mut live).success());
}

#[test]
fn size_takes_the_oldest_first_and_the_daemon_prunes_unasked() {
    let sandbox = Sandbox::new();
    for task in ["first", "second", "third"] {
        sandbox.run(&format!("--task {task}"), "seq 150000");
    }
    let _served = sandbox.serve("--set retention.size=2200KB");
    eventually("the pruning", || (tasks(&sandbox) == ["third", "second"]).then_some(()));
}

#[test]
fn a_checkpoint_goes_only_when_its_work_is_somewhere_else() {
    let saved = "until loopwarden show last --json | grep -q refs/loop[w]arden; do sleep 0.05; done";
    let commit = "git add -A; commit work";
    for (agent, afterwards, is_kept) in [
        ("echo work >new.txt".to_owned(), "true", false),
        ("echo work >new.txt".to_owned(), "git add -A; commit work; echo later >new.txt", false),
        ("echo work >new.txt".to_owned(), "rm new.txt", true),
        ("echo work >tracked.txt".to_owned(), "echo other >tracked.txt", true),
        (format!("echo draft >new.txt; {saved}; echo final >new.txt; {commit}"), "true", false),
        (format!("echo lost >tracked.txt; {saved}; git checkout -q ."), "true", true),
        (format!("git checkout -q --detach; echo a >a; {commit}; echo b >b"), "git checkout -q main", true),
    ] {
        let sandbox = Sandbox::with_repository();
        sandbox.run("--set checkpoint.every=100ms", &agent);
        assert!(sandbox.report()["checkpoint"].is_string());
        sandbox.sh(afterwards);
        let pruned = sandbox.json(PRUNE);
        let left = [tasks(&sandbox).len(), sandbox.sh("git for-each-ref refs/loopwarden").lines().count()];
        assert_eq!(left, [usize::from(is_kept); 2], "{agent}; {afterwards}: {pruned}");
        assert_eq!(sandbox.sh("git for-each-ref refs/loopwarden-history").is_empty(), !is_kept);
    }
}

#[test]
fn a_discarded_draft_is_kept_whatever_later_checkpoints_saw() {
    let next = r#"next() { until test "$(git show refs/loopwarden/$LOOPWARDEN_RUN:tracked.txt 2>&-)" = "$1" &&
        git rev-parse -q --verify refs/loopwarden/$LOOPWARDEN_RUN >/dev/null; do sleep 0.05; done; }"#;
    for afterwards in [
        // `git checkout` deletes a file, makes it empty, and then fills it.
        "rm tracked.txt; next; git checkout -q .",
        ": >tracked.txt; next; git checkout -q .",
        "git checkout -q .; next two; echo other >tracked.txt; next other; commit other -a",
        "git reset -q --hard HEAD^",
        "git checkout -q HEAD^ -- tracked.txt; next one; rm tracked.txt; next; git checkout -q .",
        // A reset to a commit of another branch, seen between its two steps.
        "git checkout -q side -- tracked.txt; next side; git reset -q side",
    ] {
        let sandbox = Sandbox::with_repository();
        sandbox.sh("git switch -qc side; echo side >tracked.txt; commit side -a; git switch -q main");
        sandbox.sh("echo two >tracked.txt; commit two -a; git tag two; echo draft >tracked.txt");
        sandbox.run("--set checkpoint.every=100ms", &format!("{next}; next draft; {afterwards}"));
        assert_has(&sandbox.json(PRUNE)["kept"][0]["reason"], "only copy of tracked.txt");
    }
}

#[test]
fn results_too_old_for_any_slo_leave_the_ledger_and_stay_in_the_counters() {
    let sandbox = Sandbox::with_policy("slo = [{ objective = '50%', window = '366d' }]");
    let ledger = || rusqlite::Connection::open(sandbox.root().join("state/ledger.sqlite")).unwrap();
    for (agent, days) in [("false", 0), ("false", 0), ("true", 400), ("true", 365)] {
        sandbox.run("", agent);
        sandbox.report();
        ledger().execute("UPDATE results SET ended = ended - ? * 86400000000", [days]).unwrap();
    }
    sandbox.run("", "true");
    assert_eq!(sandbox.json("slo")[0]["runs"], 2);
    assert_eq!(ledger().query_row("SELECT count(*) FROM results", [], |row| row.get(0)), Ok(2));
    let served = sandbox.serve("");
    assert_eq!([served.metric("slo_runs_total"), served.metric("slo_bad_runs_total")], [5.0, 2.0]);
    sandbox.write("longer.toml", "slo = [{ objective = '50%', window = '367d' }]");
    assert!(!sandbox.loopwarden("policy check longer.toml").status.success());
}
