//! Export over OTLP, to a receiver that keeps the JSON form.

use crate::support::web::*;
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::Value;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const LAUNCHER: &str = "b7ad6b7169203331";

fn exporting() -> (Sandbox, Receiver) {
    let (mut sandbox, collector) = (Sandbox::new(), Receiver::start());
    sandbox.set("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url);
    sandbox.set("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json");
    (sandbox, collector)
}

fn items(collector: &Receiver, pointer: &str) -> Vec<Value> {
    let lists =
        collector.accepted().into_iter().filter_map(|request| request.json().pointer(pointer)?.as_array().cloned());
    lists.flatten().collect()
}

fn spans(collector: &Receiver) -> Vec<Value> {
    items(collector, "/resourceSpans/0/scopeSpans/0/spans")
}

fn span(collector: &Receiver, name: &str) -> Value {
    eventually(name, || spans(collector).into_iter().find(|span| span["name"] == name))
}

fn everything(collector: &Receiver) -> String {
    collector.requests().iter().map(|request| text(&request.body)).collect()
}

#[test]
fn a_run_shows_while_it_lives_under_its_launchers_span_and_passes_its_own_on() {
    for options in ["", "--policy ci"] {
        let (mut sandbox, collector) = exporting();
        sandbox.set("TRACEPARENT", format!("00-{TRACE}-{LAUNCHER}-01"));
        sandbox.set("HTTP_PROXY", format!("http://127.0.0.1:{}", free_port()));
        let agent = format!("echo $TRACEPARENT >../given; {CALL}; {STEP}; {STEP}; {STEP}");
        let mut run =
            sandbox.start(&format!("{options} --set stall.steps=2 --set stall.action=warn"), &agent, UNTIL_GO);
        let names = ["start custom", "attempt 1", "chat claude-haiku-4-5", "execute_tool shell", "incident stall"];
        let [start, attempt, call, step, stall] = names.map(|name| span(&collector, name));
        sandbox.write("go", "");
        finish(&mut run);
        let (whole, whole_attempt) = (span(&collector, "run custom"), span(&collector, "invoke_agent custom"));
        assert_eq!((&start["traceId"], &start["parentSpanId"]), (&TRACE.into(), &LAUNCHER.into()));
        assert_eq!([&attempt, &whole].map(|span| &span["parentSpanId"]), [&start["spanId"]; 2]);
        assert_eq!([&step, &call, &stall, &whole_attempt].map(|span| &span["parentSpanId"]), [&attempt["spanId"]; 4]);
        assert_eq!(sandbox.read("../given"), format!("00-{TRACE}-{}-01", attempt["spanId"].as_str().unwrap()));
        eventually("the last log line", || everything(&collector).contains("loopwarden.run_ended").then_some(()));
        assert_eq!((spans(&collector).len(), sandbox.daemons_on_demand().is_empty()), (9, !options.is_empty()));
    }
}

#[test]
fn content_and_credentials_stay_out_unless_policy_asks_for_content() {
    let (mut sandbox, collector) = exporting();
    sandbox.set("OTEL_EXPORTER_OTLP_HEADERS", "x-team=quiet%20words");
    sandbox.run("--set stall.steps=2", &[FAILED_STEP; 3].join("\n"));
    span(&collector, "run custom");
    eventually("the last log line", || everything(&collector).contains("loopwarden.run_ended").then_some(()));
    assert!(!everything(&collector).contains("no rule"));
    assert!(collector.requests().iter().all(|request| request.headers["x-team"] == "quiet words"));
    assert_eq!(sandbox.sh("grep -rl quiet.*words ../state --exclude='*.sock' || echo nowhere"), "nowhere");
    sandbox.run("--policy ci --set otlp.content=true", FAILED_STEP);
    assert_has(everything(&collector), "no rule");
}

#[test]
fn what_a_failing_collector_and_a_killed_daemon_missed_arrives_once() {
    let (sandbox, collector) = exporting();
    collector.answer(|_| Some(503));
    assert_eq!(text(&sandbox.run("", STEP).stderr), "");
    eventually("a first try", || collector.requests().pop());
    signal(sandbox.daemons_on_demand()[0], Signal::SIGKILL);
    eventually("its death", || sandbox.processes().is_empty().then_some(()));
    collector.answer(|_| Some(200));
    sandbox.sh("env -u OTEL_EXPORTER_OTLP_ENDPOINT loopwarden run --set retention.age=9d -- true");
    span(&collector, "run custom");
    eventually("the daemon to finish", || sandbox.processes().is_empty().then_some(()));
    assert_eq!(spans(&collector).len(), 5);
}

#[test]
fn a_hung_dead_or_refusing_collector_fails_no_run_and_is_named() {
    for (status, reason) in [(None, "traces (no answer in time)"), (Some(503), "503"), (Some(401), "401")] {
        let (sandbox, collector) = exporting();
        collector.answer(move |_| status);
        let output = sandbox.run("--policy ci", "echo worked; exit 7");
        assert_eq!((output.status.code(), text(&output.stdout)), (Some(7), "worked\n".to_owned()));
        assert_has(text(&output.stderr), reason);
    }
    let output =
        Sandbox::new().run(&format!("--policy ci --set otlp.endpoint=http://127.0.0.1:{}", free_port()), "exit 7");
    assert_eq!(output.status.code(), Some(7));
    assert_has(text(&output.stderr), "refused");
    let output = Sandbox::new().script("OTEL_EXPORTER_OTLP_ENDPOINT=nowhere loopwarden run -- true").output().unwrap();
    assert!(output.status.success() && text(&output.stderr).contains("nothing is exported"));
}

#[test]
fn an_unsampled_trace_has_no_spans_and_a_garbled_one_is_replaced() {
    let (mut sandbox, collector) = exporting();
    sandbox.set("TRACEPARENT", format!("00-{TRACE}-{LAUNCHER}-00"));
    assert!(text(&sandbox.run("--policy ci", "echo $TRACEPARENT").stdout).ends_with("-00\n"));
    assert!(spans(&collector).is_empty() && everything(&collector).contains("loopwarden_runs_ended_total"));
    sandbox.set("TRACEPARENT", "00-xyz");
    sandbox.run("--policy ci", "true");
    assert_eq!(span(&collector, "start custom")["parentSpanId"], "");
}

#[test]
fn serve_exports_the_runs_that_name_no_collector_and_its_own_work() {
    let (sandbox, collector) = exporting();
    let served = sandbox.serve("");
    sandbox.sh("env -u OTEL_EXPORTER_OTLP_ENDPOINT loopwarden run -- true");
    served.call("GET", "/api/v1/runs/last");
    span(&collector, "run custom");
    span(&collector, "GET /api/v1/runs/{run}");
}

#[test]
fn a_run_beside_a_scraped_serve_pushes_no_metrics() {
    let (sandbox, collector) = exporting();
    let served = sandbox.serve("--set otlp.enabled=false");
    let pushes = || collector.requests().iter().filter(|request| request.path == "/v1/metrics").count();
    served.scrape();
    sandbox.run("--policy ci", "true");
    assert_eq!((pushes(), spans(&collector).len(), served.metric("runs_ended_total")), (0, 4, 1.0));
    sandbox.sh("rm ../state/scraped");
    sandbox.run("--policy ci", "true");
    assert!(pushes() > 0);
}

#[test]
fn a_collectors_partial_success_is_reported_and_not_sent_again() {
    use axum::body::Bytes;
    // In protobuf: a partial_success with the count 2 and the message "old".
    let answers = [
        ("http/json", &br#"{"partialSuccess":{"rejectedSpans":"2","errorMessage":"old"}}"#[..]),
        ("http/protobuf", b"\x0a\x07\x08\x02\x12\x03old"),
    ];
    for (protocol, answer) in answers {
        let url = serve(axum::Router::new().fallback(async move || Bytes::from_static(answer)));
        let output = Sandbox::new()
            .run(&format!("--policy ci --set otlp.endpoint={url} --set otlp.protocol={protocol}"), "true");
        assert_has(text(&output.stderr), "traces (the collector rejected 2 of them: old)");
    }
}

#[test]
fn a_collector_that_asks_for_a_pause_gets_it() {
    let (sandbox, times) = (Sandbox::new(), std::sync::Arc::new(std::sync::Mutex::new(Vec::new())));
    let seen = times.clone();
    let refuse = async move || {
        seen.lock().unwrap().push(std::time::Instant::now());
        (axum::http::StatusCode::TOO_MANY_REQUESTS, [("retry-after", "3")])
    };
    let url = serve(axum::Router::new().fallback(refuse));
    sandbox.sh(&format!("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={url} loopwarden run -- true"));
    let gap =
        eventually("a second try", || times.lock().unwrap().first_chunk().map(|[first, second]| *second - *first));
    assert!(gap.as_secs() >= 3, "{gap:?}");
}
