//! Uncommitted work is saved without touching anything of the user's, and comes back without harm.

use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::json;

const GIT_STATE: &str =
    "git --no-optional-locks status --porcelain; git for-each-ref refs/heads; cksum $(git rev-parse --git-path index)";

fn saved(sandbox: &Sandbox, file: &str) -> String {
    sandbox.sh(&format!("git show {}:{file}", sandbox.report()["checkpoint"]))
}

fn saved_files(sandbox: &Sandbox) -> String {
    sandbox.sh(&format!("git ls-tree -r --name-only {} | xargs", sandbox.report()["checkpoint"]))
}

#[test]
fn promise_no_work_lost() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh("echo staged >staged.txt; git add staged.txt; echo later >>staged.txt; echo two >tracked.txt; echo new >new.txt");
    let before = sandbox.sh(GIT_STATE);
    sandbox.run("", "kill -KILL $$");
    assert_eq!(sandbox.sh(GIT_STATE), before);
    assert_eq!(
        sandbox.sh(&format!("git rev-parse {}^", sandbox.report()["checkpoint"])),
        sandbox.sh("git rev-parse HEAD")
    );
    sandbox.sh("git reset -q --hard; git clean -qfd; loopwarden restore last");
    assert_eq!(sandbox.sh("cat tracked.txt new.txt staged.txt"), "two\nnew\nstaged\nlater");
}

#[test]
fn work_is_saved_as_it_goes_and_an_earlier_checkpoint_outlasts_a_reset() {
    let sandbox = Sandbox::with_repository();
    let mut run = sandbox.start(
        "--set checkpoint.every=100ms",
        "echo draft >draft.txt",
        "until test -e ../go; do sleep 0.05; done; rm draft.txt",
    );
    let first =
        sandbox.report_when("a checkpoint", |run| run["checkpoint"].is_string())["checkpoints"][0]["commit"].clone();
    sandbox.write("../go", "");
    finish(&mut run);
    assert_eq!(saved_files(&sandbox), "tracked.txt");
    assert_eq!(sandbox.sh(&format!("loopwarden restore last --from {first} >/dev/null; ls draft.txt")), "draft.txt");
}

#[test]
fn term_and_hup_save_before_the_agent_hears_of_them() {
    for sent in [Signal::SIGTERM, Signal::SIGHUP] {
        let mut sandbox = Sandbox::with_repository();
        sandbox.sh("git worktree add -q ../linked");
        let linked = sandbox.root().join("linked");
        let main = std::mem::replace(&mut sandbox.work, linked);
        let mut run =
            sandbox.start("", "echo work >new.txt; trap 'rm -rf \"$PWD\"; exit' TERM HUP", "sleep 600 & wait");
        signal(run.id().cast_signed(), sent);
        finish(&mut run);
        sandbox.work = main;
        assert_eq!(saved(&sandbox, "new.txt"), "work");
        assert_eq!(
            sandbox.sh("loopwarden restore last >/dev/null; cat ../linked/new.txt ../linked/tracked.txt"),
            "work\none"
        );
    }
}

#[test]
fn it_works_mid_rebase_and_runs_no_hook() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh("git checkout -qb side; echo side >tracked.txt; commit side -a; git checkout -q main; echo main >tracked.txt; commit main -a
        ! git -c user.name=test -c user.email=test@example.com rebase side >/dev/null 2>&1");
    let before = sandbox.sh(GIT_STATE);
    sandbox.install("hook", "#!/bin/sh\ntouch \"$HOME/hooked\"");
    sandbox.sh("mkdir -p .git/hooks; for name in reference-transaction post-index-change pre-commit post-commit; do cp ../bin/hook .git/hooks/$name; done");
    sandbox.run("", "true");
    assert!(!sandbox.root().join("home/hooked").exists());
    assert_has(saved(&sandbox, "tracked.txt"), "<<<<<<<");
    assert_eq!(sandbox.sh(GIT_STATE), before);
}

#[test]
fn ignored_large_and_secret_files_are_left_out_and_listed() {
    let sandbox = Sandbox::with_repository();
    let agent = "echo '*.log' >.gitignore; echo x >build.log; echo KEY=1 >.env; mkdir keys; echo x >keys/id_rsa; echo x >.env.example
        head -c 10485761 /dev/zero >big.bin; git worktree add -q linked; mkfifo pipe; echo x >'odd
name'";
    sandbox.run("", agent);
    assert_eq!(saved_files(&sandbox), r".env.example .gitignore odd\nname tracked.txt");
    let mut left_out = column(&sandbox.report()["left_out"], "path");
    left_out.sort_by_key(ToString::to_string);
    assert_eq!(left_out, [".env", "big.bin", "keys/id_rsa", "linked/"]);
}

#[test]
fn restore_never_overwrites_newer_work() {
    let sandbox = Sandbox::with_repository();
    sandbox.run("", "echo agent >tracked.txt; echo agent >a.txt; echo agent >b.txt");
    sandbox.sh("echo mine >tracked.txt; echo mine >a.txt; rm b.txt");
    assert_eq!(sandbox.loopwarden("restore last").status.code(), Some(1));
    assert_eq!(sandbox.sh("cat tracked.txt a.txt b.txt"), "mine\nmine\nagent");
    assert_eq!(sandbox.json("restore last")["newer"], json!(["a.txt", "tracked.txt"]));
    assert_eq!(sandbox.sh("loopwarden restore last --into ../beside >/dev/null; cat ../beside/tracked.txt"), "agent");
}

#[test]
fn a_checkpoint_that_hangs_runs_out_of_time_and_says_so() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh("git config filter.slow.clean 'sleep 600'; echo '*.big filter=slow' >.gitattributes");
    let output = sandbox.run("--set checkpoint.timeout=2s", "echo x >a.big");
    assert!(output.status.success());
    assert_has(text(&output.stderr), "ran out of time");
    assert_eq!(column(&sandbox.report()["incidents"], "kind"), ["checkpoint"]);
    eventually("the filter to end", || sandbox.processes().is_empty().then_some(()));
}

#[test]
fn with_nothing_to_save_it_says_why() {
    for (sandbox, why) in
        [(Sandbox::new(), "not in a git repository"), (Sandbox::with_repository(), "no uncommitted work")]
    {
        sandbox.run("", "true");
        assert_eq!(sandbox.report()["checkpoint"], json!(null));
        assert_has(sandbox.sh("loopwarden show last"), why);
        assert_has(text(&sandbox.loopwarden("restore last").stderr), why);
    }
}

#[test]
fn restore_names_a_deletion_and_respects_a_later_one() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh("echo x >other.txt; git add .; commit other");
    sandbox.run("", "rm tracked.txt; echo y >other.txt");
    sandbox.sh("git checkout -q .; git rm -q other.txt; commit removed");
    let restored = sandbox.json("restore last");
    assert_eq!((&restored["deleted"], &restored["newer"]), (&json!(["tracked.txt"]), &json!(["other.txt"])));
}
