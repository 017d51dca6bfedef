//! Patterns of steps that look like loops and are healthy, and the loops that look most like them.

use crate::support::*;
use serde_json::{Value, json};

type Round = fn(usize) -> Vec<Value>;

fn timed(input: &str, output: &str, seconds: u32) -> Value {
    json!({ "tool": "Bash", "input": input, "output": output, "failed": false, "seconds": seconds })
}

fn passes(input: &str, output: &str) -> Value {
    timed(input, output, 1)
}

fn failing(mut step: Value) -> Value {
    step["failed"] = true.into();
    step
}

fn fails(input: &str, output: &str) -> Value {
    failing(passes(input, output))
}

fn tool(name: &str, input: &Value, output: &str) -> Value {
    json!({ "tool": name, "input": input, "output": output, "failed": false })
}

fn edit(round: usize) -> Value {
    tool("Edit", &json!({ "file_path": "a.py", "new_string": format!("size = {round}") }), "The file has been updated.")
}

/// A different word for each round, with no digit in it.
fn word(round: usize) -> String {
    round.to_string().bytes().map(|digit| char::from(digit - b'0' + b'k')).collect()
}

fn long_text() -> String {
    "total = total + price(item)\n".repeat(20)
}

const PENDING: &str = "build\tpending\t0\thttps://ci.example/1\nlint\tpass\t12s\thttps://ci.example/2";
const PYTEST: &str = "=== test session starts ===\nplatform linux\ncollected 3 items\n\n...\n=== 3 passed in 0.12s ===";

