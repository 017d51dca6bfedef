//! A person at a tmux pane.

use crate::agents::Cli;
use crate::support::*;
use std::time::{Duration, Instant};

const PRESS_AGAIN_AFTER: Duration = Duration::from_secs(8);

pub struct Pane<'a> {
    sandbox: &'a Sandbox,
    name: &'a str,
}

impl<'a> Pane<'a> {
    /// Starts `command` from a shell, as a person would.
    pub fn open(sandbox: &'a Sandbox, name: &'a str, command: &str) -> Self {
        let pane = Self { sandbox, name };
        sandbox.sh(&format!("tmux -f /dev/null new-session -d -s {name} -x 120 -y 40 'bash --norc'"));
        sandbox.write(&format!("../{name}.sh"), command);
        pane.keys(&format!("'. ../{name}.sh' Enter"));
        pane
    }

    pub fn keys(&self, keys: &str) {
        self.sandbox.sh(&format!("tmux send-keys -t {}: {keys}", self.name));
    }

    pub fn screen(&self) -> String {
        self.sandbox.sh(&format!("tmux capture-pane -p -t {}:", self.name))
    }

    #[track_caller]
    pub fn expect(&self, wanted: &str) {
        within_patience(|| self.screen().contains(wanted).then_some(()))
            .unwrap_or_else(|| panic!("no {wanted:?} in:\n{}", self.screen()));
    }

    pub fn cursor_line(&self) -> String {
        let row: usize =
            self.sandbox.sh(&format!("tmux display -p -t {}: '#{{cursor_y}}'", self.name)).parse().unwrap();
        self.screen().lines().nth(row).unwrap_or_default().to_owned()
    }

    /// Presses keys until they have had their effect. A starting interface may drop some, or be slow to take them.
    #[track_caller]
    pub fn press_until(&self, keys: &str, is_done: impl Fn() -> bool) {
        let mut pressed_at: Option<Instant> = None;
        let look = || {
            if !is_done() && pressed_at.is_none_or(|at| at.elapsed() > PRESS_AGAIN_AFTER) {
                self.keys(keys);
                pressed_at = Some(Instant::now());
            }
            is_done().then_some(())
        };
        within_patience(look).unwrap_or_else(|| panic!("{keys} had no effect on:\n{}", self.screen()));
    }

    #[track_caller]
    pub fn submit(&self, cli: Cli) {
        self.expect(cli.ready_mark());
        let is_typed = || self.cursor_line().contains("kindly-begin");
        self.press_until("kindly-begin", is_typed);
        // An Enter that comes hard on the text is taken for part of a paste.
        std::thread::sleep(Duration::from_millis(500));
        self.press_until("Enter", || !is_typed());
    }
}
impl Drop for Pane<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let screen = self.sandbox.script(&format!("tmux capture-pane -p -t {}:", self.name)).output();
            println!("{}", text(&screen.unwrap().stdout));
        }
    }
}
