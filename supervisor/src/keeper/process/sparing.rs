//! Decides which of a run's processes to leave alone. A name may spare a process here; nothing here condemns one.

use crate::keeper::BACKGROUND_NAME;
use loopwarden_model::ProcessId;
use loopwarden_policies::Globs;
use loopwarden_probes::processes::{Entry, Tree};
use loopwarden_probes::servers;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

/// Editors, browsers, terminals, and the helpers that hold the clipboard.
const DESKTOP: &str = "code code-insiders codium cursor windsurf zed zed-editor sublime_text gvim gedit kate idea pycharm \
    firefox firefox-bin firefox-esr chrome google-chrome chromium chromium-browser brave msedge opera vivaldi-bin \
    gnome-terminal-server konsole kitty alacritty wezterm-gui ghostty nautilus dolphin xclip xsel wl-copy";
/// A browser with one of these is a test's, or a helper that is spared only with its parent.
const AUTOMATION: [&str; 5] = ["-headless", "-remote-debugging-", "--enable-automation", "-marionette", "--type="];
const SERVERS: &str = "sccache watchman adb gpg-agent ssh-agent dbus-daemon ollama emacs";
/// Servers known by their command line: an ssh master, Codex's daemon, and build daemons on the JVM.
const SERVER_MARKS: [&str; 7] =
    ["[mux]", "ControlMaster", "--managed-daemon", "GradleDaemon", "KotlinCompileDaemon", "mvnd.home", "A-server.jar"];

#[derive(Clone)]
pub struct Sparing {
    pub by_policy: Globs,
    /// The wrapped command, which is never spared, whatever it is.
    pub agent: Option<ProcessId>,
    pub private_tmux: Option<PathBuf>,
    /// Not of this run at all, so neither signalled nor listed.
    pub strangers: Vec<ProcessId>,
}

#[derive(Clone, PartialEq)]
pub enum Fate {
    Ours,
    Spared(String),
    /// Whether it serves anyone else shows only once the run's own clients have gone.
    Server,
    Stranger,
}

/// The fates of one sweep. Each process is judged once, and passes its fate to its descendants.
pub struct Judge {
    sparing: Sparing,
    fates: HashMap<ProcessId, Fate>,
    own_panes: HashSet<i32>,
}

fn is_named(entry: &Entry, names: &str) -> bool {
    let program = entry.program();
    names.split(' ').any(|name| entry.name == name || program.ends_with(name))
}

/// On macOS. Python runs from such a bundle too, but not from one of these folders.
fn is_application(entry: &Entry) -> bool {
    let program = entry.program();
    let mut bundles = program.ancestors().skip(3).take(1);
    program.parent().is_some_and(|folder| folder.ends_with("Contents/MacOS"))
        && bundles.any(|bundle| bundle.parent().is_some_and(|folder| folder.ends_with("Applications")))
}

impl Judge {
    pub fn new(sparing: Sparing) -> Self {
        let fates = sparing.strangers.iter().map(|stranger| (*stranger, Fate::Stranger)).collect();
        Self { sparing, fates, own_panes: HashSet::new() }
    }

    /// Parents must be asked about before their children.
    pub fn fate(&mut self, entry: &Entry, tree: &Tree) -> Fate {
        if let Some(known) = self.fates.get(&entry.id) {
            return known.clone();
        }
        let inherited = tree.get(entry.parent).and_then(|parent| self.fates.get(&parent.id)).cloned();
        let fate = match inherited {
            Some(fate) if fate != Fate::Ours && !self.own_panes.contains(&entry.id.pid) => fate,
            _ if Some(entry.id) == self.sparing.agent => Fate::Ours,
            _ => self.examine(entry),
        };
        self.fates.insert(entry.id, fate.clone());
        fate
    }

    pub fn spare(&mut self, process: ProcessId, reason: &str) {
        self.fates.insert(process, Fate::Spared(reason.to_owned()));
    }

    /// Settles the fate of each server, and of what it started.
    pub fn judge_servers(&mut self, tree: &Tree) {
        for entry in &tree.entries {
            if self.fates.get(&entry.id) == Some(&Fate::Server) {
                let parents = tree.get(entry.parent).and_then(|parent| self.fates.get(&parent.id));
                let fate = match (parents, servers::has_clients(entry)) {
                    (Some(spared @ Fate::Spared(_)), _) => spared.clone(),
                    (_, Ok(false)) => Fate::Ours,
                    (_, Ok(true)) => Fate::Spared("a server with a client outside the run".to_owned()),
                    (_, Err(_)) => Fate::Spared("a server whose clients cannot be seen".to_owned()),
                };
                self.fates.insert(entry.id, fate);
            }
        }
    }

    fn examine(&mut self, entry: &Entry) -> Fate {
        let line = entry.arguments().join(" ".as_ref()).to_string_lossy().into_owned();
        let has_any = |marks: &[&str]| marks.iter().any(|mark| line.contains(mark));
        if is_named(entry, BACKGROUND_NAME) {
            Fate::Spared("a detached run, or a helper of one that ended".to_owned())
        } else if self.sparing.by_policy.matches(&entry.program())
            || self.sparing.by_policy.matches(entry.name.as_ref())
        {
            Fate::Spared("named in sweep.spare".to_owned())
        } else if (is_named(entry, DESKTOP) || is_application(entry)) && !has_any(&AUTOMATION) {
            Fate::Spared("a desktop program".to_owned())
        } else if entry.name == "tmux: server" {
            self.examine_tmux(entry)
        } else if is_named(entry, SERVERS) || has_any(&SERVER_MARKS) && !is_named(entry, "sh bash dash zsh") {
            Fate::Server
        } else {
            Fate::Ours
        }
    }

    fn examine_tmux(&mut self, server: &Entry) -> Fate {
        let is_private = |folder: &PathBuf| servers::socket_path(server).is_ok_and(|socket| socket.starts_with(folder));
        if self.sparing.private_tmux.as_ref().is_some_and(is_private) {
            return Fate::Ours;
        }
        let Ok(panes) = servers::tmux_panes(server) else {
            return Fate::Spared("a tmux server that did not say what it hosts".to_owned());
        };
        self.own_panes.extend(panes.iter().filter(|pane| pane.is_founders).map(|pane| pane.pid));
        if panes.iter().all(|pane| pane.is_founders) {
            Fate::Ours
        } else {
            Fate::Spared("a tmux server with a session that may be someone else's".to_owned())
        }
    }
}
