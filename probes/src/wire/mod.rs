//! Reads copies of what passes through the gateway, in Anthropic's, OpenAI's and Gemini's formats.

pub mod headers;
mod reply;
mod request;

pub use reply::Reply;
pub use request::Request;

use crate::steps::Call;
use loopwarden_model::{ModelCall, ProviderError, Quota};
use std::borrow::Cow;
use std::io::Read;
use std::sync::atomic::AtomicU64;

/// A body that is larger, as sent or once unpacked, passes unread.
pub const LARGEST_READ: usize = 64 << 20;

/// One model call and its answer, as the gateway reports it to the probes.
#[derive(Default)]
pub struct Exchange {
    /// The CLI's conversation id, if it sent one.
    pub conversation: Option<String>,
    /// The error says why usage could not be read.
    pub usage: Option<Result<ModelCall, String>>,
    pub failure: Option<(Option<ProviderError>, String)>,
    pub quotas: Vec<Quota>,
    /// Tells a script's conversations apart.
    pub thread: String,
    pub steps: Vec<Call>,
}

/// Counts gateway calls that an adapter may report again. A call is counted before the agent gets its answer.
#[derive(Default)]
pub struct GatewayCounts {
    pub answered: AtomicU64,
    pub failed: AtomicU64,
}

pub fn is_model_call(path: &str) -> bool {
    let ends = ["/messages", "/responses", "/responses/compact", "/completions", "/embeddings", "enerateContent"];
    ends.iter().any(|end| path.ends_with(end))
}

/// Decompresses a body. For a stream that was cut, returns the part that could be read.
pub fn unpack<'a>(encoding: Option<&str>, body: &'a [u8]) -> Cow<'a, [u8]> {
    let reader: Box<dyn Read> = match encoding {
        Some("gzip") => Box::new(flate2::read::MultiGzDecoder::new(body)),
        Some("deflate") => Box::new(flate2::read::ZlibDecoder::new(body)),
        Some("br") => Box::new(brotli_decompressor::Decompressor::new(body, 4096)),
        Some("zstd") => ruzstd::decoding::StreamingDecoder::new(body).map_or(Box::new(body), |reader| Box::new(reader)),
        _ => return body.into(),
    };
    let mut unpacked = Vec::new();
    let _ = reader.take(LARGEST_READ as u64).read_to_end(&mut unpacked);
    unpacked.into()
}

/// Whether a chunk of an event stream holds nothing but keep-alives.
pub fn is_keep_alive(chunk: &[u8]) -> bool {
    let is_idle = |line: &str| {
        let named = line.strip_prefix("event:").or_else(|| line.strip_prefix("data:").filter(|data| data.len() < 60));
        let is_ping = |rest: &str| rest.trim() == "ping" || rest.contains("\"ping\"") || rest.contains("keepalive");
        line.trim().is_empty() || line.starts_with(':') || named.is_some_and(is_ping)
    };
    str::from_utf8(chunk).is_ok_and(|text| text.lines().all(is_idle))
}
