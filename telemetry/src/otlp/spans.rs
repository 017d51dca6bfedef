//! Turns a journal into spans and log lines. A span is sent only once it has ended, so the spans that are parents mark
//! only the start of the run or of an attempt.

use super::attributes::{self, any, nanoseconds, pair, pairs};
use crate::notice::Notice;
use crate::trace_context::{self, SpanKey, span_id};
use jiff::Timestamp;
use loopwarden_model::{
    Action, AgentId, Cost, Ending, Entry, Incident, Observation, Opening, Record, RunReport, Verdict,
};
use opentelemetry::trace::SpanContext;
use opentelemetry_proto::tonic::logs::v1::{LogRecord, SeverityNumber};
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{Span, Status};
use serde_json::{Value, json};
use std::time::Duration;

pub struct SpanBuilder {
    pub report: RunReport,
    launcher: SpanContext,
    starts_trace: bool,
    with_content: bool,
}

struct PendingSpan {
    key: SpanKey,
    kind: SpanKind,
    start: Timestamp,
    name: String,
    facts: Vec<Value>,
    /// Sent only if policy asks.
    content: Value,
    error: Option<String>,
}

impl PendingSpan {
    fn new(key: SpanKey, start: Timestamp, (name, facts): (String, Value)) -> Self {
        Self { key, kind: SpanKind::Internal, start, name, facts: vec![facts], content: Value::Null, error: None }
    }
}

fn cost_attributes(cost: Option<&Cost>) -> Value {
    let facts = |cost: &Cost| json!({ "loopwarden.cost.amount": cost.amount, "loopwarden.cost.currency": cost.currency, "loopwarden.cost.notional": cost.notional });
    cost.map(facts).unwrap_or_default()
}

impl SpanBuilder {
    pub fn new(opening: &Opening, with_content: bool) -> Self {
        let (id, task, label) = (opening.id.clone(), opening.task.clone(), opening.label.clone());
        Self {
            report: RunReport { id, task, label, ..RunReport::default() },
            launcher: trace_context::parse(&opening.traceparent).unwrap_or(SpanContext::NONE),
            starts_trace: opening.starts_trace,
            with_content,
        }
    }

    fn identity(&self) -> Value {
        let run = &self.report;
        json!({ "loopwarden.run": run.id, "loopwarden.task": run.task, "loopwarden.label": run.label })
    }

    fn id(&self, key: SpanKey) -> Vec<u8> {
        span_id(&self.report.id, key).to_be_bytes().into()
    }

    /// The spans that end with this record. Call it before the record is added to the report.
    pub fn spans(&self, record: &Record) -> Vec<Span> {
        let spans = match &record.entry {
            _ if !self.launcher.is_sampled() => [None, None],
            Entry::Opened(opening) => {
                let named = (format!("start {}", opening.agent), Value::Null);
                [Some(PendingSpan::new(SpanKey::Run, record.at, named)), None]
            }
            Entry::Observed(Observation::AttemptStarted { .. }) => {
                let number = self.report.attempts + 1;
                let named = (format!("attempt {number}"), json!({ "loopwarden.attempt": number }));
                [Some(PendingSpan::new(SpanKey::Attempt(number), record.at, named)), None]
            }
            Entry::Decided(
                Action::OpenIncident(Incident { id, kind, tier, summary, .. })
                | Action::MoveIncident { id, kind, tier, summary, .. },
            ) => {
                let facts = json!({ "loopwarden.incident": id, "loopwarden.kind": kind, "loopwarden.tier": tier });
                let span =
                    PendingSpan::new(SpanKey::Record(record.seq), record.at, (format!("incident {kind}"), facts));
                [
                    Some(PendingSpan {
                        content: json!({ "loopwarden.summary": summary }),
                        error: Some(kind.to_string()),
                        ..span
                    }),
                    None,
                ]
            }
            Entry::Observed(Observation::AttemptEnded { ending }) => [self.attempt(Some(ending)), None],
            Entry::Observed(observation) => [self.step_or_call(observation, record), None],
            Entry::Closed(verdict) => [self.attempt(None), Some(self.run(verdict))],
            Entry::Decided(_) => [None, None],
        };
        spans.into_iter().flatten().map(|span| self.finish(span, record.at)).collect()
    }

    fn run(&self, verdict: &Verdict) -> PendingSpan {
        let (run, usage) = (&self.report, self.report.usage.as_ref());
        // Use our own attribute names, or a receiver would add these totals to each call's usage.
        let facts = json!({
            "loopwarden.outcome": verdict.outcome,
            "loopwarden.cause": verdict.cause.kind,
            "loopwarden.usage.input_tokens": usage.map(|usage| usage.tokens.input_tokens),
            "loopwarden.usage.output_tokens": usage.map(|usage| usage.tokens.output_tokens),
        });
        let mut span = PendingSpan::new(SpanKey::WholeRun, run.started_at, (format!("run {}", run.agent), facts));
        span.facts.push(cost_attributes(usage.and_then(|usage| usage.cost.as_ref())));
        span.content =
            json!({ "loopwarden.command": run.command.join(" "), "loopwarden.summary": verdict.cause.summary });
        span.error = (!verdict.outcome.is_success()).then(|| verdict.cause.kind.to_string());
        span
    }

