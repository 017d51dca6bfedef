//! The record may be lost or damaged; the run may not.

use crate::support::*;
use std::fs;
use std::io::Write;

#[test]
fn promise_never_the_outage() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    let agent = "{ loopwarden run --task t -- sh -c 'sleep 600 & seq 100000; exit 4'; echo $?; } | tail -2";
    // A limit on file size fails writes as a full disk does, at the first record or a later one.
    for trouble in
        ["export LOOPWARDEN_HOME=$PWD/file/state", "unset HOME LOOPWARDEN_HOME", "ulimit -f 0", "ulimit -f 3"]
    {
        let output = sandbox.script(&format!("{trouble}; {agent}")).output().unwrap();
        assert_eq!(text(&output.stdout), "100000\n4\n", "{trouble}");
        assert_eq!(text(&output.stderr).lines().count(), 1, "{trouble}: {}", text(&output.stderr));
        assert_has(text(&output.stderr), "the run goes on");
        sandbox.assert_nothing_left();
    }
}

#[test]
fn a_torn_last_line_is_skipped_and_the_ledger_is_rebuilt() {
    let sandbox = Sandbox::new();
    sandbox.run("", "exit 3");
    let report = sandbox.report();
    fs::File::options().append(true).open(sandbox.journal(&report)).unwrap().write_all(b"{\"seq\":9,\"at").unwrap();
    let ledger = sandbox.root().join("state/ledger.sqlite");
    fs::remove_file(&ledger).unwrap();
    assert_eq!(sandbox.report(), report);
    fs::write(&ledger, "not a database, by any means").unwrap();
    assert_eq!(sandbox.report(), report);
}

#[test]
fn promise_secrets_stay_put() {
    let mut sandbox = Sandbox::new();
    sandbox.set("DEPLOY_TOKEN", "s3cr3t-of-ours");
    let agent = r#"printf %.3s "$DEPLOY_TOKEN"; sleep 0.3; echo "${DEPLOY_TOKEN#???}"; sh -c 'sleep 600; :' https://me:s3cr3t@example.com &
        echo '{"tool":"sh","input":"login --password s3cr3t","output":"API_KEY=s3cr3t"}' >>"$LOOPWARDEN_STEPS""#;
    assert_eq!(text(&sandbox.run("", agent).stdout), "s3cr3t-of-ours\n");
    assert_eq!(sandbox.report()["agents"][0]["steps"], 1);
    assert_eq!(sandbox.sh("grep -rl s3cr3t ../state; find ../state -perm /077"), "");
}

#[test]
fn an_agents_text_cannot_drive_the_terminal() {
    let sandbox = Sandbox::new();
    sandbox.run("", ": '\x1b]0;title\x07'");
    assert!(!sandbox.sh("loopwarden show last; loopwarden ps --all").contains('\x1b'));
}

#[test]
fn the_log_keeps_the_newest_output_within_its_size() {
    let sandbox = Sandbox::new();
    sandbox.run("--set run.log_size=1000", "seq 50000");
    let log = sandbox.sh("loopwarden logs last");
    assert!(log.ends_with("49999\n50000") && (499..=1000).contains(&log.len()), "{log}");
}

#[test]
fn show_has_the_documented_fields() {
    let sandbox = Sandbox::new();
    sandbox.run("", "true");
    let report = sandbox.report();
    for field in "id task attempts state outcome cause swept checkpoint findings incidents usage".split(' ') {
        assert!(report.get(field).is_some(), "{field}");
    }
}

#[test]
fn the_demo_stops_sweeps_and_saves() {
    let sandbox = Sandbox::new();
    let shown = sandbox.sh("loopwarden demo");
    for part in ["steps with nothing new", "by SIGKILL: sleep 601", "refs/loopwarden/", "def login"] {
        assert_has(&shown, part);
    }
    sandbox.assert_nothing_left();
    assert_eq!(sandbox.sh("ls ../tmp ../state 2>/dev/null; :"), "../tmp:");
}

#[test]
fn a_full_journal_still_counts_every_step_and_a_loop_is_still_stopped() {
    let sandbox = Sandbox::new();
    let work =
        r#"seq 3000 | tr 0-9 g-p | sed 's/.*/{"tool":"edit","input":"&","output":"wrote &"}/' >>$LOOPWARDEN_STEPS"#;
    let agent = format!("{work}; {}; sleep 600", [FAILED_STEP; 12].join("\n"));
    assert_eq!(sandbox.run("--set run.journal_size=20kB --set stall.action=stop", &agent).status.code(), Some(124));
    let report = sandbox.report();
    assert_eq!((number(&report["agents"][0]["steps"]), number(&report["agents"][0]["failed_steps"])), (3012, 12));
    assert_has(&report["blind_spots"], "run.journal_size");
    assert!(sandbox.journal(&report).metadata().unwrap().len() < 30_000);
    assert_eq!(sandbox.serve("").metric("steps_total"), 3012.0);
}
