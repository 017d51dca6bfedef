//! Our own files may be torn, corrupt or dated by a wrong clock; runs are still closed, found and reported.

use crate::support::web::*;
use crate::support::*;
use serde_json::{Value, json};
use std::fs;

fn with_pager(pager: &Receiver) -> Sandbox {
    let mut sandbox = Sandbox::with_policy("[[notify]]\nkind = 'webhook'\nurl = { env = 'PAGER_URL' }");
    sandbox.set("PAGER_URL", &pager.url);
    sandbox
}

fn ledger(sandbox: &Sandbox) -> rusqlite::Connection {
    rusqlite::Connection::open(sandbox.root().join("state/ledger.sqlite")).unwrap()
}

/// Returns the journal of a run that the ledger has seen alive.
fn lose_run(sandbox: &Sandbox) -> std::path::PathBuf {
    let mut run = sandbox.start("--task t", "", "exec sleep 600");
    let journal = sandbox.journal(&sandbox.report());
    sandbox.power_off();
    finish(&mut run);
    journal
}

fn pages_about(pager: &Receiver, task: &str) -> usize {
    pager.accepted().iter().filter(|page| page.json()["run"]["task"] == task).count()
}

#[track_caller]
fn wait_for_page(sandbox: &Sandbox, pager: &Receiver, task: &str) {
    eventually("the page", || (pages_about(pager, task) > 0).then_some(()));
    eventually("the receipt", || (sandbox.json("notify outbox") == json!([])).then_some(()));
}

fn doctor(sandbox: &Sandbox, name: &str) -> Value {
    sandbox.json("doctor").as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()["status"].clone()
}

#[test]
fn a_torn_last_record_closes_the_run_with_its_own_outcome() {
    for tear in
        ["truncate -s -1 $j", "truncate -s -20 $j", "truncate -s -20 $j; truncate -s +4096 $j", "sed -i '$d' $j"]
    {
        for markers in [":", "rm ended/*", "mv ended/* live"] {
            let sandbox = Sandbox::new();
            sandbox.run("--task t", "exit 3");
            sandbox.sh(&format!("cd ../state; j=$(echo runs/*/journal.jsonl); {tear}; {markers}"));
            assert_eq!(sandbox.json("ps"), json!([]), "{tear}; {markers}");
            assert_eq!(sandbox.json("stop t")["outcome"], "failed", "{tear}; {markers}");
            assert_eq!(sandbox.loopwarden("wait t").status.code(), Some(3));
        }
    }
}

#[test]
fn a_run_is_reported_lost_even_if_the_ledger_had_read_what_the_power_cut_took() {
    let cuts: [fn(&mut Vec<u8>, usize); 3] = [
        |journal, opening| journal.truncate(opening),
        |journal, opening| journal[opening + 9..].fill(0),
        |journal, _| journal.truncate(journal.len() - 30),
    ];
    for cut in cuts {
        let sandbox = Sandbox::new();
        let journal = lose_run(&sandbox);
        let mut bytes = fs::read(&journal).unwrap();
        let opening = bytes.iter().position(|byte| *byte == b'\n').unwrap() + 1;
        cut(&mut bytes, opening);
        fs::write(journal, bytes).unwrap();
        assert_eq!(sandbox.report()["outcome"], "lost");
        assert_eq!(sandbox.open_kinds(), ["supervisor"]);
    }
}

#[test]
fn an_incident_that_was_decided_and_not_written_is_still_opened() {
    let sandbox = Sandbox::new();
    let journal = lose_run(&sandbox);
    sandbox.report();
    let tear = format!("sed -i '/run_lost/q' {}", journal.display());
    sandbox.sh(&format!("{tear}; rm ../state/ledger.sqlite"));
    assert_eq!(sandbox.open_kinds(), ["supervisor"]);
    assert_eq!(sandbox.report()["outcome"], "lost");
}

#[test]
fn a_run_whose_first_record_is_gone_is_reported_once_and_not_listed_as_live() {
    for remains in [&b""[..], b"{\"seq\":1,\"at", &[0; 4096]] {
        let sandbox = Sandbox::new();
        fs::write(lose_run(&sandbox), remains).unwrap();
        assert_has(text(&sandbox.loopwarden("ps").stderr), "was lost with the start of its journal");
        assert_eq!(sandbox.sh("loopwarden ps --json 2>&1"), "[]");
        assert_eq!(sandbox.open_kinds(), ["supervisor"]);
        assert_eq!(doctor(&sandbox, "leftovers"), "ok");
    }
}

fn overwrite_root_page(sandbox: &Sandbox, name: &str) {
    let query = "SELECT rootpage FROM sqlite_schema WHERE name = ?";
    let page: u32 = ledger(sandbox).query_row(query, [name], |row| row.get(0)).unwrap();
    sandbox.sh(&format!("yes | head -c 4096 | dd of=../state/ledger.sqlite bs=4096 seek={} conv=notrunc", page - 1));
}

