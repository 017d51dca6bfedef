//! The night drill: every kind of fault at once, among as many healthy agents. The seed sets their order and their times.

mod cast;
mod scorecard;

use crate::agents::furnished;
use crate::support::web::*;
use crate::support::*;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use cast::{Cast, FAULTS_COME, TERMINATED, mark};
use loopwarden_probes::processes::Entry;
use nix::sys::signal::Signal;
use scorecard::Scorecard;
use serde_json::Value;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

const STORM_LASTS: Duration = Duration::from_secs(5);
const OUTAGE_LASTS: u32 = 8;

#[derive(Clone, Copy, Debug)]
enum Blow {
    Daemon,
    /// A task whose name begins with the process to kill.
    Supervisor(&'static str),
    /// A task, and the state in which it gets the signal.
    Term(&'static str, &'static str),
    /// Ends one run as a power cut does, and recovers it.
    Reboot,
    Timeout,
    Ghost,
    Storm,
    Pager(u16),
    Collector,
}

/// Answers 429 for a while, once it has been given a time.
fn upstream(storm_ends: Arc<OnceLock<Instant>>) -> String {
    serve(axum::Router::new().fallback(async move || match storm_ends.get().filter(|end| Instant::now() < **end) {
        Some(_) => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", STORM_LASTS.as_secs())], "{}").into_response(),
        None => r#"{"usage":{"prompt_tokens":9,"completion_tokens":1}}"#.into_response(),
    }))
}

fn stage(pager: &Receiver, collector: &Receiver, random: &mut fastrand::Rng) -> Sandbox {
    let sandbox = furnished(Sandbox::unprivileged());
    sandbox.sh(r"mkdir tests; printf 'def test_sum():\n    assert sum([1, 1]) == 2\n' >tests/test_sum.py; git add .; commit tests");
    let policy = format!(
        "extends = 'overnight'\nhost.load = 'off'\nquota.margin = '1s'\nstall.patience.person = '2s'\nrun.grace = '2s'
        otlp.endpoint = '{}'\nnotify = [{{ kind = 'webhook', url = '{}' }}]",
        collector.url, pager.url
    );
    sandbox.write("../state/policy.toml", policy);
    let word = |_| (0..8).map(|_| random.char('g'..='z')).chain(['\n']).collect::<String>();
    sandbox.write("../words", (0..5000).map(word).collect::<String>());
    // The binary is a link to the build, which must keep its owner.
    let setup = "mkdir ../faults ../small ../small-state; echo >~/deploy-key
        mount -t tmpfs -o size=64k tmpfs ../small; mount -t tmpfs -o size=4m tmpfs ../small-state
        find .. ! -path ../bin/loopwarden -exec chown -h nobody {} +
        chown daemon ~/deploy-key; chmod 600 ~/deploy-key";
    assert!(sandbox.as_root("sh").args(["-ec", setup]).status().unwrap().success());
    sandbox
}

fn schedule(random: &mut fastrand::Rng) -> Vec<(u32, Blow)> {
    let victims = ["guard-1", "guard-2", "keeper-1", "keeper-2"].map(Blow::Supervisor);
    let others = [Blow::Reboot, Blow::Timeout, Blow::Ghost, Blow::Collector, Blow::Daemon, Blow::Daemon, Blow::Daemon];
    let terms = TERMINATED.map(|(task, state)| Blow::Term(task, state));
    let mut blows: Vec<_> =
        victims.into_iter().chain(others).chain(terms).map(|blow| (random.u32(FAULTS_COME), blow)).collect();
    let outage = random.u32(FAULTS_COME);
    // Early enough to find the callers at work.
    let storm = (random.u32(FAULTS_COME) / 2, Blow::Storm);
    blows.extend([storm, (outage, Blow::Pager(503)), (outage + OUTAGE_LASTS, Blow::Pager(200))]);
    blows.sort_by_key(|(second, _)| *second);
    blows
}

fn terminate(sandbox: &Sandbox, task: &str, state: &str) {
    let attempts = u8::from(task != "term-queued");
    sandbox.run_when(task, state, |run| run["state"] == state && run["attempts"] == attempts);
    // A queued run has no pids in its report yet. Of its processes, the guard is the oldest.
    let own = sandbox.processes().into_iter().filter(|entry| entry.command().contains(&format!("--task {task} ")));
    signal(own.map(|entry| entry.id).min_by_key(|id| (id.start, id.pid)).unwrap().pid, Signal::SIGTERM);
}

fn reboot(sandbox: &Sandbox) {
    let id = sandbox.run_when("reboot", "its start", |run| run["attempts"] == 1)["id"].take();
    sandbox.kill_supervisors("reboot");
    let is_of_run = |entry: &Entry| entry.variable("LOOPWARDEN_RUN").is_some_and(|run| id == run.to_str().unwrap());
    eventually("the run's processes to end", || {
        let left: Vec<_> = sandbox.processes().into_iter().filter(is_of_run).collect();
        left.iter().map(|entry| entry.id.pid).for_each(kill_if_alive);
        left.is_empty().then_some(())
    });
    sandbox.sh(&mark("reboot"));
    sandbox.run_when("reboot", "the loss", |run| run["outcome"] == "lost");
    sandbox.sh("loopwarden recover");
}

fn kill_if_alive(pid: i32) {
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), Signal::SIGKILL);
}

