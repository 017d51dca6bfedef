//! Claims of being done, and failures that go back to the agent.

use crate::support::*;
use serde_json::json;

const RETRYING: &str = "[restart]\nretries = 5\nbackoff = '10ms'\n";
const CHECK: &str = "[[verify]]\ncommand = 'test -e mended || { echo two tests fail; exit 3; }'\n";
/// Keeps what it is told, and does the work once it has been told anything.
const TEACHABLE: &str = r#"test -z "$LOOPWARDEN_FEEDBACK" || { cp "$LOOPWARDEN_FEEDBACK" ../told; touch mended; }"#;

#[test]
fn a_claim_is_verified_or_fails_with_its_output() {
    let sandbox = Sandbox::with_policy(&format!("{CHECK}[[verify]]\ncommand = 'touch second'"));
    assert_eq!(sandbox.run("", "true").status.code(), Some(123));
    let report = sandbox.report();
    assert_eq!([&report["outcome"], &report["cause"]["kind"]], ["failed", "verification"]);
    assert_eq!(column(&report["verifications"], "output"), ["two tests fail"]);
    assert_eq!((sandbox.run("", "exit 7").status.code(), &sandbox.report()["verifications"]), (Some(7), &json!([])));
    let output = sandbox.run("", "touch mended; echo out");
    assert_eq!(
        (output.status.code(), text(&output.stdout), text(&output.stderr)),
        (Some(0), "out\n".into(), String::new())
    );
    assert_eq!((&sandbox.report()["outcome"], sandbox.work.join("second").exists()), (&json!("verified"), true));
}

#[test]
fn a_verification_is_bounded_and_leaves_nothing() {
    let sandbox = Sandbox::with_policy("[[verify]]\ncommand = 'setsid sleep 600 & yes'\ntimeout = '500ms'");
    assert_eq!(sandbox.run("", "true").status.code(), Some(123));
    assert_has(&sandbox.report()["cause"]["summary"], "did not end within");
    sandbox.assert_nothing_left();
}

#[test]
fn a_stop_during_verification_ends_it() {
    let sandbox = Sandbox::with_policy("[[verify]]\ncommand = 'echo $$ >check; exec sleep 600'");
    let mut run = sandbox.start("", "", "");
    let check = sandbox.pid("check");
    assert_eq!(sandbox.report()["state"], "verifying");
    sandbox.sh("loopwarden stop last");
    assert_eq!((finish(&mut run).code(), is_alive(check)), (Some(124), false));
}

#[test]
fn the_failure_goes_back_to_the_agent_which_mends_it() {
    let sandbox = Sandbox::with_policy(&format!("{RETRYING}{CHECK}"));
    assert!(sandbox.run("", TEACHABLE).status.success());
    assert_has(sandbox.read("../told"), "two tests fail");
    let report = sandbox.report();
    assert_eq!((&report["outcome"], &report["attempts"]), (&json!("verified"), &json!(2)));
    assert_eq!(sandbox.json("incidents"), json!([]));
}

#[test]
fn retries_end_when_they_run_out_or_bring_nothing_new() {
    for (agent, attempts) in [("echo $LOOPWARDEN_ATTEMPT >>tracked.txt", 6), ("true", 2)] {
        let sandbox = Sandbox::with_policy(&format!("{RETRYING}{CHECK}"));
        // A look at the files then outlasts the backoff.
        sandbox.before_git("case $* in *status*) sleep 0.2; esac");
        assert_eq!(sandbox.run("", agent).status.code(), Some(123));
        let report = sandbox.report();
        assert_eq!((&report["outcome"], &report["attempts"]), (&json!("handed_over"), &json!(attempts)));
        assert_eq!(column(&sandbox.json("incidents"), "tier"), [3]);
    }
}

#[test]
fn a_stall_is_retried_with_its_verdict() {
    let sandbox = Sandbox::with_policy(&format!("{RETRYING}[stall]\naction = 'stop'"));
    let agent = format!("{TEACHABLE}; until test -e mended; do {FAILED_STEP}; sleep 0.05; done");
    assert!(sandbox.run("", &agent).status.success());
    assert_has(sandbox.read("../told"), "make");
}

#[test]
fn a_preset_never_runs_a_plain_command_again_and_a_signal_ends_any() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.run(OVERNIGHT, "exit 7").status.code(), Some(7));
    assert_eq!(sandbox.report()["attempts"], 1);
    let mut run = sandbox.start("--set restart.retries=5", "trap 'exit 1' TERM", "sleep 600 & wait");
    signal(run.id().cast_signed(), nix::sys::signal::Signal::SIGTERM);
    assert_eq!((finish(&mut run).code(), &sandbox.report()["attempts"]), (Some(1), &json!(1)));
}

#[test]
fn on_linux_a_fault_that_no_retry_can_mend_skips_the_tier() {
    let sandbox = Sandbox::unprivileged();
    sandbox.sh("mkdir ~/.claude; echo x >~/.claude/.credentials.json; chmod 0 ~/.claude/.credentials.json");
    sandbox.run("--set restart.retries=5", "exec cat ~/.claude/.credentials.json");
    assert_eq!((&sandbox.report()["attempts"], sandbox.open_kinds()), (&json!(1), vec![json!("finding")]));
}

#[test]
fn a_failure_from_outside_starts_the_task_again() {
    let sandbox = Sandbox::with_repository();
    sandbox.run("--task login", TEACHABLE);
    let first = sandbox.report()["id"].take();
    sandbox.write("../ci.log", b"\xef\xbb\xbf\x1b[31merror\x1b[0m: lint failed\r\n");
    sandbox.sh("cd /; loopwarden fail login --file ~/../ci.log");
    assert_has(sandbox.read("../told"), "error: lint failed");
    assert_ne!(sandbox.json("wait login")["id"], first);
    assert_eq!(sandbox.json(&format!("show {}", first.as_str().unwrap()))["failed_outside"], true);
    sandbox.sh("rm ../told; loopwarden retry login 'try the other way'");
    assert_has(sandbox.read("../told"), "A person says: try the other way");
    assert_has(text(&sandbox.loopwarden("fail login --file /dev/null").stderr), "holds no text");
}

#[test]
fn asking_for_no_retries_runs_no_command_again() {
    let sandbox = Sandbox::new();
    sandbox.run("--set stall.action=nudge --set restart.retries=0", "exit 1");
    assert_eq!(sandbox.report()["attempts"], 1);
}

#[test]
fn a_run_that_only_watched_still_only_watches_when_it_is_retried() {
    let sandbox = Sandbox::new();
    sandbox.run("--task t --watch-only", "true");
    sandbox.sh("loopwarden retry t");
    assert_eq!(column(&sandbox.json("ps --all"), "mode"), ["watch_only"; 2]);
}
