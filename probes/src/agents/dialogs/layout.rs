//! Reads a dialog from the screen, and knows the keys for each answer to it.

use super::{chosen, squashed};
use crate::screen::{Screen, unframed};
use loopwarden_model::{AgentRequest, Answer};

/// Every CLI takes this for a denial.
const ESCAPE: &str = "\x1b";
const HIGHLIGHTS: [char; 5] = ['❯', '●', '›', '>', ' '];

/// How one CLI draws its dialogs.
pub struct DialogLayout {
    /// The dialog's first row, if that is on the screen.
    pub top: fn(&[String]) -> Option<usize>,
    /// The choice that allows a call once, and nothing more.
    pub allow_once: &'static str,
    /// The start of the choice that opens a field for one's own words. Only a question has it.
    pub own_words: &'static str,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shown {
    pub request: AgentRequest,
    /// The row and column of the button that allows the call once, where the choices have no numbers.
    allow_button: Option<(usize, usize)>,
    /// The dialog hides some of its lines.
    pub is_cut: bool,
    /// It has several questions, each on a page of its own.
    has_pages: bool,
}

#[derive(Debug, PartialEq)]
pub enum Keys<'a> {
    Press(String),
    /// Open the field with this key, and enter the words.
    Type(String, &'a str),
}

fn numbered(line: &str, number: usize) -> Option<&str> {
    Some(line.trim_start_matches(HIGHLIGHTS).strip_prefix(&format!("{number}. "))?.trim())
}

/// The words of a choice, without a description beside them.
fn label(choice: &str) -> &str {
    choice.split("  ").next().unwrap_or_default()
}

impl Shown {
    /// Equal for one dialog, however its lines are wrapped and whichever choice is highlighted.
    pub fn text(&self) -> String {
        squashed(&(self.request.detail.clone() + self.request.question.as_deref().unwrap_or_default()))
    }
}

impl DialogLayout {
    pub fn read(&self, screen: &Screen) -> Shown {
        let top = (self.top)(&screen.lines);
        let rows = screen.lines.iter().enumerate().skip(top.unwrap_or_default());
        let (rows, lines): (Vec<_>, Vec<_>) =
            rows.map(|(row, line)| (row, unframed(line))).filter(|(_, line)| !line.is_empty()).unzip();
        let buttons = lines.iter().rposition(|line| line.starts_with(self.allow_once) && line.contains("   "));
        let first_choice = buttons.or_else(|| lines.iter().rposition(|line| numbered(line, 1).is_some()));
        let (body, rest) = lines.split_at(first_choice.unwrap_or(lines.len()));
        let mut choices = Vec::new();
        if buttons.is_some() {
            choices.extend(
                rest[0].split("  ").map(str::trim).filter(|button| !button.is_empty()).take(3).map(str::to_owned),
            );
        } else {
            for line in rest {
                choices.extend(numbered(line, choices.len() + 1).map(|choice| label(choice).to_owned()));
            }
        }
        let mut detail: Vec<_> = top.is_none().then_some("[…]").into_iter().chain(body.iter().copied()).collect();
        let asking = detail.iter().rposition(|line| line.ends_with('?'));
        // A line in the middle that ends so is more likely a part of the command or the diff.
        let question =
            asking.filter(|index| *index == 0 || index + 1 == detail.len()).map(|index| detail.remove(index));
        let request = AgentRequest {
            detail: detail.join("\n"),
            question: question.map(str::to_owned),
            is_question: choices.iter().any(|choice| choice.contains(self.own_words)),
            choices,
            ..AgentRequest::default()
        };
        let place = |row: usize| Some((row, screen.lines[row].split_once(self.allow_once)?.0.chars().count()));
        let hides_lines = |line: &&str| line.contains("[… ") || line.contains(" hidden") && line.contains(" line");
        let is_tab_bar = |line: &&str| line.contains('←') && line.contains('→') || line.contains("⇆ tab");
        Shown {
            request,
            allow_button: buttons.and_then(|index| place(rows[index])),
            is_cut: top.is_none() || body.iter().any(hides_lines),
            has_pages: lines.iter().any(is_tab_bar),
        }
    }

    /// A reply to a request for permission denies it, and its words are left for the prompt.
    pub fn keys<'a>(&self, shown: &Shown, answer: &'a Answer) -> Result<Keys<'a>, String> {
        let AgentRequest { choices, is_question, .. } = &shown.request;
        let digit = |index: Option<usize>| index.filter(|index| *index < 9).map(|index| (index + 1).to_string());
        let keys = match answer {
            Answer::Approve => {
                // A click, since the screen's text does not show which button Enter would press.
                let click = |(row, column)| format!("\x1b[<0;{0};{1}M\x1b[<0;{0};{1}m", column + 2, row + 1);
                let once = digit(choices.iter().position(|choice| choice == self.allow_once));
                shown.allow_button.map(click).or(once).map(Keys::Press)
            }
            Answer::Reply(_) if shown.has_pages || choices.iter().any(|choice| choice.starts_with('[')) => None,
            Answer::Reply(words) if *is_question => {
                let own_words = choices.iter().position(|choice| choice.contains(self.own_words));
                let choice = chosen(choices, words).filter(|index| Some(*index) < own_words);
                digit(choice).map(Keys::Press).or_else(|| Some(Keys::Type(digit(own_words)?, words)))
            }
            Answer::Reply(_) | Answer::Reject => Some(Keys::Press(ESCAPE.to_owned())),
        };
        keys.ok_or_else(|| "no key of this dialog gives just that answer; answer it at the agent's terminal".to_owned())
    }
}
