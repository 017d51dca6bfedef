//! Loops, started by hand, by a schedule and by a webhook.

use crate::support::web::*;
use crate::support::*;
use ring::hmac;
use serde_json::Value;

fn with_loop(keys: &str) -> Sandbox {
    let mut sandbox = Sandbox::with_policy(&format!(
        "[[loop]]\nname = 'triage'\ndirectory = '~/../work'\nset.run.deadline = '5m'\n{keys}"
    ));
    sandbox.set("HOOK", "made-up-secret");
    sandbox
}

fn firings(sandbox: &Sandbox) -> Vec<Value> {
    column(&sandbox.json("loop list")[0]["firings"], "state")
}

#[test]
fn a_loop_runs_by_hand_under_its_own_limits_and_an_overlap_is_skipped() {
    let sandbox = with_loop(
        "command = 'until test -e go; do date +%N | tr 0-9 g-p; sleep 0.1; done; sleep 600'\nset.stall = { quiet = '3s', action = 'stop' }",
    );
    let run = sandbox.sh("cd /; loopwarden loop start triage --event one");
    assert_eq!(sandbox.sh("loopwarden loop start triage --event one"), run);
    assert_has(text(&sandbox.loopwarden("loop start triage").stderr), "was skipped");
    sandbox.write("go", "");
    assert_eq!(sandbox.json(&format!("wait {run}"))["cause"]["kind"], "stall");
    assert_eq!(firings(&sandbox), ["skipped", "started"]);
}

#[test]
fn a_webhook_needs_the_secret_and_its_payload_is_only_data_which_starts_one_run() {
    let sandbox = with_loop(&format!(
        "command = 'cat \"$LOOPWARDEN_PAYLOAD\" >>got; {UNTIL_GO}'\nwebhook = {{ env = 'HOOK' }}\noverlap = 'queue'"
    ));
    let served = sandbox.serve("");
    let post = |url: &str, headers: &[(&str, &str)], body: &str| {
        request("POST", &format!("{url}/hooks/triage"), headers, body.as_bytes()).unwrap().0
    };
    let (first, bearer) = ("$(touch hacked)\n", [("authorization", "bearer made-up-secret"), ("idempotency-key", "2")]);
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"made-up-secret"), first.as_bytes());
    let signature = format!("sha256={}", const_hex::encode(signature));
    let signed = [("x-hub-signature-256", signature.as_str())];
    let refused = [
        post(&served.url, &[], first),
        post(&served.url, &signed, "other"),
        post(&served.url, &[("authorization", &served.token)], first),
    ];
    assert_eq!(refused, [401; 3]);
    let mut answers = std::thread::scope(|scope| {
        [0; 5].map(|_| scope.spawn(|| post(&served.url, &signed, first))).map(|sent| sent.join().unwrap())
    });
    answers.sort_unstable();
    assert_eq!((answers, post(&served.url, &bearer, "second\n")), ([200, 200, 200, 200, 202], 202));
    drop(served);
    let served = sandbox.serve("");
    assert_eq!(
        (post(&served.url, &bearer, "again\n"), firings(&sandbox)),
        (200, vec!["waiting".into(), "started".into()])
    );
    sandbox.write("go", "");
    eventually("the queued run", || (sandbox.read("got") == "$(touch hacked)\nsecond").then_some(()));
    assert!(!sandbox.work.join("hacked").exists());
}

#[test]
fn a_schedule_fires_under_serve_and_a_loop_that_cannot_start_is_an_incident() {
    let sandbox = with_loop("command = ['agent']\ncron = '* * * * * *'\ntime_zone = 'UTC'");
    let _served = sandbox.serve("");
    let has_incident = || sandbox.open_kinds().contains(&"trigger".into());
    eventually("the incident", || has_incident().then_some(()));
    sandbox.install("agent", "#!/bin/sh\necho $LOOPWARDEN_TASK >ran");
    assert_eq!(sandbox.read("ran"), "triage");
    eventually("its end", || (!has_incident()).then_some(()));
}

#[test]
fn a_loop_that_could_run_for_ever_or_is_unclear_is_refused() {
    let sandbox = Sandbox::new();
    for (keys, complaint) in [
        ("directory = '/'", "has no stop condition"),
        ("directory = 'here'\nset.budget.calls = 9", "starts with / or ~"),
        ("directory = '/'\ncron = '0 7 * * *'", "`cron` and `time_zone` together"),
        ("directory = '/'\ncron = '0 25 * * *'", "is not a cron schedule"),
        ("directory = '/'\ntime_zone = 'Berlin'", "is not a time zone"),
    ] {
        sandbox.write("loops.toml", format!("[[loop]]\nname = 'a'\ncommand = 'true'\n{keys}"));
        assert_has(text(&sandbox.loopwarden("policy check loops.toml").stderr), complaint);
    }
}

#[test]
fn a_loop_keeps_its_limits_where_the_home_variable_is_empty() {
    let sandbox = Sandbox::new();
    let block = "[[loop]]\nname = 'a'\ndirectory = '~'\ncommand = 'sleep 600'\nset.run.deadline = '100ms'";
    sandbox.write("../home/.config/loopwarden/policy.toml", block);
    assert_has(
        sandbox.sh("export LOOPWARDEN_HOME=; loopwarden wait $(loopwarden loop start a) --json; :"),
        "\"deadline\"",
    );
}
