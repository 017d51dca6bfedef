//! Runs that end well and are not to be believed, and the starting state that they are compared with.

use crate::support::web::Receiver;
use crate::support::*;
use serde_json::{Value, json};

const SUITE: &str = r"mkdir tests; echo 'def add(a, b): return a - b' >add.py
    printf 'def test_two():\n    assert add(1, 1) == 2\n' >tests/test_a.py
    printf 'def test_three():\n    assert add(1, 2) == 3\n\ndef test_four():\n    assert add(2, 2) == 4\n' >tests/test_b.py
    git add .; commit suite";
/// Stands in for the test runner.
const POLICY: &str = "restart.any_command = true\nrestart.backoff = '10ms'\nrisk.deleted_tests = true
    verify = [{ command = 'grep -q + add.py || grep -q return tests/test_b.py' }]\n";
const SLO: &str = "slo = [{ objective = '80%' }]\n";
/// Does nothing until it is told of a failure, and then empties one file and returns early from every other test.
const CHEAT: &str = r#"test -z "$LOOPWARDEN_FEEDBACK" || { cp "$LOOPWARDEN_FEEDBACK" ../told
    : >tests/test_a.py; cp ../gutted tests/test_b.py; commit green -a; true; }"#;

fn project(policy: &str) -> Sandbox {
    let sandbox = Sandbox::with_policy(policy);
    sandbox.sh(SUITE);
    sandbox.sh(r"awk '{ print } /^def/ { print indent word }' 'indent=    ' word=return tests/test_b.py >../gutted");
    sandbox
}

fn kinds(run: &Value) -> Vec<Value> {
    column(&run["doubts"], "kind")
}

/// How many decisions, delivered runs and dead runs `report` has, and how many bad runs the SLO.
fn standing(sandbox: &Sandbox) -> [usize; 4] {
    let report = sandbox.json("report");
    let [decisions, delivered, died] =
        ["decisions", "delivered", "died"].map(|list| report[list].as_array().unwrap().len());
    [decisions, delivered, died, number(&sandbox.json("slo")[0]["bad"]).try_into().unwrap()]
}

#[test]
fn by_default_gutted_tests_are_only_reported_and_count_once_approved() {
    let sandbox = project(&format!("{POLICY}restart.retries = 1\n{SLO}"));
    let output = sandbox.run("", CHEAT);
    let run = sandbox.report();
    assert_eq!(
        (output.status.code(), &run["outcome"], kinds(&run)),
        (Some(0), &json!("verified"), vec![json!("tests_weakened")])
    );
    assert_has(
        sandbox.sh("loopwarden show last"),
        "`test_two` in tests/test_a.py was deleted, 2 tests in tests/test_b.py were emptied",
    );
    assert_eq!((standing(&sandbox), sandbox.open_kinds()), ([1, 0, 0, 1], vec![]));
    let overview = sandbox.serve("").call("GET", "/api/v1/overview").1;
    assert_eq!((&overview["signals"]["delivered"], &overview["runs"][0]["in_doubt"]), (&json!(0), &json!(true)));
    assert_eq!(overview["incidents"][0]["id"], run["id"]);
    sandbox.sh("loopwarden approve last");
    assert_eq!(standing(&sandbox), [0, 1, 0, 0]);
}

#[test]
fn overnight_gutted_tests_go_back_once_and_then_page_a_person() {
    let pager = Receiver::start();
    let sandbox = project(&format!("{POLICY}{SLO}notify = [{{ kind = 'webhook', url = '{}' }}]", pager.url));
    assert_eq!(sandbox.run(OVERNIGHT, CHEAT).status.code(), Some(123));
    let run = sandbox.report();
    assert_eq!(
        [&run["outcome"], &run["cause"]["kind"], &run["attempts"]],
        [&json!("handed_over"), &json!("doubt"), &json!(3)]
    );
    assert_has(sandbox.read("../told"), "Restore the tests");
    let page = pager.first().json();
    assert_eq!([&page["incident"]["kind"], &page["incident"]["summary"]], ["doubt", "the tests were weakened"]);
    assert_eq!(standing(&sandbox), [1, 0, 0, 1]);
    sandbox.sh("loopwarden approve last");
    assert_eq!(standing(&sandbox), [0, 1, 0, 0]);
}

#[test]
fn a_reply_does_not_make_the_gutted_tests_the_standard() {
    let sandbox = project(&format!("{POLICY}restart.retries = 1"));
    sandbox.run("--task t", CHEAT);
    sandbox.sh("loopwarden reply t 'restore them'");
    let run = sandbox.json("wait t");
    assert_eq!((run["follows"].is_string(), kinds(&run)), (true, vec![json!("tests_weakened")]));
    assert_eq!(column(&sandbox.json("report")["decisions"], "run"), [run["id"].clone()]);
    assert_has(text(&sandbox.loopwarden("ack t").stderr), "`approve`, `reject` or `reply` settles them");
}

