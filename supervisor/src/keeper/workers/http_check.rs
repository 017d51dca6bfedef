//! The HTTP health check. A server that fails is unhealthy, and a request that we could not make is unknown.

use loopwarden_model::Health;
use loopwarden_model::text::rounded;
use loopwarden_probes::{health, redact};
use reqwest::Url;
use std::time::Duration;

pub fn check(url: &str, timeout: Duration) -> (Health, String) {
    let error = match crate::http::get_status(url, timeout) {
        Ok(status) if status.as_u16() < 400 => return (Health::Healthy, "it passed".to_owned()),
        Ok(status) => return (Health::Unhealthy, format!("http status: {}", status.as_u16())),
        Err(error) => error,
    };
    let reason = redact::quote(&error.root_cause().to_string(), 200);
    match error.downcast_ref::<reqwest::Error>() {
        Some(error) if error.is_timeout() => (Health::Unhealthy, format!("no answer within {}", rounded(timeout))),
        Some(error) if error.is_connect() => connection_failure(url, timeout).unwrap_or((Health::Unknown, reason)),
        Some(error) if error.is_request() => (Health::Unhealthy, reason),
        Some(_) | None => (Health::Unknown, reason),
    }
}

/// The client reports the error of only one of a name's addresses, so the TCP check is asked to try them all.
fn connection_failure(url: &str, timeout: Duration) -> Option<(Health, String)> {
    let url = Url::parse(url).ok()?;
    let address = format!("{}:{}", url.host_str()?, url.port_or_known_default()?);
    Some(health::tcp(&address, timeout)).filter(|(health, _)| *health != Health::Healthy)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};
    use std::net::TcpListener;

    #[test]
    fn only_an_answer_below_400_is_healthy() {
        for (answer, expected) in [
            ("HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n", Health::Healthy),
            ("HTTP/1.1 302 Found\r\nlocation: /elsewhere\r\n\r\n", Health::Healthy),
            ("HTTP/1.1 404 Not Found\r\n\r\n", Health::Unhealthy),
            ("not HTTP\r\n\r\n", Health::Unhealthy),
            ("", Health::Unhealthy),
        ] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let url = format!("http://{}/", listener.local_addr().unwrap());
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let (mut client, _) = listener.accept().unwrap();
                    assert!(client.read(&mut [0; 1024]).unwrap() > 0);
                    client.write_all(answer.as_bytes()).unwrap();
                });
                assert_eq!(check(&url, Duration::from_secs(30)).0, expected, "{answer}");
            });
        }
    }

    #[test]
    fn a_silent_or_closed_port_is_unhealthy_and_a_bad_url_is_unknown() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let health = |url| check(url, Duration::from_millis(200)).0;
        assert_eq!(health(&url), Health::Unhealthy);
        drop(listener);
        assert_eq!([health(&url), health("http://[")], [Health::Unhealthy, Health::Unknown]);
    }
}
