//! Turns one system call that was seen to fail into a finding.

use super::access::{self, Need};
use super::{exhaustion, file_info, holders};
use loopwarden_model::{Basis, Confidence, Finding, FindingKind};
use nix::errno::Errno;
use std::env;
use std::path::{Path, PathBuf};

/// Programs are routinely denied access here.
const SYSTEM_FOLDERS: [&str; 5] = ["/proc", "/sys", "/dev", "/etc", "/run"];

#[derive(Clone, Debug)]
pub struct FailedSyscall {
    pub program: String,
    pub call: &'static str,
    pub errno: Errno,
    /// Absolute paths, each with the access that the call needed.
    pub paths: Vec<(PathBuf, Need)>,
    pub port: Option<u16>,
    /// The program then exited as the dynamic loader does when it gives up.
    pub is_loader_failure: bool,
}

impl FailedSyscall {
    /// Why the wrapped command itself could not be started.
    pub fn of_start(program: &std::ffi::OsStr, errno: Errno) -> Option<Finding> {
        let exists = |file: &PathBuf| file.exists();
        let on_path = || env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(exists);
        let path =
            if program.as_encoded_bytes().contains(&b'/') { std::path::absolute(program).ok()? } else { on_path()? };
        let (program, paths) = ("loopwarden".to_owned(), vec![(path, Need::Execute)]);
        let finding =
            Self { program, call: "execve", errno, paths, port: None, is_loader_failure: false }.explain(&[])?;
        Some(super::redacted(finding.with(Confidence::Medium)))
    }

    /// `known_files` are the files that an agent CLI cannot work without.
    pub fn explain(&self, known_files: &[PathBuf]) -> Option<Finding> {
        let path = self.paths.first().map(|(path, _)| path.as_path());
        let who = format!("{} failed in {}", self.program, self.call);
        let observed = Basis::Observed;
        match (self.errno, self.call, path) {
            (Errno::EADDRINUSE, ..) => Some(holders::port(self.port?, observed)),
            (Errno::ENOSPC, "inotify_add_watch", _) | (Errno::EMFILE, "inotify_init", _) => {
                Some(exhaustion::inotify(&who, observed))
            }
            (Errno::ENOSPC, _, Some(path)) if path.ends_with("ptmx") => Some(exhaustion::terminals(&who, observed)),
            (Errno::ENOSPC | Errno::EDQUOT, _, Some(path)) => {
                exhaustion::disk(path, &format!("{who} on {}", path.display()), Some(self.errno))
            }
            (Errno::EMFILE | Errno::ENFILE, ..) => Some(exhaustion::descriptors(&who, observed)),
            (Errno::ENOMEM, ..) => Some(exhaustion::address_space(&who, observed).with(Confidence::Low)),
            (Errno::EEXIST, _, Some(path)) => holders::stale_lock(path, observed),
            (Errno::ENOENT, _, Some(path)) if self.is_loader_failure => {
                Some(missing_library(&self.program, &path.file_name()?.to_string_lossy(), observed))
            }
            (Errno::ENOENT, _, Some(path)) => missing_interpreter(path),
            (Errno::EACCES | Errno::EPERM | Errno::EROFS, _, Some(_)) => Some(self.explain_denial(known_files)),
            _ => None,
        }
    }

    fn explain_denial(&self, known_files: &[PathBuf]) -> Finding {
        let denial = self.paths.iter().find_map(|(path, need)| Some((path, *need, access::find_denial(path, *need)?)));
        // Moving a folder rewrites its `..`.
        let moved = || self.paths.last().filter(|(path, _)| self.call.starts_with("rename") && path.is_dir());
        let write = Need::Write { also_read: false };
        let denial =
            denial.or_else(|| moved().and_then(|(path, _)| Some((path, write, access::find_denial(path, write)?))));
        let (path, need) =
            denial.as_ref().map_or_else(|| (&self.paths[0].0, self.paths[0].1), |(path, need, _)| (*path, *need));
        let what = format!("{} got {:?} from {} on {}", self.program, self.errno, self.call, path.display());
        let is_known = known_files.contains(path);
        let finding = match denial {
            Some((.., denial)) => denial.finding(Basis::Observed, &what, is_known),
            None if self.errno == Errno::EPERM && self.call.starts_with("link") => {
                let summary = format!("{what}: the filesystem has no hard links, or allows none to another user's file");
                Finding::new(FindingKind::PermissionDenied, Basis::Observed, summary).at(path).fixed_by("copy the file instead")
            }
            None if self.errno == Errno::EROFS => Finding::new(FindingKind::ReadOnlyMount, Basis::Observed, format!("{what}: it is mounted read-only inside the agent's sandbox, and not outside, so no change of mode would help"))
                .at(path)
                .fixed_by("add it to the sandbox's writable paths"),
            None => Finding::new(FindingKind::Sandbox, Basis::Observed, format!("{what}: its mode and owner allow that, so a sandbox refused it (Landlock, seccomp, AppArmor, SELinux or another user id)"))
                .at(path)
                .fixed_by("allow the path in the agent's sandbox settings; `chmod` would not help"),
        };
        // A search for a file, or along PATH, is denied all the time.
        let is_search = need == Need::Reach
            || self.call == "access"
            || need == Need::Read && path.is_dir()
            || need == Need::Execute && !path.is_file();
        let is_routine = is_search
            || SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
            // Libraries try to write caches and to open their own files for writing, and fall back on reading.
            || matches!(need, Need::Write { .. } | Need::Rename) && access::is_installed(path)
            || path.components().any(|part| part.as_os_str() == "__pycache__");
        let confidence = if is_routine { Confidence::Low } else { Confidence::Medium };
        finding.with(if is_known { Confidence::High } else { confidence })
    }
}

fn missing_interpreter(program: &Path) -> Option<Finding> {
    let interpreter = access::interpreter(program).filter(|interpreter| !interpreter.exists())?;
    let summary =
        format!("{} needs the interpreter {}, which does not exist", program.display(), interpreter.display());
    let fix = if interpreter.to_string_lossy().ends_with('\r') {
        format!("the script has Windows line ends: `sed -i 's/\\r$//' {}`", file_info::quoted(program))
    } else {
        "install that interpreter, or point the program at one that exists".to_owned()
    };
    Some(Finding::new(FindingKind::MissingInterpreter, Basis::Observed, summary).at(&interpreter).fixed_by(fix))
}

pub(super) fn missing_library(program: &str, library: &str, basis: Basis) -> Finding {
    let summary = format!("{program} needs the library {library}, which the loader cannot find");
    let fix = "install the package that provides it, or add its folder to LD_LIBRARY_PATH";
    Finding::new(FindingKind::MissingLibrary, basis, summary).at(Path::new(library)).fixed_by(fix)
}
