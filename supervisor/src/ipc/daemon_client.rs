//! A run's line to the daemon. Without the daemon the run goes on, and starts another if it needs one.

use super::control;
use super::daemon::{self, FromDaemon, Hello, Line, ToDaemon, Welcome};
use crate::lock;
use crate::store::home::{Home, open_private};
use anyhow::{Result, bail};
use loopwarden_model::{Directive, Trouble, Word};
use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// In milliseconds. Spread out, so that thirty runs do not start thirty daemons.
const RETURN_AFTER: std::ops::Range<u64> = 500..3000;
/// A daemon that takes nothing for this long is as good as gone.
const WRITE_WITHIN: Duration = Duration::from_millis(200);

/// A daemon that lived this long after a word has stored it. One that hangs takes three pulses to be noticed.
const STORED_WITHIN: Duration = daemon::PULSE.saturating_mul(4);

pub struct Liaison {
    home: Home,
    state: Mutex<State>,
}

struct State {
    hello: Hello,
    writer: Option<UnixStream>,
    wants_turn: bool,
    /// The provider's last answer, if it was a refusal, for a daemon that takes over.
    trouble: Option<(Instant, Word)>,
    /// Where the answers about each call go, until it may go.
    calls: HashMap<u64, UnboundedSender<Option<String>>>,
}

fn still_holds(said_at: Instant, word: &Word) -> bool {
    match word {
        Word::TroubleRecalled { said: (Trouble { until: Some(until), .. }, _), .. } => *until > jiff::Timestamp::now(),
        _ => said_at.elapsed() < STORED_WITHIN * 3,
    }
}

impl Liaison {
    pub fn new(home: Home, hello: Hello) -> Self {
        let state = State { hello, writer: None, wants_turn: false, trouble: None, calls: HashMap::new() };
        Self { home, state: Mutex::new(state) }
    }

    /// Returns the line to listen on. A daemon that it starts is left in `started`.
    pub fn connect(&self, started: &mut Option<Child>) -> Result<(Line, Welcome)> {
        let hello = lock(&self.state).hello.clone();
        let (mark, is_needed, hello) =
            (self.home.guest_mark(&hello.member.run), hello.is_needed, ToDaemon::Hello(hello.into()));
        let (line, answer) =
            if is_needed { daemon::reach(&self.home, &hello, started) } else { daemon::ask(&self.home, &hello) }?;
        let FromDaemon::Welcome(welcome) = answer else { bail!("the daemon did not take the run") };
        let _ = open_private(&mark);
        line.get_ref().set_write_timeout(Some(WRITE_WITHIN))?;
        line.get_ref().set_read_timeout(Some(daemon::PULSE * 3))?;
        let mut state = lock(&self.state);
        state.writer = Some(line.get_ref().try_clone()?);
        if let Some((_, word)) = state.trouble.take().filter(|(said_at, word)| still_holds(*said_at, word)) {
            state.trouble = Some((Instant::now(), word.clone()));
            state.say(word);
        }
        state.wants_turn.then(|| state.say(Word::WantsTurn));
        Ok((line, welcome))
    }

    pub fn say(&self, word: Word) {
        lock(&self.state).say(word);
    }

    /// `None` is a good answer. Without an account, it is the run's own.
    pub fn keep_answer(&self, account: Option<&str>, trouble: Option<(Trouble, String)>) {
        let mut state = lock(&self.state);
        let account = account.unwrap_or(&state.hello.member.account).to_owned();
        state.trouble = trouble.map(|said| (Instant::now(), Word::TroubleRecalled { account, said }));
    }

    /// The question is asked again of each daemon that follows, until one answers or none can be had.
    pub fn ask_for_turn(&self) {
        let mut state = lock(&self.state);
        state.wants_turn = true;
        state.say(Word::WantsTurn);
    }

    /// The agent has been started, with leave or without.
    pub fn take_place(&self) {
        let mut state = lock(&self.state);
        (state.wants_turn, state.hello.has_place) = (false, true);
    }

    /// `None` with no daemon. The answers end if it goes.
    pub fn ask_about(&self, call: u64, word: Word) -> Option<UnboundedReceiver<Option<String>>> {
        let (mut state, (sender, answers)) = (lock(&self.state), unbounded_channel());
        state.writer.as_ref()?;
        state.calls.insert(call, sender);
        state.say(word);
        Some(answers)
    }

    pub fn hang_up(&self) {
        lock(&self.state).hang_up();
    }

    /// `None` once the daemon has gone, and `Some(None)` for what is not the conductor's concern.
    #[expect(clippy::option_option, reason = "silence is not the same as absence")]
    pub fn listen(&self, line: &mut Line) -> Option<Option<Directive>> {
        let message = control::receive::<serde_json::Value>(line).or_else(|| {
            self.hang_up();
            None
        })?;
        // A newer daemon may say things that this run does not know.
        let Ok(FromDaemon::Directive(directive)) = serde_json::from_value(message) else { return Some(None) };
        let mut state = lock(&self.state);
        match directive {
            Directive::Call { call, held } => {
                let answers = if held.is_some() { state.calls.get(&call).cloned() } else { state.calls.remove(&call) };
                answers.map(|answers| answers.send(held));
                Some(None)
            }
            directive => {
                state.wants_turn &= !matches!(directive, Directive::Go | Directive::Refuse(_));
                Some(Some(directive))
            }
        }
    }

    /// Never returns, since a daemon that this thread started would then be taken for one of the run's processes.
    pub fn keep(&self, mut line: Option<Line>, obey: impl Fn(Directive)) {
        let mut started = None;
        loop {
            while let Some(heard) = line.as_mut().and_then(|line| self.listen(line)) {
                heard.into_iter().for_each(&obey);
            }
            std::thread::sleep(Duration::from_millis(fastrand::u64(RETURN_AFTER)));
            line = self.connect(&mut started).ok().map(|(line, _)| line);
            if line.is_none() && std::mem::take(&mut lock(&self.state).wants_turn) {
                obey(Directive::Go);
            }
        }
    }
}

impl State {
    fn say(&mut self, word: Word) {
        if let Word::CallEnded { call, .. } = &word {
            self.calls.remove(call);
        }
        if self.writer.as_ref().is_some_and(|writer| control::send(writer, &ToDaemon::Word(word)).is_err()) {
            self.hang_up();
        }
    }

    fn hang_up(&mut self) {
        if let Some(writer) = self.writer.take() {
            let _ = writer.shutdown(std::net::Shutdown::Both);
            self.trouble.take_if(|(said_at, _)| said_at.elapsed() > STORED_WITHIN);
        }
        self.calls.clear();
    }
}
