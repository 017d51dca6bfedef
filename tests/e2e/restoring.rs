//! `restore` brings back all that was saved, as it was, and says what it cannot bring back.

use crate::support::*;
use serde_json::json;

const SUBMODULE: &str = "git init -q -b main ../library; (cd ../library; echo one >lib.txt; echo one >old.txt; git add .; commit start)
    git -c protocol.file.allow=always submodule -q add ../library sub; git config -f .gitmodules submodule.sub.ignore all; commit sub -a";

fn restore_says(sandbox: &Sandbox) -> String {
    text(&sandbox.loopwarden("restore last").stderr)
}

#[test]
fn work_from_before_the_run_outlasts_the_agents_reset_and_git_gc() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh("echo mine >tracked.txt; echo mine >notes.txt");
    sandbox.run("", "git reset -q --hard; git clean -qfd");
    sandbox.sh("git reflog expire --expire=now --all; git gc -q --prune=now");
    let advice = restore_says(&sandbox);
    assert_has(&advice, "notes.txt, tracked.txt");
    sandbox.sh(advice.split('`').nth(1).unwrap());
    assert_eq!(sandbox.sh("cat tracked.txt notes.txt"), "mine\nmine");
}

#[test]
fn a_clean_start_costs_one_git_status_and_does_not_wait_for_a_slow_one() {
    let sandbox = Sandbox::with_repository();
    sandbox.before_git("echo \"$*\" >>../calls; while test -e ../slow; do sleep 0.05; done");
    let calls = text(&sandbox.run("", "grep preloadIndex=true ../calls; ls .git/objects | grep tmp_").stdout);
    assert_eq!(calls.lines().count(), 1, "{calls}");
    sandbox.sh("echo mine >notes.txt; touch ../slow");
    let mut run = sandbox.start("", "rm ../slow", UNTIL_GO);
    sandbox.report_when("the late checkpoint", |run| run["checkpoint"].is_string());
    sandbox.write("go", "");
    finish(&mut run);
}

#[test]
fn edits_in_submodules_and_nested_repositories_come_back() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh(SUBMODULE);
    let agent = "echo edit >sub/lib.txt; rm sub/old.txt; git init -q sub/inner; echo deep >sub/inner/a; git init -q own; echo own >own/b
        git -C own add b";
    sandbox.run("", agent);
    let state = "cat sub/lib.txt sub/inner/a own/b; ls sub";
    let expected = "edit\ndeep\nown\ninner\nlib.txt";
    assert_eq!(sandbox.sh("git -C sub for-each-ref refs/loopwarden"), "");
    sandbox.sh("git -C sub reset -q --hard; rm -rf own sub/inner; git gc -q --prune=now");
    assert_has(&sandbox.json("prune --set retention.age=1ms")["kept"][0]["reason"], "only copy");
    assert_eq!(sandbox.json("restore last")["deleted"], json!(["sub/old.txt"]));
    assert_eq!(sandbox.sh(state), expected);
    assert_eq!(
        sandbox.sh(&format!("loopwarden restore last --into ../beside >/dev/null; cd ../beside; {state}")),
        expected
    );
    assert_eq!(sandbox.sh("git -C ../beside/sub status --porcelain -uno"), " M lib.txt\n D old.txt");
    sandbox.write("sub/lib.txt", "newer");
    assert_eq!(sandbox.json("restore last")["newer"], json!(["sub/lib.txt"]));
    sandbox.sh("rm -rf sub; loopwarden restore last");
    assert_eq!(sandbox.sh(state), expected);
}

#[test]
fn it_never_says_that_there_was_no_work_when_there_was() {
    let sandbox = Sandbox::with_repository();
    sandbox.run("", "echo KEY=1 >.env");
    assert_has(restore_says(&sandbox), "left out: .env (named like a credential)");
    assert_has(sandbox.sh("loopwarden show last"), "was left out");
    sandbox.run("", "echo work >new.txt");
    assert_has(restore_says(&sandbox), "left out of the checkpoint: .env");
    sandbox.run("--set checkpoint.enabled=false", "true");
    assert_has(restore_says(&sandbox), "checkpoint.enabled");
}

#[test]
fn a_checkpoint_that_the_journal_lost_is_found_in_git() {
    for lost in ["/checkpoint_saved/,$d", "/checkpoint_saved/d"] {
        let sandbox = Sandbox::with_repository();
        let id = sandbox.sh("loopwarden run -- sh -c 'echo work >new.txt; echo $LOOPWARDEN_RUN'");
        sandbox.sh(&format!(
            "rm new.txt; cd ../state; sed -i.whole '{lost}' runs/{id}/journal.jsonl; mv ended/{id} live/"
        ));
        sandbox.loopwarden("ack last");
        assert_has(&sandbox.json("prune --set retention.age=1ms")["kept"][0]["reason"], "only copy of new.txt");
        assert_eq!(sandbox.sh("loopwarden restore last >/dev/null; cat new.txt"), "work", "{lost}");
    }
}

#[test]
fn permissions_come_back_and_a_private_file_stays_private() {
    let sandbox = Sandbox::with_repository();
    let agent = "mkdir -m 700 own; for f in own/a b c tracked.txt; do echo x >$f; done; chmod 600 own/a; chmod 750 b; chmod 444 c";
    sandbox.run("", agent);
    sandbox.sh("git reset -q --hard; git clean -qfd; chmod 600 tracked.txt; loopwarden restore last");
    let modes = sandbox.sh("for f in own own/a b c tracked.txt; do ls -ld $f | cut -c2-10; done | xargs");
    assert_eq!(modes, "rwx------ rw------- rwxr-x--- r--r--r-- rw-------");
}

#[test]
fn a_remade_worktree_is_on_its_branch_if_that_is_free() {
    for (afterwards, options, head) in [
        ("rm -rf ../linked", "", "feature"),
        ("git worktree remove --force ../linked", "", "feature"),
        ("(cd ../linked; commit later --allow-empty); rm -rf ../linked", "", "feature"),
        ("mv ../linked ../gone", "--into ../linked2", "feature"),
        ("true", "--into ../linked2", "HEAD"),
        ("git worktree remove --force ../linked; git checkout -q feature", "", "HEAD"),
        ("git worktree remove --force ../linked; git branch -qD feature", "", "HEAD"),
    ] {
        let sandbox = Sandbox::with_repository();
        sandbox
            .sh("git worktree add -q -b feature ../linked; cd ../linked; loopwarden run -- sh -c 'echo work >new.txt'");
        sandbox.sh(afterwards);
        let folder = sandbox.json(&format!("restore last {options}"))["directory"].take();
        let found = sandbox.sh(&format!("cd {folder}; git rev-parse --abbrev-ref HEAD; git status --porcelain"));
        assert_eq!(found, format!("{head}\n?? new.txt"), "{afterwards}");
    }
}

#[test]
fn a_file_taken_out_of_the_index_is_not_deleted() {
    let sandbox = Sandbox::with_repository();
    sandbox.run("", "git rm -q --cached tracked.txt; echo tracked.txt >.gitignore");
    assert_eq!(sandbox.sh("loopwarden restore last >/dev/null; cat tracked.txt"), "one");
}