#[rustfmt::skip]
const HEALTHY: &[(&str, Round)] = &[
    ("pytest, a file at a time", |n| vec![passes(&format!("pytest -q test_{}.py", word(n)), PYTEST)]),
    ("unittest, a module at a time", |n| vec![passes(&format!("python -m unittest {}", word(n)), ".\n---\nRan 1 test in 0.001s\n\nOK")]),
    ("tests that log an expected error", |n| vec![passes(&format!("python -m unittest {}", word(n)), "ERROR root: refused\nRan 1 test in 0.001s\nOK")]),
    ("tests through a pipe", |n| vec![passes(&format!("pytest {} | tail -3", word(n)), "...\n3 passed, 0 failed")]),
    ("cargo test, a filter at a time", |n| vec![passes(&format!("cargo test {}", word(n)), "running 1 test\n.\ntest result: ok. 1 passed; 0 failed; finished in 0.01s")]),
    ("jest, a suite at a time", |n| vec![passes(&format!("npx jest --silent {}", word(n)), "Test Suites: 1 passed, 1 total\nTests: 4 passed, 4 total\nTime: 1.2 s")]),
    ("go test, a name at a time", |n| vec![passes(&format!("go test -run Test{}", word(n)), "PASS\nok  \tshop/cart\t0.003s")]),
    ("maven, a module at a time", |n| vec![passes(&format!("mvn -pl {} verify", word(n)), "[INFO] BUILD SUCCESS\n[INFO] Total time:  4.1 s")]),
    ("a linter, a file at a time", |n| vec![passes(&format!("ruff check {}.py", word(n)), "All checks passed!")]),
    ("a type check after each edit", |n| vec![edit(n), passes("cargo check", "Checking shop v0.1.0\nFinished `dev` profile in 0.4s")]),
    ("edit, test and commit", |n| vec![edit(n), passes("pytest", PYTEST), passes(&format!("git commit -qam 'Fix {}'", word(n)), "")]),
    ("a sweep of threads", |n| vec![passes(&format!("./bench --threads {n}"), &format!("mean {} ms\np99 {} ms", 900 + n % 7, 1400 + n % 5))]),
    ("a sweep of seeds", |n| vec![passes(&format!("./simulate --seed {n}"), "checking invariants\nall hold")]),
    ("a benchmark after each edit", |n| vec![edit(n), passes("./bench", &format!("warming up\nmean {} ms", 500 + n % 9))]),
    ("a slow test that gets faster", |n| vec![edit(n), fails("pytest perf.py", &format!("AssertionError: took {}ms, limit 100ms\n1 failed in 2.{}s", 2000 - 9 * n, n % 7))]),
    ("a slow test that gets faster every other round", |n| vec![edit(n), fails("./perf", &format!("too slow\ntook {}.5 s", 900 - 5 * (n / 2) + 9 * (n % 2)))]),
    ("a slow test that passes from minutes to seconds", |n| vec![edit(n), fails("./perf", &format!("too slow\ntook {}m {}s", (3000 - 20 * n) / 60, (3000 - 20 * n) % 60))]),
    ("throughput that rises", |n| vec![edit(n), fails("./load", &format!("only {} requests a second\nneed 9000", 100 + 37 * n))]),
    ("failures that shrink", |n| vec![edit(n), fails("pytest", &format!("FAILED\n{} failed, {n} passed", 200 - n))]),
    ("a compile error that moves down the file", |n| vec![edit(n), fails("tsc", &format!("a.ts:{}:7 - error TS2322\nFound 1 error.", 3 * n))]),
    ("coverage that rises", |n| vec![edit(n), fails("make cover", &format!("coverage {n}% is under the limit"))]),
    ("another test that fails each time", |n| vec![fails(&format!("pytest {}", word(n)), &format!("{PYTEST}\nFAILED test_{}", word(n)))]),
    ("checks that are pending, with a sleep", |_| vec![failing(timed("sleep 30; gh pr checks", PENDING, 31))]),
    ("checks that are pending, every 30 s", |_| vec![failing(timed("gh pr checks", PENDING, 30))]),
    ("a sleep, and then checks", |_| vec![timed("sleep 30", "", 30), fails("gh pr checks", PENDING)]),
    ("a sleep, and then two questions", |_| vec![timed("sleep 20", "", 20), passes("gh run list", "* build\n* lint"), passes("git ls-remote", "abc HEAD\nabc main")]),
    ("a pod that is being created", |_| vec![timed("kubectl get pods", "NAME READY STATUS\nweb 0/1 ContainerCreating", 15)]),
    ("a stack that is being deployed", |_| vec![timed("aws cloudformation describe-stacks", "{\n\"StackStatus\": \"CREATE_IN_PROGRESS\"\n}", 15)]),
    ("a server that is not up yet", |_| vec![failing(timed("sleep 15 && curl -sf localhost:8080", "curl: (7) Failed to connect", 15))]),
    ("a wait that times out", |_| vec![failing(timed("kubectl wait --for=condition=ready pod/web", "error: timed out", 30))]),
    ("a background shell that is still running", |_| vec![json!({ "tool": "BashOutput", "input": "1", "output": "<status>running</status>", "seconds": 12 })]),
    ("a poll that counts rows", |n| vec![passes("./import --status", &format!("imported {} of 90000", 130 * n))]),
    ("a poll that counts processes", |n| vec![passes("tail -1 log", &format!("process {n} of 200"))]),
    ("a poll whose estimate falls", |n| vec![passes("./status", &format!("copying\nETA {} s", 5000 - 7 * n))]),
    ("a backfill that advances by the hour", |n| vec![passes("./status", &format!("synced up to 2021-03-{:02} {:02}:00:00", 1 + n / 24, n % 24))]),
    ("a count of bytes with ten digits", |n| vec![passes("stat -c %s dump", &format!("{}", 1_200_000_000 + 3_000_000 * n))]),
    ("a queue whose items have ids", |n| vec![passes("./worker --once", &format!("done {:032x}", (n as u128 + 1) << 120))]),
    ("a rebase that goes on", |n| vec![passes("git rebase --continue", &format!("Rebasing ({n}/200)"))]),
    ("files moved one by one", |n| vec![passes(&format!("git mv old/{0} new/{0}", word(n)), "")]),
    ("packages installed one by one", |n| vec![passes(&format!("npm i {}", word(n)), "added 1 package in 1s\nfound 0 vulnerabilities")]),
    ("headers that are all alike", |n| vec![passes(&format!("head -3 {}.c", word(n)), "/*\n * SPDX-License-Identifier: MIT\n */")]),
    ("searches that find the same files", |n| vec![tool("Grep", &json!({ "pattern": word(n) }), "Found 2 files\na.rs\nb.rs")]),
    ("searches that find nothing", |n| vec![fails(&format!("grep -r {}", word(n)), "Exit code 1")]),
    ("counts that are zero", |n| vec![fails(&format!("grep -c TODO {}.rs", word(n)), "Exit code 1\n0")]),
    ("records posted one by one", |n| vec![passes(&format!("curl -d name={} localhost/items", word(n)), "{\n\"ok\": true\n}")]),
    ("one long text written to many files", |n| vec![tool("Write", &json!({ "file_path": word(n), "content": long_text() }), "File created")]),
    ("one script written anew before each case", |n| vec![tool("Write", &json!(long_text()), "File written"), passes(&format!("sh run {n}"), "started\nfinished")]),
];

