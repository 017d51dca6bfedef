//! What shows only across runs: duplicate work, lost runs and groups, and an orchestrator's ghosts.

use crate::support::web::*;
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::json;

const STAYS: &str = "#!/bin/sh\nsleep 600; true";

fn summaries(sandbox: &Sandbox, kind: &str) -> Vec<String> {
    let all = sandbox.json("incidents");
    let of_kind = all.as_array().unwrap().iter().filter(|incident| incident["kind"] == kind);
    of_kind.map(|incident| incident["summary"].as_str().unwrap().to_owned()).collect()
}

fn lose(sandbox: &Sandbox, task: &str) {
    let agent = number(&sandbox.kill_supervisors(task)["agent"]);
    let _hung_up_already = nix::sys::signal::kill(nix::unistd::Pid::from_raw(agent), Signal::SIGKILL);
    sandbox.run_when(task, "its loss", |run| run["outcome"] == "lost");
}

#[test]
fn runs_with_one_issue_or_nearly_one_prompt_are_flagged_until_one_ends() {
    let pager = Receiver::start();
    let sandbox = Sandbox::with_policy(&format!("notify = [{{ kind = 'webhook', url = '{}' }}]", pager.url));
    sandbox.install("claude", STAYS);
    for (task, prompt) in [
        ("a", "Fix #12"),
        ("b", "Add a dark theme to the page"),
        ("c", "Fix #13"),
        ("d", "look at issue 12"),
        ("e", "Please add a dark theme to the page."),
    ] {
        sandbox.sh(&format!("loopwarden run --detach --task {task} -- claude -p '{prompt}'"));
    }
    assert_eq!(pager.first().json()["incident"]["kind"], "duplicate");
    sandbox.sh("loopwarden stop a");
    let [left] = &summaries(&sandbox, "duplicate")[..] else { panic!("{:#}", sandbox.json("incidents")) };
    assert!(left.starts_with("b (") && left.ends_with("have nearly the same prompt"), "{left}");
}

#[test]
fn sibling_worktrees_that_change_the_same_lines_are_flagged_and_shared_commits_are_not() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh("seq 50 >'a b.rs'; git add .; commit list; git worktree add -q ../old; sed -i 40s/$/x/ 'a b.rs'; git add .; commit newer");
    sandbox.sh("git worktree add -q ../one; git worktree add -q ../two");
    for (tree, line) in [("old", 30), ("one", 5), ("two", 6)] {
        sandbox.sh(&format!(
            "cd ../{tree}; sed -i {line}s/$/y/ 'a b.rs'; loopwarden run --detach --task {tree} -- sleep 600"
        ));
    }
    assert_eq!(summaries(&sandbox, "duplicate"), [""; 0]);
    sandbox.sh("cd ../two; sed -i 5s/$/z/ 'a b.rs'; git add .; commit mine");
    assert_has(summaries(&sandbox, "duplicate").concat(), "both change a b.rs:5");
}

#[test]
fn a_slow_comparison_of_worktrees_does_not_delay_the_other_checks() {
    let (pager, sandbox) = (Receiver::start(), Sandbox::with_repository());
    sandbox.write("../state/policy.toml", format!("notify = [{{ kind = 'webhook', url = '{}' }}]", pager.url));
    let slow = format!("sleep 3; echo yes >{}/compared", sandbox.root().display());
    sandbox.before_git(&format!("case $* in *--octopus*) {slow}; esac"));
    sandbox.install("claude", STAYS);
    sandbox.sh(
        "for tree in one two; do git worktree add -q ../$tree; cd ../$tree; loopwarden run --detach -- sleep 600; done",
    );
    eventually("the comparison", || sandbox.root().join("compared").exists().then_some(()));
    sandbox.sh("for task in a b; do loopwarden run --detach --task $task -- claude -p 'Fix #12'; done");
    assert_eq!(pager.first().json()["incident"]["kind"], "duplicate");
}

