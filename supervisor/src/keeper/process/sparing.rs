//! Decides which of a run's processes to leave alone. A name may spare a process, but is never a reason to kill one.

use loopwarden_model::ProcessId;
use loopwarden_policies::Globs;
use loopwarden_probes::processes::BACKGROUND_NAME;
use loopwarden_probes::processes::{Entry, Tree};
use loopwarden_probes::servers;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

/// Editors, browsers, terminals, and the helpers that hold the clipboard.
const DESKTOP: &str = "code code-insiders codium cursor windsurf zed zed-editor sublime_text gvim gedit kate idea pycharm \
    firefox firefox-bin firefox-esr chrome google-chrome chromium chromium-browser brave msedge opera vivaldi-bin \
    gnome-terminal-server konsole kitty alacritty wezterm-gui ghostty nautilus dolphin xclip xsel wl-copy";
/// A browser with one of these arguments belongs to a test, or is a subprocess that is spared only with its parent.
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
    /// Processes that do not belong to this run, and so are neither signalled nor listed.
    pub foreign: Vec<ProcessId>,
}

#[derive(Clone, PartialEq)]
pub enum Disposition {
    Ours,
    Spared(String),
    /// Whether a server has other clients shows only once the run's own clients have gone.
    Server,
    Foreign,
}

/// Classifies each process once in a sweep. Its descendants inherit the result.
pub struct Classifier {
    sparing: Sparing,
    dispositions: HashMap<ProcessId, Disposition>,
    own_panes: HashSet<i32>,
}

fn is_named(entry: &Entry, names: &str) -> bool {
    let program = entry.program();
    names.split(' ').any(|name| entry.name == name || program.ends_with(name))
}

/// Whether this is a macOS application. Python runs from a bundle too, but not from an Applications folder.
fn is_application(entry: &Entry) -> bool {
    let program = entry.program();
    let mut bundles = program.ancestors().skip(3).take(1);
    program.parent().is_some_and(|folder| folder.ends_with("Contents/MacOS"))
        && bundles.any(|bundle| bundle.parent().is_some_and(|folder| folder.ends_with("Applications")))
}

impl Classifier {
    pub fn new(sparing: Sparing) -> Self {
        let dispositions = sparing.foreign.iter().map(|process| (*process, Disposition::Foreign)).collect();
        Self { sparing, dispositions, own_panes: HashSet::new() }
    }

    /// Parents must be asked about before their children.
    pub fn disposition(&mut self, entry: &Entry, tree: &Tree) -> Disposition {
        if let Some(known) = self.dispositions.get(&entry.id) {
            return known.clone();
        }
        let inherited = tree.get(entry.parent).and_then(|parent| self.dispositions.get(&parent.id)).cloned();
        let disposition = match inherited {
            Some(disposition) if disposition != Disposition::Ours && !self.own_panes.contains(&entry.id.pid) => {
                disposition
            }
            _ if Some(entry.id) == self.sparing.agent => Disposition::Ours,
            _ => self.examine(entry),
        };
        self.dispositions.insert(entry.id, disposition.clone());
        disposition
    }

    pub fn spare(&mut self, process: ProcessId, reason: &str) {
        self.dispositions.insert(process, Disposition::Spared(reason.to_owned()));
    }

    /// Decides whether to spare each server, along with what it started.
    pub fn classify_servers(&mut self, tree: &Tree) {
        for entry in &tree.entries {
            if self.dispositions.get(&entry.id) == Some(&Disposition::Server) {
                let parents = tree.get(entry.parent).and_then(|parent| self.dispositions.get(&parent.id));
                let disposition = match (parents, servers::has_clients(entry)) {
                    (Some(spared @ Disposition::Spared(_)), _) => spared.clone(),
                    (_, Ok(false)) => Disposition::Ours,
                    (_, Ok(true)) => Disposition::Spared("a server with a client outside the run".to_owned()),
                    (_, Err(_)) => Disposition::Spared("a server whose clients cannot be seen".to_owned()),
                };
                self.dispositions.insert(entry.id, disposition);
            }
        }
    }

    fn examine(&mut self, entry: &Entry) -> Disposition {
        let line = entry.arguments().join(" ".as_ref()).to_string_lossy().into_owned();
        let has_any = |marks: &[&str]| marks.iter().any(|mark| line.contains(mark));
        if is_named(entry, BACKGROUND_NAME) {
            Disposition::Spared("a detached run, or a helper of one that ended".to_owned())
        } else if self.sparing.by_policy.matches(&entry.program())
            || self.sparing.by_policy.matches(entry.name.as_ref())
        {
            Disposition::Spared("named in sweep.spare".to_owned())
        } else if (is_named(entry, DESKTOP) || is_application(entry)) && !has_any(&AUTOMATION) {
            Disposition::Spared("a desktop program".to_owned())
        } else if entry.name == "tmux: server" {
            self.examine_tmux(entry)
        } else if is_named(entry, SERVERS) || has_any(&SERVER_MARKS) && !is_named(entry, "sh bash dash zsh") {
            Disposition::Server
        } else {
            Disposition::Ours
        }
    }

    fn examine_tmux(&mut self, server: &Entry) -> Disposition {
        let is_private = |folder: &PathBuf| servers::socket_path(server).is_ok_and(|socket| socket.starts_with(folder));
        if self.sparing.private_tmux.as_ref().is_some_and(is_private) {
            return Disposition::Ours;
        }
        let Ok(panes) = servers::tmux_panes(server) else {
            return Disposition::Spared("a tmux server that did not say what it hosts".to_owned());
        };
        self.own_panes.extend(panes.iter().filter(|pane| pane.is_in_first_session).map(|pane| pane.pid));
        if panes.iter().all(|pane| pane.is_in_first_session) {
            Disposition::Ours
        } else {
            Disposition::Spared("a tmux server with a session that may be someone else's".to_owned())
        }
    }
}
