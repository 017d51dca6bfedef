//! What supervision costs, beside tini and supervisord. Run it with `cargo bench --bench overhead`.
//! `RELEASED` may name the binary of an earlier release, to be measured in the same run.
#![allow(clippy::unwrap_used, clippy::cast_precision_loss, reason = "a benchmark may panic, and prints three digits")]

mod figures;
#[path = "../support/mod.rs"]
mod support;

use figures::{cpu_seconds, median, median_seconds, pss_mib, seconds};
use loopwarden_probes::processes::Entry;
use std::process::{Command, Stdio};
use std::time::Duration;
use support::{Sandbox, eventually};

const RUNS: usize = 20;
const IDLE_FOR: Duration = Duration::from_secs(30);
const PIPED_MIB: f64 = 2048.0;

/// Makes the command that runs an agent under one supervisor.
type Wrap = fn(&Sandbox, &[&str]) -> Command;

fn prefixed(sandbox: &Sandbox, prefix: &[&str], agent: &[&str]) -> Command {
    let mut command = sandbox.command(prefix[0]);
    command.args(&prefix[1..]).args(agent);
    command
}

fn supervisord(sandbox: &Sandbox, agent: &[&str]) -> Command {
    let name = format!("../{}.conf", fastrand::u64(..));
    let program = format!(
        "command={}\nstartsecs=0\nautorestart=false\nstdout_logfile=/dev/fd/1\nstdout_logfile_maxbytes=0",
        agent.join(" ")
    );
    sandbox.write(&name, format!("[supervisord]\nnodaemon=true\nsilent=true\nlogfile=/dev/null\nlogfile_maxbytes=0\npidfile={name}.pid\n[program:agent]\n{program}"));
    prefixed(sandbox, &["supervisord", "-c", &name], &[])
}

/// They take turns, so that a slow spell of the host falls on all.
fn start_ups(sandbox: &Sandbox, wraps: &[(&str, Wrap)]) -> Vec<f64> {
    let start = |wrap: Wrap| assert!(wrap(sandbox, &["true"]).stdout(Stdio::null()).status().unwrap().success());
    let round = |_| wraps.iter().map(|(_, wrap)| seconds(|| start(*wrap))).collect::<Vec<_>>();
    let rounds: Vec<_> = (0..301).map(round).collect();
    (0..wraps.len()).map(|which| 1000.0 * median(rounds.iter().map(|round| round[which]).collect())).collect()
}

/// supervisord does not end with its program, so this is the time until the program runs.
fn start_up_of_supervisord(sandbox: &Sandbox) -> f64 {
    1000.0
        * median_seconds(5, || {
            let mut daemon = supervisord(sandbox, &["echo"]).stdout(Stdio::piped()).spawn().unwrap();
            std::io::Read::read_exact(daemon.stdout.as_mut().unwrap(), &mut [0]).unwrap();
            daemon.kill().and_then(|()| daemon.wait()).unwrap();
        })
}

/// PSS in MiB and the share of a core in percent, for each of twenty idle runs.
fn at_rest(wrap: Wrap) -> (f64, f64) {
    let sandbox = Sandbox::with_repository();
    let mut runs: Vec<_> = (0..RUNS)
        .map(|_| wrap(&sandbox, &["sleep", "600"]).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
        .collect();
    eventually("all to start", || {
        (sandbox.processes().iter().filter(|entry| entry.name == "sleep").count() == RUNS).then_some(())
    });
    // A new run is watched closely for its first seconds.
    std::thread::sleep(IDLE_FOR / 2);
    let supervisors: Vec<_> = sandbox.processes().into_iter().filter(|entry| entry.name != "sleep").collect();
    let each = |measure: fn(&Entry) -> f64| supervisors.iter().map(measure).sum::<f64>() / RUNS as f64;
    let before = each(cpu_seconds);
    std::thread::sleep(IDLE_FOR);
    let figures = (each(pss_mib), 100.0 * (each(cpu_seconds) - before) / IDLE_FOR.as_secs_f64());
    drop(sandbox);
    for run in &mut runs {
        run.wait().unwrap();
    }
    figures
}

fn piped_mib_per_second(sandbox: &Sandbox, pipeline: &str) -> f64 {
    sandbox.install(
        "flood",
        &format!("#!/bin/sh\nyes 'a line of ordinary output, much as a build would print it' | head -c {PIPED_MIB}M"),
    );
    PIPED_MIB / median_seconds(5, || drop(sandbox.sh(&format!("{pipeline} | cat >/dev/null"))))
}

fn main() {
    let loopwarden: Wrap = |sandbox, agent| prefixed(sandbox, &[support::BINARY, "run", "--"], agent);
    let tini: Wrap = |sandbox, agent| prefixed(sandbox, &["tini", "-s", "-g", "--"], agent);
    let (plain, repository) = (Sandbox::new(), Sandbox::with_repository());
    println!("{:<12} {:>9} {:>12} {:>9} {:>11}", "", "start, ms", "in git, ms", "PSS, MiB", "idle CPU, %");
    let mut wraps = vec![("loopwarden", loopwarden), ("tini", tini)];
    if std::env::var_os("RELEASED").is_some() {
        wraps.push(("released", |sandbox, agent| {
            prefixed(sandbox, &[&std::env::var("RELEASED").unwrap(), "run", "--"], agent)
        }));
    }
    let [mut outside, mut inside] = [&plain, &repository].map(|sandbox| start_ups(sandbox, &wraps));
    wraps.push(("supervisord", supervisord));
    outside.push(start_up_of_supervisord(&plain));
    inside.push(start_up_of_supervisord(&repository));
    for (((name, wrap), start), start_in_git) in wraps.into_iter().zip(outside).zip(inside) {
        let (memory, cpu) = at_rest(wrap);
        println!("{name:<12} {start:>9.1} {start_in_git:>12.1} {memory:>9.2} {cpu:>11.3}");
    }
    for pipeline in ["flood | cat", "loopwarden run -- flood"] {
        println!("{pipeline:<24} {:>6.0} MiB/s", piped_mib_per_second(&Sandbox::new(), pipeline));
    }
}
