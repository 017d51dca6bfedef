//! Reads the copy of a call's request and response once the call has ended, and settles its reservation.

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

/// Most tokens are longer, so estimates are on the high side.
const BYTES_PER_TOKEN: u64 = 3;
const DEFAULT_OUTPUT_TOKENS: u64 = 8192;
/// With more calls than this waiting, the meter reads only usage, and no steps.
const MAX_UNSETTLED: usize = 64;

#[derive(Default)]
pub struct ObservedCall {
    pub call: u64,
    /// `None` if the call skipped admission.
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

/// Dropping the record sends the call to the meter, as happens when the client hangs up.
pub struct CallRecord {
    gateway: Arc<Gateway>,
    pub began: Instant,
    pub observed: ObservedCall,
}

pub fn header_text(headers: &HeaderMap, name: &str) -> Option<String> {
    Some(headers.get(name)?.to_str().ok()?.to_owned())
}

pub fn unless_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

impl CallRecord {
    pub fn new(gateway: &Arc<Gateway>, headers: &HeaderMap, request: Bytes) -> Self {
        gateway.unsettled.fetch_add(1, Relaxed);
        let session_headers = ["x-claude-code-session-id", "session-id", "x-session-id"];
        let conversation = session_headers.into_iter().find_map(|name| header_text(headers, name));
        let request_encoding = header_text(headers, header::CONTENT_ENCODING.as_str());
        let call = fastrand::u64(..);
        let observed = ObservedCall { call, request, request_encoding, conversation, ..ObservedCall::default() };
        Self { gateway: gateway.clone(), began: Instant::now(), observed }
    }

    /// The request is read only where a budget needs its model and its limit on output.
    pub fn estimate(&self) -> Spend {
        let (policy, ObservedCall { request, request_encoding, .. }) = (&self.gateway.policy, &self.observed);
        let is_needed = policy.budget.all().iter().any(loopwarden_policies::BudgetLimits::counts_tokens)
            || policy.provider.tokens.0.is_some();
        let body = wire::unpack(request_encoding.as_deref().filter(|_| is_needed), request);
        let read = if is_needed { Request::read(&body) } else { None };
        let (most, model) = read.map(|read| (read.most_output(), read.model)).unwrap_or_default();
        let input_tokens = body.len() as u64 / BYTES_PER_TOKEN;
        let tokens = Tokens { input_tokens, cached_tokens: 0, output_tokens: most.unwrap_or(DEFAULT_OUTPUT_TOKENS) };
        self.gateway.priced(&ModelCall { tokens, model, ..ModelCall::default() })
    }

    pub fn copy(&mut self, chunk: &[u8]) {
        if self.observed.response.len() < LARGEST_READ {
            self.observed.response.extend_from_slice(chunk);
        }
    }
}

impl Drop for CallRecord {
    fn drop(&mut self) {
        let ended = ObservedCall { took: self.began.elapsed(), ..std::mem::take(&mut self.observed) };
        let _ = self.gateway.meter.send(ended);
    }
}

impl Gateway {
    fn priced(&self, call: &ModelCall) -> Spend {
        let cost = self.policy.cost_of(call).map_or(0.0, |cost| cost.amount);
        Spend { cost, ..call.into() }
    }

    /// A panic costs only this call's reading. The call is still settled, or later calls would wait for it for ever.
    pub(super) fn settle(&self, ended: &ObservedCall) {
        let used = unless_panic(|| self.report(ended, self.read(ended))).unwrap_or_else(|| {
            let usage = Some(Err("a call's answer could not be read".to_owned()));
            let unmetered = Exchange { usage, failure: ended.failure.clone(), ..Exchange::default() };
            unless_panic(|| (self.callbacks.metered)(unmetered));
            Spend { calls: 1, ..Spend::default() }
        });
        unless_panic(|| self.admission.tell(RunMessage::CallEnded { call: ended.call, used }));
        self.reservations.settle(ended.call, used);
        self.unsettled.fetch_sub(1, Relaxed);
    }

