//! With no adapter, `stall.quiet` is the only patience: what resets it, and what does not.

use crate::support::terminal::Terminal;
use crate::support::*;
use std::io::Write;

const IMPATIENT: &str = "--set stall.action=stop --set stall.quiet=2s";

/// The deadline ends the run, and not the stall that would have come long before it.
#[track_caller]
fn assert_outlives_quiet(sandbox: &Sandbox, agent: &str) {
    // Work must be seen in two looks in a row, which takes over half of the patience. The rest is for a busy host.
    let options = "--set stall.action=stop --set stall.quiet=4s --set run.deadline=9s";
    assert_eq!(sandbox.run(options, agent).status.code(), Some(124));
    assert_eq!(sandbox.report()["cause"]["kind"], "deadline", "{agent}");
}

#[track_caller]
fn assert_stalls(options: &str, agent: &str) {
    let sandbox = Sandbox::with_repository();
    let mut run = sandbox.supervised(&format!("{IMPATIENT} {options}"), agent);
    let mut run = run
        .stdout(std::fs::File::create(sandbox.work.join("run.log")).unwrap())
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    assert_eq!(finish(&mut run).code(), Some(124));
    assert_has(&sandbox.report()["cause"]["summary"], "no new evidence and no sign of work");
}

#[test]
fn a_spinner_with_a_clock_is_no_evidence() {
    let spinner = r"while :; do for frame in '|' / - '\'; do i=$((i+1)); printf '\r%s Thinking (%ss)' $frame $i; sleep 0.2; done; done";
    assert_stalls("", spinner);
    assert_stalls("--pty", spinner);
}

#[test]
fn polling_and_rewriting_a_file_unchanged_are_no_work() {
    assert_stalls("", "while :; do date; echo same >status.txt; ls >/dev/null; sleep 0.2; done");
}

#[test]
fn new_output_is_evidence() {
    assert_outlives_quiet(&Sandbox::new(), "while :; do i=$((i+1)); echo built part $i; sleep 0.2; done");
}

#[test]
fn on_linux_only_a_runs_own_lines_in_a_shared_log_are_evidence() {
    let sandbox = Sandbox::new();
    let cause_of = |options: &str, agent: &str| {
        let mut run =
            sandbox.script(&format!("exec loopwarden run {IMPATIENT} {options} -- sh -c '{agent}' >>log 2>&1"));
        assert_eq!(finish(&mut run.spawn().unwrap()).code(), Some(124));
        sandbox.report()["cause"]["kind"].take()
    };
    let count = "while :; do i=$((i+1)); echo built part $i >>log; sleep 0.2; done";
    assert_eq!(cause_of("--set run.deadline=6s", count), "deadline");
    sandbox.sh(&format!("({}) >/dev/null 2>&1 &", count.replace("built", "tested")));
    assert_eq!(cause_of("", "sleep 600"), "stall");
}

#[test]
fn changed_files_are_evidence_with_or_without_git() {
    for sandbox in [Sandbox::new(), Sandbox::with_repository()] {
        assert_outlives_quiet(&sandbox, "while :; do echo more >>draft.txt; sleep 0.2; done");
    }
}

#[test]
fn commits_are_evidence() {
    let sandbox = Sandbox::with_repository();
    assert_outlives_quiet(&sandbox, "while :; do commit x --allow-empty; sleep 0.3; done");
    assert_ne!(sandbox.report()["commits"][0], serde_json::Value::Null);
}

#[test]
fn a_silent_computation_deep_in_the_tree_is_work() {
    assert_outlives_quiet(&Sandbox::new(), "(setsid sh -c 'while :; do :; done' &); sleep 600");
}

#[test]
fn silent_writing_elsewhere_is_work() {
    assert_outlives_quiet(&Sandbox::new(), "while :; do head -c 200000 /dev/zero >../big; sleep 0.1; done");
}

#[test]
fn on_linux_a_slow_download_is_work() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        while client.write_all(&[b'x'; 1000]).is_ok() {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    });
    assert_outlives_quiet(&Sandbox::new(), &format!("bash -c 'cat </dev/tcp/127.0.0.1/{port} >/dev/null'"));
}

