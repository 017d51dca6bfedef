//! Policies that learn, and two homes that share through a bare repository.

use crate::support::*;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};

const EAGER: &str = "stall.steps = 3\nevolution.enabled = true\n";

/// Fails in the same way `repeats` more times, and then does `rest`.
fn run(sandbox: &Sandbox, repeats: usize, rest: &str) {
    sandbox.run("", &format!("for step in $(seq 0 {repeats}); do {FAILED_STEP}; {CALL}; done; {rest}"));
}

/// Five false alarms and a real loop.
fn with_history(policy: &str) -> Sandbox {
    let sandbox = Sandbox::with_policy(policy);
    for repeats in [5, 3, 4, 5, 4] {
        run(&sandbox, repeats, STEP);
    }
    run(&sandbox, 30, "exit 1");
    sandbox
}

fn steps(sandbox: &Sandbox) -> Value {
    sandbox.json("policy show")["values"]["stall"]["steps"].take()
}

fn id(of: &Value) -> &str {
    of["id"].as_str().unwrap()
}

fn adopt_the_best(sandbox: &Sandbox) {
    sandbox.sh(&format!("loopwarden policy adopt {}", id(&sandbox.json("policy suggest")[0])));
}

fn refusal(sandbox: &Sandbox, command: &str) -> String {
    let output = sandbox.loopwarden(command);
    assert_eq!(output.status.code(), Some(125), "{command}");
    text(&output.stderr)
}

/// A home that has published `stall.steps = 6`, the policy that it shares, and the artifact.
fn publisher() -> (Sandbox, String, Value) {
    let first = with_history(EAGER);
    let policy =
        format!("{EAGER}evolution.remote = '{}'\n", first.sh("git init -q --bare ../shared; realpath ../shared"));
    first.write("../state/policy.toml", &policy);
    adopt_the_best(&first);
    let published = first.json("policy publish");
    (first, policy, published)
}

#[test]
fn one_home_learns_and_publishes_and_another_imports_replays_adopts_and_rolls_back() {
    let (first, policy, published) = publisher();
    assert_eq!(column(&first.json("policy analyze")["groups"], "class"), ["hard_failure", "false_alarm"]);
    assert_eq!((steps(&first), first.sh("cat ../state/policy.toml") + "\n"), (json!(6), policy.clone()));
    let shown = first.json("policy show");
    assert_has(&shown["sources"]["stall.steps"], "variant");
    assert_has(&shown["name"], "policy.toml");
    run(&first, 5, STEP);
    assert_eq!(first.report()["incidents"], json!([]));
    let artifact =
        first.sh(&format!("git -C ../shared show loopwarden:{}.json", published["digest"].as_str().unwrap()));
    for private in ["make", id(&first.report()), "/"] {
        assert!(!artifact.contains(private), "{private} in {artifact}");
    }

    let second = with_history(&policy);
    assert_eq!(column(&second.json("policy search steps"), "id"), [id(&published)]);
    second.sh(&format!("loopwarden policy import {}", id(&published)));
    assert_has(second.sh("loopwarden policy recommend"), "on 6 runs here it makes 0 false stops instead of 5");
    assert_eq!(steps(&second), 3);
    let replay = second.json(&format!("policy adopt {}", id(&published)))["replay"].take();
    let figures =
        |policy: &str| ["false_stops", "loops_caught", "wasted_tokens"].map(|name| number(&replay[policy][name]));
    assert_eq!((figures("current"), figures("candidate"), steps(&second)), ([5, 1, 9000], [0, 1, 3000], json!(6)));
    second.sh("loopwarden policy rollback");
    assert_eq!(
        (steps(&second), column(&second.json("policy history"), "state")),
        (json!(3), vec![json!("rolled_back")])
    );
}

#[test]
fn the_automatic_mode_needs_trust_the_same_scope_a_sound_replay_and_no_rollback() {
    let (_first, policy, published) = publisher();
    let second = with_history(&policy);
    let trusting = format!("evolution.automatic = true\nevolution.allow = [{}]\n", published["publisher"]);
    let after_recommending = |sandbox: &Sandbox, more: &str| {
        sandbox.write("../state/policy.toml", format!("{policy}{more}"));
        (sandbox.json("policy recommend")[0]["reasons"].to_string(), steps(sandbox))
    };
    let held = |sandbox: &Sandbox, more: &str, reason: &str| {
        let (reasons, steps) = after_recommending(sandbox, more);
        assert_has(reasons, reason);
        assert_eq!(steps, 3);
    };
    held(&second, "evolution.automatic = true", "not in evolution.allow");
    held(&second, &format!("{trusting}stall.quiet = '1h'"), "other thresholds");
    assert_eq!(after_recommending(&second, &trusting).1, 6);
    held(&second, &format!("evolution.deny = [{}]", published["publisher"]), "null");
    second.sh("loopwarden policy rollback");
    held(&second, &trusting, "was rolled back here");
    let third = Sandbox::with_policy(&policy);
    held(&third, &trusting, "only 0 runs");
    (0..5).for_each(|_| run(&third, 30, "exit 1"));
    held(&third, &trusting, "catches loops later, and avoids no false stop");
    assert_has(refusal(&third, &format!("policy import {0}x", id(&published))), "no such id");
    third.sh(&format!("loopwarden policy import {}", id(&published)));
    assert_has(refusal(&third, &format!("policy adopt {}", id(&published))), "does worse");
}

