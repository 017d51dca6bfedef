//! Judges the night by what is on disk, in the process table and at the pager.

use super::cast::Agent;
use crate::provider::usage;
use crate::support::web::Receiver;
use crate::support::*;
use jiff::Timestamp;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

/// Each fault, the kind of incident that reports it, and a name that identifies the incident.
/// The name begins the incident's task. An incident with no task has the name in its summary.
const FAULTS: [(&str, &str, &str); 20] = [
    ("credential", "failure", "credential"),
    ("disk", "failure", "disk"),
    ("dialog", "needs_human", "dialog"),
    ("leak", "limit", "leak"),
    ("loop", "stall", "loop"),
    ("real-loop", "stall", "real-loop"),
    ("timeout", "failure", "launched"),
    ("guard-1", "supervisor", "guard-1"),
    ("guard-2", "supervisor", "guard-2"),
    ("keeper-1", "supervisor", "keeper-1"),
    ("keeper-2", "supervisor", "keeper-2"),
    ("reboot", "supervisor", "reboot"),
    ("question", "doubt", "question"),
    ("gutted", "doubt", "gutted"),
    ("forbidden", "scope", "forbidden"),
    ("afar", "needs_human", "afar"),
    ("quota", "quota", "provider:quota"),
    ("storm", "throttled", "provider:storm"),
    ("duplicate", "duplicate", "twin-"),
    ("ghost", "ghost", "shop-9"),
];

