//! What a long history costs the daemon and the commands. Run it with `cargo bench --bench stored`.
#![allow(clippy::unwrap_used, reason = "a benchmark may panic")]

mod figures;
#[path = "../support/mod.rs"]
mod support;

use figures::{kibibytes, median_seconds, seconds};
use loopwarden_model::RunId;
use std::fs;
use support::{CALL, FAILED_STEP, STEP, Sandbox};

const LIVE: usize = 20;

fn main() {
    let sandbox = Sandbox::lasting(std::time::Duration::from_hours(1));
    let kinds = ["'success'", "'rework'", "'handover'", "'latency'\nwithin = '1h'"];
    sandbox
        .write("../state/policy.toml", kinds.map(|kind| format!("[[slo]]\nobjective = 0.8\nkind = {kind}\n")).concat());
    let work = [CALL, STEP, CALL, FAILED_STEP].repeat(10).join("\n");
    let journals = ["exit 0", "exit 0", "exit 1"].map(|ending| {
        sandbox.run("--task TASK --label LABEL --set stall.steps=99", &format!("{work}\n{ending}"));
        let report = sandbox.report();
        fs::read_to_string(sandbox.journal(&report)).unwrap().replace(report["id"].as_str().unwrap(), "RUN_ID")
    });
    for _ in 0..LIVE {
        sandbox.run("--detach", &format!("{CALL}; {STEP}; sleep 3600"));
    }
    println!(
        "{:>6} {:>10} {:>12} {:>7} {:>8} {:>9} {:>12} {:>7} {:>9}",
        "runs", "intake, s", "/metrics, ms", "ps, ms", "slo, ms", "page, ms", "history, ms", "series", "peak, MiB"
    );
    for stored in [0..100, 100..10_000, 10_000..100_000] {
        // Copies of real journals, each with a task and a label of its own.
        for number in stored.clone() {
            let id = RunId::from_random(fastrand::u64(..));
            let own = |mark: &str| format!("{}-{number}", mark.to_lowercase());
            let journal = journals[number % 3]
                .replace("RUN_ID", id.as_str())
                .replace("TASK", &own("TASK"))
                .replace("LABEL", &own("LABEL"));
            sandbox.write(&format!("../state/runs/{id}/journal.jsonl"), journal);
            sandbox.write(&format!("../state/ended/{id}"), "");
        }
        let intake = seconds(|| drop(sandbox.loopwarden("ps")));
        let served = sandbox.serve("");
        let series = served.metrics().lines().filter(|line| !line.starts_with('#')).count();
        let scrape = 1000.0 * median_seconds(31, || drop(served.metrics()));
        let [ps, slo] = ["ps", "slo"]
            .map(|command| 1000.0 * median_seconds(31, || assert!(sandbox.loopwarden(command).status.success())));
        let page = 1000.0 * median_seconds(5, || assert_eq!(served.call("GET", "/api/v1/overview").0, 200));
        // The slowest of these counts. A search that finds nothing has to go through every run.
        let queries = [
            "",
            "search=nothing+has+this",
            "label=label-0",
            "outcome=error",
            "outcome=lost",
            "outcome=error&search=task-2+",
        ];
        let search =
            |query| median_seconds(5, || assert_eq!(served.call("GET", &format!("/api/v1/history?{query}")).0, 200));
        let history = 1000.0 * queries.map(search).into_iter().fold(0.0, f64::max);
        let peak = kibibytes(format!("/proc/{}/status", served.process.id()), "VmHWM:") / 1024.0;
        println!(
            "{:>6} {intake:>10.1} {scrape:>12.1} {ps:>7.1} {slo:>8.1} {page:>9.0} {history:>12.0} {series:>7} {peak:>9.1}",
            stored.end
        );
    }
    for command in ["report", "report --json", "prune --set retention.age=1ms"] {
        let measured = sandbox.sh(&format!("/usr/bin/time -f '%e s, %M KiB' loopwarden {command} 2>&1 >/dev/null"));
        println!("{command}: {measured}");
    }
    assert_eq!(sandbox.json("ps --all").as_array().unwrap().len(), LIVE);
}
