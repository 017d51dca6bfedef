//! The table in `docs/agents.md` says of each CLI just what the shared suite shows.

use crate::support::*;
use loopwarden_probes::agents::PROFILES;

/// Each row of the table, with the test that shows it.
const ROWS: [(&str, &str); 13] = [
    ("A loop is caught", "a_loop_is_stopped_and_nothing_is_left"),
    ("Steps, tokens, last words and `scan`", "varied_work_is_left_alone_and_metered"),
    ("Several runs in one directory", "each_run_in_one_directory_finds_its_own_conversation"),
    ("Sub-agents", "a_sub_agent_is_followed"),
    ("A lost login is reported", "a_lost_login_is_told"),
    ("Shows `throttled` while it retries", "throttling_shows"),
    ("Resumed after a failed verification", "headless_it_is_resumed_and_ends_verified"),
    ("Told of a failed verification at its prompt", "its_interface_is_told_and_its_last_verdict_stands"),
    ("`send`", "messages_all_arrive"),
    ("Dialogs are answered from afar", "promise_an_answer_by_keys_reaches_only_its_own_request"),
    ("Calls are refused or held", "calls_are_refused_or_held_before_they_run"),
    ("Hints", "a_repeating_agent_gets_one_hint"),
    ("The gateway", "a_task_is_completed_and_metered_exactly"),
];

#[test]
fn the_table_of_agents_matches_the_suite() {
    let listed = std::process::Command::new(std::env::current_exe().unwrap()).arg("--list").output().unwrap();
    let listed = text(&listed.stdout);
    let clis = PROFILES.map(|profile| profile.kind);
    let row = |label: &str, cells: [String; PROFILES.len()]| format!("| {label} | {} |\n", cells.join(" | "));
    let cell = |test, cli| if listed.contains(&format!("::{test}::{cli}: test")) { "Yes" } else { "No" }.to_owned();
    let rows = ROWS.map(|(label, test)| row(label, clis.map(|cli| cell(test, cli))));
    let heading = row("Tested with the real CLI", clis.map(|cli| format!("`{cli}`")));
    let table = format!("{heading}{}|\n{}\n", "|---".repeat(clis.len() + 1), rows.concat());
    assert_has(std::fs::read_to_string(format!("{REPOSITORY}/docs/agents.md")).unwrap(), &table);
}
