//! The run's line to the daemon. Without the daemon the run goes on, and starts another.

use super::Run;
use crate::link::control;
use crate::link::daemon::{self, FromDaemon, Hello, Line, ToDaemon};
use crate::link::home::Home;
use crate::link::secrets;
use loopwarden_model::Export;
use std::time::Duration;

/// In milliseconds. Spread out, so that thirty runs do not start thirty daemons.
const RETURN_AFTER: std::ops::Range<u64> = 500..3000;

pub struct Liaison {
    home: Home,
    hello: Hello,
    line: Option<Line>,
}

impl Liaison {
    /// `None` for a run that needs no daemon.
    pub fn open(run: &mut Run) -> Option<Self> {
        let (policy, is_exported) = (&run.policy, matches!(run.opening.export, Some(Export::ByDaemon { .. })));
        let is_needed = is_exported || policy.serve.listen.0.is_some() || policy.retention.is_set();
        let home = run.recorder.home().filter(|_| is_needed)?.clone();
        let token = policy.serve.token.0.as_ref().map(|secret| secrets::reveal("serve.token", secret)).transpose();
        let token = token.inspect_err(|error| run.recorder.voice.say(format!("{error:#}"))).ok().flatten();
        let otlp = run.otlp.clone().filter(|_| is_exported);
        let hello = Hello { run: run.opening.id.clone(), policy: run.opening.policy.clone(), otlp, token };
        let (line, complaint) = match daemon::reach(&home, &ToDaemon::Hello(hello.clone().into()), &mut None) {
            Ok((line, FromDaemon::Welcome { complaint })) => (Some(line), complaint),
            Ok((_, FromDaemon::Refused(why))) => (None, Some(why)),
            Err(error) => (None, Some(format!("{error:#}"))),
        };
        complaint.inspect(|complaint| run.recorder.voice.say(format!("{complaint}; the run goes on")));
        Some(Self { home, hello, line })
    }

    /// Never returns, since a daemon that this thread started would then be taken for one of the run's processes.
    pub fn keep(mut self) {
        let mut started = None;
        loop {
            while let Some(line) = &mut self.line
                && control::receive::<FromDaemon>(line).is_some()
            {}
            std::thread::sleep(Duration::from_millis(fastrand::u64(RETURN_AFTER)));
            let reached = daemon::reach(&self.home, &ToDaemon::Hello(self.hello.clone().into()), &mut started);
            self.line = reached.ok().map(|(line, _)| line);
        }
    }
}
