//! A night with no policy file, and `setup`.

use crate::support::web::Receiver;
use crate::support::*;
use serde_json::json;

#[test]
fn three_options_verify_budget_and_page_beside_the_policys_own() {
    let (sandbox, receiver) = (Sandbox::with_policy("verify = ['touch checked']"), Receiver::start());
    let options = format!("--verify false --budget 2.50 --notify {}/secret-topic-1234", receiver.url);
    assert_eq!(sandbox.run(&options, CALL).status.code(), Some(123));
    assert_eq!(column(&sandbox.report()["verifications"], "command"), ["touch checked", "false"]);
    assert_eq!(receiver.first().json()["incident"]["kind"], "verification");
    let journal = sandbox.sh("cat ../state/runs/*/journal.jsonl");
    assert!(journal.contains(r#""cost":2.5"#) && !journal.contains("secret-topic"));
    for (option, problem) in
        [("--budget 0", "above 0"), ("--notify ntfy.sh/x", "starts with http"), ("--verify=", "is empty")]
    {
        let output = sandbox.run(option, "touch started");
        assert_eq!(output.status.code(), Some(125));
        assert_has(text(&output.stderr), problem);
    }
    assert!(!sandbox.work.join("started").exists());
}

#[test]
fn setup_suggests_the_test_command_pages_and_writes_ten_lines_for_this_project() {
    let (sandbox, receiver) = (Sandbox::with_repository(), Receiver::start());
    sandbox.write("Makefile", "test:\n\ttrue\n");
    assert!(!sandbox.script("echo | loopwarden setup").output().unwrap().status.success());
    let said =
        sandbox.sh(&format!(r"printf 'y\nmuch\n$5\n\nhttp://127.0.0.1:1\n{}\n' | loopwarden setup", receiver.url));
    for part in ["[make test]", "expected a number", "was not delivered", "A test page was delivered"] {
        assert_has(&said, part);
    }
    assert_eq!(receiver.first().json()["event"], "test");
    assert!(sandbox.read("../state/policy.toml").lines().filter(|line| !line.is_empty()).count() <= 10);
    let values = sandbox.json("policy show")["values"].take();
    assert_eq!((&values["verify"], &values["budget"]["cost"]), (&json!([{ "command": "make test" }]), &json!(5)));
    assert_eq!((&values["stall"]["action"], &values["risk"]["destructive_commands"]), (&json!("stop"), &json!(true)));
    assert_has(sandbox.sh("cd ..; loopwarden policy show | grep '^verify'"), "verify = []");
    assert_has(text(&sandbox.loopwarden("setup").stderr), "exists");
}

#[test]
fn help_begins_with_the_everyday_commands() {
    let help = Sandbox::new().sh("loopwarden --help");
    let commands = help.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    assert_eq!(commands.take(5).collect::<Vec<_>>(), ["run", "ps", "show", "stop", "report"]);
}
