//! Two hosts, each with a home and a daemon of its own, and a real Valkey.

use crate::support::web::*;
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::Value;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

const PASSWORD: &str = "made-up-password";

/// The first sandbox is the Valkey's.
fn cluster(policy: &str) -> [Sandbox; 3] {
    let (valkey, port) = (Sandbox::new(), free_port());
    valkey.sh(&format!(
        "valkey-server --bind 127.0.0.1 --port {port} --requirepass {PASSWORD} --daemonize yes --pidfile $PWD/pid"
    ));
    eventually("Valkey", || std::net::TcpStream::connect(("127.0.0.1", port)).ok());
    let host = || {
        let mut host = Sandbox::with_policy(&format!(
            "cluster.url = {{ env = 'VALKEY' }}\nadmission.release_every = '10ms'\n{policy}"
        ));
        host.set("VALKEY", format!("valkey://:{PASSWORD}@127.0.0.1:{port}"));
        host
    };
    [valkey, host(), host()]
}

fn launch(host: &Sandbox, task: &str) -> Value {
    host.run(&format!("--detach --task {task}"), "exec sleep 600");
    host.run_when(task, "a decision", |run| run["attempts"] == 1 || run["state"] == "queued" || run["state"] == "ended")
}

#[test]
fn places_and_tasks_are_shared_and_outlive_a_daemon() {
    let [_valkey, one, other] = cluster("admission.runs = 2");
    launch(&one, "a");
    let killed = one.daemons_on_demand()[0];
    signal(killed, Signal::SIGKILL);
    let twin = other.run("--task a", "true");
    assert_eq!(twin.status.code(), Some(125));
    assert_has(text(&twin.stderr), "task `a` already has the live run");
    assert_eq!(launch(&other, "b")["attempts"], 1);
    assert_has(&launch(&other, "c")["state_reason"], "admission.runs allows 2 runs at once");
    // With no daemon to say otherwise, the host would keep its place for a minute.
    eventually("the next daemon", || one.daemons_on_demand().into_iter().find(|pid| *pid != killed));
    one.sh("loopwarden stop a");
    other.run_when("c", "admission", |run| run["attempts"] == 1);
    assert_eq!(one.sh(&format!("grep -rl {PASSWORD} ../state; true")), "");
}

#[test]
fn a_launch_rate_is_shared() {
    let [_valkey, one, other] = cluster("admission.launches = '1/h'");
    assert_eq!(launch(&one, "a")["attempts"], 1);
    assert_has(&launch(&other, "b")["state_reason"], "admission.launches");
}

#[test]
fn a_breaker_counts_every_hosts_failures_and_any_host_resets_it() {
    let [_valkey, one, other] = cluster("breaker = { failures = 2, cooldown = '1h' }");
    let breaker_on = |host: &Sandbox, field: &str, value: Value| {
        let is_it = |breaker: &Value| breaker["name"] == "task:a" && breaker[field] == value;
        eventually("the breaker", || host.json("breakers").as_array()?.iter().any(is_it).then_some(()));
    };
    let fail = |host: &Sandbox| assert_eq!(host.run("--task a", &format!("{STEP}; exit 1")).status.code(), Some(1));
    launch(&other, "bystander");
    fail(&one);
    breaker_on(&other, "failures", 1.into());
    fail(&other);
    breaker_on(&other, "state", "open".into());
    launch(&one, "second-bystander");
    breaker_on(&one, "state", "open".into());
    assert_has(&launch(&one, "a")["state_reason"], "the breaker task:a is open");
    other.sh("loopwarden breakers reset task:a");
    one.run_when("a", "admission", |run| run["attempts"] == 1);
}

#[test]
fn a_budget_counts_every_hosts_spend_even_after_they_have_left() {
    let [_valkey, one, other] = cluster("budget.fleet.calls = 3");
    assert!(one.run("", &[CALL; 2].join("\n")).status.success());
    eventually("its daemon to leave", || one.daemons_on_demand().is_empty().then_some(()));
    assert_eq!(other.run("", &format!("{CALL}; sleep 600")).status.code(), Some(124));
    assert_has(text(&one.run("", "sleep 600").stderr), "budget.fleet.calls is spent: 3 of 3");
}