#[test]
fn on_a_screen_that_cannot_be_seen_silence_only_opens_an_incident() {
    let sandbox = Sandbox::new();
    let terminal = Terminal::shell(&sandbox);
    terminal.type_in(&format!("loopwarden run {IMPATIENT} -- sleep 600\n"));
    let report = sandbox.report_when("the incident", |run| run["incidents"][0]["kind"] == "silence");
    assert_eq!(report["state"], "unknown");
    terminal.type_in("\x03");
    terminal.expect_status(130);
}

#[test]
fn a_question_at_the_terminal_needs_a_person_and_is_never_stopped() {
    let sandbox = Sandbox::new();
    sandbox.run(
        &format!("--detach {IMPATIENT} --set stall.patience.person=3s"),
        "printf 'Overwrite prod? [y/N] '; read answer",
    );
    let report = sandbox.report_when("the incident", |run| run["incidents"][0]["kind"] == "needs_human");
    assert_eq!(report["state"], "needs_human");
    assert_has(&report["state_reason"], "Overwrite prod? [y/N]");
}

#[test]
fn a_frozen_supervisor_does_not_blame_the_agent() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.start("--set stall.action=stop --set stall.quiet=3s", "", "exec sleep 600");
    let keeper = number(&sandbox.report()["pids"]["keeper"]);
    freeze(keeper);
    std::thread::sleep(std::time::Duration::from_secs(5));
    signal(keeper, nix::sys::signal::Signal::SIGCONT);
    finish(&mut run);
    assert!(sandbox.json("replay last")["stopped_at_ms"].as_u64() > Some(6000));
    // A busy host may look a second late. The five seconds of the freeze must not count.
    let summary = sandbox.report()["cause"]["summary"].to_string();
    assert!(summary.contains("for 3s") || summary.contains("for 4s"), "{summary}");
}

#[test]
fn a_count_or_a_bar_is_evidence_even_where_it_looks_like_a_pid_or_a_time() {
    for line in ["process $i of 200", "synced to 2021-01-$((i+10)) 00:00:00", "[${bar:=#}]; bar=#$bar"] {
        assert_outlives_quiet(&Sandbox::new(), &format!("while :; do i=$((i+1)); echo {line}; sleep 0.2; done"));
    }
}

#[test]
fn on_linux_new_lines_in_a_log_elsewhere_are_work_and_a_heartbeat_is_not() {
    let rounds = "while :; do i=$((i+1)); echo part $i";
    for agent in [
        format!("{rounds}; sleep 0.2; done >$TMPDIR/log"),
        format!("{rounds} >>$TMPDIR/job.log; sleep 0.2; done"),
        "sh job".into(),
    ] {
        let sandbox = Sandbox::with_repository();
        sandbox.write("job", format!("log=../job.log; {rounds} >>$log; sleep 0.2; done"));
        assert_outlives_quiet(&sandbox, &agent);
    }
    assert_stalls("", "while :; do echo $(date) alive >>$TMPDIR/job.log; sleep 0.2; done");
}

#[test]
fn on_linux_waiting_for_another_programs_lock_is_work_and_waiting_for_ones_own_is_not() {
    let sandbox = Sandbox::new();
    let lock = std::fs::File::create(sandbox.root().join("lock")).unwrap();
    lock.lock().unwrap();
    assert_outlives_quiet(&sandbox, "flock ../lock true");
    assert_stalls("", "flock ../lock flock ../lock true");
}

#[test]
fn on_linux_a_stream_over_udp_is_work_and_a_silent_socket_is_not() {
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let connect = format!("exec 3<>/dev/udp/127.0.0.1/{}", socket.local_addr().unwrap().port());
    std::thread::spawn(move || {
        let (_, client) = socket.recv_from(&mut [0; 8]).unwrap();
        for _ in 0..600 {
            socket.send_to(b"x", client).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    });
    assert_outlives_quiet(&Sandbox::new(), &format!("exec bash -c '{connect}; echo >&3; exec cat <&3 >/dev/null'"));
    assert_stalls("", &format!("exec bash -c '{connect}; exec cat <&3'"));
}
