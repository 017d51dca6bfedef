//! Reads the screen that a process draws on: a terminal of ours, or its tmux pane.

use crate::command;
use crate::isolation::{Panics, Probe};
use crate::processes::{Entry, own_pid};
use anyhow::{Context, Result};
use loopwarden_model::Pane;
use std::collections::HashMap;
use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub(crate) const TMUX_TIMEOUT: Duration = Duration::from_secs(2);
/// Asking tmux starts a process, so it is asked only after something was drawn, and not often.
const MIN_CACHE_TIME: Duration = Duration::from_millis(1500);
const MAX_CACHE_TIME: Duration = Duration::from_secs(30);
/// Fewer bytes than this are not drawing: an idle event loop writes a few to wake itself.
const MIN_DRAWN_BYTES: u64 = 32;

#[derive(Clone, Debug, Default)]
pub struct Screen {
    pub lines: Vec<String>,
    /// The cursor's line up to the cursor, or the line above where a message ends in a line break.
    before_cursor: String,
}

/// The line without the frames drawn around it.
pub fn unframed(line: &str) -> &str {
    line.trim_matches(|character: char| character.is_whitespace() || ('\u{2500}'..='\u{259f}').contains(&character))
}

impl Screen {
    pub fn new(lines: Vec<String>, row: usize, column: usize) -> Self {
        let left: String = lines.get(row).map(|line| line.chars().take(column).collect()).unwrap_or_default();
        let is_continuation =
            column > 1 && !left.contains(|character: char| character.is_alphanumeric() || "❯›»>*".contains(character));
        let above = row.checked_sub(1).and_then(|row| lines.get(row)).filter(|_| is_continuation);
        Self { before_cursor: above.cloned().unwrap_or(left), lines }
    }

    /// The last lines that hold any words, without the frames drawn around them, top first.
    pub fn bottom_lines(&self, count: usize) -> Vec<&str> {
        let unframed = self.lines.iter().map(|line| unframed(line));
        let mut lines: Vec<_> = unframed.rev().filter(|line| !line.is_empty()).take(count).collect();
        lines.reverse();
        lines
    }

    pub fn bottom_contains(&self, count: usize, mark: &str) -> bool {
        self.bottom_lines(count).iter().any(|line| line.contains(mark))
    }

    /// The bottom of the screen as one line, from the last line that starts with one of `openings`.
    pub fn dialog_text(&self, openings: &[&str]) -> String {
        let bottom_lines = self.bottom_lines(24);
        let start = bottom_lines.iter().rposition(|line| openings.iter().any(|opening| line.starts_with(opening)));
        bottom_lines[start.unwrap_or(bottom_lines.len().saturating_sub(6))..].join(" / ")
    }

    /// Whether the cursor follows one of these prompt signs, and no sign marks a numbered choice.
    pub fn is_at_prompt(&self, signs: &[&str]) -> bool {
        let is_numbered = |rest: &str| rest.trim_start().get(1..3) == Some(". ");
        let is_choice =
            |line: &&str| signs.iter().any(|sign| !sign.is_empty() && line.strip_prefix(sign).is_some_and(is_numbered));
        let prompt = self.before_cursor.trim_matches(|character: char| character.is_whitespace() || character == '│');
        signs.contains(&prompt) && !self.bottom_lines(8).iter().any(is_choice)
    }

    /// Whether the cursor stands after a question or a request for a password.
    pub fn seems_to_ask(&self) -> bool {
        let line = self.before_cursor.trim_end().to_lowercase();
        line.ends_with('?') || ["y/n", "yes/no", "password", "passphrase"].iter().any(|word| line.contains(word))
    }

    /// The text between the prompt sign and the cursor. A placeholder comes after the cursor, so it does not count.
    pub fn typed(&self) -> Option<&str> {
        Some(self.before_cursor.trim_start_matches(|character: char| !character.is_alphanumeric()).trim_end())
            .filter(|text| !text.is_empty())
    }
}

