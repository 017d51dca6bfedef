//! A person at a real terminal, with an interactive shell.

use super::{Sandbox, within_patience};
use pty_process::Size;
use pty_process::blocking::{Command, Pty, open};
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

pub struct Terminal {
    pty: Arc<Pty>,
    unread: Arc<Mutex<String>>,
    pub process: std::process::Child,
}

impl Terminal {
    pub fn shell(sandbox: &Sandbox) -> Self {
        let terminal = Self::running(sandbox, &["sh", "-i"]);
        terminal.expect("prompt>");
        terminal
    }

    /// With the program as the session's leader, as in a tmux pane.
    pub fn running(sandbox: &Sandbox, arguments: &[&str]) -> Self {
        let (pty, pts) = open().unwrap();
        pty.resize(Size::new(24, 80)).unwrap();
        let command = Command::new(arguments[0]).args(&arguments[1..]).env_clear().envs(sandbox.variables.clone());
        let process = command.env("PS1", "prompt>").current_dir(&sandbox.work).spawn(pts).unwrap();
        let terminal = Self { pty: Arc::new(pty), unread: Arc::default(), process };
        let (pty, unread) = (terminal.pty.clone(), terminal.unread.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = (&*pty).read(&mut bytes) {
                unread.lock().unwrap().push_str(&String::from_utf8_lossy(&bytes[..length]));
            }
        });
        terminal
    }

    pub fn type_in(&self, keys: &str) {
        (&*self.pty).write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        self.pty.resize(Size::new(rows, columns)).unwrap();
    }

    /// Waits for `wanted`, and returns what came since the last wait.
    #[track_caller]
    pub fn expect(&self, wanted: &str) -> String {
        let look = || {
            let mut unread = self.unread.lock().unwrap();
            let end = unread.find(wanted)? + wanted.len();
            Some(unread.drain(..end).collect())
        };
        within_patience(look).unwrap_or_else(|| panic!("expected {wanted:?} in {:?}", self.unread.lock().unwrap()))
    }

    /// Waits for the prompt and checks `$?`.
    #[track_caller]
    pub fn expect_status(&self, status: i32) {
        self.expect("prompt>");
        self.type_in("echo status=$?.\n");
        self.expect(&format!("status={status}."));
        self.expect("prompt>");
    }
}
