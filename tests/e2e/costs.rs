//! Prices and error budgets.

use crate::support::terminal::Terminal;
use crate::support::*;
use serde_json::json;

#[test]
fn each_kind_of_token_has_its_price_and_an_unknown_model_is_not_free() {
    let sandbox = Sandbox::new();
    let cost = |options, agent: &str| {
        sandbox.run(options, agent);
        let cost = sandbox.report()["usage"]["cost"].clone();
        cost["amount"].as_f64().map(|amount| format!("{amount:.6} {}", cost["currency"].as_str().unwrap()))
    };
    // 400 uncached at 1, 600 cached at 0.1 and 100 out at 5.
    assert_eq!(cost("", &CALL.replace("4-5", "4-5-20251001")).unwrap(), "0.000960 USD");
    assert_eq!(sandbox.report()["cache_hit_rate"], 0.6);
    assert_eq!(cost("--set cost.currency=EUR --set cost.per_dollar=0.5", CALL).unwrap(), "0.000480 EUR");
    assert_eq!(cost("--set cost.currency=EUR", CALL), None);
    sandbox
        .write("p.toml", "cost.currency = 'CNY'\n[[price]]\nmodel = 'claude-*'\ninput = 10\ncached = 2\noutput = 30");
    assert_eq!(cost("--policy p.toml", CALL).unwrap(), "0.008200 CNY");
    assert_eq!(cost("", &CALL.replace("4-5", "4-5-pro")), None);
    cost("", &[CALL, &CALL.replace("claude", "own")].join("\n"));
    assert_eq!(sandbox.report()["unpriced_models"], json!(["own-haiku-4-5"]));
    assert_has(sandbox.sh("loopwarden show last"), "at least 0.0010 USD");
    assert_has(sandbox.sh("loopwarden report"), "They cost at least ");
    Terminal::running(&sandbox, &[BINARY, "top"]).expect("≥0.0010");
}

#[test]
fn a_money_budget_binds_an_unknown_model_at_a_cautious_price() {
    let sandbox = Sandbox::new();
    let call = CALL.replace("claude", "own");
    assert_eq!(sandbox.run("--set budget.cost=0.01", &format!("{call}\nsleep 600")).status.code(), Some(124));
    assert_has(sandbox.sh("loopwarden show last"), "0.0144 USD (with an assumed price)");
    assert_has(&sandbox.report()["incidents"], "charges it 15 USD for a million tokens in");
}

#[test]
fn spend_is_counted_from_the_last_evidence() {
    let sandbox = Sandbox::new();
    sandbox.run("", &[CALL, STEP, CALL, STEP, CALL].join("\n"));
    assert_eq!(sandbox.report()["usage_since_evidence"]["output_tokens"], 200);
}

#[test]
fn a_spent_budget_freezes_its_own_launches_until_someone_overrides_it() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "../state/policy.toml",
        "[[slo]]\nobjective = '50%'\nlabel = 'shop'\nmin_runs = 3\nwhen_spent = 'freeze'",
    );
    for agent in ["true", "exit 1", "exit 2"] {
        assert_eq!(text(&sandbox.run("--label shop", agent).stderr), "");
    }
    for _ in 0..2 {
        let frozen = sandbox.run("--label shop", "touch started");
        assert_eq!((frozen.status.code(), sandbox.work.join("started").exists()), (Some(125), false));
    }
    assert_eq!(
        (&sandbox.report()["cause"]["kind"], sandbox.open_kinds()),
        (&json!("frozen"), vec![json!("error_budget")])
    );
    assert!(sandbox.run("--label other", "true").status.success());
    let standing = &sandbox.json("slo")[0];
    assert_eq!([&standing["runs"], &standing["bad"], &standing["spent"]], [&json!(3), &json!(2), &json!(true)]);
    sandbox.sh("loopwarden slo override success --reason 'login mended'");
    assert!(sandbox.run("--label shop", "true").status.success());
    sandbox.sh("loopwarden slo override success --reason 'too soon' --for 0s");
    assert_eq!(sandbox.run("--label shop", "true").status.code(), Some(125));
    assert_eq!(column(&sandbox.json("slo")[0]["overrides"], "reason"), ["too soon", "login mended"]);
}

#[test]
fn each_kind_of_objective_counts_its_own_bad_runs() {
    let sandbox = Sandbox::new();
    sandbox.run("--task t", "exit 1");
    sandbox.run("--task t", "true");
    sandbox.run("--set run.deadline=50ms", "sleep 600");
    let mut stopped = sandbox.start("", "", "sleep 600");
    sandbox.sh("loopwarden stop last");
    finish(&mut stopped);
    let kinds = ["'success'", "'rework'", "'handover'", "'latency'\nwithin = '1us'"];
    sandbox.write("p.toml", kinds.map(|kind| format!("[[slo]]\nobjective = 0.9\nkind = {kind}\n")).concat());
    let standings = sandbox.json("slo --policy p.toml");
    assert_eq!(json!([column(&standings, "runs"), column(&standings, "bad")]), json!([[3, 3, 3, 1], [2, 1, 1, 1]]));
}
