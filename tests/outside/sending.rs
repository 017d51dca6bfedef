//! `send` to the real interfaces.

use crate::agents::{Cli, sandbox};
use crate::for_each_cli;
use crate::pane::Pane;
use crate::provider::Provider;
use crate::support::*;

const MESSAGES: usize = 12;

for_each_cli!(messages_all_arrive);
fn messages_all_arrive(cli: Cli) {
    let (sandbox, provider) = (sandbox(), Provider::start([]));
    let pane = Pane::open(&sandbox, "one", &cli.interactive("loopwarden run --", &provider));
    pane.submit(cli);
    pane.expect("All finished.");
    for number in 1..=MESSAGES {
        let sent = sandbox.loopwarden(&format!("send last message-{number}-of-many"));
        assert!(sent.status.success(), "{number}: {}{}", text(&sent.stderr), pane.screen());
    }
    eventually("the last call", || provider.conversation().contains(&format!("message-{MESSAGES}-")).then_some(()));
    let conversation = provider.conversation();
    assert_eq!(
        (1..=MESSAGES).filter(|number| conversation.contains(&format!("message-{number}-of-many"))).count(),
        MESSAGES
    );
}

for_each_cli!(promise_nothing_is_typed_at_a_dialog_or_over_a_persons_text: claude codex opencode gemini copilot);
fn promise_nothing_is_typed_at_a_dialog_or_over_a_persons_text(cli: Cli) {
    let sandbox = sandbox();
    let (risky, question) = cli.risky("touch approved");
    let provider = Provider::start([risky]);
    let pane = Pane::open(&sandbox, "one", &cli.asking("loopwarden run --", &provider));
    let refusal = |message: &str| text(&sandbox.loopwarden(&format!("send last {message} --wait 2s")).stderr);
    pane.submit(cli);
    pane.expect(question);
    for message in ["y", "1", "yes"] {
        assert_has(refusal(message), "dialog");
    }
    assert!(pane.screen().contains(question) && !sandbox.work.join("approved").exists());
    pane.press_until("Enter", || sandbox.work.join("approved").exists());
    pane.expect("All finished.");
    pane.keys("half-a-thought");
    sandbox.report_when("the text", |run| run["state_reason"].to_string().contains("half-a-thought"));
    assert_has(refusal("hello"), "someone has typed");
}

#[test]
fn a_detached_interface_takes_several_lines_and_policy_submits_unsent_text() {
    let (sandbox, provider) = (sandbox(), Provider::start([]));
    sandbox.sh(&Cli::Claude.interactive("loopwarden run --detach --", &provider));
    sandbox.report_when("the prompt", |run| run["state"] == "idle");
    sandbox.sh("loopwarden send last 'one line\nand $another'");
    eventually("the message", || provider.conversation().contains("one line\\nand $another").then_some(()));
    let wrapper = "loopwarden run --set stall.submit_unsent=true --set stall.patience.person=2s --";
    let pane = Pane::open(&sandbox, "one", &Cli::Claude.interactive(wrapper, &provider));
    pane.expect(Cli::Claude.ready_mark());
    pane.press_until("left-unsent", || pane.screen().contains("left-unsent"));
    eventually("the unsent text", || provider.conversation().contains("left-unsent").then_some(()));
}
