//! Walks a path as the kernel does, to find the component that denies access and a fix that would work.

use super::file_info::{self, our_uid, quoted};
use loopwarden_model::{Basis, Finding, FindingKind};
use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

const MAX_LINKS: usize = 40;
const STICKY: u32 = 0o1000;

/// The access that a system call needs to its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Need {
    /// Only to traverse the folders above the path.
    Reach,
    Read,
    /// To write it, or to create it if it is not there.
    Write {
        also_read: bool,
    },
    /// To add, remove or replace its name in its folder.
    Rename,
    Execute,
    Enter,
}

pub struct AccessDenial {
    pub blocked_at: PathBuf,
    reason: DenialReason,
}

enum DenialReason {
    /// The missing permissions, as `chmod` spells them.
    Mode(String),
    Sticky,
    Immutable,
    ReadOnly,
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has the flag in statvfs"))]
    Noexec,
}

/// Resolves links as far as the path exists, or fails with the folder that cannot be entered.
fn walk(path: &Path, follows_last: bool) -> Result<PathBuf, AccessDenial> {
    let reversed =
        |path: &Path| path.components().rev().map(|part| PathBuf::from(part.as_os_str())).collect::<Vec<_>>();
    let (mut reached, mut rest, mut links) = (PathBuf::from("/"), reversed(path), 0);
    while let Some(part) = rest.pop() {
        if part.components().next() != Some(Component::RootDir)
            && access(&reached, AccessFlags::X_OK) == Err(Errno::EACCES)
            && reached.is_dir()
        {
            return Err(AccessDenial { blocked_at: reached, reason: DenialReason::Mode("x".to_owned()) });
        }
        match fs::read_link(reached.join(&part)) {
            _ if part == Path::new("..") => drop(reached.pop()),
            Ok(target) if links < MAX_LINKS && (follows_last || !rest.is_empty()) => {
                links += 1;
                rest.extend(reversed(&target));
            }
            _ if part == Path::new(".") => {}
            _ => reached.push(part),
        }
    }
    Ok(reached)
}

fn check_access(path: &Path, wanted: AccessFlags) -> Option<AccessDenial> {
    let has_flag = |flag| statvfs(path).is_ok_and(|filesystem| filesystem.flags().contains(flag));
    let is_ordinary = path.is_file() || path.is_dir();
    let reason = match access(path, wanted).err()? {
        _ if wanted.contains(AccessFlags::W_OK) && is_ordinary && has_flag(FsFlags::ST_RDONLY) => {
            DenialReason::ReadOnly
        }
        #[cfg(target_os = "linux")]
        Errno::EACCES if wanted == AccessFlags::X_OK && path.is_file() && has_flag(FsFlags::ST_NOEXEC) => {
            DenialReason::Noexec
        }
        Errno::EACCES => {
            let letters = [(AccessFlags::R_OK, 'r'), (AccessFlags::W_OK, 'w'), (AccessFlags::X_OK, 'x')];
            let needed = letters.iter().filter(|(flag, _)| wanted.contains(*flag) && access(path, *flag).is_err());
            DenialReason::Mode(needed.map(|(_, letter)| letter).collect())
        }
        Errno::EPERM => DenialReason::Immutable,
        _ => return None,
    };
    Some(AccessDenial { blocked_at: path.to_owned(), reason })
}

/// The program that the kernel starts in order to run this one: a script's `#!`, or an ELF file's loader.
pub fn interpreter(program: &Path) -> Option<PathBuf> {
    let mut head = Vec::new();
    program.is_file().then(|| File::open(program).ok())??.take(4096).read_to_end(&mut head).ok()?;
    let name = match head.strip_prefix(b"#!") {
        Some(line) => line.split(|byte| b" \t\n".contains(byte)).find(|word| !word.is_empty())?,
        None => head
            .strip_prefix(b"\x7fELF")?
            .split(|byte| *byte == 0)
            .find(|text| text.starts_with(b"/") && text.windows(3).any(|part| part == b"/ld"))?,
    };
    Some(std::ffi::OsStr::from_bytes(name).into())
}

/// What denies this process access to an absolute path. `None` if no cause is visible.
pub fn find_denial(path: &Path, need: Need) -> Option<AccessDenial> {
    let path = match walk(path, need != Need::Rename) {
        Ok(path) => path,
        Err(denial) => return Some(denial),
    };
    let folder = path.parent().unwrap_or(&path);
    match need {
        Need::Reach => None,
        Need::Read => check_access(&path, AccessFlags::R_OK),
        Need::Write { also_read: true } if path.exists() => check_access(&path, AccessFlags::W_OK | AccessFlags::R_OK),
        Need::Write { .. } if path.exists() => check_access(&path, AccessFlags::W_OK),
        Need::Write { .. } | Need::Rename => check_access(folder, AccessFlags::W_OK).or_else(|| {
            let (folder, file) = (folder.metadata().ok()?, path.symlink_metadata().ok()?);
            let is_guarded = folder.mode() & STICKY != 0 && ![0, folder.uid(), file.uid()].contains(&our_uid());
            is_guarded.then(|| AccessDenial { blocked_at: path.clone(), reason: DenialReason::Sticky })
        }),
        Need::Enter => check_access(&path, AccessFlags::X_OK),
        Need::Execute => {
            let programs = std::iter::successors(Some(path), |program| interpreter(program)).take(5);
            programs
                .map(|program| walk(&program, true))
                .find_map(|walked| walked.map_or_else(Some, |program| check_access(&program, AccessFlags::X_OK)))
        }
    }
}

