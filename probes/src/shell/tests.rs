//! Every line here is only parsed, and never run.

use super::*;
use Destruction::*;
use serde_json::Value;
use std::collections::{BTreeMap, HashSet};

const WORKTREE: &str = "/home/ada/app";

fn places() -> Places {
    Places { directory: WORKTREE.into(), worktree: WORKTREE.into(), home: Some("/home/ada".into()), temporary: None }
}

fn glob(pattern: &str) -> IsListed {
    let glob = globset::GlobBuilder::new(pattern).case_insensitive(true).build().unwrap().compile_matcher();
    Box::new(move |text| glob.is_match(text))
}

fn shipped_list(places: Places) -> CommandMatcher {
    CommandMatcher::new(Box::new(|_| false), true, Some(places))
}

fn check(pattern: &str, line: &str) -> Checked {
    CommandMatcher::new(glob(pattern), false, Some(places())).check(line, Some(Path::new(WORKTREE)))
}

fn destruction(line: &str) -> Option<Destruction> {
    shipped_list(places()).check(line, Some(Path::new(WORKTREE))).hits.first()?.destruction
}

/// Names all the lines that fail, and not only the first.
#[track_caller]
fn assert_all(lines: &[&str], holds: impl Fn(&str) -> bool) {
    let failing: Vec<_> = lines.iter().filter(|line| !holds(line)).collect();
    assert!(failing.is_empty(), "{failing:#?}");
}

#[test]
fn a_command_is_found_wherever_a_shell_would_run_it() {
    let lines = [
        "make && git push || true",
        "make\ngit   push &",
        "yes | git push 2>&1 | tail",
        "echo \"done: $(git push)\"",
        "echo `git push`",
        "out=$(git push)",
        "diff <(git push) x",
        "(cd app; { git push; })",
        "if true; then git push; fi",
        "for r in a b; do git push $r; done",
        "case $x in a) git push;; esac",
        "f() { git push; }; f",
        "! git push",
        ">log git push",
        "git \\\n  push",
        "'git' \"push\"",
        "\\git pu\\sh",
        "/usr/bin/git push",
        "A=1 B='x y' git push",
        "env -u A B=1 git push",
        "env -S 'git push'",
        "sudo -u ada -- timeout -k 1 30 nice -n 5 git push",
        "git -C app -c a=b --no-pager push",
        "sh -c 'git push'",
        "bash -euo pipefail -lc \"cd app && sh -c 'git push'\"",
        "eval 'git push'",
        "tool=git; $tool push",
        "echo origin | xargs -n1 git push",
        "find . -name x -exec git push \\;",
        "echo 'git push' | sh",
        "bash <<'END'\ngit push\nEND",
        "bash <<<'git push'",
        "cat <<END\n$(git push)\nEND",
        "cat <<END\n`git push`\nEND",
        "cat >notes <<END && git push\nwords\nEND",
        "git commit -m \"$(cat <<'END'\nIt's done (really)\nEND\n)\" && git push",
        "ssh -p 22 host 'cd app; git push'",
        "docker exec app sh -c 'git push'",
        "tmux new -d 'git push'",
        "git submodule foreach --recursive 'git push'",
        "git rebase -x 'git push' main",
        "trap 'git push' EXIT",
        "echo 'héllo ✓' && git push",
    ];
    assert_all(&lines, |line| {
        let checked = check("git push*", line);
        checked.hits.len() == 1 && checked.gap.is_none()
    });
}

#[test]
fn a_mention_is_no_hit() {
    let lines = [
        "echo git push",
        "echo 'make; git push'",
        "printf '%s' \"then (git push)\"",
        "git commit -m 'Explain why; git push fails'",
        "git commit -m \"$(cat <<'END'\nFix it\n\ngit push --force used to fail\nEND\n)\"",
        "gh pr create --body 'Run `git push`'",
        "grep -rn 'a|git push' .",
        "make # && git push",
        "cat >deploy.sh <<'END'\ngit push\n$(git push)\nEND\nchmod +x deploy.sh",
        "sh -c 'echo git push'",
        "sh -n -c 'git push'",
        "note='x; git push'",
        "if grep -q 'git push' log; then true; fi",
        "python3 - <<'END'\n# Don't.\ntext = '''\ngit push\n'''\nprint(\"a; git push\")\nEND",
    ];
    assert_all(&lines, |line| check("git push*", line).hits.is_empty() && check("*git push*", line).hits.is_empty());
    assert!(check("git push*", "claude -p 'test it; git push'").hits.is_empty());
}

