//! Describes a file's owner, mode and mount point, and quotes paths for shell commands.

use loopwarden_model::text::rounded;
use nix::unistd::{Gid, Group, Uid, User, getegid, geteuid};
use procfs_core::FromRead;
use procfs_core::process::MountInfos;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub fn quoted(path: &Path) -> String {
    let path = path.to_string_lossy();
    shlex::try_quote(&path).map_or_else(|_| path.to_string(), Into::into)
}

pub fn user(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

fn group(gid: u32) -> String {
    Group::from_gid(Gid::from_raw(gid)).ok().flatten().map_or_else(|| gid.to_string(), |group| group.name)
}

pub fn our_uid() -> u32 {
    geteuid().as_raw()
}

/// Such as `belongs to root:root (uid 0) with mode 600, and last changed 3h ago; we are ann (uid 1000, gid 1000)`.
pub fn ownership(path: &Path, found: &Metadata) -> String {
    let acl = acl(path).map(|acl| format!(" and the ACL {acl}")).unwrap_or_default();
    let age =
        std::time::Duration::from_secs(u64::try_from(jiff::Timestamp::now().as_second() - found.ctime()).unwrap_or(0));
    let ago = if age.is_zero() { "just now".to_owned() } else { format!("{} ago", rounded(age)) };
    let owner = format!("{}:{} (uid {})", user(found.uid()), group(found.gid()), found.uid());
    let mode = found.mode() & 0o7777;
    let us = format!("{} (uid {}, gid {})", user(our_uid()), our_uid(), getegid());
    format!("belongs to {owner} with mode {mode:03o}{acl}, and last changed {ago}; we are {us}")
}

/// The named entries and the mask. The kernel stores a version, then a tag, permissions and id for each entry.
fn acl(path: &Path) -> Option<String> {
    let mut stored = [0; 4096];
    let length = rustix::fs::getxattr(path, "system.posix_acl_access", &mut stored).ok()?;
    let entry = |&[tag, _, permissions, _, ref id @ ..]: &[u8; 8]| {
        let whose = match tag {
            0x02 => format!("user:{}", user(u32::from_le_bytes(*id))),
            0x08 => format!("group:{}", group(u32::from_le_bytes(*id))),
            0x10 => "mask:".to_owned(),
            _ => return None,
        };
        let letter = |bit: u8, letter| if permissions & bit == 0 { '-' } else { letter };
        Some(format!("{whose}:{}{}{}", letter(4, 'r'), letter(2, 'w'), letter(1, 'x')))
    };
    Some(stored.get(4..length)?.as_chunks().0.iter().filter_map(entry).collect::<Vec<_>>().join(","))
}

/// The mount point that holds `path`, which must contain no links.
pub fn mount_point(path: &Path) -> &Path {
    let listed = crate::processes::detail(crate::processes::own_pid(), "mountinfo").map(MountInfos::from_file);
    let device = |folder: &Path| folder.metadata().ok().map(|found| found.dev());
    let is_top = |folder: &&Path| match &listed {
        Some(Ok(mounts)) => mounts.iter().any(|mount| mount.mount_point == *folder),
        // This misses a bind mount.
        _ => device(folder).is_some() && folder.parent().and_then(device) != device(folder),
    };
    path.ancestors().find(is_top).unwrap_or(path)
}
