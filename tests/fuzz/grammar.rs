//! Turns the fuzzer's bytes into text and JSON made of the words that a parser's own source looks for.

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use serde_json::{Value, json};

const NUMBERS: &str = "0 1 -1 13 429 0.5 1e308 253402207200 4294967296 9223372036854775807 18446744073709551615";
const TIMES: [&str; 3] = ["2026-01-01T00:00:00Z", "9999-12-30T22:00:00Z", "-009999-01-02T01:59:59Z"];
const DEEPEST: u8 = 5;

pub struct Grammar(Vec<&'static str>);

impl Grammar {
    pub fn of(sources: &[&'static str]) -> Self {
        let quoted =
            sources.iter().flat_map(|source| source.lines()).flat_map(|line| line.split('"').skip(1).step_by(2));
        let named =
            sources.iter().flat_map(|source| source.split(|sign: char| !sign.is_ascii_lowercase() && sign != '_'));
        let mut words: Vec<_> = quoted.chain(named).chain(NUMBERS.split(' ')).chain(TIMES).collect();
        words.sort_unstable();
        words.dedup();
        Self(words)
    }

    pub fn text(&self, bytes: &mut Unstructured<'_>) -> Result<String> {
        let mut text = String::new();
        while !bytes.is_empty() {
            match bytes.arbitrary::<u8>()? {
                0 => break,
                sign @ 1..128 => text.push(sign.into()),
                128..136 => text.push(bytes.arbitrary()?),
                _ => text.push_str(bytes.choose(&self.0)?),
            }
        }
        Ok(text)
    }

    pub fn object(&self, bytes: &mut Unstructured<'_>, depth: u8) -> Result<Value> {
        let fields = (0..bytes.int_in_range(0..=6)?).map(|_| Ok((*bytes.choose(&self.0)?, self.value(bytes, depth)?)));
        fields.collect()
    }

    fn value(&self, bytes: &mut Unstructured<'_>, depth: u8) -> Result<Value> {
        Ok(match bytes.int_in_range(0..=if depth < DEEPEST { 5 } else { 3 })? {
            0 => json!(bytes.choose(&self.0)?),
            1 => serde_json::from_str(bytes.choose_iter(NUMBERS.split(' ').collect::<Vec<_>>())?).unwrap_or_default(),
            2 => json!(bytes.arbitrary::<Option<bool>>()?),
            3 => json!(self.text(bytes)?),
            4 => self.object(bytes, depth + 1)?,
            _ => (0..bytes.int_in_range(0..=3)?).map(|_| self.object(bytes, depth + 1)).collect::<Result<_>>()?,
        })
    }

    pub fn lines(&self, bytes: &mut Unstructured<'_>, prefix: &str) -> Result<String> {
        (0..bytes.int_in_range(1..=4)?).map(|_| Ok(format!("{prefix}{}\n\n", self.object(bytes, 0)?))).collect()
    }
}
