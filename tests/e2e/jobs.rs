//! `loopwarden job`, from inside a run.

use crate::support::*;

#[test]
fn a_quick_job_is_as_if_run_in_place() {
    let output = Sandbox::new().run("", "loopwarden job -- sh -c 'echo built; exit 7'");
    assert_eq!(
        (output.status.code(), text(&output.stdout), text(&output.stderr)),
        (Some(7), "built\n".into(), String::new())
    );
}

#[test]
fn a_slow_job_gets_an_id_and_ends_with_the_run() {
    let sandbox = Sandbox::new();
    let agent = r"set -e; start() { loopwarden job -- sh -c 'echo serving; exec sleep 600' | tail -1; }
        one=$(start); other=$(start); loopwarden job status $one
        until loopwarden job logs $one | grep serving; do sleep 0.05; done
        loopwarden job stop $one; loopwarden job list | wc -l";
    let shown = text(&sandbox.run("--set job.foreground=100ms", agent).stdout);
    for part in ["has been running for", "serving", "stop was requested", "\n3\n"] {
        assert_has(&shown, part);
    }
    sandbox.assert_nothing_left();
    assert_eq!(sandbox.report()["outcome"], "stopped");
}

#[test]
fn a_job_has_a_hard_limit_and_needs_a_run() {
    let sandbox = Sandbox::new();
    assert_eq!(text(&sandbox.run("--set job.limit=200ms", "loopwarden job -- sleep 600; echo $?").stdout), "124\n");
    assert_has(text(&sandbox.loopwarden("job -- true").stderr), "only inside a run");
}
