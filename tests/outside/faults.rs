//! Faults that take root to make: another owner, a small filesystem, a namespace's limit. The run itself has no root.

use crate::agents::{Cli, furnished};
use crate::provider::{Provider, Turn, shell};
use crate::support::*;
use serde_json::{Value, json};

/// Sets a fault up as root in a mount namespace of its own, runs the agent there, and returns the best finding.
#[track_caller]
fn best_finding(setup: &str, agent: &str) -> Value {
    let sandbox = Sandbox::unprivileged();
    sandbox.write("../agent.sh", agent);
    let run = "setpriv --reuid 65534 --regid 65534 --clear-groups loopwarden run -- sh ../agent.sh";
    let output = sandbox
        .as_root("unshare")
        .args(["--mount", "sh", "-ec", &format!("mkdir place; {setup}; {run}")])
        .output()
        .unwrap();
    let best = sandbox.report()["findings"][0].clone();
    assert!(best.is_object(), "{}", text(&output.stderr));
    best
}

#[test]
fn mounts_and_exhaustion_are_told_apart() {
    let ptmx =
        "mount -t devpts -o newinstance,max=1,ptmxmode=666 devpts /dev/pts; mount --bind /dev/pts/ptmx /dev/ptmx";
    let watch = "echo 0 >/proc/sys/user/max_inotify_watches; timeout 2 tail -f ../agent.sh; exit 1";
    for (setup, agent, kind) in [
        ("mount -t tmpfs -o ro tmpfs place", "touch place/a", "read_only_mount"),
        ("mount -t tmpfs -o noexec tmpfs place", "cp /bin/true place; place/true", "noexec_mount"),
        ("mount -t tmpfs -o size=64k tmpfs place", "head -c 1M /dev/zero >place/a", "no_blocks"),
        ("mount -t tmpfs -o nr_inodes=4 tmpfs place", "cd place; touch a b c d e", "no_inodes"),
        (ptmx, "exec 3<>/dev/ptmx 4<>/dev/ptmx", "no_terminals"),
        (":", &format!("unshare --map-root-user sh -c '{watch}'"), "no_inotify"),
        (
            "chown nobody place",
            "unshare --map-root-user --mount sh -c 'mount --bind -o ro place place && touch place/a'",
            "read_only_mount",
        ),
    ] {
        let best = best_finding(setup, agent);
        assert_eq!((&best["kind"], &best["basis"]), (&json!(kind), &json!("observed")), "{best:#}");
        assert!(!best["fix"].as_str().unwrap().contains("chmod u"));
    }
}

#[test]
fn an_acl_is_shown_and_a_sandbox_is_not_blamed_on_the_mode() {
    assert_has(
        &best_finding("touch place/a; setfacl -m u:nobody:- place/a", "cat place/a")["summary"],
        "the ACL user:nobody:---",
    );
    // Landlock's three calls, and then no file may be written.
    let landlock = "import ctypes as c; l = c.CDLL(None); l.prctl(38, 1, 0, 0, 0); \
        assert l.syscall(446, l.syscall(444, c.byref(c.c_uint64(2)), 8, 0), 0) == 0; open('place/a', 'w')";
    assert_eq!(
        best_finding("touch place/a; chown nobody place/a", &format!("/usr/bin/python3 -c \"{landlock}\""))["kind"],
        "sandbox"
    );
}

#[test]
fn a_held_port_names_its_process_and_run() {
    let sandbox = Sandbox::unprivileged();
    let serve = "/usr/bin/python3 -c \"import socket, time; s = socket.create_server(('127.0.0.1', 18471)); print(flush=True); time.sleep(600)\"";
    let holder = sandbox.sh(&format!("loopwarden run --detach -- sh -c 'exec \"$@\" >listening' sh {serve}"));
    sandbox.read("listening");
    for options in ["", "--set trace.mode=off"] {
        assert_has(text(&sandbox.run(options, serve).stderr), &format!("of run {holder}"));
    }
}

#[test]
fn a_full_disk_costs_the_record_and_not_the_run() {
    let sandbox = Sandbox::new();
    let script = "mkdir ../state; mount -t tmpfs -o size=16k tmpfs ../state; { loopwarden run -- sh -c 'cat /dev/zero >../state/filler 2>&-; seq 100000'; echo $?; } | tail -2";
    let output = sandbox.as_root("unshare").args(["--mount", "sh", "-ec", script]).output().unwrap();
    assert_eq!(text(&output.stdout), "100000\n0\n");
}

