//! The real CLIs' full-screen interfaces, in tmux.

use crate::agents::{Cli, sandbox};
use crate::for_each_cli;
use crate::pane::Pane;
use crate::provider::{Provider, Turn, shell};
use crate::support::*;
use std::time::Instant;

for_each_cli!(it_works_in_tmux_and_a_closed_pane_leaves_nothing);
fn it_works_in_tmux_and_a_closed_pane_leaves_nothing(cli: Cli) {
    let sandbox = sandbox();
    let provider = Provider::start([
        shell("setsid sleep 600 >/dev/null 2>&1 & echo $! >leak; sleep 0.2"),
        Turn::Say("Left it running."),
    ]);
    let pane = Pane::open(&sandbox, "one", &cli.interactive("loopwarden run --", &provider));
    pane.submit(cli);
    pane.expect("Left it running.");
    assert_ne!(sandbox.sh("tmux display -p -t one: '#{pane_current_command}'"), "loopwarden");
    sandbox.report_when("the step", |run| run["agents"][0]["steps"] == 1);
    sandbox.sh("tmux kill-server");
    let report = sandbox.json("wait last");
    assert!(!is_alive(sandbox.pid("leak")));
    assert_eq!(sandbox.sh(&format!("git show {}:leak", report["checkpoint"])), sandbox.read("leak"));
}

#[test]
fn three_codex_interfaces_each_own_their_tools() {
    let sandbox = sandbox();
    let names = ["a", "b", "c"];
    let leaks = names.map(|name| {
        let provider =
            Provider::start([shell(format!("setsid sleep 600 >/dev/null 2>&1 & echo $! >{name}; sleep 0.2"))]);
        let pane =
            Pane::open(&sandbox, name, &Cli::Codex.interactive(&format!("loopwarden run --task {name} --"), &provider));
        pane.submit(Cli::Codex);
        pane.expect("All finished.");
        sandbox.pid(name)
    });
    for (stopped, name) in names.iter().enumerate() {
        sandbox.sh(&format!("loopwarden stop {name}"));
        assert_eq!(leaks.map(is_alive), [0, 1, 2].map(|index| index > stopped));
        assert!(column(&sandbox.json(&format!("show {name}"))["swept"], "pid").contains(&leaks[stopped].into()));
    }
}

for_each_cli!(its_states_are_told_apart_in_tmux: claude codex opencode gemini copilot);
fn its_states_are_told_apart_in_tmux(cli: Cli) {
    let sandbox = sandbox();
    let (risky, question) = cli.risky("touch approved; until test -e go; do sleep 0.1; done");
    let mention = "Do you want to proceed? Permission required. Rate limit reached.";
    let provider = Provider::start([risky, Turn::Say(mention)].into_iter().chain(vec![Turn::Fail(400); 30]));
    let pane = Pane::open(
        &sandbox,
        "one",
        &cli.asking("loopwarden run --set stall.action=stop --set stall.quiet=1m --", &provider),
    );
    let expect = |states: &[&str], reason: &str| {
        let since = Instant::now();
        let is_right = |run: &serde_json::Value| {
            states.iter().any(|state| run["state"] == *state) && run["state_reason"].as_str().unwrap().contains(reason)
        };
        sandbox.report_when(&format!("{states:?} at:\n{}", pane.screen()), is_right);
        println!("{cli:?} showed {states:?} after {:.1?}", since.elapsed());
    };
    pane.expect(cli.ready_mark());
    expect(&["idle"], "at its prompt");
    pane.submit(cli);
    pane.expect(question);
    expect(&["needs_human"], question);
    assert!(!sandbox.work.join("approved").exists());
    pane.press_until("Enter", || sandbox.work.join("approved").exists());
    expect(&["working", "waiting_on_tool"], "");
    sandbox.write("go", "");
    pane.expect("Rate limit reached.");
    expect(&["idle"], "at its prompt");
    pane.keys("half-a-thought");
    expect(&["idle"], "typed and not sent: half-a-thought");
    pane.press_until("Enter", || !pane.cursor_line().contains("half-a-thought"));
    pane.expect("scripted failure");
    expect(&["needs_human"], "after an API error");
}

#[test]
fn a_pager_that_blocks_a_tool_is_ended_alone() {
    let sandbox = sandbox();
    let provider = Provider::start([shell(
        "seq 500 >long; mkfifo keys; script -qc 'less long' /dev/null 0<>keys >/dev/null; echo went on",
    )]);
    let wrapper = "loopwarden run --set stall.action=stop --set stall.patience.prompt=2s --";
    sandbox.sh(&Cli::Claude.headless(wrapper, &provider));
    assert_has(&sandbox.report()["stopped"][0]["summary"], "`less long`");
}
