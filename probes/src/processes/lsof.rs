//! Reads open files and ports with `lsof`, which sysinfo does not cover. They are unknown if `lsof` is missing.

use super::Entry;
use crate::command;
use loopwarden_model::ProcessId;
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(5);
/// A listing is cached for a tenth of the process's age, within these bounds.
const MIN_CACHE_TIME: Duration = Duration::from_millis(100);
const MAX_CACHE_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct OpenFile {
    pub target: PathBuf,
    pub position: Option<u64>,
    pub is_written: bool,
}

type OpenFiles = BTreeMap<i32, OpenFile>;

fn run_lsof(arguments: &[&str]) -> String {
    let printed = command::output(Command::new("lsof").arg("-nPw").args(arguments), b"", Instant::now() + TIMEOUT);
    String::from_utf8_lossy(&printed.unwrap_or_default()).into_owned()
}

/// Each line is a letter and a value, and `f` begins a file.
pub fn parse(listing: &str) -> OpenFiles {
    let file = |lines: &str| {
        let field = |letter: char| lines.lines().skip(1).find_map(|line| line.strip_prefix(letter));
        let target = match (field('t')?, field('n')?) {
            ("unix" | "IPv4" | "IPv6", name) => format!("socket:{}", name.split(" type=").next()?).into(),
            (_, name) => name.into(),
        };
        let position = field('o').and_then(|offset| offset.strip_prefix("0t")?.parse().ok());
        let is_written = matches!(field('a'), Some("w" | "u"));
        Some((lines.lines().next()?.parse().ok()?, OpenFile { target, position, is_written }))
    };
    listing.split("\nf").skip(1).filter_map(file).collect()
}

pub fn open_files(process: &Entry) -> OpenFiles {
    static KEPT: LazyLock<Mutex<HashMap<ProcessId, (Instant, OpenFiles)>>> = LazyLock::new(Mutex::default);
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    kept.retain(|_, (until, _)| Instant::now() < *until);
    let read = || {
        let files = parse(&run_lsof(&["-o", "-o0", "-Ffaton", "-p", &process.id.pid.to_string()]));
        (Instant::now() + (process.age() / 10).clamp(MIN_CACHE_TIME, MAX_CACHE_TIME), files)
    };
    kept.entry(process.id).or_insert_with(read).1.clone()
}

pub fn listener(port: u16) -> Option<Entry> {
    Entry::read(run_lsof(&["-t", &format!("-iTCP:{port}"), "-sTCP:LISTEN"]).lines().next()?.parse().ok()?)
}
