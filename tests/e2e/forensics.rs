//! Why an agent died, found without root. Faults that need a filesystem or a namespace are in `tests/outside`.

use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

/// Runs the agent as a user who can be refused, and returns its findings and our stderr.
fn findings_of(setup: &str, options: &str, agent: &str) -> (Sandbox, Value, String) {
    let sandbox = Sandbox::unprivileged();
    sandbox.sh(setup);
    let errors = text(&sandbox.run(options, &format!("exec 2>/dev/null; {agent}")).stderr);
    let findings = sandbox.report()["findings"].clone();
    (sandbox, findings, errors)
}

#[test]
fn on_linux_the_component_that_refuses_is_named_and_the_fix_works() {
    let tree = "mkdir -p 'a a/b'; touch 'a a/b/file' script; ln -s 'a a/b/file' link; cp /bin/sh shell; echo \"#!$PWD/shell\" >script; chmod +x script";
    for (fault, agent, culprit) in [
        ("chmod 000 'a a/b/file'", "cat link", "a a/b/file"),
        ("chmod 600 'a a'", "cd .; cat 'a a/b/../b/file'", "a a"),
        ("chmod 555 'a a/b'", "echo x >'a a/b/new'", "a a/b"),
        ("chmod 555 'a a/b'", "sh -c \"mv script 'a a/b/'\"", "a a/b"),
        ("chmod 555 'a a/b'", "mv 'a a/b' .", "a a/b"),
        ("chmod 644 script", "./script", "script"),
        ("chmod 644 shell", "./script", "shell"),
    ] {
        let (sandbox, findings, errors) = findings_of(&format!("{tree}; {fault}"), "", agent);
        let best = &findings[0];
        assert_eq!(
            (&best["path"], &best["basis"]),
            (&json!(sandbox.work.join(culprit)), &json!("observed")),
            "{agent}: {findings:#}"
        );
        assert_has(&errors, "with mode ");
        sandbox.sh(&format!("{} && {agent}", best["fix"].as_str().unwrap().trim_matches('`')));
    }
}

#[test]
fn a_healthy_run_that_only_probes_has_no_finding() {
    let (_sandbox, findings, errors) =
        findings_of("mkdir closed; chmod 000 closed", "", "test -r closed/x; PATH=$PWD/closed:$PATH env true");
    assert_eq!((findings, errors), (json!([]), String::new()));
}

#[test]
fn on_linux_an_agent_that_lives_on_without_its_login_is_reported_at_once() {
    for (options, basis) in [("", "observed"), ("--set trace.mode=off", "inferred")] {
        let sandbox = Sandbox::unprivileged();
        sandbox.install("codex", "#!/bin/sh\ncat ~/.codex/auth.json; sleep 600");
        sandbox.sh("mkdir ~/.codex; touch ~/.codex/auth.json; chmod 000 ~/.codex/auth.json");
        sandbox.sh(&format!("loopwarden run --detach {options} -- codex exec"));
        let report = sandbox.report_when("the finding", |run| run["findings"][0]["basis"] == basis);
        assert_has(&report["findings"][0]["path"], ".codex/auth.json");
        assert_eq!((column(&report["incidents"], "kind"), &report["outcome"]), (vec![json!("finding")], &json!(null)));
        assert_has(text(&sandbox.loopwarden("doctor").stdout), "fix: `chmod u+r");
    }
}

#[test]
fn on_linux_the_trace_ends_with_its_window_unless_policy_keeps_it() {
    let late = "dd if=/dev/zero of=/dev/null bs=1 count=3000; grep TracerPid /proc/self/status >tracer; cat secret";
    for (options, count) in [("", 0), ("--set trace.mode=always", 1)] {
        let (sandbox, findings, _) = findings_of("touch secret; chmod 000 secret", options, late);
        assert_eq!(
            (findings.as_array().unwrap().len(), sandbox.read("tracer") == "TracerPid:\t0"),
            (count, count == 0)
        );
    }
}

#[test]
fn killing_the_keeper_in_the_middle_of_a_trace_freezes_nothing() {
    let sandbox = Sandbox::new();
    let busy = "until test -e go; do cat /dev/null; done; echo >alive";
    let mut run = sandbox.start("--watch-only --set trace.mode=always", "", busy);
    signal(number(&sandbox.report()["pids"]["keeper"]), Signal::SIGKILL);
    finish(&mut run);
    sandbox.write("go", "");
    sandbox.read("alive");
}

