//! The real CLIs without a terminal.

use crate::agents::{Cli, sandbox};
use crate::for_each_cli;
use crate::provider::{Provider, shell};
use crate::support::*;
use serde_json::json;

const STOPPING: &str = "loopwarden run --set stall.action=stop --";

for_each_cli!(a_loop_is_stopped_and_nothing_is_left);
fn a_loop_is_stopped_and_nothing_is_left(cli: Cli) {
    let sandbox = sandbox();
    let opening = shell("echo work >new.txt; setsid sleep 600 >/dev/null 2>&1 &");
    let provider = Provider::start([opening].into_iter().chain(vec![shell("sleep 0.1; ls missing"); 50]));
    let output = sandbox.script(&cli.headless(STOPPING, &provider)).output().unwrap();
    assert_eq!(output.status.code(), Some(124), "{}", text(&output.stderr));
    assert!(provider.calls() <= 25, "{} calls", provider.calls());
    sandbox.assert_nothing_left();
    let report = sandbox.report();
    assert_has(&report["cause"]["summary"], "ls missing");
    assert_eq!(sandbox.sh(&format!("git show {}:new.txt", report["checkpoint"])), "work");
}

for_each_cli!(varied_work_is_left_alone_and_metered);
fn varied_work_is_left_alone_and_metered(cli: Cli) {
    let sandbox = sandbox();
    let provider = Provider::start((1..=15).map(|part| shell(format!("seq {part} | tail -3; echo part {part} built"))));
    sandbox.sh(&cli.headless(STOPPING, &provider));
    let (report, sent) = (sandbox.report(), provider.ledger.lock().unwrap().tokens);
    assert_eq!((&report["incidents"], &report["blind_spots"]), (&json!([]), &json!([])));
    assert_eq!(column(&report["agents"], "steps"), [15]);
    assert!(report["agents"][0]["conversation"].is_string());
    assert_eq!(serde_json::from_value::<loopwarden_model::Tokens>(report["usage"].clone()).unwrap(), sent);
}