#[test]
fn checkpoints_stop_short_of_a_full_disk() {
    let saved =
        "until git show refs/loopwarden/$LOOPWARDEN_RUN:tracked.txt 2>&- | grep -qx $round; do sleep 0.02; done";
    for (mount, files, afterwards) in [
        ("size=24m", "head -c 2M /dev/urandom >data$round; rm -f data$((round - 1))", "head -c 4M /dev/zero >more"),
        ("nr_inodes=1500", "for n in $(seq 100); do echo $round $n >small$n; done", "touch $(seq 100)"),
    ] {
        let sandbox = Sandbox::lasting(std::time::Duration::from_mins(1));
        let rounds =
            format!("for round in $(seq 14); do {files}; echo $round >tracked.txt; {saved}; done; {afterwards}");
        sandbox.write("../agent.sh", rounds);
        let script = format!(
            "mkdir disk; mount -t tmpfs -o {mount} tmpfs disk; cd disk; {}
            loopwarden run --set checkpoint.every=50ms -- sh -e ../../agent.sh
            git fsck --unreachable; find .git -name 'tmp_*'",
            Sandbox::FIRST_COMMIT
        );
        let output = sandbox.as_root("unshare").args(["--mount", "sh", "-ec", &script]).output().unwrap();
        assert!(output.status.success() && output.stdout.is_empty(), "{mount}: {output:?}");
        assert_has(text(&output.stderr), "too little free disk space");
    }
}

#[test]
fn setuid_programs_debuggers_and_sanitizers_work_inside_a_run() {
    let sandbox = Sandbox::unprivileged();
    let setup = "cp /usr/bin/id ../bin/root-id; chmod u+s ../bin/root-id
        echo 'nobody ALL=(ALL) NOPASSWD: /usr/bin/id' >../sudoers; chmod 440 ../sudoers; mount --bind ../sudoers /etc/sudoers
        echo 'int main(void) { return 0; }' | gcc -fsanitize=leak -x c - -o ../bin/sanitized";
    let agents = [
        ("root-id -u", "0"),
        ("sudo -n id -u", "0"),
        ("strace -f -e trace=exit_group true 2>&1", "exit_group(0)"),
        ("sleep 3 & sleep 0.3; strace -p $! 2>&1", "exited with 0"),
        ("gdb -batch -ex run true 2>&1", "exited normally"),
        ("sanitized && echo clean", "clean"),
    ];
    let runs = agents.map(|(agent, _)| format!("setpriv --reuid 65534 --regid 65534 --clear-groups loopwarden run --set trace.mode=always -- sh -c '{agent}'"));
    for (run, (_, expected)) in runs.iter().zip(agents) {
        let output =
            sandbox.as_root("unshare").args(["--mount", "sh", "-ec", &format!("{setup}\n{run}")]).output().unwrap();
        assert!(output.status.success() && text(&output.stdout).contains(expected), "{run}: {output:?}");
    }
}

#[test]
fn where_tracing_is_forbidden_the_run_goes_on_and_says_so() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.sh("strace -f -o /dev/null loopwarden run -- echo fine"), "fine");
    assert_has(&sandbox.report()["blind_spots"], "could not be traced");
}

#[test]
fn codex_with_another_users_login_file() {
    let provider = Provider::start([]);
    let wrapper = "loopwarden run --detach --";
    for (command, worked_before) in [
        (format!("{wrapper} codex login status"), false),
        (Cli::Codex.headless(wrapper, &provider), false),
        (Cli::Codex.headless(wrapper, &provider), true),
        (Cli::Codex.interactive(wrapper, &provider), false),
    ] {
        let sandbox = furnished(Sandbox::unprivileged());
        let as_root = |script| assert!(sandbox.as_root("sh").args(["-ec", script]).status().unwrap().success());
        as_root("chown -R nobody ~; chmod 600 ~/.codex/auth.json");
        if worked_before {
            sandbox.sh(&Cli::Codex.headless("loopwarden run --", &Provider::start([shell("touch built")])));
        }
        as_root("chown daemon ~/.codex/auth.json");
        sandbox.sh(&command);
        let best =
            sandbox.report_when("the finding", |run| run["findings"][0]["basis"] == "observed")["findings"][0].clone();
        assert_has(&best["path"], ".codex/auth.json");
        assert_has(&best["summary"], "belongs to daemon:");
        assert_has(&best["fix"], "sudo chown nobody");
    }
}

#[test]
fn a_login_that_the_provider_refuses_is_a_finding() {
    let (sandbox, provider) = (furnished(Sandbox::new()), Provider::start(vec![Turn::Fail(401); 30]));
    sandbox.sh(&Cli::Claude.headless("loopwarden run --detach --", &provider));
    sandbox.report_when("the finding", |run| run["findings"][0]["kind"] == "login_expired");
}
