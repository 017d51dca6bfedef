//! The gateway between a client and a scripted upstream. The test makes the calls, with the URL that the agent was given.

use crate::support::web::*;
use crate::support::*;
use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::process::Child;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const ASK: &[u8] = br#"{"model":"one","max_tokens":80,"messages":[{"role":"user","content":"hello"}]}"#;
const ANSWER: &str =
    r#"{"model":"one","choices":[{"message":{"content":"hi"}}],"usage":{"prompt_tokens":90,"completion_tokens":10}}"#;

struct Gated {
    run: Child,
    url: String,
}

impl Gated {
    fn start(sandbox: &Sandbox, upstream: &str, options: &str) -> Self {
        let options = format!("--set gateway.enabled=true --set gateway.upstream={upstream} {options}");
        let run = sandbox.start(&options, "echo $LOOPWARDEN_GATEWAY_URL >url", UNTIL_GO);
        Self { run, url: sandbox.read("url") }
    }

    fn ask(&self) -> Option<(u16, String)> {
        request("POST", &format!("{}/v1/chat/completions", self.url), &[], ASK)
    }

    /// Returns the connection once `wanted` has come on it.
    fn stream_until(&self, wanted: &str) -> std::net::TcpStream {
        let (address, token) = self.url.trim_start_matches("http://").split_once('/').unwrap();
        let mut connection = std::net::TcpStream::connect(address).unwrap();
        let head =
            format!("POST /{token}/v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {}\r\n\r\n", ASK.len());
        connection.write_all(&[head.as_bytes(), ASK].concat()).unwrap();
        let (mut seen, mut byte) = (Vec::new(), [0]);
        while !seen.ends_with(wanted.as_bytes()) {
            connection.read_exact(&mut byte).unwrap();
            seen.extend(byte);
        }
        connection
    }

    fn end(mut self, sandbox: &Sandbox) -> Value {
        sandbox.write("go", "");
        finish(&mut self.run);
        sandbox.report()
    }
}

fn answering() -> String {
    serve(Router::new().fallback(async || ANSWER))
}

/// Sends one chunk and then nothing. The count is of the streams that are still open, plus one.
fn hanging() -> (String, Arc<()>) {
    let open = Arc::new(());
    let weak = Arc::downgrade(&open);
    let answer = async move || {
        let held = weak.upgrade();
        let chunks = stream::iter([Ok::<_, String>("data: {\"first\":1}\n\n")]).chain(stream::pending());
        Body::from_stream(chunks.inspect(move |_| drop(held.clone())))
    };
    (serve(Router::new().fallback(answer)), open)
}

fn tokens(report: &Value) -> [i32; 3] {
    ["input_tokens", "cached_tokens", "output_tokens"].map(|field| number(&report["usage"][field]))
}

#[test]
fn bytes_headers_and_errors_pass_unchanged_to_the_users_own_upstream() {
    let mut sandbox = Sandbox::new();
    let echo = async |uri: Uri, headers: HeaderMap, body: Bytes| {
        let seen = [("x-uri", uri.to_string()), ("x-key", headers["authorization"].to_str().unwrap().to_owned())];
        (StatusCode::IM_A_TEAPOT, seen, body)
    };
    sandbox.set("OPENAI_BASE_URL", serve(Router::new().fallback(echo)) + "/own/v1");
    let mut run = sandbox.start("--set gateway.enabled=true", "echo $OPENAI_BASE_URL >url", UNTIL_GO);
    let (url, body) = (sandbox.read("url") + "/chat/completions?a=%20b", b"\xff not JSON".repeat(4 << 20));
    let mut answer = client().post(url).header("authorization", "Bearer made-up-1234").send(&body).unwrap();
    assert_eq!(answer.status(), 418);
    assert_eq!(
        ["x-uri", "x-key"].map(|name| &answer.headers()[name]),
        ["/own/v1/chat/completions?a=%20b", "Bearer made-up-1234"]
    );
    assert!(answer.body_mut().with_config().read_to_vec().unwrap() == body);
    sandbox.write("go", "");
    finish(&mut run);
    assert_eq!(sandbox.sh("grep -rl made-up-1234 ../state; true"), "");
}