impl AccessDenial {
    /// `what` says who could not do what. `is_replaceable`: the agent makes this file again when its user logs in.
    pub fn finding(&self, basis: Basis, what: &str, is_replaceable: bool) -> Finding {
        let (blocked_at, name) = (&self.blocked_at, quoted(&self.blocked_at));
        let shown = blocked_at.to_string_lossy();
        let subject = if what.ends_with(&*shown) { "it" } else { &shown };
        let found = blocked_at.symlink_metadata().ok();
        let ownership = found.as_ref().map(|found| file_info::ownership(blocked_at, found)).unwrap_or_default();
        let mount = file_info::mount_point(blocked_at);
        let on_mount = |kind, state: &str, option: &str, otherwise: &str| {
            let place = mount.display();
            let summary =
                format!("{what}: the filesystem at {place} is mounted {state}, so no change of mode would help");
            let fix = format!("{otherwise}, or `sudo mount -o remount,{option} {}`", quoted(mount));
            Finding::new(kind, basis, summary).at(mount).fixed_by(fix)
        };
        let denied = |why: String, fix: String| {
            Finding::new(FindingKind::PermissionDenied, basis, format!("{what}: {why}")).at(blocked_at).fixed_by(fix)
        };
        match &self.reason {
            DenialReason::ReadOnly => on_mount(FindingKind::ReadOnlyMount, "read-only", "rw", "write elsewhere"),
            DenialReason::Noexec => {
                on_mount(FindingKind::NoexecMount, "noexec", "exec", "move the program to another filesystem")
            }
            DenialReason::Immutable => {
                denied(format!("{subject} is marked immutable"), format!("`sudo chattr -i {name}`"))
            }
            DenialReason::Sticky => denied(
                format!("its folder is sticky, and {subject} {ownership}"),
                format!("`sudo chown {} {name}`", file_info::user(our_uid())),
            ),
            DenialReason::Mode(letters) => {
                denied(format!("{subject} {ownership}"), suggest_fix(blocked_at, letters, is_replaceable))
            }
        }
    }
}

/// Whether the path is part of the system or of an installed package, which no agent should be allowed to change.
pub(super) fn is_installed(path: &Path) -> bool {
    let is_system = ["/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/nix"].iter().any(|top| path.starts_with(top));
    let is_package = path.iter().any(|part| part == "site-packages" || part == "dist-packages");
    let is_certificate = path.extension().is_some_and(|ending| ending == "pem" || ending == "crt");
    let is_in_module = path.parent().is_some_and(|folder| folder.iter().any(|part| part == "node_modules"));
    is_system
        || is_package
        || is_certificate
        || is_in_module
        || path.ancestors().any(|above| above.join("pyvenv.cfg").exists())
}

fn suggest_fix(blocked_at: &Path, letters: &str, is_replaceable: bool) -> String {
    let (name, user) = (quoted(blocked_at), file_info::user(our_uid()));
    let is_ours = |path: &Path| path.metadata().is_ok_and(|found| found.uid() == our_uid());
    let chmod = format!("chmod u+{letters} {name}");
    if is_ours(blocked_at) {
        return format!("`{chmod}`");
    }
    if letters.contains('w') && is_installed(blocked_at) {
        return "leave it as it is, since it is installed software; have the agent write elsewhere, or use an installation of your own".to_owned();
    }
    // Changing the owner of a system file would break more than it fixes.
    if !blocked_at.ancestors().skip(1).any(is_ours) {
        return format!(
            "use a path of your own, or have its owner grant access: `sudo setfacl -m u:{user}:{letters} {name}`"
        );
    }
    let mode = blocked_at.metadata().map_or(0, |found| found.mode());
    let owner_bits = [('r', 0o400), ('w', 0o200), ('x', 0o100)];
    let owner_may = owner_bits.iter().all(|(letter, bit)| !letters.contains(*letter) || mode & bit != 0);
    // An agent CLI needs everything in its own folder. Anywhere else, only the folder itself was refused.
    let user = if is_replaceable && blocked_at.is_dir() { format!("-R {user}") } else { user };
    let then_chmod = if owner_may { String::new() } else { format!(" && {chmod}") };
    let chown = format!("`sudo chown {user} {name}{then_chmod}`");
    if is_replaceable && blocked_at.is_file() && find_denial(blocked_at, Need::Rename).is_none() {
        return format!("{chown}; or without root, since the folder is yours, `mv {name} {name}.old` and log in again");
    }
    chown
}
