//! The socket on which a keeper takes commands. Only the run's user can reach its folder.

use super::framing::{receive, send};
use crate::os::platform::by_short_path;
use crate::store::home::{CONTROL_SOCKET, Folder, Home};
use anyhow::{Context, Result, anyhow, bail};
use loopwarden_model::{AgentId, Answer, RequestId, RunReport};
use serde::{Deserialize, Serialize};
use std::io::{self, BufReader};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

/// The most bytes in a message for an agent. It must fit in one argument of a command line.
pub const LONGEST_TEXT: usize = 100_000;
pub const ANSWER_WITHIN: Duration = Duration::from_secs(10);
/// The most that an answer to a dialog takes: to be typed, to be seen to go, and for its words to reach the prompt.
const DIALOG_ANSWER_WITHIN: Duration = Duration::from_secs(40);
/// A hook lets a larger event through unread.
pub const LARGEST_HOOK_EVENT: u64 = 64 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Stop,
    Pause,
    Resume,
    /// One of the three above, which the sender passes on for this person.
    OnBehalf {
        person: String,
        request: Box<Request>,
    },
    /// After the reply, the keeper sends the terminal's bytes and the client sends [`Typing`].
    Attach,
    /// After the reply, the keeper sends the text on the screen, or null.
    Screen,
    /// `wait` is how long to wait for a busy agent's prompt.
    Send {
        agent: Option<AgentId>,
        text: String,
        wait: Duration,
    },
    Answer {
        incident: String,
        answer: Answer,
        by: String,
    },
    /// An answer to a dialog or a held call.
    AnswerAgent {
        request: RequestId,
        answer: Answer,
        by: String,
    },
    /// This many bytes of the CLI's event follow, and the keeper sends [`HookReply`].
    Hook {
        length: u64,
    },
    Fail {
        /// Redacted, because a keeper of an older release journals it as it is.
        log: String,
        #[serde(default)]
        original: Option<String>,
    },
}

pub type Reply = Result<(), String>;

/// If the keeper closes the socket or says nothing in time, the hook prints the last `otherwise`, or nothing.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HookReply {
    Wait { at_most: Duration, otherwise: String },
    Print(String),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Typing {
    Keys(Vec<u8>),
    Resize { rows: u16, columns: u16 },
}

pub fn listen(folder: &Path) -> io::Result<UnixListener> {
    by_short_path(folder, CONTROL_SOCKET, UnixListener::bind)
}

pub fn connect(folder: &Path) -> io::Result<UnixStream> {
    by_short_path(folder, CONTROL_SOCKET, UnixStream::connect)
}

pub fn ask(home: &Home, run: &RunReport, request: &Request) -> Result<BufReader<UnixStream>> {
    if let Some(cause) = &run.cause {
        bail!("run {} has ended: {}", run.id, cause.summary);
    }
    let stream = connect(&home.path(Folder::Runs, &run.id)).context("the run's keeper cannot be reached")?;
    let more = match request {
        Request::Send { wait, .. } => *wait + ANSWER_WITHIN,
        Request::AnswerAgent { .. } => DIALOG_ANSWER_WITHIN,
        _ => Duration::ZERO,
    };
    stream.set_read_timeout(Some(ANSWER_WITHIN + more))?;
    send(&stream, request)?;
    let mut stream = BufReader::new(stream);
    receive::<Reply>(&mut stream).context("the run's keeper did not answer")?.map_err(|refusal| anyhow!(refusal))?;
    stream.get_ref().set_read_timeout(None)?;
    Ok(stream)
}

/// `None` if the run has no screen, or its keeper is of a release that cannot tell.
pub fn screen(home: &Home, run: &RunReport) -> Option<String> {
    let mut stream = ask(home, run, &Request::Screen).ok()?;
    stream.get_ref().set_read_timeout(Some(ANSWER_WITHIN)).ok()?;
    receive(&mut stream)?
}

/// Passes on a stop, pause or resume with the name of the person who asked, where the keeper can take it.
pub fn ask_for(person: Option<&str>, home: &Home, run: &RunReport, request: &Request) -> Result<()> {
    let named = |person: &str| Request::OnBehalf { person: person.to_owned(), request: request.clone().into() };
    if person.is_some_and(|person| ask(home, run, &named(person)).is_ok()) {
        return Ok(());
    }
    ask(home, run, request).map(drop)
}
