//! `report` and `top`.

use crate::support::terminal::Terminal;
use crate::support::*;
use serde_json::json;

#[test]
fn the_report_tells_what_was_delivered_what_died_and_what_it_cost() {
    let sandbox = Sandbox::with_repository();
    sandbox.run(
        "--task login",
        &format!(
            "git switch -qc fix; commit One --allow-empty; commit Tow --allow-empty; commit Two --amend --allow-empty; {CALL}; setsid sleep 600 & until ps -o comm= $! | grep -q sleep; do :; done"
        ),
    );
    for (task, status) in [("a", 3), ("b", 3), ("c", 4)] {
        sandbox.run(&format!("--task {task}"), &format!("exit {status}"));
    }
    sandbox.run("--task draft --set scope.autonomy=draft", "touch new");
    let night = sandbox.json("report");
    assert_eq!(
        (&night["delivered"][0]["branch"], column(&night["delivered"][0]["commits"], "subject")),
        (&json!("fix"), vec![json!("One"), json!("Two")])
    );
    assert_eq!(column(&night["backlog"], "tasks"), [json!(["a", "b"]), json!(["c"])]);
    assert_eq!(
        [&night["decisions"][0]["task"], &night["swept"][0]["commands"][0], &night["tasks"][0]["task"]],
        ["draft", "sleep 600", "login"]
    );
    for format in ["text", "markdown", "html"] {
        assert_has(
            sandbox.sh(&format!("loopwarden report --format {format}")),
            "1 run delivered, 3 died and 0 live, with 1 decision to make. They cost 0.0010 USD.",
        );
    }
    for (since, delivered) in [("1h", 1), ("2020-01-01", 1), ("2020-01-01T22:00Z", 1), ("2999-01-01T08:00", 0)] {
        assert_eq!(column(&sandbox.json(&format!("report --since {since}"))["delivered"], "task").len(), delivered);
    }
    assert_eq!(sandbox.loopwarden("report --since soon").status.code(), Some(2));
}

#[test]
fn an_agents_escapes_and_markup_stay_text_in_every_view() {
    let sandbox = Sandbox::with_repository();
    let bait = "\x1b]0;owned\x07\u{9b}5m<img src=x>[a](b)|";
    sandbox.write(
        "../bait",
        format!("{}\n", json!({ "tool": bait, "input": bait, "output": bait, "failed": true })).repeat(12),
    );
    sandbox.run("--set stall.action=stop", "cat ../bait >>$LOOPWARDEN_STEPS; sleep 600");
    sandbox.command(BINARY).args(["run", "--task", "missing", "--", bait]).output().unwrap();
    let top = Terminal::running(&sandbox, &[BINARY, "top"]);
    let views = ["ps --all", "show last", "incidents", "report", "report --format markdown", "report --format html"];
    let shown = views.map(|view| sandbox.sh(&format!("loopwarden {view}")));
    for view in shown.iter().cloned().chain([top.expect("quit")]) {
        assert_has(&view, "owned");
        assert!(!["\x1b]", "\x07", "\u{9b}"].iter().any(|escape| view.contains(escape)), "{view:?}");
    }
    let outside_code: String = shown[4].lines().flat_map(|line| line.split('`').step_by(2)).collect();
    assert!(!outside_code.contains("<img") && !shown[5].contains("<img"));
}

#[test]
fn top_replies_attaches_and_stops() {
    let sandbox = Sandbox::new();
    let agent = r#"grep 'A person' "$LOOPWARDEN_FEEDBACK" >told || exit 1; echo hello-from-inside; sleep 600"#;
    sandbox.run("--detach --task login --set restart.retries=1 --set restart.backoff=10ms", agent);
    sandbox.report_when("the hand-over", |run| run["state"] == "needs_human");
    let mut top = Terminal::running(&sandbox, &[BINARY, "top"]);
    top.expect("quit");
    top.type_in("rgo onn\x7f quietly\r");
    assert_eq!(sandbox.read("told"), "A person says: go on quietly");
    top.type_in("a");
    top.expect("hello-from-inside");
    top.type_in("\x1d");
    top.expect("detached");
    top.type_in("sy");
    assert_eq!(sandbox.json("wait login")["cause"]["kind"], "requested");
    top.type_in("q");
    assert!(finish(&mut top.process).success());
}

#[test]
fn top_in_a_new_home_hides_no_run_from_later_commands() {
    let sandbox = Sandbox::new();
    let top = Terminal::running(&sandbox, &[BINARY, "top"]);
    top.expect("quit");
    sandbox.run("--task zzzz", "true");
    top.expect("zzzz");
    assert!(sandbox.root().join("state/ledger.sqlite").exists());
    sandbox.run("--task qqqq", "true");
    top.expect("qqqq");
    assert_eq!(column(&sandbox.json("ps --all"), "outcome"), ["done"; 2]);
}

#[test]
fn a_tasks_time_is_summed_before_it_is_rounded() {
    let sandbox = Sandbox::new();
    sandbox.sh("for round in 1 2 3; do loopwarden run --task t -- sleep 0.4; done");
    assert!(number(&sandbox.json("report")["tasks"][0]["seconds"]) >= 1);
}