#[test]
fn every_format_is_metered_streamed_or_not() {
    let anthropic = json!({ "input_tokens": 70, "cache_read_input_tokens": 30, "output_tokens": 7 });
    let responses = json!({ "input_tokens": 100, "input_tokens_details": { "cached_tokens": 30 }, "output_tokens": 7 });
    let chat =
        json!({ "prompt_tokens": 100, "prompt_tokens_details": { "cached_tokens": 30 }, "completion_tokens": 7 });
    let deepseek = json!({ "prompt_tokens": 100, "prompt_cache_hit_tokens": 30, "prompt_cache_miss_tokens": 70, "completion_tokens": 7 });
    let gemini = json!({ "promptTokenCount": 100, "cachedContentTokenCount": 30, "candidatesTokenCount": 4, "thoughtsTokenCount": 3 });
    let event = |data: Value| format!("data: {data}\r\n\r\n");
    let start = json!({ "type": "message_start", "message": { "usage": { "input_tokens": 70, "cache_read_input_tokens": 30, "output_tokens": 1 } } });
    let answers = [
        ("messages", json!({ "type": "message", "usage": anthropic }).to_string()),
        ("messages", event(start) + &event(json!({ "type": "message_delta", "usage": { "output_tokens": 7 } }))),
        ("responses", json!({ "object": "response", "usage": responses }).to_string()),
        ("responses", event(json!({ "type": "response.completed", "response": { "usage": responses } }))),
        ("chat/completions", json!({ "usage": chat }).to_string()),
        (
            "chat/completions",
            event(json!({ "usage": null })) + &event(json!({ "usage": deepseek })) + "data: [DONE]\n\n",
        ),
        ("models/one:generateContent", json!({ "usageMetadata": gemini }).to_string()),
        ("models/one:streamGenerateContent", event(json!({ "usageMetadata": gemini })).repeat(2)),
    ];
    let sandbox = Sandbox::new();
    let gated = Gated::start(&sandbox, &serve(Router::new().fallback(async |body: Bytes| body)), "");
    for (calls, (path, answer)) in (1..).zip(answers) {
        request("POST", &format!("{}/v1/{path}", gated.url), &[], answer.as_bytes()).unwrap();
        let report =
            sandbox.report_when(path, |run| number(&run["model_calls"]) + number(&run["unmetered_calls"]) == calls);
        assert_eq!(tokens(&report), [100 * calls, 30 * calls, 7 * calls], "{answer}");
    }
}

#[test]
fn a_compressed_answer_is_metered_and_one_that_cannot_be_read_is_unmetered() {
    let sandbox = Sandbox::new();
    let echo =
        async |headers: HeaderMap, body: Bytes| ([("content-encoding", headers["content-encoding"].clone())], body);
    let gated = Gated::start(&sandbox, &serve(Router::new().fallback(echo)), "--set budget.tokens=9999");
    sandbox.write("answer", ANSWER);
    for body in [sandbox.script("gzip <answer").output().unwrap().stdout, b"torn".into()] {
        let call = client().post(format!("{}/v1/chat/completions", gated.url)).header("content-encoding", "gzip");
        assert_eq!(call.send(&body).unwrap().body_mut().read_to_vec().unwrap(), body);
    }
    let report = gated.end(&sandbox);
    assert_eq!((tokens(&report), number(&report["unmetered_calls"])), ([90, 0, 10], 1));
    assert_eq!(column(&report["incidents"], "kind"), ["unmetered"]);
}

