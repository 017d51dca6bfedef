//! The terminal that `--pty` and `--detach` give the agent: its screen, and whoever is attached to it.

use crate::ipc::control::Typing;
use crate::ipc::framing;
use crate::os::console;
use loopwarden_probes::screen::Screen;
use nix::pty::{OpenptyResult, openpty};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::termios::{OptionalActions, tcgetattr, tcgetwinsize, tcsetattr};
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::num::NonZeroU16;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;
use vt100::capture::{BasicFormattedCaptureRange, BasicFormattedCaptureState};

const SIZE_WITHOUT_A_CONSOLE: (u16, u16) = (40, 120);
/// The screen is held in memory, so a larger terminal is cut to this many rows and columns.
const LARGEST_SIDE: u16 = 1000;
/// A viewer that takes no output for this long is dropped, so that it cannot hold up the agent.
const VIEWER_PATIENCE: Duration = Duration::from_secs(2);
/// How many rows above the screen a viewer is given.
const SCROLLBACK_ROWS: usize = 2000;
/// A viewer on a terminal sends its size at once.
const SIZE_WITHIN: Duration = Duration::from_millis(200);
const END_OF_INPUT: &[u8] = b"\x04";

pub struct Pty {
    pub master: File,
    pub slave: File,
}

impl Pty {
    pub fn open() -> io::Result<Self> {
        let OpenptyResult { master, slave } = openpty(None, None)?;
        [&master, &slave].into_iter().try_for_each(|side| fcntl_setfd(side, FdFlags::CLOEXEC))?;
        console::resize(&master, console::size().unwrap_or(SIZE_WITHOUT_A_CONSOLE));
        if let Some(modes) = tcgetattr(io::stdin()).ok().filter(|_| console::is_foreground()) {
            tcsetattr(&slave, OptionalActions::Now, &modes)?;
        }
        Ok(Self { master: master.into(), slave: slave.into() })
    }

    /// Types our standard input into the terminal from now on, and returns its master side.
    pub fn feed_from_stdin(self) -> File {
        let keyboard = self.master.try_clone();
        let _ = crate::keeper::spawn_thread("keyboard", move || {
            let (mut keyboard, mut keys, mut in_a_line) = (keyboard?, [0; 4096], false);
            loop {
                match io::stdin().read(&mut keys) {
                    Ok(0) if io::stdin().is_terminal() => return Ok(()),
                    // After an unfinished line, the first Ctrl-D only sends that line.
                    Ok(0) => return keyboard.write_all(&END_OF_INPUT.repeat(1 + usize::from(in_a_line))),
                    Ok(length) => {
                        in_a_line = keys[length - 1] != b'\n';
                        keyboard.write_all(&keys[..length])?;
                    }
                    // Reading fails while we are in the background.
                    Err(_) => thread::sleep(Duration::from_millis(200)),
                }
            }
        });
        self.master
    }
}

pub struct Terminal {
    master: File,
    /// A real terminal sees the output too, and answers the agent's queries.
    has_console: bool,
    display: Mutex<Display>,
}

struct Display {
    parser: vt100::Parser<Answers>,
    viewers: Vec<UnixStream>,
}

/// Full-screen programs ask where the cursor is and what the terminal is, and some give up without an answer.
#[derive(Default)]
struct Answers(Vec<u8>);

impl vt100::Callbacks for Answers {
    fn unhandled_csi(
        &mut self,
        screen: &mut vt100::Screen,
        prefix: Option<u8>,
        _: Option<u8>,
        params: &[&[u16]],
        command: char,
    ) {
        let (row, column) = screen.cursor_position();
        match (prefix, params, command) {
            (None, [[6]], 'n') => self.0.extend(format!("\x1b[{};{}R", row + 1, column + 1).bytes()),
            (None, [] | [[0]], 'c') => self.0.extend(b"\x1b[?62;22c"),
            _ => {}
        }
    }
}

fn side(length: u16) -> NonZeroU16 {
    NonZeroU16::new(length.min(LARGEST_SIDE)).unwrap_or(NonZeroU16::MIN)
}

