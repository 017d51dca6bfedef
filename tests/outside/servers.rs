//! Real servers that a run starts, and that others may come to depend on.

use crate::support::*;
use std::os::unix::net::UnixStream;

fn pane(name: &str) -> String {
    format!("'echo $$ >{name}; exec sleep 600'")
}

#[test]
fn a_tmux_server_with_only_the_runs_panes_is_swept() {
    let sandbox = Sandbox::new();
    let agent = format!(
        "tmux -f /dev/null new-session -d {} && tmux new-window {}; until test -s a -a -s b; do sleep 0.05; done",
        pane("a"),
        pane("b")
    );
    assert!(sandbox.run("", &agent).status.success());
    sandbox.assert_nothing_left();
}

#[test]
fn a_tmux_server_that_hosts_someone_else_is_spared_without_the_runs_pane() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.start("", &format!("tmux -f /dev/null new-session -d {}", pane("ours")), "exec sleep 600");
    sandbox.sh(&format!("tmux new-session -d {}", pane("theirs")));
    let panes = [sandbox.pid("ours"), sandbox.pid("theirs")];
    sandbox.sh("loopwarden stop last");
    finish(&mut run);
    assert_eq!(panes.map(is_alive), [false, true]);
    assert!(column(&sandbox.report()["spared"], "pid").contains(&panes[1].into()));
}

#[test]
fn a_private_tmux_works_from_inside_a_pane() {
    let sandbox = Sandbox::new();
    let agent = format!(
        "tmux -f /dev/null new-session -d {} && tmux new-session -d {}\nuntil test -s a -a -s b; do sleep 0.05; done",
        pane("a"),
        pane("b")
    );
    sandbox.write("agent.sh", agent);
    sandbox.sh("tmux -f /dev/null new-session -d 'loopwarden run --set run.private_tmux=true -- sh agent.sh; echo $? >status; sleep 600'");
    assert_eq!(sandbox.read("status"), "0");
    assert_eq!([sandbox.pid("a"), sandbox.pid("b")].map(is_alive), [false; 2]);
    assert_eq!(sandbox.sh("tmux list-sessions | wc -l"), "1");
}

#[test]
fn a_known_server_is_spared_only_while_someone_outside_uses_it() {
    for has_client in [true, false] {
        let sandbox = Sandbox::new();
        let mut run = sandbox.start(
            "",
            "eval $(ssh-agent -a $PWD/socket) >/dev/null; echo $SSH_AGENT_PID >server",
            "exec sleep 600",
        );
        let client = has_client.then(|| UnixStream::connect(sandbox.work.join("socket")).unwrap());
        // Answered only after the connection above has been accepted.
        sandbox.sh("SSH_AUTH_SOCK=socket ssh-add -l | grep 'no identities'; loopwarden stop last");
        finish(&mut run);
        assert_eq!(is_alive(sandbox.pid("server")), client.is_some());
    }
}
