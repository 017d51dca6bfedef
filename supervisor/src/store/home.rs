//! Where config and state live, and the markers that let a command find what changed without reading every run.

use anyhow::{Context, Result};
use loopwarden_model::RunId;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub const JOURNAL: &str = "journal.jsonl";
pub const CONTROL_SOCKET: &str = "control.sock";
pub const HOOKS: &str = "hooks";
pub const FEEDBACK_TEXT: &str = "feedback.txt";
pub const FEEDBACK_JSON: &str = "feedback.json";
/// Prometheus takes a series for gone after this long, so no useful scrape is rarer.
const SCRAPED_WITHIN: std::time::Duration = std::time::Duration::from_mins(5);

#[derive(Clone)]
pub struct Home {
    pub state: PathBuf,
}

/// A folder of the state, whose entries are named by run id.
#[derive(Clone, Copy)]
pub enum Folder {
    Runs,
    /// A marker for each run that has not been closed.
    Live,
    /// A marker for each closed run that the ledger has yet to read to its end.
    Ended,
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn folder(xdg_variable: &str, below_home: &str) -> Option<PathBuf> {
    if let Some(home) = variable("LOOPWARDEN_HOME") {
        return std::path::absolute(home).ok();
    }
    Some(xdg_folder(xdg_variable, below_home)?.join("loopwarden"))
}

pub fn xdg_folder(xdg_variable: &str, below_home: &str) -> Option<PathBuf> {
    variable(xdg_variable).filter(|path| path.is_absolute()).or_else(|| Some(variable("HOME")?.join(below_home)))
}

pub fn user_policy() -> Option<PathBuf> {
    Some(folder("XDG_CONFIG_HOME", ".config")?.join("policy.toml"))
}

pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Opens a file for reading and appending, and creates it for this user alone.
pub fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)
}

/// A lock on the file, which lasts until it is dropped.
pub fn lock_file(path: &Path) -> io::Result<File> {
    open_private(path).and_then(|file| file.lock().map(|()| file))
}