/// A terminal that we hold, and how to read it and type into it.
pub struct OwnTerminal {
    pub device: PathBuf,
    pub read: Box<dyn Fn() -> Screen + Send>,
    pub keyboard: std::fs::File,
}

pub struct Screens {
    terminal: Option<OwnTerminal>,
    panes: HashMap<PathBuf, Capture>,
    /// Capture panes again even if nothing seems to have been drawn.
    pub must_be_fresh: bool,
    /// The first pane that was captured, and whether it has been reported.
    first_pane: Option<(Pane, bool)>,
    panics: Panics,
}

struct Capture {
    at: Instant,
    /// The bytes that the pane's processes had written. Unless `is_settled`, the screen may have been half drawn.
    written: Option<u64>,
    is_settled: bool,
    screen: Option<Screen>,
}

impl Screens {
    pub(crate) fn new(terminal: Option<OwnTerminal>, panics: Panics) -> Self {
        Self { terminal, panes: HashMap::new(), must_be_fresh: false, first_pane: None, panics }
    }

    /// Returns the run's pane, once.
    pub fn take_new_pane(&mut self) -> Option<Pane> {
        let (pane, is_reported) = self.first_pane.as_mut()?;
        (!std::mem::replace(is_reported, true)).then(|| pane.clone())
    }

    pub fn read_own_terminal(&self) -> Option<Screen> {
        self.panics.catch(Probe::SCREEN, &self.terminal.as_ref()?.read)
    }

    /// The pane that our stderr goes to. After the agent has gone, it still shows what the agent printed last.
    pub fn read_own_pane(&self) -> Option<Screen> {
        let own = Entry::read(own_pid())?;
        let device = nix::unistd::ttyname(std::io::stderr()).ok()?;
        Some(self.panics.catch(Probe::SCREEN, || capture_pane(&own, &device))??.0)
    }

    fn terminal_of(&self, process: &Entry) -> Option<&OwnTerminal> {
        self.terminal.as_ref().filter(|terminal| Some(&terminal.device) == process.screen_device().as_ref())
    }

    pub fn read_afresh(&mut self, processes: &[&Entry]) -> Option<Screen> {
        self.panes.clear();
        self.read(processes)
    }

    /// Sends a bracketed paste, so that no program takes the text for key presses.
    pub fn paste(&self, process: &Entry, text: &str) -> Result<()> {
        match self.terminal_of(process) {
            Some(terminal) => Ok((&terminal.keyboard).write_all(format!("\x1b[200~{text}\x1b[201~").as_bytes())?),
            None => paste_in_pane(process, "-dpr", text),
        }
    }

    pub fn press(&self, process: &Entry, keys: &str) -> Result<()> {
        match self.terminal_of(process) {
            Some(terminal) => Ok((&terminal.keyboard).write_all(keys.as_bytes())?),
            // `send-keys` would go to tmux itself while someone scrolls the pane, and to all panes that are synchronized.
            None => paste_in_pane(process, "-dr", keys),
        }
    }

    /// The screen of the first process, which the others draw on too.
    pub fn read(&mut self, processes: &[&Entry]) -> Option<Screen> {
        self.panics.clone().catch(Probe::SCREEN, || self.read_terminal_or_pane(processes))?
    }

    fn read_terminal_or_pane(&mut self, processes: &[&Entry]) -> Option<Screen> {
        let device = processes.first()?.screen_device()?;
        if let Some(terminal) = self.terminal_of(processes[0]) {
            return Some((terminal.read)());
        }
        self.panes.retain(|_, capture| !self.must_be_fresh && capture.at.elapsed() < MAX_CACHE_TIME);
        let earlier = self.panes.get(&device);
        if let Some(recent) = earlier.filter(|earlier| earlier.at.elapsed() < MIN_CACHE_TIME) {
            return recent.screen.clone();
        }
        let written = processes.iter().filter_map(|process| process.io()?.written).reduce(u64::saturating_add);
        let written_before = earlier.and_then(|earlier| earlier.written);
        let is_still = written_before.zip(written).is_some_and(|(then, now)| then.abs_diff(now) < MIN_DRAWN_BYTES);
        if !is_still || earlier.is_some_and(|earlier| !earlier.is_settled) {
            let (screen, pane) = capture_pane(processes[0], &device).unzip();
            self.first_pane = self.first_pane.take().or(pane.map(|pane| (pane, false)));
            self.panes.insert(device.clone(), Capture { at: Instant::now(), written, is_settled: is_still, screen });
        }
        let capture = self.panes.get_mut(&device)?;
        capture.written = written;
        capture.screen.clone()
    }
}

