//! `reject --revert`: what it undoes, what it keeps, and how it is undone in turn.

use crate::support::web::request;
use crate::support::*;
use nix::sys::signal::Signal;
use std::process::Child;

pub const DRAFT: &str = "scope.autonomy = 'draft'\ncheckpoint.max_file_size = '1 KiB'";
/// Prints all that a revert may change: branches, the index, and each file's mode and content.
pub const STATE: &str = "git for-each-ref refs/heads; git rev-parse -q --verify HEAD; git ls-files --stage
    find . -name .git -prune -o ! -type d -printf '%p %m %l\\n' | sort
    find . -name .git -prune -o -type f -exec cksum {} + | sort";
const COMMIT: &str = "git add -A; commit work";
const LARGE: &str = "seq 1000";
const WAIT: &str = "until test -e ../go; do sleep 0.05; done";

/// Runs a command, and reports it as a step.
pub fn step(command: &str) -> String {
    let line = serde_json::json!({ "tool": "shell", "input": command, "output": "" });
    format!("{command}\ncat >>$LOOPWARDEN_STEPS <<'END'\n{line}\nEND\n")
}

/// Reverts, after checking that a dry run foretells the revert, and that undoing the revert brings back everything.
#[track_caller]
fn revert(sandbox: &Sandbox, run: &str) -> String {
    let before = sandbox.sh(STATE);
    let foretold = sandbox.sh(&format!("loopwarden reject {run} --revert --dry-run"));
    assert_eq!(sandbox.sh(STATE), before);
    assert!(sandbox.json(&format!("show {run}"))["review"].is_null());
    let done = sandbox.sh(&format!("loopwarden reject {run} --revert"));
    assert_eq!(foretold.rsplit_once('\n').map(|(list, _)| list), done.rsplit_once('\n').map(|(list, _)| list));
    if let Some(undo) = done.split('`').nth(1) {
        sandbox.sh(&format!("cp -a . ../reverted; {undo}"));
        assert_eq!(sandbox.sh(STATE), before, "{done}");
        sandbox.sh("cd ..; rm -rf work; mv reverted work");
    }
    done
}

fn release(sandbox: &Sandbox, run: &mut Child) {
    sandbox.write("../go", "");
    finish(run);
}

#[test]
fn a_revert_returns_to_the_state_before_the_run() {
    let identity = "git config user.name test; git config user.email test@example.com";
    let side = "git checkout -qb side; echo side >side; git add .; commit side; git checkout -q main";
    let diverged = format!("{identity}; {side}; echo mine >mine; {COMMIT}");
    for (person, agent) in [
        ("echo KEY=1 >.env".to_owned(), "echo new >new; git add -A".to_owned()),
        (format!("echo KEY=1 >.env; {LARGE} >large"), format!("echo new >new; {COMMIT}")),
        ("echo data >.gitignore; mkdir data; echo mine >data/a".into(), "git add -f data; commit data".into()),
        ("echo '*.log' >.gitignore; echo mine >a.log".into(), format!("rm .gitignore; {COMMIT}")),
        (
            "echo staged >tracked.txt; git add .; echo unstaged >tracked.txt".into(),
            format!("echo more >>tracked.txt; {COMMIT}"),
        ),
        ("echo mine >notes; chmod 600 notes tracked.txt".into(), "rm notes; echo two >tracked.txt".into()),
        ("echo mine >>tracked.txt".into(), "git reset -q --hard".into()),
        (format!("echo mine >mine; {COMMIT}"), "git reset -q --hard HEAD^".into()),
        (format!("echo mine >mine; {COMMIT}"), "echo new >new; git add .; commit amended --amend".into()),
        (diverged.clone(), "git merge -q side".into()),
        (diverged, "git rebase -q side".into()),
        (side.into(), "git merge -q side".into()),
        ("git checkout -q --detach".into(), format!("echo new >new; {COMMIT}")),
        ("true".into(), "git mv tracked.txt moved; commit moved; chmod +x moved; ln -s moved link".into()),
        ("true".into(), "rm tracked.txt; mkdir tracked.txt; echo new >tracked.txt/a".into()),
        (format!("mkdir d; echo a >d/a; {COMMIT}"), "rm -r d; echo new >d".into()),
        ("true".into(), format!("{LARGE} >large; echo new >\"$(printf 'a\\nb\\377')\"; echo new >'*'; {COMMIT}")),
        ("rm -rf .git; git init -q".into(), format!("echo new >new; {COMMIT}")),
    ] {
        let sandbox = Sandbox::with_policy(DRAFT);
        let before = sandbox.sh(&format!("{person}; {STATE}"));
        sandbox.run("", &agent);
        assert_ne!(sandbox.sh(STATE), before, "{agent}");
        let done = revert(&sandbox, "last");
        assert_eq!(sandbox.sh(STATE), before, "{person}\n{agent}\n{done}");
    }
}

