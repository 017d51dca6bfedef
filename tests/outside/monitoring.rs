//! A fleet whose figures are known, scraped by a real Prometheus through a restart of `serve` and a rebuilt host.

use crate::agents::{Cli, slow_sandbox};
use crate::provider::{Provider, Turn, shell};
use crate::support::web::*;
use crate::support::*;
use crate::telemetry::{alertmanager, panels, query, shipped};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

/// Each `CALL` costs 20 USD.
const POLICY: &str = "price = [{ model = 'claude-haiku-4-5', input = 20000, output = 0 }]
slo = [{ objective = '80%' }]
siblings.lost = 'off'
admission.runs = 10
serve.url = 'https://night.example'
";

/// The sum of each panel's series, for the scripted agents. Rates are over ten minutes, and may be 4% out.
fn known_figures() -> BTreeMap<&'static str, RangeInclusive<f64>> {
    let about = |figure: f64| figure - figure.abs() * 0.04..=figure + figure.abs() * 0.04;
    let burn = 22.0 / 26.0 / 0.2;
    let exact = [
        ("Live runs", 2.0),
        ("Runs on every host", 2.0),
        ("Held back", 1.0),
        ("Processes", 1.0),
        ("Waiting for a person", 5.0),
        ("Incidents waiting for a person", 5.0),
        ("Incidents on every host", 5.0),
        ("Incidents an hour", 5.0 * 6.0),
        ("Success", 4.0 / 26.0),
        ("Runs started an hour", 28.0 * 6.0),
        ("Runs that did not succeed, an hour", 22.0 * 6.0),
        ("Runs that did not succeed, by label", 22.0),
        ("Steps an hour", 6.0 * 6.0),
        ("Model calls an hour", 5.0 * 6.0),
        ("Errors an hour", 5.0 * 6.0),
        ("Tokens a minute", 5.0 * 1100.0 / 10.0),
        ("Tokens since the last evidence", 500.0),
        ("Spent since the last evidence", 20.0),
        ("Cache hit rate", 0.6),
        ("Unpriced tokens", 0.0),
        ("Cost", 100.0),
        ("Cost by model", 100.0),
        ("Cost for each success", 25.0),
        ("Cost an hour, by agent", 600.0),
        ("Cost an hour, by label", 600.0),
        // The quantiles of one bucket: every step took 0.5 s, and every call 2 s.
        ("Step, 95th percentile", 0.965),
        ("Step", 0.65 + 0.965),
        ("Model call, 95th percentile", 2.9),
        ("Model call", 2.0 + 2.9),
        ("Objective", 0.8),
        ("Runs counted", 26.0),
        ("Error budget left", 1.0 - burn),
        ("Over 1h", burn + 4.0),
        ("Over 6h", burn + 3.0),
        ("Over 3d", burn + 1.0),
        ("Places", 2.0 + 10.0),
        ("Budgets used", 40.0 / 400.0),
        ("Plan used", 0.42),
    ];
    // These depend on the host's speed, the first through how far Prometheus extrapolates a counter that was reset.
    let measured = [
        ("Achieved", 4.0 / 26.0 - 0.001..=4.0 / 26.0 + 0.03),
        ("Attempt, 95th percentile", 0.9..=60.0),
        ("Attempt", 1.4..=70.0),
        ("Launch to delivery, 95th percentile", 0.9..=60.0),
        ("Launch to delivery", 1.4..=70.0),
        ("Longest wait in the queue", 0.1..=300.0),
        ("Memory", 1e5..=1e8),
        ("State disk used", 0.001..=0.5),
        ("Context used", 0.001..=0.02),
    ];
    exact.map(|(title, figure)| (title, about(figure))).into_iter().chain(measured).collect()
}

fn wrong_panels(store: &str) -> Vec<String> {
    let mut found: BTreeMap<(String, String), Vec<f64>> = BTreeMap::new();
    for (scripted, any) in panels("custom").into_iter().zip(panels(".*")) {
        // Only the real Codex has a plan and a context.
        let panel = if ["Plan used", "Context used"].contains(&&*any.title) { any } else { scripted };
        found.entry((panel.title, panel.place)).or_default().extend(query(store, &panel.expression));
    }
    let figures = known_figures();
    let is_right = |title: &str, values: &[f64]| match title {
        "agent" | "label" | "slo" => !values.is_empty(),
        _ => !values.is_empty() && figures[title].contains(&values.iter().sum::<f64>()),
    };
    let wrong = found.into_iter().filter(|((title, _), values)| !is_right(title, values));
    wrong
        .map(|((title, place), values)| {
            format!("{title} ({place}): {:?}", values.iter().copied().reduce(|sum, value| sum + value))
        })
        .collect()
}

