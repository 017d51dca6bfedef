//! Who is told, and in what shape, against a stand-in for each service.

use crate::support::web::*;
use crate::support::*;
use axum::Json;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};

const BAIT: &str = "@everyone <!channel> <https://a.example|b> [c](https://d.example) www.e.example *f* ```";
const SERVICES: [&str; 7] = ["webhook", "slack", "discord", "ntfy", "alertmanager", "openclaw", "telegram"];

fn with_all_services(receiver: &Receiver, more: &str) -> Sandbox {
    let block = |kind: &str| {
        let own = match kind {
            "webhook" => "secret = { env = 'KEY' }",
            "openclaw" => "token = { env = 'KEY' }",
            "telegram" => "token = { env = 'KEY' }\nto = 7",
            _ => "",
        };
        format!("[[notify]]\nkind = '{kind}'\nurl = '{}/{kind}'\n{own}\n{more}\n", receiver.url)
    };
    let check = format!("verify = [{{ command = 'cat ../bait; false' }}]\n{}", SERVICES.map(block).concat());
    let mut sandbox = Sandbox::with_policy(&check);
    sandbox.write("../bait", BAIT);
    sandbox.set("KEY", "made-up-key-0123456789");
    sandbox
}

fn pages(receiver: &Receiver) -> [Received; 7] {
    let of = |kind| receiver.requests().into_iter().find(|page| page.path.starts_with(&format!("/{kind}")));
    SERVICES.map(|kind| eventually(kind, || of(kind)))
}

/// Ends one run for each list of pagers with a TERM from this process, which is one cause for them all.
fn terminate_together(sandbox: &Sandbox, runs: &[&[&Receiver]], before: impl FnOnce()) {
    let start = |(task, pagers): (usize, &&[&Receiver])| {
        let blocks = pagers.iter().map(|pager| ["[[notify]]\nkind = 'webhook'\nurl = '", &pager.url, "'\n"].concat());
        sandbox.write(&format!("{task}.toml"), blocks.collect::<String>());
        sandbox.start(&format!("--task t{task} --policy {task}.toml"), "", "exec sleep 600")
    };
    let runs: Vec<_> = runs.iter().enumerate().map(start).collect();
    before();
    for mut run in runs {
        signal(run.id().cast_signed(), Signal::SIGTERM);
        finish(&mut run);
    }
}

/// Waits until nothing more is owed to any notifier.
fn wait_until_all_are_told(sandbox: &Sandbox) {
    sandbox.json("incidents");
    let ledger = rusqlite::Connection::open(sandbox.root().join("state/ledger.sqlite")).unwrap();
    let is_told = || ledger.query_row("SELECT min(told) FROM incidents", [], |row| row.get(0)) == Ok(1);
    eventually("every message", || (is_told() && sandbox.json("notify outbox") == json!([])).then_some(()));
}

#[test]
fn runs_that_die_of_one_cause_tell_each_of_their_notifiers_once() {
    let (sandbox, [a, b, c]) = (Sandbox::new(), [(); 3].map(|()| Receiver::start()));
    terminate_together(&sandbox, &[&[&a], &[&b], &[&b], &[&c, &a]], || {});
    wait_until_all_are_told(&sandbox);
    assert_eq!([&a, &b, &c].map(|pager| pager.requests().len()), [1; 3]);
    assert_eq!(column(&sandbox.json("incidents"), "runs"), [4]);
    assert_eq!(c.first().json()["incident"]["runs"], 4);
}

