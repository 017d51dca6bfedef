//! Several people at one daemon: named tokens, the audit log, and the daemon's own log.

use crate::support::web::*;
use crate::support::*;
use serde_json::{Value, json};

#[test]
fn a_named_token_is_full_or_read_only_until_it_is_revoked_and_its_deeds_are_listed() {
    let sandbox = Sandbox::with_repository();
    let mut served = sandbox.serve("");
    let [full, reading] =
        ["oncall", "wall --read-only"].map(|options| sandbox.sh(&format!("loopwarden token create {options}")));
    assert!(!sandbox.sh("cat ../state/tokens.json ../state/audit.jsonl").contains(&full));
    assert_eq!(column(&sandbox.json("token list"), "read_only"), [false, true]);
    assert_has(text(&sandbox.loopwarden("token create wall").stderr), "revoke it first");
    sandbox.run("--task draft --set scope.autonomy=draft", "true");
    sandbox.sh("loopwarden run --detach --task a -- sleep 600; loopwarden run --detach --task b -- sleep 600");

    served.token = format!("Bearer {reading}");
    assert_eq!([served.call("GET", "/api/v1/runs").0, served.call("POST", "/api/v1/runs/a/stop").0], [200, 403]);
    served.token = format!("Bearer {full}");
    assert_eq!(
        served.post("/api/v1/incidents/draft/ack", &json!({ "by": "a bot" })).1[0]["acknowledged_by"],
        "a bot with the token oncall"
    );
    for route in ["runs/draft/approve", "runs/a/stop"] {
        assert!(served.call("POST", &format!("/api/v1/{route}")).0 < 300);
    }
    sandbox.json("wait a");
    assert_eq!(served.call("POST", "/api/v1/fleet/stop").0, 200);
    for task in ["a", "b"] {
        assert_eq!(sandbox.json(&format!("show {task}"))["cause"]["summary"], "stop was requested by the token oncall");
    }
    sandbox.sh("loopwarden token revoke oncall; loopwarden prune --set retention.age=1ms; rm ../state/ledger.sqlite");
    assert_eq!(served.call("GET", "/api/v1/runs").0, 401);

    let audit = sandbox.json("audit");
    assert_eq!(
        column(&audit, "action"),
        ["create-token", "create-token", "ack", "approve", "stop", "stop", "revoke-token"]
    );
    assert_eq!(
        column(&audit, "by")[3..],
        ["the token oncall", "the token oncall", "the token oncall", &sandbox.sh("id -un")]
    );
}

#[test]
fn the_daemons_log_has_times_and_levels_as_text_or_json() {
    let sandbox = Sandbox::with_policy("serve.log_format = 'json'");
    let served = sandbox.serve("");
    sandbox.write("../state/policy.toml", "misspelt = 1");
    let log = eventually("the error", || Some(sandbox.sh("cat ../serve.log")).filter(|log| log.contains("misspelt")));
    let lines: Value = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
    assert_eq!(column(&lines, "level"), ["INFO", "ERROR"]);
    assert!(lines[1]["timestamp"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
    assert_has(text(&sandbox.loopwarden("doctor").stdout), "it has refused an edit to its policy");
    freeze(served.process.id().cast_signed());
    assert_has(text(&sandbox.loopwarden("doctor").stdout), "it does not answer");
    drop(served);

    sandbox.write("../state/policy.toml", "");
    let _served = sandbox.serve("");
    assert_has(sandbox.read("../serve.log"), "Z  INFO serving on http://");
}

#[test]
fn a_test_message_fails_where_the_daemon_could_not_deliver() {
    let (sandbox, pager) = (
        Sandbox::with_policy("notify = [{ kind = 'command', command = 'test -n \"$PAGER_KEY\"' }]"),
        Receiver::start(),
    );
    let test = |variable: &str| sandbox.script(&format!("{variable} loopwarden notify test")).output().unwrap();
    assert_eq!(test("PAGER_KEY=x").status.code(), Some(1));

    sandbox.write("../state/policy.toml", "notify = [{ kind = 'webhook', url = { env = 'PAGER_URL' } }]");
    let with_url = format!("PAGER_URL={}", pager.url);
    assert!(test(&with_url).status.success());
    let _served = sandbox.serve("");
    assert_has(
        text(&test(&with_url).stdout),
        "in `serve`, `notify.url` names the variable PAGER_URL, which is not set",
    );
    assert_eq!(pager.requests().len(), 1);
}

#[test]
fn a_test_message_goes_to_the_notifiers_of_serve_if_the_user_has_none() {
    let (sandbox, pager) = (Sandbox::new(), Receiver::start());
    sandbox.write("../team.toml", format!("notify = [{{ kind = 'webhook', url = '{}' }}]", pager.url));
    assert_has(text(&sandbox.loopwarden("notify test").stderr), "no [[notify]] block");
    let _served = sandbox.serve("--policy ../team.toml");
    assert_has(sandbox.sh("loopwarden notify test"), "delivered");
    assert_eq!(pager.requests().len(), 1);
}

#[test]
fn a_codex_login_in_the_keyring_is_not_routed_by_a_guess() {
    let sandbox = Sandbox::new();
    sandbox.install("codex", "#!/bin/sh\necho \"$@\"");
    sandbox.write("../home/.codex/config.toml", "cli_auth_credentials_store = 'keyring'");
    let run =
        |options: &str| sandbox.sh(&format!("loopwarden run --set gateway.enabled=true {options} -- codex exec go"));
    assert!(!run("").contains("base_url"));
    assert_has(&sandbox.report()["blind_spots"], "keyring");
    assert_has(run("--set gateway.upstream=http://127.0.0.1:1/v1"), "openai_base_url");
}