    /// `ending` is `None` if the attempt's end was not observed.
    fn attempt(&self, ending: Option<&Ending>) -> Option<PendingSpan> {
        let run = &self.report;
        let key = SpanKey::WholeAttempt(run.attempts);
        let mut span = PendingSpan::new(key, run.attempt_started_at?, attributes::invocation(run.agent));
        span.facts.push(json!({ "loopwarden.attempt": run.attempts }));
        span.content = json!({ "loopwarden.prompt": run.agents.iter().rev().find_map(|agent| agent.prompt.as_ref()) });
        span.error = match ending {
            Some(Ending::Code(0)) => None,
            Some(Ending::Code(code)) => Some(format!("exit_{code}")),
            Some(Ending::Signal(signal)) => Some(signal.to_string()),
            None => Some("unknown".to_owned()),
        };
        Some(span)
    }

    fn step_or_call(&self, observation: &Observation, record: &Record) -> Option<PendingSpan> {
        let span = |agent: &AgentId, taken: Duration, named| {
            let start = (record.at - taken).max(self.report.attempt_started_at.unwrap_or(self.report.started_at));
            let mut span = PendingSpan::new(SpanKey::Record(record.seq), start, named);
            span.facts.push(attributes::agent_identity(self.report.own_agent(agent)?));
            Some(span)
        };
        if let Observation::StepTaken { agent, step } = observation {
            Some(PendingSpan {
                content: attributes::tool_content(&step.input, &step.output),
                error: step.failed.then(|| "tool_error".to_owned()),
                ..span(agent, step.duration, attributes::tool_call(&step.tool))?
            })
        } else if let Observation::TokensUsed { agent, call } = observation {
            let mut span = span(agent, call.duration.unwrap_or_default(), attributes::chat(Some(call)))?;
            span.facts.push(cost_attributes(call.cost.as_ref()));
            Some(PendingSpan { kind: SpanKind::Client, ..span })
        } else if let Observation::ApiFailed { agent, error, .. } = observation {
            Some(PendingSpan {
                kind: SpanKind::Client,
                content: json!({ "loopwarden.summary": error }),
                error: Some("api_error".to_owned()),
                ..span(agent, Duration::ZERO, attributes::chat(None))?
            })
        } else {
            None
        }
    }

    fn finish(&self, span: PendingSpan, end: Timestamp) -> Span {
        let parent_span_id = match span.key {
            SpanKey::Run if self.starts_trace => Vec::new(),
            SpanKey::Run => self.launcher.span_id().to_bytes().into(),
            SpanKey::Record(_) if self.report.attempts > 0 => self.id(SpanKey::Attempt(self.report.attempts)),
            SpanKey::WholeAttempt(number) => self.id(SpanKey::Attempt(number)),
            SpanKey::Record(_) | SpanKey::Attempt(_) | SpanKey::WholeRun => self.id(SpanKey::Run),
        };
        let facts = span.facts.into_iter().chain([self.identity(), json!({ "error.type": span.error })]);
        Span {
            trace_id: self.launcher.trace_id().to_bytes().into(),
            span_id: self.id(span.key),
            parent_span_id,
            flags: self.launcher.trace_flags().to_u8().into(),
            name: span.name,
            kind: span.kind.into(),
            start_time_unix_nano: nanoseconds(span.start.min(end)),
            end_time_unix_nano: nanoseconds(end),
            attributes: pairs(facts.chain(self.with_content.then_some(span.content))),
            status: span.error.map(|message| Status { message, code: StatusCode::Error.into() }),
            ..Span::default()
        }
    }

    pub fn log(&self, record: &Record) -> Option<LogRecord> {
        let notice = Notice::if_news(&self.report, record)?;
        let (severity, severity_text) =
            if notice.is_trouble { (SeverityNumber::Warn, "WARN") } else { (SeverityNumber::Info, "INFO") };
        let facts = notice.facts.as_object()?;
        let facts = facts.iter().filter_map(|(key, value)| pair(format!("loopwarden.{key}"), value.clone()));
        let summary = notice.summary.filter(|_| self.with_content).map(|summary| format!(": {summary}"));
        Some(LogRecord {
            time_unix_nano: nanoseconds(record.at),
            observed_time_unix_nano: nanoseconds(record.at),
            severity_number: severity.into(),
            severity_text: severity_text.to_owned(),
            event_name: format!("loopwarden.{}", notice.event),
            body: any((notice.event.to_string().replace('_', " ") + &summary.unwrap_or_default()).into()),
            attributes: facts.chain(pairs([self.identity()])).collect(),
            trace_id: self.launcher.trace_id().to_bytes().into(),
            span_id: self.id(SpanKey::Run),
            ..LogRecord::default()
        })
    }
}