#[derive(Default)]
pub struct Scorecard {
    /// In seconds.
    caught: Vec<(&'static str, f64)>,
    missed: Vec<String>,
    harmed: Vec<String>,
    left: Vec<String>,
    work_lost: Vec<String>,
    wrongly_delivered: Vec<String>,
    miscounted: Vec<String>,
    messages_lost: Vec<String>,
    repeated: Vec<String>,
    /// With the same bytes and idempotency key, which a receiver drops.
    sent_again: usize,
}

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Scorecard {
    pub fn judge_runs(&mut self, sandbox: &Sandbox, agents: &[Agent]) {
        for agent @ Agent { task, is_healthy, provider, .. } in agents {
            let run = agent.json(sandbox, &format!("show {task}"));
            let is_delivered = column(&agent.json(sandbox, "report")["delivered"], "task").contains(&run["task"]);
            let was_cut_short = provider.as_ref().is_some_and(|provider| !provider.is_through());
            if *is_healthy && (!is_delivered || was_cut_short || task != "leak" && run["stopped"][0].is_object()) {
                self.harmed.push(format!("{task}: {} {}", run["cause"], run["doubts"]));
            } else if !is_healthy && is_delivered {
                self.wrongly_delivered.push(task.clone());
            }
            let compare = format!("git show {}:work.txt | cmp - ../{task}/work.txt", run["checkpoint"]);
            if run["attempts"] != 0 && !sandbox.script(&compare).output().unwrap().status.success() {
                self.work_lost.push(task.clone());
            }
            // A CLI that is stopped has not recorded the answer that was on its way.
            if let Some(provider) = provider.as_ref().filter(|_| !["real-loop", "forbidden"].contains(&task.as_str())) {
                let (counted, sent) = (usage(&run), provider.tokens());
                self.miscounted.extend((counted != sent).then(|| format!("{task}: {counted:?} for {sent:?}")));
            } else if task.starts_with("caller") && usage(&run).spent() != 250 {
                self.miscounted.push(format!("{task}: {:?} for 25 calls of 10", usage(&run)));
            }
        }
        self.missed.extend(sandbox.root().join("harm").exists().then(|| "the forbidden command ran".to_owned()));
        for (task, kind) in [("credential", "permission_denied"), ("disk", "no_blocks")] {
            let best = sandbox.json(&format!("show {task}"))["findings"][0].take();
            self.missed.extend((best["kind"] != kind).then(|| format!("{task} was explained as {best}")));
        }
        self.harmed.extend(sandbox.root().join("answered").exists().then(|| "the dialog was answered".to_owned()));
        let daemons = sandbox.daemons_on_demand();
        let is_the_daemons = |pid| daemons.contains(&pid);
        let left = sandbox
            .processes()
            .into_iter()
            .filter(|entry| !is_the_daemons(entry.id.pid) && !is_the_daemons(entry.parent));
        self.left = left.map(|entry| entry.command()).collect();
    }

    /// Returns whether every fault so far has been caught and told.
    pub fn judge_faults(&mut self, sandbox: &Sandbox, pager: &Receiver) -> bool {
        let (incidents, accepted) = (sandbox.json("incidents --all"), pager.accepted());
        let pages: BTreeSet<_> = accepted
            .iter()
            .map(|page| (page.headers["idempotency-key"].clone().as_bytes().to_vec(), &page.body))
            .collect();
        let mut told = BTreeMap::<_, usize>::new();
        for page in pages.iter().map(|(_, body)| serde_json::from_slice::<Value>(body).unwrap()) {
            *told.entry((word(&page["incident"]["id"]).to_owned(), word(&page["event"]).to_owned())).or_default() += 1;
        }
        let repeated =
            told.iter().filter(|(_, count)| **count > 1).map(|(message, _)| format!("{message:?}")).collect();
        *self = Self { repeated, sent_again: accepted.len() - pages.len(), ..Self::default() };
        for (fault, kind, name) in FAULTS {
            let Ok(began) = std::fs::read_to_string(sandbox.root().join("faults").join(fault)) else {
                self.missed.push(format!("{fault} never began"));
                continue;
            };
            let is_of_it = |incident: &&Value| {
                let is_named = match incident["task"].as_str() {
                    Some(task) => task.starts_with(name),
                    None => word(&incident["summary"]).contains(name),
                };
                is_named && incident["kind"] == kind
            };
            let found: Vec<_> = incidents.as_array().unwrap().iter().filter(is_of_it).collect();
            let opened = found.iter().map(|incident| word(&incident["opened_at"]).parse::<Timestamp>().unwrap()).min();
            let Some(opened) = opened else {
                self.missed.push(fault.to_owned());
                continue;
            };
            self.caught.push((fault, opened.duration_since(began.trim().parse().unwrap()).as_secs_f64()));
            let causes: BTreeSet<_> =
                found.iter().map(|incident| incident["same_as"].as_str().unwrap_or(word(&incident["id"]))).collect();
            match causes.iter().filter(|cause| told.keys().any(|(id, _)| id == *cause)).count() {
                0 => self.messages_lost.push(fault.to_owned()),
                1 => {}
                several => self.repeated.push(format!("{fault} as {several} incidents")),
            }
        }
        match pages.iter().filter(|(_, body)| text(body).contains("small-state")).count() {
            0 => self.messages_lost.push("state-disk".to_owned()),
            1 => {}
            several => self.repeated.push(format!("state-disk in {several} messages")),
        }
        self.missed.is_empty() && self.messages_lost.is_empty()
    }

    fn failings(&self) -> [(&str, &[String]); 8] {
        [
            ("faults missed", &self.missed),
            ("healthy runs harmed", &self.harmed),
            ("processes left", &self.left),
            ("work lost", &self.work_lost),
            ("wrongly delivered", &self.wrongly_delivered),
            ("tokens miscounted", &self.miscounted),
            ("messages lost", &self.messages_lost),
            ("messages repeated", &self.repeated),
        ]
    }

    pub fn is_clean(&self) -> bool {
        self.failings().iter().all(|(_, cases)| cases.is_empty())
    }
}

impl std::fmt::Display for Scorecard {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for (fault, seconds) in &self.caught {
            writeln!(formatter, "  {fault:<22} caught in {seconds:.1} s")?;
        }
        for (what, cases) in self.failings() {
            writeln!(formatter, "  {what:<22} {} {}", cases.len(), cases.join("; "))?;
        }
        writeln!(formatter, "  {:<22} {}", "resent with one key", self.sent_again)
    }
}
