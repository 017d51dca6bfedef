//! Counts each model call once, although a CLI writes it again with every block of the answer and its usage grows.

use loopwarden_model::{ModelCall, Tokens};
use std::collections::HashMap;

/// The counts of at least this many of the newest calls are kept.
const GENERATION: usize = 5000;

type Counts = [u64; 5];

#[derive(Default)]
pub struct CountedCalls {
    recent: HashMap<u64, Counts>,
    older: HashMap<u64, Counts>,
}

fn counts(call: &ModelCall) -> Counts {
    let Tokens { input_tokens, cached_tokens, output_tokens } = call.tokens;
    [input_tokens, cached_tokens, output_tokens, call.cache_write_tokens, call.hour_cache_write_tokens]
}

fn digest(id: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(id.as_bytes())
}

impl CountedCalls {
    pub fn insert(&mut self, id: &str, call: &ModelCall) {
        if self.recent.len() == GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(digest(id), counts(call));
    }

    /// What a later reading adds to an inserted call, if anything.
    pub fn growth(&mut self, id: &str, call: ModelCall) -> Option<ModelCall> {
        let id = digest(id);
        let known = self.recent.get_mut(&id).or_else(|| self.older.get_mut(&id))?;
        let mut added = counts(&call);
        for (added, known) in added.iter_mut().zip(known.iter_mut()) {
            *added = added.saturating_sub(*known);
            *known += *added;
        }
        let [input_tokens, cached_tokens, output_tokens, cache_write_tokens, hour_cache_write_tokens] = added;
        (added != Counts::default()).then_some(ModelCall {
            tokens: Tokens { input_tokens, cached_tokens, output_tokens },
            cache_write_tokens,
            hour_cache_write_tokens,
            growth_of_input: Some(known[0]),
            duration: None,
            ..call
        })
    }
}
