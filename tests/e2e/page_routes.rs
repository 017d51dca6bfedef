//! What the page is told, and the links that lead to it. `tests/outside/page.rs` has the page itself.

use crate::support::web::{Served, request};
use crate::support::*;
use jiff::Timestamp;
use serde_json::{Value, json};

fn get(served: &Served, route: &str) -> Value {
    let (status, answer) = served.call("GET", &format!("/api/v1/{route}"));
    assert_eq!(status, 200, "{route}: {answer}");
    answer
}

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

#[test]
fn rows_tiles_reports_and_slos_agree_on_what_failed() {
    let slos = "[[slo]]\nobjective = '50%'\n[[slo]]\nobjective = '50%'\nkind = 'rework'";
    let sandbox = Sandbox::with_policy(slos);
    sandbox.run("--task rejected --set scope.autonomy=draft", "true");
    sandbox.run("--task waiting --set scope.autonomy=draft", "true");
    sandbox.run("--task late --set run.deadline=100ms", "sleep 600");
    sandbox.run("--task parent", "loopwarden run --task child -- false; true");
    sandbox.run("--task ci", "true");
    sandbox.sh("loopwarden run --detach --task own -- sleep 600; loopwarden stop own");
    sandbox.sh("echo red | loopwarden fail ci --file -; loopwarden wait ci");
    assert_eq!(sandbox.json("slo")[1]["bad"], 1, "only the run that `fail` started is rework");
    sandbox.sh("loopwarden reject rejected");

    let served = sandbox.serve("");
    let overview = get(&served, "overview");
    let describe = |row: &Value| format!("{} {} {}", row["task"], row["status"], row["failed"]).replace('"', "");
    let mut rows: Vec<_> = overview["runs"].as_array().unwrap().iter().map(describe).collect();
    rows.sort();
    let expected = "child failed true, ci done false, ci failed later true, late stopped by policy true, \
        own stopped false, parent done false, rejected rejected true, waiting draft false";
    assert_eq!(rows.join(", "), expected);
    let lengths = [&sandbox.json("report")["died"], &get(&served, "history?outcome=error")["runs"]]
        .map(|list| json!(column(list, "task").len()));
    assert_eq!([&overview["signals"]["failed"], &sandbox.json("slo")[0]["bad"], &lengths[0], &lengths[1]], [4; 4]);
    assert_eq!(column(&overview["signals"]["intervals"], "failed")[22..], [0, 4]);
    assert_has(sandbox.sh("loopwarden ps --all | grep ' rejected '"), "a person rejected the work");
}

#[test]
fn history_is_searched_filtered_and_paged() {
    let sandbox = Sandbox::new();
    for (options, agent) in
        [("a_1 --label shop", "true"), ("aX1", "exit 3"), ("B% --label shop", "exit 4"), ("c --detach", "sleep 600")]
    {
        sandbox.run(&format!("--task {options}"), agent);
    }
    let served = sandbox.serve("");
    let tasks = |query: &str| json!(column(&get(&served, &format!("history?{query}"))["runs"], "task"));
    let second = sandbox.json("show aX1")["started_at"].take();
    let second = second.as_str().unwrap();
    for (query, expected) in [
        ("search=A_1", json!(["a_1"])),
        ("search=%25", json!(["B%"])),
        ("search=status%203", json!(["aX1"])),
        ("search=%27%20OR%201", json!([])),
        ("label=shop&outcome=failed", json!(["B%"])),
        ("outcome=live", json!(["c"])),
        (&format!("until={second}"), json!(["a_1"])),
        (&format!("since={second}&label=shop"), json!(["B%"])),
    ] {
        assert_eq!(tasks(query), expected, "{query}");
    }
    let first = get(&served, "history?limit=3");
    assert_eq!(first["labels"], json!(["default", "shop"]));
    let last = get(&served, &format!("history?limit=3&after={}", first["next"].as_str().unwrap()));
    assert_eq!((column(&last["runs"], "task"), &last["next"]), (vec![json!("a_1")], &json!(null)));
    assert_has(&served.call("GET", "/api/v1/history?since=soon").1["error"], "since");
}

