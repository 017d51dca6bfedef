//! `diff`, and `changes` in `show` and `report`.

use crate::support::terminal::Terminal;
use crate::support::*;
use serde_json::{Value, json};

const WORK: &str = "echo two >tracked.txt; commit Second -a; printf 'a\\nb\\n' >new.txt";

fn counts(files: u32, insertions: u32, deletions: u32) -> Value {
    json!({ "files": files, "insertions": insertions, "deletions": deletions })
}

#[test]
fn a_diff_has_the_runs_commits_and_loose_files_and_nobody_elses() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh("echo mine >before.txt; git config diff.external false; git config diff.noprefix true");
    let agent = format!("{WORK}; printf '\\0\\1' >new.bin; echo KEY=1 >.env; echo printed");
    sandbox.write("../agent", agent);
    sandbox.sh("loopwarden run -- sh ../agent >run.log; echo later >>tracked.txt; commit Later -a");
    assert_eq!(sandbox.report()["changes"], counts(3, 3, 1));
    assert_has(text(&sandbox.loopwarden("diff last").stderr), ".env (named like a credential)");
    assert_has(sandbox.sh("loopwarden diff last --stat"), "3 files changed, 3 insertions(+), 1 deletion(-)");
    let applied = "git worktree add -q ../copy HEAD~2; cd ../copy; loopwarden diff last | git apply; ls -A | xargs; cat tracked.txt";
    assert_eq!(sandbox.sh(applied), ".git new.bin new.txt tracked.txt\ntwo");
    for view in ["show last", "report"] {
        let shown = sandbox.sh(&format!("loopwarden {view}"));
        assert!(shown.contains("3 files, +3 -1") && shown.contains(" main"), "{shown}");
    }
}

#[test]
fn a_diff_outlasts_the_worktree_the_branch_and_the_repository() {
    let sandbox = Sandbox::with_repository();
    let agent = "echo https://me:hunter22@example.com >tracked.txt; commit Second -a";
    sandbox.sh(&format!("git worktree add -qb fix ../fix; cd ../fix; loopwarden run -- sh -c '{agent}'"));
    assert_has(sandbox.sh("git worktree remove ../fix; loopwarden diff last"), "-one\n+https://me:hunter22@");
    for loss in ["git branch -qD fix; git reflog expire --expire=now --all; git gc -q --prune=now", "rm -rf .git"] {
        assert_has(sandbox.sh(&format!("{loss}; loopwarden diff last")), "-one\n+https://me:[redacted]@");
        assert_has(sandbox.sh("loopwarden diff last --stat"), "1 file changed");
    }
}

#[test]
fn changes_are_counted_wherever_the_work_ends_up() {
    for (setup, options, agent, expected) in [
        (":", "", WORK, Value::Null),
        (Sandbox::FIRST_COMMIT, "", "true", counts(0, 0, 0)),
        (Sandbox::FIRST_COMMIT, "--set checkpoint.enabled=false", WORK, counts(2, 3, 1)),
        (
            Sandbox::FIRST_COMMIT,
            "",
            "git switch -qc fix; echo two >tracked.txt; commit Two -a; git switch -q main",
            counts(1, 1, 1),
        ),
        (Sandbox::FIRST_COMMIT, "", "echo two >tracked.txt; commit Two -a; git reset -q --hard HEAD~", counts(0, 0, 0)),
        ("git init -q", "", "echo a >a", counts(1, 1, 0)),
        (":", "", Sandbox::FIRST_COMMIT, counts(1, 1, 0)),
    ] {
        let sandbox = Sandbox::new();
        sandbox.sh(setup);
        sandbox.run(options, agent);
        assert_eq!(sandbox.report()["changes"], expected, "{options} {agent}");
        let diff = sandbox.loopwarden("diff last");
        let files = text(&diff.stdout).matches("diff --git").count();
        assert_eq!(diff.status.success().then_some(files as u64), expected["files"].as_u64(), "{options} {agent}");
    }
}

#[test]
fn a_first_commit_made_while_a_new_repository_is_being_read_is_the_runs() {
    let sandbox = Sandbox::new();
    let hold = format!("cd {}; : >../asked; {UNTIL_GO}", sandbox.work.display());
    sandbox.before_git(&format!("case $* in *--verify*main) ({hold}); esac"));
    let wait = "git init -q -b main; echo go >.git/info/exclude; until test -e ../asked; do sleep 0.05; done";
    sandbox.run("", &format!("{wait}; echo a >a; git add a; commit First; : >go"));
    assert_eq!(sandbox.report()["changes"], counts(1, 1, 0));
}

#[test]
fn a_live_runs_diff_is_current_and_cannot_drive_the_terminal() {
    let sandbox = Sandbox::with_repository();
    let mut run =
        sandbox.start("", &format!("{WORK}; printf '\\033]0;owned\\007\\n' >bait; echo KEY=1 >.env"), UNTIL_GO);
    assert_eq!(sandbox.report()["changes"], counts(3, 4, 1));
    let shown = Terminal::running(&sandbox, &[BINARY, "diff", "last"]).expect("+two");
    assert!(shown.contains("owned") && !shown.contains("\x1b]") && !shown.contains("KEY"), "{shown:?}");
    assert_eq!(sandbox.sh("git fsck --unreachable"), "");
    assert_eq!(sandbox.sh("git status --short | xargs"), "?? .env ?? bait ?? new.txt");
    sandbox.write("go", "");
    finish(&mut run);
}

#[test]
fn a_lost_runs_changes_are_counted_from_its_last_checkpoint() {
    let sandbox = Sandbox::with_repository();
    let mut run = sandbox.start("--set checkpoint.every=50ms", WORK, UNTIL_GO);
    eventually("the checkpoint", || {
        sandbox
            .sh("git grep -l b $(git for-each-ref --format='%(refname)' refs/loopwarden) -- new.txt || :")
            .contains(":new.txt")
            .then_some(())
    });
    sandbox.kill_supervisors("last");
    finish(&mut run);
    assert_eq!(sandbox.json("report")["died"][0]["changes"], counts(2, 3, 1));
}
