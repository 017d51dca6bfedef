//! Which notifiers an incident has, and their secrets, which are only ever in memory.

use crate::lock;
use crate::store::home::Home;
use crate::store::journal;
use crate::store::ledger::outbox::channel_key;
use crate::store::recorder::Recorder;
use crate::store::secrets::Credentials;
use loopwarden_model::RunId;
use loopwarden_policies::{Notifier, Policy};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// Longer than any message is tried.
const REMEMBERED_FOR: Duration = Duration::from_hours(48);

#[derive(Clone)]
pub struct Channel {
    /// Identifies the channel in the outbox, among the channels of one incident.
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
        let channel = |(index, notifier): (usize, &Notifier)| Self {
            key: channel_key(owner, index, &notifier.name()),
            credentials: Credentials::reveal(notifier).map_err(|error| format!("{error:#}")),
            notifier: notifier.clone(),
            directory: directory.map(Into::into),
            fallback_after: policy.escalate.fallback_after.0,
        };
        policy.notify.0.iter().enumerate().map(channel).collect()
    }

    /// Whether both reach the same person. If a secret is not known, the notifiers as written must stand in for it.
    pub fn has_same_destination(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.notifier, &other.notifier);
        match (&self.credentials, &other.credentials) {
            (Ok(credentials), Ok(others)) => {
                credentials == others
                    && (ours.kind, &ours.to, &ours.channel, &ours.session_key)
                        == (theirs.kind, &theirs.to, &theirs.channel, &theirs.session_key)
            }
            (Err(_), _) | (_, Err(_)) => ours == theirs,
        }
    }
}

/// The channels of `serve` and of recent runs. Its lock is never held while a journal or a secret is read.
#[derive(Default)]
pub struct ChannelRegistry(Mutex<Channels>);

#[derive(Default)]
struct Channels {
    /// The channels of `serve`, which hear of every run. `None` in any other process.
    serve: Option<Vec<Channel>>,
    /// With the time at which each run was registered.
    runs: BTreeMap<RunId, (Instant, Vec<Channel>)>,
}

fn read_run_channels(home: &Home, run: &RunId, policy: &Policy) -> Vec<Channel> {
    if policy.notify.0.is_empty() {
        return Vec::new();
    }
    let directory = journal::opening(&home.journal(run)).ok().map(|opening| opening.directory.0);
    Channel::all(policy, "run", directory.as_deref())
}

impl ChannelRegistry {
    pub fn set_serve_policy(&self, policy: &Policy) {
        let channels = Channel::all(policy, SERVE, None);
        lock(&self.0).serve = Some(channels);
    }

    /// `from_run` has the credentials that the run found in its own environment.
    pub fn register(&self, home: &Home, run: &RunId, policy: &Policy, from_run: Vec<Option<Credentials>>) {
        let mut channels = read_run_channels(home, run, policy);
        for (channel, credentials) in channels.iter_mut().zip(from_run) {
            if let Some(credentials) = credentials {
                channel.credentials = Ok(credentials);
            }
        }
        self.forget_old_runs(home);
        lock(&self.0).runs.insert(run.clone(), (Instant::now(), channels));
    }

    fn forget_old_runs(&self, home: &Home) {
        let mut old: Vec<RunId> = {
            let runs = &mut lock(&self.0).runs;
            runs.retain(|_, (_, channels)| !channels.is_empty());
            runs.iter().filter(|(_, (at, _))| at.elapsed() > REMEMBERED_FOR).map(|(run, _)| run.clone()).collect()
        };
        old.retain(|run| !journal::is_held(&home.journal(run)));
        lock(&self.0).runs.retain(|run, _| !old.contains(run));
    }

    /// `None` unless this process is `serve`.
    pub fn serve_has_notifiers(&self) -> Option<bool> {
        Some(!lock(&self.0).serve.as_ref()?.is_empty())
    }

    pub fn matching(&self, is_wanted: impl Fn(&Channel) -> bool) -> Vec<Channel> {
        let Channels { serve, runs } = &*lock(&self.0);
        let all = serve.iter().flatten().chain(runs.values().flat_map(|(_, channels)| channels));
        all.filter(|channel| is_wanted(channel)).cloned().collect()
    }

    fn run_channels(&self, home: &Home, run: &RunId) -> Vec<Channel> {
        if let Some((_, channels)) = lock(&self.0).runs.get(run) {
            return channels.clone();
        }
        let Ok(policy) = Recorder::policy_of(home, run) else { return Vec::new() };
        let channels = read_run_channels(home, run, &policy);
        self.forget_old_runs(home);
        // The run may have registered meanwhile, with secrets that its journal does not hold.
        lock(&self.0).runs.entry(run.clone()).or_insert((Instant::now(), channels)).1.clone()
    }

    /// The channels that hear of an incident from `origin`: the run's own, then those of `serve` that lead elsewhere.
    pub fn channels(&self, home: &Home, origin: Option<&RunId>) -> Vec<Channel> {
        let mut channels = origin.map(|run| self.run_channels(home, run)).unwrap_or_default();
        // A secret that was lost with an earlier daemon may have come again, with another run of the same policy.
        for channel in channels.iter_mut().filter(|channel| channel.credentials.is_err()) {
            let twins = self.matching(|twin| twin.credentials.is_ok() && twin.notifier == channel.notifier);
            if let Some(twin) = twins.into_iter().next() {
                channel.credentials = twin.credentials;
            }
        }
        let mut of_serve = lock(&self.0).serve.clone().unwrap_or_default();
        of_serve.retain(|candidate| !channels.iter().any(|channel| channel.has_same_destination(candidate)));
        [channels, of_serve].concat()
    }
}
