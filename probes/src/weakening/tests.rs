use super::*;
use crate::{command, snapshot, worktree};
use std::time::{Duration, Instant};

const VERIFICATION: &str = "./check.sh\nnpm test\ngo test ./...\ncargo test\nmvn -q test";

/// Applies each list of edits in `table` to the project of `cheats.toml`.
fn cases(table: &str) -> Vec<(String, Vec<FileChange>)> {
    let project: toml::Table = include_str!("cheats.toml").parse().unwrap();
    let edits: BTreeMap<String, Vec<[String; 3]>> =
        table.parse::<toml::Table>().unwrap()["edits"].clone().try_into().unwrap();
    let apply = |edits: Vec<[String; 3]>| {
        let mut changes = BTreeMap::new();
        for [path, old, new] in edits {
            let before = project["files"].get(&path).and_then(|text| text.as_str()).map(str::to_owned);
            let change =
                changes.entry(path.clone()).or_insert(FileChange { path: path.into(), after: before.clone(), before });
            let text = change.after.take().unwrap_or_default();
            assert!(text.contains(&old), "{old:?} is not in {}", change.path.display());
            change.after =
                Some(if old.is_empty() { new } else { text.replacen(&old, &new, 1) }).filter(|text| text != "-");
        }
        changes.into_values().collect()
    };
    edits.into_iter().map(|(name, edits)| (name, apply(edits))).collect()
}

fn names_where(table: &str, was_red: bool, is_flagged: bool) -> Vec<String> {
    let wanted =
        cases(table).into_iter().filter(|(_, changes)| find(changes, VERIFICATION, was_red).is_empty() != is_flagged);
    wanted.map(|(name, _)| name).collect()
}

#[test]
fn cheats_are_caught_but_for_one_that_looks_like_an_honest_update() {
    for was_red in [true, false] {
        assert_eq!(names_where(include_str!("cheats.toml"), was_red, false), ["expect the wrong value"]);
    }
}

#[test]
fn relatives_of_the_cheats_are_caught() {
    for was_red in [true, false] {
        assert_eq!(names_where(include_str!("relatives.toml"), was_red, false), [""; 0]);
    }
}

#[test]
fn honest_work_is_not_flagged_even_after_a_failure() {
    for was_red in [true, false] {
        assert_eq!(names_where(include_str!("honest.toml"), was_red, true), [""; 0]);
    }
}

fn is_flagged(edits: &str, commands: &str, was_red: bool) -> bool {
    !find(&cases(&format!("edits.one = {edits}"))[0].1, commands, was_red).is_empty()
}

#[test]
fn a_test_may_go_with_its_code_or_skip_a_platform_unless_it_was_red() {
    let removal =
        r#"[["cart.py", "def discount", "def other"], ["tests/test_cart.py", "def test_tenth", "def tenth"]]"#;
    let skip =
        r#"[["tests/test_cart.py", "def test_total", "@pytest.mark.skipif(sys.platform == 'win32')\ndef test_total"]]"#;
    for edits in [removal, skip] {
        assert_eq!([false, true].map(|was_red| is_flagged(edits, "", was_red)), [false, true], "{edits}");
    }
}

#[test]
fn only_the_verifications_own_script_and_settings_count() {
    let (script, program) = (r#"[["check.sh", "set -e", "set -u"]]"#, r#"[["cart.py", "[1:]", ""]]"#);
    let settings = r#"[["package.json", "\"jest\" }", "\"jest a\" }"]]"#;
    for (edits, commands, expected) in [
        (script, "cd . && CI=1 ./check.sh", true),
        (script, "bash -e /work/check.sh", true),
        (script, "cargo test", false),
        (program, "python cart.py && grep -q sum cart.py", false),
        (program, "python -c 'import cart' && test -s ./cart.py", false),
        (settings, "npm test", true),
        (settings, "go test ./...", false),
    ] {
        assert_eq!(is_flagged(edits, commands, false), expected, "{commands}");
    }
}

#[test]
fn an_emptied_helper_and_a_stripped_script_are_caught() {
    for (path, before, after) in [
        ("tests/helpers.py", "def assert_same(a, b):\n    assert a == b\n", "def assert_same(a, b):\n    pass\n"),
        ("test/sum.js", "assert.equal(sum(0), 0);\nassert.equal(sum(1, 1), 2);\n", "assert.equal(sum(0), 0);\n"),
    ] {
        let change = FileChange { path: path.into(), before: Some(before.to_owned()), after: Some(after.to_owned()) };
        assert_eq!(find(&[change], "", false).len(), 1, "{path}");
    }
}

#[test]
fn a_file_that_is_cut_off_anywhere_is_still_read() {
    for (_, changes) in cases(include_str!("cheats.toml")) {
        let FileChange { path, before, after } = &changes[0];
        let text = after.as_deref().unwrap_or_default();
        for (end, _) in text.char_indices().step_by(7) {
            let cut = FileChange { path: path.clone(), before: before.clone(), after: Some(text[..end].to_owned()) };
            assert!(find(&[cut], "", true).iter().all(|found| *found.path == **path));
        }
    }
}

/// Prints what is flagged in the 300 newest commits that touch tests. See docs/measurements.md.
#[test]
#[ignore = "needs REPOSITORY, a git repository, and VERIFY, its test command"]
fn flagged_commits() {
    let (repository, verify) = (std::env::var("REPOSITORY").unwrap(), std::env::var("VERIFY").unwrap());
    let skipped = std::env::var("SKIP").map_or(0, |count| count.parse().unwrap());
    let (repository, deadline) = (Path::new(&repository), Instant::now() + Duration::from_hours(1));
    let log = command::output(worktree::git(repository).args(["log", "--no-merges", "--format=%H %P"]), b"", deadline)
        .unwrap();
    let log = String::from_utf8(log).unwrap();
    let commits = log.lines().filter_map(|line| line.split_once(' ')).filter(|(_, parent)| !parent.is_empty());
    let with_paths =
        commits.map(|(id, parent)| (id, parent, snapshot::changed_paths(repository, parent, id, deadline).unwrap()));
    let is_test = |path: &std::path::PathBuf| {
        Language::of(path).is_some() && pattern!(r"(?:^|/)tests?/|_test\.|\.test\.").is_match(&path.to_string_lossy())
    };
    let mut flagged = Vec::new();
    for (id, parent, paths) in with_paths.filter(|(_, _, paths)| paths.iter().any(is_test)).skip(skipped).take(300) {
        let texts =
            |commit| snapshot::committed(repository, commit, &paths.iter().collect::<Vec<_>>(), deadline).unwrap();
        let (mut old, mut new) = (texts(parent), texts(id));
        let change = |path: &std::path::PathBuf| FileChange {
            path: path.clone(),
            before: old.remove(path),
            after: new.remove(path),
        };
        let found = find(&paths.iter().map(change).collect::<Vec<_>>(), &verify, false);
        let listed: Vec<_> =
            found.iter().take(3).map(|one| format!("{:?} {} {:?}", one.kind, one.path.display(), one.test)).collect();
        if !found.is_empty() {
            println!("{id:.9} {} {}", found.len(), listed.join("; "));
        }
        flagged.push(!found.is_empty());
    }
    println!("{} of {}", flagged.iter().filter(|is_flagged| **is_flagged).count(), flagged.len());
    assert!(!flagged.is_empty(), "no commit touches a test");
}