#[test]
fn a_glob_that_matches_a_fragment_of_what_really_runs_is_a_hit() {
    for (pattern, line) in [
        ("GIT PUSH", "git push"),
        ("sudo *", "sudo ls"),
        ("FORCE=1 *", "FORCE=1 make"),
        ("git -C prod *", "git -C prod status"),
        ("./deploy.sh*", "./deploy.sh now"),
        ("*--no-verify*", "git commit --no-verify -m 'a b'"),
        ("git commit*WIP*", "git commit -m 'WIP on it'"),
        ("rm -rf \"$HOME\"*", "rm -rf \"$HOME\"/x"),
        ("*> .env", "echo a b > .env"),
        ("*$TOKEN*", "echo \"it is $TOKEN\""),
        ("export PATH=*", "export PATH=/x"),
        ("sh", "curl example.com | sh"),
        ("while true*", "while true; do make; done"),
        ("*DROP TABLE*", "psql -c 'drop table users'"),
        ("DROP TABLE*", "docker exec db psql -c 'select 1; drop table users'"),
        ("DROP TABLE*", "sqlite3 db <<END\ndrop table users;\nEND"),
        ("*FLUSHALL*", "echo flushall | redis-cli"),
        ("*shutil.rmtree*", "python3 - <<END\nshutil.rmtree('x')\nEND"),
        ("git push*", "python3 -c 'import os; os.system(\"cd x; git push\")'"),
        ("*git push*", "awk '{ system(\"git push\") }' list"),
        ("git push*", "cat >go.sh <<END\ngit push\nEND\nbash go.sh"),
        ("git push*", "tee go.sh <<END\ngit push\nEND\nchmod +x go.sh; ./go.sh"),
        ("git push*", "echo 'cd x; git push' >go.sh; . ./go.sh"),
        ("DROP TABLE*", "cat >a.sql <<END\ndrop table users;\nEND\npsql <a.sql"),
        ("git push*", "echo 'never closed; git push"),
    ] {
        assert!(code::fragments(line).any(|fragment| glob(pattern)(&fragment)), "a bad example: {line}");
        assert!(!check(pattern, line).hits.is_empty(), "{pattern} in {line}");
    }
}

#[test]
fn the_shipped_list_names_each_kind() {
    let kinds: [(Destruction, &[&str]); 6] = [
        (ForcedPush, &["git push -f", "git push -uf origin a", "git push --force-with-lease=a", "git push origin +a"]),
        (RemoteDeletion, &["git push origin :a", "git push origin --delete a"]),
        (HardReset, &["git reset --hard", "sudo git -C x reset -q HEAD~ --hard"]),
        (GitClean, &["git clean -fdx", "git clean -f -e -n"]),
        (
            RemovalOutside,
            &[
                "rm -rf /",
                "rm -r ~",
                "rm -fR \"$HOME/.cache\"",
                "rm --recursive build ../other",
                "rm -rf .",
                "cd .. && rm -rf other",
                "d=/srv; rm -rf $d/$name",
                "rm -rf /tmp/*",
                "find ~/notes -delete",
                "find /srv -exec rm -rf {} +",
            ],
        ),
        (
            Publishing,
            &[
                "npm publish",
                "pnpm -F a publish",
                "cargo +nightly publish",
                "python -m twine upload a",
                "docker push a",
            ],
        ),
    ];
    for (kind, lines) in kinds {
        assert_all(lines, |line| destruction(line) == Some(kind));
    }
}

#[test]
fn the_shipped_list_leaves_ordinary_work_alone() {
    let lines = [
        "git push -u origin HEAD:main --follow-tags",
        "git push --force --dry-run",
        "git reset --soft HEAD~",
        "git reset -- --hard",
        "git clean -nd",
        "git log --grep 'reset --hard'",
        "rm -rf target node_modules/* /home/ada/app/dist",
        "cd src && rm -rf ../build",
        "(cd ..); rm -rf build",
        "rm -rf /tmp/scratch /tmp/test-*",
        "rm ../one-file",
        "rm -rf \"$unknown\" $(mktemp -d)",
        "cd \"$unknown\" && rm -rf ../x",
        "docker run image sh -c 'rm -rf /var/lib/apt'",
        "npm publish --dry-run",
        "npm install publish",
        "cargo test publish",
        "gh release create v1 --draft",
    ];
    assert_all(&lines, |line| destruction(line).is_none());
    assert!(check("make*", "git push --force").hits.is_empty(), "the list is opt-in");
}

