//! On a terminal, a supervised command behaves as the bare one.

use crate::support::terminal::Terminal;
use crate::support::*;
use nix::sys::signal::Signal;

const ECHOING_AGENT: &str = r#"#!/bin/sh
trap 'echo signalled; interrupted=yes' URG
echo $$ >pid; echo listening
while interrupted=; read line || test "$interrupted"; do echo "heard $line"; done"#;

fn at_a_prompt() -> (Sandbox, Terminal) {
    let sandbox = Sandbox::new();
    sandbox.install("agent", ECHOING_AGENT);
    let terminal = Terminal::shell(&sandbox);
    (sandbox, terminal)
}

fn converse(terminal: &Terminal, word: &str) {
    terminal.type_in(&format!("{word}\n"));
    terminal.expect(&format!("heard {word}"));
}

#[test]
fn the_agent_shares_the_terminal_and_leads_its_foreground() {
    let (sandbox, terminal) = at_a_prompt();
    terminal.type_in("tty >outer; loopwarden run -- sh -c 'tty >inner; cut -d\" \" -f1,5,8 /proc/$$/stat >ids'\n");
    terminal.expect_status(0);
    assert_eq!(sandbox.read("inner"), sandbox.read("outer"));
    let agent = &sandbox.report()["pids"]["agent"];
    assert_eq!(sandbox.read("ids"), format!("{agent} {agent} {agent}"));
}

#[test]
fn ctrl_c_ends_the_agent_and_the_script_that_loops_over_it() {
    let (sandbox, terminal) = at_a_prompt();
    terminal.type_in("sh -c 'while :; do loopwarden run -- agent; done'\n");
    terminal.expect("listening");
    terminal.type_in("\x03");
    terminal.expect_status(130);
    assert_eq!(sandbox.json("ps --all").as_array().unwrap().len(), 1);
}

#[test]
fn ctrl_z_and_fg_work_however_the_run_was_started() {
    let commands = [
        "loopwarden run -- agent",
        "loopwarden run -- agent | cat",
        "sh -c 'loopwarden run -- agent; exit'",
        "loopwarden run --pty -- agent",
    ];
    for command in commands {
        let (sandbox, terminal) = at_a_prompt();
        terminal.type_in(&format!("{command}\n"));
        terminal.expect("listening");
        for word in ["once", "twice"] {
            terminal.type_in("\x1a");
            terminal.expect_status(148);
            let guard = number(&sandbox.report_when("the pause", |run| run["state"] == "paused")["pids"]["guard"]);
            eventually("the guard to stop", || is_stopped(guard).then_some(()));
            terminal.type_in("fg\n");
            sandbox.report_when("the run to go on", |run| run["state"] != "paused");
            // The CONT from `fg` would undo the next Ctrl-Z if it came late. Signals are passed on in order.
            signal(guard, Signal::SIGURG);
            terminal.expect("signalled");
            converse(&terminal, word);
        }
        terminal.type_in("\x04");
        terminal.expect_status(0);
    }
}

#[test]
fn ctrl_z_does_nothing_where_no_shell_could_undo_it() {
    let sandbox = Sandbox::new();
    sandbox.install("agent", ECHOING_AGENT);
    let terminal = Terminal::running(&sandbox, &[BINARY, "run", "--", "agent"]);
    terminal.expect("listening");
    terminal.type_in("\x1a");
    converse(&terminal, "still");
}

#[test]
fn a_run_in_the_background_leaves_the_terminal_to_the_shell() {
    let (sandbox, terminal) = at_a_prompt();
    terminal.type_in("loopwarden run -- agent &\n");
    terminal.expect_status(0);
    let guard = number(&sandbox.report_when("the read to stop it", |run| run["state"] == "paused")["pids"]["guard"]);
    eventually("the guard to stop", || is_stopped(guard).then_some(()));
    terminal.type_in("jobs; fg\n");
    converse(&terminal, "foreground");
}

#[test]
fn stop_and_cont_from_outside_freeze_nothing_for_good() {
    let (sandbox, terminal) = at_a_prompt();
    terminal.type_in("loopwarden run -- sh -c 'echo $$ >pid; until test -e go; do sleep 0.05; done'\n");
    let agent = sandbox.pid("pid");
    signal(agent, Signal::SIGSTOP);
    terminal.expect_status(147);
    signal(agent, Signal::SIGCONT);
    sandbox.write("go", "");
    assert_eq!(sandbox.loopwarden("wait last").status.code(), Some(0));
}

#[test]
fn a_resize_reaches_the_agent() {
    for options in ["", "--pty"] {
        let (_sandbox, terminal) = at_a_prompt();
        let agent = "trap \"stty size\" WINCH; stty size; while :; do sleep 600 & wait; done";
        terminal.type_in(&format!("loopwarden run {options} -- sh -c '{agent}'\n"));
        terminal.expect("24 80");
        terminal.resize(50, 132);
        terminal.expect("50 132");
    }
}

#[test]
fn a_terminal_that_a_stopped_agent_left_raw_is_mended() {
    let (sandbox, terminal) = at_a_prompt();
    terminal
        .type_in("stty -g >before; loopwarden run -- sh -c 'stty raw -echo; echo >raw; sleep 600'; stty -g >after\n");
    sandbox.read("raw");
    sandbox.sh("loopwarden stop last");
    assert_eq!(sandbox.read("after"), sandbox.read("before"));
}

#[test]
fn the_terminal_comes_back_to_a_script() {
    let (_sandbox, terminal) = at_a_prompt();
    terminal.type_in("sh -c 'loopwarden run -- true; loopwarden run -- no-such-program; agent'\n");
    terminal.expect("listening");
    converse(&terminal, "back");
}

#[test]
fn pty_gives_a_piped_agent_a_terminal_and_its_input() {
    let sandbox = Sandbox::new();
    let output =
        sandbox.sh("printf unfinished | loopwarden run --pty -- sh -c 'test -t 0 -a -t 1 && echo \" got $(cat)\"'");
    assert_has(&output, " got unfinished");
    assert_has(sandbox.sh("loopwarden logs last"), " got unfinished");
}