    /// Tells the fleet and the run about the call, and returns what it used.
    fn report(&self, ended: &ObservedCall, exchange: Exchange) -> Spend {
        if let Some((Some(trouble), error)) = exchange.failure.clone().filter(|_| ended.failure.is_none()) {
            self.admission.report_answer(ended, Some((trouble, error)));
        }
        let used = match &exchange.usage {
            Some(Ok(call)) => self.priced(call),
            Some(Err(_)) => Spend { calls: 1, ..Spend::default() },
            None => Spend::default(),
        };
        if exchange.usage.is_some() || exchange.failure.is_some() {
            (self.callbacks.metered)(exchange);
        }
        used
    }

    fn read(&self, ended: &ObservedCall) -> Exchange {
        let conversation = ended.conversation.clone();
        let mut exchange = Exchange { conversation, failure: ended.failure.clone(), ..Exchange::default() };
        let Some((status, headers)) = &ended.head else { return exchange };
        exchange.quotas = wire::headers::quotas(&|name| header_text(headers, name));
        if !status.is_success() {
            return exchange;
        }
        let encoding = header_text(headers, header::CONTENT_ENCODING.as_str());
        let reply = Reply::read(&wire::unpack(encoding.as_deref(), &ended.response));
        let is_wanted =
            ended.conversation.is_none() && self.unsettled.load(Relaxed) <= MAX_UNSETTLED || reply.model.is_none();
        let body = is_wanted.then(|| wire::unpack(ended.request_encoding.as_deref(), &ended.request));
        let request = body.as_deref().and_then(Request::read);
        let classify = |error| (provider_errors::classify(None, error, Timestamp::now()), redact::quote(error, 300));
        exchange.failure = exchange.failure.or(reply.error.as_deref().map(classify));
        let model = reply.model.clone().or_else(|| request.as_ref()?.model.clone());
        let call = reply.call().map(|call| ModelCall { model, duration: Some(ended.took), ..call });
        let is_whole = exchange.failure.is_none();
        let no_usage = "a response was cut short or had no usage (a Chat stream needs include_usage)";
        exchange.usage = call.map(Ok).or_else(|| is_whole.then(|| Err(no_usage.to_owned())));
        if let Some(request) = request.filter(|_| is_whole && ended.conversation.is_none()) {
            (exchange.thread, exchange.steps) = (request.thread(), request.steps(&reply.text));
        }
        exchange
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::{Callbacks, Plan};
    use futures_util::FutureExt;
    use loopwarden_model::Member;

    #[test]
    fn a_panic_costs_only_the_reading_of_one_call() {
        let sets = ["budget.tokens=100".to_owned()];
        let request = loopwarden_policies::Request { sets: &sets, ..Default::default() };
        let policy = loopwarden_policies::load(&request).unwrap().policy;
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let plan =
            Plan { listener, token: String::new(), routes: vec![], arguments: vec![], variables: vec![], gaps: vec![] };
        let (sender, readings) = std::sync::mpsc::channel();
        let metered = Box::new(move |exchange: Exchange| {
            let tokens = exchange.usage.unwrap().ok().map(|call| call.tokens.spent());
            assert_ne!(tokens, Some(13), "the panic that this test is about");
            sender.send(tokens).unwrap();
        });
        let callbacks = Callbacks { observe: Box::new(drop), metered };
        let gateway = Gateway::start(plan, policy.clone(), Member::default(), true, None, callbacks).unwrap();
        let whole_budget = Spend { tokens: 100, cost: 0.0, calls: 1 };
        for (tokens, reading) in [(13, None), (7, Some(7))] {
            let mut record = CallRecord::new(&gateway, &HeaderMap::new(), Bytes::new());
            // This would wait if the call before had kept its reservation.
            assert_eq!(
                gateway.reservations.reserve(record.observed.call, whole_budget, &policy).now_or_never(),
                Some(Ok(()))
            );
            record.observed.head = Some((StatusCode::OK, HeaderMap::new()));
            record.copy(format!(r#"{{"usage":{{"prompt_tokens":{tokens},"completion_tokens":0}}}}"#).as_bytes());
            drop(record);
            assert_eq!(readings.recv_timeout(Duration::from_mins(1)), Ok(reading));
            while !gateway.is_settled() {
                std::thread::yield_now();
            }
        }
    }
}
