//! The real CLIs without a terminal.

use crate::agents::{Cli, sandbox};
use crate::for_each_cli;
use crate::provider::{Provider, Turn, looping, shell, usage, varied};
use crate::support::*;
use serde_json::json;

const STOPPING: &str = "loopwarden run --set stall.action=stop --";

for_each_cli!(a_loop_is_stopped_and_nothing_is_left);
fn a_loop_is_stopped_and_nothing_is_left(cli: Cli) {
    let sandbox = sandbox();
    let opening = shell("echo work >new.txt; setsid sleep 600 >/dev/null 2>&1 &");
    let provider = Provider::start([opening].into_iter().chain(looping()));
    let output = sandbox.script(&cli.headless(STOPPING, &provider)).output().unwrap();
    assert_eq!(output.status.code(), Some(124), "{}", text(&output.stderr));
    assert!(provider.calls() <= 25, "{} calls", provider.calls());
    sandbox.assert_nothing_left();
    let report = sandbox.report();
    assert_has(&report["cause"]["summary"], "ls missing");
    assert_has(&sandbox.json("scan")["conversations"][0]["loops"][0]["summary"], "ls missing");
    assert_eq!(sandbox.sh(&format!("git show {}:new.txt", report["checkpoint"])), "work");
}

for_each_cli!(varied_work_is_left_alone_and_metered);
fn varied_work_is_left_alone_and_metered(cli: Cli) {
    let sandbox = sandbox();
    let provider = Provider::start(varied(15));
    sandbox.sh(&cli.headless(STOPPING, &provider));
    let (report, sent) = (sandbox.report(), provider.tokens());
    assert_eq!((&report["incidents"], &report["blind_spots"]), (&json!([]), &json!([])));
    assert_eq!((column(&report["agents"], "steps"), &report["findings"]), (vec![json!(15)], &json!([])));
    assert!(report["agents"][0]["conversation"].is_string());
    assert_eq!(usage(&report), sent);
    let served = sandbox.serve("");
    assert_eq!([served.metric("model_calls_total"), served.metric("model_call_duration_seconds_count")], [16.0; 2]);
    assert!(!report["unpriced_models"].to_string().contains("unnamed"));
    // A made-up model has no price, and only Copilot assumes a window for it.
    let context = &report["agents"][0]["context"];
    assert_eq!((&context["used"], &context["compactions"]), (&json!(900 + 17 * 16), &json!(0)));
    let is_known = matches!(cli, Cli::Claude | Cli::Codex | Cli::Gemini);
    assert_eq!(
        [report["usage"]["cost"].is_object(), context["limit"].is_u64()],
        [is_known, is_known || cli == Cli::Copilot]
    );
    assert_eq!(report["last_message"], "All finished.");
    let scan = sandbox.json("scan");
    assert_eq!((&scan["usage"], &scan["unknown_rows"]), (&report["usage"], &json!({})));
    let past = &scan["conversations"][0];
    assert_eq!((&past["id"], &past["steps"]), (&report["agents"][0]["conversation"], &json!(15)));
    assert_eq!((&past["directory"], &past["loops"]), (&report["directory"], &json!([])));
}

for_each_cli!(each_run_in_one_directory_finds_its_own_conversation);
fn each_run_in_one_directory_finds_its_own_conversation(cli: Cli) {
    let sandbox = sandbox();
    // A first start sets up files that several at once would fight over.
    sandbox.sh(&cli.headless("", &Provider::start([])));
    let meet = || shell("until test -e go; do sleep 0.1; done");
    let count: usize = std::env::var("RUNS_AT_ONCE").unwrap().parse().unwrap();
    let providers: Vec<_> =
        (1..=count).map(|steps| (steps, Provider::start([meet()].into_iter().chain(varied(steps))))).collect();
    let commands = providers
        .iter()
        .map(|(steps, provider)| cli.headless(&format!("loopwarden run --task t{steps} --"), provider) + " &\n");
    let mut all =
        sandbox.script(&(commands.collect::<String>() + "wait")).stdout(std::process::Stdio::null()).spawn().unwrap();
    let has_conversation = |run: &&serde_json::Value| run["agents"][0]["conversation"].is_string();
    eventually("all to be found", || {
        (sandbox.json("ps --all").as_array()?.iter().filter(has_conversation).count() == count).then_some(())
    });
    sandbox.write("go", "");
    finish(&mut all);
    for (steps, provider) in providers {
        assert_eq!(usage(&sandbox.json(&format!("show t{steps}"))), provider.tokens());
    }
}