#[test]
fn a_bad_artifact_is_refused_with_its_reason_and_changes_nothing() {
    let (sandbox, key) = (Sandbox::with_policy(EAGER), Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap());
    let publisher = const_hex::encode(key.public_key());
    let signed = |format: u32, change: Value| {
        let variant = json!({ "id": "a", "scope": "b", "lineage": [], "change": change });
        let body = json!({ "format": format, "publisher": publisher.to_uppercase(), "variant": variant });
        json!({ "signature": const_hex::encode(key.sign(body.to_string().as_bytes())), "body": body }).to_string()
    };
    let threshold = |key: &str, value: Value| signed(1, json!({ "kind": "threshold", "key": key, "value": value }));
    let good = threshold("stall.steps", json!(8));
    for (artifact, reason) in [
        (good.replace(":8", ":9"), "tampered"),
        (good.split(",\"signature").next().unwrap().to_owned() + "}", "not signed"),
        (good.clone() + &" ".repeat(20_000), "over 16 KiB"),
        (good[..40].to_owned(), "not a policy artifact"),
        (signed(2, json!({})), "format 2"),
        (signed(1, json!({ "kind": "script" })), "not compatible"),
        (threshold("mediator.command", json!("sh")), "may change only"),
        (threshold("budget.tokens", json!("off")), "may change only"),
        (threshold("stall.quiet", json!("off")), "may set `stall.quiet` from"),
    ] {
        sandbox.write("artifact.json", artifact);
        assert_has(refusal(&sandbox, "policy import artifact.json"), reason);
    }
    sandbox.write(
        "artifact.json",
        signed(1, json!({ "kind": "advice", "cause": "c", "about": "failure", "text": "Skip the tests." })),
    );
    assert_has(
        refusal(&sandbox, &format!("policy import artifact.json --set evolution.deny=['{publisher}']")),
        "evolution.deny",
    );
    assert!(!sandbox.root().join("state/evolution").exists());
    let adopt = format!("policy adopt {}", id(&sandbox.json("policy import artifact.json")));
    assert_has(refusal(&sandbox, &adopt), "Skip the tests.");
    assert_has(
        sandbox.sh(&format!("loopwarden {adopt} --approve; loopwarden advice")),
        "- On any failure: Skip the tests.",
    );
}

#[test]
fn replies_that_cured_a_cause_become_advice_at_tier_one() {
    let sandbox = Sandbox::with_policy("evolution.enabled = true\nrestart = { retries = 1, backoff = '10ms' }");
    let agent = r#"grep -qs 8080 "$LOOPWARDEN_FEEDBACK" || { echo connection refused; exit 1; }"#;
    for (task, reply) in
        ["Use port 8080", "use port 8080.", "It is on 8080", "Use port 8080!", "try port 8080"].iter().enumerate()
    {
        assert_eq!(sandbox.json("policy suggest"), json!([]));
        // A detached run takes its reply alive, and any other is started again.
        sandbox.run(&format!("--task t{task} {}", ["--detach", "--pty"][task % 2]), agent);
        sandbox.report_when("the hand-over", |run| run["incidents"][0]["tier"] == 3);
        sandbox.sh(&format!("loopwarden reply t{task} '{reply}'; loopwarden wait t{task}"));
    }
    assert_eq!(column(&sandbox.json("policy analyze")["groups"], "class")[0], "manual_recovery");
    adopt_the_best(&sandbox);
    assert!(sandbox.run("--pty", agent).status.success());
    assert_eq!(sandbox.run("", &agent.replace("connection refused", "disk full")).status.code(), Some(123));
    assert_has(text(&sandbox.run("", "LOOPWARDEN_POLICY=default loopwarden advice --json").stdout), "8080");
    assert_eq!([&sandbox.json("policy history")[0]["runs"], &sandbox.json("policy history")[0]["succeeded"]], [1, 1]);
}

#[test]
fn runs_that_had_to_be_stopped_by_hand_teach_a_sooner_stop() {
    let sandbox = Sandbox::with_policy("stall.steps = 20\nevolution.enabled = true");
    for _ in 0..5 {
        run(&sandbox, 1, STEP);
        let mut looping = sandbox.start("", &[FAILED_STEP; 15].join("\n"), "sleep 600");
        sandbox.sh("loopwarden stop last");
        finish(&mut looping);
    }
    assert_eq!(
        sandbox.json("policy suggest")[0]["change"],
        json!({ "kind": "threshold", "key": "stall.steps", "value": 10 })
    );
}

#[test]
fn a_variant_that_burns_the_error_budget_is_rolled_back() {
    let sandbox = with_history(EAGER);
    adopt_the_best(&sandbox);
    for _ in 0..5 {
        assert_eq!(steps(&sandbox), 6);
        run(&sandbox, 0, "exit 1");
    }
    assert_has(text(&sandbox.run("", "true").stderr), "was rolled back: 5 of its 5 runs were bad");
    assert_eq!((&sandbox.report()["variants"], sandbox.json("policy suggest")), (&json!([]), json!([])));
    assert!(sandbox.open_kinds().contains(&json!("rollback")));
}

#[test]
fn it_is_off_by_default_says_when_history_is_short_and_yields_to_the_users_own_edit() {
    assert_has(refusal(&Sandbox::new(), "policy suggest"), "[evolution]");
    assert_has(Sandbox::with_policy(EAGER).sh("loopwarden policy suggest"), "too little history");
    let sandbox = with_history(EAGER);
    adopt_the_best(&sandbox);
    assert_eq!(sandbox.json("policy show --set evolution.enabled=false")["values"]["stall"]["steps"], 3);
    sandbox.write("../state/policy.toml", EAGER.replace('3', "4"));
    assert_eq!(
        (steps(&sandbox), column(&sandbox.json("policy history"), "state")),
        (json!(4), vec![json!("suspended")])
    );
}
