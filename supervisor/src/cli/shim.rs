//! `shim`: installs wrapper scripts on PATH, so that a program is supervised whatever starts it.

use super::policy_options::PolicyOptions;
use super::print;
use crate::os::stderr::print_message;
use crate::store::home::Home;
use crate::store::{journal, secrets};
use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use loopwarden_model::{Ending, RunId};
use loopwarden_probes::files::{read_json, replace_json};
use loopwarden_probes::processes::Entry;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

const TEMPLATE: &str = include_str!("shim.sh");
const HEADER: &[u8] = b"#!/bin/sh\n# loopwarden shim\n";
const UNSUPERVISED_FLAGS: [&str; 5] = ["--version", "-v", "-V", "--help", "-h"];
/// Subcommands that query or set up an agent CLI. They run unsupervised.
const UNSUPERVISED_SUBCOMMANDS: &str =
    "version help login logout auth setup-token doctor update upgrade completion config mcp models";
/// Counts how often this process has passed through a shim, by `exec` alone.
const PASSES: &str = "LOOPWARDEN_SHIM_PASSES";
const MAX_PASSES: usize = 8;
const MAX_NESTING: usize = 16;

const DETAILS: &str = "\
A shim runs the next program of its name on PATH that is not a shim. No file that is not a shim is ever replaced. If \
loopwarden is gone or the policy is broken, the shim says so and runs the program unsupervised.

A lone --version, -v, -V, --help or -h is not supervised. Nor are the subcommands version, help, login, logout, \
auth, setup-token, doctor, update, upgrade, completion, config, mcp and models.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    #[command(subcommand)]
    action: Action,
    /// The folder of the shims, which must come first on PATH [default: `shims` in the state folder]
    #[arg(long, global = true)]
    dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Write a shim for each name
    Install {
        #[command(flatten)]
        policy: PolicyOptions,
        /// Such as claude or codex
        #[arg(required = true, value_name = "NAME", value_parser = name)]
        names: Vec<String>,
    },
    /// List the shims, and whether PATH finds them
    List,
    /// Remove shims
    Uninstall {
        /// The shims to remove [default: all]
        #[arg(value_name = "NAME", value_parser = name)]
        names: Vec<String>,
    },
}

fn name(name: &str) -> Result<String> {
    let is_plain = name.chars().all(|letter| letter.is_alphanumeric() || "-_.+".contains(letter));
    let is_name = is_plain && name.starts_with(char::is_alphanumeric);
    ensure!(is_name, "a shim takes a program's name, such as claude, and no path");
    let is_used_by_us = ["loopwarden", "git", "sh", "tmux"].contains(&name);
    ensure!(!is_used_by_us, "loopwarden itself runs {name}, so it cannot have a shim");
    Ok(name.to_owned())
}

/// Field names here are public interface.
#[derive(Serialize, Deserialize)]
struct Shim {
    name: String,
    path: PathBuf,
    policy: Option<String>,
    /// The shim is the first program of its name on PATH.
    #[serde(skip_deserializing)]
    active: bool,
}

fn is_shim(path: &Path) -> bool {
    let mut start = [0; HEADER.len()];
    fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == HEADER
}

fn on_path(name: &str) -> Vec<PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&folders).map(|folder| folder.join(name)).filter(|file| file.is_file()).collect()
}