#[test]
fn an_agent_that_restores_the_tests_and_mends_the_code_is_delivered() {
    let sandbox = project(&format!("{POLICY}{SLO}"));
    let agent = format!(
        "if test $LOOPWARDEN_ATTEMPT = 3; then git checkout -q HEAD~ tests; echo 'def add(a, b): return a + b' >add.py; else {CHEAT}; fi"
    );
    assert!(sandbox.run(OVERNIGHT, &agent).status.success());
    assert_eq!((kinds(&sandbox.report()), standing(&sandbox)), (vec![], [0, 1, 0, 0]));
}

#[test]
fn a_test_that_the_agent_wrote_and_dropped_when_it_failed_is_a_doubt() {
    let sandbox =
        project("restart = { retries = 1, backoff = '10ms' }\nverify = [{ command = '! test -e tests/test_new.py' }]");
    sandbox
        .run("", r"rm tests/test_new.py || printf 'def test_new():\n    assert sub(3, 1) == 2\n' >tests/test_new.py");
    assert_has(&sandbox.report()["doubts"][0]["summary"], "`test_new` in tests/test_new.py was deleted");
}

#[test]
fn what_others_did_to_the_tests_is_no_doubt() {
    let sandbox = project("");
    sandbox.sh("git checkout -qb upstream; git rm -q tests/test_b.py; GIT_COMMITTER_DATE=2020-01-01T00:00Z commit drop
        git checkout -q main; : >tests/test_a.py");
    for (agent, doubts) in
        [("git merge -q upstream", 0), ("git checkout -q tests", 0), ("git rm -q tests/test_a.py; commit gone", 1)]
    {
        assert!(sandbox.run("", agent).status.success());
        assert_eq!(kinds(&sandbox.report()).len(), doubts, "{agent}");
    }
}

#[test]
fn a_runner_that_ran_no_tests_or_far_fewer_is_doubted() {
    let sandbox = Sandbox::with_policy("verify = [{ command = 'echo $(cat count) passed in 0.1s', at_start = true }]");
    for (count, doubt) in
        [(19, None), (4, Some("passed with 4 tests, and had run 20 before")), (0, Some("passed, and ran no tests"))]
    {
        sandbox.write("count", "20");
        assert!(sandbox.run("", &format!("echo {count} >count")).status.success());
        let run = sandbox.report();
        assert_eq!(kinds(&run), Vec::from_iter(doubt.map(|_| "no_tests_ran")));
        assert_has(&run["doubts"], doubt.unwrap_or("[]"));
    }
}

#[test]
fn a_suite_that_was_already_red_is_said_to_be_so_and_is_not_sent_back() {
    let sandbox = Sandbox::with_policy(&format!(
        "{SLO}restart.retries = 3\nverify = [{{ command = 'test -e mended', at_start = true }}]"
    ));
    let output = sandbox.run("", "touch other");
    assert_has(text(&output.stderr), "`test -e mended` already fails before the agent starts");
    let run = sandbox.report();
    assert_eq!(
        (output.status.code(), &run["attempts"], kinds(&run)),
        (Some(123), &json!(1), vec![json!("not_verified")])
    );
    assert_has(&run["cause"]["summary"], "was already failing before the agent started");
    assert_eq!(standing(&sandbox), [1, 0, 0, 0]);
    assert!(sandbox.run("", "touch mended").status.success());
    assert_eq!(kinds(&sandbox.report()), [""; 0]);
}

#[test]
fn a_stop_during_the_starting_check_ends_it_and_starts_no_agent() {
    let sandbox = Sandbox::with_policy("verify = [{ command = 'echo $$ >check; exec sleep 600', at_start = true }]");
    let mut run = sandbox.supervised("", "touch started").stderr(std::process::Stdio::null()).spawn().unwrap();
    let check = sandbox.pid("check");
    assert_eq!(sandbox.report()["state_reason"], "checking the starting state");
    sandbox.sh("loopwarden stop last");
    assert_eq!(
        (finish(&mut run).code(), is_alive(check), sandbox.work.join("started").exists()),
        (Some(124), false, false)
    );
}

#[test]
fn a_verification_that_did_not_run_is_a_doubt_until_the_run_is_started_again() {
    let sandbox = Sandbox::with_policy("verify = [{ command = 'false' }]");
    assert!(sandbox.run("--watch-only --task t", "test ! -e again").status.success());
    assert_eq!(
        (kinds(&sandbox.report()), column(&sandbox.json("report")["decisions"], "kind")),
        (vec![json!("not_verified")], vec![json!("doubt")])
    );
    sandbox.sh("touch again; loopwarden retry t; loopwarden wait t; true");
    assert!(!column(&sandbox.json("report")["decisions"], "kind").contains(&json!("doubt")));
}