struct Fleet {
    sandbox: Sandbox,
    port: u16,
    store: String,
    pager: Receiver,
}

impl Fleet {
    /// The shipped rules, with no waits, and with a lower threshold for the plan, of which the scripted model reports 42%.
    fn new() -> Self {
        let (sandbox, pager, port) = (slow_sandbox(), Receiver::start(), free_port());
        sandbox.sh("mkdir ../state; mount -t tmpfs -o size=64m tmpfs ../state");
        let alertmanager = alertmanager(&sandbox, &pager);
        sandbox.sh(&format!(
            "cp -r '{}' ..; cd ../prometheus; sed -i '/ for: /d; s/> 0.9$/> 0.4/' alerts.yml
            sed -i 's/scrape_interval: 15s/scrape_interval: 300ms/; s/15s/1s/; s/9464/{port}/; s/127.0.0.1:9093/{}/' prometheus.yml",
            shipped("prometheus").display(),
            &alertmanager[7..]
        ));
        let options = "--config.file=../prometheus/prometheus.yml --storage.tsdb.path=../tsdb";
        let store =
            sandbox.start_server(&format!("prometheus {options} --web.listen-address=127.0.0.1:PORT"), "/-/ready");
        sandbox.write("../state/policy.toml", POLICY);
        Self { sandbox, port, store, pager }
    }

    fn serve(&self) -> Served {
        self.sandbox.serve_on(self.port, "--set budget.fleet.cost=400")
    }

    fn run(&self, times: usize, options: &str, agent: &str) {
        (0..times).for_each(|_| drop(self.sandbox.run(options, agent)));
    }

    fn wait_for(&self, expression: &str) {
        eventually(expression, || query(&self.store, expression).pop());
    }

    fn firing(&self) -> BTreeMap<String, Vec<Value>> {
        let answer: Value = serde_json::from_str(&get(&format!("{}/api/v1/alerts", self.store)).unwrap()).unwrap();
        let mut by_name: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for alert in answer["data"]["alerts"].as_array().unwrap() {
            let name = alert["labels"]["alertname"].as_str().unwrap().trim_start_matches("Loopwarden");
            by_name.entry(name.to_owned()).or_default().push(alert.clone());
        }
        by_name
    }

    /// Waits until exactly these alerts fire.
    #[track_caller]
    fn expect(&self, names: &str) -> BTreeMap<String, Vec<Value>> {
        let wanted: BTreeSet<_> = names.split_whitespace().collect();
        let look = || Some(self.firing()).filter(|firing| firing.keys().eq(&wanted));
        within_patience(look).unwrap_or_else(|| panic!("expected {wanted:?}, got {:?}", self.firing().keys()))
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        let _ = self.sandbox.script("umount --lazy ../state").status();
    }
}

/// 26 runs end, of which 22 fail. One stalls, one is queued, and a real Codex is at work.
fn work_through_a_restart_and_a_rebuild(fleet: &Fleet) -> Served {
    let (sandbox, working) = (&fleet.sandbox, format!("{CALL}; {STEP}"));
    // These end before the first scrape.
    fleet.run(2, "--label shop", &working);
    let served = fleet.serve();
    fleet.wait_for("loopwarden_steps_total == 2");
    drop(served);
    fleet.run(1, "--label shop", &working);
    let served = fleet.serve();
    fleet.wait_for("loopwarden_steps_total == 3");
    fleet.expect("SpendingFast");
    drop(served);

    sandbox.sh("find ../state -mindepth 1 ! -name policy.toml -delete");
    let served = fleet.serve();
    fleet.run(20, "--label shop", "exit 1");
    fleet.run(1, "--label new --verify false", CALL);
    fleet.run(1, "--label shop --set budget.tokens=1000", "true");
    fleet.run(1, "--label shop --detach --task lost", "exec sleep 600");
    let agent = number(&sandbox.kill_supervisors("lost")["agent"]);
    let _may_have_hung_up = nix::sys::signal::kill(nix::unistd::Pid::from_raw(agent), nix::sys::signal::SIGKILL);
    let looping = [FAILED_STEP, FAILED_STEP, FAILED_STEP, CALL, "exec sleep 600"].join("\n");
    fleet.run(1, "--label shop --detach --task looping --set stall.steps=2", &looping);
    sandbox.sh("loopwarden breakers trip task:held");
    fleet.run(1, "--label shop --detach --task held", "true");
    let provider = Provider::start([shell("echo one"), Turn::Hang]);
    sandbox.sh(&Cli::Codex.headless("loopwarden run --detach --", &provider));
    served
}