pub fn execute(options: &Options) -> Result<()> {
    let home = Home::locate()?;
    let registry = home.state.join("shims.json");
    let only_folder = options.dir.as_ref().map(std::path::absolute).transpose()?;
    let mut shims: Vec<Shim> = read_json(&registry).unwrap_or_default();
    shims.retain(|shim| is_shim(&shim.path));
    let is_in_folder = |shim: &Shim| only_folder.as_ref().is_none_or(|folder| shim.path.parent() == Some(folder));
    match &options.action {
        Action::List => {}
        Action::Install { policy, names } => {
            crate::store::home::create_private_folder(&home.state)?;
            for new in install(&only_folder.clone().unwrap_or_else(|| home.state.join("shims")), policy, names)? {
                shims.retain(|shim| shim.path != new.path);
                shims.push(new);
            }
            replace_json(&registry, &shims)?;
        }
        Action::Uninstall { names } => {
            let known =
                shims.iter().filter(|shim| is_in_folder(shim) && (names.is_empty() || names.contains(&shim.name)));
            let named = only_folder.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
            let paths: std::collections::BTreeSet<_> =
                known.map(|shim| shim.path.clone()).chain(named).filter(|path| is_shim(path)).collect();
            for name in names {
                let is_found = paths.iter().any(|path| path.ends_with(name));
                ensure!(is_found, "there is no shim called {name}; `loopwarden shim list` lists them");
            }
            for path in &paths {
                fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
            shims.retain(|shim| !paths.contains(&shim.path));
        }
    }
    shims.retain(is_in_folder);
    list(shims, options.json)
}

fn install(folder: &Path, options: &PolicyOptions, names: &[String]) -> Result<Vec<Shim>> {
    options.load()?;
    let policy = options.arguments()?.pop();
    let has_set = policy.as_ref().is_some_and(|option| !option.starts_with("--policy"));
    ensure!(!has_set, "a shim takes a policy file, and no --set");
    for path in names.iter().map(|name| folder.join(name)) {
        let may_write = path.symlink_metadata().is_err() || is_shim(&path);
        ensure!(may_write, "{} exists and is not a shim; choose another --dir", path.display());
    }
    let supervisor = std::env::current_exe()?;
    let write = |name: &String| {
        let supervisor = supervisor.to_str().context("loopwarden's own path is not UTF-8")?;
        let values = [supervisor, name, policy.as_deref().unwrap_or_default()];
        let [supervisor, own_name, own_policy] = values.map(|value| shlex::try_quote(value).unwrap_or_default());
        let settings = format!("supervisor={supervisor} name={own_name} policy={own_policy}");
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o755)).tempfile_in(folder)?;
        let script = TEMPLATE.replacen("supervisor=@SUPERVISOR@ name=@NAME@ policy=@POLICY@", &settings, 1);
        file.write_all(script.as_bytes())?;
        file.persist(folder.join(name))?;
        if on_path(name).iter().all(|file| is_shim(file)) {
            print_message(format_args!("there is no {name} on this PATH for the shim to run"));
        }
        let policy = policy.as_ref().map(|option| option.trim_start_matches("--policy=").to_owned());
        anyhow::Ok(Shim { name: name.clone(), path: folder.join(name), policy, active: false })
    };
    names.iter().map(write).collect::<Result<_>>().with_context(|| format!("cannot write to {}", folder.display()))
}

fn list(mut shims: Vec<Shim>, as_json: bool) -> Result<()> {
    for shim in &mut shims {
        shim.active =
            on_path(&shim.name).first().is_some_and(|first| first.canonicalize().ok() == shim.path.canonicalize().ok());
    }
    if as_json {
        return print::json(&shims);
    }
    let row = |Shim { name, path, policy, active }: &Shim| {
        let state = if *active { "active" } else { "not first on PATH" };
        [name.clone(), state.to_owned(), policy.clone().unwrap_or_default(), path.display().to_string()]
    };
    print::table_or("no shims", shims.iter().map(row))?;
    let is_covered = |name: &str| shims.iter().any(|shim| shim.active && shim.name == name);
    // The newest is last.
    let hidden = shims.iter().rfind(|shim| !is_covered(&shim.name));
    let hidden = hidden.and_then(|shim| shlex::try_quote(shim.path.parent()?.to_str()?).ok());
    print::table(hidden.map(|folder| [format!("put this in your login shell's profile: export PATH={folder}:$PATH")]))
}

/// Whether to run unsupervised: the call only queries or sets up the CLI, or its parent is already a keeper.
pub fn passes_through(command: &[OsString]) -> bool {
    let is_query = command.get(1).and_then(|word| word.to_str()).is_some_and(|first| {
        UNSUPERVISED_SUBCOMMANDS.split(' ').any(|name| name == first)
            || command.len() == 2 && UNSUPERVISED_FLAGS.contains(&first)
    });
    let parent = Entry::read(nix::unistd::getppid().as_raw()).and_then(|parent| parent.executable());
    is_query
        || parent.is_some_and(|parent| parent.file_name() == std::env::current_exe().unwrap_or_default().file_name())
}

/// Whether runs are nested too deeply. A wrapper that starts its own name again would otherwise fill the host with runs.
pub fn is_nested_too_deep() -> bool {
    let Ok(home) = Home::locate() else { return false };
    let parent_of = |id: &RunId| journal::opening(&home.journal(id)).ok().filter(|opening| !opening.detached)?.parent;
    std::iter::successors(super::run::live_parent(&home, &secrets::variable), parent_of).nth(MAX_NESTING).is_some()
}

/// Execs the real program. Returns only if that fails.
pub fn exec_real(command: &[OsString]) -> Ending {
    let _ = nix::sys::signal::SigSet::empty().thread_set_mask();
    // A wrapper that looks its own name up again would find the shim for ever.
    let own = format!("{},", std::process::id());
    let passes = std::env::var(PASSES).unwrap_or_default();
    let passes = own.repeat(passes.matches(&own).count() + 1);
    let why = if passes.len() > own.len() * MAX_PASSES {
        "it leads back to its shim".to_owned()
    } else {
        std::process::Command::new(&command[0]).args(&command[1..]).env(PASSES, passes).exec().to_string()
    };
    print_message(format_args!("cannot run {}: {why}", command[0].display()));
    Ending::NOT_EXECUTABLE
}
