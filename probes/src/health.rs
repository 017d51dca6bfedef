//! Runs one health check. A check that cannot run is unknown, which is not unhealthy.

use crate::command::{self, CommandError};
use crate::redact;
use loopwarden_model::Health;
use loopwarden_model::text::rounded;
use std::io::ErrorKind;
use std::net::{TcpStream, ToSocketAddrs};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

pub type Checked = (Health, String);

fn passed() -> Checked {
    (Health::Healthy, "it passed".to_owned())
}

fn because(health: Health, reason: impl std::fmt::Display) -> Checked {
    (health, redact::quote(&reason.to_string(), 200))
}

/// A refusal or timeout by the peer is unhealthy. A problem on our side is unknown.
fn of_connection(error: &std::io::Error) -> Checked {
    use ErrorKind::{ConnectionAborted, ConnectionRefused, ConnectionReset, TimedOut, UnexpectedEof};
    let is_theirs =
        matches!(error.kind(), ConnectionRefused | ConnectionReset | ConnectionAborted | TimedOut | UnexpectedEof);
    because(if is_theirs { Health::Unhealthy } else { Health::Unknown }, error)
}

pub fn command(shell: &mut Command, timeout: Duration) -> Checked {
    let Err(error) = command::output(shell, b"", Instant::now() + timeout) else { return passed() };
    match error.downcast_ref() {
        // The shell could not find or start it.
        Some(CommandError::Failed { code: Some(126 | 127), stderr, .. }) => because(Health::Unknown, stderr),
        Some(CommandError::Failed { code, stderr, .. }) => {
            because(Health::Unhealthy, format!("exit status {} {stderr}", code.unwrap_or(128)))
        }
        Some(CommandError::TimedOut { .. }) => {
            because(Health::Unhealthy, format!("no answer within {}", rounded(timeout)))
        }
        None => because(Health::Unknown, format!("{error:#}")),
    }
}

pub fn tcp(address: &str, timeout: Duration) -> Checked {
    let connect = |address| {
        TcpStream::connect_timeout(&address, timeout).map_or_else(|error| of_connection(&error), |_| passed())
    };
    let results: Vec<Checked> = match address.to_socket_addrs() {
        Ok(addresses) => addresses.map(connect).collect(),
        Err(error) => return because(Health::Unknown, error),
    };
    // Take the best result, since a name often has an IPv4 or IPv6 address that this host cannot reach.
    let best = results.into_iter().max_by_key(|(health, _)| (*health == Health::Healthy, *health == Health::Unhealthy));
    best.unwrap_or_else(|| because(Health::Unknown, "the host name has no address"))
}

pub fn file(path: &Path, max_age: Duration) -> Checked {
    match path.metadata().and_then(|found| found.modified()).map(|at| at.elapsed().unwrap_or_default()) {
        Ok(age) if age <= max_age => passed(),
        Ok(age) => because(Health::Unhealthy, format!("it last changed {} ago", rounded(age))),
        Err(error) => {
            because(if error.kind() == ErrorKind::NotFound { Health::Unhealthy } else { Health::Unknown }, error)
        }
    }
}
