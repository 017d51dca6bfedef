//! The socket on which a keeper takes commands. Only the run's user can reach its folder.

use super::framing::{receive, send};
use crate::os::platform::by_short_path;
use crate::store::home::{CONTROL_SOCKET, Folder, Home};
use anyhow::{Context, Result, anyhow, bail};
use loopwarden_model::{AgentId, Answer, RunReport};
use serde::{Deserialize, Serialize};
use std::io::{self, BufReader};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

/// The most bytes in a message for an agent. It must fit in one argument of a command line.
pub const LONGEST_TEXT: usize = 100_000;
pub const ANSWER_WITHIN: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Stop,
    Pause,
    Resume,
    /// After the reply, the keeper sends the terminal's bytes and the client sends [`Typing`].
    Attach,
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
    Fail {
        /// Redacted, because a keeper of an older release journals it as it is.
        log: String,
        #[serde(default)]
        original: Option<String>,
    },
}

pub type Reply = Result<(), String>;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Typing {
    Keys(Vec<u8>),
    Resize { rows: u16, columns: u16 },
}

pub fn listen(folder: &Path) -> io::Result<UnixListener> {
    by_short_path(folder, CONTROL_SOCKET, UnixListener::bind)
}

pub fn ask(home: &Home, run: &RunReport, request: &Request) -> Result<BufReader<UnixStream>> {
    if let Some(cause) = &run.cause {
        bail!("run {} has ended: {}", run.id, cause.summary);
    }
    let stream = by_short_path(&home.path(Folder::Runs, &run.id), CONTROL_SOCKET, UnixStream::connect)
        .context("the run's keeper cannot be reached")?;
    let more = if let Request::Send { wait, .. } = request { *wait + ANSWER_WITHIN } else { Duration::ZERO };
    stream.set_read_timeout(Some(ANSWER_WITHIN + more))?;
    send(&stream, request)?;
    let mut stream = BufReader::new(stream);
    receive::<Reply>(&mut stream).context("the run's keeper did not answer")?.map_err(|refusal| anyhow!(refusal))?;
    stream.get_ref().set_read_timeout(None)?;
    Ok(stream)
}
