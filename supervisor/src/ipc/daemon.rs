//! The protocol between runs and the daemon, and how a run starts the daemon. Only their user can reach the socket.

use super::framing;
use crate::os::platform;
use crate::store::home::{Home, open_private};
use crate::store::secrets::{Cluster, Credentials};
use anyhow::{Context, Result, bail};
use loopwarden_model::{Directive, Member, RunId, RunMessage};
use loopwarden_telemetry::otlp::Target;
use serde::{Deserialize, Serialize};
use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

pub const SOCKET: &str = "daemon.sock";
pub const LOG: &str = "daemon.log";
const TIMEOUT: Duration = Duration::from_secs(2);
pub const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(5);
const TRY_EVERY: Duration = Duration::from_millis(5);
/// The only variables that an on-demand daemon inherits from the run that starts it.
const INHERITED_VARIABLES: &str = "HOME PATH LANG TZ XDG_CONFIG_HOME XDG_STATE_HOME SSL_CERT_FILE SSL_CERT_DIR LOOPWARDEN_BACKEND \
    HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy";

/// A run's first message to each daemon. Its secrets stay in the daemon's memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    pub member: Member,
    /// If false, the run only joins a running daemon, and does not keep that daemon alive.
    pub is_needed: bool,
    #[serde(rename = "has_place")]
    pub is_admitted: bool,
    pub policy: serde_json::Value,
    pub otlp: Option<Target>,
    pub token: Option<String>,
    pub heartbeat: Option<String>,
    /// One for each of the policy's notifiers.
    pub notifiers: Vec<Option<Credentials>>,
    pub cluster: Option<Cluster>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToDaemon {
    Hello(Box<Hello>),
    /// From `serve`, to a daemon that a run started.
    #[serde(rename = "make_way")]
    Shutdown,
    #[serde(rename = "word")]
    RunMessage(RunMessage),
    Trip {
        name: String,
        why: String,
        until: jiff::Timestamp,
    },
    Reset(String),
    /// From a command, for runs that are owed messages: what it found for each of their notifiers.
    NotifierSecrets(Vec<(RunId, Vec<Option<Credentials>>)>),
    AskStatus,
    /// The daemon confirms at once, and then sends `Tested`.
    TestNotifiers {
        policy: serde_json::Value,
        credentials: Vec<Result<Credentials, String>>,
        directory: Option<loopwarden_model::StoredPath>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    /// What the daemon could not do for the run.
    #[serde(rename = "complaint")]
    pub problem: Option<String>,
    #[serde(default)]
    pub has_notifier: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromDaemon {
    Welcome(Welcome),
    Refused(String),
    Directive(Directive),
    /// The daemon is alive, or has carried out the request.
    #[serde(rename = "pulse")]
    KeepAlive,
    Status(Status),
    /// Each notifier's name, and why its test message did not arrive.
    Tested(Vec<(String, Option<String>)>),
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    pub version: String,
    pub is_on_demand: bool,
    pub address: Option<std::net::SocketAddr>,
    /// What is wrong with its policy, ledger or disk.
    pub problems: Vec<String>,
    pub cluster: Option<Cluster>,
    pub cluster_problem: Option<String>,
}

/// `None` if no daemon is running. One that hangs, or is of release 0.1.0, gives an error.
pub fn status(home: &Home) -> Result<Option<Status>> {
    if platform::by_short_path(&home.state, SOCKET, UnixStream::connect).is_err() {
        return Ok(None);
    }
    let (_, FromDaemon::Status(status)) = ask(home, &ToDaemon::AskStatus)? else { bail!("it gave no status") };
    Ok(Some(status))
}

pub type Connection = BufReader<UnixStream>;

/// Sends a message to a daemon that is already running.
pub fn ask(home: &Home, message: &ToDaemon) -> Result<(Connection, FromDaemon)> {
    let stream = platform::by_short_path(&home.state, SOCKET, UnixStream::connect)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    framing::send(&stream, message)?;
    let mut connection = BufReader::new(stream);
    let answer = framing::receive(&mut connection).context("it does not answer")?;
    connection.get_ref().set_read_timeout(None)?;
    Ok((connection, answer))
}

/// Sends a message with no wait for an answer, which a hung or older daemon would not give. Starts a daemon if there is none.
pub fn tell(home: &Home, message: &ToDaemon) -> Result<()> {
    let Ok(stream) = platform::by_short_path(&home.state, SOCKET, UnixStream::connect) else {
        return reach(home, message, &mut None).map(drop);
    };
    stream.set_write_timeout(Some(TIMEOUT))?;
    Ok(framing::send(&stream, message)?)
}

/// Like `ask`, but starts a daemon if there is none. The caller reaps the child that is left in `started`.
pub fn reach(home: &Home, message: &ToDaemon, started: &mut Option<Child>) -> Result<(Connection, FromDaemon)> {
    let began = Instant::now();
    for tries in 0u32.. {
        match ask(home, message) {
            Ok(answered) => return Ok(answered),
            Err(error) if began.elapsed() > TIMEOUT => {
                bail!("the daemon cannot be reached ({error:#}); {} may say why", home.state.join(LOG).display())
            }
            Err(_) => started.take_if(|daemon| !matches!(daemon.try_wait(), Ok(None))),
        };
        // A new daemon exits at once if another holds the lock, and that other may be about to exit too.
        if started.is_none() && tries % 100 == 0 {
            *started = Some(start(home).context("the daemon cannot be started")?);
        }
        std::thread::sleep(TRY_EVERY);
    }
    unreachable!("the time runs out first")
}

fn start(home: &Home) -> std::io::Result<Child> {
    let mut daemon = platform::own_command();
    daemon.args(["serve", "--on-demand"]).current_dir("/").env_clear();
    daemon.envs(INHERITED_VARIABLES.split(' ').filter_map(|name| Some((name, std::env::var_os(name)?))));
    home.pass_to(&mut daemon);
    daemon.stdin(Stdio::null()).stdout(Stdio::null()).stderr(open_private(&home.state.join(LOG))?).spawn()
}