/// Makes a private file unless it is there. If two processes try at once, one's whole content wins.
pub fn create_once<T: AsRef<[u8]>>(path: &Path, content: impl FnOnce() -> Result<T>) -> Result<()> {
    if let Some(folder) = path.parent().filter(|_| !path.exists()) {
        create_private_folder(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(content()?.as_ref())?;
        let _made_by_another = file.persist_noclobber(path);
    }
    Ok(())
}

pub fn expand_tilde(path: &Path) -> PathBuf {
    path.strip_prefix("~").ok().zip(std::env::home_dir()).map_or(path.to_owned(), |(rest, home)| home.join(rest))
}

impl Home {
    pub fn locate() -> Result<Self> {
        Ok(Self { state: folder("XDG_STATE_HOME", ".local/state").context("neither HOME nor LOOPWARDEN_HOME is set")? })
    }

    /// Makes `LOOPWARDEN_HOME` absolute for a command that starts in another directory.
    pub fn pass_to(&self, command: &mut std::process::Command) {
        if variable("LOOPWARDEN_HOME").is_some() {
            command.env("LOOPWARDEN_HOME", &self.state);
        }
    }

    /// A warning, if the runs in this folder are another user's.
    pub fn other_owner(&self) -> Option<String> {
        let found = match self.folder(Folder::Runs).metadata() {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => self.state.metadata(),
            found => found,
        };
        let (owner, own) = (found.ok()?.uid(), nix::unistd::geteuid());
        let effect = if own.is_root() {
            "what is written there now cannot be read by that user's `serve`"
        } else {
            "this user's runs are NOT recorded there, and NO limit, budget or notifier of that user's `serve` applies to them"
        };
        (owner != own.as_raw()).then(|| {
            format!("WARNING: {} belongs to uid {owner}, and this is uid {own}, so {effect}", self.state.display())
        })
    }

    pub fn folder(&self, kind: Folder) -> PathBuf {
        self.state.join(match kind {
            Folder::Runs => "runs",
            Folder::Live => "live",
            Folder::Ended => "ended",
        })
    }

    pub fn path(&self, kind: Folder, id: &RunId) -> PathBuf {
        self.folder(kind).join(id.as_str())
    }

    pub fn list(&self, kind: Folder) -> Vec<RunId> {
        let entries = fs::read_dir(self.folder(kind)).into_iter().flatten().flatten();
        entries.filter_map(|entry| RunId::parse(entry.file_name().to_str()?)).collect()
    }

    pub fn create_folders(&self) -> io::Result<()> {
        let folders = [Folder::Runs, Folder::Live, Folder::Ended].map(|kind| self.folder(kind));
        folders.iter().chain([&self.tasks()]).try_for_each(|folder| create_private_folder(folder))
    }

    /// Fails if the id was ever used here.
    pub fn create_run(&self, id: &RunId) -> io::Result<()> {
        self.create_folders()?;
        DirBuilder::new().mode(0o700).create(self.path(Folder::Runs, id))
    }

    pub fn journal(&self, id: &RunId) -> PathBuf {
        self.path(Folder::Runs, id).join(JOURNAL)
    }

    pub fn steps_file(&self, id: &RunId) -> PathBuf {
        self.path(Folder::Runs, id).join("steps.jsonl")
    }

    /// What a webhook or `loop start` gave the run.
    pub fn payload(&self, id: &RunId) -> PathBuf {
        self.path(Folder::Runs, id).join("payload")
    }

    /// Digests of where the run's notifiers lead, for senders that do not have its secrets.
    pub fn destinations(&self, id: &RunId) -> PathBuf {
        self.path(Folder::Runs, id).join("destinations.json")
    }

    /// Where a payload waits for its run, under that run's id.
    pub fn payloads(&self) -> PathBuf {
        self.state.join("payloads")
    }

    pub fn daemon_lock(&self) -> PathBuf {
        self.state.join("daemon.lock")
    }

    pub fn daemon_address(&self) -> PathBuf {
        self.state.join("daemon.json")
    }

    pub fn ledger(&self) -> PathBuf {
        self.state.join("ledger.sqlite")
    }

    /// Exists while the ledger is being rebuilt, and says what was corrupt.
    pub fn ledger_repair(&self) -> PathBuf {
        self.state.join("ledger.repair")
    }

    /// The copy of the last ledger that was found corrupt.
    pub fn corrupt_ledger(&self) -> PathBuf {
        self.state.join("ledger.sqlite.corrupt")
    }

    /// Marks that someone has been told of the full disk.
    pub fn full_disk_marker(&self) -> PathBuf {
        self.state.join("disk-full")
    }

    /// While this file exists, no new run starts.
    pub fn pause_marker(&self) -> PathBuf {
        self.state.join("paused")
    }

    /// `serve` touches this file whenever Prometheus scrapes it.
    pub fn scrape_marker(&self) -> PathBuf {
        self.state.join("scraped")
    }

    pub fn is_scraped(&self) -> bool {
        let touched = self.scrape_marker().metadata().and_then(|found| found.modified());
        touched.is_ok_and(|at| at.elapsed().is_ok_and(|age| age < SCRAPED_WITHIN))
    }

    pub fn fleet_memory(&self) -> PathBuf {
        self.state.join("fleet.json")
    }

    /// Marks a run that a daemon has known. The next daemon waits for such runs to reconnect.
    pub fn daemon_marker(&self, id: &RunId) -> PathBuf {
        self.path(Folder::Runs, id).join("guest")
    }

    pub fn token(&self) -> PathBuf {
        self.state.join("token")
    }

    /// Marks a task whose last run failed.
    pub fn failure_mark(&self, task: &str) -> PathBuf {
        self.task_file(task, "failed")
    }

    pub fn tasks(&self) -> PathBuf {
        self.state.join("tasks")
    }

    /// Named by digest, since a task's name may hold any character.
    pub fn task_file(&self, task: &str, extension: &str) -> PathBuf {
        self.tasks().join(format!("{:032x}.{extension}", xxhash_rust::xxh3::xxh3_128(task.as_bytes())))
    }

    pub fn mark_live(&self, id: &RunId) -> io::Result<()> {
        open_private(&self.path(Folder::Live, id)).map(drop)
    }

    pub fn mark_ended(&self, id: &RunId) -> io::Result<()> {
        // The steps, the feedback and the agent's settings are not redacted, so they must not outlive the run.
        let names = [CONTROL_SOCKET, "settings.json", FEEDBACK_TEXT, FEEDBACK_JSON];
        let files = names.map(|name| self.path(Folder::Runs, id).join(name));
        for file in [self.steps_file(id), self.daemon_marker(id)].into_iter().chain(files) {
            let _ = fs::remove_file(file);
        }
        fs::rename(self.path(Folder::Live, id), self.path(Folder::Ended, id))
    }
}
