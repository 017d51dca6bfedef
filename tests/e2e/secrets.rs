//! A policy's own secrets, and keys that arrive slowly, are neither stored nor sent when the agent prints them.

use crate::support::web::*;
use crate::support::*;

#[test]
fn a_policys_secrets_are_redacted_wherever_the_agent_prints_them() {
    let (pager, collector) = (Receiver::start(), Receiver::start());
    let url = &pager.url;
    let mut sandbox = Sandbox::with_policy(&format!(
        "verify = [{{ command = 'cat ../values; false' }}]
        notify = [
            {{ kind = 'webhook', url = '{url}/classified-inline', content = true, secret = {{ env = 'A' }} }},
            {{ kind = 'ntfy', url = {{ file = '../address' }}, token = {{ env = 'B' }} }},
        ]
        loop = [{{ name = 'nightly', command = 'true', directory = '/', set.run.deadline = '1m', webhook = {{ env = 'C' }} }}]
        mediator.secret = {{ env = 'D' }}
        serve.token = {{ env = 'E' }}
        escalate.heartbeat = '{url}/classified-heartbeat'
        otlp = {{ endpoint = '{}', content = true, headers = {{ env = 'F' }} }}",
        collector.url
    ));
    let mut values = ["inline", "file", "heartbeat"].map(|name| format!("{url}/classified-{name}")).to_vec();
    sandbox.write("../address", format!("{}\n", values[1]));
    for name in ["A", "B", "C", "D", "E"] {
        sandbox.set(name, format!("classified-{name}"));
        values.push(format!("classified-{name}"));
    }
    sandbox.set("F", "x-team=classified-F,x-zone=eu");
    values.push("classified-F".to_owned());
    sandbox.write("../values", values.join(" "));
    let agent = r#"cat ../values; loopwarden job -- cat ../values
        printf '{"tool":"sh","input":"cat","output":"%s"}\n' "$(cat ../values)" >>"$LOOPWARDEN_STEPS""#;
    assert_has(text(&sandbox.run("--task printer --artifacts ../out", agent).stdout), &values.join(" "));
    let page = eventually("the page", || pager.requests().into_iter().find(|page| page.path == "/classified-inline"));
    assert_has(text(&page.body), "[redacted]");
    eventually("the step's span", || {
        collector.requests().into_iter().find(|sent| text(&sent.body).contains("[redacted]"))
    });
    for sent in pager.requests().into_iter().chain(collector.requests()) {
        assert!(!text(&sent.body).contains("classified"), "{}", text(&sent.body));
    }
    sandbox.sh("loopwarden fail printer --file ../values; loopwarden wait printer; :");
    assert_has(sandbox.sh("loopwarden logs printer"), &format!("{url}/[redacted]"));
    assert_eq!(sandbox.sh("grep -rl classified ../state ../out --exclude=policy.toml; :"), "");
}

#[test]
fn a_secret_that_equals_a_word_of_the_policy_leaves_the_stored_policy_valid() {
    let mut sandbox = Sandbox::with_policy("serve.token = { env = 'A' }\notlp.protocol = 'http/protobuf'");
    sandbox.set("A", "protobuf");
    sandbox.run("", "echo protobuf");
    assert_eq!(sandbox.sh("loopwarden replay last >/dev/null && loopwarden logs last"), "[redacted]");
}

#[test]
fn a_secret_in_a_pipe_does_not_hold_up_the_start() {
    let sandbox = Sandbox::with_policy("mediator.secret = { file = 'pipe' }");
    sandbox.sh("mkfifo pipe");
    assert_eq!(text(&sandbox.run("", "echo started").stdout), "started\n");
}

#[test]
fn a_key_is_redacted_when_its_start_is_already_in_the_log() {
    let sandbox = Sandbox::new();
    let kind = "PGP PRIVATE KEY BLOCK";
    let body = format!("{}\n", "Ab1/".repeat(16)).repeat(300);
    sandbox.write("start", format!("-----BEGIN {kind}-----\nVersion: 2\n\n{body}"));
    sandbox.write("end", format!("{body}=Ab1/\n-----END {kind}-----\ndone\n"));
    sandbox.run("", "cat start; until loopwarden logs last | grep -q BEGIN; do :; done; cat end");
    let log = sandbox.sh("loopwarden logs last");
    assert!(!log.contains("Ab1/") && log.ends_with("done"), "{log}");
}
