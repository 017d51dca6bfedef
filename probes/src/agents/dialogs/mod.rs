//! Follows the dialog that one agent shows, from its screen and from what its hooks announce.
//!
//! Each dialog gets an id, so that an answer reaches only the request that the person saw.
//!
//! This runs in the probes' thread, so that no queue comes between the last look at the screen and the key.

mod layout;
#[cfg(test)]
mod tests;

pub use layout::{DialogLayout, Keys, Shown};

use crate::{excerpts, redact};
use loopwarden_model::{AgentRequest, Answer, RequestId};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// An announced dialog that has not opened by then was settled by another hook.
const OPENS_WITHIN: Duration = Duration::from_secs(3);
const MOST_ANNOUNCED: usize = 32;
/// A dialog may cut a long command short, so only this many characters of its start and its end are looked for.
const MARK_LENGTH: usize = 60;
/// The bytes kept of the start and the end of a command or a diff.
const DETAIL_KEPT: (usize, usize) = (16_000, 4000);

/// The numbers of one run's calls and dialogs.
#[derive(Clone, Default)]
pub struct RequestIds(Arc<AtomicU64>);

impl RequestIds {
    pub fn take(&self) -> RequestId {
        self.0.fetch_add(1, Relaxed) + 1
    }
}

/// Hands an answer to a waiting hook, and returns whether the hook was still there.
pub type AnswerByHook = Box<dyn FnMut(&Answer) -> bool + Send>;

/// A dialog as a hook tells of it, just before it opens. It may have to wait behind other dialogs.
pub struct Announcement {
    pub key: String,
    /// Text that the screen shows for this dialog.
    pub mark: String,
    pub request: AgentRequest,
    /// Another event will tell when it closes, so it can be followed without a screen.
    pub is_closed_by_event: bool,
    pub answer: Option<AnswerByHook>,
}

pub struct Open {
    /// Not redacted.
    pub request: AgentRequest,
    pub shown: Option<Shown>,
    pub is_announced: bool,
}

#[derive(Default)]
pub struct Dialogs {
    /// Oldest first, each with the last time at which it may have been open or waiting.
    announced: Vec<(Announcement, Instant)>,
    pub open: Option<Open>,
    reported: Option<AgentRequest>,
}

fn squashed(text: &str) -> String {
    text.split_whitespace().collect()
}

/// Whether a dialog's squashed text holds the start or the end of `mark`.
fn shows(text: &str, mark: &str) -> bool {
    let mark = squashed(mark);
    let start = &mark[..mark.floor_char_boundary(MARK_LENGTH)];
    text.contains(start) || text.contains(&mark[mark.ceil_char_boundary(mark.len().saturating_sub(MARK_LENGTH))..])
}

/// The choice that `words` name, by its number or its label.
pub(super) fn chosen(choices: &[String], words: &str) -> Option<usize> {
    let words = words.trim();
    let by_number = || words.parse::<usize>().ok()?.checked_sub(1).filter(|index| *index < choices.len());
    choices.iter().position(|choice| choice.eq_ignore_ascii_case(words)).or_else(by_number)
}

/// The request as it is stored and shown.
pub fn redacted(request: &AgentRequest) -> AgentRequest {
    let whole = |text: &String| excerpts::both_ends(&redact::text(text), DETAIL_KEPT);
    AgentRequest {
        tool: request.tool.as_ref().map(|tool| redact::quote(tool, 100)),
        detail: whole(&request.detail),
        question: request.question.as_ref().map(whole),
        choices: request.choices.iter().map(|choice| redact::quote(choice, 200)).collect(),
        ..*request
    }
}

impl Dialogs {
    pub fn announce(&mut self, mut announcement: Announcement, ids: &RequestIds) {
        self.close(&announcement.key);
        announcement.request.id = ids.take();
        if self.announced.len() < MOST_ANNOUNCED {
            self.announced.push((announcement, Instant::now()));
        }
    }

    pub fn close(&mut self, key: &str) {
        self.announced.retain(|(announcement, _)| announcement.key != key);
    }