/// Approves the request that a page has told of, and leaves the interface once the turn is over.
fn answer_from_afar(sandbox: &Sandbox, pager: &Receiver) {
    let is_request =
        |page: &Value| page["incident"]["kind"] == "needs_human" && page.to_string().contains(r#""task":"afar""#);
    let page = eventually("the page", || pager.accepted().iter().map(Received::json).find(is_request));
    assert!(!sandbox.root().join("faults/approved").exists(), "the dialog was answered for the person");
    sandbox.sh(&format!("loopwarden approve {}", page["incident"]["id"]));
    sandbox.run_when("afar", "the turn's end", |run| run["state"] == "idle" && run["last_message"] == "All finished.");
    sandbox.sh("loopwarden send afar /exit || true");
}

fn night(seed: u64) -> Scorecard {
    let (pager, collector, storm_ends) = (Receiver::start(), Receiver::start(), Arc::new(OnceLock::new()));
    let mut random = fastrand::Rng::with_seed(seed);
    let (sandbox, blows) = (stage(&pager, &collector, &mut random), schedule(&mut random));
    let mut cast = Cast { sandbox: &sandbox, random, agents: Vec::new() };
    cast.assemble(&upstream(storm_ends.clone()));
    let in_worktree = |agent: &cast::Agent| format!("cd ../{}; {}\n", agent.task, agent.command);
    for agent in &cast.agents {
        sandbox.sh(&format!("git worktree add -q ../{0}; echo begun >../{0}/work.txt", agent.task));
    }
    let (launched, detached): (Vec<_>, Vec<_>) =
        cast.agents.iter().partition(|agent| agent.task.starts_with("launched"));
    sandbox.write("../launcher.sh", launched.into_iter().map(in_worktree).collect::<String>() + "wait");
    let mut launcher = sandbox.command("timeout").args(["600", "sh", "../launcher.sh"]).spawn().unwrap();
    sandbox.sh(&detached.into_iter().map(in_worktree).collect::<String>());
    assert_eq!(sandbox.run("--task dialog", "true").status.code(), Some(125), "a second run of one task");

    let began = Instant::now();
    for &(second, blow) in &blows {
        std::thread::sleep(Duration::from_secs(second.into()).saturating_sub(began.elapsed()));
        match blow {
            Blow::Daemon => sandbox.daemons_on_demand().into_iter().for_each(kill_if_alive),
            Blow::Supervisor(task) => {
                let run = sandbox.run_when(task, "its start", |run| run["attempts"] == 1);
                sandbox.sh(&mark(task));
                signal(number(&run["pids"][task.split('-').next().unwrap()]), Signal::SIGKILL);
            }
            Blow::Term(task, state) => terminate(&sandbox, task, state),
            Blow::Reboot => reboot(&sandbox),
            Blow::Timeout => {
                sandbox.sh(&mark("timeout"));
                signal(launcher.id().cast_signed(), Signal::SIGALRM);
            }
            Blow::Ghost => {
                let session = "worktree=/w\nstatus=working\ncreatedAt=2020-01-01T00:00:00Z\n";
                sandbox.sh(&mark("ghost"));
                sandbox.write("../home/.agent-orchestrator/ab-shop/sessions/shop-9", session);
            }
            Blow::Storm => {
                sandbox.sh(&mark("storm"));
                storm_ends.set(Instant::now() + STORM_LASTS).unwrap();
            }
            Blow::Pager(status) => pager.answer(move |_| Some(status)),
            Blow::Collector => collector.answer(|_| None),
        }
    }
    finish(&mut launcher);
    answer_from_afar(&sandbox, &pager);
    for agent in cast.agents.iter().filter(|agent| agent.task != "dialog") {
        within_patience(|| agent.json(&sandbox, &format!("show {}", agent.task))["outcome"].as_str().map(drop));
    }
    let mut scorecard = Scorecard::default();
    within_patience(|| scorecard.judge_faults(&sandbox, &pager).then_some(()));
    sandbox.sh("loopwarden stop dialog");
    scorecard.judge_runs(&sandbox, &cast.agents);
    if !scorecard.is_clean() {
        println!("the faults, by their second: {blows:?}");
        println!("{}", sandbox.sh("loopwarden ps --all; loopwarden incidents --all; cat ../state/daemon.log"));
    }
    sandbox.as_root("umount").args(["--lazy", "../small", "../small-state"]).status().unwrap();
    scorecard
}

#[test]
#[ignore = "it needs the machine to itself: run tests/outside/night-drill"]
fn a_fleet_survives_a_night() {
    let is_bad = |seed: &u64| {
        let scorecard = night(*seed);
        println!("seed {seed}\n{scorecard}");
        !scorecard.is_clean()
    };
    let seeds = std::env::var("SEEDS").unwrap();
    let seeds = seeds.split_whitespace().map(|seed| seed.parse().expect("a seed is a whole number"));
    assert_eq!(seeds.filter(is_bad).collect::<Vec<_>>(), [0; 0], "the seeds that went badly");
}
