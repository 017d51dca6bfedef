//! Sends one request to a collector, and says whether it arrived.

use super::attributes::pair;
use super::target::{Endpoint, Protocol, Signal, Target};
use crate::web;
use anyhow::{Context, Result};
use loopwarden_model::text::excerpt;
use opentelemetry_proto::tonic::collector::logs::v1::{self as logs, logs_service_client::LogsServiceClient};
use opentelemetry_proto::tonic::collector::metrics::v1::{
    self as metrics, metrics_service_client::MetricsServiceClient,
};
use opentelemetry_proto::tonic::collector::trace::v1::{self as trace, trace_service_client::TraceServiceClient};
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs};
use opentelemetry_proto::tonic::metrics::v1::{Metric, ResourceMetrics, ScopeMetrics};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;
use tonic::Code;
use tonic::transport::{self, Channel, ClientTlsConfig};
use tonic_types::StatusExt;

const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(10);
const LONGEST_ANSWER: usize = 64 << 10;

#[derive(Clone)]
pub enum Payload {
    Spans(Vec<Span>),
    Metrics(Vec<Metric>),
    Logs(Vec<LogRecord>),
}

impl Payload {
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Spans(spans) => spans.is_empty(),
            Self::Metrics(metrics) => metrics.is_empty(),
            Self::Logs(lines) => lines.is_empty(),
        }
    }
}

#[derive(Clone, Default)]
pub struct ExportError {
    pub reason: String,
    /// The collector will never accept this request, so it is not retried.
    pub is_final: bool,
    /// The collector has taken the request, and dropped a part of it.
    pub is_partial: bool,
    pub retry_after: Option<Duration>,
}

impl ExportError {
    fn transient(reason: String) -> Self {
        Self { reason, ..Self::default() }
    }
}

/// A `partial_success` that rejects nothing is only advice.
fn check_rejected(rejected: Option<(i64, String)>) -> Result<(), ExportError> {
    let Some((count, why)) = rejected.filter(|(count, _)| *count > 0) else { return Ok(()) };
    let reason = format!("the collector rejected {count} of them: {}", excerpt(&why, 200));
    Err(ExportError { reason, is_final: true, is_partial: true, retry_after: None })
}

/// The JSON form may give its count as a number or as a string.
fn rejected_in_json(body: &[u8]) -> Option<(i64, String)> {
    let partial = serde_json::from_slice::<serde_json::Value>(body).ok()?.get_mut("partialSuccess")?.take();
    let (_, count) = partial.as_object()?.iter().find(|(key, _)| key.starts_with("rejected"))?;
    let count = count.as_i64().or_else(|| count.as_str()?.parse().ok())?;
    Some((count, partial["errorMessage"].as_str().unwrap_or_default().to_owned()))
}

impl From<anyhow::Error> for ExportError {
    fn from(error: anyhow::Error) -> Self {
        Self { reason: format!("{error:#}"), is_final: true, ..Self::default() }
    }
}

/// Sends one signal, so that a collector which refuses that signal does not delay the others.
pub struct Client {
    endpoint: Endpoint,
    resource: Resource,
    transport: Option<Transport>,
}

#[derive(Clone)]
enum Transport {
    Http(reqwest::Client),
    Grpc(Channel),
}

impl Client {
    /// `sender` is `daemon` or `run`, and `instance` tells this sender's series from any other's.
    pub fn new(target: &Target, signal: Signal, sender: &str, instance: &str) -> Option<Self> {
        let mut resource = target.resource.clone();
        let shared = resource.remove("service.instance.id").map(|name| format!("{name}-")).unwrap_or_default();
        resource.insert("service.instance.id".to_owned(), shared + instance);
        resource.insert("loopwarden.sender".to_owned(), sender.to_owned());
        let attributes = resource.into_iter().filter_map(|(key, value)| pair(key, value)).collect();
        let endpoint = target.endpoints.get(&signal)?.clone();
        let resource = Resource { attributes, ..Resource::default() };
        Some(Self { endpoint, resource, transport: None })
    }

    pub async fn send(&mut self, payload: Payload) -> Result<(), ExportError> {
        if payload.is_empty() {
            return Ok(());
        }
        let transport = self.transport.clone().map_or_else(|| connect(&self.endpoint), Ok)?;
        self.transport = Some(transport.clone());
        let (resource, schema_url) = (Some(self.resource.clone()), String::new);
        let (name, version) = ("loopwarden".to_owned(), env!("CARGO_PKG_VERSION").to_owned());
        let scope = Some(InstrumentationScope { name, version, ..Default::default() });
        // The three generated clients share no trait.
        macro_rules! deliver {
            ($grpc:ident, $request:expr, $response:ty, $count:ident) => {{
                let rejected =
                    |response: $response| response.partial_success.map(|part| (part.$count, part.error_message));
                check_rejected(match (transport, $request) {
                    (Transport::Http(client), request) => {
                        let body = self.post(&client, &request).await?;
                        rejected_in_json(&body).or_else(|| rejected(prost::Message::decode(&body[..]).ok()?))
                    }
                    (Transport::Grpc(channel), request) => {
                        let mut client = $grpc::new(channel);
                        if self.endpoint.gzip {
                            client = client.send_compressed(tonic::codec::CompressionEncoding::Gzip);
                        }
                        let metadata = tonic::metadata::MetadataMap::from_headers(self.headers()?);
                        let request = tonic::Request::from_parts(metadata, tonic::Extensions::new(), request);
                        rejected(client.export(request).await.map_err(|status| grpc_error(&status))?.into_inner())
                    }
                })
            }};
        }
        let sent = async {
            match payload {
                Payload::Spans(spans) => {
                    let scope_spans = vec![ScopeSpans { scope, spans, schema_url: schema_url() }];
                    let resource_spans = vec![ResourceSpans { resource, scope_spans, schema_url: schema_url() }];
                    deliver!(
                        TraceServiceClient,
                        trace::ExportTraceServiceRequest { resource_spans },
                        trace::ExportTraceServiceResponse,
                        rejected_spans
                    )
                }
                Payload::Metrics(metrics) => {
                    let scope_metrics = vec![ScopeMetrics { scope, metrics, schema_url: schema_url() }];
                    let resource_metrics = vec![ResourceMetrics { resource, scope_metrics, schema_url: schema_url() }];
                    deliver!(
                        MetricsServiceClient,
                        metrics::ExportMetricsServiceRequest { resource_metrics },
                        metrics::ExportMetricsServiceResponse,
                        rejected_data_points
                    )
                }
                Payload::Logs(log_records) => {
                    let scope_logs = vec![ScopeLogs { scope, log_records, schema_url: schema_url() }];
                    let resource_logs = vec![ResourceLogs { resource, scope_logs, schema_url: schema_url() }];
                    deliver!(
                        LogsServiceClient,
                        logs::ExportLogsServiceRequest { resource_logs },
                        logs::ExportLogsServiceResponse,
                        rejected_log_records
                    )
                }
            }
        };
        let late = |_| ExportError::transient("no answer in time".to_owned());
        tokio::time::timeout(self.endpoint.timeout, sent).await.map_err(late)?
    }