/// The failed run's task is `old`.
fn powered_off_after_an_acknowledged_failure(pager: &Receiver) -> Sandbox {
    let sandbox = with_pager(pager);
    sandbox.run("--task old", "exit 1");
    wait_for_page(&sandbox, pager, "old");
    sandbox.sh("loopwarden ack old");
    sandbox.power_off();
    sandbox
}

#[test]
fn a_corrupt_ledger_is_set_aside_and_rebuilt_and_pages_go_out() {
    type Damage = fn(&Sandbox);
    // With whether the acknowledgement survives. The page is repeated only if the outbox is lost too.
    let damages: [(Damage, bool); 8] = [
        (|sandbox| sandbox.write("../state/ledger.sqlite", "not a database, by any means"), false),
        (|sandbox| drop(sandbox.sh("truncate -s 10000 ../state/ledger.sqlite")), false),
        (|sandbox| overwrite_root_page(sandbox, "incidents"), false),
        (|sandbox| overwrite_root_page(sandbox, "outbox"), true),
        (|sandbox| overwrite_root_page(sandbox, "runs_by_task"), true),
        (|sandbox| ledger(sandbox).execute_batch("DROP TABLE outbox").unwrap(), true),
        (|sandbox| ledger(sandbox).execute_batch("PRAGMA user_version = 0").unwrap(), true),
        (|sandbox| ledger(sandbox).execute_batch("UPDATE runs SET report = '{\"id'").unwrap(), true),
    ];
    for (number, (damage, remembers)) in damages.into_iter().enumerate() {
        let pager = Receiver::start();
        let sandbox = powered_off_after_an_acknowledged_failure(&pager);
        damage(&sandbox);
        assert_eq!(doctor(&sandbox, "ledger"), "problem", "{number}");
        assert_has(sandbox.sh("loopwarden show old 2>&1"), "was set aside");
        assert_eq!(doctor(&sandbox, "ledger"), "warning", "{number}");
        assert_eq!(sandbox.open_kinds().contains(&json!("failure")), !remembers, "{number}");
        sandbox.run("--task new", "exit 1");
        wait_for_page(&sandbox, &pager, "new");
        assert_eq!(pages_about(&pager, "old"), if number < 2 { 2 } else { 1 }, "{number}");
        assert_eq!(sandbox.sh("find ../state/ledger* -perm /077"), "");
    }
}

#[test]
fn a_large_ledger_is_rebuilt_once_a_query_fails() {
    for (index, needs_a_second_try) in [("waiting_messages", false), ("runs_by_task", true)] {
        let sandbox = Sandbox::new();
        sandbox.run("--task t", "true");
        sandbox.report();
        ledger(&sandbox).execute_batch("INSERT INTO memos VALUES ('padding', json_quote(hex(zeroblob(1e6))))").unwrap();
        overwrite_root_page(&sandbox, index);
        let first = sandbox.loopwarden("show t");
        assert_has(text(&first.stderr), "was set aside");
        assert_eq!(first.status.success(), !needs_a_second_try, "{index}");
        assert_eq!(sandbox.json("show t")["outcome"], "done");
    }
}

#[test]
fn a_running_daemon_rebuilds_a_corrupt_ledger_and_says_so() {
    for damage in ["yes | head -c 100000 | dd of=$l conv=notrunc", "echo garbage >$l"] {
        let pager = Receiver::start();
        let sandbox = with_pager(&pager);
        let served = sandbox.serve("");
        eventually("readiness", || get(&format!("{}/readyz", served.url)));
        // The lock keeps the daemon from seeing the damage half done: an empty file counts as a deleted one.
        let lock = ledger(&sandbox);
        lock.execute_batch("BEGIN EXCLUSIVE").unwrap();
        sandbox.sh(&format!("l=../state/ledger.sqlite; {damage}"));
        drop(lock);
        sandbox.run("--task new", "exit 1");
        let is_said = || pager.accepted().iter().any(|page| text(&page.body).contains("the ledger was corrupt"));
        eventually("both pages", || (is_said() && pages_about(&pager, "new") == 1).then_some(()));
        eventually("readiness", || get(&format!("{}/readyz", served.url)));
    }
}

#[test]
fn a_repair_that_was_cut_short_is_finished_by_the_next_command_or_daemon() {
    for is_daemon in [false, true] {
        let pager = Receiver::start();
        let sandbox = powered_off_after_an_acknowledged_failure(&pager);
        sandbox.sh("cd ../state; mv ledger.sqlite ledger.sqlite.corrupt; printf 'a torn page' >ledger.repair");
        let _served = is_daemon.then(|| sandbox.serve(""));
        if !is_daemon {
            sandbox.sh("loopwarden ps");
        }
        eventually("the repair", || (!sandbox.root().join("state/ledger.repair").exists()).then_some(()));
        assert_has(sandbox.sh("loopwarden incidents --json"), "the ledger was corrupt (a torn page)");
        assert_eq!(sandbox.open_kinds(), ["supervisor"], "the acknowledgement is kept");
    }
}

