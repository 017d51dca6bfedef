//! The real Alertmanager, ntfy and OpenClaw.

use crate::provider::{Provider, Turn};
use crate::support::web::*;
use crate::support::*;
use crate::telemetry::alertmanager;
use serde_json::{Value, json};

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
    let url = sandbox.start_server("ntfy serve --config /dev/null --listen-http 127.0.0.1:PORT", "/v1/health");
    sandbox.write("../state/policy.toml", format!("notify = [{{ kind = 'ntfy', url = '{url}/night' }}]"));
    sandbox.run("--task café --set serve.url=https://night.example", "exit 1");
    let message: Value =
        eventually("the message", || serde_json::from_str(&get(&format!("{url}/night/json?poll=1"))?).ok());
    assert_eq!((&message["title"], &message["priority"]), (&"loopwarden: failure".into(), &4.into()));
    assert_has(&message["message"], "café");
    assert_has(&message["click"], "https://night.example/#/incidents/");
}

#[test]
fn the_message_of_each_tier_fits_the_schema() {
    let policy = "restart = { retries = 1, backoff = '10ms' }\nmediator.command = 'cat >../2'\nnotify = [{ kind = 'command', command = 'cat >../3' }]";
    let sandbox = Sandbox::with_policy(policy);
    sandbox.run("", "cp \"$LOOPWARDEN_MESSAGE\" ../1; exit 1");
    sandbox.read("../3");
    sandbox.sh("loopwarden notify schema >../schema; cd ..; jsonschema -i 1 -i 2 -i 3 schema");
}

#[test]
#[ignore = "needs tests/outside/install-large"]
fn openclaw_takes_the_page_has_the_skill_and_carries_a_reply() {
    let (mut sandbox, root) = (Sandbox::with_repository(), REPOSITORY);
    let provider =
        Provider::start([Turn::Tool("exec", json!({ "command": "loopwarden reply login 'use port 8080'" }))]);
    let models = json!([{ "id": "one", "name": "one", "contextWindow": 200_000 }]);
    let scripted = json!({ "baseUrl": format!("{}/v1", provider.url), "apiKey": "made-up", "api": "openai-completions", "models": models });
    let config = json!({
        "gateway": { "mode": "local", "auth": { "mode": "token", "token": "made-up-gateway-token" } },
        "hooks": { "enabled": true, "token": "made-up-hook-token" },
        "models": { "providers": { "scripted": scripted } },
        "agents": { "defaults": { "model": { "primary": "scripted/one" } } },
        "skills": { "load": { "extraDirs": [format!("{root}/integrations/openclaw")] } },
    });
    sandbox.write("../home/.openclaw/openclaw.json", config.to_string());
    sandbox.set("HOOK", "made-up-hook-token");
    let command = format!("PATH='{root}/target/outside/openclaw/bin':$PATH openclaw gateway run --port PORT");
    let url = sandbox.start_server(&command, "/readyz");
    let notifier = format!("{{ kind = 'openclaw', url = '{url}', token = {{ env = 'HOOK' }} }}");
    sandbox
        .write("../state/policy.toml", format!("restart = {{ retries = 1, backoff = '10ms' }}\nnotify = [{notifier}]"));
    sandbox.run("--detach --task login", r#"grep 'A person' "$LOOPWARDEN_FEEDBACK" >told"#);
    assert_eq!(sandbox.read("told"), "A person says: use port 8080");
    for part in ["loopwarden reports this", "loopwarden/SKILL.md"] {
        assert!(provider.conversation().contains(part), "the model was not shown {part}");
    }
}
