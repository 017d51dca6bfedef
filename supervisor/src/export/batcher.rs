//! Converts new journal records into batches of spans or log lines.

use crate::store::home::Home;
use crate::store::journal;
use loopwarden_model::RunId;
use loopwarden_telemetry::otlp::{Payload, Signal, SpanBuilder};
use std::collections::BTreeMap;

const BATCH: usize = 512;

pub struct Batcher {
    home: Home,
    signal: Signal,
    with_content: bool,
    /// Each run's span builder and its byte offset in the journal.
    readers: BTreeMap<RunId, (SpanBuilder, u64)>,
}

impl Batcher {
    pub fn new(home: Home, signal: Signal, with_content: bool) -> Self {
        Self { home, signal, with_content, readers: BTreeMap::new() }
    }

    /// `unsent` has each run's last sent record number. Returns a batch, and the record numbers that it reaches.
    pub fn next_batch(&mut self, unsent: &[(RunId, u64)]) -> (Payload, Vec<(RunId, u64)>) {
        let (mut spans, mut lines, mut reached) = (Vec::new(), Vec::new(), Vec::new());
        for (id, sent) in unsent {
            let path = self.home.journal(id);
            let begin = || Some((SpanBuilder::new(&journal::opening(&path).ok()?, self.with_content), 0));
            let Some((mut builder, cursor)) = self.readers.remove(id).or_else(begin) else {
                reached.push((id.clone(), u64::MAX));
                continue;
            };
            let mut last = *sent;
            let read = journal::read_while(&path, cursor, |record| {
                match self.signal {
                    _ if record.seq <= *sent || builder.report.is_job => {}
                    Signal::Logs => lines.extend(builder.log(&record)),
                    Signal::Traces | Signal::Metrics => spans.extend(builder.spans(&record)),
                }
                last = last.max(record.seq);
                builder.report.absorb(record);
                spans.len() + lines.len() < BATCH
            });
            reached.push((id.clone(), last));
            if let Some(cursor) = read.ok().filter(|_| builder.report.is_live()) {
                self.readers.insert(id.clone(), (builder, cursor));
            }
            if spans.len() + lines.len() >= BATCH {
                break;
            }
        }
        (if self.signal == Signal::Logs { Payload::Logs(lines) } else { Payload::Spans(spans) }, reached)
    }
}