#[test]
fn a_lost_runs_task_is_claimed_from_its_checkpoint() {
    let sandbox = Sandbox::with_repository();
    sandbox.sh("git worktree add -q ../tree; cd ../tree; echo half >work; loopwarden run --detach --task login -- sh -c 'cp work ../found; exec sleep 600'");
    assert_has(text(&sandbox.run("--claim login", "true").stderr), "still live");
    lose(&sandbox, "login");
    let lost = sandbox.report()["id"].as_str().unwrap().to_owned();
    sandbox.sh("rm -rf ../tree ../found");
    assert_eq!(sandbox.run("--claim login --set nope=1", "true").status.code(), Some(125));
    assert!(!sandbox.work.join("work").exists());
    assert_eq!(text(&sandbox.run("--claim login", "cat work; echo $LOOPWARDEN_TASK").stdout), "half\nlogin\n");
    sandbox.sh(&format!("loopwarden retry {lost}"));
    assert_eq!(sandbox.read("../found"), "half");
}

#[test]
fn losing_a_share_of_a_labelled_group_is_one_incident() {
    let sandbox = Sandbox::new();
    for task in 0..5 {
        sandbox.run(&format!("--detach --label shop --task t{task}"), "exec sleep 600");
    }
    for task in ["t0", "t1"] {
        lose(&sandbox, task);
    }
    sandbox.sh("loopwarden stop t2");
    assert_eq!(summaries(&sandbox, "group_loss"), [""; 0]);
    lose(&sandbox, "t3");
    assert_eq!(
        summaries(&sandbox, "group_loss"),
        ["3 of the 5 runs labelled shop were killed, crashed or lost within 10 minutes"]
    );
}

#[test]
fn ghosts_and_bypassed_agents_are_flagged_in_each_generations_records() {
    let sandbox = Sandbox::new();
    // Sessions are known by their variables, which other tests' processes may share.
    let name = |part: &str| format!("{}-{part}", sandbox.root().file_name().unwrap().display());
    let (old, now) = ("2020-01-01T00:00:00Z", jiff::Timestamp::now().to_string());
    for (part, status, at) in
        [("1", "working", old), ("2", "working", old), ("3", "merged", old), ("4", "spawning", &now)]
    {
        sandbox.write(
            &format!("../home/.agent-orchestrator/ab-shop/sessions/{}", name(part)),
            format!("worktree=/w\nstatus={status}\ncreatedAt={at}\n"),
        );
    }
    let later = json!({ "worktree": "/w", "createdAt": old });
    sandbox.write(&format!("../home/.agent-orchestrator/projects/shop/sessions/{}.json", name("5")), later.to_string());
    let listed =
        json!({ "sessions": [{ "id": name("6"), "createdAt": old }, { "id": name("7"), "isTerminated": true }] });
    let url =
        serve(axum::Router::new().route("/api/v1/sessions", axum::routing::get(async move || listed.to_string())));
    sandbox.write(
        "../home/.ao/running.json",
        format!(r#"{{"pid":{},"port":{}}}"#, std::process::id(), url.rsplit(':').next().unwrap()),
    );
    sandbox.install("claude", STAYS);
    sandbox.sh(&format!("AO_SESSION={} loopwarden run --detach -- claude", name("1")));
    sandbox.sh(&format!(
        "exec >/dev/null 2>&1; AO_SESSION={} claude & AO_SESSION={} sleep 600 &",
        name("2"),
        name("5")
    ));
    let states = ["supervised", "bypassed", "starting", "ghost", "ghost"];
    within_patience(|| (column(&sandbox.json("sessions"), "state") == states).then_some(()));
    assert_eq!(column(&sandbox.json("sessions"), "state"), states);
    let counts = || ["ghost", "bypassed"].map(|kind| summaries(&sandbox, kind).len());
    assert_eq!(counts(), [2, 1]);
    // An orchestrator that cannot be asked resolves nothing.
    sandbox.write("../home/.ao/running.json", json!({ "pid": std::process::id(), "port": free_port() }).to_string());
    assert_eq!(counts(), [2, 1]);
}
