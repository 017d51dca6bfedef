//! Budgets with no gateway, from what agents report. Each `CALL` spends 500 tokens.

use crate::support::*;
use nix::sys::signal::Signal;

#[test]
fn each_kind_of_budget_warns_and_then_stops_with_a_checkpoint() {
    for (key, limit) in [("tokens", "2500"), ("calls", "5"), ("cost", "0.0047"), ("burn", "2500/1h")] {
        let sandbox = Sandbox::with_repository();
        let agent = format!("echo work >new.txt; {}", [CALL; 4].join("\n"));
        let mut run =
            sandbox.start(&format!("--set budget.{key}={limit}"), &agent, &format!("{UNTIL_GO}; {CALL}; sleep 600"));
        sandbox.report_when("the warning", |run| run["incidents"][0]["kind"] == "budget_warning");
        sandbox.write("go", "");
        assert_eq!(finish(&mut run).code(), Some(124));
        let report = sandbox.report();
        assert_eq!(report["cause"]["kind"], "budget");
        assert_has(&report["cause"]["summary"], &format!("budget.{key}"));
        assert_eq!(sandbox.sh(&format!("git show {}:new.txt", report["checkpoint"])), "work");
    }
}

#[test]
fn a_tasks_budget_outlives_its_runs_and_the_daemon() {
    let sandbox = Sandbox::new();
    let run = |task: &str, agent: &str| sandbox.run(&format!("--task {task} --set budget.task.tokens=1000"), agent);
    assert!(run("a", CALL).status.success());
    sandbox.daemons_on_demand().into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
    assert_eq!(run("a", &format!("{CALL}; sleep 600")).status.code(), Some(124));
    let refused = run("a", "true");
    assert_eq!(refused.status.code(), Some(125));
    assert_has(text(&refused.stderr), "budget.task.tokens is spent: 1000 of 1000");
    assert!(run("b", CALL).status.success());
}

#[test]
fn the_fleets_budget_stops_every_run_with_one_incident() {
    let sandbox = Sandbox::new();
    let mut runs =
        [0; 3].map(|_| sandbox.start("--set budget.fleet.calls=3", "", &format!("{UNTIL_GO}; {CALL}; sleep 600")));
    sandbox.write("go", "");
    assert_eq!(runs.each_mut().map(|run| finish(run).code()), [Some(124); 3]);
    let kinds = || sandbox.open_kinds();
    eventually("the incident", || kinds().contains(&"budget".into()).then_some(()));
    assert_eq!(kinds().iter().filter(|kind| *kind == "budget").count(), 1);
}

#[test]
fn a_child_counts_toward_its_parents_budget() {
    let sandbox = Sandbox::new();
    sandbox.write("child.sh", format!("{CALL}; {CALL}; sleep 600"));
    assert_eq!(sandbox.run("--set budget.calls=2", "loopwarden run -- sh child.sh").status.code(), Some(124));
}

#[test]
fn a_budget_that_nothing_meters_is_an_incident() {
    let sandbox = Sandbox::new();
    let output = sandbox.run("--set budget.tokens=1000", "true");
    assert_has(text(&output.stderr), "nothing measures what this run spends");
    let output = sandbox.run("--set budget.cost=1", &CALL.replace("claude-haiku-4-5", "home-made"));
    assert_has(text(&output.stderr), "home-made has no known price");
}
