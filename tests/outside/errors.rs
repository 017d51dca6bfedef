//! The real CLIs meet their providers' errors and their own limits.

use crate::agents::{Cli, sandbox};
use crate::for_each_cli;
use crate::provider::{Provider, Turn, shell, varied};
use crate::support::*;
use serde_json::{Value, json};

const RETRYING: &str = "loopwarden run --set restart.retries=5 --set restart.backoff=10ms --";

/// The kinds of the provider's errors in the run's journal, once it has one.
fn troubles(sandbox: &Sandbox, command: &str) -> Vec<String> {
    sandbox.sh(command);
    let journal = sandbox.journal(&sandbox.report());
    let read = || {
        let text = std::fs::read_to_string(&journal).ok()?;
        let kinds = text.split(r#""trouble":{"kind":""#).skip(1).map(|rest| rest.split('"').next().unwrap().to_owned());
        Some(kinds.collect::<Vec<_>>()).filter(|kinds| !kinds.is_empty())
    };
    let mut kinds = eventually("the provider's error", read);
    kinds.dedup();
    kinds
}

fn google_error(message: &str, detail: &Value) -> Turn {
    Turn::Refuse(429, json!({ "code": 429, "status": "RESOURCE_EXHAUSTED", "message": message, "details": [detail] }))
}

#[test]
fn a_subscription_of_claude_that_is_only_throttled_is_not_spent() {
    let mut sandbox = sandbox();
    sandbox.variables.retain(|(name, _)| name != "ANTHROPIC_API_KEY");
    sandbox.set("CLAUDE_CODE_OAUTH_TOKEN", "not-a-real-token");
    let provider = Provider::start([Turn::Refuse(429, json!({ "type": "rate_limit_error", "message": "Error" }))]);
    assert_eq!(troubles(&sandbox, &Cli::Claude.headless("loopwarden run --detach --", &provider)), ["throttled"]);
    assert_has(&sandbox.json("wait last")["agents"][0]["last_api_error"], "not your usage limit");
}

#[test]
fn a_google_limit_of_one_second_is_throttling_to_the_gateway() {
    let detail = json!({ "@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "RATE_LIMIT_EXCEEDED", "domain": "cloudcode-pa.googleapis.com" });
    let message = "You have exhausted your capacity on this model. Your quota will reset after 1s.";
    let provider = Provider::start([google_error(message, &detail)]);
    let command = Cli::Gemini.headless("loopwarden run --detach --set gateway.enabled=true --", &provider);
    assert_eq!(troubles(&sandbox(), &command), ["throttled"]);
}

#[test]
fn codex_errors_are_told_by_their_recorded_kind() {
    for (status, error, expected) in [
        (429, json!({ "type": "usage_not_included" }), "quota_spent"),
        (503, json!({ "code": "server_is_overloaded" }), "overloaded"),
    ] {
        let provider = Provider::start([Turn::Refuse(status, error)]);
        assert_eq!(troubles(&sandbox(), &Cli::Codex.headless("loopwarden run --detach --", &provider)), [expected]);
    }
}

for_each_cli!(a_lost_login_is_told);
fn a_lost_login_is_told(cli: Cli) {
    let error = json!({ "type": "authentication_error", "code": 401, "status": "UNAUTHENTICATED", "message": "no" });
    let provider = Provider::start([Turn::Refuse(401, error)]);
    assert_eq!(troubles(&sandbox(), &cli.headless("loopwarden run --detach --", &provider)), ["login_lost"]);
}

#[test]
fn pi_that_exits_with_status_0_after_an_error_has_not_delivered() {
    let (sandbox, provider) = (sandbox(), Provider::start([shell("touch begun"), Turn::Fail(404)]));
    sandbox.sh(&format!("{} --mode json", Cli::Pi.headless("loopwarden run --", &provider)));
    assert_has(&sandbox.report()["doubts"][0]["summary"], "scripted failure 404");
    assert_eq!(sandbox.json("report")["delivered"], json!([]));
}

#[test]
fn headless_gemini_is_parked_for_a_daily_quota_that_only_its_output_tells() {
    let violation = json!({ "quotaId": "GenerateRequestsPerDayPerProjectPerModel" });
    let detail = json!({ "@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [violation] });
    let (sandbox, provider) =
        (sandbox(), Provider::start([shell("true"), google_error("You exceeded your current quota.", &detail)]));
    sandbox.sh(&Cli::Gemini.headless("loopwarden run --detach --policy overnight --set host.load=off --", &provider));
    assert_eq!(sandbox.report_when("the limit", |run| run["state"] == "parked")["attempts"], 1);
}

#[test]
fn an_error_in_the_json_stream_of_gemini_is_quoted_without_the_rest_of_its_row() {
    let error = json!({ "code": 400, "status": "INVALID_ARGUMENT", "message": "No such field" });
    let (sandbox, provider) = (sandbox(), Provider::start([Turn::Refuse(400, error)]));
    sandbox.sh(&format!("! {} -o stream-json", Cli::Gemini.headless("loopwarden run --", &provider)));
    assert_eq!(sandbox.report()["agents"][0]["last_api_error"], "[API Error: No such field]");
}

#[test]
fn an_agents_own_limit_ends_the_run() {
    for (cli, option, named) in [
        (Cli::Claude, "--max-turns 2", "--max-turns 2"),
        (Cli::Claude, "--max-budget-usd 0.01", "--max-budget-usd 0.01"),
        (Cli::Gemini, "", "maxSessionTurns"),
    ] {
        let (sandbox, provider) = (sandbox(), Provider::start(varied(30)));
        let auth = json!({ "auth": { "selectedType": "gemini-api-key" } });
        sandbox.write(
            "../home/.gemini/settings.json",
            json!({ "security": auth, "model": { "maxSessionTurns": 2 } }).to_string(),
        );
        assert!(
            !sandbox
                .script(&format!("{} {option}", cli.headless(RETRYING, &provider)))
                .output()
                .unwrap()
                .status
                .success()
        );
        let report = sandbox.report();
        assert_eq!(
            [&report["attempts"], &report["outcome"], &report["cause"]["kind"]],
            [&json!(1), &json!("failed"), &json!("budget")]
        );
        assert_has(&report["cause"]["summary"], named);
    }
}

#[test]
fn a_money_budget_binds_the_default_model_of_codex() {
    let (sandbox, provider) = (sandbox(), Provider::start(varied(2).chain([Turn::Hang])));
    let output = sandbox.script(&Cli::Codex.headless("loopwarden run --set budget.cost=0.01 --", &provider)).output();
    assert_eq!((output.unwrap().status.code(), &sandbox.report()["unpriced_models"]), (Some(124), &json!([])));
}

fn assert_started_afresh(provider: &Provider) {
    let conversation = provider.conversation();
    assert!(
        conversation.contains(r"Your task:\n\nbegin\n") && conversation.contains("Its last step: expr 6000"),
        "{conversation}"
    );
}

for_each_cli!(a_conversation_that_is_always_rejected_is_left_for_a_new_one);
fn a_conversation_that_is_always_rejected_is_left_for_a_new_one(cli: Cli) {
    let (sandbox, provider) = (sandbox(), Provider::start([shell("expr 6000000 + 543210"), shell("touch done")]));
    provider.reject_requests_with("6543210");
    sandbox.sh(&cli.headless(RETRYING, &provider));
    assert_eq!((number(&sandbox.report()["attempts"]), sandbox.work.join("done").exists()), (3, true));
    assert_started_afresh(&provider);
}

#[test]
fn a_retry_whose_conversation_is_gone_begins_a_new_one() {
    let (sandbox, provider) = (sandbox(), Provider::start([shell("expr 6000 + 1")]));
    sandbox.sh(&Cli::Codex.headless("loopwarden run --", &provider));
    sandbox.sh("rm -r ~/.codex/sessions; loopwarden retry last 'check it again'");
    assert_eq!(sandbox.json("wait last")["outcome"], "done");
    assert_started_afresh(&provider);
    assert_has(provider.conversation(), "check it again");
}

#[test]
fn a_new_conversation_gets_the_whole_of_a_task_that_came_on_standard_input() {
    let (mut sandbox, provider) = (sandbox(), Provider::start([]));
    sandbox.sh(&format!("(seq 200; echo the-end) | {} -p", Cli::Claude.interactive("loopwarden run --", &provider)));
    sandbox.set("ANTHROPIC_BASE_URL", &provider.url);
    sandbox.sh("rm -r ~/.claude/projects; loopwarden retry last");
    assert_eq!(sandbox.json("wait last")["attempts"], 2);
    assert_has(provider.conversation(), r"200\nthe-end\n\nAn earlier conversation");
}

#[test]
fn a_detached_task_from_a_file_is_retried_and_recovered_in_its_conversation() {
    let script = [Turn::Say("Done."), shell("touch mended; exec sleep 600")];
    let (sandbox, provider) = (sandbox(), Provider::start(script));
    sandbox.write("../task.md", "the-task-in-the-file");
    let wrapper = "loopwarden run --detach --verify 'test -e mended' --set restart.retries=1 --";
    sandbox.sh(&format!("{} -p <../task.md", Cli::Claude.interactive(wrapper, &provider)));
    eventually("the retry", || sandbox.work.join("mended").exists().then_some(()));
    let first = sandbox.report_when("its conversation", |run| run["agents"][0]["conversation"].is_string());
    sandbox.power_off();
    sandbox.sh("loopwarden recover");
    let second = sandbox.json("wait last");
    assert_eq!(second["outcome"], "verified");
    assert_eq!(second["agents"][0]["conversation"], first["agents"][0]["conversation"]);
    assert_has(provider.conversation(), "the-task-in-the-file");
    assert_has(provider.conversation(), "went down while you were working");
}

#[test]
fn a_broken_settings_file_does_not_cost_the_conversation() {
    let (mut sandbox, provider) = (sandbox(), Provider::start([shell("expr 6000 + 1")]));
    sandbox.set("ANTHROPIC_BASE_URL", &provider.url);
    sandbox.sh(&Cli::Claude.headless("loopwarden run --", &provider));
    let conversation = sandbox.report()["agents"][0]["conversation"].clone();
    sandbox.sh("cp ~/.claude.json ../whole; echo '{' >~/.claude.json; loopwarden retry last; ! loopwarden wait last");
    sandbox.sh("cp ../whole ~/.claude.json; loopwarden retry last");
    assert_eq!(sandbox.json("wait last")["agents"][0]["conversation"], conversation);
}

#[test]
fn a_conversation_is_taken_up_again_if_a_new_one_is_rejected_too() {
    let script = [shell("expr 6000 + 1"), Turn::Fail(400), Turn::Fail(400), Turn::Fail(400)];
    let (sandbox, provider) = (sandbox(), Provider::start(script));
    sandbox.sh(&Cli::Codex.headless(RETRYING, &provider));
    assert_eq!(sandbox.report()["attempts"], 4);
    assert!(!provider.conversation().contains("An earlier conversation"));
}

#[test]
fn gemini_with_no_terminal_is_resumed_as_headless() {
    let (sandbox, provider) = (sandbox(), Provider::start([Turn::Say("Done."), shell("touch mended")]));
    sandbox.write("../state/policy.toml", "verify = [{ command = 'test -e mended' }]");
    sandbox.sh(&format!("echo begin | {}", Cli::Gemini.interactive(RETRYING, &provider)));
    assert_eq!(sandbox.report()["outcome"], "verified");
}