#[test]
fn only_its_own_run_and_upstream_are_served() {
    let (sandbox, upstream) = (Sandbox::new(), Receiver::start());
    let gated = Gated::start(&sandbox, &upstream.url, "");
    let (origin, token) = gated.url.rsplit_once('/').unwrap();
    for path in [
        "/v1/messages".to_owned(),
        format!("/{}/v1/messages", "0".repeat(token.len())),
        format!("/{token}/openai/%2e%2e/admin"),
    ] {
        assert_eq!(request("POST", &format!("{origin}{path}"), &[], ASK).unwrap().0, 403, "{path}");
    }
    assert_eq!(upstream.requests().len(), 0);
}

#[test]
fn a_client_that_hangs_up_cancels_the_call_and_frees_its_place() {
    let (sandbox, (upstream, open)) = (Sandbox::new(), hanging());
    let gated = Gated::start(&sandbox, &upstream, "--set provider.concurrent_calls=1 --set budget.tokens=40");
    for _ in 0..2 {
        drop(gated.stream_until("first"));
        eventually("the upstream call to be cancelled", || (Arc::strong_count(&open) == 1).then_some(()));
    }
}

#[test]
fn a_silent_stream_is_cut_so_that_the_agent_retries() {
    let (sandbox, (upstream, _open)) = (Sandbox::new(), hanging());
    let gated = Gated::start(&sandbox, &upstream, "--set gateway.silence=300ms");
    assert_eq!(gated.ask(), None);
    assert_has(&gated.end(&sandbox)["agents"][0]["last_api_error"], "the stream brought nothing");
}

#[test]
fn a_call_held_too_long_gets_a_429_and_a_spent_budget_a_402() {
    let sandbox = Sandbox::new();
    let gated = Gated::start(&sandbox, &answering(), "--set provider.requests=1/h --set gateway.hold=2s");
    assert_eq!([gated.ask(), gated.ask()].map(|answer| answer.unwrap().0), [200, 429]);
    let sandbox = Sandbox::new();
    let mut gated = Gated::start(&sandbox, &answering(), "--set budget.tokens=250");
    let answered = std::thread::scope(|scope| {
        [0; 20].map(|_| scope.spawn(|| gated.ask())).map(|call| call.join().unwrap().map(|(status, _)| status))
    });
    assert_eq!(answered.iter().filter(|status| **status == Some(200)).count(), 3, "{answered:?}");
    assert!(answered.iter().all(|status| matches!(status, Some(200 | 402) | None)), "{answered:?}");
    assert_eq!(finish(&mut gated.run).code(), Some(124));
}

#[test]
fn calls_that_are_reported_as_steps_count_toward_the_gateways_budget() {
    let prices = "price = [{ model = 'one', input = 10000, output = 10000 }]";
    for (budget, message) in [("tokens=1000", "spent: 1050 of 1000"), ("cost=10", "10.50")] {
        let sandbox = Sandbox::with_policy(prices);
        let mut gated = Gated::start(&sandbox, &answering(), &format!("--set budget.{budget}"));
        let steps = sandbox.journal(&sandbox.report()).with_file_name("steps.jsonl");
        let call = json!({ "model": "one", "usage": { "input_tokens": 850, "output_tokens": 0 } });
        sandbox.sh(&format!("echo '{call}' >>{}", steps.display()));
        sandbox.report_when("the reported call", |run| run["model_calls"] == 1);
        assert_eq!((0..20).take_while(|_| gated.ask().is_some_and(|(status, _)| status == 200)).count(), 2);
        assert_eq!(finish(&mut gated.run).code(), Some(124));
        let report = sandbox.report();
        assert_eq!(tokens(&report), [1030, 0, 20]);
        assert_has(&report["cause"]["summary"], message);
    }
}

#[test]
fn a_limit_on_calls_says_that_it_needs_the_gateway() {
    let sandbox = Sandbox::new();
    for limit in ["requests=9/min", "tokens=9/min", "concurrent_calls=9"] {
        let output = sandbox.run(&format!("--set provider.{limit}"), "true");
        assert!(output.status.success());
        assert_has(text(&output.stderr), "set gateway.enabled");
    }
    for options in ["--set provider.account=team", "--set provider.requests=9/min --set gateway.enabled=true"] {
        assert_eq!(text(&sandbox.run(options, "true").stderr), "");
    }
}

