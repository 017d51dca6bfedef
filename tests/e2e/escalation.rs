//! From the agent to a mediator to a person, and the answer's way back.

use crate::support::web::*;
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

fn webhook(pager: &Receiver) -> String {
    format!("[[notify]]\nkind = 'webhook'\nurl = '{}'\n", pager.url)
}

#[test]
fn a_failure_climbs_all_three_tiers_and_the_reply_reaches_the_agent() {
    let pager = Receiver::start();
    let sandbox = Sandbox::with_policy(&format!(
        "restart = {{ retries = 1, backoff = '10ms' }}\nmediator.command = 'sh ../mediator'\nverify = [{{ command = 'test -e mended' }}]\n{}",
        webhook(&pager)
    ));
    let answers = r#"test -e ../asked && echo '{"decision":"escalate"}' || echo 'I think: {"decision":"retry","advice":"use the cache"}'"#;
    sandbox.write("../mediator", format!("{answers}\ncat >../asked"));
    let served = sandbox.serve("");
    sandbox.sh("loopwarden run --detach --task other --set verify=[] -- sleep 600");
    let agent = r#"cat "${LOOPWARDEN_FEEDBACK:-/dev/null}" >>../told; ! grep -q 'port 8080' ../told || touch mended"#;
    sandbox.run("--detach --task login", agent);
    let page = pager.first().json();
    assert_eq!(
        [&page["version"], &page["incident"]["tier"], &page["run"]["task"]],
        [&json!(1), &json!(3), &json!("login")]
    );
    assert_has(&page["text"], "Tried: the mediator escalated");
    let asked: Value = serde_json::from_str(&sandbox.sh("cat ../asked")).unwrap();
    assert_eq!((&asked["incident"]["tier"], column(&asked["others"], "task")), (&json!(2), vec![json!("other")]));
    assert_has(sandbox.read("../told"), "A mediator advises: use the cache");
    let reply = || {
        let url = format!("{}/api/v1/incidents/{}/reply", served.url, page["incident"]["id"].as_str().unwrap());
        request("POST", &url, &[("authorization", &served.token)], br#"{"text":"it wants port 8080"}"#).unwrap().0
    };
    assert_eq!([reply(), reply()], [200, 409]);
    let report = sandbox.json("wait login");
    assert_eq!((&report["outcome"], &report["attempts"]), (&json!("verified"), &json!(4)));
    assert_eq!((sandbox.json("incidents"), pager.requests().len()), (json!([]), 1));
}

#[test]
fn a_mediator_may_stop_the_run_and_its_silence_or_nonsense_escalates() {
    for (answer, status, outcome) in [
        (r#"echo '{"decision":"stop","reason":"a duplicate"}'"#, 124, "a duplicate"),
        ("echo perhaps", 123, "holds no"),
        ("sleep 600", 123, "did not end within"),
    ] {
        let sandbox = Sandbox::with_policy("mediator = { command = 'sh ../mediator', timeout = '2s' }");
        sandbox.write("../mediator", answer);
        assert_eq!(sandbox.run("", "exit 1").status.code(), Some(status), "{answer}");
        assert_has(&sandbox.report()["tried"], outcome);
        sandbox.assert_nothing_left();
    }
}

#[test]
fn a_mediator_behind_a_url_is_asked() {
    let sandbox = Sandbox::new();
    let url = serve(axum::Router::new().fallback(async |axum::Json(asked): axum::Json<Value>| {
        json!({ "decision": "stop", "reason": asked["run"]["task"] }).to_string()
    }));
    sandbox.run(&format!("--task login --set mediator.url={url}"), "exit 1");
    assert_has(&sandbox.report()["cause"]["summary"], "the mediator stopped it: login");
}

#[test]
fn promise_two_hundred_incidents_arrive_in_order_through_crashes_and_outages() {
    let (pager, mut dice) = (Receiver::start(), fastrand::Rng::with_seed(9));
    let mut hangs = 2;
    pager.answer(move |_| match dice.u32(..40) {
        0 if hangs > 0 => {
            hangs -= 1;
            None
        }
        1 => Some(429),
        2..6 => Some(503),
        _ => Some(200),
    });
    let sandbox = Sandbox::with_policy(&format!("stall.steps = 2\n{}", webhook(&pager)));
    let mut served = sandbox.serve("");
    // Each round loops until that is an incident, and then recovers.
    let round = format!(
        r#"{FAILED_STEP}; {FAILED_STEP}; {FAILED_STEP}
        until test $(grep -c '"open_incident"' $LOOPWARDEN_HOME/runs/$LOOPWARDEN_RUN/journal.jsonl) -ge $round; do sleep 0.05; done
        loopwarden note --action "round $round""#
    );
    for task in 0..10 {
        sandbox
            .run(&format!("--detach --task t{task}"), &format!("for round in $(seq 20); do {round}; done; sleep 600"));
    }
    let keys = || pager.accepted().iter().map(|page| page.headers["idempotency-key"].clone()).collect::<BTreeSet<_>>();
    for enough in (10..=200).step_by(10) {
        eventually("ten more pages", || (keys().len() >= enough).then_some(()));
        for daemon in sandbox.daemons_on_demand() {
            signal(daemon, Signal::SIGKILL);
        }
        drop(served);
        served = sandbox.serve("");
    }
    let (mut bodies, mut told) = (BTreeMap::new(), BTreeMap::<String, Vec<Value>>::new());
    for page in pager.requests() {
        let (message, key) = (page.json(), page.headers["idempotency-key"].clone());
        assert_eq!(*bodies.entry(key).or_insert(page.body.clone()), page.body);
        let of_task = told.entry(message["run"]["task"].as_str().unwrap().to_owned()).or_default();
        of_task.extend(Some(message["incident"]["id"].clone()).filter(|id| of_task.last() != Some(id)));
    }
    assert_eq!(bodies.len(), 200);
    for (task, ids) in told {
        assert_eq!(ids, column(&sandbox.json(&format!("show {task}"))["incidents"], "id"));
    }
}

#[test]
fn five_deaths_with_one_cause_are_one_page() {
    let pager = Receiver::start();
    let sandbox = Sandbox::with_policy(&webhook(&pager));
    let runs = [0, 1, 2, 3, 4].map(|task| sandbox.start(&format!("--task t{task}"), "", "exec sleep 600"));
    for run in &runs {
        signal(run.id().cast_signed(), Signal::SIGTERM);
    }
    for mut run in runs {
        finish(&mut run);
    }
    pager.first();
    assert_eq!(column(&sandbox.json("incidents"), "runs"), [5]);
    sandbox.run("--task after", "exit 1");
    let pages_after = || pager.requests().iter().filter(|page| page.json()["run"]["task"] == "after").count();
    eventually("the next page", || (pages_after() == 1).then_some(()));
    assert_eq!(pager.requests().len(), 2);

    // A daemon that comes late may read the newest death first.
    let (late, runs) = (Sandbox::new(), sandbox.root().join("state/runs"));
    late.sh(&format!(
        "mkdir -p ../state; cp -a {} ../state; cd ../state/runs
        touch -d '1 hour ago' $(ls -t $(grep -l '\"task\":\"t[0-4]' */journal.jsonl) | head -1)",
        runs.display()
    ));
    let _served = late.serve("");
    eventually("the late pages", || (pages_after() == 2).then_some(()));
    assert_eq!(pager.requests().len(), 4);
}

#[test]
fn the_fallback_is_used_when_the_first_channel_fails() {
    let pager = Receiver::start();
    pager.answer(|_| Some(500));
    let fallback = "[[notify]]\nkind = 'command'\ncommand = 'cat >paged'\nfallback = true";
    let sandbox = Sandbox::with_policy(&format!("escalate.fallback_after = '1s'\n{}{fallback}", webhook(&pager)));
    sandbox.run("", "exit 1");
    assert_has(sandbox.read("paged"), "exited with status 1");
    assert_has(sandbox.sh("loopwarden notify outbox"), "500");
}

#[test]
fn a_run_whose_host_ends_with_it_delivers_its_own_page() {
    let pager = Receiver::start();
    let sandbox = Sandbox::with_policy(&webhook(&pager));
    sandbox.run("--policy ci", "exit 1");
    assert_eq!(pager.requests().len(), 1);
    sandbox.assert_nothing_left();
}

#[test]
fn reminders_come_until_someone_acknowledges_and_the_heartbeat_beats() {
    let (pager, pulse) = (Receiver::start(), Receiver::start());
    let heartbeat = format!("escalate = {{ heartbeat = '{}', heartbeat_every = '200ms' }}", pulse.url);
    let sandbox = Sandbox::with_policy(&format!("{heartbeat}\n{}remind = '300ms'", webhook(&pager)));
    let _served = sandbox.serve("");
    sandbox.run("", "exit 1");
    eventually("a reminder", || pager.requests().into_iter().find(|page| page.json()["event"] == "reminder"));
    sandbox.sh("loopwarden ack last");
    let beats = |more: usize| {
        let target = pulse.requests().len() + more;
        eventually("heartbeats", || (pulse.requests().len() >= target).then(|| pager.requests().len()))
    };
    assert_eq!(beats(5), beats(5));
}

#[test]
fn a_notifier_that_only_serve_has_hears_of_a_failure_though_another_daemon_came_between() {
    let (sandbox, pager) = (Sandbox::new(), Receiver::start());
    sandbox.write("serve.toml", webhook(&pager));
    pager.answer(|_| Some(503));
    let served = sandbox.serve("--policy serve.toml");
    sandbox.run("--task first", "exit 1");
    pager.first();
    drop(served);
    sandbox.run("--task second --set run.deadline=100ms --set retention.age=30d", "sleep 600");
    eventually("the other daemon to leave", || sandbox.daemons_on_demand().is_empty().then_some(()));
    pager.answer(|_| Some(200));
    let _served = sandbox.serve("--policy serve.toml");
    let told = || pager.accepted().iter().map(|page| page.json()["run"]["task"].to_string()).collect::<BTreeSet<_>>();
    eventually("both pages", || (told().len() == 2).then_some(()));
}

#[test]
fn one_notifiers_success_does_not_hide_anothers_failure() {
    let (broken, pager) = (Receiver::start(), Receiver::start());
    broken.answer(|_| Some(404));
    let sandbox = Sandbox::with_policy(&format!("{}{}fallback = true", webhook(&broken), webhook(&pager)));
    assert_has(text(&sandbox.run("--policy ci", "exit 1").stderr), "404");
    assert_eq!(pager.accepted().len(), 1);
}

#[test]
fn the_heartbeat_follows_an_edit_and_a_bad_edit_changes_nothing() {
    let (old, new) = (Receiver::start(), Receiver::start());
    let policy =
        |pulse: &Receiver| format!("escalate = {{ heartbeat = '{}', heartbeat_every = '200ms' }}\n", pulse.url);
    let sandbox = Sandbox::with_policy(&policy(&old));
    let served = sandbox.serve("");
    let edit = |text: String| {
        sandbox.write("../state/next", text);
        sandbox.sh("mv ../state/next ../state/policy.toml");
    };
    old.first();
    edit(policy(&new) + "cluster.url = { env = 'UNSET' }\nslo = [{ objective = '50%' }]");
    eventually("the complaint", || (served.metric("daemon_policy_valid") == 0.0).then_some(()));
    assert_eq!((new.requests().len(), served.call("GET", "/api/v1/slos").1), (0, json!([])));
    edit(policy(&new));
    let old_beats_after =
        |beats| eventually("heartbeats", || (new.requests().len() >= beats).then(|| old.requests().len()));
    assert_eq!(old_beats_after(2), old_beats_after(6));
}

#[test]
fn serve_does_not_repeat_what_another_daemon_sent_to_the_same_secret_address() {
    let pager = Receiver::start();
    let sandbox =
        Sandbox::with_policy(&format!("[[notify]]\nkind = 'webhook'\nurl = '{}/?token=made-up-0123456789'", pager.url));
    let pages = |count| eventually("the pages", || Some(pager.accepted()).filter(|pages| pages.len() >= count));
    let served = sandbox.serve("");
    sandbox.run("--task first", "exit 1");
    pages(1);
    eventually("the receipt", || (sandbox.json("notify outbox") == json!([])).then_some(()));
    drop(served);
    sandbox.run("--task second", "exit 1");
    eventually("the other daemon to leave", || sandbox.daemons_on_demand().is_empty().then_some(()));
    let _served = sandbox.serve("");
    sandbox.run("--task third", "exit 1");
    assert_eq!(
        pages(3).iter().map(|page| page.json()["run"]["task"].clone()).collect::<Vec<_>>(),
        ["first", "second", "third"]
    );
}