#[test]
fn every_panel_has_the_known_figure_every_alert_fires_and_every_runbook_works() {
    let fleet = Fleet::new();
    let (sandbox, served) = (&fleet.sandbox, work_through_a_restart_and_a_rebuild(&fleet));
    fleet.wait_for("loopwarden_incident_info{kind='error_budget'}");
    let mut wrong = String::new();
    within_patience(|| {
        wrong = wrong_panels(&fleet.store).join("\n");
        wrong.is_empty().then_some(())
    });
    assert!(wrong.is_empty(), "{wrong}\n{}", sandbox.sh("loopwarden ps --all; loopwarden incidents --all"));
    sandbox.write("metrics", served.metrics());
    assert_eq!(sandbox.sh("promtool check metrics <metrics 2>&1"), "");

    let lasting = "ErrorBudgetBurning ErrorBudgetLeaking RunLost SpendingFast";
    let of_runs = "IncidentWaiting ErrorBudgetSpent PlanNearlyUsed SpendUnmetered BreakerOpen";
    let mut fired = fleet.expect(&format!("{lasting} {of_runs} AgentStalled"));
    assert_has(serde_json::json!(fired["IncidentWaiting"]), "waits for a person: error_budget");
    let is_stall = |alert: &Value| alert["labels"]["alertname"] == "LoopwardenAgentStalled";
    let paged = eventually("the page", || {
        fleet.pager.requests().iter().map(|page| page.json()["alerts"][0].take()).find(is_stall)
    });
    let incident = sandbox.json("show looping")["incidents"][0]["id"].as_str().unwrap().to_owned();
    assert_eq!(paged["annotations"]["url"], format!("https://night.example/#/incidents/{incident}"));
    sandbox.sh(&format!("loopwarden ack {incident}"));

    let nobody = format!("127.0.0.1:{}", free_port());
    fleet.run(1, &format!("--set otlp.endpoint=http://{nobody} --notify http://{nobody}"), "exit 1");
    sandbox.write("../state/policy.toml", format!("{POLICY}cluster.url = 'valkey://{nobody}'"));
    fleet.wait_for("loopwarden_cluster_up == 0");
    sandbox.write("../state/policy.toml", "misspelt = 1");
    sandbox.sh("head -c $(( $(stat -f -c '%a * %S' ../state) - 2000000 )) /dev/zero >../state/filling");
    let of_daemon = "MessagesUndelivered StateDiskFull ValkeyDown PolicyInvalid TelemetryNotArriving";
    fired.extend(fleet.expect(&format!("{lasting} {of_runs} {of_daemon}")));
    drop(served);
    fired.extend(fleet.expect(&format!("{lasting} TelemetryNotArriving DaemonDown")));
    assert_eq!(
        fired.len(),
        std::fs::read_to_string(shipped("prometheus/alerts.yml")).unwrap().matches("- alert:").count()
    );

    sandbox.sh("rm ../state/filling");
    sandbox.write("../state/policy.toml", POLICY);
    for daemon in sandbox.daemons_on_demand() {
        signal(daemon, nix::sys::signal::SIGKILL);
    }
    let _served = fleet.serve();
    let runbooks = fired.values().flatten().map(|alert| alert["annotations"]["runbook"].as_str().unwrap());
    let commands: Vec<_> = runbooks.flat_map(|runbook| runbook.split('`').skip(1).step_by(2)).collect();
    assert!(commands.len() > 20);
    for command in commands {
        sandbox.sh(&command.replace("NAME", "task:held"));
    }
}
