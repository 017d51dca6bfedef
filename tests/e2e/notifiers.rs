//! Each service's shape, against a stand-in for it.

use crate::support::web::*;
use crate::support::*;
use axum::Json;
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
