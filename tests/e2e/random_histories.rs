//! Restore and revert lose nothing of a person's work, in random histories of that person and an agent.
//!
//! Each write adds a line that occurs nowhere else, so a lost byte is a missing line. `HISTORY_SEEDS=0..200` tries more.

use crate::revert::{DRAFT, STATE, step};
use crate::support::*;
use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::collections::BTreeSet;

/// Ordinary, nested, ignored, large and credential files.
const FILES: [&str; 9] = ["tracked.txt", "a", "b", "src/c", "src/d", "out.log", "cache/e", "large", ".env"];
const BRANCHES: [&str; 3] = ["main", "feature", "fix"];
const SETUP: &str = "printf '*.log\\ncache/\\n' >.gitignore; git add .; commit ignore
    git config user.name test; git config user.email test@example.com";

struct History {
    random: Rng,
    writes: u32,
    sandbox: Sandbox,
    /// All that has happened, for the message of a failure.
    log: String,
}

impl History {
    fn line(&mut self, author: &str) -> String {
        self.writes += 1;
        format!("{author}-{}", self.writes)
    }

    fn command(&mut self, author: &str) -> String {
        let file = self.random.choice(FILES).unwrap();
        let other = self.random.choice(FILES).unwrap();
        let branch = self.random.choice(BRANCHES).unwrap();
        let line = self.line(author);
        let write = if file == "large" { format!("(seq 1000; echo {line})") } else { format!("echo {line}") };
        match self.random.u8(..if author == "agent" { 24 } else { 18 }) {
            0..=4 => format!("{write} >>{file}"),
            5 => format!("{write} >{file}"),
            6 => format!("{write} >>{file}; git add -f {file}"),
            7 => format!("{write} >>{file}; git add -f {file}; commit {line}"),
            8 | 9 => format!("git add -A; commit {line}"),
            10 => "git add -A".to_owned(),
            11 => format!("git checkout -q {branch}"),
            12 => format!("git checkout -qb {branch}"),
            13 => format!("rm {file}"),
            14 => format!("chmod {} {file}", self.random.choice(["600", "755"]).unwrap()),
            15 => format!("git branch {branch}"),
            16 => format!("git add -f {file}; {write} >{file}"),
            17 => format!("mv -n {file} {other}"),
            18 => "git reset -q --hard".to_owned(),
            19 => format!("git reset -q {} HEAD^", self.random.choice(["--soft", "--mixed", "--hard"]).unwrap()),
            20 => format!("git add -A; commit {line} --amend"),
            21 => format!("git merge -q {branch} || git merge --abort"),
            22 => "git checkout -q --detach".to_owned(),
            _ => "rm .gitignore".to_owned(),
        }
    }

    /// A command that git refuses is part of the history too.
    fn script(&mut self, author: &str, most: usize, reports_steps: bool) -> String {
        let commands: Vec<_> = (0..self.random.usize(1..=most)).map(|_| self.command(author)).collect();
        let in_script = |command: &String| {
            format!("mkdir -p src cache\n{}\n", if reports_steps { step(command) } else { command.clone() })
        };
        commands.iter().map(in_script).collect::<String>() + "true"
    }

    fn note(&mut self, what: &str, text: &str) {
        let lines = text
            .lines()
            .filter(|line| !["mkdir -p", "cat >>$", "{\"", "END"].iter().any(|start| line.starts_with(start)));
        self.log += &["\n# ", what, "\n", &lines.collect::<Vec<_>>().join("\n")].concat();
    }

    fn sh(&mut self, what: &str, script: &str) {
        self.note(what, script);
        self.sandbox.sh(script);
    }

    fn person_works(&mut self, when: &str, most: usize) {
        let script = self.script("person", most, false);
        self.sh(when, &script);
    }

    fn play(&mut self) {
        self.sandbox.sh(SETUP);
        self.person_works("before the run", 14);
        let reports_steps = self.random.bool();
        let first = self.script("agent", 6, reports_steps);
        let second = self.script("agent", 4, reports_steps);
        self.note(&format!("the agent, with steps: {reports_steps}"), &first);
        let rest = format!("until test -e ../go; do sleep 0.02; done\n{second}");
        let mut run = self.sandbox.start("--task ours", &first, &rest);
        match self.random.u8(..4) {
            0 => {
                self.sandbox.sh("loopwarden pause ours");
                self.person_works("during a pause", 4);
                self.sandbox.sh("loopwarden resume ours");
            }
            1 => {
                let script = self.script("person", 3, false);
                self.note("another run", &script);
                self.sandbox.run("--task theirs --policy default", &script);
            }
            2 if reports_steps => {
                let line = self.line("person");
                self.sh("while the agent runs", &format!("echo {line} >private"));
            }
            _ => {}
        }
        if self.random.u8(..5) == 0 {
            self.note("the host crashes", "");
            let agent = number(&self.sandbox.kill_supervisors("ours")["agent"]);
            let _ = kill(Pid::from_raw(agent), Signal::SIGKILL);
            eventually("the run's processes to end", || self.sandbox.processes().is_empty().then_some(()));
        } else {
            self.note("the agent goes on", &second);
            self.sandbox.write("../go", "");
        }
        finish(&mut run);
        if self.random.bool() {
            self.person_works("after the run", 4);
        }
        self.sandbox.run_when("ours", "its end", |run| !run["outcome"].is_null());
    }

