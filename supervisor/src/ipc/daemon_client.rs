//! A run's connection to the daemon. Without the daemon the run goes on, and starts another if it needs one.

use super::daemon::{self, Connection, FromDaemon, Hello, ToDaemon, Welcome};
use super::framing;
use crate::lock;
use crate::store::home::{Home, open_private};
use anyhow::{Result, bail};
use loopwarden_model::{Directive, ProviderError, RunMessage};
use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// Random, so that thirty runs do not start thirty daemons.
const RECONNECT_AFTER_MS: std::ops::Range<u64> = 500..3000;
/// A daemon that reads nothing for this long is treated as gone.
const WRITE_TIMEOUT: Duration = Duration::from_millis(200);

/// A daemon that lives this long after a message has stored it. A hang takes three keep-alives to notice.
const STORED_WITHIN: Duration = daemon::KEEP_ALIVE_EVERY.saturating_mul(4);

pub struct DaemonClient {
    home: Home,
    state: Mutex<State>,
}

struct State {
    hello: Hello,
    writer: Option<UnixStream>,
    wants_admission: bool,
    /// The provider's last answer, if it was a refusal, for a daemon that takes over.
    provider_error: Option<(Instant, RunMessage)>,
    /// Where the answers about each call go, until it may go.
    calls: HashMap<u64, UnboundedSender<Option<String>>>,
}

fn is_still_current(sent_at: Instant, message: &RunMessage) -> bool {
    match message {
        RunMessage::ProviderErrorRecalled { said: (ProviderError { until: Some(until), .. }, _), .. } => {
            *until > jiff::Timestamp::now()
        }
        _ => sent_at.elapsed() < STORED_WITHIN * 3,
    }
}

impl DaemonClient {
    pub fn new(home: Home, hello: Hello) -> Self {
        let state = State { hello, writer: None, wants_admission: false, provider_error: None, calls: HashMap::new() };
        Self { home, state: Mutex::new(state) }
    }

    /// Returns the connection to read from. If a daemon had to be started, its process is left in `started`.
    pub fn connect(&self, started: &mut Option<Child>) -> Result<(Connection, Welcome)> {
        let hello = lock(&self.state).hello.clone();
        let marker = self.home.daemon_marker(&hello.member.run);
        let is_needed = hello.is_needed;
        let hello = ToDaemon::Hello(hello.into());
        let (connection, answer) =
            if is_needed { daemon::reach(&self.home, &hello, started) } else { daemon::ask(&self.home, &hello) }?;
        let FromDaemon::Welcome(welcome) = answer else { bail!("the daemon did not accept the run") };
        let _ = open_private(&marker);
        connection.get_ref().set_write_timeout(Some(WRITE_TIMEOUT))?;
        connection.get_ref().set_read_timeout(Some(daemon::KEEP_ALIVE_EVERY * 3))?;
        let mut state = lock(&self.state);
        state.writer = Some(connection.get_ref().try_clone()?);
        if let Some((_, message)) =
            state.provider_error.take().filter(|(sent_at, message)| is_still_current(*sent_at, message))
        {
            state.provider_error = Some((Instant::now(), message.clone()));
            state.send(message);
        }
        if state.wants_admission {
            state.send(RunMessage::WantsAdmission);
        }
        Ok((connection, welcome))
    }

    pub fn send(&self, message: RunMessage) {
        lock(&self.state).send(message);
    }

    pub fn use_account(&self, account: &str) {
        let mut state = lock(&self.state);
        if state.hello.member.account != account {
            account.clone_into(&mut state.hello.member.account);
            state.send(RunMessage::UsesAccount(account.to_owned()));
        }
    }

    /// `trouble` is `None` after a good answer. `account` defaults to the run's own.
    pub fn remember_provider_answer(&self, account: Option<&str>, trouble: Option<(ProviderError, String)>) {
        let mut state = lock(&self.state);
        let account = account.unwrap_or(&state.hello.member.account).to_owned();
        state.provider_error =
            trouble.map(|said| (Instant::now(), RunMessage::ProviderErrorRecalled { account, said }));
    }

    /// The request is repeated to each new daemon, until one answers or none can be reached.
    pub fn ask_for_admission(&self) {
        let mut state = lock(&self.state);
        state.wants_admission = true;
        state.send(RunMessage::WantsAdmission);
    }

    /// The agent has started, whether or not a daemon admitted it.
    pub fn mark_admitted(&self) {
        let mut state = lock(&self.state);
        (state.wants_admission, state.hello.is_admitted) = (false, true);
    }

    /// Returns `None` if there is no daemon. The channel closes if the daemon goes.
    pub fn ask_about_call(&self, call: u64, message: RunMessage) -> Option<UnboundedReceiver<Option<String>>> {
        let mut state = lock(&self.state);
        let (sender, answers) = unbounded_channel();
        state.writer.as_ref()?;
        state.calls.insert(call, sender);
        state.send(message);
        Some(answers)
    }

    pub fn disconnect(&self) {
        lock(&self.state).disconnect();
    }

    /// Returns `None` once the daemon has gone, and `Some(None)` for a message that the event loop does not need.
    #[expect(clippy::option_option, reason = "silence is not the same as absence")]
    pub fn listen(&self, connection: &mut Connection) -> Option<Option<Directive>> {
        let Some(message) = framing::receive::<serde_json::Value>(connection) else {
            self.disconnect();
            return None;
        };
        // A newer daemon may send messages that this run does not know.
        let Ok(FromDaemon::Directive(directive)) = serde_json::from_value(message) else { return Some(None) };
        let mut state = lock(&self.state);
        match directive {
            Directive::Call { call, held } => {
                let answers = if held.is_some() { state.calls.get(&call).cloned() } else { state.calls.remove(&call) };
                if let Some(answers) = answers {
                    let _ = answers.send(held);
                }
                Some(None)
            }
            directive => {
                state.wants_admission &= !matches!(directive, Directive::Go | Directive::Refuse(_));
                Some(Some(directive))
            }
        }
    }

    /// Never returns, since a daemon that this thread started would then be taken for one of the run's processes.
    pub fn run_forever(&self, mut connection: Option<Connection>, deliver: impl Fn(Directive)) {
        let mut started = None;
        loop {
            while let Some(directive) = connection.as_mut().and_then(|connection| self.listen(connection)) {
                directive.into_iter().for_each(&deliver);
            }
            std::thread::sleep(Duration::from_millis(fastrand::u64(RECONNECT_AFTER_MS)));
            connection = self.connect(&mut started).ok().map(|(connection, _)| connection);
            if connection.is_none() && std::mem::take(&mut lock(&self.state).wants_admission) {
                deliver(Directive::Go);
            }
        }
    }
}

impl State {
    fn send(&mut self, message: RunMessage) {
        if let RunMessage::CallEnded { call, .. } = &message {
            self.calls.remove(call);
        }
        if self.writer.as_ref().is_some_and(|writer| framing::send(writer, &ToDaemon::RunMessage(message)).is_err()) {
            self.disconnect();
        }
    }

    fn disconnect(&mut self) {
        if let Some(writer) = self.writer.take() {
            let _ = writer.shutdown(std::net::Shutdown::Both);
            self.provider_error.take_if(|(sent_at, _)| sent_at.elapsed() > STORED_WITHIN);
        }
        self.calls.clear();
    }
}
