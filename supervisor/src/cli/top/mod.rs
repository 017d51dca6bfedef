//! `top`: a live view of all runs. This file handles the keys, and `draw` renders.

mod draw;

use crate::answers::{self, PersonAction};
use crate::ipc::control::{self, Request};
use crate::store::ledger::Ledger;
use crate::views::overview::Overview;
use crate::views::row::Row;
use anyhow::{Result, ensure};
use loopwarden_model::{Answer, RunId};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

const READ_EVERY: Duration = Duration::from_secs(1);

enum InputMode {
    Browse,
    ConfirmStop,
    Reply(String),
}

struct Top {
    ledger: Ledger,
    overview: Overview,
    /// The selected run, by id, so that a key never acts on a run that has just moved under the cursor.
    selected: Option<RunId>,
    mode: InputMode,
    /// What the last key did.
    notice: String,
}

pub fn show() -> Result<()> {
    ensure!(std::io::stdout().is_terminal(), "`top` needs a terminal; `ps` and `report` print once");
    let ledger = Ledger::open()?;
    crate::siblings::review(&ledger)?;
    let overview = Overview::read(&ledger)?;
    let mut top = Top { overview, ledger, selected: None, mode: InputMode::Browse, notice: String::new() };
    let shown = top.event_loop(&mut ratatui::try_init()?);
    ratatui::restore();
    shown
}

impl Top {
    fn selected_index(&self) -> Option<usize> {
        self.overview.runs.iter().position(|row| Some(&row.id) == self.selected.as_ref())
    }

    fn row(&self) -> Option<&Row> {
        self.overview.runs.get(self.selected_index()?)
    }

    fn move_by(&mut self, rows: isize) {
        let runs = &self.overview.runs;
        let index = self.selected_index().unwrap_or(0).saturating_add_signed(rows);
        self.selected = runs.get(index).or(runs.last()).map(|row| row.id.clone());
    }

    fn event_loop(&mut self, terminal: &mut DefaultTerminal) -> Result<()> {
        let mut read_at = Instant::now();
        loop {
            if self.selected_index().is_none() {
                self.mode = InputMode::Browse;
                self.move_by(0);
            }
            terminal.draw(|frame| draw::all(frame, self))?;
            if event::poll(READ_EVERY.saturating_sub(read_at.elapsed()))?
                && let Event::Key(key) = event::read()?
            {
                let is_quit = matches!((&self.mode, key.code), (InputMode::Browse, KeyCode::Char('q')));
                if is_quit || key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL {
                    return Ok(());
                }
                self.notice = self.handle_key(key, terminal).unwrap_or_else(|error| format!("{error:#}"));
            }
            if read_at.elapsed() >= READ_EVERY {
                crate::recovery::close_all(&self.ledger.home);
                self.ledger.catch_up()?;
                self.overview = Overview::read(&self.ledger)?;
                read_at = Instant::now();
            }
        }
    }

    /// Returns the notice to show.
    fn handle_key(&mut self, key: KeyEvent, terminal: &mut DefaultTerminal) -> Result<String> {
        let Some(id) = self.selected.clone() else { return Ok(String::new()) };
        let mut answer = |action| answers::apply(&mut self.ledger, id.as_str(), &action, &super::user());
        match (std::mem::replace(&mut self.mode, InputMode::Browse), key.code) {
            (InputMode::Reply(text), KeyCode::Enter) if !text.trim().is_empty() => {
                return answer(PersonAction::Answer(Answer::Reply(text)));
            }
            (InputMode::Reply(_), KeyCode::Esc) => {}
            (InputMode::Reply(mut text), code) => {
                if code == KeyCode::Backspace {
                    text.pop();
                }
                text.extend(code.as_char());
                self.mode = InputMode::Reply(text);
            }
            (InputMode::ConfirmStop, KeyCode::Char('y')) => {
                control::ask(&self.ledger.home, &self.ledger.find(id.as_str())?, &Request::Stop)?;
                super::record(&self.ledger.home, "stop", id.as_str(), None);
                return Ok(format!("run {id} is being stopped"));
            }
            (InputMode::ConfirmStop, _) => {}
            (InputMode::Browse, code) => match code {
                KeyCode::Down | KeyCode::Char('j') => self.move_by(1),
                KeyCode::Up | KeyCode::Char('k') => self.move_by(-1),
                KeyCode::PageDown => self.move_by(20),
                KeyCode::PageUp => self.move_by(-20),
                KeyCode::Char('s') => self.mode = InputMode::ConfirmStop,
                KeyCode::Char('r') => self.mode = InputMode::Reply(String::new()),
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
    command.args(["attach", id.as_str()]).stderr(std::process::Stdio::piped());
    let ended = command.spawn().and_then(std::process::Child::wait_with_output);
    *terminal = ratatui::try_init()?;
    Ok(crate::os::stderr::message_from_stderr(&ended?.stderr))
}
