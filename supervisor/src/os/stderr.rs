//! Our own messages. They go to stderr, as plain text, and a failure to write one is never an error.

use super::console::has_room;
use loopwarden_model::text::printable;
use rustix::termios::{LocalModes, OutputModes, tcgetattr};
use std::fmt::Display;
use std::io::{Write, stderr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const MOST_HELD: usize = 100;
/// A write this short cannot block on a pipe that has room.
const LONGEST_MESSAGE: usize = 4000;

static IS_ROUTED_TO_LOG: AtomicBool = AtomicBool::new(false);

/// While this lives, messages are warnings for `tracing`. The daemon shares much of its code with the commands.
pub struct RoutedToLog(());

impl RoutedToLog {
    pub fn begin() -> Self {
        IS_ROUTED_TO_LOG.store(true, Relaxed);
        Self(())
    }
}

impl Drop for RoutedToLog {
    fn drop(&mut self) {
        IS_ROUTED_TO_LOG.store(false, Relaxed);
    }
}

pub fn print_message(message: impl Display) {
    let message = printable(&message.to_string());
    if IS_ROUTED_TO_LOG.load(Relaxed) {
        return tracing::warn!("{message}");
    }
    let is_raw = tcgetattr(stderr()).is_ok_and(|modes| !modes.output_modes.contains(OutputModes::OPOST));
    let line_end = if is_raw { "\r\n" } else { "\n" };
    let _ = stderr().write_all(
        format!("loopwarden: {}{line_end}", &message[..message.floor_char_boundary(LONGEST_MESSAGE)]).as_bytes(),
    );
}

/// The message that another loopwarden process printed, without its prefix.
pub fn message_from_stderr(stderr: &[u8]) -> String {
    String::from_utf8_lossy(stderr).trim().trim_start_matches("loopwarden: ").replace("\nloopwarden: ", "; ")
}

/// Prints during a run. Messages are held back while a full-screen program runs, or while writing would block.
#[derive(Default)]
pub struct DeferredStderr {
    held: Vec<String>,
}

impl DeferredStderr {
    pub fn print(&mut self, message: String) {
        if self.held.len() < MOST_HELD {
            self.held.push(message);
        }
        let is_full_screen = tcgetattr(stderr()).is_ok_and(|modes| !modes.local_modes.contains(LocalModes::ICANON));
        if !is_full_screen {
            self.release();
        }
    }

    pub fn release(&mut self) {
        while !self.held.is_empty() && has_room(stderr()) {
            print_message(self.held.remove(0));
        }
    }
}
