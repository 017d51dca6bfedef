//! Which notifiers an incident has, and their secrets, which are only ever in memory.

use crate::store::home::Home;
use crate::store::journal;
use crate::store::ledger::outbox::channel_key;
use crate::store::recorder::Recorder;
use crate::store::secrets::Credentials;
use loopwarden_model::RunId;
use loopwarden_policies::{Notifier, Policy};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Longer than any message is tried.
const REMEMBERED_FOR: Duration = Duration::from_hours(48);

#[derive(Clone)]
pub struct Channel {
    /// Names it in the outbox, among the channels of one incident.
    pub key: String,
    pub notifier: Notifier,
    pub credentials: Result<Credentials, String>,
    /// Where a command runs.
    pub directory: Option<PathBuf>,
    pub fallback_after: Duration,
}

/// What the keys of `serve`'s own channels begin with.
pub const SERVE: &str = "serve";

impl Channel {
    pub fn all(policy: &Policy, owner: &str, directory: Option<&std::path::Path>) -> Vec<Self> {
        let channel = |(place, notifier): (usize, &Notifier)| Self {
            key: channel_key(owner, place, &notifier.name()),
            credentials: Credentials::reveal(notifier).map_err(|error| format!("{error:#}")),
            notifier: notifier.clone(),
            directory: directory.map(Into::into),
            fallback_after: policy.escalate.fallback_after.0,
        };
        policy.notify.0.iter().enumerate().map(channel).collect()
    }

    fn is_written_as(&self, other: &Self) -> bool {
        self.notifier == other.notifier
    }
}

#[derive(Default)]
pub struct ChannelRegistry {
    /// Those of `serve`, which hear of every run. `None` in any other process.
    pub own: Option<Vec<Channel>>,
    runs: BTreeMap<RunId, (Instant, Vec<Channel>)>,
}

impl ChannelRegistry {
    /// `given` is what the run itself found, in its own environment.
    pub fn enter(&mut self, home: &Home, run: &RunId, policy: &Policy, given: Vec<Option<Credentials>>) {
        let directory = journal::opening(&home.journal(run))
            .ok()
            .filter(|_| !policy.notify.0.is_empty())
            .map(|opening| opening.directory.0);
        let mut channels = Channel::all(policy, "run", directory.as_deref());
        for (channel, given) in channels.iter_mut().zip(given) {
            channel.credentials = given.ok_or(()).or_else(|()| channel.credentials.clone());
        }
        self.runs.retain(|run, (at, channels)| {
            !channels.is_empty() && (at.elapsed() < REMEMBERED_FOR || journal::is_held(&home.journal(run)))
        });
        self.runs.insert(run.clone(), (Instant::now(), channels));
    }

    /// `None` unless this is `serve`.
    pub fn has_own(&self) -> Option<bool> {
        Some(!self.own.as_ref()?.is_empty())
    }

    pub fn known(&self) -> impl Iterator<Item = &Channel> {
        self.own.iter().flatten().chain(self.runs.values().flat_map(|(_, channels)| channels))
    }

    pub fn channels(&mut self, home: &Home, origin: Option<&RunId>) -> Vec<Channel> {
        if let Some(run) = origin.filter(|run| !self.runs.contains_key(run))
            && let Ok(policy) = Recorder::policy_of(home, run)
        {
            self.enter(home, run, &policy, Vec::new());
        }
        let mut channels =
            origin.and_then(|run| self.runs.get(run)).map(|(_, channels)| channels.clone()).unwrap_or_default();
        // A secret that went with an earlier daemon may have come again, with another run of the same policy.
        for channel in channels.iter_mut().filter(|channel| channel.credentials.is_err()) {
            let twin = self.known().find(|twin| twin.credentials.is_ok() && twin.is_written_as(channel));
            channel.credentials = twin.unwrap_or(channel).credentials.clone();
        }
        let is_new = |own: &&Channel| {
            !channels.iter().any(|channel| {
                channel.notifier.kind == own.notifier.kind
                    && channel.credentials == own.credentials
                    && channel.notifier.to == own.notifier.to
            })
        };
        let own: Vec<_> = self.own.iter().flatten().filter(is_new).cloned().collect();
        [channels, own].concat()
    }
}