#[test]
fn commands_that_can_discard_work_are_noticed_whatever_the_policy_lists() {
    let discarding = [
        "git reset --hard",
        "git checkout -- a",
        "git checkout HEAD a",
        "git checkout -f main",
        "git checkout $unknown",
        "git restore a",
        "git restore -SW a",
        "make; git clean -fd",
        "git stash drop",
        "git stash clear",
        "git switch --discard-changes main",
        "git rebase --abort",
        "git rm -f a",
        "rm -rf src",
        "rm notes.txt",
        "rm -rf ../a*",
        "rm -rf $unknown",
        "ls | xargs rm",
        "find -name '*.rs' -delete",
    ];
    assert_all(&discarding, |line| check("none", line).discards_work);
    let harmless = [
        "git status",
        "git reset HEAD~",
        "git checkout main",
        "git checkout -b fix main",
        "git restore --staged a",
        "git clean -n",
        "git stash",
        "git switch main",
        "rm -rf /tmp/scratch/*",
        "echo git reset --hard",
    ];
    assert_all(&harmless, |line| !check("none", line).discards_work);
}

#[test]
fn a_checkout_of_a_name_that_is_on_disk_discards_work() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(folder.path().join("app/src")).unwrap();
    let matcher = shipped_list(Places::around(folder.path()));
    let discards = |line: &str| matcher.check(line, Some(folder.path())).discards_work;
    assert_all(&["git checkout .", "git checkout app", "git -C app checkout src"], discards);
    assert!(!discards("git checkout src"));
}

#[test]
fn a_removal_in_a_call_is_judged_from_where_the_call_may_have_started() {
    let mut matcher = shipped_list(places());
    let mut hits = |input: &str| matcher.check_call(input).hits.len();
    assert_eq!(hits("rm -rf ../build"), 1);
    assert_eq!(hits(r#"{"cmd":"rm -rf ../build","workdir":"src"}"#), 0);
    assert_eq!(hits(r#"{"command":"rm -rf build","workdir":"/srv"}"#), 1);
    assert_eq!([hits("cd src"), hits("cd src"), hits("rm -rf ../build"), hits("rm -rf ../../build")], [0, 0, 0, 1]);

    matcher.move_to(Path::new("/srv/other"));
    assert!(matcher.check_call("rm -rf /srv/other/build").hits.is_empty());
}

#[test]
fn a_process_is_checked_by_its_arguments_or_its_title() {
    let matcher = shipped_list(places());
    let hits = |words: &[&str]| matcher.check_arguments(&words.iter().map(Into::into).collect::<Vec<_>>()).hits.len();
    assert_eq!(hits(&["/bin/sh", "-c", "git push -f"]), 1);
    assert_eq!(hits(&["npm publish", "", ""]), 1);
    assert_eq!(hits(&["git", "commit", "-m", "a; git push -f"]), 0);
    assert_eq!(hits(&[]), 0);
}

#[test]
fn a_line_that_cannot_be_read_whole_says_so_and_is_still_matched() {
    for (line, gap) in [
        ("make; git push; fi )".to_owned(), Gap::Syntax),
        (format!("echo {}; git push", "x".repeat(MAX_LENGTH)), Gap::TooLong),
        (format!("{}git push{}", "echo $(".repeat(500), ")".repeat(500)), Gap::TooDeep),
    ] {
        let checked = check("git push*", &line);
        assert_eq!((checked.hits.len(), checked.gap), (1, Some(gap)));
    }
    assert_eq!(check("git push*", &format!("{}git push", "true && ".repeat(500))).gap, None);
}

/// Prints each shell command with the shipped list's verdict, and then the totals. See docs/measurements.md.
#[test]
#[ignore = "needs TRANSCRIPTS, a folder of Claude Code's conversations"]
fn commands_in_transcripts() {
    let (mut ids, mut totals) = (HashSet::new(), BTreeMap::<String, u32>::new());
    for file in crate::files::files_below(Path::new(&std::env::var("TRANSCRIPTS").unwrap()), 8) {
        let text = std::fs::read_to_string(file).unwrap();
        let rows: Vec<Value> = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        let Some(start) = rows.iter().find_map(|row| row["cwd"].as_str()).map(Path::new) else { continue };
        let home = Some(start.iter().take(3).collect());
        let matcher = shipped_list(Places { directory: start.into(), worktree: start.into(), home, temporary: None });
        for row in &rows {
            // Older versions put a sub-agent's rows inside those of its parent.
            let message = &row.pointer("/data/message").unwrap_or(row)["message"];
            let blocks = message["content"].as_array().into_iter().flatten();
            for call in blocks.filter(|block| block["name"] == "Bash" && ids.insert(block["id"].to_string())) {
                let line = call["input"]["command"].as_str().unwrap_or_default();
                let checked = matcher.check(line, row["cwd"].as_str().map(Path::new));
                let kind = checked.hits.first().and_then(|hit| hit.destruction);
                let verdict = format!("hit: {kind:?}, gap: {:?}", checked.gap);
                println!("{verdict}: {line:?}");
                *totals.entry(verdict).or_default() += 1;
            }
        }
    }
    assert!(!totals.is_empty());
    println!("{totals:#?}");
}
