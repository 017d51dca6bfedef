//! A detached run outlives its launcher, and the commands that steer a run.

use crate::support::terminal::Terminal;
use crate::support::*;

#[test]
fn it_outlives_its_launcher_and_the_run_that_started_it() {
    let sandbox = Sandbox::new();
    sandbox.install(
        "agent",
        "#!/bin/sh\necho early; until test -e go; do sleep 0.05; done; printf '\\033[1mlate\\033[m\\n'; exit 5",
    );
    let id = sandbox.sh("loopwarden run -- setsid -w sh -c 'loopwarden run --detach -- agent; kill -KILL 0' || :");
    assert_eq!(column(&sandbox.json("ps"), "id"), [id.as_str()]);
    let follower =
        sandbox.script(&format!("loopwarden logs -f {id}")).stdout(std::process::Stdio::piped()).spawn().unwrap();
    sandbox.write("go", "");
    assert_eq!(sandbox.loopwarden(&format!("wait {id}")).status.code(), Some(5));
    assert_eq!(text(&follower.wait_with_output().unwrap().stdout), "early\nlate\n");
    assert_has(sandbox.sh(&format!("loopwarden logs --raw {id}")), "\x1b[1mlate");
}

#[test]
fn attach_shows_the_screen_types_and_leaves() {
    let sandbox = Sandbox::new();
    sandbox.run("--detach", "echo greeting; while read line; do echo \"heard $line at $(stty size)\"; done");
    let terminal = Terminal::shell(&sandbox);
    terminal.type_in("loopwarden attach last\n");
    terminal.expect("greeting");
    terminal.type_in("hello\r");
    terminal.expect("heard hello at 24 80");
    terminal.type_in("\x1d");
    terminal.expect("which is still running");
    terminal.expect_status(0);
    terminal.type_in("loopwarden attach last\n");
    terminal.expect("heard hello");
    terminal.type_in("\x04");
    terminal.expect_status(0);
    assert_eq!(sandbox.json("wait last")["outcome"], "done");
}

#[test]
fn a_detached_program_that_asks_for_the_cursor_is_answered() {
    let sandbox = Sandbox::new();
    sandbox.run("--detach", r"stty raw -echo; printf 'ab\033[6n'; head -c 6 | tail -c 4 >answer; echo >>answer");
    assert_eq!(sandbox.read("answer"), "1;3R");
}

#[test]
fn nothing_is_typed_into_an_unknown_program_that_asks_a_question() {
    let sandbox = Sandbox::new();
    sandbox.run(
        &format!("--detach {OVERNIGHT} --set stall.action=nudge --set stall.quiet=1s --set stall.patience.person=1s"),
        "stty raw; printf 'Do you want to proceed? [y/N] '; dd bs=1 of=typed; echo done",
    );
    eventually("the dialog's incident", || (sandbox.open_kinds() == ["needs_human"]).then_some(()));
    assert_has(text(&sandbox.loopwarden("send last y --wait 1s").stderr), "no prompt to type at");
    sandbox.sh("loopwarden pause last; loopwarden resume last; loopwarden attach last </dev/null >/dev/null & loopwarden stop last; wait");
    assert_eq!(sandbox.sh("cat typed 2>/dev/null; :"), "");
}

#[test]
fn pause_freezes_the_whole_tree_until_resume() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.start("", "echo $$ >agent; setsid sleep 600 & echo $! >tool", "wait");
    let pids = [sandbox.pid("agent"), sandbox.pid("tool")];
    sandbox.sh("loopwarden pause last");
    eventually("both to stop", || (pids.map(is_stopped) == [true; 2]).then_some(()));
    assert_eq!(sandbox.report()["state"], "paused");
    assert!(!is_stopped(run.id().cast_signed()));
    sandbox.sh("loopwarden resume last");
    assert_eq!(pids.map(is_stopped), [false; 2]);
    sandbox.sh("loopwarden pause last; loopwarden stop last; loopwarden stop last");
    assert_eq!(finish(&mut run).code(), Some(124));
    assert_has(text(&sandbox.loopwarden("pause last").stderr), "has ended");
}

#[test]
fn attach_to_a_run_without_a_terminal_of_ours_says_what_to_use() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.start("", "", "exec sleep 600");
    assert_has(text(&sandbox.loopwarden("attach last").stderr), "--pty");
    run.kill().and_then(|()| run.wait()).unwrap();
}
