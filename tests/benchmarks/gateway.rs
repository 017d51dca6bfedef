//! What the gateway adds to a call, beside nginx and LiteLLM. With both on PATH, run `cargo bench --bench gateway`.
#![allow(clippy::unwrap_used, reason = "a benchmark may panic")]

mod figures;
#[path = "../support/mod.rs"]
mod support;

use axum::body::{Body, Bytes};
use axum::response::IntoResponse;
use figures::{median, median_seconds};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use support::Sandbox;
use support::web::{client, serve};

const CONNECTIONS: usize = 16;
const LOAD_LASTS: Duration = Duration::from_secs(5);
const KEY: &str = "Bearer sk-made-up-0123456789abcdef0123456789abcdef0123456789abcdef";
const CHUNKS: usize = 300;
const NGINX: &str = "daemon off; master_process off; pid nginx.pid; events {}
    http { access_log off; upstream model { server UPSTREAM; keepalive 32; }
    server { listen 127.0.0.1:PORT; client_body_buffer_size 1m; keepalive_requests 1000000;
    location / { proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection ''; proxy_buffering off; } } }";

static BEGAN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A conversation of 100 KB, most of it tool results.
fn request(is_streamed: bool) -> Vec<u8> {
    let turn = |number: usize| {
        let (id, function) = (
            format!("call_{number}"),
            json!({ "name": "bash", "arguments": format!(r#"{{"command":"cat {number}.rs"}}"#) }),
        );
        [
            json!({ "role": "assistant", "tool_calls": [{ "id": id, "type": "function", "function": function }] }),
            json!({ "role": "tool", "tool_call_id": id, "content": "let answer = compute(\"question\");\n".repeat(50) }),
        ]
    };
    let messages: Vec<_> =
        [json!({ "role": "user", "content": "begin" })].into_iter().chain((0..50).flat_map(turn)).collect();
    let mut request = json!({ "model": "one", "messages": messages });
    is_streamed.then(|| request["stream"] = true.into());
    request.to_string().into()
}

/// Each chunk of a stream holds the time at which it was sent.
async fn model(body: Bytes) -> axum::response::Response {
    let is_streamed =
        [&body[..200], &body[body.len() - 200..]].iter().any(|end| support::text(end).contains("stream\":true"));
    let answer = |part: &str, content: String| {
        let usage = json!({ "prompt_tokens": 25_000, "completion_tokens": 10, "total_tokens": 25_010 });
        json!({ "id": "1", "model": "one", "choices": [{ "index": 0, part: { "role": "assistant", "content": content } }], "usage": usage })
    };
    if !is_streamed {
        return axum::Json(answer("message", "done".to_owned())).into_response();
    }
    let chunks = stream::iter(0..CHUNKS).then(move |_| async move {
        tokio::time::sleep(Duration::from_millis(10)).await;
        Ok::<_, String>(format!("data: {}\n\n", answer("delta", BEGAN.elapsed().as_secs_f64().to_string())))
    });
    ([("content-type", "text/event-stream")], Body::from_stream(chunks)).into_response()
}

/// Seconds for a call, calls a second, and seconds for a chunk.
fn measure(base: &str) -> [f64; 3] {
    let (url, whole) = (format!("{base}/v1/chat/completions"), request(false));
    let post = |agent: &ureq::Agent, body: &[u8]| {
        let answer = agent.post(&url).content_type("application/json").header("authorization", KEY).send(body).unwrap();
        assert_eq!(answer.status(), 200);
        answer.into_body()
    };
    let (agent, call) = (client(), |agent: &ureq::Agent| drop(post(agent, &whole).read_to_vec().unwrap()));
    let latency = median_seconds(1001, || call(&agent));
    let delay = |line: String| {
        let (now, chunk) =
            (BEGAN.elapsed().as_secs_f64(), serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok()?);
        Some(now - chunk["choices"][0]["delta"]["content"].as_str()?.parse::<f64>().ok()?)
    };
    let chunk = median(
        BufReader::new(post(&agent, &request(true)).into_reader())
            .lines()
            .map(Result::unwrap)
            .filter_map(delay)
            .collect(),
    );
    let began = Instant::now();
    let keep_calling = || {
        let agent = client();
        (0..u32::MAX)
            .take_while(|_| began.elapsed() < LOAD_LASTS)
            .map(|_| call(&agent))
            .fold(0.0, |calls, ()| calls + 1.0)
    };
    let calls: f64 = std::thread::scope(|scope| {
        [(); CONNECTIONS].map(|()| scope.spawn(keep_calling)).map(|caller| caller.join().unwrap()).iter().sum()
    });
    [latency, calls / began.elapsed().as_secs_f64(), chunk]
}

fn main() {
    let upstream = serve(axum::Router::new().fallback(axum::routing::post(model).get(async || "up")));
    let direct = measure(&upstream);
    println!("{:<11} {:>14} {:>8} {:>15}", "", "call, ms added", "calls/s", "chunk, ms added");
    let row = |name: &str, [latency, rate, chunk]: [f64; 3]| {
        println!(
            "{name:<11} {:>14.2} {rate:>8.0} {:>15.2}",
            1000.0 * (latency - direct[0]),
            1000.0 * (chunk - direct[2])
        );
    };
    row("direct", direct);
    {
        let sandbox = Sandbox::new();
        let options = format!("--set gateway.enabled=true --set gateway.upstream={upstream}");
        let mut run = sandbox.start(&options, "echo $LOOPWARDEN_GATEWAY_URL >url", "exec sleep 600");
        row("loopwarden", measure(&sandbox.read("url")));
        let report = sandbox.json("stop last");
        assert!(support::number(&report["model_calls"]) > 1001 && report["unmetered_calls"] == 0 && run.wait().is_ok());
    }
    let config = NGINX.replace("UPSTREAM", upstream.trim_start_matches("http://"));
    let model = json!({ "model": "openai/one", "api_base": format!("{upstream}/v1"), "api_key": "made-up" });
    let models = json!({ "general_settings": { "master_key": KEY.trim_start_matches("Bearer ") }, "model_list": [{ "model_name": "one", "litellm_params": model }] });
    for (name, file, command) in [
        ("nginx", config, "sed -i s/P[O]RT/PORT/ config; nginx -p $PWD -e stderr -c config"),
        (
            "LiteLLM",
            models.to_string(),
            "cp config config.yaml; LITELLM_LOCAL_MODEL_COST_MAP=True litellm --config config.yaml --host 127.0.0.1 --port PORT",
        ),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("config", file);
        row(name, measure(&sandbox.start_server(command, "/health/liveliness")));
    }
}