#[test]
fn a_spent_budget_is_a_hold_until_its_window_passes_or_a_person_lifts_it() {
    let sandbox = Sandbox::new();
    let run = |agent: &str| sandbox.run("--set budget.fleet.calls=1 --set budget.fleet.window=3h", agent).status.code();
    let served = sandbox.serve("");
    run(CALL);
    eventually("the hold to be stored", || {
        sandbox.sh("cat ../state/fleet.json || true").contains("ceiling").then_some(())
    });
    drop(served);
    let served = sandbox.serve("");
    let hold = get(&served, "holds")[0].take();
    assert_has(&hold["summary"], "budget.fleet.calls is spent");
    assert!((178..=180).contains(&time(&hold["until"]).duration_since(Timestamp::now()).as_mins()), "{hold}");
    let lift = || served.post("/api/v1/holds/lift", &json!({ "id": hold["id"] })).0;
    assert_eq!((run("true"), lift(), lift(), run("true")), (Some(125), 200, 409, Some(0)));
}

#[test]
fn the_slos_of_earlier_runs_outlast_a_restart_of_serve() {
    let sandbox = Sandbox::new();
    sandbox.write("own.toml", "[[slo]]\nobjective = '90%'");
    sandbox.run("--policy own.toml", "false");
    let served = sandbox.serve("");
    assert_eq!(eventually("the SLO", || get(&served, "slos").get(0).cloned())["state"], "too_few_runs");
}

#[test]
fn failures_with_no_incident_are_grouped_until_dismissed() {
    let sandbox = Sandbox::new();
    for (task, agent) in [("a", "exit 3"), ("b", "exit 3"), ("c", "exit 3"), ("c", "true"), ("d", "exit 4")] {
        sandbox.run(&format!("--task {task}"), agent);
    }
    let served = sandbox.serve("");
    let groups = get(&served, "overview")["failures"].take();
    assert_eq!(
        (column(&groups, "cause").len(), column(&groups[0]["affected"], "task")),
        (1, vec![json!("b"), json!("a")])
    );
    assert_eq!(served.call("POST", "/api/v1/runs/a/dismiss").0, 200);
    assert_eq!(get(&served, "overview")["failures"], json!([]));
}

#[test]
fn promise_the_diff_and_the_screen_on_the_page_hold_no_secret() {
    let sandbox = Sandbox::with_repository();
    let agent = "echo $MY_TOKEN | tee leak.txt; until test -e ../go; do sleep 0.05; done";
    sandbox.sh(&format!("MY_TOKEN=made-up-value-0123456789 loopwarden run --detach -- sh -c '{agent}'"));
    let served = sandbox.serve("");
    let screen =
        || get(&served, "runs/last/screen")["screen"].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    assert_eq!(eventually("the screen", screen), "[redacted]");
    assert_has(&get(&served, "runs/last/diff")["diff"], "+[redacted]");
    sandbox.sh("touch ../go; loopwarden wait last");
    assert_has(&get(&served, "runs/last/diff")["diff"], "+[redacted]");
}

#[test]
fn the_qr_code_holds_the_pages_address_and_the_token() {
    let mut sandbox =
        Sandbox::with_policy("serve = { url = 'https://night.example/lw', token = { env = 'PAGE_TOKEN' } }");
    sandbox.set("PAGE_TOKEN", "made+up&token-0123456789");
    let printed = sandbox.sh("loopwarden token --qr");
    let lines: Vec<Vec<char>> = printed.lines().map(|line| line.chars().collect()).collect();
    let (side, scale) = (lines[0].len(), 4);
    let mut picture = rqrr::PreparedImage::prepare_from_bitmap(side * scale, side * scale, |x, y| {
        ['█', ['▀', '▄'][y / scale % 2]].contains(&lines[y / scale / 2][x / scale])
    });
    assert_eq!(
        picture.detect_grids()[0].decode().unwrap().1,
        "https://night.example/lw/#token=made%2Bup%26token%2D0123456789"
    );
    assert_has(text(&sandbox.loopwarden("token --qr --set serve.url=off").stderr), "set serve.url");
    assert_has(text(&sandbox.loopwarden("token --set serve.url=https://a.example/<b>").stderr), "the page's address");

    let served = sandbox.serve("");
    for (header, value, status) in [
        ("host", "night.example", 200),
        ("origin", "https://night.example", 200),
        ("origin", "https://day.example", 403),
    ] {
        let headers = [("authorization", &*served.token), (header, value)];
        assert_eq!(
            request("GET", &format!("{}/api/v1/holds", served.url), &headers, b"").unwrap().0,
            status,
            "{value}"
        );
    }
}

#[test]
fn a_run_outside_git_has_no_diff() {
    let sandbox = Sandbox::new();
    sandbox.run("", "true");
    let answer = sandbox.serve("").call("GET", "/api/v1/runs/last/diff");
    assert_eq!(answer, (409, json!({ "error": "the run was not in a git repository" })));
}