#[rustfmt::skip]
const LOOPS: &[(&str, Round)] = &[
    ("one passing test", |n| vec![passes("pytest", &format!("...\n3 passed in 0.{}s", 10 + n * 7 % 13))]),
    ("rotating no-ops", |n| vec![passes(["true", "pwd", "echo ok", ":", "sleep 0"][n % 5], "")]),
    ("new flags and one error", |n| vec![fails(&format!("npm i --try-{n}"), "npm error E401\nUnable to authenticate")]),
    ("new arguments and an error with no status", |n| vec![json!({ "tool": "fix", "input": word(n), "output": "Result:\nError: no such file" })]),
    ("edits and a failure whose time only wobbles", |n| vec![edit(n), fails("./perf", &format!("too slow\ntook {}ms", 800 + n * 37 % 61))]),
    ("edits and a failure that says pending", |n| vec![edit(n), fails("pytest", "assert status == 'pending'\n1 failed")]),
    ("a fast poll", |_| vec![timed("sleep 2; curl job", r#"{"state":"queued"}"#, 2)]),
    ("a fast poll with request ids", |n| vec![passes("curl job", &format!(r#"{{"request_id":"{n:016x}","n":1}}"#))]),
    ("one long edit", |n| vec![tool("Edit", &json!(long_text()), &format!("a.py has {} lines\n{}: end", 20 * n, 20 * n))]),
    ("one long append", |n| vec![passes(&format!("cat >>a.py <<E\n{}E\nwc -l a.py", long_text()), &format!("{} a.py", 20 * n))]),
];

/// The names of the patterns that `replay` flags, or does not flag, within 60 rounds.
fn judged(patterns: &[(&str, Round)], as_stalled: bool) -> Vec<String> {
    let run = |(name, round): &(&str, Round)| {
        json!({ "id": name, "steps": (1..=60).flat_map(round).collect::<Vec<_>>() }).to_string()
    };
    let sandbox = Sandbox::new();
    sandbox.write("runs.jsonl", patterns.iter().map(run).collect::<Vec<_>>().join("\n"));
    let verdicts = sandbox.sh("loopwarden replay --steps runs.jsonl --json");
    assert_eq!(verdicts.lines().count(), patterns.len());
    let is_wanted = |line: &&str| serde_json::from_str::<Value>(line).unwrap()["stalled_at"].is_null() != as_stalled;
    verdicts.lines().filter(is_wanted).map(str::to_owned).collect()
}

#[test]
fn no_healthy_pattern_is_a_stall() {
    assert_eq!(judged(HEALTHY, true), [""; 0]);
}

#[test]
fn every_loop_that_resembles_one_is_a_stall() {
    assert_eq!(judged(LOOPS, false), [""; 0]);
}
