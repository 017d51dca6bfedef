//! `top`: a live view of all runs. This file handles the keys, and `draw` renders.

mod draw;

use crate::answers::{self, PersonAction};
use crate::ipc::control::{self, Request};
use crate::store::ledger::Ledger;
use crate::views::overview::{Overview, Row};
use anyhow::{Result, ensure};
use loopwarden_model::{Answer, RunId};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

const READ_EVERY: Duration = Duration::from_secs(1);

enum Asking {
    Nothing,
    WhetherToStop,
    Reply(String),
}

struct Top {
    ledger: Ledger,
    overview: Overview,
    /// The selected run, by id, so that a key never acts on a run that has just moved under the cursor.
    chosen: Option<RunId>,
    asking: Asking,
    /// What the last key did.
    notice: String,
}

pub fn show() -> Result<()> {
    ensure!(std::io::stdout().is_terminal(), "`top` needs a terminal; `ps` and `report` print once");
    let ledger = Ledger::open()?;
    crate::siblings::review(&ledger)?;
    let mut top = Top {
        overview: Overview::read(&ledger)?,
        ledger,
        chosen: None,
        asking: Asking::Nothing,
        notice: String::new(),
    };
    let shown = top.keep(&mut ratatui::try_init()?);
    ratatui::restore();
    shown
}

impl Top {
    fn place(&self) -> Option<usize> {
        self.overview.runs.iter().position(|row| Some(&row.id) == self.chosen.as_ref())
    }

    fn row(&self) -> Option<&Row> {
        self.overview.runs.get(self.place()?)
    }

    fn move_by(&mut self, rows: isize) {
        let runs = &self.overview.runs;
        self.chosen =
            runs.get(self.place().unwrap_or(0).saturating_add_signed(rows)).or(runs.last()).map(|row| row.id.clone());
    }

    fn keep(&mut self, terminal: &mut DefaultTerminal) -> Result<()> {
        let mut read_at = Instant::now();
        loop {
            if self.place().is_none() {
                self.asking = Asking::Nothing;
                self.move_by(0);
            }
            terminal.draw(|frame| draw::all(frame, self))?;
            if event::poll(READ_EVERY.saturating_sub(read_at.elapsed()))?
                && let Event::Key(key) = event::read()?
            {
                let is_quit = matches!((&self.asking, key.code), (Asking::Nothing, KeyCode::Char('q')));
                if is_quit || key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL {
                    return Ok(());
                }
                self.notice = self.take(key, terminal).unwrap_or_else(|error| format!("{error:#}"));
            }
            if read_at.elapsed() >= READ_EVERY {
                crate::recovery::close_all(&self.ledger.home);
                self.ledger.catch_up()?;
                (self.overview, read_at) = (Overview::read(&self.ledger)?, Instant::now());
            }
        }
    }

    /// Returns the notice to show.
    fn take(&mut self, key: KeyEvent, terminal: &mut DefaultTerminal) -> Result<String> {
        let Some(id) = self.chosen.clone() else { return Ok(String::new()) };
        let mut answer = |action| answers::apply(&mut self.ledger, id.as_str(), &action, &super::user());
        match (std::mem::replace(&mut self.asking, Asking::Nothing), key.code) {
            (Asking::Reply(text), KeyCode::Enter) if !text.trim().is_empty() => {
                return answer(PersonAction::Answer(Answer::Reply(text)));
            }
            (Asking::Reply(_), KeyCode::Esc) => {}
            (Asking::Reply(mut text), code) => {
                (code == KeyCode::Backspace).then(|| text.pop());
                text.extend(code.as_char());
                self.asking = Asking::Reply(text);
            }
            (Asking::WhetherToStop, KeyCode::Char('y')) => {
                control::ask(&self.ledger.home, &self.ledger.find(id.as_str())?, &Request::Stop)?;
                return Ok(format!("run {id} is being stopped"));
            }
            (Asking::WhetherToStop, _) => {}
            (Asking::Nothing, code) => match code {
                KeyCode::Down | KeyCode::Char('j') => self.move_by(1),
                KeyCode::Up | KeyCode::Char('k') => self.move_by(-1),
                KeyCode::PageDown => self.move_by(20),
                KeyCode::PageUp => self.move_by(-20),
                KeyCode::Char('s') => self.asking = Asking::WhetherToStop,
                KeyCode::Char('r') => self.asking = Asking::Reply(String::new()),
                KeyCode::Char('x') => return answer(PersonAction::Acknowledge),
                KeyCode::Char('a') => return attach(&id, terminal),
                _ => {}
            },
        }
        Ok(String::new())
    }
}

/// Attaches in a child process, since attaching takes over the signals and the keyboard.
fn attach(id: &RunId, terminal: &mut DefaultTerminal) -> Result<String> {
    ratatui::restore();
    let mut command = crate::os::platform::own_command();
    let ended = command
        .args(["attach", id.as_str()])
        .stderr(std::process::Stdio::piped())
        .spawn()
        .and_then(std::process::Child::wait_with_output);
    *terminal = ratatui::try_init()?;
    Ok(crate::os::stderr::message_from_stderr(&ended?.stderr))
}
