//! What is run, typed or fed back to the agent is the original text, and only what is stored is redacted.

use crate::support::*;

const TELLS: &str =
    r#"cp "${LOOPWARDEN_FEEDBACK:-/dev/null}" ../told.new; test ! -s ../told.new || mv ../told.new ../told"#;

#[track_caller]
fn assert_stored_nowhere(sandbox: &Sandbox, secret: &str) {
    sandbox.loopwarden("wait last");
    assert_eq!(sandbox.sh(&format!("grep -rl {secret} ../state --exclude=policy.toml; find ../state/*/ ../state/launch.ke[y] -perm /077 2>/dev/null; :")), "");
}

#[test]
fn a_retry_runs_the_same_verification_command() {
    let mut sandbox = Sandbox::with_policy("[[verify]]\ncommand = 'API_TOKEN=$CI_TOKEN sh check'");
    sandbox.set("CI_TOKEN", "hunter2-of-ours");
    sandbox.write("check", "echo $API_TOKEN >>../tokens; exit 1");
    sandbox.run("", "true");
    sandbox.sh("loopwarden retry last");
    assert_stored_nowhere(&sandbox, "hunter2");
    assert_eq!(sandbox.read("../tokens"), "hunter2-of-ours\nhunter2-of-ours");
}

#[test]
fn a_run_starts_again_with_its_very_arguments() {
    for argument in
        ["'Log in with --token hunter2'", "--password=hunter2", "'say [redacted]'", r#""$(printf 'caf\351')""#]
    {
        let sandbox = Sandbox::new();
        sandbox.install("agent", "#!/bin/sh\nprintf '%s\\n' \"$1\" >>seen; exit 1");
        sandbox.sh(&format!("loopwarden run -- agent {argument}; loopwarden retry last && loopwarden wait last; loopwarden reply last again"));
        assert_stored_nowhere(&sandbox, "hunter2");
        sandbox.sh(&format!("printf '%s\\n' {argument} {argument} {argument} | cmp - seen"));
    }
}

#[test]
fn a_run_whose_originals_are_gone_is_refused_and_never_run_in_redacted_form() {
    let sandbox = Sandbox::with_policy("[[verify]]\ncommand = 'API_TOKEN=hunter2 false'");
    sandbox.run("", "true");
    sandbox.sh("rm ../state/launch.key");
    assert_has(
        text(&sandbox.loopwarden("retry last").stderr),
        "its policy's `verify` was stored only in redacted form",
    );
}

#[test]
fn a_reply_reaches_the_agent_whole_and_as_written() {
    let reply = format!("the password: hunter2 rejects unicode {}the end", "and so on ".repeat(9000));
    for options in ["--detach --set scope.autonomy=draft", ""] {
        let sandbox = Sandbox::with_repository();
        sandbox.run(options, TELLS);
        sandbox.report_when("the first attempt's end", |run| run["state"] == "needs_human" || run["state"] == "ended");
        assert!(sandbox.command(BINARY).args(["reply", "last", &reply]).status().unwrap().success());
        assert_has(sandbox.read("../told"), &reply);
        sandbox.loopwarden("stop last");
        assert_stored_nowhere(&sandbox, "hunter2");
    }
}

#[test]
fn a_checks_output_a_mediators_advice_and_a_reported_log_reach_the_agent_as_written() {
    let leak = "cat ../leak";
    let mediator = format!(
        r#"[mediator]
command = """printf '{{"decision":"retry","advice":"%s"}}' "$({leak})" """"#
    );
    for (policy, afterwards) in [
        (format!("[restart]\nretries = 1\nbackoff = '1ms'\n[[verify]]\ncommand = '{leak}; test -e ../told'"), ""),
        (format!("[restart]\nany_command = true\n[[verify]]\ncommand = 'test -e ../told'\n{mediator}"), ""),
        (String::new(), "loopwarden fail last --file ../leak"),
    ] {
        let sandbox = Sandbox::with_policy(&policy);
        sandbox.write("../leak", "expected token = hunter2");
        sandbox.run("", TELLS);
        sandbox.sh(afterwards);
        assert_has(sandbox.read("../told"), "expected token = hunter2");
        assert_stored_nowhere(&sandbox, "hunter2");
    }
}
