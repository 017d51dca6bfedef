//! Real Prometheus, Alertmanager, `VictoriaMetrics` and Phoenix, with the files in `dashboards/`.

use crate::agents::{Cli, sandbox};
use crate::provider::{Provider, shell};
use crate::support::web::*;
use crate::support::*;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::process::Stdio;

const OBJECTIVE: &str = "[[slo]]\nobjective = '80%'";

pub fn shipped(path: &str) -> PathBuf {
    Path::new(REPOSITORY).join("dashboards").join(path)
}

fn dashboards() -> Vec<PathBuf> {
    std::fs::read_dir(shipped("grafana/dashboards")).unwrap().map(|file| file.unwrap().path()).collect()
}

pub fn alertmanager(sandbox: &Sandbox, pager: &Receiver) -> String {
    let config =
        std::fs::read_to_string(shipped("alertmanager.yml")).unwrap().replace("10s", "0s\n  group_interval: 1s");
    sandbox.write("../alertmanager.yml", format!("{config}    webhook_configs: [{{ url: '{}' }}]", pager.url));
    let options = "--config.file=../alertmanager.yml --storage.path=../alerts --cluster.listen-address=";
    sandbox.start_server(&format!("prometheus-alertmanager {options} --web.listen-address=127.0.0.1:PORT"), "/-/ready")
}

pub fn query(store: &str, expression: &str) -> Vec<f64> {
    let mut answer =
        client().post(format!("{store}/api/v1/query")).send_form([("query", expression), ("nocache", "1")]).unwrap();
    let answer: Value = serde_json::from_str(&answer.body_mut().read_to_string().unwrap()).unwrap();
    assert_eq!(answer["status"], "success", "{expression}: {answer}");
    let value = |series: &Value| series["value"][1].as_str().unwrap().parse::<f64>().unwrap();
    answer["data"]["result"].as_array().unwrap().iter().map(value).filter(|value| value.is_finite()).collect()
}

#[derive(Debug, PartialEq)]
pub struct PanelQuery {
    pub title: String,
    /// The dashboard and the panel's number.
    pub place: String,
    pub expression: String,
}

/// Each query of a panel or a variable, with Grafana's variables filled in.
pub fn panels(agent: &str) -> Vec<PanelQuery> {
    let variables =
        [("$agent", agent), ("$label", ".*"), ("$slo", ".*"), ("$__range", "1h"), ("$__rate_interval", "10m")];
    let mut all = Vec::new();
    for file in dashboards() {
        let dashboard: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        for variable in dashboard["templating"]["list"].as_array().unwrap() {
            let series = variable["query"]
                .as_str()
                .unwrap()
                .strip_prefix("label_values(")
                .and_then(|rest| rest.strip_suffix(')')?.split_once(", "));
            all.extend(series.map(|(metric, label)| PanelQuery {
                title: label.to_owned(),
                place: dashboard["uid"].to_string(),
                expression: format!("{metric}{{{label}!=''}}"),
            }));
        }
        for panel in dashboard["panels"].as_array().unwrap() {
            for target in panel["targets"].as_array().into_iter().flatten() {
                let filled = variables
                    .iter()
                    .fold(target["expr"].as_str().unwrap().to_owned(), |text, (name, value)| text.replace(name, value));
                let place = format!("{} {}", dashboard["uid"], panel["id"]);
                all.push(PanelQuery { title: panel["title"].as_str().unwrap().to_owned(), place, expression: filled });
            }
        }
    }
    all
}

/// But for the panels on a host's capacity, which only a scrape fills.
fn assert_every_panel_has_data(store: &str) {
    let mut pushed = panels(".*");
    pushed.retain(|panel| !["Places", "Budgets used", "State disk used"].contains(&&*panel.title));
    let empty = || pushed.iter().filter(|panel| query(store, &panel.expression).is_empty()).collect::<Vec<_>>();
    within_patience(|| empty().is_empty().then_some(()));
    assert_eq!((empty(), pushed.len() > 60), (vec![], true));
}

/// One that stalls, and a real Codex that has read its plan's share. Both stay.
fn start_live_runs(sandbox: &Sandbox, options: &str) {
    sandbox.sh(&format!(
        "loopwarden run --detach {options} --set stall.steps=2 --set stall.action=warn -- sh -c \"$(cat ../looping)\""
    ));
    let provider = Provider::start([shell("echo one"), shell("sleep 600")]);
    sandbox.sh(&Cli::Codex.headless(&format!("loopwarden run --detach {options} --"), &provider));
}

fn fleet() -> Sandbox {
    let sandbox = sandbox();
    sandbox.write("../looping", [CALL, FAILED_STEP, FAILED_STEP, FAILED_STEP, "sleep 600"].join("\n"));
    sandbox.write("../working", [CALL, STEP].join("\n"));
    sandbox.write("../slo.toml", format!("extends = 'ci'\n{OBJECTIVE}"));
    sandbox
}

