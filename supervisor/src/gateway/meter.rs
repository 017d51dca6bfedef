//! Reads a call's copies once it has ended, however it ended, and settles what it had reserved.

use super::Gateway;
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode, header};
use jiff::Timestamp;
use loopwarden_model::{ModelCall, ProviderError, RunMessage, Spend, Tokens};
use loopwarden_probes::wire::{self, Exchange, LARGEST_READ, Reply, Request};
use loopwarden_probes::{provider_errors, redact};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Few tokens are shorter, so an estimate errs on the high side.
const BYTES_A_TOKEN: u64 = 3;
const USUAL_OUTPUT: u64 = 8192;
/// With more calls than this in hand, only usage is read, and no steps.
const MOST_UNSETTLED: usize = 64;

#[derive(Default)]
pub struct Ended {
    pub call: u64,
    /// `None` if it went without leave.
    pub account: Option<String>,
    request: Bytes,
    request_encoding: Option<String>,
    conversation: Option<String>,
    /// `None` if no answer came.
    pub head: Option<(StatusCode, HeaderMap)>,
    response: Vec<u8>,
    pub failure: Option<(Option<ProviderError>, String)>,
    took: Duration,
}

/// Dropping it ends the call, as happens when the client hangs up.
pub struct CallRecord {
    gateway: Arc<Gateway>,
    pub began: Instant,
    pub so_far: Ended,
}

pub fn text_of(headers: &HeaderMap, name: &str) -> Option<String> {
    Some(headers.get(name)?.to_str().ok()?.to_owned())
}

impl CallRecord {
    pub fn new(gateway: &Arc<Gateway>, headers: &HeaderMap, request: Bytes) -> Self {
        gateway.unsettled.fetch_add(1, Relaxed);
        let conversation = ["x-claude-code-session-id", "session-id", "x-session-id"]
            .into_iter()
            .find_map(|name| text_of(headers, name));
        let request_encoding = text_of(headers, header::CONTENT_ENCODING.as_str());
        let so_far = Ended { call: fastrand::u64(..), request, request_encoding, conversation, ..Ended::default() };
        Self { gateway: gateway.clone(), began: Instant::now(), so_far }
    }

    /// The request is read only where a budget needs its model and its limit on output.
    pub fn estimate(&self) -> Spend {
        let (policy, Ended { request, request_encoding, .. }) = (&self.gateway.policy, &self.so_far);
        let is_needed = policy.budget.all().iter().any(loopwarden_policies::Allowance::counts_tokens)
            || policy.provider.tokens.0.is_some();
        let body = wire::unpack(request_encoding.as_deref().filter(|_| is_needed), request);
        let (most, model) = is_needed
            .then(|| Request::read(&body))
            .flatten()
            .map(|read| (read.most_output(), read.model))
            .unwrap_or_default();
        let tokens = Tokens {
            input_tokens: body.len() as u64 / BYTES_A_TOKEN,
            cached_tokens: 0,
            output_tokens: most.unwrap_or(USUAL_OUTPUT),
        };
        self.gateway.priced(&ModelCall { tokens, model, ..ModelCall::default() })
    }

    pub fn copy(&mut self, chunk: &[u8]) {
        if self.so_far.response.len() < LARGEST_READ {
            self.so_far.response.extend_from_slice(chunk);
        }
    }
}

impl Drop for CallRecord {
    fn drop(&mut self) {
        let ended = Ended { took: self.began.elapsed(), ..std::mem::take(&mut self.so_far) };
        let _ = self.gateway.meter.send(ended);
    }
}

impl Gateway {
    fn priced(&self, call: &ModelCall) -> Spend {
        Spend {
            cost: call.model.as_ref().and(self.policy.cost_of(call)).map_or(0.0, |cost| cost.amount),
            ..call.into()
        }
    }

    pub(super) fn settle(&self, ended: &Ended) {
        let unreadable =
            |_| Exchange { usage: Some(Err("a call's answer could not be read".to_owned())), ..Exchange::default() };
        let exchange = catch_unwind(AssertUnwindSafe(|| self.read(ended))).unwrap_or_else(unreadable);
        if let Some((Some(trouble), error)) = exchange.failure.clone().filter(|_| ended.failure.is_none()) {
            self.admission.note_answer(ended, Some((trouble, error)));
        }
        let used = match &exchange.usage {
            Some(Ok(call)) => self.priced(call),
            Some(Err(_)) => Spend { calls: 1, ..Spend::default() },
            None => Spend::default(),
        };
        if exchange.usage.is_some() || exchange.failure.is_some() {
            (self.callbacks.metered)(exchange);
        }
        self.admission.tell(RunMessage::CallEnded { call: ended.call, used });
        self.reservations.settle(ended.call, used);
        self.unsettled.fetch_sub(1, Relaxed);
    }

    fn read(&self, ended: &Ended) -> Exchange {
        let mut exchange = Exchange {
            conversation: ended.conversation.clone(),
            failure: ended.failure.clone(),
            ..Exchange::default()
        };
        let Some((status, headers)) = &ended.head else { return exchange };
        exchange.quotas = wire::headers::quotas(&|name| text_of(headers, name));
        if !status.is_success() {
            return exchange;
        }
        let reply =
            Reply::read(&wire::unpack(text_of(headers, header::CONTENT_ENCODING.as_str()).as_deref(), &ended.response));
        let is_wanted =
            ended.conversation.is_none() && self.unsettled.load(Relaxed) <= MOST_UNSETTLED || reply.model.is_none();
        let body = is_wanted.then(|| wire::unpack(ended.request_encoding.as_deref(), &ended.request));
        let request = body.as_deref().and_then(Request::read);
        let failure = reply
            .error
            .as_ref()
            .map(|error| (provider_errors::classify(None, error, Timestamp::now()), redact::quote(error, 300)));
        exchange.failure = exchange.failure.or(failure);
        let model = reply.model.clone().or_else(|| request.as_ref()?.model.clone());
        let call = reply.call().map(|call| ModelCall { model, duration: Some(ended.took), ..call });
        let is_whole = exchange.failure.is_none();
        exchange.usage = call.map(Ok).or_else(|| {
            is_whole.then(|| {
                Err("an answer told no usage, as a Chat stream does without include_usage, or was cut short".to_owned())
            })
        });
        if let Some(request) = request.filter(|_| is_whole && ended.conversation.is_none()) {
            (exchange.thread, exchange.steps) = (request.thread(), request.steps(&reply.text));
        }
        exchange
    }
}
