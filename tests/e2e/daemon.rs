//! The daemon: its port, its metrics, and its deaths.

use crate::support::web::*;
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::json;
use std::io::{BufRead, BufReader};

#[test]
fn the_golden_signals_add_up_by_agent_and_label() {
    let sandbox = Sandbox::new();
    sandbox.run("--label shop", &[CALL, STEP, FAILED_STEP].join("\n"));
    sandbox.run("--label shop", "exit 1");
    sandbox.run("--label a\"b\\c", &format!("loopwarden run -- sh -c \"{}\"", STEP.replace('"', "\\\"")));
    let served = sandbox.serve("");
    let mut live = sandbox.start("--label shop --set stall.steps=2", &[FAILED_STEP; 3].join("\n"), "sleep 600");
    sandbox.report_when("the stall", |run| run["state"] == "stalled" && !run["resources"].is_null());
    for (series, expected) in [
        ("runs_started_total shop", 3.0),
        ("runs_ended_total shop done", 1.0),
        ("runs_ended_total shop failed", 1.0),
        ("runs_ended_total shop lost", 0.0),
        (r#"runs_ended_total a\"b\\c done"#, 2.0),
        (r#"steps_total a\"b"#, 1.0),
        ("runs_live stalled", 1.0),
        ("errors_total tool", 4.0),
        ("errors_total stall", 1.0),
        ("incidents_waiting", 1.0),
        (r#"tokens_total "cached"#, 600.0),
        ("tokens_total uncached", 400.0),
        ("model_call_duration_seconds_sum", 2.0),
        (r#"step_duration_seconds_bucket shop le="0.3""#, 0.0),
        (r#"step_duration_seconds_bucket shop le="1""#, 1.0),
        ("delivery_duration_seconds_count shop", 1.0),
        ("attempt_duration_seconds_count shop", 2.0),
    ] {
        assert_eq!(served.metric(series), expected, "{series}");
    }
    assert!(served.metric("memory_bytes") > 0.0 && served.metric("processes") >= 1.0);
    assert_eq!(served.call("POST", "/api/v1/runs/last/stop").0, 202);
    assert_eq!(finish(&mut live).code(), Some(124));
    let incident = served.call("GET", "/api/v1/incidents").1[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(served.call("POST", &format!("/api/v1/incidents/{incident}/ack")).1[0]["state"], "acknowledged");
    assert_eq!(served.metric("incidents_waiting"), 0.0);
}

#[test]
fn a_daemon_killed_again_and_again_counts_nothing_twice_and_stops_no_run() {
    let sandbox = Sandbox::new();
    let agent = format!("n=0; until test -e go; do {CALL}; n=$((n+1)); sleep 0.01; done; echo $n >calls");
    let mut run = sandbox.start("--set serve.listen=127.0.0.1:0", "", &agent);
    for _ in 0..8 {
        let served = sandbox.serve("");
        served.metrics();
        std::thread::sleep(std::time::Duration::from_millis(fastrand::u64(..300)));
    }
    eventually("the run to bring a daemon back", || get(&format!("{}/readyz", sandbox.daemon()?.1)));
    sandbox.write("go", "");
    assert!(finish(&mut run).success());
    assert_eq!((&sandbox.report()["swept"], sandbox.daemons_on_demand().len()), (&json!([]), 1));
    assert_eq!(sandbox.serve("").metric("model_calls_total").to_string(), sandbox.read("calls"));
}

#[test]
fn only_metrics_and_health_are_open_and_a_foreign_host_or_origin_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("../state/policy.toml", "serve.hosts = ['warden.test']");
    let served = sandbox.serve("");
    let status = |path: &str, headers: &[(&str, &str)]| {
        request("GET", &format!("{}{path}", served.url), headers, b"").unwrap().0
    };
    let token = ("authorization", served.token.as_str());
    assert_eq!(["/metrics", "/healthz", "/readyz"].map(|path| status(path, &[])), [200; 3]);
    for path in ["/api/v1/runs", "/api/v1/events", "/api/v1/slos", "/api/v1/incidents", "/", "/metrics/"] {
        assert_eq!([status(path, &[]), status(path, &[("authorization", "Bearer wrong")])], [401; 2], "{path}");
    }
    for (header, expected) in [
        (("host", "warden.test:1"), 200),
        (("host", "rebound.test"), 403),
        (("origin", served.url.as_str()), 200),
        (("origin", "http://127.0.0.1:1"), 403),
        (("origin", "null"), 403),
    ] {
        assert_eq!(status("/api/v1/runs", &[token, header]), expected, "{header:?}");
    }
    assert_eq!(served.call("GET", "/api/v1/runs/nothing").0, 404);
    assert_has(text(&sandbox.loopwarden("serve --listen 127.0.0.1:0").stderr), "running already");
    // An address for documentation, which no host has.
    assert_has(text(&Sandbox::new().loopwarden("serve --listen 192.0.2.1:9464").stderr), "needs a token");
}

#[test]
fn the_event_stream_is_live_and_resumes_where_it_was_left() {
    let sandbox = Sandbox::new();
    let served = sandbox.serve("");
    let open = |after: &str| {
        let request = client().get(format!("{}/api/v1/events", served.url)).header("authorization", &served.token);
        let lines =
            BufReader::new(request.header("last-event-id", after).call().unwrap().into_body().into_reader()).lines();
        lines.filter_map(|line| Some(line.ok()?.strip_prefix("event: ")?.to_owned()))
    };
    let mut events = open("");
    sandbox.run("", "true");
    assert_eq!(events.next().unwrap(), "run_started");
    assert!(events.any(|event| event == "run_ended"));
    assert_eq!(open("1").next().unwrap(), "attempt_started");
}

#[test]
fn a_bad_edit_keeps_the_last_good_policy() {
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", "");
    let served = sandbox.serve("--policy p.toml");
    let names = || column(&served.call("GET", "/api/v1/slos").1, "name");
    sandbox.write("p.toml", "[[slo]]\nobjective = '90%'");
    eventually("the edit", || (names() == ["success"]).then_some(()));
    sandbox.sh("echo nonsense >>p.toml");
    eventually("the complaint", || (served.metric("daemon_policy_valid") == 0.0).then_some(()));
    assert_eq!(names(), ["success"]);
}

#[test]
fn a_daemon_is_started_only_when_needed_sees_no_secret_and_leaves_by_itself() {
    let mut sandbox = Sandbox::new();
    sandbox.set("ANTHROPIC_API_KEY", "made-up-key-1234");
    sandbox.run("", "true");
    sandbox.assert_nothing_left();
    // Waiting for the output shows that the daemon holds none of the run's pipes.
    sandbox.sh("loopwarden run --set retention.age=30d -- true 3>&1");
    let [daemon] = &sandbox.processes()[..] else { panic!("expected one daemon") };
    assert_eq!((daemon.variable("ANTHROPIC_API_KEY"), daemon.session, sandbox.daemon()), (None, daemon.id.pid, None));
    eventually("it to leave", || sandbox.processes().is_empty().then_some(()));
}

#[test]
fn a_file_that_is_slow_to_read_holds_up_no_request_and_no_launch() {
    let (sandbox, pager) = (Sandbox::new(), Receiver::start());
    let secret = sandbox.work.join("url");
    sandbox.write("url", &pager.url);
    sandbox
        .write("serve.toml", format!("notify = [{{ kind = 'webhook', url = {{ file = '{}' }} }}]", secret.display()));
    let served = sandbox.serve("--policy serve.toml");
    sandbox.sh("mkfifo pipe; mv pipe url");
    // This returns once the daemon has opened the pipe, and the daemon's read then lasts as long as the test.
    let _writer = std::fs::OpenOptions::new().write(true).open(secret).unwrap();
    sandbox.sh("loopwarden breakers trip task:held");
    assert_eq!(column(&served.call("GET", "/api/v1/breakers").1, "name"), ["task:held"]);
    assert_eq!(text(&sandbox.run("--set retention.age=30d", "true").stderr), "");
}

#[test]
fn every_breaker_that_was_confirmed_is_on_disk() {
    let sandbox = Sandbox::new();
    let served = sandbox.serve("");
    sandbox.sh("for n in $(seq 12); do loopwarden breakers trip task:t$n >/dev/null & done; wait");
    drop(served);
    assert_eq!(column(&sandbox.json("breakers"), "state"), ["open"; 12]);
}

#[test]
fn serve_ends_cleanly_on_term() {
    let sandbox = Sandbox::new();
    let mut served = sandbox.serve("");
    signal(served.process.id().cast_signed(), Signal::SIGTERM);
    assert!(finish(&mut served.process).success());
}

#[test]
fn labels_past_the_bound_add_no_series() {
    let sandbox = Sandbox::new();
    let served = sandbox.serve("");
    let series_after = |labels: &str| {
        sandbox
            .sh(&format!("for n in $(seq {labels}); do loopwarden run --label l$n --set trace.mode=off -- true; done"));
        served.metrics().lines().count()
    };
    assert_eq!(series_after("1 51"), series_after("52 60"));
    assert_eq!((served.metric("runs_started_total"), served.metric("runs_started_total other")), (60.0, 10.0));
}

#[test]
fn a_service_file_keeps_odd_text_as_text_and_replaces_nothing_unasked() {
    let sandbox = Sandbox::new();
    sandbox.write("50% $off <&>.toml", "");
    sandbox.sh("loopwarden service --policy 50*; loopwarden service launchd --policy 50*");
    assert_has(sandbox.sh("cat ~/.config/systemd/user/loopwarden.service"), r#"/work/50%% $$off <&>.toml""#);
    assert_has(sandbox.sh("cat ~/Library/LaunchAgents/*.plist"), "/work/50% $off &lt;&amp;&gt;.toml</string>");
    assert_has(text(&sandbox.loopwarden("service").stderr), "--force");
}