fn blank_screen() -> vt100::Parser<Answers> {
    vt100::Parser::new_with_callbacks(NonZeroU16::MIN, NonZeroU16::MIN, SCROLLBACK_ROWS, Answers::default())
}

impl Terminal {
    pub fn new(master: File, has_console: bool) -> Self {
        Self { master, has_console, display: Mutex::new(Display { parser: blank_screen(), viewers: Vec::new() }) }
    }

    fn display(&self) -> MutexGuard<'_, Display> {
        let mut display = crate::lock(&self.display);
        if let Ok(size) = tcgetwinsize(&self.master) {
            display.parser.screen_mut().set_size(side(size.ws_row), side(size.ws_col));
        }
        display
    }

    pub fn has_viewer(&self) -> bool {
        !self.display().viewers.is_empty()
    }

    pub fn keyboard(&self) -> io::Result<File> {
        self.master.try_clone()
    }

    pub fn screen(&self) -> Screen {
        let display = self.display();
        let (screen, (row, column)) = (display.parser.screen(), display.parser.screen().cursor_position());
        Screen::new(screen.rows(0, LARGEST_SIDE).collect(), row.into(), column.into())
    }

    pub fn show(&self, output: &[u8]) {
        let mut display = self.display();
        if catch_unwind(AssertUnwindSafe(|| display.parser.process(output))).is_err() {
            display.parser = blank_screen();
        }
        display.viewers.retain(|mut viewer| viewer.write_all(output).inspect_err(|_| hang_up(viewer)).is_ok());
        let answers = std::mem::take(&mut display.parser.callbacks_mut().0);
        let has_room = || console::has_room(&self.master);
        if !answers.is_empty() && !self.has_console && display.viewers.is_empty() && has_room() {
            let _ = (&self.master).write_all(&answers);
        }
    }

    /// Sends the scrollback, the screen and all later output, and types what the viewer types until the viewer detaches.
    pub fn attach(&self, mut keyboard: BufReader<UnixStream>) -> io::Result<()> {
        let mut viewer = keyboard.get_ref().try_clone()?;
        // The scrollback ends where the screen begins only if the screen has the viewer's height.
        viewer.set_read_timeout(Some(SIZE_WITHIN))?;
        let has_sent = keyboard.fill_buf().is_ok_and(|sent| !sent.is_empty());
        viewer.set_read_timeout(None)?;
        let mut first = if has_sent { framing::receive(&mut keyboard) } else { None };
        if let Some(Typing::Resize { rows, columns }) = first {
            console::resize(&self.master, (rows, columns));
        }
        viewer.set_write_timeout(Some(VIEWER_PATIENCE))?;
        {
            let mut display = self.display();
            viewer.write_all(with_scrollback(display.parser.screen()).as_bytes())?;
            display.viewers.push(viewer);
        }
        while let Some(typing) = first.take().or_else(|| framing::receive(&mut keyboard)) {
            match typing {
                Typing::Keys(keys) => (&self.master).write_all(&keys)?,
                Typing::Resize { rows, columns } => console::resize(&self.master, (rows, columns)),
            }
        }
        hang_up(keyboard.get_ref());
        Ok(())
    }
}

/// What draws the screen for a new viewer, with the scrollback above it.
fn with_scrollback(screen: &vt100::Screen) -> String {
    let state = screen.state_formatted();
    if screen.scrollback_len() == 0 {
        return state;
    }
    // The screen's own rows come last, and push the others into the viewer's scrollback.
    let (mut rows, mut capture) = (String::new(), BasicFormattedCaptureState::default());
    let _ = screen.write_contents_formatted_basic(&mut rows, BasicFormattedCaptureRange::Full(&mut capture));
    // tmux would copy those rows to its scrollback too, if the screen were cleared from its first cell.
    rows.replace('\n', "\r\n") + &state.replacen("\x1b[H\x1b[J", "\x1b[1;2H\x1b[J\x1b[H\x1b[K", 1)
}

fn hang_up(viewer: &UnixStream) {
    let _ = viewer.shutdown(std::net::Shutdown::Both);
}