#[test]
fn promise_somebody_is_told() {
    let (sandbox, [up, down]) = (Sandbox::new(), [(); 2].map(|()| Receiver::start()));
    down.answer(|_| Some(503));
    let served = sandbox.serve("");
    // The daemon is killed once before the runs die, and once with a message still in the outbox.
    terminate_together(&sandbox, &[&[&up], &[&up, &down], &[&down]], || drop(served));
    let served = sandbox.serve("");
    up.first();
    down.first();
    eventually("the receipt", || (column(&sandbox.json("notify outbox"), "state") == ["waiting"]).then_some(()));
    drop(served);
    down.answer(|_| Some(200));
    let _served = sandbox.serve("");
    wait_until_all_are_told(&sandbox);
    assert_eq!([up.accepted().len(), down.accepted().len()], [1, 1]);

    sandbox.run("--task other --policy 0.toml", "exit 1");
    wait_until_all_are_told(&sandbox);
    assert_eq!([up.accepted().len(), down.accepted().len()], [2, 1]);
    assert_eq!(up.accepted()[1].json()["run"]["task"], "other");
}

#[test]
fn an_agents_text_cannot_mention_link_or_format() {
    let receiver = Receiver::start();
    let sandbox = with_all_services(&receiver, "content = true");
    sandbox.run("", "true");
    let [webhook, others @ ..] = pages(&receiver);
    assert_eq!(webhook.json()["evidence"], BAIT);
    for page in &others {
        let body = text(&page.body);
        assert_has(&body, "everyone");
        for sign in ["@everyone", "<!", "<http", "https://", "](", "www.", "*f*"] {
            assert!(!body.contains(sign), "{sign} in {}: {body}", page.path);
        }
        assert!(matches!(body.matches("```").count(), 0 | 2), "{body}");
    }
    let [slack, discord, .., telegram] = others;
    assert_eq!(slack.json()["blocks"][0]["text"]["type"], "plain_text");
    assert_eq!(discord.json()["allowed_mentions"], json!({ "parse": [] }));
    assert_eq!(telegram.json()["entities"][0]["type"], "pre");
}

#[test]
fn promise_no_output_leaves_the_host_unasked_and_no_secret_is_stored() {
    let receiver = Receiver::start();
    let sandbox = with_all_services(&receiver, "");
    sandbox.run("", "true");
    for page in pages(&receiver) {
        assert!(!text(&page.body).contains("everyone"), "{}", page.path);
        assert_has(text(&page.body), "loopwarden reply");
    }
    assert_eq!(sandbox.sh("grep -rl made-up-key ../state; true"), "");
}

#[test]
fn a_test_message_goes_to_each_and_a_webhooks_is_signed() {
    let receiver = Receiver::start();
    receiver.answer(|page| Some(if page.path == "/slack" { 404 } else { 200 }));
    let sandbox = with_all_services(&receiver, "");
    let output = sandbox.loopwarden("notify test");
    assert_eq!((output.status.code(), text(&output.stdout).matches("delivered").count()), (Some(1), 6));
    assert_has(text(&output.stdout), "404");
    let [webhook, ..] = pages(&receiver);
    let signature = webhook.headers["x-loopwarden-signature"].to_str().unwrap().strip_prefix("sha256=").unwrap();
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, b"made-up-key-0123456789");
    ring::hmac::verify(&key, &webhook.body, &const_hex::decode(signature).unwrap()).unwrap();
}

#[test]
fn the_committed_schema_is_the_messages() {
    let printed = Sandbox::new().sh("loopwarden notify schema");
    assert_eq!(printed, include_str!("../../docs/message.schema.json").trim_end());
}

