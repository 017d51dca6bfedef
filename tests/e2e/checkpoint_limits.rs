//! A checkpoint leaves out the files that it cannot or must not take, saves the rest, and stays within its space.

use crate::support::*;
use serde_json::{Value, json};

const GARBAGE: &str =
    "git fsck --unreachable --no-reflogs 2>&1; find .git -name 'tmp_*' -o -name 'loopwarden-??????' -o -name '*.lock'";

fn saved(sandbox: &Sandbox, file: &str) -> String {
    sandbox.sh(&format!("git show {}:{file}", sandbox.report()["checkpoint"]))
}

fn is_left_out(run: &Value, path: &str, reason: &str) -> bool {
    run["left_out"].as_array().unwrap().contains(&json!({ "path": path, "reason": reason }))
}

#[test]
fn a_file_that_keeps_changing_costs_only_itself() {
    let sandbox = Sandbox::with_repository();
    // The filter stands in for a writer that is sure to strike during every read.
    sandbox.sh("git config filter.busy.clean 'cat; test -e ../quiet || echo row >>%f'; echo '*.db filter=busy' >.git/info/attributes");
    sandbox.write("../quiet", "");
    let mut run = sandbox.start("--set checkpoint.every=100ms", "echo first >new; mv new app.db", UNTIL_GO);
    eventually("the first version", || {
        sandbox
            .script("git show $(git for-each-ref --format='%(refname)' refs/loopwarden):app.db 2>&1 | grep -q first")
            .status()
            .unwrap()
            .success()
            .then_some(())
    });
    sandbox.sh("rm ../quiet; echo row >>app.db; echo edit >tracked.txt");
    sandbox.report_when("the busy file to be listed", |run| is_left_out(run, "app.db", "changing"));
    sandbox.write("go", "");
    finish(&mut run);
    assert_eq!([saved(&sandbox, "tracked.txt"), saved(&sandbox, "app.db")], ["edit", "first"]);
    assert_eq!((sandbox.sh(GARBAGE), &sandbox.report()["incidents"]), (String::new(), &json!([])));
}

#[test]
fn a_database_in_use_does_not_keep_an_edit_from_being_saved() {
    let sandbox = Sandbox::with_repository();
    let database = rusqlite::Connection::open(sandbox.work.join("app.db")).unwrap();
    database.execute_batch("PRAGMA synchronous = off; CREATE TABLE t AS SELECT randomblob(3000000) AS b").unwrap();
    let (writing, stopped) = std::sync::mpsc::channel::<()>();
    let writer = std::thread::spawn(move || {
        while stopped.try_recv().is_err() {
            database.execute("UPDATE t SET b = randomblob(3000000)", []).unwrap();
        }
    });
    sandbox.run("", "echo edit >tracked.txt");
    writing.send(()).unwrap();
    writer.join().unwrap();
    assert_eq!([saved(&sandbox, "tracked.txt"), sandbox.sh(GARBAGE)], ["edit", ""]);
}

#[test]
fn a_file_that_is_refused_or_slow_costs_only_itself_and_leaves_no_garbage() {
    for (filter, reason) in [("false", "refused"), ("sleep 600", "too_slow")] {
        let sandbox = Sandbox::with_repository();
        // An edit of the same size makes `git status` run the filter too.
        sandbox.sh(&format!(
            "echo old >a.big; git add .; commit big; git config filter.odd.clean '{filter}'; git config filter.odd.required true
            echo '*.big filter=odd' >.git/info/attributes"
        ));
        let options = "--set checkpoint.timeout=6s";
        sandbox.run(options, "echo new >a.big; echo edit >tracked.txt; echo new >z.txt");
        let run = sandbox.report();
        assert!(is_left_out(&run, "a.big", reason), "{run:#}");
        assert_eq!(
            [saved(&sandbox, "tracked.txt"), saved(&sandbox, "z.txt"), saved(&sandbox, "a.big")],
            ["edit", "new", "old"]
        );
        assert_eq!(
            (sandbox.sh(GARBAGE), column(&run["incidents"], "kind")),
            (String::new(), vec![json!("checkpoint")])
        );
    }
}

#[test]
fn a_path_that_git_refuses_and_a_broken_submodule_cost_only_themselves() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh("git init -q sub; (cd sub; commit start --allow-empty); git add sub 2>/dev/null; commit sub");
    sandbox.run(
        "",
        "rm -rf sub/.git; echo 'gitdir: gone' >sub/.git; mkdir git~1; for f in a git~1/b z; do echo new >$f; done",
    );
    let run = sandbox.report();
    assert!(is_left_out(&run, "git~1/b", "refused"), "{run:#}");
    assert_eq!([saved(&sandbox, "a"), saved(&sandbox, "z")], ["new", "new"]);
}

#[test]
fn what_a_killed_checkpoint_wrote_is_removed() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh("git config filter.slow.clean 'test -e ../reading || { echo $$ >../reading; exec sleep 600; }; cat'
        echo '*.big filter=slow' >.git/info/attributes");
    let mut run = sandbox.start("--set checkpoint.every=100ms", "echo x >a.big", "sleep 600");
    sandbox.read("../reading");
    sandbox.kill_supervisors("last");
    finish(&mut run);
    assert_eq!([saved(&sandbox, "a.big"), sandbox.sh(GARBAGE)], ["x", ""]);
}

#[test]
fn a_rewritten_file_is_saved_ever_more_seldom_and_always_at_the_end() {
    let sandbox = Sandbox::with_repository();
    let agent = "for round in $(seq 24); do
            head -c 600k /dev/urandom >../next; mv ../next model.bin; echo $round >tracked.txt
            until git show refs/loopwarden/$LOOPWARDEN_RUN:tracked.txt 2>/dev/null | grep -qx $round; do sleep 0.02; done
        done";
    sandbox.run("--set checkpoint.every=50ms --set checkpoint.max_file_size=1MiB", agent);
    let kib: u32 = sandbox.sh("du -sk .git/objects | cut -f1").parse().unwrap();
    assert!(kib < 12 * 600, "{kib} KiB");
    sandbox.sh(&format!("git show {}:model.bin | cmp - model.bin", sandbox.report()["checkpoint"]));
    assert_eq!(sandbox.sh(GARBAGE), "");
}

#[test]
fn credentials_stay_out_however_git_knows_them() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh("mkdir app; echo KEY= >app/.env; echo {} >auth.json; git add .; commit config; git init -q nested");
    let agent =
        "for f in .env .env-prod .env_old intended.pem private.txt app/.env nested/.env; do echo KEY=hunter2 >$f; done
        git add .env private.txt; git add -N intended.pem; git -C nested add .env; echo '[]' >auth.json";
    sandbox.run("--set checkpoint.leave_out=['private.*']", agent);
    let found = "git rev-list --objects --all | cut -d' ' -f1 | git cat-file --batch | grep -ac hunter2 || true";
    assert_eq!([sandbox.sh(found), saved(&sandbox, "app/.env"), saved(&sandbox, "auth.json")], ["0", "KEY=", "[]"]);
    assert_eq!(sandbox.report()["left_out_total"], 7);
}