    /// A call that has ended is no longer asked about, even if the screen asks about the same command again.
    pub fn note_ended_command(&mut self, command: &str) {
        self.open.take_if(|open| !open.is_announced && shows(&squashed(&open.request.detail), command));
    }

    /// The dialog that is known to be open without a look at the screen.
    pub fn certain(&self) -> Option<&AgentRequest> {
        self.announced.iter().find(|(first, _)| first.is_closed_by_event).map(|(first, _)| &first.request)
    }

    /// The announcement of the open dialog. A wrong guess is harmless where the hook takes the answer, but a key would
    /// go to another request, so there the screen must leave no doubt.
    fn announcement_of(&self, shown: Option<&Shown>) -> Option<&AgentRequest> {
        let all: Vec<_> = self.announced.iter().map(|(announcement, _)| announcement).collect();
        let Some(text) = shown.map(Shown::text) else { return all.first().map(|oldest| &oldest.request) };
        let fitting: Vec<_> = all.iter().copied().filter(|announcement| shows(&text, &announcement.mark)).collect();
        match (&all[..], &fitting[..]) {
            ([only], [_]) => Some(&only.request),
            ([only], []) | (_, [only]) if only.answer.is_some() => Some(&only.request),
            _ => None,
        }
    }

    /// `title` is set while a dialog is open, and `shown` if the screen shows it too.
    pub fn update(&mut self, title: Option<&str>, shown: Option<Shown>, ids: &RequestIds) {
        let announced = self.announcement_of(shown.as_ref()).filter(|_| title.is_some()).cloned();
        let earlier = self.open.take();
        let is_still_there = |own: &Announcement| {
            let is_shown = shown.as_ref().is_none_or(|shown| shows(&shown.text(), &own.mark));
            title.is_some() && is_shown || announced.as_ref().is_some_and(|now| now.id == own.request.id)
        };
        self.announced.retain_mut(|(announcement, at)| {
            if title.is_some() {
                *at = Instant::now();
            }
            let was_open = earlier.as_ref().is_some_and(|open| open.request.id == announcement.request.id);
            if was_open { is_still_there(announcement) } else { at.elapsed() < OPENS_WITHIN }
        });
        let Some(title) = title else { return };
        let bare = || AgentRequest { question: Some(title.to_owned()), ..AgentRequest::default() };
        let seen = shown.as_ref().map_or_else(bare, |shown| shown.request.clone());
        let is_announced = announced.is_some();
        let request = match announced {
            Some(announced) if announced.is_question || shown.is_none() => announced,
            Some(announced) => AgentRequest { question: seen.question, choices: seen.choices, ..announced },
            None => {
                let text = |shown: &Option<Shown>| shown.as_ref().map(Shown::text);
                let same = earlier.filter(|open| !open.is_announced && text(&open.shown) == text(&shown));
                same.map_or_else(|| AgentRequest { id: ids.take(), ..seen }, |open| open.request)
            }
        };
        self.open = Some(Open { request, shown, is_announced });
    }

    /// Whether the open request differs from that at the last call.
    pub fn take_change(&mut self) -> bool {
        let request = self.open.as_ref().map(|open| open.request.clone());
        std::mem::replace(&mut self.reported, request) != self.reported
    }

    /// Returns whether a hook has taken the answer.
    pub fn answer_by_hook(&mut self, answer: &Answer) -> bool {
        let Some(open) = &self.open else { return false };
        let place = self.announced.iter().position(|(announcement, _)| announcement.request.id == open.request.id);
        let Some(place) = place else { return false };
        let is_taken = self.announced[place].0.answer.as_mut().is_some_and(|hook| hook(answer));
        self.announced[place].0.answer.take_if(|_| is_taken);
        // Nothing else would tell that this dialog has made way for the next.
        if is_taken && open.shown.is_none() && !self.announced[place].0.is_closed_by_event {
            self.announced.remove(place);
        }
        is_taken
    }
}
