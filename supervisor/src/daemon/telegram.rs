//! Takes answers from a Telegram chat, from the users that policy names. Only one program may poll a bot.

use crate::answers::{self, PersonAction};
use crate::notify::{Channel, TELEGRAM};
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use crate::store::secrets::Credentials;
use anyhow::{Context, Result, anyhow};
use loopwarden_model::Answer;
use loopwarden_telemetry::web;
use serde_json::{Value, json};
use std::time::Duration;

const POLL_SECONDS: u64 = 25;

pub struct Bot {
    client: reqwest::Client,
    url: String,
    /// The name of the ledger memo that holds the update offset.
    memo: String,
}

impl Bot {
    pub fn new(credentials: &Credentials) -> Result<Self> {
        let server = credentials.url.as_deref().unwrap_or(TELEGRAM).trim_end_matches('/');
        let url = format!("{server}/bot{}", credentials.token.as_deref().unwrap_or_default());
        let client = web::client_for(&url.parse()?).timeout(Duration::from_secs(POLL_SECONDS + 10)).build()?;
        Ok(Self { client, memo: format!("telegram {:016x}", xxhash_rust::xxh3::xxh3_64(url.as_bytes())), url })
    }

    async fn call(&self, method: &str, body: Value) -> Result<Value> {
        let request = self.client.post(format!("{}/{method}", self.url)).header("content-type", "application/json");
        let answer = async { request.body(body.to_string()).send().await?.error_for_status()?.bytes().await };
        let answer = answer.await.map_err(|error| anyhow!(web::explain(error)))?;
        Ok(serde_json::from_slice::<Value>(&answer)?["result"].take())
    }

    /// One long poll. An update that comes again after a crash finds its incident answered already.
    pub async fn poll(&self, home: &Home, channels: impl Fn() -> Vec<Channel>) -> Result<()> {
        let offset: i64 = Ledger::open_on_disk(home)?.memo(&self.memo)?;
        let poll =
            json!({ "offset": offset, "timeout": POLL_SECONDS, "allowed_updates": ["message", "callback_query"] });
        let updates = self.call("getUpdates", poll).await?;
        for update in updates.as_array().context("Telegram's answer is not a list of updates")? {
            let query = &update["callback_query"];
            let mut ledger = Ledger::open_on_disk(home)?;
            let source = if query.is_object() { query } else { &update["message"] };
            let may_answer = |id: &i64| channels().iter().any(|channel| channel.notifier.answers_from.contains(id));
            let sender = source["from"]["id"].as_i64().filter(may_answer);
            let result = sender.zip(parse_answer(source)).map(|(sender, (incident, action))| {
                answers::apply(&mut ledger, &incident, &action, &format!("Telegram user {sender}"))
                    .unwrap_or_else(|error| format!("{error:#}"))
            });
            ledger.store_memo(&self.memo, &update["update_id"].as_i64().map_or(offset, |id| id + 1))?;
            let Some(text) = result else { continue };
            let _ = if query.is_object() {
                let text = loopwarden_model::text::excerpt(&text, 200);
                self.call("answerCallbackQuery", json!({ "callback_query_id": query["id"], "text": text })).await
            } else {
                let entities = json!([{ "type": "pre", "offset": 0, "length": text.encode_utf16().count() }]);
                let body = json!({ "chat_id": source["chat"]["id"], "entities": entities, "text": text });
                self.call("sendMessage", body).await
            };
        }
        Ok(())
    }
}

/// A button, a command such as `/reply ID TEXT`, or a reply to one of our messages.
fn parse_answer(source: &Value) -> Option<(String, PersonAction)> {
    let text = source["data"].as_str().or(source["text"].as_str())?.trim();
    // Our `ack` line comes last in the message, so an agent's text cannot fake it.
    let replied_to = source["reply_to_message"]["text"].as_str();
    let quoted = replied_to.and_then(|ours| ours.rsplit_once("\nloopwarden ack ")?.1.split_whitespace().next());
    if let Some(incident) = quoted.filter(|_| !text.starts_with('/')) {
        return Some((incident.to_owned(), PersonAction::Answer(Answer::Reply(text.to_owned()))));
    }
    let mut words = text.trim_start_matches("loopwarden ").trim_start_matches('/').splitn(3, char::is_whitespace);
    let (verb, incident) = (words.next()?.split('@').next()?, words.next().or(quoted)?);
    Some((incident.to_owned(), PersonAction::named(verb, words.next())?))
}
