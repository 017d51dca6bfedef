//! Reads usage, text and errors from a provider's answer, streamed or not.

use loopwarden_model::{ModelCall, Tokens};
use serde_json::Value;
use std::collections::BTreeMap;

/// Enough of what the model said to tell one answer from another.
const TEXT_KEPT: usize = 2000;

/// For each format, the usage fields that add up to one figure.
type Figure = &'static [&'static [&'static str]];

/// Only Anthropic leaves the cache out of its input.
const INPUT: Figure = &[
    &["/input_tokens", "/cache_read_input_tokens", "/cache_creation_input_tokens"],
    &["/prompt_tokens"],
    &["/promptTokenCount", "/toolUsePromptTokenCount"],
];
const CACHED: Figure = &[
    &["/cache_read_input_tokens"],
    &["/input_tokens_details/cached_tokens"],
    &["/prompt_tokens_details/cached_tokens"],
    &["/prompt_cache_hit_tokens"],
    &["/cachedContentTokenCount"],
];
const CACHE_WRITTEN: Figure = &[&["/cache_creation_input_tokens"], &["/input_tokens_details/cache_write_tokens"]];
const HOUR_CACHE_WRITTEN: Figure = &[&["/cache_creation/ephemeral_1h_input_tokens"]];
const OUTPUT: Figure =
    &[&["/output_tokens"], &["/completion_tokens"], &["/candidatesTokenCount", "/thoughtsTokenCount"]];
const TEXTS: [&str; 7] = [
    "/delta/text",
    "/delta",
    "/content/0/text",
    "/choices/0/delta/content",
    "/choices/0/message/content",
    "/output/0/content/0/text",
    "/candidates/0/content/parts/0/text",
];

#[derive(Default)]
pub struct Reply {
    /// A stream repeats its counts as they grow, so the largest of each is kept.
    counts: BTreeMap<&'static str, u64>,
    is_fast: bool,
    pub model: Option<String>,
    pub text: String,
    /// An error inside an answer whose status was 200.
    pub error: Option<String>,
}

impl Reply {
    pub fn read(body: &[u8]) -> Self {
        let (mut reply, body) = (Self::default(), String::from_utf8_lossy(body));
        match serde_json::from_str(&body) {
            Ok(Value::Array(events)) => events.iter().for_each(|event| reply.absorb(event)),
            Ok(whole) => reply.absorb(&whole),
            Err(_) => {
                for data in body.lines().filter_map(|line| line.strip_prefix("data:")) {
                    if reply.text.len() < TEXT_KEPT || data.contains("\"usage") || data.contains("error\"") {
                        reply.absorb(&serde_json::from_str(data).unwrap_or_default());
                    }
                }
            }
        }
        reply
    }

    fn absorb(&mut self, event: &Value) {
        for part in [event, &event["message"], &event["response"]] {
            let usage = part.get("usage").unwrap_or(&part["usageMetadata"]);
            let names = [INPUT, CACHED, CACHE_WRITTEN, HOUR_CACHE_WRITTEN, OUTPUT]
                .into_iter()
                .flatten()
                .flat_map(|names| *names);
            let counts =
                names.filter(|_| usage.is_object()).filter_map(|name| Some((name, usage.pointer(name)?.as_u64()?)));
            for (name, count) in counts {
                self.counts.entry(name).and_modify(|known| *known = count.max(*known)).or_insert(count);
            }
            self.is_fast |=
                usage["speed"] == "fast" || matches!(part["service_tier"].as_str(), Some("fast" | "priority"));
            let model = part["model"].as_str().or(part["modelVersion"].as_str());
            self.model = self.model.take().or_else(|| model.map(str::to_owned));
            self.error =
                part.get("error").filter(|error| error.is_object()).map(Value::to_string).or(self.error.take());
            if self.text.len() < TEXT_KEPT {
                self.text.extend(TEXTS.iter().find_map(|place| part.pointer(place)?.as_str()));
            }
        }
        self.text.truncate(self.text.ceil_char_boundary(TEXT_KEPT));
    }

    /// `None` if the answer gave no usage.
    pub fn call(&self) -> Option<ModelCall> {
        let sum = |names: &&[&str]| {
            names.iter().filter_map(|name| self.counts.get(name).copied()).fold(0, u64::saturating_add)
        };
        // Proxies and DeepSeek give one figure under two names.
        let count = |figure: Figure| figure.iter().map(sum).max().unwrap_or(0);
        (!self.counts.is_empty()).then(|| ModelCall {
            tokens: Tokens { input_tokens: count(INPUT), cached_tokens: count(CACHED), output_tokens: count(OUTPUT) },
            cache_write_tokens: count(CACHE_WRITTEN),
            hour_cache_write_tokens: count(HOUR_CACHE_WRITTEN),
            is_fast: self.is_fast,
            model: self.model.clone(),
            is_relayed: true,
            ..ModelCall::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_gives_input_with_its_cache_and_output_with_its_thoughts() {
        for body in [
            "event: a\r\ndata: {\"message\":{\"usage\":{\"input_tokens\":30,\"cache_read_input_tokens\":60,\"cache_creation_input_tokens\":10,\"output_tokens\":1}}}\r\n\r\ndata:{\"usage\":{\"input_tokens\":0,\"output_tokens\":7}}",
            r#"data: {"type":"response.incomplete","response":{"error":null,"usage":{"input_tokens":100,"input_tokens_details":{"cached_tokens":60},"output_tokens":7}}}"#,
            r#"{"usage":{"prompt_tokens":100,"prompt_tokens_details":{"cached_tokens":60},"completion_tokens":7}}"#,
            "data: {\"usage\":null}\ndata: {\"usage\":{\"prompt_tokens\":100,\"prompt_cache_hit_tokens\":60,\"completion_tokens\":7}}\ndata: [DONE]",
            r#"{"usage":{"prompt_tokens":100,"prompt_cache_hit_tokens":60,"prompt_tokens_details":{"cached_tokens":60},"completion_tokens":7}}"#,
            r#"[{"usageMetadata":{"promptTokenCount":100}},{"usageMetadata":{"promptTokenCount":100,"cachedContentTokenCount":60,"candidatesTokenCount":3,"thoughtsTokenCount":4}}]"#,
        ] {
            let reply = Reply::read(body.as_bytes());
            assert_eq!(
                (reply.call().unwrap().tokens, reply.error),
                (Tokens { input_tokens: 100, cached_tokens: 60, output_tokens: 7 }, None),
                "{body}"
            );
        }
        assert!(Reply::read(b"<html>\xff").call().is_none());
    }
}