/// A tmux command for the server that holds the process, and its pane.
fn tmux_of(process: &Entry) -> Option<(Command, OsString)> {
    let server = process.variable("TMUX").or_else(|| std::env::var_os("TMUX"))?;
    let pane = process.variable("TMUX_PANE").or_else(|| std::env::var_os("TMUX_PANE"))?;
    let mut tmux = Command::new("tmux");
    tmux.args(["-u", "-S", server.to_str()?.rsplitn(3, ',').last()?]);
    Some((tmux, pane))
}

fn paste_in_pane(process: &Entry, flags: &str, text: &str) -> Result<()> {
    let (mut tmux, pane) = tmux_of(process).context("the agent is not in a tmux pane")?;
    let buffer = format!("loopwarden-{}", process.id.pid);
    tmux.args(["load-buffer", "-b", &buffer, "-", ";", "paste-buffer", flags, "-b", &buffer, "-t"]).arg(pane);
    command::output(&mut tmux, text.as_bytes(), Instant::now() + TMUX_TIMEOUT).map(drop)
}

fn capture_pane(process: &Entry, device: &Path) -> Option<(Screen, Pane)> {
    let (mut tmux, pane) = tmux_of(process)?;
    tmux.args(["display-message", "-p", "-t"]).arg(&pane);
    let format = "#{cursor_y} #{cursor_x} #{pane_tty} #{pane_id} #{session_name}:#{window_index}.#{pane_index}";
    let socket = PathBuf::from(tmux.get_args().nth(2)?);
    tmux.args([format, ";", "capture-pane", "-p", "-t"]).arg(&pane);
    let answer = command::output(&mut tmux, b"", Instant::now() + TMUX_TIMEOUT).ok()?;
    let answer = String::from_utf8_lossy(&answer);
    let mut lines = answer.lines();
    let [row, column, tty, id, name] = lines.next()?.splitn(5, ' ').collect::<Vec<_>>()[..] else { return None };
    let screen = Screen::new(lines.map(str::to_owned).collect(), row.parse().ok()?, column.parse().ok()?);
    // Check the device, since a process can inherit the tmux variables and then leave the pane.
    (Path::new(tty) == device).then(|| (screen, describe_pane(&socket, id, name)))
}

fn describe_pane(socket: &Path, id: &str, name: &str) -> Pane {
    let is_default = socket.ends_with("default") && socket.parent().and_then(Path::parent) == Some("/tmp".as_ref());
    let server = if is_default { String::new() } else { format!(" -S {}", crate::forensics::quoted(socket)) };
    Pane { id: id.to_owned(), name: crate::redact::quote(name, 100), attach: format!("tmux{server} attach -t {id}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn typed_text_is_told_from_a_placeholder() {
        let typed = |text: &str, row, column| {
            Screen::new(text.lines().map(str::to_owned).collect(), row, column).typed().map(str::to_owned)
        };
        assert_eq!(typed("all done\n› Ask anything", 1, 2), None);
        assert_eq!(typed("YOLO Ctrl+Y\n *   Type your message", 1, 3), None);
        assert_eq!(typed("────\n❯ fix it", 1, 8).as_deref(), Some("fix it"));
        assert_eq!(typed("❯ fix it\n\n────", 1, 2).as_deref(), Some("fix it"));
    }
}
