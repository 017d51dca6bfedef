//! Off a terminal, a supervised command behaves as the bare one.

use crate::support::*;
use nix::sys::signal::Signal;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

/// Runs the script with `$W` empty and with `$W` as our wrapper, and returns the output that both gave.
#[track_caller]
fn same_as_bare(script: &str) -> String {
    let sandbox = Sandbox::new();
    let [bare, wrapped] = ["", &format!("loopwarden run {OVERNIGHT} --")]
        .map(|wrapper| sandbox.script(script).env("W", wrapper).output().unwrap());
    assert_eq!(wrapped, bare);
    text(&bare.stdout)
}

#[test]
fn promise_transparent() {
    let output = same_as_bare(r#"printf 'in\377\0' | $W sh -c 'cat; printf "err\376" >&2; exit 7'; echo " $?""#);
    assert_eq!(output, "in\u{fffd}\0 7\n");
}

#[test]
fn a_flood_without_a_line_end_arrives_whole() {
    assert_has(same_as_bare("$W sh -c 'seq 3000000 | tr -d \"\\n\"' | cksum"), " 19888896");
}

#[test]
fn output_and_errors_to_one_pipe_stay_in_order() {
    let output = same_as_bare("$W sh -c 'for i in $(seq 400); do echo out $i; echo err $i >&2; done' 2>&1 | cat");
    assert!(output.ends_with("out 400\nerr 400\n"));
}

#[test]
fn a_file_is_the_agents_own_output() {
    assert_eq!(
        same_as_bare("{ echo a; $W sh -c 'test -f /dev/stdout && echo b'; echo c; } >file; cat file"),
        "a\nb\nc\n"
    );
}

#[test]
fn input_that_the_agent_does_not_read_is_left() {
    assert_eq!(same_as_bare("printf 'a\\nb\\n' | { $W sh -c 'read line; echo got $line'; cat; }"), "got a\nb\n");
}

#[test]
fn a_closed_reader_breaks_the_agents_pipe() {
    assert_eq!(same_as_bare("{ $W yes; echo $? >status; } | head -1; cat status"), "y\n141\n");
}

#[test]
fn limits_descriptors_and_masks_are_inherited() {
    let script = "ulimit -Sn 200; umask 027; trap '' HUP USR1 PIPE
        $W sh -c 'ulimit -n; umask; ls /proc/$$/fd; echo seven >&7' 7>&1 <&-
        $W grep -E '^Sig(Ign|Blk)' /proc/self/status";
    let output = same_as_bare(script);
    assert!(output.starts_with("200\n0027\n1\n") && output.contains("\n7\nseven\n"), "{output}");
    assert_has(
        same_as_bare("env --block-signal=USR2 --ignore-signal=CHLD $W grep -E '^Sig(Ign|Blk)' /proc/self/status"),
        "800\n",
    );
}

#[test]
fn the_reader_sees_the_end_as_soon_as_the_agent_closes_its_output() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.script("exec loopwarden run -- sh -c 'echo all; exec >&- 7>&-; read line' 7>&1");
    let mut run = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut output = String::new();
    run.stdout.take().unwrap().read_to_string(&mut output).unwrap();
    assert_eq!((output.as_str(), run.try_wait().unwrap()), ("all\n", None));
    drop(run.stdin.take());
    finish(&mut run);
}

#[test]
fn every_status_and_fatal_signal_passes_through() {
    let sandbox = Sandbox::new();
    for code in [0, 1, 123, 124, 125, 255] {
        assert_eq!(sandbox.run("", &format!("exit {code}")).status.code(), Some(code));
        assert_eq!(sandbox.report()["outcome"], if code == 0 { "done" } else { "failed" });
    }
    for signal in [9, 11, 13, 15, 40] {
        assert_eq!(sandbox.run("", &format!("ulimit -c 0; kill -{signal} $$")).status.signal(), Some(signal));
    }
}

#[test]
fn a_command_that_cannot_start_ends_as_in_a_shell() {
    let sandbox = Sandbox::new();
    sandbox.write("plain", "");
    for (command, code) in [("no-such-program", 127), ("./plain", 126), ("/", 126)] {
        for options in ["", "--detach"] {
            let output = sandbox.loopwarden(&format!("run {options} -- {command}"));
            assert_eq!(output.status.code(), Some(code));
            assert_has(text(&output.stderr), &format!("cannot start {command}"));
        }
    }
}

#[test]
fn arguments_and_the_directory_need_not_be_utf8() {
    let sandbox = Sandbox::new();
    let odd = OsStr::from_bytes(b"caf\xe9");
    std::fs::create_dir(sandbox.work.join(odd)).unwrap();
    let mut command = sandbox.command(BINARY);
    let output = command.args(["run", "--", "echo"]).arg(odd).current_dir(sandbox.work.join(odd)).output().unwrap();
    assert_eq!((output.stdout, output.stderr), (b"caf\xe9\n".to_vec(), Vec::new()));
    assert_eq!(sandbox.report()["outcome"], "done");
}

#[test]
fn a_signal_that_the_agent_handles_does_not_end_the_run() {
    let sandbox = Sandbox::new();
    let traps = "trap 'echo >usr1' USR1; trap 'echo >hup' HUP; trap 'exit 3' TERM";
    let mut run = sandbox.start("--set run.grace=0s", traps, "while :; do sleep 600 & wait; done");
    for (sent, proof) in [(Signal::SIGUSR1, "usr1"), (Signal::SIGHUP, "hup")] {
        signal(run.id().cast_signed(), sent);
        sandbox.read(proof);
    }
    signal(run.id().cast_signed(), Signal::SIGTERM);
    assert_eq!(finish(&mut run).code(), Some(3));
}
