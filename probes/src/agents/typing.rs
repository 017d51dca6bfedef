//! Types a message at an agent's prompt, and nowhere else.

use super::adapter::Profile;
use crate::processes::Entry;
use crate::screen::{Screen, Screens};
use std::time::{Duration, Instant};

/// Text and Enter in one write often stays unsent.
const ENTER_DELAY: Duration = Duration::from_millis(300);
const ECHO_TIMEOUT: Duration = Duration::from_secs(5);

pub enum SendError {
    /// The obstacle may clear, so the caller can try again.
    Transient(&'static str),
    Other(String),
}

impl SendError {
    pub(super) const BUSY: Self = Self::Transient("the agent did not come to its prompt in time");

    pub(super) fn dialog_open() -> Self {
        "a dialog is open; answer it at the agent's terminal".into()
    }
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
        (profile.dialog)(&screen).map_or(Ok(screen), |_| Err(SendError::dialog_open()))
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
            // An escape character would end the paste, and the rest would be taken as key presses.
            let plain: String =
                text.chars().filter(|character| !character.is_control() || matches!(character, '\n' | '\t')).collect();
            screens.paste(processes[0], plain.trim()).map_err(|error| format!("{error:#}"))?;
        }
        (Some(_), true) => {}
    }
    let began = Instant::now();
    loop {
        std::thread::sleep(ENTER_DELAY);
        if look(screens)?.typed().is_some() {
            return screens.press_enter(processes[0]).map_err(|error| format!("{error:#}").into());
        } else if began.elapsed() > ECHO_TIMEOUT {
            return Err("the text did not appear at the agent's prompt, so Enter was not pressed".into());
        }
    }
}
