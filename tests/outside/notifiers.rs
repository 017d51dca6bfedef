//! The real Alertmanager, ntfy and OpenClaw.

use crate::support::web::*;
use crate::support::*;
use crate::telemetry::{alertmanager, start};
use serde_json::Value;

#[test]
fn alertmanager_fires_and_an_acknowledgement_resolves() {
    let (sandbox, pager) = (Sandbox::new(), Receiver::start());
    let url = alertmanager(&sandbox, &pager);
    sandbox.write("../state/policy.toml", format!("notify = [{{ kind = 'alertmanager', url = '{url}' }}]"));
    sandbox.run("--task login", "exit 1");
    assert_eq!(pager.first().json()["alerts"][0]["labels"]["task"], "login");
    sandbox.sh("loopwarden ack login");
    eventually("its end", || pager.requests().into_iter().find(|page| page.json()["status"] == "resolved"));
}

#[test]
fn ntfy_has_the_message() {
    let sandbox = Sandbox::new();
    let url = start(&sandbox, "ntfy serve --config /dev/null --listen-http 127.0.0.1:PORT", "/v1/health");
    sandbox.write("../state/policy.toml", format!("notify = [{{ kind = 'ntfy', url = '{url}/night' }}]"));
    sandbox.run("--task café", "exit 1");
    let message: Value =
        eventually("the message", || serde_json::from_str(&get(&format!("{url}/night/json?poll=1"))?).ok());
    assert_eq!((&message["title"], &message["priority"]), (&"loopwarden: failure".into(), &4.into()));
    assert_has(&message["message"], "café");
}

#[test]
fn the_message_of_each_tier_fits_the_schema() {
    let policy = "restart = { retries = 1, backoff = '10ms' }\nmediator.command = 'cat >../2'\nnotify = [{ kind = 'command', command = 'cat >../3' }]";
    let sandbox = Sandbox::with_policy(policy);
    sandbox.run("", "cp \"$LOOPWARDEN_MESSAGE\" ../1; exit 1");
    sandbox.read("../3");
    sandbox.sh("loopwarden notify schema >../schema; cd ..; jsonschema -i 1 -i 2 -i 3 schema");
}