#[test]
fn telegram_answers_count_once_and_only_from_allowed_senders() {
    let (updates, sent) = (Arc::new(Mutex::new(Vec::<Value>::new())), Arc::new(Mutex::new(Vec::<Value>::new())));
    let (waiting, kept) = (updates.clone(), sent.clone());
    let poll = async move |Json(asked): Json<Value>| {
        let is_new = |update: &&Value| update["update_id"].as_i64() >= asked["offset"].as_i64();
        Json(json!({ "result": waiting.lock().unwrap().iter().filter(is_new).collect::<Vec<_>>() }))
    };
    let keep = async move |Json(message): Json<Value>| kept.lock().unwrap().push(message);
    let url = serve(axum::Router::new().route("/bot1:key/getUpdates", axum::routing::post(poll)).fallback(keep));
    let mut sandbox = Sandbox::with_policy(&format!(
        "restart = {{ retries = 1, backoff = '10ms' }}
        notify = [{{ kind = 'telegram', url = '{url}', token = {{ env = 'BOT' }}, to = 7, answers_from = [42] }}]"
    ));
    sandbox.set("BOT", "1:key");
    sandbox.run("--detach", r#"grep 'A person' "$LOOPWARDEN_FEEDBACK" >>told"#);
    let page = eventually("the page", || sent.lock().unwrap().first().cloned());
    let reply = |(id, (sender, text)): (usize, (i32, &str))| {
        let message = json!({ "from": { "id": sender }, "chat": { "id": 7 }, "text": text, "reply_to_message": page });
        json!({ "update_id": id, "message": message })
    };
    *updates.lock().unwrap() =
        [(13, "delete it all"), (42, "go on"), (42, "again")].into_iter().enumerate().map(reply).collect();
    assert_eq!(sandbox.json("wait last")["outcome"], "done");
    assert_has(&eventually("both answers", || sent.lock().unwrap().get(2).cloned())["text"], "answered already");
    assert_eq!(sandbox.read("told"), "A person says: go on");
}

#[test]
fn notifiers_that_are_written_alike_and_lead_to_different_places_each_hear_once() {
    let receivers = [Receiver::start(), Receiver::start()];
    let notifiers =
        "[[notify]]\nkind = 'webhook'\nurl = { env = 'HOOK' }\n[[notify]]\nkind = 'command'\ncommand = 'sh notify'";
    let sandbox = Sandbox::with_policy(&format!("[run]\ndeliver_before_exit = true\n{notifiers}"));
    let start = |(project, task): (usize, &str)| {
        sandbox.write(&format!("{project}/notify"), "echo >>told");
        let mut command = sandbox.supervised(&format!("--task {task}"), "exec sleep 600");
        let run = command
            .current_dir(sandbox.work.join(project.to_string()))
            .env("HOOK", &receivers[project].url)
            .spawn()
            .unwrap();
        sandbox.run_when(task, "its start", |run| run["attempts"] == 1);
        run
    };
    for mut run in [(0, "a"), (1, "b"), (1, "c")].map(start) {
        signal(run.id().cast_signed(), Signal::SIGTERM);
        finish(&mut run);
    }
    assert_eq!(receivers.each_ref().map(|receiver| receiver.requests().len()), [1, 1]);
    assert_eq!(sandbox.sh("cat 0/told 1/told | wc -l"), "2");
}

#[test]
fn every_service_links_to_the_incident_outside_its_block_of_code() {
    let receiver = Receiver::start();
    let sandbox = with_all_services(&receiver, "");
    let served = sandbox.serve("--set serve.url=https://night.example --set notify=[]");
    sandbox.run("", "true");
    let id = sandbox.report()["incidents"][0]["id"].as_str().unwrap().to_owned();
    let link = format!("https://night.example/#/incidents/{id}");
    let [webhook, slack, discord, ntfy, alert, openclaw, telegram] = pages(&receiver);
    assert_eq!([&webhook.json()["link"], &alert.json()[0]["generatorURL"]], [&json!(link); 2]);
    assert_eq!(ntfy.headers["click"], link);
    assert_has(&slack.json()["blocks"][1], &format!("<{link}|"));
    for text in [&discord.json()["content"], &openclaw.json()["message"]] {
        assert!(text.as_str().unwrap().ends_with(&format!("```\n{link}")), "{text}");
    }
    let telegram = telegram.json();
    let after_code = telegram["text"]
        .as_str()
        .unwrap()
        .encode_utf16()
        .skip(number(&telegram["entities"][0]["length"]).try_into().unwrap());
    assert_eq!(String::from_utf16_lossy(&after_code.collect::<Vec<_>>()).trim(), link);
    assert_eq!(served.call("GET", &format!("/api/v1/incidents/{id}")).1["kind"], "verification");
}
