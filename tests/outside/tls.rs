//! TLS with a private authority, directly and through a real proxy, for everything that we connect to.

use crate::agents::{Cli, sandbox};
use crate::provider::{Provider, shell, usage};
use crate::support::web::*;
use crate::support::*;

/// An address for documentation, which is added to the tests' own loopback. No proxy is used for 127.0.0.1.
const HOST: &str = "192.0.2.7";

fn wait_for_port(host: &str, port: u16) {
    eventually("the port", || std::net::TcpStream::connect((host, port)).ok());
}

/// Makes `../ca.pem`, and a certificate that it has signed.
fn with_authority(sandbox: Sandbox) -> Sandbox {
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    sandbox.sh(&format!(
        "set -e; cd ..; ip address replace {HOST}/32 dev lo; {new} -subj /CN=authority -keyout ca.key -out ca.pem
        {new} -subj /CN=server -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:{HOST} \
            -addext basicConstraints=CA:FALSE -keyout server.key -out server.pem"
    ));
    sandbox
}

/// Puts TLS before a port on loopback, and returns its host and port.
fn behind_tls(sandbox: &Sandbox, url: &str, client_check: &str) -> String {
    let (port, inner) = (free_port(), url.rsplit(':').next().unwrap());
    let listen = format!("OPENSSL-LISTEN:{port},bind={HOST},fork,cert=../server.pem,key=../server.key,{client_check}");
    sandbox.sh(&format!("socat {listen} TCP:127.0.0.1:{inner} >/dev/null 2>&1 &"));
    wait_for_port(HOST, port);
    format!("{HOST}:{port}")
}

fn start_proxy(sandbox: &mut Sandbox) {
    let port = free_port();
    sandbox
        .write("../proxy.conf", format!("Port {port}\nListen 127.0.0.1\nLogLevel Connect\nLogFile \"../proxy.log\"\n"));
    sandbox.sh("tinyproxy -d -c ../proxy.conf >/dev/null 2>&1 &");
    wait_for_port("127.0.0.1", port);
    sandbox.set("HTTPS_PROXY", format!("http://127.0.0.1:{port}"));
}

fn has_proxied(sandbox: &Sandbox, place: &str) -> bool {
    sandbox.sh("cat ../proxy.log || true").contains(&format!("CONNECT {place}"))
}

#[test]
fn a_webhook_and_a_collector_need_their_authority_and_use_the_proxy() {
    for has_proxy in [false, true] {
        let (mut sandbox, [pager, collector]) = (with_authority(Sandbox::new()), [(); 2].map(|()| Receiver::start()));
        let places = [&pager, &collector].map(|receiver| behind_tls(&sandbox, &receiver.url, "verify=0"));
        has_proxy.then(|| start_proxy(&mut sandbox));
        let options = format!("--notify https://{} --set otlp.endpoint=https://{}", places[0], places[1]);
        assert_has(text(&sandbox.run(&format!("--policy ci {options}"), "exit 1").stderr), "UnknownIssuer");
        assert!(pager.requests().is_empty() && collector.requests().is_empty());

        sandbox.set("SSL_CERT_FILE", sandbox.root().join("ca.pem"));
        sandbox.run(&options, "exit 1");
        for receiver in [&pager, &collector] {
            assert_has(receiver.first().headers["user-agent"].to_str().unwrap(), "loopwarden/");
        }
        assert_eq!(places.map(|place| has_proxied(&sandbox, &place)), [has_proxy; 2]);
    }
}

#[test]
fn the_gateway_trusts_and_shows_the_certificates_that_claude_code_would() {
    for has_proxy in [false, true] {
        let (mut sandbox, provider) = (with_authority(sandbox()), Provider::start([shell("touch worked")]));
        let place = behind_tls(&sandbox, &provider.url, "verify=1,cafile=../ca.pem");
        has_proxy.then(|| start_proxy(&mut sandbox));
        for (name, file) in [
            ("NODE_EXTRA_CA_CERTS", "ca.pem"),
            ("CLAUDE_CODE_CLIENT_CERT", "server.pem"),
            ("CLAUDE_CODE_CLIENT_KEY", "server.key"),
        ] {
            sandbox.set(name, sandbox.root().join(file));
        }
        let command = Cli::Claude.headless("loopwarden run --set gateway.enabled=true --", &provider);
        sandbox.sh(&command.replace(&provider.url, &format!("https://{place}")));
        assert_eq!((usage(&sandbox.report()), has_proxied(&sandbox, &place)), (provider.tokens(), has_proxy));
        assert!(sandbox.work.join("worked").exists());
    }
}

#[test]
fn valkey_needs_its_authority_and_is_reached_without_the_proxy() {
    let (mut sandbox, port) = (with_authority(Sandbox::new()), free_port());
    sandbox.sh(&format!("valkey-server --bind 127.0.0.1 --port {port} --daemonize yes --pidfile $PWD/pid"));
    wait_for_port("127.0.0.1", port);
    let place = behind_tls(&sandbox, &format!(":{port}"), "verify=0");
    sandbox.write("../state/policy.toml", format!("cluster.url = 'valkeys://{place}'"));
    start_proxy(&mut sandbox);
    assert_has(text(&sandbox.loopwarden("doctor").stdout), "UnknownIssuer");
    sandbox.set("SSL_CERT_FILE", sandbox.root().join("ca.pem"));
    sandbox.run("--task over-tls", "true");
    let listed = format!("valkey-cli -p {port} hvals 'loopwarden:{{default}}:runs'");
    eventually("the daemon's list", || sandbox.sh(&listed).contains("over-tls").then_some(()));
    assert!(!has_proxied(&sandbox, &place));
}