    fn headers(&self) -> Result<HeaderMap> {
        let header = |(name, value): (&String, &String)| Some((name.parse().ok()?, value.parse().ok()?));
        self.endpoint.headers.iter().map(header).collect::<Option<_>>().context("an OTLP header is not valid in HTTP")
    }

    fn encode(&self, request: &(impl prost::Message + serde::Serialize)) -> Result<(HeaderMap, Vec<u8>)> {
        let (kind, body) = match self.endpoint.protocol {
            Protocol::Json => ("application/json", serde_json::to_vec(request)?),
            Protocol::Protobuf | Protocol::Grpc => ("application/x-protobuf", request.encode_to_vec()),
        };
        let mut headers = self.headers()?;
        headers.insert(CONTENT_TYPE, kind.parse()?);
        if !self.endpoint.gzip {
            return Ok((headers, body));
        }
        headers.insert(CONTENT_ENCODING, "gzip".parse()?);
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packed.write_all(&body)?;
        Ok((headers, packed.finish()?))
    }

    async fn post(
        &self,
        client: &reqwest::Client,
        request: &(impl prost::Message + serde::Serialize),
    ) -> Result<Vec<u8>, ExportError> {
        let (headers, body) = self.encode(request)?;
        let sent = client.post(&self.endpoint.url).headers(headers).body(body).send().await;
        let mut answer = sent.map_err(|error| ExportError::transient(web::explain(error)))?;
        let status = answer.status();
        if status.is_success() {
            let mut body = Vec::new();
            while let Some(chunk) = answer.chunk().await.ok().flatten().filter(|_| body.len() < LONGEST_ANSWER) {
                body.extend(chunk);
            }
            return Ok(body);
        }
        Err(ExportError {
            reason: format!("the collector answered {status}"),
            is_final: !matches!(status.as_u16(), 408 | 429 | 502..=504),
            is_partial: false,
            retry_after: web::retry_after(answer.headers()).map(|wait| wait.min(LONGEST_RETRY_AFTER)),
        })
    }
}

fn grpc_error(status: &tonic::Status) -> ExportError {
    use Code::{Aborted, Cancelled, DataLoss, DeadlineExceeded, OutOfRange, ResourceExhausted, Unavailable, Unknown};
    let is_transient = matches!(
        status.code(),
        Aborted | Cancelled | DataLoss | DeadlineExceeded | OutOfRange | ResourceExhausted | Unavailable | Unknown
    );
    let retry_after = status.get_details_retry_info().and_then(|info| Some(info.retry_delay?.min(LONGEST_RETRY_AFTER)));
    ExportError {
        reason: status.code().description().to_lowercase(),
        is_final: !is_transient,
        is_partial: false,
        retry_after,
    }
}

fn connect(endpoint: &Endpoint) -> Result<Transport> {
    let read = |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let read_both = |(certificate, key): &(PathBuf, PathBuf)| anyhow::Ok([read(certificate)?, read(key)?]);
    let roots = endpoint.certificate.as_ref().map(read).transpose()?;
    let identity = endpoint.identity.as_ref().map(read_both).transpose()?;
    if endpoint.protocol != Protocol::Grpc {
        let mut client = web::client_for(&endpoint.url.parse()?);
        if let Some(roots) = roots {
            client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&roots)?);
        }
        if let Some(identity) = identity {
            client = client.identity(reqwest::Identity::from_pem(&identity.join(&b'\n'))?);
        }
        return Ok(Transport::Http(client.build()?));
    }
    web::install_crypto_provider();
    let mut channel = Channel::from_shared(endpoint.url.clone())?.user_agent(web::USER_AGENT)?;
    if endpoint.url.starts_with("https") {
        let tls = ClientTlsConfig::new();
        let mut tls = match roots {
            Some(roots) => tls.ca_certificate(transport::Certificate::from_pem(roots)),
            None => tls.with_native_roots(),
        };
        if let Some([certificate, key]) = identity {
            tls = tls.identity(transport::Identity::from_pem(certificate, key));
        }
        channel = channel.tls_config(tls)?;
    }
    Ok(Transport::Grpc(channel.connect_lazy()))
}