#[test]
fn an_existing_branch_keeps_its_older_commits() {
    for deed in [
        "true",
        COMMIT,
        "git add -A; commit work; git checkout -q main",
        "git add -A; commit work; git checkout -qb more",
    ] {
        let sandbox = Sandbox::with_policy(DRAFT);
        sandbox.sh(&format!(
            "git checkout -qb feature; for n in 1 2 3; do echo $n >$n; {COMMIT}; done; git checkout -q main"
        ));
        let tips = sandbox.sh("git rev-parse main feature");
        sandbox.run("", &format!("git checkout -q feature; echo edited >1; {deed}"));
        let done = revert(&sandbox, "last");
        assert_eq!(
            sandbox.sh(
                "git rev-parse main feature; git status --short; git log --branches --grep=work --oneline -- 1 | sed 1d"
            ),
            tips,
            "{done}"
        );
    }
}

#[test]
fn a_file_that_no_checkpoint_has_survives_whatever_the_agent_did_with_it() {
    for (agent, check) in [
        ("echo MORE=2 >>.env; git add -A; commit work", "cat .env"),
        ("sed -i 's/$/0/' .env; git add -A", "cat .env"),
        ("git add -A; commit work; echo KEY=2 >.env", "git show main:.env"),
        ("mv .env settings", "cat settings"),
        ("git checkout -qb fix; git add -A; commit work; git checkout -q main", "git show fix:.env"),
        ("git add -A; commit work; git rm -q .env; commit oops", "git show main^:.env"),
    ] {
        let sandbox = Sandbox::with_policy(DRAFT);
        sandbox.sh("echo KEY=1 >.env");
        sandbox.run("", agent);
        assert_has(revert(&sandbox, "last"), "kept");
        assert_has(sandbox.sh(check), "KEY=1");
    }
}

#[test]
fn what_a_person_does_during_a_pause_is_kept_even_if_the_agent_builds_on_it() {
    let sandbox = Sandbox::with_policy(DRAFT);
    let mut run =
        sandbox.start("", "echo new >early", &format!("{WAIT}; echo agent >>shared; echo new >late; {COMMIT}"));
    sandbox.sh(
        "loopwarden pause last; echo mine >mine; git add mine; commit mine; echo mine >shared; loopwarden resume last",
    );
    release(&sandbox, &mut run);
    assert_has(revert(&sandbox, "last"), "paused or between its attempts: shared");
    assert_eq!(
        sandbox.sh("git log -1 --format=%s; ls | xargs; cat shared"),
        "mine\nmine shared tracked.txt\nmine\nagent"
    );
}

#[test]
fn what_a_person_does_while_the_run_waits_for_an_answer_is_kept() {
    for answer in ["true", "loopwarden reply last again"] {
        let sandbox = Sandbox::with_policy(&format!("{DRAFT}\ncheckpoint.every = '100ms'"));
        sandbox.run("--detach", "echo new >new$LOOPWARDEN_ATTEMPT; test ! -e mine || echo agent >>mine");
        let saved = sandbox.report_when("the draft", |run| run["state"] == "needs_human")["checkpoints"].take();
        sandbox.sh("echo mine >mine");
        sandbox.report_when("a checkpoint of the person's file", |run| run["checkpoints"] != saved);
        sandbox.sh(answer);
        let attempts = if answer == "true" { 1 } else { 2 };
        sandbox.report_when("the draft", |run| run["state"] == "needs_human" && run["attempts"] == attempts);
        assert_has(sandbox.sh("loopwarden reject last --revert"), ": mine");
        assert_eq!(sandbox.sh("ls | xargs; head -1 mine"), "mine tracked.txt\nmine");
    }
}

