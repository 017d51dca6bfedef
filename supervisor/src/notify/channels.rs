//! Which notifiers an incident has, and their secrets, which are only ever in memory.

use crate::lock;
use crate::store::home::Home;
use crate::store::journal;
use crate::store::ledger::outbox::{ChannelKey, ChannelOwner};
use crate::store::recorder::Recorder;
use crate::store::secrets::Credentials;
use loopwarden_model::RunId;
use loopwarden_policies::{Address, Notifier, PageUrl, Policy};
use loopwarden_probes::files;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// Longer than any message is tried.
const REMEMBERED_FOR: Duration = Duration::from_hours(48);

#[derive(Clone)]
pub struct Channel {
    pub key: ChannelKey,
    pub notifier: Notifier,
    pub credentials: Result<Credentials, String>,
    /// Where a command runs.
    pub directory: Option<PathBuf>,
    pub fallback_after: Duration,
    pub page: Option<PageUrl>,
    /// The destination by the run's own secrets, which may differ from those in our environment.
    recorded_destination: Option<u128>,
}

impl Channel {
    pub fn all(policy: &Policy, owner: ChannelOwner, directory: Option<&std::path::Path>) -> Vec<Self> {
        let channel = |(index, notifier): (usize, &Notifier)| Self {
            key: ChannelKey { owner, index, notifier: notifier.name() },
            credentials: Credentials::reveal(notifier).map_err(|error| format!("{error:#}")),
            notifier: notifier.clone(),
            directory: directory.map(Into::into),
            fallback_after: policy.escalate.fallback_after.0,
            page: policy.serve.url.0.clone(),
            recorded_destination: None,
        };
        policy.notify.0.iter().enumerate().map(channel).collect()
    }

    /// A digest of where messages go. A command that names a file in its directory differs from project to project.
    fn destination(&self) -> Option<u128> {
        let (notifier, credentials) = (&self.notifier, self.credentials.as_ref().ok()?);
        let words = credentials.command.as_deref().and_then(shlex::split).unwrap_or_default();
        let scripts =
            words.iter().filter_map(|word| Some(self.directory.as_ref()?.join(word))).filter(|path| path.is_file());
        let scripts: Vec<_> = scripts.map(|path| path.display().to_string()).collect();
        let parts =
            (credentials, scripts, notifier.kind.to_string(), &notifier.to, &notifier.channel, &notifier.session_key);
        Some(xxhash_rust::xxh3::xxh3_128(&serde_json::to_vec(&parts).ok()?))
    }

    /// Whether both reach the same person. If that is not known, notifiers that are written alike do.
    pub fn has_same_destination(&self, other: &Self) -> bool {
        let destination = |channel: &Self| channel.recorded_destination.or_else(|| channel.destination());
        destination(self)
            .zip(destination(other))
            .map_or(self.notifier == other.notifier, |(ours, theirs)| ours == theirs)
    }
}

/// The channels of `serve` and of recent runs. Its lock is never held while a journal or a secret is read.
#[derive(Default)]
pub struct ChannelRegistry(Mutex<Channels>);

#[derive(Default)]
struct Channels {
    /// The channels of `serve`, which hear of every run. `None` in any other process.
    serve: Option<Vec<Channel>>,
    /// The `serve.url` of `serve`, for the runs whose own policy has none.
    page: Option<PageUrl>,
    /// With the time at which each run was registered.
    runs: BTreeMap<RunId, (Instant, Vec<Channel>)>,
}

fn read_run_channels(home: &Home, run: &RunId, policy: &Policy) -> Vec<Channel> {
    if policy.notify.0.is_empty() {
        return Vec::new();
    }
    let directory = journal::opening(&home.journal(run)).ok().map(|opening| opening.directory.0);
    let mut channels = Channel::all(policy, ChannelOwner::Run, directory.as_deref());
    let recorded: Vec<_> = files::read_json(&home.destinations(run)).unwrap_or_default();
    for (channel, destination) in channels.iter_mut().zip(recorded) {
        channel.recorded_destination = destination;
    }
    channels
}

impl ChannelRegistry {
    pub fn set_serve_policy(&self, policy: &Policy) {
        let channels = Channel::all(policy, ChannelOwner::Serve, None);
        let registry = &mut lock(&self.0);
        registry.serve = Some(channels);
        registry.page.clone_from(&policy.serve.url.0);
    }

    /// `from_run` has the credentials that the run found in its own environment.
    pub fn register(&self, home: &Home, run: &RunId, policy: &Policy, from_run: Vec<Option<Credentials>>) {
        let mut channels = read_run_channels(home, run, policy);
        for (channel, credentials) in channels.iter_mut().zip(from_run) {
            if let Some(credentials) = credentials {
                // The policy came redacted, and notifiers are compared as they were written.
                if let (Some(Address::Plain(written)), Some(url)) = (&mut channel.notifier.url, &credentials.url) {
                    written.clone_from(url);
                }
                channel.credentials = Ok(credentials);
            }
        }
        if !channels.is_empty() {
            let _ = files::replace_json(
                &home.destinations(run),
                &channels.iter().map(Channel::destination).collect::<Vec<_>>(),
            );
        }
        self.forget_old_runs(home);
        lock(&self.0).runs.insert(run.clone(), (Instant::now(), channels));
    }

    /// Fills in the secrets that this process lacks, and never replaces one that it has.
    pub fn supply(&self, home: &Home, run: &RunId, secrets: Vec<Option<Credentials>>) {
        let count = self.run_channels(home, run).len();
        let registry = &mut lock(&self.0);
        let Some((_, channels)) = registry.runs.get_mut(run).filter(|_| count == secrets.len()) else { return };
        for (channel, secret) in channels.iter_mut().zip(secrets) {
            if let (Err(_), Some(secret)) = (&channel.credentials, secret) {
                channel.credentials = Ok(secret);
            }
        }
    }

    /// Makes each new destination among `channels` hear of every incident, as the channels of `serve` do.
    pub fn add_listeners(&self, channels: Vec<Channel>) {
        let registry = &mut lock(&self.0);
        let listeners = registry.serve.get_or_insert_default();
        for channel in channels {
            if !listeners.iter().any(|known| known.has_same_destination(&channel)) {
                let key = ChannelKey {
                    owner: ChannelOwner::Serve,
                    index: listeners.len(),
                    notifier: channel.notifier.name(),
                };
                listeners.push(Channel { key, ..channel });
            }
        }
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
        let Channels { serve, runs, .. } = &*lock(&self.0);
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
        for channel in channels.iter_mut().filter(|channel| channel.page.is_none()) {
            channel.page.clone_from(&lock(&self.0).page);
        }
        let mut of_serve = lock(&self.0).serve.clone().unwrap_or_default();
        of_serve.retain(|candidate| !channels.iter().any(|channel| channel.has_same_destination(candidate)));
        [channels, of_serve].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notifier_from_a_redacted_policy_equals_the_same_notifier_as_written() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home { state: folder.path().to_owned() };
        let policy = |path: &str| {
            let stored =
                serde_json::json!({ "notify": [{ "kind": "ntfy", "url": format!("https://ntfy.example/{path}") }] });
            loopwarden_policies::Loaded::from_json("", &stored).unwrap().policy
        };
        let written = policy("topic").notify.0.remove(0);
        let registry = ChannelRegistry::default();
        registry.register(
            &home,
            &RunId::from_random(1),
            &policy("[redacted]"),
            vec![Credentials::reveal(&written).ok()],
        );
        assert_eq!(registry.matching(|channel| channel.notifier == written).len(), 1);
    }
}
