//! Finds the model calls that answer neither a tool nor a person, as when a hook refuses to let the agent stop.

use super::adapter::Reading;

/// A reply of this many bytes may be the work itself. A shorter one is taken for another way of saying "done".
const LONG_REPLY: usize = 1000;

/// Follows one conversation, or one sub-agent.
#[derive(Default)]
pub struct Continuations {
    /// The model has been called since the last tool result or prompt.
    is_answered: bool,
    call: Option<String>,
    /// What last spoke to the model in a person's place, and what it said.
    cause: Option<(&'static str, String)>,
    reply: String,
}

impl Continuations {
    /// A tool's result or a person's prompt calls for an answer.
    pub fn expect_call(&mut self) {
        self.is_answered = false;
    }

    pub fn note_cause(&mut self, source: &'static str, text: String) {
        self.cause = Some((source, text));
    }

    pub fn note_reply(&mut self, text: &str) {
        text.clone_into(&mut self.reply);
    }

    /// A call may be recorded in several rows under one id, and only the first of them counts.
    pub fn note_call(&mut self, id: Option<&str>, thread: &str) -> Option<Reading> {
        if id.is_some() && id == self.call.as_deref() {
            return None;
        }
        self.call = id.map(str::to_owned);
        let cause = self.cause.take();
        let reply = std::mem::take(&mut self.reply);
        if !std::mem::replace(&mut self.is_answered, true) {
            return None;
        }
        let (by, text) = match cause {
            Some((source, text)) => (format!("{source}: {text}"), if reply.len() < LONG_REPLY { text } else { reply }),
            None => ("the CLI itself".to_owned(), reply),
        };
        Some(Reading::Continued { thread: thread.to_owned(), by, text })
    }
}