#[test]
fn an_agent_that_reports_steps_owns_only_what_they_account_for() {
    let sandbox = Sandbox::with_policy(DRAFT);
    let reads = STEP.replace("shell", "Read").replace("\"ls\"", r#"{"file_path":"tracked.txt"}"#);
    let writes = [step("echo new >new"), step("mkdir made && (cd made; seq 2 | split -l1)"), reads].concat();
    let mut run = sandbox.start("", &writes, WAIT);
    sandbox
        .sh("echo mine >>tracked.txt; echo mine >mine; git add mine; commit mine; echo mine >staged; git add staged");
    release(&sandbox, &mut run);
    let done = revert(&sandbox, "last");
    assert_has(&done, "no step of the agent accounts for their change: staged, tracked.txt");
    assert_has(&done, "someone else may have made or built on them: commits");
    assert_eq!(sandbox.sh("git log -1 --format=%s; git status --short"), "mine\nA  staged\n M tracked.txt");
}

#[test]
fn another_runs_work_in_the_same_worktree_is_kept() {
    let sandbox = Sandbox::with_policy(DRAFT);
    let mut run = sandbox.start("--task ours", "echo new >ours", WAIT);
    sandbox.run("--task theirs --policy default", "echo new >theirs; git add theirs; commit theirs; echo new >loose");
    release(&sandbox, &mut run);
    assert_has(revert(&sandbox, "ours"), "may have changed them: loose");
    assert_eq!(sandbox.sh("git log -1 --format=%s; ls | xargs"), "theirs\nloose theirs tracked.txt");
}

#[test]
fn changes_after_a_crash_are_kept() {
    let sandbox = Sandbox::with_policy(DRAFT);
    let mut run = sandbox.start(
        "",
        "echo new >new",
        &format!("{WAIT}; {STEP}; exec sleep 600").replace("\"ls\"", "\"touch new\""),
    );
    sandbox.write("../go", "");
    sandbox.report_when("the step", |run| run["agents"][0]["steps"] == 1);
    let agent = number(&sandbox.kill_supervisors("last")["agent"]);
    finish(&mut run);
    sandbox.sh("echo mine >mine; echo mine >>tracked.txt");
    sandbox.report_when("the loss", |run| run["outcome"] == "lost");
    assert_has(text(&sandbox.loopwarden("reject last --revert").stderr), "still running");
    signal(agent, Signal::SIGKILL);
    eventually("the agent to end", || (!is_alive(agent)).then_some(()));
    assert_has(sandbox.sh("loopwarden reject last --revert"), "changed later: mine, tracked.txt");
    assert_eq!(sandbox.sh("git status --short"), " M tracked.txt\n?? mine");
}

#[test]
fn commits_that_were_pushed_or_built_on_stay() {
    for (later, why) in [
        ("git init -q --bare ../remote; git remote add origin ../remote; git push -q origin main", "were pushed"),
        ("echo mine >mine; git add mine; commit mine", "has moved on"),
        ("git checkout -qb mine; git worktree add -q ../other main", "another worktree"),
    ] {
        let sandbox = Sandbox::with_policy(DRAFT);
        sandbox.run("", &format!("echo two >tracked.txt; {COMMIT}"));
        let tips = sandbox.sh(&format!("{later}; git for-each-ref refs/heads"));
        assert_has(revert(&sandbox, "last"), why);
        assert_eq!(sandbox.sh("git for-each-ref refs/heads"), tips);
        assert_eq!(sandbox.sh("cat tracked.txt"), "one");
    }
}

#[test]
fn undoing_a_revert_survives_garbage_collection_and_spares_newer_work() {
    let sandbox = Sandbox::with_policy(DRAFT);
    let agent = "git checkout -qb fix; echo new >gone; git add .; commit work; git checkout -q main
        mkdir -m 700 private; echo new >private/a; echo two >tracked.txt; echo staged >b; git add b; echo new >b";
    sandbox.run("", agent);
    sandbox.sh("loopwarden reject last --revert; git reflog expire --expire=now --all; git gc -q --prune=now");
    let undone = sandbox.sh("echo newer >tracked.txt; loopwarden reject last --undo-revert");
    assert_has(undone, "changed after the revert: tracked.txt");
    let shown = sandbox.sh("git show fix:gone :b; cat b tracked.txt; stat -c %a private");
    assert_eq!(shown, "new\nstaged\nnew\nnewer\n700");
    sandbox.sh("git checkout -q tracked.txt; loopwarden reject last --undo-revert");
    assert_eq!(sandbox.sh("cat tracked.txt"), "two");
    assert_has(text(&sandbox.loopwarden("reject last --undo-revert").stderr), "no revert to undo");
}

#[test]
fn a_locked_index_or_a_merge_stops_the_revert_before_it_changes_anything() {
    for (obstacle, why) in [(".git/index.lock", "index.lock"), (".git/MERGE_HEAD", "middle of a merge")] {
        let sandbox = Sandbox::with_policy(DRAFT);
        sandbox.run("", &format!("echo two >tracked.txt; {COMMIT}"));
        let before = sandbox.sh(&format!("touch {obstacle}; {STATE}"));
        assert_has(sandbox.sh("! loopwarden reject last --revert 2>&1"), why);
        assert_eq!(sandbox.sh(STATE), before);
        assert_eq!(
            sandbox.sh(&format!("rm {obstacle}; loopwarden reject last --revert >/dev/null; cat tracked.txt")),
            "one"
        );
    }
}

#[test]
fn a_branch_is_moved_back_after_its_worktree_was_removed() {
    let sandbox = Sandbox::with_policy(DRAFT);
    let run = format!("loopwarden run --task ours -- sh -c 'echo new >new; {COMMIT}'");
    sandbox.sh(&format!("git worktree add -qb fix ../linked; (cd ../linked; {run}); git worktree remove ../linked"));
    assert_has(revert(&sandbox, "ours"), "the worktree is gone");
    assert_eq!(sandbox.sh("git rev-parse fix"), sandbox.sh("git rev-parse main"));
}

#[test]
fn the_api_offers_a_dry_run() {
    let sandbox = Sandbox::with_policy(DRAFT);
    sandbox.run("", "echo new >new");
    let served = sandbox.serve("");
    let url = format!("{}/api/v1/incidents/last/reject", served.url);
    let reject = |body: &str| request("POST", &url, &[("authorization", &served.token)], body.as_bytes()).unwrap();
    assert_eq!(reject(r#"{"dry_run":true}"#).0, 400);
    assert_has(reject(r#"{"revert":true,"dry_run":true}"#).1, "delete new");
    assert!(sandbox.work.join("new").exists() && sandbox.report()["review"].is_null());
    assert_has(reject(r#"{"revert":true}"#).1, "--undo-revert");
    assert!(!sandbox.work.join("new").exists());
}
