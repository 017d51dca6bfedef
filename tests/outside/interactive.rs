//! The real CLIs' full-screen interfaces, in tmux.

use crate::agents::{Cli, sandbox};
use crate::for_each_cli;
use crate::provider::{Provider, Turn, shell};
use crate::support::*;

struct Pane<'a> {
    sandbox: &'a Sandbox,
    name: &'a str,
}

impl<'a> Pane<'a> {
    /// Starts `command` from a shell, as a person would.
    fn open(sandbox: &'a Sandbox, name: &'a str, command: &str) -> Self {
        let pane = Self { sandbox, name };
        sandbox.sh(&format!("tmux -f /dev/null new-session -d -s {name} -x 120 -y 40 'bash --norc'"));
        sandbox.write(&format!("../{name}.sh"), command);
        pane.keys(&format!("'. ../{name}.sh' Enter"));
        pane
    }

    fn keys(&self, keys: &str) {
        self.sandbox.sh(&format!("tmux send-keys -t {}: {keys}", self.name));
    }

    fn screen(&self) -> String {
        self.sandbox.sh(&format!("tmux capture-pane -p -t {}:", self.name))
    }

    #[track_caller]
    fn expect(&self, wanted: &str) {
        within_patience(|| self.screen().contains(wanted).then_some(()))
            .unwrap_or_else(|| panic!("no {wanted:?} in:\n{}", self.screen()));
    }

    /// A starting interface may drop keys, and takes an Enter that comes hard on them for part of a paste.
    #[track_caller]
    fn submit(&self, cli: Cli, provider: &Provider) {
        self.expect(cli.ready_mark());
        let before = provider.calls();
        let accepted = within_patience(|| {
            self.keys(if self.screen().contains("kindly-begin") { "Enter" } else { "kindly-begin" });
            std::thread::sleep(std::time::Duration::from_millis(500));
            (provider.calls() > before).then_some(())
        });
        accepted.unwrap_or_else(|| panic!("the message was never sent:\n{}", self.screen()));
    }
}

for_each_cli!(it_works_in_tmux_and_a_closed_pane_leaves_nothing);
fn it_works_in_tmux_and_a_closed_pane_leaves_nothing(cli: Cli) {
    let sandbox = sandbox();
    let provider = Provider::start([
        shell("setsid sleep 600 >/dev/null 2>&1 & echo $! >leak; sleep 0.2"),
        Turn::Say("Left it running."),
    ]);
    let pane = Pane::open(&sandbox, "one", &cli.interactive("loopwarden run --", &provider));
    pane.submit(cli, &provider);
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
        pane.submit(Cli::Codex, &provider);
        pane.expect("All finished.");
        sandbox.pid(name)
    });
    for (stopped, name) in names.iter().enumerate() {
        sandbox.sh(&format!("loopwarden stop {name}"));
        assert_eq!(leaks.map(is_alive), [0, 1, 2].map(|index| index > stopped));
        assert!(column(&sandbox.json(&format!("show {name}"))["swept"], "pid").contains(&leaks[stopped].into()));
    }
}
