//! Many live runs, one long run, and a soak. Run them with `cargo bench --bench scale`, or one with `-- live`, `steps` or `soak`.
#![allow(clippy::unwrap_used, clippy::cast_precision_loss, reason = "a benchmark may panic, and prints three digits")]

mod figures;
#[path = "../support/mod.rs"]
mod support;

use figures::{cpu_seconds, first_number, kibibytes, median_seconds, pss_mib};
use loopwarden_probes::processes::Entry;
use std::thread::sleep;
use std::time::{Duration, Instant};
use support::web::Receiver;
use support::{CALL, STEP, Sandbox, eventually, number};

const WATCHED_FOR: Duration = Duration::from_secs(20);
/// Turns numbers into steps that are all new.
const AS_STEPS: &str =
    r#"tr 0-9 g-p | sed 's/.*/{"tool":"edit","input":"file &","output":"wrote &"}/' >>$LOOPWARDEN_STEPS"#;

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::lasting(Duration::from_hours(1));
    sandbox.sh(Sandbox::FIRST_COMMIT);
    sandbox
}

fn supervisors(sandbox: &Sandbox) -> Vec<Entry> {
    sandbox
        .processes()
        .into_iter()
        .filter(|entry| entry.executable().is_some_and(|path| path.ends_with("loopwarden")))
        .collect()
}

fn descriptors(process: &Entry) -> usize {
    process.descriptors().count()
}

fn disk_mib(sandbox: &Sandbox, folder: &str) -> f64 {
    first_number(&sandbox.sh(&format!("du -sk ../state/{folder} 2>&-; true"))) / 1024.0
}

fn live() {
    let sandbox = sandbox();
    let (served, mut started) = (sandbox.serve(""), 0);
    let agent = format!("while :; do {CALL}; date +%N | {AS_STEPS}; sleep 10; done");
    println!("live runs | ps, ms | /metrics, ms | PSS, MiB | CPU, % of a core");
    for runs in [30, 300, 1000] {
        (started..runs).for_each(|_| assert!(sandbox.run("--detach", &agent).status.success()));
        started = runs;
        // A new run is watched closely for its first seconds.
        sleep(WATCHED_FOR);
        let all = supervisors(&sandbox);
        let sum = |measure: fn(&Entry) -> f64| all.iter().map(measure).sum::<f64>();
        let before = sum(cpu_seconds);
        sleep(WATCHED_FOR);
        let cpu = 100.0 * (sum(cpu_seconds) - before) / WATCHED_FOR.as_secs_f64();
        assert_eq!(sandbox.json("ps").as_array().unwrap().len(), runs);
        let ps = 1000.0 * median_seconds(31, || drop(sandbox.loopwarden("ps")));
        let scrape = 1000.0 * median_seconds(31, || drop(served.metrics()));
        println!("{runs} | {ps:.1} | {scrape:.1} | {:.0} | {cpu:.1}", sum(pss_mib));
    }
}

fn steps() {
    println!("steps | seconds | keeper's peak, MiB | descriptors | disk, MiB");
    for steps in [10_000, 250_000, 1_000_000] {
        let (sandbox, began) = (sandbox(), Instant::now());
        sandbox.run("--detach", &format!("seq {steps} | {AS_STEPS}; {STEP}; loopwarden note --action end; sleep 3600"));
        let report = loop {
            sleep(Duration::from_secs(1));
            break match sandbox.report() {
                report if report["rounds"][0]["action"] == "end" => report,
                _ => continue,
            };
        };
        let (seconds, keeper) = (began.elapsed().as_secs(), Entry::read(number(&report["pids"]["keeper"])).unwrap());
        let peak = kibibytes(keeper.detail("status").unwrap(), "VmHWM:") / 1024.0;
        println!("{steps} | {seconds} | {peak:.1} | {} | {:.1}", descriptors(&keeper), disk_mib(&sandbox, "runs"));
        assert_eq!(sandbox.json("stop last")["agents"][0]["steps"], steps + 1);
    }
}

/// Ten long runs that step, print and edit, and a short one every second, with export and pruning.
fn soak() {
    let (sandbox, collector) = (sandbox(), Receiver::start());
    let sizes = "run = { log_size = '256 KiB', journal_size = '256 KiB' }\nretention.age = '1m'";
    sandbox.write("../state/policy.toml", format!("{sizes}\nadmission.runs = 99\notlp.endpoint = '{}'", collector.url));
    let served = sandbox.serve("");
    for number in 0..10 {
        let agent =
            format!("cd ../tree{number}; while :; do date +%N | tee work | {AS_STEPS}; seq 300; sleep 0.5; done");
        sandbox.sh(&format!("git worktree add -q ../tree{number}"));
        sandbox
            .supervised("--detach", &agent)
            .current_dir(sandbox.root().join(format!("tree{number}")))
            .output()
            .unwrap();
    }
    let (daemon, began) = (eventually("the daemon", || Entry::read(served.process.id().cast_signed())), Instant::now());
    println!(
        "minute | daemon, MiB | its descriptors | long runs, MiB | their descriptors | runs on disk, MiB | all on disk, MiB"
    );
    for minute in 1..=30 {
        while began.elapsed() < Duration::from_mins(minute) {
            sandbox.run("", &format!("{CALL}; {STEP}; sleep 1"));
        }
        sandbox.sh("loopwarden prune");
        served.metrics();
        let runs: Vec<_> =
            supervisors(&sandbox).into_iter().filter(|entry| entry.command().contains("--detach")).collect();
        let (memory, open) = (runs.iter().map(pss_mib).sum::<f64>(), runs.iter().map(descriptors).sum::<usize>());
        let [of_runs, of_all] = ["runs", ""].map(|folder| disk_mib(&sandbox, folder));
        println!(
            "{minute} | {:.1} | {} | {memory:.1} | {open} | {of_runs:.1} | {of_all:.1}",
            pss_mib(&daemon),
            descriptors(&daemon)
        );
    }
}

fn main() {
    let asked: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    for (name, measure) in [("live", live as fn()), ("steps", steps), ("soak", soak)] {
        (asked.is_empty() || asked.iter().any(|word| word == name)).then(measure);
    }
}
