//! Shims, `[[match]]` blocks, and what a run takes from Agent Orchestrator's variables.

use crate::support::*;
use serde_json::json;

const AGENT: &str = "#!/bin/sh\nprintf '%s|' \"${0##*/}\" \"${LOOPWARDEN_TASK:+supervised}\" \"$@\"";

fn shimmed(agent: &str, options: &str) -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.install("agent", agent);
    sandbox.write("it's.toml", "run.label = 'shimmed'");
    sandbox.sh(&format!("loopwarden shim install --dir '../my shims' {options} agent"));
    sandbox.set("PATH", sandbox.sh("echo \"$PWD/../my shims:$PATH\""));
    sandbox
}

fn runs(sandbox: &Sandbox) -> usize {
    sandbox.json("ps --all").as_array().unwrap().len()
}

#[test]
fn a_shim_supervises_its_name_and_passes_probes_straight_through() {
    let sandbox = shimmed(AGENT, "--policy \"it's.toml\"");
    assert_eq!(sandbox.sh("agent --version; agent auth status"), "agent||--version|agent||auth|status|");
    assert_eq!(runs(&sandbox), 0);
    assert_eq!(sandbox.sh("cd /; agent -v 'a b' '' '$x'"), "agent|supervised|-v|a b||$x|");
    assert_eq!(sandbox.report()["label"], "shimmed");
    assert_eq!(column(&sandbox.json("shim list"), "active"), [true]);
    assert_eq!(sandbox.sh("loopwarden shim uninstall agent; agent"), "no shims\nagent||");
}

#[test]
fn a_shim_never_finds_itself_or_replaces_a_program() {
    let sandbox = shimmed(AGENT, "");
    sandbox.sh(
        "mkdir linked; ln -s \"$PWD/../my shims/agent\" linked; loopwarden shim install --dir second agent missing",
    );
    assert_eq!(sandbox.sh("PATH=linked:second:$PATH agent"), "agent|supervised|");
    sandbox.sh("loopwarden run -- agent");
    assert_eq!(runs(&sandbox), 2);
    assert_eq!(sandbox.sh("second/missing; echo $?"), "127");
    assert_has(text(&sandbox.loopwarden("shim install --dir ../bin agent").stderr), "exists and is not a shim");
    assert_has(text(&sandbox.loopwarden("shim uninstall --dir ../bin agent").stderr), "no shim called agent");
    for wrapper in ["exec agent", "agent; exit $?"] {
        sandbox.install("agent", &format!("#!/bin/sh\n{wrapper}"));
        assert_has(sandbox.sh("! agent 2>&1"), "leads back to its shim");
    }
}

#[test]
fn the_real_program_runs_when_we_cannot() {
    let sandbox = shimmed(AGENT, "--policy \"it's.toml\"");
    sandbox.write("it's.toml", "torn =");
    assert_has(sandbox.sh("agent 2>&1"), "runs unsupervised\nagent||");
    sandbox.sh(&format!("cp '{BINARY}' moved; ./moved shim install --dir '../my shims' agent; rm moved"));
    assert_has(sandbox.sh("agent 2>&1"), "runs unsupervised\nagent||");
}

#[test]
fn an_agent_that_calls_its_own_name_is_a_child_which_is_counted_and_swept_once() {
    let agent = format!("#!/bin/sh\nif test $1 = outer; then agent inner; true; else {CALL}; setsid sleep 600 & fi");
    let sandbox = shimmed(&agent, "--policy \"it's.toml\"");
    sandbox.sh("agent outer");
    let all = sandbox.json("ps --all");
    assert_eq!(column(&all, "mode"), ["child", "enforce"]);
    assert_eq!(column(&all, "swept").iter().map(|swept| swept.as_array().unwrap().len()).sum::<usize>(), 1);
    assert_eq!(column(&sandbox.json("report")["tasks"], "tokens"), [500]);
    assert_eq!(sandbox.serve("").metric("model_calls_total"), 1.0);
}

#[test]
fn match_blocks_choose_settings_by_directory_label_and_environment() {
    let sandbox = Sandbox::with_policy(
        "[[match]]\ndirectory = '~/shop'\nset.stall.steps = 11
        [[match]]\nlabel = 'night-*'\nset.stall.steps = 12
        [[match]]\nlabel = 'night-*'\nenv = { TEAM = 'a*' }\nset.stall.steps = 13",
    );
    for (start, options, steps) in [
        ("", "", 10),
        ("mkdir -p ~/shop/src; cd ~/shop/src;", "", 11),
        ("TEAM=b", "--label night-1", 12),
        ("TEAM=alpha", "--label night-1", 13),
        ("TEAM=alpha", "--label night-1 --set stall.steps=14", 14),
    ] {
        sandbox.sh(&format!("{start} loopwarden run {options} -- true"));
        assert_has(std::fs::read_to_string(sandbox.journal(&sandbox.report())).unwrap(), &format!("\"steps\":{steps}"));
    }
    sandbox.write("../state/policy.toml", "[[match]]\nlabel = 'never'\nset.stall.stepz = 11");
    assert_has(
        text(&sandbox.loopwarden("policy check").stderr),
        "in a [[match]]: unknown key `stall.stepz`; did you mean `stall.steps`?",
    );
}

#[test]
fn a_reused_session_name_is_a_new_task_and_restarts_are_left_to_the_orchestrator() {
    let sandbox = Sandbox::with_repository();
    let task = |start: &str| {
        sandbox.sh(&format!("{start} AO_PROJECT_ID=shop loopwarden run {OVERNIGHT} -- true"));
        sandbox.report()["task"].take()
    };
    assert_eq!(
        [task("AO_SESSION=app-1 AO_ISSUE_ID=7"), task("AO_SESSION_ID=app-1 AO_ISSUE_ID='#8'")],
        ["app-1#7", "app-1#8"]
    );
    let (made, same) =
        ("git worktree add -q -f --detach ../tree; cd ../tree; AO_SESSION=app-1", "cd ../tree; AO_SESSION=app-1");
    let first = task(made);
    assert_eq!(task(same), first);
    assert_ne!(task(&format!("rm -r ../tree; {made}")), first);
    assert_eq!(sandbox.report()["label"], json!("shop"));
    assert_has(std::fs::read_to_string(sandbox.journal(&sandbox.report())).unwrap(), "\"retries\":0");
}
