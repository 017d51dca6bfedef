//! Types a message at an agent's prompt, or a person's answer at the dialog that it is for, and nowhere else.

use super::adapter::Profile;
use super::dialogs::{Keys, Shown};
use crate::processes::Entry;
use crate::screen::{Screen, Screens};
use anyhow::{Context, ensure};
use std::time::{Duration, Instant};

/// Text and Enter in one write often stays unsent.
const ENTER_DELAY: Duration = Duration::from_millis(300);
const ENTER_AGAIN_AFTER: Duration = Duration::from_secs(2);
const ECHO_TIMEOUT: Duration = Duration::from_secs(5);

pub enum SendError {
    /// The obstacle may clear, so the caller can try again.
    Transient(&'static str),
    /// Nothing has been typed.
    DialogOpen,
    Other(String),
}

impl SendError {
    pub(super) const BUSY: Self = Self::Transient("the agent did not come to its prompt in time");
}

impl<T: Into<String>> From<T> for SendError {
    fn from(why: T) -> Self {
        Self::Other(why.into())
    }
}

/// With empty `text`, submits what is already typed. The caller has checked that the agent is idle.
pub fn send(profile: &Profile, processes: &[&Entry], screens: &mut Screens, text: &str) -> Result<(), SendError> {
    let look = |screens: &mut Screens| -> Result<Screen, SendError> {
        let screen = screens
            .read_afresh(processes)
            .ok_or("the agent's screen cannot be seen; start it in tmux, or with --pty or --detach")?;
        (profile.dialog)(&screen).map_or(Ok(screen), |_| Err(SendError::DialogOpen))
    };
    let screen = look(screens)?;
    match (screen.typed(), text.is_empty()) {
        _ if (profile.is_busy)(&screen) => return Err(SendError::BUSY),
        // This may be our last message, which the transcript can show before the screen is redrawn.
        (Some(_), false) => {
            return Err(SendError::Transient("someone has typed text at the agent's prompt and has not sent it"));
        }
        (None, true) => return Ok(()),
        (None, false) if !screen.is_at_prompt(profile.prompt_signs) => return Err(SendError::BUSY),
        (None, false) => {
            screens.paste(processes[0], &plain(text)).map_err(|error| format!("{error:#}"))?;
        }
        (Some(_), true) => {}
    }
    let began = Instant::now();
    loop {
        std::thread::sleep(ENTER_DELAY);
        let screen = look(screens).map_err(|error| match error {
            SendError::DialogOpen => "a dialog opened while the text was typed, so Enter was not pressed".into(),
            other => other,
        })?;
        if screen.typed().is_some() {
            return submit(profile, processes, screens, &screen).map_err(|error| format!("{error:#}").into());
        } else if began.elapsed() > ECHO_TIMEOUT {
            return Err("the text did not appear at the agent's prompt, so Enter was not pressed".into());
        }
    }
}

/// Copilot drops an Enter that comes while it cancels a turn, so it is pressed again if the very same text stays.
fn submit(profile: &Profile, processes: &[&Entry], screens: &mut Screens, typed: &Screen) -> anyhow::Result<()> {
    let is_unsent = |screen: Screen| (profile.dialog)(&screen).is_none() && screen.typed() == typed.typed();
    screens.press(processes[0], "\r")?;
    let pressed_at = Instant::now();
    while screens.read_afresh(processes).is_some_and(is_unsent) {
        if pressed_at.elapsed() > ENTER_AGAIN_AFTER {
            return screens.press(processes[0], "\r");
        }
        std::thread::sleep(ENTER_DELAY);
    }
    Ok(())
}

/// An escape character would end the paste, and the rest would be taken as key presses.
fn plain(text: &str) -> String {
    text.trim().chars().filter(|character| !character.is_control() || matches!(character, '\n' | '\t')).collect()
}

/// The caller has just seen `shown`. Before each further key, another look must show the same dialog.
pub fn answer_dialog(
    profile: &Profile,
    processes: &[&Entry],
    screens: &mut Screens,
    shown: &Shown,
    keys: &Keys<'_>,
) -> anyhow::Result<()> {
    let (Keys::Press(first) | Keys::Type(first, _)) = keys;
    screens.press(processes[0], first)?;
    let Keys::Type(_, words) = keys else { return Ok(()) };
    let look = |screens: &mut Screens| {
        std::thread::sleep(ENTER_DELAY);
        let screen = screens.read_afresh(processes).context("the agent's screen cannot be seen")?;
        let is_same = (profile.dialog)(&screen).is_some() && profile.dialog_layout.read(&screen).text() == shown.text();
        ensure!(is_same, "the dialog changed while the answer was being typed");
        Ok(screen.lines)
    };
    let before = look(screens)?;
    screens.paste(processes[0], &plain(words))?;
    let began = Instant::now();
    while look(screens)? == before {
        ensure!(began.elapsed() < ECHO_TIMEOUT, "the words did not appear in the dialog, so Enter was not pressed");
    }
    screens.press(processes[0], "\r")
}
