//! A server on loopback that keeps what it is sent, a client, and the daemon as a user starts it.

use super::{BINARY, Sandbox, eventually};
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, StatusCode, Uri};
use serde_json::Value;
use std::process::Child;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Serves until the test's process ends, and returns the URL.
pub fn serve(routes: axum::Router) -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::spawn(move || {
        let routes = routes.layer(DefaultBodyLimit::disable());
        runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            axum::serve(axum::serve::ListenerExt::tap_io(listener, |stream| stream.set_nodelay(true).unwrap()), routes)
                .await
        })
    });
    url
}

#[derive(Clone)]
pub struct Received {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// `None` if it got no answer.
    pub status: Option<u16>,
}

impl Received {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

type Manner = Box<dyn FnMut(&Received) -> Option<u16> + Send>;

pub struct Receiver {
    pub url: String,
    state: Arc<Mutex<(Vec<Received>, Manner)>>,
}

impl Receiver {
    pub fn start() -> Self {
        let state: Arc<Mutex<(Vec<Received>, Manner)>> = Arc::new(Mutex::new((Vec::new(), Box::new(|_| Some(200)))));
        let shared = state.clone();
        let take = async move |uri: Uri, headers: HeaderMap, body: Bytes| {
            let mut request = Received { path: uri.to_string(), headers, body, status: None };
            let status = (shared.lock().unwrap().1)(&request);
            request.status = status;
            shared.lock().unwrap().0.push(request);
            match status {
                Some(status) => (StatusCode::from_u16(status).unwrap(), [("retry-after", "1")], "{}"),
                None => std::future::pending().await,
            }
        };
        Self { url: serve(axum::Router::new().fallback(take)), state }
    }

    /// With this status, or never.
    pub fn answer(&self, manner: impl FnMut(&Received) -> Option<u16> + Send + 'static) {
        self.state.lock().unwrap().1 = Box::new(manner);
    }

    pub fn requests(&self) -> Vec<Received> {
        self.state.lock().unwrap().0.clone()
    }

    #[track_caller]
    pub fn first(&self) -> Received {
        eventually("a request", || self.requests().into_iter().next())
    }

    pub fn accepted(&self) -> Vec<Received> {
        self.requests().into_iter().filter(|request| request.status == Some(200)).collect()
    }
}

/// A model that answers slowly, and the most calls that it has had at once.
pub fn slow_upstream(takes: Duration) -> (String, Arc<AtomicUsize>) {
    let (now, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let peak = most.clone();
    let answer = async move || {
        peak.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst);
        tokio::time::sleep(takes).await;
        now.fetch_sub(1, SeqCst);
        r#"{"usage":{"prompt_tokens":9,"completion_tokens":1}}"#
    };
    (serve(axum::Router::new().fallback(answer)), most)
}

pub fn client() -> ureq::Agent {
    ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent()
}

/// `None` if nothing answers.
pub fn request(method: &str, url: &str, headers: &[(&str, &str)], body: &[u8]) -> Option<(u16, String)> {
    let builder = ureq::http::Request::builder().method(method).uri(url);
    let request = headers.iter().fold(builder, |request, (name, value)| request.header(*name, *value));
    let mut response = client().run(request.body(body).unwrap()).ok()?;
    Some((response.status().as_u16(), response.body_mut().read_to_string().ok()?))
}

pub fn get(url: &str) -> Option<String> {
    request("GET", url, &[], b"").filter(|(status, _)| *status == 200).map(|(_, body)| body)
}

/// A port that was free a moment ago.
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub struct Served {
    pub url: String,
    pub token: String,
    pub process: Child,
}

impl Sandbox {
    pub fn serve(&self, options: &str) -> Served {
        self.serve_on(0, options)
    }

    /// Its log is in `../serve.log`.
    pub fn serve_on(&self, port: u16, options: &str) -> Served {
        let mut command = self.command(BINARY);
        command.args(["serve", "--listen", &format!("127.0.0.1:{port}")]).args(options.split_whitespace());
        let process = command.stderr(std::fs::File::create(self.root().join("serve.log")).unwrap()).spawn().unwrap();
        let url = eventually("the daemon", || self.daemon().filter(|(pid, _)| pid.cast_unsigned() == process.id())).1;
        Served { url, token: format!("Bearer {}", self.sh(&format!("loopwarden token {options}"))), process }
    }

    /// Starts a server, whose `PORT` is filled in, and returns its URL once `ready` answers.
    pub fn start_server(&self, command: &str, ready: &str) -> String {
        let port = free_port().to_string();
        self.sh(&format!("({}) >../{port}.log 2>&1 &", command.replace("PORT", &port)));
        let url = format!("http://127.0.0.1:{port}");
        let is_up = (0..3).any(|_| super::within_patience(|| get(&format!("{url}{ready}"))).is_some());
        assert!(is_up, "{command}: {}", self.sh(&format!("tail ../{port}.log")));
        url
    }

    /// The pid and the URL of the last daemon that opened a port.
    pub fn daemon(&self) -> Option<(i32, String)> {
        let place: Value = serde_json::from_slice(&std::fs::read(self.root().join("state/daemon.json")).ok()?).ok()?;
        Some((super::number(&place["pid"]), format!("http://{}", place["address"].as_str()?)))
    }

    /// The pids of the daemons that runs have started.
    pub fn daemons_on_demand(&self) -> Vec<i32> {
        let daemons = self.processes().into_iter().filter(|entry| entry.command().contains("--on-demand"));
        daemons.map(|entry| entry.id.pid).collect()
    }
}

impl Served {
    pub fn call(&self, method: &str, path: &str) -> (u16, Value) {
        self.send(method, path, b"")
    }

    pub fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        self.send("POST", path, body.to_string().as_bytes())
    }

    fn send(&self, method: &str, path: &str, body: &[u8]) -> (u16, Value) {
        let (status, body) =
            request(method, &format!("{}{path}", self.url), &[("authorization", &self.token)], body).unwrap();
        (status, serde_json::from_str(&body).unwrap_or_default())
    }

    pub fn metrics(&self) -> String {
        get(&format!("{}/metrics", self.url)).unwrap()
    }

    /// As Prometheus asks.
    pub fn try_scrape(&self) -> Option<String> {
        let header = [("x-prometheus-scrape-timeout-seconds", "10")];
        Some(request("GET", &format!("{}/metrics", self.url), &header, b"")?.1)
    }

    pub fn scrape(&self) -> String {
        self.try_scrape().unwrap()
    }

    /// The sum of the series whose lines hold all these words.
    pub fn metric(&self, words: &str) -> f64 {
        let (text, name) = (self.metrics(), format!("loopwarden_{}", words.split(' ').next().unwrap()));
        let is_wanted = |line: &&str| {
            line.split(['{', ' ']).next() == Some(&name) && words.split(' ').all(|word| line.contains(word))
        };
        let values: Vec<f64> =
            text.lines().filter(is_wanted).map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        assert!(!values.is_empty(), "no {words} in:\n{text}");
        values.iter().sum()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