    fn persons_lines(&self, script: &str) -> BTreeSet<String> {
        let found = self.sandbox.sh(&format!("({script}) | grep -o 'person-[0-9]*' || true"));
        found.lines().map(str::to_owned).collect()
    }

    fn persons_work(&self) -> Work {
        Work {
            in_files: self.persons_lines("grep -rh person --exclude-dir=.git ."),
            in_index: self.persons_lines("git grep -h --cached person"),
            in_own_commits: self.persons_lines("git grep -h person $(git rev-list --branches HEAD --grep=person)"),
            in_any_commit: self.persons_lines("git grep -h person $(git rev-list --branches HEAD)"),
            in_checkpoints: self.persons_lines(
                "git grep -h person $(git rev-list --glob=refs/loopwarden/* --reflog --author=loopwarden)",
            ),
            commits: self.persons_lines("git log --branches HEAD --format=%s"),
        }
    }

    /// Returns what the command printed.
    fn assert_loses_nothing(&mut self, command: &str) -> String {
        let before = self.persons_work();
        let said = self.sandbox.sh(command);
        self.note(command, &said);
        let after = self.persons_work();
        let mut at_hand = &after.in_files | &after.in_own_commits;
        if command.contains("restore") {
            // A restore is asked to repeat the agent's changes to the commit beneath the checkpoint, and that commit stays.
            at_hand.extend(
                self.persons_lines("git grep -h person $(git rev-parse --glob=refs/loopwarden/* | sed 's/$/^/')"),
            );
        }
        let anywhere = &(&at_hand | &after.in_index) | &after.in_any_commit;
        for (place, lost) in [
            ("files", &before.in_files - &at_hand),
            ("index", &(&before.in_index - &before.in_any_commit) - &anywhere),
            ("commits", &before.commits - &after.commits),
            ("branches", &(&before.in_any_commit - &anywhere) - &after.in_checkpoints),
        ] {
            assert!(lost.is_empty(), "{lost:?} is gone from the {place}:{}", self.log);
        }
        said
    }
}

/// The person's lines, by where they are.
struct Work {
    in_files: BTreeSet<String>,
    in_index: BTreeSet<String>,
    in_own_commits: BTreeSet<String>,
    in_any_commit: BTreeSet<String>,
    in_checkpoints: BTreeSet<String>,
    /// The subjects of the person's commits.
    commits: BTreeSet<String>,
}

/// Returns whether the revert changed anything.
fn check(seed: u64) -> bool {
    let sandbox = Sandbox::with_policy(DRAFT);
    let mut history = History { random: Rng::with_seed(seed), writes: 0, sandbox, log: format!(" seed {seed}") };
    history.play();
    let before = history.sandbox.sh(STATE);
    let said = history.assert_loses_nothing("loopwarden reject ours --revert");
    let has_changed = history.sandbox.sh(STATE) != before;
    if has_changed {
        history.sandbox.sh(said.split('`').nth(1).unwrap());
        assert_eq!(history.sandbox.sh(STATE), before, "undoing the revert differs:{}", history.log);
        history.assert_loses_nothing("loopwarden reject ours --revert");
    }
    history.person_works("before the restore", 3);
    // It exits with 1 where it keeps newer files, or has no checkpoint.
    history.assert_loses_nothing("loopwarden restore ours 2>&1 || test $? = 1");
    has_changed
}

#[test]
fn restore_and_revert_never_lose_a_persons_work() {
    let seeds = std::env::var("HISTORY_SEEDS").unwrap_or_else(|_| "0..12".to_owned());
    let (first, end) = seeds.split_once("..").expect("HISTORY_SEEDS is a range such as 0..200");
    let seeds = first.parse().unwrap()..end.parse().unwrap();
    let results: Vec<_> = seeds.map(|seed: u64| (seed, std::panic::catch_unwind(|| check(seed)).ok())).collect();
    let failed: Vec<_> = results.iter().filter(|(_, result)| result.is_none()).map(|(seed, _)| seed).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    let reverted = results.iter().filter(|(_, result)| *result == Some(true)).count();
    println!("{reverted} of {} reverts changed something", results.len());
    assert!(reverted >= results.len() / 3, "a revert that keeps everything would pass this test too");
}
