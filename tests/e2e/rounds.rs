//! Notes, and the rounds that stand in for them.

use crate::stalls::STEPS;
use crate::support::*;

#[test]
fn notes_are_the_rounds_and_observation_stands_in_for_them() {
    let sandbox = Sandbox::with_repository();
    sandbox.run("", "loopwarden note --input 'fix login' --action 'patched it' --evidence a.log --evidence b.log --unconfirmed Safari --continue no");
    let round = sandbox.report()["rounds"][0].clone();
    let expected = serde_json::json!({ "attempt": 1, "at": round["at"], "source": "note", "input": "fix login", "action": "patched it", "evidence": ["a.log", "b.log"], "unconfirmed": ["Safari"], "continue": false });
    assert_eq!(round, expected);
    assert!(!sandbox.report()["blind_spots"].to_string().contains("skipped"));
    sandbox.run("", &format!("{STEPS} echo x >new.txt; step 'cargo test' ok"));
    let shown = sandbox.sh("loopwarden show last");
    for part in ["as observed", "the last `cargo test`", "nothing verified it", "the work ends here"] {
        assert_has(&shown, part);
    }
    assert_has(text(&sandbox.loopwarden("note hello").stderr), "only inside a run");
}

#[test]
fn each_attempt_has_a_round() {
    let sandbox = Sandbox::new();
    sandbox.run(
        "--set restart.retries=2 --set restart.backoff=10ms",
        "test $LOOPWARDEN_ATTEMPT != 2 || loopwarden note two; exit $LOOPWARDEN_ATTEMPT",
    );
    let rounds = sandbox.report()["rounds"].take();
    assert_eq!(column(&rounds, "attempt"), [1, 2, 3]);
    assert_eq!(column(&rounds, "source"), ["observed", "note", "observed"]);
}
