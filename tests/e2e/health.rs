//! Health checks of each kind, against things that the test sets up.

use crate::support::*;
use std::io::{Read, Write};
use std::net::TcpListener;

fn start(checks: &[String]) -> (Sandbox, std::process::Child) {
    let sandbox = Sandbox::new();
    let blocks = checks.iter().map(|check| ["[[health]]\nperiod = '50ms'\n", check, "\n"].concat());
    sandbox.write("policy.toml", blocks.collect::<String>());
    let run = sandbox.start("--policy policy.toml", "", "exec sleep 600");
    (sandbox, run)
}

fn expect_status(sandbox: &Sandbox, arguments: &str, status: i32) {
    eventually("the health", || {
        (sandbox.loopwarden(&format!("health last {arguments}")).status.code() == Some(status)).then_some(())
    });
}

#[test]
fn liveness_waits_for_startup_and_then_stops_the_run() {
    let startup = "kind = 'startup'\ncommand = 'echo >>tries; test -e started'\nfailure_threshold = 10000";
    let (sandbox, mut run) = start(&[startup.into(), "name = 'pulse'\nfile = 'pulse'\nmax_age = '1h'".into()]);
    eventually("several tries", || (sandbox.read("tries").len() > 8).then_some(()));
    expect_status(&sandbox, "", 3);
    sandbox.write("pulse", "");
    sandbox.write("started", "");
    expect_status(&sandbox, "", 0);
    sandbox.sh("touch -d '2 hours ago' pulse");
    assert_eq!(finish(&mut run).code(), Some(124));
    assert_has(
        &sandbox.report()["cause"]["summary"],
        "the liveness check `pulse` failed 3 times in a row: it last changed 2h ago",
    );
    expect_status(&sandbox, "", 1);
}

#[test]
fn readiness_comes_and_goes_and_stops_nothing() {
    let [http, tcp] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let checks = [
        format!("http = 'http://{}/ready'", http.local_addr().unwrap()),
        format!("tcp = '{}'", tcp.local_addr().unwrap()),
    ];
    let (sandbox, mut run) = start(&checks.map(|check| check + "\nkind = 'readiness'"));
    let broken = sandbox.work.join("broken");
    std::thread::spawn(move || {
        for mut client in http.incoming().flatten() {
            let _ = client.read(&mut [0; 1024]);
            let _ =
                write!(client, "HTTP/1.1 {} x\r\ncontent-length: 0\r\n\r\n", if broken.exists() { 503 } else { 302 });
        }
    });
    expect_status(&sandbox, "", 0);
    sandbox.write("broken", "");
    expect_status(&sandbox, "--kind readiness", 1);
    expect_status(&sandbox, "--kind liveness", 0);
    sandbox.sh("rm broken");
    expect_status(&sandbox, "", 0);
    drop(tcp);
    expect_status(&sandbox, "", 1);
    assert_eq!(run.try_wait().unwrap(), None);
}

#[test]
fn a_check_that_cannot_run_is_unknown_and_one_that_hangs_has_failed() {
    let (sandbox, mut run) =
        start(&["command = 'echo >>tries; my-check'\nfailure_threshold = 1\ntimeout = '2s'".into()]);
    eventually("several tries", || (sandbox.read("tries").len() > 4).then_some(()));
    assert_eq!(sandbox.report()["checks"][0]["health"], "unknown");
    sandbox.install("my-check", "#!/bin/sh\nsleep 600");
    assert_eq!(finish(&mut run).code(), Some(124));
    assert_has(&sandbox.report()["cause"]["summary"], "no answer within 2s");
}

#[test]
fn a_bad_check_names_its_line() {
    let sandbox = Sandbox::new();
    for (block, line, why) in [
        ("[[health]]\nfile = 'x'", 2, "`file` with `max_age`"),
        ("[[health]]\ncomand = 'x'", 2, "`command`"),
        ("[health]\ncommand = 'x'", 3, "two brackets"),
    ] {
        sandbox.write("policy.toml", format!("\n{block}"));
        let errors = text(&sandbox.loopwarden("policy check policy.toml").stderr);
        assert!(errors.contains(&format!("policy.toml:{line}:")) && errors.contains(why), "{errors}");
    }
}

#[test]
fn a_check_that_fails_through_three_attempts_is_one_incident() {
    let check = "[[health]]\nkind = 'readiness'\ncommand = 'false'\nfailure_threshold = 1";
    let sandbox = Sandbox::with_policy(&format!("restart = {{ retries = 2, backoff = '10ms' }}\n{check}"));
    let until_failed = "until loopwarden health $LOOPWARDEN_RUN | grep -q '  unhealthy'; do sleep 0.05; done";
    sandbox.run("", &format!("{until_failed}; exit $LOOPWARDEN_ATTEMPT"));
    let report = sandbox.report();
    assert_eq!(column(&report["incidents"], "kind"), ["health", "failure"]);
    assert_has(&report["tried"][1], "retry 2: the agent was started again after its failure");
}