#[test]
fn the_rules_pass_their_tests_and_the_dashboards_grafanas_schema() {
    let sandbox = Sandbox::new();
    sandbox.sh(&format!(
        "cd '{}' && promtool check config prometheus.yml && promtool test rules tests.yml",
        shipped("prometheus").display()
    ));
    let types = shipped("../target/outside/node_modules/@grafana/schema/dist/types/raw/dashboard/x/types.gen.d.ts");
    sandbox.sh(&format!(
        "ts-json-schema-generator --no-type-check -p '{}' -t Dashboard >schema.json",
        types.canonicalize().unwrap().display()
    ));
    for file in dashboards() {
        sandbox.sh(&format!("python -m jsonschema -i '{}' schema.json", file.display()));
    }
    sandbox.sh(&format!(
        "sed s/gridPos/place/ '{}' >wrong.json; ! python -m jsonschema -i wrong.json schema.json",
        dashboards()[0].display()
    ));
}

#[test]
fn fifty_runs_that_end_with_their_namespace_give_the_right_ratio_and_fill_every_panel() {
    let mut sandbox = fleet();
    let options = "-storageDataPath=../tsdb -search.latencyOffset=1s";
    let store = sandbox.start_server(&format!("victoria-metrics {options} -httpListenAddr=127.0.0.1:PORT"), "/health");
    sandbox.set("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", format!("{store}/opentelemetry/v1/metrics"));
    sandbox.set("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip");
    sandbox.write("../objective.toml", OBJECTIVE);
    let run = "unshare --pid --fork --mount-proc loopwarden run --policy ../objective.toml -- sh -c \". ../working; exit $((n > 37))\"";
    assert_eq!(sandbox.sh(&format!("for n in $(seq 50); do LOOPWARDEN_HOME=../tmp/$n {run}; done 2>&1; true")), "");
    for title in ["Success", "Achieved"] {
        let expression = panels(".*").into_iter().find(|panel| panel.title == title).unwrap().expression;
        eventually(title, || query(&store, &expression).pop().filter(|ratio| (ratio - 0.74).abs() < 1e-9));
    }
    assert_eq!(query(&store, "sum(increase(loopwarden_runs_ended_total[1h]))"), [50.0]);
    start_live_runs(&sandbox, "--policy ../slo.toml");
    assert_every_panel_has_data(&store);
    // The daemon's own pushes, for runs that share a home.
    sandbox.sh("for n in 1 2 3; do loopwarden run --label shared -- true; done");
    let shared = "sum(increase(loopwarden_runs_ended_total{label='shared'}[1h]))";
    eventually("the daemon's count", || (query(&store, shared) == [3.0]).then_some(()));
}

#[test]
#[ignore = "a large install: run tests/outside/install-large"]
fn phoenix_reads_back_a_real_agents_trace_over_http_and_grpc() {
    let (mut sandbox, grpc) = (sandbox(), free_port());
    sandbox.set("PHOENIX_GRPC_PORT", grpc.to_string());
    let phoenix = sandbox.start_server("phoenix serve --host 127.0.0.1 --port PORT", "/healthz");
    for (cli, policy, protocol, endpoint) in [
        (Cli::Claude, "default", "http/protobuf", phoenix.clone()),
        (Cli::Codex, "ci", "grpc", format!("http://127.0.0.1:{grpc}")),
    ] {
        let provider = Provider::start([shell("echo one"), shell("exit 3")]);
        let variables = format!(
            "env OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={endpoint}/v1/traces OTEL_EXPORTER_OTLP_PROTOCOL={protocol}"
        );
        let mut run =
            sandbox.script(&cli.headless(&format!("{variables} loopwarden run --policy {policy} --"), &provider));
        assert!(run.stdout(Stdio::null()).status().unwrap().success());
        let id = sandbox.report()["id"].clone();
        let spans = eventually("the whole trace", || {
            let listed: Value = serde_json::from_str(&get(&format!("{phoenix}/v1/projects/default/spans"))?).ok()?;
            let mut spans = listed["data"].as_array()?.clone();
            spans.retain(|span| span["attributes"]["loopwarden.run"] == id);
            (spans.len() == 9).then_some(spans)
        });
        let named =
            |start: &'static str| spans.iter().filter(move |span| span["name"].as_str().unwrap().starts_with(start));
        let (start, attempt) = (named("start ").next().unwrap(), named("attempt ").next().unwrap());
        assert_eq!((&start["parent_id"], &attempt["parent_id"]), (&json!(null), &start["context"]["span_id"]));
        assert!(
            named("chat ").chain(named("execute_tool ")).all(|span| span["parent_id"] == attempt["context"]["span_id"])
        );
        assert_eq!(named("execute_tool ").filter(|span| span["status_code"] == "ERROR").count(), 1);
        let sum = |key: &str| {
            named("chat ").map(|span| span["attributes"][format!("gen_ai.usage.{key}")].as_u64().unwrap()).sum::<u64>()
        };
        let sent = provider.tokens();
        let read = ["input_tokens", "cache_read.input_tokens", "output_tokens"].map(sum);
        assert_eq!(read, [sent.input_tokens, sent.cached_tokens, sent.output_tokens]);
    }
}
