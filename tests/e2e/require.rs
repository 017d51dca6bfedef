//! What the policy of `serve` means for runs that have another.

use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

/// The policy that the last run was given.
fn policy_in_force(sandbox: &Sandbox) -> Value {
    let journal = std::fs::read_to_string(sandbox.journal(&sandbox.report())).unwrap();
    serde_json::from_str::<Value>(journal.lines().next().unwrap()).unwrap()["opened"]["policy"].take()
}

#[test]
fn the_strictest_limit_wins_until_serve_is_stopped() {
    let sandbox = Sandbox::with_repository();
    sandbox.write(
        "../team.toml",
        "stall.action = 'stop'\n[require]\nrun.deadline = '1h'\nbudget = { cost = 20, calls = 1 }
        risk = { commands = ['git push*'], destructive_commands = true }",
    );
    let mut served = sandbox.serve("--policy ../team.toml");
    eventually("the warning", || {
        sandbox.sh("cat ../serve.log").contains("given the same policy: stall.action;").then_some(())
    });
    let own = "--set run.deadline=90m --set budget.cost=2.5 --set risk.commands=['make*'] --set risk.deleted_tests=true --set hooks.enabled=false";
    let ended = sandbox.run(own, &format!("{CALL}; test -e ../go || sleep 600"));
    assert_eq!(ended.status.code(), Some(124));
    assert_has(text(&ended.stderr), r#"[require] overrules run.deadline = "90m""#);
    assert!(!text(&ended.stderr).contains("overrules budget"));
    let first = sandbox.report()["id"].as_str().unwrap().to_owned();
    let shown = sandbox.json("policy show");
    assert_eq!(
        [&shown["values"]["run"]["deadline"], &shown["sources"]["run.deadline"]],
        ["1h", "required of every run"]
    );
    let policy = policy_in_force(&sandbox);
    let values = [
        "/run/deadline",
        "/budget/cost",
        "/risk/commands",
        "/risk/deleted_tests",
        "/risk/destructive_commands",
        "/hooks/enabled",
    ];
    assert_eq!(
        json!(values.map(|key| policy.pointer(key))),
        json!(["1h", 2.5, ["make*", "git push*"], true, true, true])
    );
    for (options, why) in [("--watch-only", "would not enforce"), ("--set cost.currency=EUR", "a budget in USD")] {
        assert_has(text(&sandbox.run(options, "true").stderr), why);
    }

    sandbox.run(own, "exit 1");
    assert_has(sandbox.sh("loopwarden retry last --set run.deadline=2h"), r#"[require] overrules run.deadline = "2h""#);
    sandbox.loopwarden("wait last");

    signal(served.process.id().cast_signed(), Signal::SIGTERM);
    finish(&mut served.process);
    sandbox.sh(&format!("touch ../go; loopwarden retry {first}; loopwarden wait last"));
    assert_eq!(policy_in_force(&sandbox)["run"]["deadline"], "90m");
}

#[test]
fn an_edit_is_recorded_and_a_mistake_lifts_nothing_even_through_a_restart() {
    let sandbox = Sandbox::new();
    sandbox.write("../team.toml", "require.run.deadline = '1h'");
    let mut served = sandbox.serve("--policy ../team.toml");
    let edit = |policy: &str, logged: &str| {
        sandbox.write("../new.toml", policy);
        sandbox.sh("mv ../new.toml ../team.toml");
        eventually(logged, || sandbox.sh("cat ../serve.log").contains(logged).then_some(()));
    };
    edit("require.run.dedline = '2h'", "the last good policy");
    edit("require.run.deadline = '2h'\nserve.log_format = 'json'", "this error has ended");
    assert_has(sandbox.read("../serve.log"), "serve.log_format takes effect when `serve` is restarted");
    assert_has(&sandbox.json("audit")[0]["detail"], "require.run.deadline");

    edit("require.run.deadlin = '3h'", "deadlin`");
    signal(served.process.id().cast_signed(), Signal::SIGTERM);
    finish(&mut served.process);
    sandbox.run("", "true");
    assert_eq!(policy_in_force(&sandbox)["run"]["deadline"], "2h");
}

#[test]
fn a_spent_slo_of_serve_freezes_plain_runs_even_while_serve_is_dead() {
    let sandbox = Sandbox::new();
    sandbox.write("../team.toml", "slo = [{ objective = '50%', min_runs = 2, when_spent = 'freeze' }]");
    let served = sandbox.serve("--policy ../team.toml");
    assert_eq!(["false", "false", "true"].map(|agent| sandbox.run("", agent).status.code().unwrap()), [1, 1, 125]);
    assert_eq!(
        (served.metric("incidents_total error_budget"), &sandbox.json("slo")[0]["state"]),
        (1.0, &json!("spent"))
    );
    let refusal = text(&sandbox.loopwarden("retry last").stderr);
    assert!(refusal.contains("frozen") && !refusal.contains(r"\n"), "{refusal}");
    drop(served);
    assert_eq!(sandbox.run("", "true").status.code(), Some(125));
    assert_has(text(&sandbox.loopwarden("doctor").stdout), "`serve` has died");
    sandbox.sh("loopwarden slo override success --reason mended && loopwarden run -- true");
}

#[test]
fn another_users_state_folder_is_named_and_a_checkout_of_roots_is_checkpointed() {
    if !nix::unistd::geteuid().is_root() {
        return;
    }
    let sandbox = Sandbox::unprivileged();
    let as_root = |script: &str| assert!(sandbox.as_root("sh").args(["-ec", script]).status().unwrap().success());
    sandbox.sh(Sandbox::FIRST_COMMIT);
    as_root("chown -R root:65534 .; chmod -R g+w .");
    assert_has(text(&sandbox.script("git status").output().unwrap().stderr), "dubious ownership");
    sandbox.run("", "echo work >new.txt");
    assert_eq!(sandbox.report()["checkpoints"][0]["files"], 1);
    as_root("chown -R 4321 .; chmod o+w .");
    sandbox.run("", "echo more >new.txt");
    assert_has(&sandbox.report()["checkpoint_problem"], "safe.directory");

    as_root("chown -R 4321 ../state");
    assert_has(text(&sandbox.run("", "true").stderr), "belongs to uid 4321, and this is uid 65534");
}
