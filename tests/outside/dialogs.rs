//! A person answers the real interfaces' dialogs from the command line.

use crate::agents::{Cli, sandbox, slow_sandbox, time_to_answer};
use crate::for_each_cli;
use crate::pane::Pane;
use crate::provider::{Provider, Turn, shell};
use crate::support::*;

const PLAIN: &str = "loopwarden run --set stall.patience.person=1s --";
const HOOKED: &str = r#"loopwarden run --set stall.patience.person=1s --set 'risk.commands=["touch forbidden"]' --"#;

fn exists(sandbox: &Sandbox, file: &str) -> bool {
    sandbox.work.join(file).exists()
}

fn hear(provider: &Provider, words: &str) {
    eventually(words, || provider.conversation().contains(words).then_some(()));
}

/// Gives the next turn to an agent that may or may not have ended its last turn at a denial.
fn go_on(sandbox: &Sandbox, provider: &Provider, turn: Turn) {
    sandbox.report_when("the prompt", |run| run["state"] == "idle");
    provider.add([turn]);
    sandbox.sh("loopwarden send last next");
}

fn answer_each_way(cli: Cli, wrapper: &str) {
    let sandbox = slow_sandbox();
    let asks = |file: &str| cli.risky(&format!("touch {file}")).0;
    let provider = Provider::start(["one", "two", "three", "four"].map(asks));
    let pane = Pane::open(&sandbox, "one", &cli.asking(wrapper, &provider));
    pane.submit(cli);

    let (at_terminal, request) = sandbox.request("touch one");
    println!("{request:#}");
    assert!(request["choices"].as_array().unwrap().len() >= 3, "{request:#}");
    pane.press_until("Enter", || exists(&sandbox, "one"));
    let (second, _) = sandbox.request("touch two");
    assert_has(text(&sandbox.loopwarden(&format!("approve {at_terminal}")).stderr), "no longer waits");
    assert_has(text(&sandbox.loopwarden("approve last").stderr), "name the incident");

    // The highlight now stands on "always", which must not be what is chosen.
    pane.keys(if cli == Cli::OpenCode { "Right" } else { "Down" });
    std::thread::sleep(time_to_answer());
    assert!(!exists(&sandbox, "two"));
    assert_has(sandbox.sh(&format!("loopwarden approve {second}")), "allowed once");
    let (third, _) = sandbox.request("touch three");
    assert!(exists(&sandbox, "two"));
    assert_has(text(&sandbox.loopwarden(&format!("approve {second}")).stderr), "answered already");

    std::thread::sleep(time_to_answer());
    sandbox.sh(&format!("loopwarden reply {third} 'use-another-name'"));
    hear(&provider, "use-another-name");
    sandbox.request("touch four");
    assert_has(sandbox.sh("loopwarden reject last"), "denied");

    let file = sandbox.work.join("edited.txt");
    if matches!(cli, Cli::Claude | Cli::Gemini | Cli::Copilot) {
        go_on(&sandbox, &provider, cli.writing(&file));
        let (edit, request) = sandbox.request("written by the agent");
        println!("{request:#}");
        sandbox.sh(&format!("loopwarden approve {edit}"));
        eventually("the edit", || file.exists().then_some(()));
    }
    for (reply, heard) in [("2", "Blue"), ("a-pale-green", "a-pale-green")] {
        let Some(question) = cli.question() else { break };
        go_on(&sandbox, &provider, question);
        let (asked, request) = sandbox.request("Which colour?");
        println!("{request:#}");
        assert_eq!(request["choices"][1], "Blue");
        assert_has(text(&sandbox.loopwarden(&format!("approve {asked}")).stderr), "asks a question");
        let before = provider.conversation().matches(heard).count() + usize::from(heard == "Blue");
        sandbox.sh(&format!("loopwarden reply {asked} {reply}"));
        eventually(heard, || (provider.conversation().matches(heard).count() > before).then_some(()));
    }
    if wrapper == HOOKED {
        go_on(&sandbox, &provider, shell("touch forbidden"));
        hear(&provider, "is in risk.commands");
        sandbox.report_when("the hand-over", |run| run["incidents"].to_string().contains("refused before it ran"));
    }
    assert!(["three", "four", "forbidden"].iter().all(|file| !exists(&sandbox, file)));
}

for_each_cli!(promise_an_answer_by_keys_reaches_only_its_own_request: claude codex opencode gemini copilot);
fn promise_an_answer_by_keys_reaches_only_its_own_request(cli: Cli) {
    answer_each_way(cli, PLAIN);
}

for_each_cli!(promise_an_answer_with_hooks_reaches_only_its_own_request: claude codex opencode gemini copilot);
fn promise_an_answer_with_hooks_reaches_only_its_own_request(cli: Cli) {
    answer_each_way(cli, HOOKED);
}

#[test]
fn a_hook_answers_a_dialog_on_a_screen_that_cannot_be_seen() {
    for cli in [Cli::Claude, Cli::OpenCode] {
        let (sandbox, provider) = (sandbox(), Provider::start([cli.risky("touch unseen").0]));
        let pane = Pane::open(&sandbox, "one", &cli.asking(&format!("env -u TMUX -u TMUX_PANE {HOOKED}"), &provider));
        pane.submit(cli);
        sandbox.sh(&format!("loopwarden approve {}", sandbox.request("touch unseen").0));
        pane.expect("All finished.");
        assert!(exists(&sandbox, "unseen"));
    }
}

#[test]
fn an_approval_by_hook_returns_while_the_allowed_command_still_runs() {
    let (sandbox, cli) = (sandbox(), Cli::OpenCode);
    let provider = Provider::start([cli.risky("touch begun; sleep 600").0]);
    let pane = Pane::open(&sandbox, "one", &cli.asking(HOOKED, &provider));
    pane.submit(cli);
    assert_has(sandbox.sh(&format!("loopwarden approve {}", sandbox.request("touch begun").0)), "allowed once");
    eventually("the command", || exists(&sandbox, "begun").then_some(()));
}