#[test]
fn other_causes_are_found_with_and_without_the_trace() {
    for (setup, agent, kind) in [
        ("git init -q; touch .git/index.lock a", "git add a", "stale_lock"),
        (
            ":",
            "ulimit -n 8; paste /dev/null /dev/null /dev/null /dev/null /dev/null /dev/null /dev/null",
            "no_descriptors",
        ),
        (":", "ulimit -v 100000; dd if=/dev/zero of=/dev/null bs=500M count=1", "out_of_memory"),
        ("sed s/libc.so.6/libq.so.6/ /bin/sh >broken; chmod +x broken", "./broken", "missing_library"),
        ("printf '#!/usr/bin/env no-such-python\\n' >tool; chmod +x tool", "./tool", "missing_interpreter"),
        ("touch secret; chmod 000 secret", "cat secret", "permission_denied"),
        (":", "ulimit -c 0; kill -SEGV $$", "fatal_signal"),
    ] {
        for options in ["", "--set trace.mode=off"] {
            let sandbox = Sandbox::unprivileged();
            sandbox.sh(setup);
            sandbox.run(options, agent);
            assert_eq!(sandbox.report()["findings"][0]["kind"], kind, "{options} {agent}");
        }
    }
}

#[test]
fn a_command_that_cannot_start_says_why() {
    let sandbox = Sandbox::new();
    sandbox.install("tool", "#!/bin/sh\r\ntrue");
    let output = sandbox.loopwarden("run -- tool");
    assert_eq!(output.status.code(), Some(127));
    assert_has(text(&output.stderr), "Windows line ends");
}

#[test]
fn a_failure_is_compared_with_the_tasks_last_good_run() {
    let sandbox = Sandbox::new();
    sandbox.install("agent", "#!/bin/sh\ntest -n \"$DATABASE_URL\"");
    sandbox.sh("DATABASE_URL=private loopwarden run --task t -- agent");
    sandbox.install("agent", "#!/bin/sh\nexit 1");
    sandbox.loopwarden("run --task t -- agent");
    let findings = sandbox.report()["findings"].to_string();
    assert!(
        findings.contains("gone: DATABASE_URL")
            && findings.contains("agent was replaced")
            && !findings.contains("private"),
        "{findings}"
    );
}

#[test]
fn artifacts_hold_the_bundle_a_summary_and_a_patch_that_applies() {
    let sandbox = Sandbox::with_repository();
    let agent = "echo two >tracked.txt; printf '\\0\\1' >new.bin; sleep 600 & echo '# pushed to https://me:hunter22@example.com'; exit 3";
    sandbox.run("--artifacts ../out", agent);
    let bundle: Value = serde_json::from_str(&sandbox.read("../out/bundle.json")).unwrap();
    assert_eq!(bundle, sandbox.json("bundle last"));
    assert_eq!((&bundle["report"]["outcome"], &bundle["policy"]["run"]["grace"]), (&json!("failed"), &json!("5s")));
    assert_has(&bundle["processes"], "sleep");
    assert_has(&bundle["timeline"], "attempt_ended");
    assert_has(sandbox.read("../out/summary.md"), "\n    # pushed to https://me:[redacted]@example.com");
    assert_eq!(sandbox.sh("grep -rl hunter22 ../out; git reset -q --hard; rm new.bin; git apply ../out/checkpoint.patch; cat tracked.txt; ls"), "two\nnew.bin\ntracked.txt");
}

#[test]
fn doctor_names_billing_and_leftovers_and_changes_nothing() {
    let mut sandbox = Sandbox::new();
    assert!(sandbox.loopwarden("doctor").status.success());
    assert!(!sandbox.root().join("state").exists());
    sandbox.write("../home/.claude/.credentials.json", r#"{"claudeAiOauth":{"accessToken":"private"}}"#);
    sandbox.set("ANTHROPIC_API_KEY", "private");
    sandbox.run("--watch-only", "sleep 600 >/dev/null 2>&1 & echo $! >leak");
    let shown = sandbox.sh("loopwarden doctor");
    assert_has(&shown, "`unset ANTHROPIC_API_KEY`");
    assert_has(&shown, &format!("`kill {}`", sandbox.pid("leak")));
    assert!(is_alive(sandbox.pid("leak")) && !shown.contains("private"));
}

#[test]
fn on_linux_a_cli_that_started_well_is_traced_again_only_after_a_change_or_a_failure() {
    let sandbox = Sandbox::unprivileged();
    let agent = format!("#!/bin/sh\ngrep -c 'TracerPid:.[1-9]' /proc/$$/status; {STEP}; test ! -e fail");
    sandbox.install("claude", &agent);
    sandbox.install("other", &agent);
    sandbox.sh("mkdir ~/.claude; echo '{}' >~/.claude/.credentials.json");
    let is_traced = |before: &str| sandbox.sh(&format!("{before}; loopwarden run -- claude; true")) == "1";
    assert_eq!(["true", "true", "echo '{ }' >~/.claude/.credentials.json"].map(is_traced), [true, false, false]);
    assert_eq!(["echo >>../bin/claude", "true", "touch fail"].map(is_traced), [true, false, false]);
    assert_has(sandbox.sh("loopwarden show last"), "the start was not traced");
    assert_eq!(["rm fail", "true"].map(is_traced), [true, false]);
    assert_eq!(["chmod 000 ~/.claude/.credentials.json", "true"].map(is_traced), [true, true]);
    assert_has(&sandbox.report()["findings"][0]["path"], ".credentials.json");
    assert_eq!(sandbox.sh("loopwarden run -- other; loopwarden run -- other"), "1\n1");
}
