//! However a run ends its processes end, and nobody else's do.

use crate::support::*;
use loopwarden_probes::processes::Entry;
use nix::sys::signal::Signal;
use serde_json::json;

const QUICK: &str = "--set run.grace=200ms";
/// Five ways to outlive a parent. Each writes its pid once it is set up. Only the portable back end needs its mark.
const ESCAPES: &str = r#"
    leak() { echo "$2; echo \$\$ >$1; exec sleep 600" >$1.sh; }
    leak plain :; sh plain.sh &
    leak session :; setsid sh session.sh &
    leak daemon :; (env -i HOME="$HOME" PATH="$PATH" ${LOOPWARDEN_BACKEND:+LOOPWARDEN_TREE="$LOOPWARDEN_TREE"} setsid sh daemon.sh &)
    leak deaf "trap '' TERM HUP"; sh deaf.sh &
    sh -c 'echo $$ >frozen; kill -STOP $$' &
"#;

#[test]
fn promise_nothing_left_behind() {
    for ending in ["exit", "crash", "term", "stop", "kill guard", "kill keeper", "kill group"] {
        let sandbox = Sandbox::new();
        let mut run = sandbox.start(QUICK, ESCAPES, UNTIL_GO);
        let leaked = ["plain", "session", "daemon", "deaf", "frozen"].map(|name| sandbox.pid(name));
        eventually("the exec", || Entry::read(leaked[2]).filter(|daemon| daemon.command() == "sleep 600"));
        let pids = sandbox.report()["pids"].clone();
        match ending {
            "exit" => sandbox.write("go", ""),
            "crash" => signal(number(&pids["agent"]), Signal::SIGKILL),
            "term" => signal(number(&pids["guard"]), Signal::SIGTERM),
            "stop" => drop(sandbox.sh("loopwarden stop last")),
            "kill guard" => signal(number(&pids["guard"]), Signal::SIGKILL),
            "kill keeper" => signal(number(&pids["keeper"]), Signal::SIGKILL),
            _ => signal(-number(&pids["guard"]), Signal::SIGKILL),
        }
        finish(&mut run);
        let report = sandbox.json("wait last");
        assert_eq!(leaked.map(is_alive), [false; 5], "{ending}");
        assert!(!is_alive(number(&pids["agent"])), "{ending}");
        assert_ne!(report["outcome"], "lost", "{ending}");
        let receipt =
            |pid: i32| report["swept"].as_array().unwrap().iter().find(|receipt| receipt["pid"] == pid).cloned();
        assert_eq!(receipt(leaked[2]), Some(json!({ "pid": leaked[2], "command": "sleep 600", "signal": "SIGTERM" })));
        if ending != "kill group" {
            assert_eq!(receipt(leaked[3]).unwrap()["signal"], "SIGKILL", "{ending}");
            assert!(leaked.iter().all(|pid| receipt(*pid).is_some()), "{ending}");
        }
    }
}

#[test]
fn promise_only_ours() {
    let sandbox = Sandbox::new();
    let script = "sleep 600 & echo $! >elder; exec loopwarden run -- sh -c 'sleep 600 & echo $! >own; wait'";
    let mut run = sandbox.script(script).spawn().unwrap();
    let (elder, own) = (sandbox.pid("elder"), sandbox.pid("own"));
    let report = sandbox.report_when("the start", |run| run["attempts"] == 1);
    let mut lookalike = sandbox.command("sleep");
    let mut lookalike = lookalike.arg("600").env("LOOPWARDEN_RUN", report["id"].as_str().unwrap()).spawn().unwrap();
    signal(number(&report["pids"]["keeper"]), Signal::SIGKILL);
    finish(&mut run);
    assert_eq!((is_alive(own), is_alive(elder), lookalike.try_wait().unwrap()), (false, true, None));
}

#[test]
fn on_linux_a_process_that_keeps_changing_its_pid_is_caught() {
    let sandbox = Sandbox::new();
    sandbox.install("hop", "#!/bin/sh\ntrap '' TERM; echo >>../hopped; test -d ../work && setsid hop &");
    // This pipe stays open for as long as any link of the chain lives.
    let output =
        sandbox.sh("loopwarden run --set run.grace=100ms -- hop 7>&1 >/dev/null | cat; test -s ../hopped && echo over");
    assert_eq!(output, "over");
    sandbox.assert_nothing_left();
}

#[test]
fn a_process_has_its_grace_to_tidy_up_with_helpers() {
    let sandbox = Sandbox::new();
    let tidy = "sh -c 'trap \"sleep 0.3 && echo >tidied; exit\" TERM; echo >armed; sleep 600 & wait' &";
    let mut run = sandbox.start("--set run.grace=1m", tidy, "wait");
    sandbox.read("armed");
    sandbox.sh("loopwarden stop last; test -e tidied");
    assert_eq!(finish(&mut run).code(), Some(124));
}

#[test]
fn what_policy_names_and_desktop_programs_are_spared_and_listed() {
    let sandbox = Sandbox::new();
    let lingering =
        "#!/bin/sh\necho $$ >$1; until test -e go; do sleep 0.05; done; echo late; echo >$1.wrote; sleep 600";
    for name in ["my-server", "firefox"] {
        sandbox.install(name, lingering);
    }
    let agent = "my-server named & firefox window & firefox robot --headless &
        until test -s named -a -s window -a -s robot; do sleep 0.05; done";
    assert!(sandbox.run(r#"--set sweep.spare=["my-*"]"#, agent).status.success());
    let spared = sandbox.report()["spared"].clone();
    let reason = |name| {
        spared
            .as_array()
            .unwrap()
            .iter()
            .find(|spared| spared["pid"] == sandbox.pid(name))
            .map(|spared| spared["reason"].clone())
    };
    assert_eq!(
        ["named", "window", "robot"].map(reason),
        [Some(json!("named in sweep.spare")), Some(json!("a desktop program")), None]
    );
    assert!(!is_alive(sandbox.pid("robot")));
    sandbox.write("go", "");
    // Writing to the ended run's pipe must not kill it.
    sandbox.read("named.wrote");
}

#[test]
fn the_agent_itself_is_never_spared() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.start(r#"--set sweep.spare=["*"]"#, "", "exec sleep 600");
    sandbox.sh("loopwarden stop last");
    finish(&mut run);
    sandbox.assert_nothing_left();
}

#[test]
fn watch_only_signals_nothing_and_says_what_it_withheld() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.start("--watch-only --set run.deadline=1ms", "sleep 600 & echo $! >leak", UNTIL_GO);
    sandbox.report_when("the deadline", |run| column(&run["withheld"], "kind") == ["deadline"]);
    sandbox.write("go", "");
    assert!(finish(&mut run).success());
    assert!(is_alive(sandbox.pid("leak")));
    assert_eq!(column(&sandbox.report()["spared"], "pid"), [sandbox.pid("leak")]);
}