#[test]
fn concurrent_calls_are_limited_across_runs() {
    let (sandbox, (upstream, most)) = (Sandbox::new(), slow_upstream(Duration::from_millis(50)));
    let runs = [0; 3].map(|_| Gated::start(&sandbox, &upstream, "--set provider.concurrent_calls=2"));
    std::thread::scope(|scope| {
        for gated in runs.iter().cycle().take(18) {
            scope.spawn(|| assert_eq!(gated.ask().unwrap().0, 200));
        }
    });
    assert_eq!(most.load(SeqCst), 2);
}

#[test]
fn ten_runs_meet_one_retry_after_and_all_finish() {
    let (sandbox, refused) = (Sandbox::new(), Arc::new(Mutex::new(Vec::<Instant>::new())));
    let shared = refused.clone();
    let upstream = serve(Router::new().fallback(async move || {
        let mut refused = shared.lock().unwrap();
        if refused.first().is_some_and(|first| first.elapsed() >= Duration::from_secs(3)) {
            return ANSWER.into_response();
        }
        refused.push(Instant::now());
        (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "3")], "slow down").into_response()
    }));
    let runs = [0; 10].map(|_| Gated::start(&sandbox, &upstream, ""));
    std::thread::scope(|scope| {
        for gated in &runs {
            // As a client that takes no notice of Retry-After.
            scope.spawn(|| eventually("an answer", || gated.ask().filter(|(status, _)| *status == 200)));
        }
    });
    let reached = refused.lock().unwrap().len();
    assert!(reached <= 3, "{reached} requests reached the upstream");
    assert_eq!(column(&sandbox.json("incidents --all"), "kind"), ["throttled"]);
    for gated in runs {
        gated.end(&sandbox);
    }
    assert_eq!(column(&sandbox.json("ps --all"), "outcome"), ["done"; 10]);
}

#[test]
fn promise_calls_go_on_under_the_runs_own_limits_when_the_daemon_hangs_or_dies() {
    for fate in [Signal::SIGSTOP, Signal::SIGKILL] {
        let sandbox = Sandbox::new();
        let gated = Gated::start(&sandbox, &answering(), "--set provider.requests=2/h --set gateway.hold=3s");
        signal(sandbox.daemons_on_demand()[0], fate);
        assert_eq!(gated.ask(), Some((200, ANSWER.to_owned())));
        if fate == Signal::SIGSTOP {
            assert!((0..2).any(|_| gated.ask().unwrap().0 == 429));
        }
    }
}

#[test]
fn a_throttling_that_no_daemon_heard_of_is_told_to_the_next() {
    let (sandbox, refuse) = (Sandbox::new(), async || (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "600")]));
    let gated = Gated::start(&sandbox, &serve(Router::new().fallback(refuse)), "");
    let daemon = sandbox.daemons_on_demand()[0];
    freeze(daemon);
    assert_eq!(gated.ask().unwrap().0, 429);
    signal(daemon, Signal::SIGKILL);
    eventually("the incident", || (sandbox.open_kinds() == ["throttled"]).then_some(()));
    assert_eq!(column(&sandbox.json("breakers"), "state"), ["open"]);
}

#[test]
fn a_run_that_only_watches_waits_for_a_slow_answer() {
    let (sandbox, (upstream, _)) = (Sandbox::new(), slow_upstream(Duration::from_millis(300)));
    for (options, status) in [("", 502), ("--watch-only", 200)] {
        let gated = Gated::start(&sandbox, &upstream, &format!("--set gateway.patience=10ms {options}"));
        assert_eq!(gated.ask().unwrap().0, status);
    }
}
