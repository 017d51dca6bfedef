//! A real CLI inside a shell script meets its usage limit.

use crate::agents::{Cli, sandbox};
use crate::provider::{Provider, Turn, shell};
use crate::support::*;

const OVERNIGHT_RUN: &str = "loopwarden run --policy overnight --set host.load=off --set quota.margin=1s";
const SCRIPT: &str = "-- sh -c 'codex exec -s danger-full-access - <../task.md'";

fn with_codex_at(provider: &Provider) -> Sandbox {
    let sandbox = sandbox();
    sandbox.write("../task.md", "begin");
    sandbox.sh(&format!(r#"printf '\nopenai_base_url = "{}/v1"' >>~/.codex/config.toml"#, provider.url));
    sandbox
}

#[test]
fn the_limit_is_named_and_holds_the_accounts_other_launches() {
    let provider = Provider::start([Turn::Limit(7200)]);
    let sandbox = with_codex_at(&provider);
    let _served = sandbox.serve("");
    // The account of a script in a file is known only once its agent is found.
    sandbox.write("../night.sh", "codex exec - <../task.md");
    sandbox.sh(&format!("! {OVERNIGHT_RUN} -- sh ../night.sh"));
    let cause = sandbox.report()["cause"]["summary"].take();
    assert_has(&cause, "the agent met its usage limit, which resets at");
    assert_has(&cause, "restart.any_command");

    let detached = format!("{OVERNIGHT_RUN} --detach");
    for launch in [format!("{detached} -- codex exec begin"), format!("{detached} {SCRIPT}")] {
        sandbox.sh(&launch);
        assert_has(&sandbox.report_when("the hold", |run| run["state"] == "queued")["state_reason"], "provider:");
    }
    let of_another_account = Provider::start([]);
    sandbox.sh(&Cli::Codex.headless(&format!("{OVERNIGHT_RUN} --"), &of_another_account));
    assert_eq!(of_another_account.calls(), 1);
}

#[test]
fn a_command_that_may_be_repeated_is_parked_and_run_again() {
    let provider = Provider::start([Turn::Limit(8), shell("echo on >after")]);
    let sandbox = with_codex_at(&provider);
    sandbox.sh(&format!("{OVERNIGHT_RUN} --detach --set restart.any_command=true {SCRIPT}"));
    sandbox.report_when("the limit", |run| run["state"] == "parked");
    let report = sandbox.json("wait last");
    assert_eq!((report["outcome"].as_str(), number(&report["attempts"])), (Some("done"), 2));
    assert_eq!(sandbox.read("after"), "on");
}
