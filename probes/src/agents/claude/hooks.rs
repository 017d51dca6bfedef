//! Hooks Claude Code with `--settings`, or with a plugin where a `--settings` is given, since the last one wins.

use crate::agents::arguments::has_option;
use crate::agents::hooks::Attachment;
use anyhow::Result;
use std::ffi::OsString;

const EVENTS: [&str; 5] = ["SessionStart", "PreToolUse", "PostToolUse", "PostToolUseFailure", "PermissionRequest"];

pub fn attach(attachment: &mut Attachment<'_>) -> Result<()> {
    let (plugin, file) = attachment.write_plugin(&EVENTS)?;
    let has_settings = has_option(&attachment.arguments, &["--settings"]);
    let (option, path) = if has_settings { ("--plugin-dir=", plugin) } else { ("--settings=", file) };
    attachment.arguments.insert(1, OsString::from_iter([option.as_ref(), path.as_os_str()]));
    Ok(())
}
