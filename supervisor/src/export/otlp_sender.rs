//! Sends one run's telemetry from a thread of its own, as the run goes and for a bounded time at its end.

use super::Batcher;
use crate::store::home::Home;
use crate::store::journal;
use futures_util::future::join_all;
use jiff::Timestamp;
use loopwarden_model::{RunId, RunReport};
use loopwarden_policies::Objective;
use loopwarden_telemetry::metrics::{Groups, Origin, Snapshot, Waiting};
use loopwarden_telemetry::otlp::{Client, Payload, SentSeries, Signal, Target};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use tokio::sync::watch;

/// A run's end may be delayed by five seconds at most, and the rest of closing needs some of that.
pub const LONGEST_WAIT: Duration = Duration::from_secs(4);
const SEND_EVERY: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(250);
/// A collector that is plainly down should not cost every run the whole wait.
const TRIES: u32 = 3;

type Problems = Arc<Mutex<BTreeMap<Signal, String>>>;

pub struct OtlpSender {
    closed: watch::Sender<bool>,
    /// Closes when the thread ends.
    done: mpsc::Receiver<()>,
    /// For each signal that has not fully arrived, the reason.
    problems: Problems,
}

struct RunExporter {
    home: Home,
    id: RunId,
    target: Target,
    objectives: Vec<Objective>,
    closed: watch::Receiver<bool>,
    problems: Problems,
}

impl OtlpSender {
    pub fn start(home: Home, id: RunId, target: Target, objectives: Vec<Objective>) -> Self {
        let (sender, closed) = watch::channel(false);
        let (done_sender, done) = mpsc::channel();
        let client = |signal| Some((signal, Client::new(&target, signal, "run", id.as_str())?));
        let clients: Vec<_> = [Signal::Traces, Signal::Metrics, Signal::Logs].into_iter().filter_map(client).collect();
        let unanswered = clients.iter().map(|(signal, _)| (*signal, "no answer in time".to_owned()));
        let problems = Problems::new(Mutex::new(unanswered.collect()));
        let exporter = RunExporter { home, id, target, objectives, closed, problems: problems.clone() };
        let _ = std::thread::Builder::new().name("otlp-sender".to_owned()).spawn(move || {
            let runtime = crate::runtime()?;
            runtime.block_on(join_all(clients.into_iter().map(|(signal, client)| exporter.deliver(signal, client))));
            drop(done_sender);
            std::io::Result::Ok(())
        });
        Self { closed: sender, done, problems }
    }

    /// Call this after the journal is closed. Returns what could not be delivered, if anything.
    pub fn finish(self) -> Option<String> {
        self.closed.send_replace(true);
        let _ = self.done.recv_timeout(LONGEST_WAIT);
        let problems = crate::lock(&self.problems);
        let problems: Vec<_> = problems.iter().map(|(signal, why)| format!("{signal} ({why})")).collect();
        (!problems.is_empty())
            .then(|| format!("the OTLP collector did not get all of this run's {}", problems.join(", ")))
    }
}

#[derive(Default)]
struct MetricsState {
    report: RunReport,
    groups: Groups,
    cursor: u64,
    pushed: SentSeries,
}

impl RunExporter {
    async fn deliver(&self, signal: Signal, mut client: Client) {
        let mut batcher = Batcher::new(self.home.clone(), signal, self.target.with_content);
        let mut metrics = MetricsState::default();
        let mut unsent = vec![(self.id.clone(), 0)];
        let mut closed = self.closed.clone();
        let mut refused = None;
        loop {
            let is_last = *closed.borrow_and_update();
            let (payload, pause) = if signal == Signal::Metrics {
                (self.points(&mut metrics), self.target.metrics_every)
            } else {
                let payload;
                (payload, unsent) = batcher.next_batch(&unsent);
                (payload, SEND_EVERY)
            };
            let may_have_more = signal != Signal::Metrics && !payload.is_empty();
            let mut tries = 0;
            loop {
                let Err(failure) = client.send(payload.clone()).await else {
                    metrics.pushed.confirm();
                    break;
                };
                self.set_problem(signal, Some(failure.reason.clone()));
                tries += u32::from(*self.closed.borrow());
                if tries == TRIES {
                    return;
                } else if failure.is_final {
                    if failure.is_partial {
                        metrics.pushed.confirm();
                    }
                    refused = Some(failure.reason);
                    break;
                }
                // The run's end does not wait for a long pause, and reports what is left.
                tokio::time::sleep(failure.retry_after.unwrap_or_default()).await;
                let _ = tokio::time::timeout(if tries > 0 { RETRY_AFTER } else { SEND_EVERY }, closed.changed()).await;
            }
            if is_last && !may_have_more {
                return self.set_problem(signal, refused);
            }
            if !may_have_more {
                let _ = tokio::time::timeout(pause, closed.wait_for(|closed| *closed)).await;
            }
        }
    }

    fn set_problem(&self, signal: Signal, problem: Option<String>) {
        let mut problems = crate::lock(&self.problems);
        problems.remove(&signal);
        problems.extend(problem.map(|why| (signal, why)));
    }

    fn points(&self, MetricsState { report, groups, cursor, pushed }: &mut MetricsState) -> Payload {
        let read = journal::read(&self.home.journal(&self.id), *cursor, |record| {
            groups.count(report, &record);
            report.absorb(record);
        });
        *cursor = read.unwrap_or(*cursor);
        let waiting = report.incidents.iter().filter(|incident| !incident.resolved && incident.tier == 3);
        let (run, group) = (Some((report.id.clone(), report.task.clone())), (report.agent, report.label.clone()));
        let waiting: Vec<_> = waiting
            .map(|own| Waiting { id: own.id.clone(), kind: own.kind, run: run.clone(), group: group.clone() })
            .collect();
        let origin = Origin { host: loopwarden_probes::host::name(), page: None };
        let mut snapshot = Snapshot::new(groups.clone(), std::slice::from_ref(report), &waiting, &origin);
        for objective in &self.objectives {
            snapshot.add_objective(objective, objective.count(&report.delivery()));
        }
        Payload::Metrics(pushed.points(snapshot, Timestamp::now()))
    }
}
