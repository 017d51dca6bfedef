//! Three real agents, started through a shim by Agent Orchestrator's own tmux, worktree and Claude Code plugins.

use crate::agents::sandbox;
use crate::provider::{Provider, Turn, shell};
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

#[test]
fn its_agents_are_supervised_seen_alive_or_exited_and_their_work_outlives_the_worktree() {
    let (mut sandbox, provider) = (sandbox(), Provider::start([]));
    sandbox.set("ANTHROPIC_BASE_URL", &provider.url);
    // Claude Code skips its questions as root only in a sandbox, and this is one.
    sandbox.set("IS_SANDBOX", "1");
    sandbox.set("DISABLE_AUTOUPDATER", "1");
    let project =
        json!({ "repo": "example/shop", "path": sandbox.work, "defaultBranch": "main", "sessionPrefix": "shop" });
    sandbox.write("agent-orchestrator.yaml", json!({ "projects": { "shop": project } }).to_string());
    sandbox.write("../home/.claude/settings.json", r#"{"skipDangerousModePermissionPrompt":true}"#);
    sandbox.write("../state/policy.toml", "host.load = 'off'");
    sandbox.sh(&format!(
        "git clone -q --bare . ../origin; git remote add origin ../origin; echo \"export PATH=$PATH\" >~/.bash_profile
        {REPOSITORY}/examples/agent-orchestrator.sh"
    ));
    let ao = |arguments: &str| sandbox.node("orchestrator.mjs", arguments);
    let activities = || column(&serde_json::from_str::<Value>(&ao("list")).unwrap(), "activity");
    for issue in 1..=3 {
        ao(&format!("spawn {issue}"));
        sandbox.run_when(&format!("shop-{issue}#{issue}"), "its first turn", |run| {
            run["model_calls"] == 1 && run["state"] == "idle"
        });
    }
    assert_eq!(column(&sandbox.json("sessions"), "state"), ["supervised"; 3]);
    assert!(!activities().contains(&json!("exited")));
    assert_eq!(sandbox.json("incidents"), json!([]));

    provider.add([shell("echo work >unsaved.txt"), Turn::Say("Written.")]);
    ao("send shop-1 write");
    let worktree = sandbox.run_when("shop-1#1", "the step", |run| run["agents"][0]["steps"] == 1)["directory"].take();
    sandbox.run_when("shop-1#1", "a checkpoint of it", |run| {
        sandbox.script(&format!("git show {}:unsaved.txt", run["checkpoint"])).output().unwrap().status.success()
    });
    ao("kill shop-1");
    let report = sandbox.json("wait shop-1#1");
    assert!(!std::path::Path::new(worktree.as_str().unwrap()).exists());
    assert_eq!(sandbox.sh(&format!("git show {}:unsaved.txt", report["checkpoint"])), "work");

    signal(number(&sandbox.json("show shop-2#2")["pids"]["agent"]), Signal::SIGKILL);
    assert_eq!(sandbox.json("wait shop-2#2")["attempts"], 1);
    eventually("the exit to be seen", || (activities()[0] == "exited").then_some(()));
    assert_ne!(activities()[1], "exited");
}