for_each_cli!(a_sub_agent_is_followed: claude codex opencode gemini copilot);
fn a_sub_agent_is_followed(cli: Cli) {
    let sandbox = sandbox();
    let delegated =
        varied(5).chain([shell("touch helped"), Turn::Say("Helped.")]).map(|turn| Turn::Delegated(turn.into()));
    let wait = shell("until test -e helped; do sleep 0.1; done; sleep 3");
    let provider = Provider::start([shell("echo first"), cli.delegation()].into_iter().chain(delegated).chain([wait]));
    sandbox.sh(&cli.headless(STOPPING, &provider));
    let report = sandbox.report();
    assert_eq!((usage(&report), &report["agents"][0]["steps"]), (provider.tokens(), &json!(9)));
    let scan = sandbox.json("scan");
    assert_eq!((usage(&scan), column(&scan["conversations"], "steps")), (provider.tokens(), vec![json!(9)]));
}

#[test]
fn one_looping_agent_among_four_healthy_ones_is_stopped_alone() {
    let sandbox = sandbox();
    let patient = || varied(12).chain([shell("until test -e stopped; do sleep 0.2; done")]);
    let healthy = [Cli::Claude, Cli::Codex, Cli::OpenCode, Cli::Gemini].map(|cli| (cli, Provider::start(patient())));
    let looper = Provider::start(looping());
    let lines = healthy
        .iter()
        .map(|(cli, provider)| format!("({} && echo {cli:?} >>finished) &\n", cli.headless("", provider)));
    sandbox
        .write("../fleet.sh", lines.collect::<String>() + &Cli::Claude.headless("", &looper) + "\ntouch stopped; wait");
    sandbox.sh(&format!("{STOPPING} sh ../fleet.sh"));
    assert_eq!(sandbox.sh("sort finished | xargs"), "Claude Codex Gemini OpenCode");
    let report = sandbox.report();
    assert_eq!(
        (column(&report["agents"], "name").len(), column(&report["stopped"], "kind")),
        (5, vec![json!("stall")])
    );
    assert!(looper.calls() < 50);
}

for_each_cli!(a_silent_model_is_a_stall);
fn a_silent_model_is_a_stall(cli: Cli) {
    let sandbox = sandbox();
    let provider = Provider::start([shell("true"), Turn::Hang]);
    let wrapper = "loopwarden run --set stall.action=stop --set stall.patience.model=8s --";
    assert_eq!(sandbox.script(&cli.headless(wrapper, &provider)).output().unwrap().status.code(), Some(124));
    assert_has(&sandbox.report()["cause"]["summary"], "waiting for the model");
}

for_each_cli!(throttling_shows: claude opencode pi);
fn throttling_shows(cli: Cli) {
    let refusal = Turn::Refuse(429, json!({ "message": "scripted failure 429" }));
    let (sandbox, provider) =
        (sandbox(), Provider::start(vec![if cli == Cli::Pi { refusal } else { Turn::Fail(429) }; 9]));
    sandbox.sh(&cli.headless("loopwarden run --detach --", &provider));
    assert_has(
        &sandbox.report_when("the retry", |run| run["state"] == "throttled")["state_reason"],
        "scripted failure 429",
    );
}

#[test]
fn a_start_that_waits_on_an_inherited_input_is_named() {
    let (sandbox, provider) = (sandbox(), Provider::start([]));
    let wrapper = "loopwarden run --set stall.action=stop --set stall.patience.start=5s --";
    let mut run =
        sandbox.script(&Cli::Codex.headless(wrapper, &provider)).stdin(std::process::Stdio::piped()).spawn().unwrap();
    assert_eq!(finish(&mut run).code(), Some(124));
    assert_has(&sandbox.report()["cause"]["summary"], "waiting to read its standard input");
}
