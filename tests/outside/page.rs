//! The web page, in Chromium. `page/scenarios.mjs` has what is done there.

use crate::agents::{Cli, sandbox};
use crate::pane::Pane;
use crate::provider::Provider;
use crate::support::*;

fn play(sandbox: &Sandbox, scenario: &str, screen: &str) {
    let served = sandbox.serve("");
    let folder = std::path::Path::new(BINARY).parent().unwrap();
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let token = served.token.trim_start_matches("Bearer ");
    let mut node = sandbox.as_root("node");
    node.envs([("PATH", &*path), ("PAGE", &served.url), ("TOKEN", token), ("SCREEN", screen)]);
    let output = node.args([&format!("{REPOSITORY}/tests/outside/page/scenarios.mjs"), scenario]).output().unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));
}

#[test]
fn a_bad_token_is_refused_and_a_link_signs_in() {
    play(&Sandbox::new(), "signingInAndOut", "phone light");
}

#[test]
fn a_handed_over_run_is_answered_by_keyboard() {
    play(&Sandbox::with_repository(), "aHandedOverRunByKeyboard", "desktop light");
}

#[test]
fn a_second_tap_approves_no_second_draft() {
    play(&Sandbox::with_repository(), "drafts", "phone dark");
}

#[test]
fn a_runs_page_has_its_evidence_and_its_commands() {
    play(&Sandbox::with_repository(), "anEndedRun", "phone light");
}

#[test]
fn holds_are_lifted_and_history_is_searched() {
    play(&Sandbox::new(), "holdsAndHistory", "desktop dark");
}

#[test]
fn an_answer_to_a_hung_daemon_times_out() {
    play(&Sandbox::with_repository(), "serveHangs", "phone dark");
}

#[test]
fn five_failures_on_one_file_have_one_card_that_retries_them() {
    let sandbox = Sandbox::unprivileged();
    sandbox.sh("touch secret; chmod 000 secret");
    for (task, reader) in [("a", "cat"), ("b", "cat"), ("c", "head"), ("d", "wc"), ("e", "cat")] {
        sandbox.run(&format!("--task {task}"), &format!("{reader} secret"));
    }
    play(&sandbox, "oneCauseOfFiveFailures", "desktop dark");
    assert_eq!(column(&sandbox.json("ps --state done"), "task").len(), 5);
}

#[test]
fn claude_codes_dialog_and_question_are_answered() {
    let (sandbox, cli) = (sandbox(), Cli::Claude);
    let provider = Provider::start([cli.risky("touch allowed").0, cli.question().unwrap()]);
    let wrapper = "loopwarden run --task ask --set stall.patience.person=1s --";
    Pane::open(&sandbox, "one", &cli.asking(wrapper, &provider)).submit(cli);
    play(&sandbox, "aDialog", "phone light");
    assert!(sandbox.work.join("allowed").exists());
    eventually("the message", || provider.conversation().contains("--one-more-thing").then_some(()));
    assert!(provider.conversation().matches("Blue").count() > 1);
}