#[test]
fn a_corrupt_fleet_file_is_set_aside_and_reported() {
    let sandbox = Sandbox::new();
    sandbox.write("../state/fleet.json", "{\"breakers\":");
    assert_eq!(doctor(&sandbox, "fleet"), "problem");
    assert_has(text(&sandbox.loopwarden("breakers").stderr), "is corrupt");
    let _served = sandbox.serve("");
    assert_has(sandbox.sh("loopwarden incidents --json"), "fleet.json.corrupt");
    assert_eq!(sandbox.json("breakers"), json!([]));
}

#[test]
fn after_a_reboot_any_command_gets_the_lost_runs_page_sent() {
    for command in ["ps", "breakers", "notify outbox", "run --set notify=[] -- true"] {
        let pager = Receiver::start();
        let sandbox = with_pager(&pager);
        lose_run(&sandbox);
        assert!(sandbox.loopwarden(command).status.success(), "{command}");
        assert_eq!(pager.first().json()["run"]["outcome"], "lost", "{command}");
    }
}

#[test]
fn the_outbox_lists_a_page_until_it_arrives_through_reboots_and_clock_steps() {
    for hours in [-48_i64, 48] {
        let pager = Receiver::start();
        pager.answer(|_| Some(503));
        let sandbox = with_pager(&pager);
        lose_run(&sandbox);
        assert_has(sandbox.sh("unset PAGER_URL; loopwarden notify outbox"), "waiting");
        eventually("a try", || sandbox.json("notify outbox")[0]["tries"].as_u64().filter(|tries| *tries > 0));
        sandbox.power_off();
        let step = "UPDATE outbox SET at = at + ?1, due = due + ?1";
        ledger(&sandbox).execute(step, [hours * 3_600_000_000]).unwrap();
        let tries = pager.requests().len();
        sandbox.sh("loopwarden ps");
        eventually("another try", || (pager.requests().len() > tries).then_some(()));
        pager.answer(|_| Some(200));
        wait_for_page(&sandbox, &pager, "t");
    }
}

#[test]
fn the_outbox_lists_what_waits_for_serve() {
    let (sandbox, pager) = (Sandbox::new(), Receiver::start());
    sandbox.write("serve.toml", format!("[[notify]]\nkind = 'webhook'\nurl = '{}'", pager.url));
    let served = sandbox.serve("--policy serve.toml");
    sandbox.run("--task first", "exit 1");
    wait_for_page(&sandbox, &pager, "first");
    lose_run(&sandbox);
    drop(served);
    assert_eq!(column(&sandbox.json("notify outbox"), "notifier"), ["serve"]);
    assert_eq!(sandbox.daemons_on_demand(), [0; 0]);
    let _served = sandbox.serve("--policy serve.toml");
    wait_for_page(&sandbox, &pager, "t");
}

/// Dates all that has been stored a century ahead, which is how it looks once the clock has stepped back.
fn step_clock_back(sandbox: &Sandbox) {
    let journals = r#"s/"at":"20/"at":"21/; s/"start_order":1/"start_order":5/"#;
    sandbox.sh(&format!("cd ../state; sed -i '{journals}' runs/*/journal.jsonl; find . -name last-start -exec sed -i s/^00001/00005/ {{}} +"));
}

#[test]
fn a_name_means_the_newest_run_after_the_clock_steps_back() {
    let sandbox = Sandbox::new();
    sandbox.run("--task t --set run.deadline=100ms", "exec sleep 600");
    step_clock_back(&sandbox);
    assert_eq!(sandbox.open_kinds().len(), 1);
    sandbox.run("--task t", "true");
    sandbox.run("--task t", "exit 3");
    for _ in 0..2 {
        assert_eq!(["t", "last"].map(|name| sandbox.loopwarden(&format!("wait {name}")).status.code()), [Some(3); 2]);
        assert_eq!(sandbox.open_kinds(), [""; 0]);
        sandbox.sh("rm ../state/ledger.sqlite");
    }
    let runs = sandbox.json("ps --all");
    let path = format!("/api/v1/runs?all=true&before={}", runs[0]["started_at"].as_str().unwrap());
    assert_eq!(column(&sandbox.serve("").call("GET", &path).1, "id"), column(&runs, "id")[1..]);
}

#[test]
fn a_page_is_not_held_until_the_clock_catches_up() {
    let pager = Receiver::start();
    let sandbox = with_pager(&pager);
    lose_run(&sandbox);
    sandbox.loopwarden("run --set notify=[] -- true");
    sandbox.power_off();
    step_clock_back(&sandbox);
    let sent = pages_about(&pager, "t");
    sandbox.sh("rm ../state/ledger.sqlite*; loopwarden ps");
    eventually("the page", || (pages_about(&pager, "t") > sent).then_some(()));
}
