//! `watch`, for a process that someone else started.

use crate::support::*;

#[test]
fn watch_observes_a_running_process_and_never_signals_it() {
    let sandbox = Sandbox::with_repository();
    let mut agent = sandbox.script("echo work >new.txt; exec sleep 600").spawn().unwrap();
    sandbox.read("new.txt");
    let watch = || {
        sandbox
            .script(&format!(
                "cd /; exec loopwarden watch {} --set stall.quiet=500ms --set stall.action=stop 2>>~/said",
                agent.id()
            ))
            .spawn()
            .unwrap()
    };
    let mut first = watch();
    sandbox.report_when("the verdict", |run| run["withheld"][0]["kind"] == "stall");
    assert_has(text(&sandbox.loopwarden("pause last").stderr), "only watched");
    let report = sandbox.json("stop last");
    assert!(finish(&mut first).success() && is_alive(agent.id().cast_signed()));
    assert_eq!(sandbox.sh(&format!("git show {}:new.txt", report["checkpoint"])), "work");
    assert_has(sandbox.sh("cat ~/said"), "nothing is swept");
    let mut second = watch();
    sandbox.report_when("the second watch", |run| run["id"] != report["id"] && run["attempts"] == 1);
    agent.kill().and_then(|()| agent.wait()).unwrap();
    finish(&mut second);
    assert_has(&sandbox.report()["cause"]["summary"], "its exit status is not known");
}

#[test]
fn a_watched_agent_that_makes_a_repository_has_its_work_saved() {
    let sandbox = Sandbox::new();
    let agent = format!("{UNTIL_GO}; {}; echo work >new.txt; exec sleep 600", Sandbox::FIRST_COMMIT);
    let watch = "exec loopwarden watch $! --set checkpoint.every=1s";
    sandbox.write("../agent.sh", agent);
    let mut watch = sandbox.script(&format!("sh ../agent.sh & {watch} 2>&-")).spawn().unwrap();
    sandbox.report_when("the watch", |run| run["attempts"] == 1);
    sandbox.write("go", "");
    sandbox.read("new.txt");
    sandbox.report_when("the repository", |run| run["repository"].is_object());
    assert_eq!(sandbox.sh(&format!("git show {}:new.txt", sandbox.json("stop last")["checkpoint"])), "work");
    finish(&mut watch);
}