#[test]
fn calls_in_flight_are_limited_across_hosts() {
    let (upstream, most) = slow_upstream(Duration::from_millis(200));
    let [_valkey, hosts @ ..] = cluster(&format!(
        "gateway = {{ enabled = true, upstream = '{upstream}' }}\nprovider = {{ account = 'team', concurrent_calls = 2 }}"
    ));
    let urls = hosts.each_ref().map(|host| {
        host.run("--detach", "echo $LOOPWARDEN_GATEWAY_URL/v1/chat/completions >url; exec sleep 600");
        host.read("url")
    });
    std::thread::scope(|scope| {
        for url in urls.iter().cycle().take(16) {
            scope.spawn(|| assert_eq!(request("POST", url, &[], br#"{"messages":[]}"#).unwrap().0, 200));
        }
    });
    assert_eq!(most.load(SeqCst), 2);
}

#[test]
fn without_valkey_each_host_keeps_to_its_share_and_says_so() {
    let [valkey, one, other] = cluster("admission.runs = 4");
    launch(&one, "a");
    launch(&other, "b");
    launch(&one, "c");
    freeze(valkey.pid("pid"));
    assert_has(&launch(&one, "d")["state_reason"], "allows 2 runs at once on this host");
    assert_eq!(launch(&other, "e")["attempts"], 1);
    for host in [&one, &other] {
        eventually("the incident", || (host.open_kinds() == ["cluster"]).then_some(()));
        assert_has(host.json("incidents"), "1/2 of each shared limit");
    }
    signal(valkey.pid("pid"), Signal::SIGCONT);
    eventually("the incident's end", || one.open_kinds().is_empty().then_some(()));
    other.sh("loopwarden stop b");
    one.run_when("d", "admission", |run| run["attempts"] == 1);
}

#[test]
fn an_error_budget_counts_every_hosts_runs_and_a_later_approval() {
    let [_valkey, one, other] = cluster("slo = [{ objective = '50%', min_runs = 2, when_spent = 'freeze' }]");
    let _served = [one.serve(""), other.serve("")];
    let bad_runs = |count: u32| eventually("the results", || (other.json("slo")[0]["bad"] == count).then_some(()));
    one.run("--task a", "exit 1");
    one.run("--task b", "exit 1");
    bad_runs(2);
    assert_eq!(other.run("", "true").status.code(), Some(125));
    one.sh("loopwarden approve a; loopwarden approve b");
    bad_runs(0);
    assert!(other.run("", "true").status.success());
    assert_eq!(other.json("slo")[0]["runs"], 3);
}

#[test]
fn any_host_lists_all_runs_and_names_the_host_of_anothers() {
    let [valkey, one, other] = cluster("serve.url = 'https://one.example'");
    let id = launch(&one, "far")["id"].as_str().unwrap().to_owned();
    eventually("the list", || (column(&other.json("ps --all-hosts"), "task") == ["far"]).then_some(()));
    launch(&other, "near");
    assert_eq!(column(&other.json("ps --all-hosts"), "task"), ["near", "far"]);
    for command in ["stop far".to_owned(), format!("show {}", &id[..6]), format!("ack {id}-1")] {
        let said = text(&other.loopwarden(&command).stderr);
        assert_has(&said, &format!("is on the host {}", one.sh("uname -n")));
        assert_has(&said, &format!("https://one.example/#/runs/{id}"));
    }
    let status_of_valkey = || {
        other.json("doctor").as_array().unwrap().iter().find(|check| check["name"] == "valkey").unwrap()["status"]
            .clone()
    };
    assert_eq!(status_of_valkey(), "ok");
    signal(valkey.pid("pid"), Signal::SIGKILL);
    assert_eq!(status_of_valkey(), "problem");
    assert_has(text(&other.loopwarden("show far").stderr), "the other hosts' runs cannot be read");
}
