//! What a run keeps when it is started again, and `recover`.

use crate::support::*;
use nix::sys::signal::Signal;

const KEY: &str = "ANTHROPIC_API_KEY=made-up-key-0123456789";

fn retry_with(sandbox: &Sandbox, variables: &str, options: &str) -> (bool, String) {
    let output = sandbox.script(&format!("{variables} loopwarden retry last {options} 2>&1")).output().unwrap();
    sandbox.loopwarden("wait last");
    (output.status.success(), text(&output.stdout))
}

#[test]
fn a_retry_keeps_the_endpoint_folders_and_path_and_names_a_missing_secret() {
    let sandbox = Sandbox::new();
    sandbox
        .install("claude", "#!/bin/sh\necho \"$ANTHROPIC_BASE_URL $CLAUDE_CONFIG_DIR $ANTHROPIC_AUTH_TOKEN.\" >seen");
    sandbox.sh("mkdir ../own; mv ../bin/claude ../own");
    sandbox
        .sh(&format!("{KEY} ANTHROPIC_BASE_URL=http://one PATH=$PWD/../own:$PATH loopwarden run -- claude; rm seen"));
    assert!(!sandbox.sh("cat ../state/runs/*/*.json*").contains("made-up-key"));

    let (is_started, said) = retry_with(&sandbox, "", "");
    assert!(!is_started && said.contains("had ANTHROPIC_API_KEY, which is secret"), "{said}");
    let (is_started, said) = retry_with(&sandbox, "ANTHROPIC_API_KEY=another-key-9876543210", "");
    assert!(!is_started && said.contains("your secret is not sent"), "{said}");

    let theirs =
        format!("{KEY} ANTHROPIC_BASE_URL=http://two CLAUDE_CONFIG_DIR=/two ANTHROPIC_AUTH_TOKEN=token-of-another-1");
    assert_has(retry_with(&sandbox, &theirs, "").1, "without your ANTHROPIC_AUTH_TOKEN");
    assert_eq!(sandbox.read("seen"), "http://one  .");
    assert!(retry_with(&sandbox, &format!("{theirs} PATH=$PWD/../own:$PATH"), "--current-env").0);
    assert_eq!(sandbox.read("seen"), "http://two /two token-of-another-1.");
}

#[test]
fn a_retry_can_raise_a_spent_budget() {
    let sandbox = Sandbox::new();
    sandbox.run("--set budget.tokens=100", &format!("{CALL}; {UNTIL_GO}"));
    assert_eq!(sandbox.report()["cause"]["kind"], "budget");
    assert_has(retry_with(&sandbox, "", "--set budget.token=9000").1, "did you mean `budget.tokens`");
    sandbox.write("go", "");
    assert!(retry_with(&sandbox, "", "--set budget.tokens=9000").0);
    assert_eq!(sandbox.report()["outcome"], "done");
}

#[test]
fn a_detached_run_reads_its_input_file_in_every_attempt_and_retry() {
    let sandbox = Sandbox::with_policy("[restart]\nretries = 1\nbackoff = '10ms'\n[escalate]\nwait = '10ms'");
    sandbox.sh("echo the task >task.md; loopwarden run --detach -- sh -c 'cat >>heard; false' <task.md; rm task.md");
    sandbox.loopwarden("wait last");
    retry_with(&sandbox, "", "");
    assert_eq!(sandbox.read("heard"), ["the task"; 4].join("\n"));
}

#[test]
fn a_detached_run_leaves_a_loops_list_to_the_loop() {
    let sandbox = Sandbox::new();
    sandbox.sh(r"printf 'a\nb\n' >list; while read task; do loopwarden run --detach --task $task -- cat; done <list");
    sandbox.sh("cat list | while read task; do loopwarden run --detach --task piped-$task -- cat; done");
    assert_eq!(sandbox.json("ps").as_array().unwrap().len(), 4);
}

/// Ends a run as a power cut does.
fn lose(sandbox: &Sandbox, task: &str) {
    let agent = number(&sandbox.kill_supervisors(task)["agent"]);
    let _may_have_hung_up = nix::sys::signal::kill(nix::unistd::Pid::from_raw(agent), Signal::SIGKILL);
    eventually("the agent to end", || (!is_alive(agent)).then_some(()));
    sandbox.run_when(task, "the loss", |run| run["outcome"] == "lost");
}

#[test]
fn recover_starts_each_lost_run_once_and_none_that_a_person_stopped_or_paused() {
    let sandbox = Sandbox::new();
    for task in ["one", "two", "paused", "stopped"] {
        sandbox.sh(&format!("loopwarden run --detach --task {task} -- sleep 600"));
    }
    sandbox.sh("loopwarden pause paused");
    for task in ["one", "two", "paused", "stopped"] {
        lose(&sandbox, task);
    }
    sandbox.sh("loopwarden stop stopped");
    assert_eq!(column(&sandbox.json("recover --dry-run"), "started"), [false; 4]);
    sandbox.sh("loopwarden recover --gap 1s & loopwarden recover --gap 1s; wait");
    assert_eq!(column(&sandbox.json("ps"), "task"), ["two", "one"]);
    assert_eq!(sandbox.json("ps --all").as_array().unwrap().len(), 6);
    assert_has(sandbox.sh("loopwarden recover"), "a person had paused it");

    lose(&sandbox, "one");
    let _served = sandbox.serve("--set serve.recover=true");
    sandbox.run_when("one", "its recovery by serve", |run| run["outcome"].is_null() && run["attempts"] == 1);
    lose(&sandbox, "one");
    assert_has(sandbox.sh("loopwarden recover"), "lost three times in a row");
}
