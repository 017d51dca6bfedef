//! The cause that `show`, `report` and a page give is the one that ended the run.

use crate::support::web::*;
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::json;

const RETRYING: &str = "--set restart.retries=2 --set restart.backoff=10ms";

fn page_to(sandbox: &Sandbox, pager: &Receiver, more: &str) {
    sandbox.write("../state/policy.toml", format!("[[notify]]\nkind = 'webhook'\nurl = '{}'\n{more}", pager.url));
}

fn first_page(pager: &Receiver) -> String {
    text(&pager.first().body)
}

#[test]
fn on_linux_a_denial_that_the_agent_survived_is_not_the_cause() {
    let looping = format!("for step in $(seq 30); do {FAILED_STEP}; done; sleep 600");
    for (rest, cause) in [(&*looping, "stall"), ("echo \"KeyError: 'id'\" >&2; exit 1", "KeyError")] {
        let (sandbox, pager) = (Sandbox::unprivileged(), Receiver::start());
        sandbox.sh("mkdir ../state; mkdir -p site-packages; touch site-packages/cacert.pem notes; chmod 444 notes site-packages/*");
        page_to(&sandbox, &pager, "content = true");
        let probing = "(true 3<>site-packages/cacert.pem; true 3<>notes) 2>/dev/null";
        let errors = text(&sandbox.run("--set stall.action=stop", &format!("{probing}; {rest}")).stderr);
        assert_has(&sandbox.report()["findings"], "notes");
        for told in [sandbox.sh("loopwarden report"), first_page(&pager), sandbox.sh("loopwarden show last")] {
            assert!(told.contains(cause) && !told.contains("chmod"), "{told}");
        }
        assert!(!errors.contains("EACCES") && !sandbox.sh("loopwarden report").contains("EACCES"), "{errors}");
    }
}

#[test]
fn no_fix_makes_installed_software_writable() {
    let sandbox = Sandbox::unprivileged();
    sandbox.run("", "echo x >>/etc/passwd");
    assert_has(&sandbox.report()["findings"][0]["fix"], "leave it as it is");
}

#[test]
fn the_agents_reason_is_quoted_and_leaves_the_host_only_as_content() {
    let (sandbox, pager) = (Sandbox::new(), Receiver::start());
    page_to(&sandbox, &pager, "");
    sandbox.run("", "echo starting; no-such-tool");
    let summary = sandbox.report()["cause"]["summary"].take();
    assert_has(&summary, "the agent exited with status 127: sh: ");
    assert_has(&summary, "no-such-tool: ");
    let page = first_page(&pager);
    assert!(page.contains("status 127") && !page.contains("no-such-tool"), "{page}");
    sandbox.run("", "echo starting; exit 3");
    assert_eq!(sandbox.report()["cause"]["summary"], "the agent exited with status 3");
}

#[test]
fn a_truncated_settings_file_is_named_even_if_the_agent_says_nothing() {
    let sandbox = Sandbox::new();
    sandbox.install("claude", "#!/bin/sh\nexit 1");
    sandbox.write("../home/.claude.json", "{\"hasCompl\n");
    sandbox.loopwarden("run -- claude -p go");
    assert_has(&sandbox.json("report")["died"][0]["finding"], "/.claude.json is truncated");
}

#[test]
fn retries_keep_the_agents_name_and_status_and_each_lists_its_own_steps() {
    let sandbox = Sandbox::with_repository();
    let step = r#"echo "{\"tool\":\"shell\",\"input\":\"try $LOOPWARDEN_ATTEMPT\"}" >>$LOOPWARDEN_STEPS"#;
    let output = sandbox.run(RETRYING, &format!("{step}; touch $LOOPWARDEN_ATTEMPT; exit 1"));
    assert_eq!(output.status.code(), Some(123));
    assert_eq!(sandbox.json("report")["backlog"][0]["cause"], "sh exited with status 1");
    let report = sandbox.report();
    assert_eq!((column(&report["agents"], "name"), &report["agents"][0]["steps"]), (vec![json!("agent")], &json!(3)));
    let shown = sandbox.sh("loopwarden show last");
    for attempt in 1..=3 {
        assert_eq!(shown.matches(&format!("agent took 1 step, the last `try {attempt}`")).count(), 1, "{shown}");
    }
}

#[test]
fn a_hang_up_that_cuts_work_off_is_a_death_and_ctrl_c_is_not() {
    let sandbox = Sandbox::new();
    for (task, sent) in [("closed", Signal::SIGHUP), ("interrupted", Signal::SIGINT)] {
        let mut run = sandbox.start(&format!("--task {task}"), "", "exec sleep 600");
        signal(run.id().cast_signed(), sent);
        finish(&mut run);
    }
    let report = sandbox.json("report");
    let tasks = ["decisions", "died", "other"].map(|list| column(&report[list], "task"));
    assert_eq!(tasks, [["closed"], ["closed"], ["interrupted"]]);
}

#[test]
fn decisions_leave_out_warnings_on_ended_runs_and_losses_that_are_being_retried() {
    let sandbox = Sandbox::with_repository();
    let decisions = || column(&sandbox.json("report")["decisions"], "task");
    sandbox.run("--task warned", "echo two >tracked.txt; echo broken >.git/index");
    assert_eq!((sandbox.open_kinds(), decisions()), (vec![json!("checkpoint")], vec![]));
    sandbox.sh("rm .git/index; git reset -q");
    let mut run = sandbox.start(
        "--task lost",
        "",
        "test -e ../again && exec sleep 600; until test -e ../again; do sleep 0.05; done",
    );
    let agent = number(&sandbox.kill_supervisors("lost")["agent"]);
    finish(&mut run);
    sandbox.write("../again", "");
    eventually("the agent to end", || (!is_alive(agent)).then_some(()));
    assert_eq!(decisions(), ["lost"]);
    sandbox.sh("loopwarden retry lost");
    assert_eq!(decisions(), [""; 0]);
    sandbox.sh("loopwarden stop lost");
    assert_eq!(decisions(), ["lost"]);
}
