//! Hooks Gemini through a substitute home, since it takes no other settings from a wrapper that is not root.
//!
//! The substitute links to everything in the user's home, and has its own copy of `.gemini/settings.json`.

use crate::agents::accounts::folder;
use crate::agents::arguments::has_option;
use crate::agents::hooks::Attachment;
use crate::files::list;
use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

const EVENTS: [&str; 4] = ["SessionStart", "BeforeTool", "AfterTool", "Notification"];
const VARIABLE: &str = "GEMINI_CLI_HOME";
const SUBSTITUTE: &str = "gemini-home";
/// A link to the user's `.gemini`, by which whoever closes the run finds it.
const ORIGINAL: &str = "gemini-original";
const SETTINGS: &str = "settings.json";

fn read_settings(file: &Path) -> Result<Value> {
    let mut text = if file.exists() { fs::read_to_string(file)? } else { "{}".to_owned() };
    json_strip_comments::strip(&mut text)?;
    Ok(serde_json::from_str::<Map<_, _>>(text.trim_start_matches('\u{feff}'))?.into())
}

fn link_entries(from: &Path, into: &Path, except: &str) -> Result<()> {
    fs::create_dir_all(into)?;
    for entry in list(from).filter(|entry| !entry.ends_with(except)) {
        symlink(&entry, into.join(entry.strip_prefix(from)?))?;
    }
    Ok(())
}

pub fn attach(attachment: &mut Attachment<'_>) -> Result<()> {
    let home = std::path::absolute(folder(attachment.variables, VARIABLE, ""))?;
    let original = home.join(".gemini");
    let file = original.join(SETTINGS);
    let mut settings = read_settings(&file).with_context(|| format!("{} cannot be read", file.display()))?;
    let is_set = |value: &str| !matches!(value, "null" | "false" | "0");
    let has_sandbox = has_option(&attachment.arguments, &["-s", "--sandbox"])
        || attachment.variable("GEMINI_SANDBOX").is_some_and(|value| is_set(&value))
        || is_set(&settings["tools"]["sandbox"].to_string());
    ensure!(!has_sandbox, "Gemini's sandbox cannot reach a hook");
    ensure!(settings["hooks"].is_object() || settings["hooks"].is_null(), "`hooks` in {} is no object", file.display());
    for event in EVENTS {
        let mut entries = settings["hooks"][event].as_array().cloned().unwrap_or_default();
        let mut entry = attachment.entry(attachment.timeout(event).as_millis())?;
        entry["hooks"][0]["name"] = json!("loopwarden");
        entries.push(entry);
        settings["hooks"][event] = entries.into();
    }
    // Conversations and checkpoints must be written to the user's home as the run goes.
    for name in ["tmp", "history"] {
        fs::create_dir_all(original.join(name))?;
    }
    let substitute = attachment.folder.join(SUBSTITUTE);
    link_entries(&home, &substitute, ".gemini")?;
    link_entries(&original, &substitute.join(".gemini"), SETTINGS)?;
    fs::write(substitute.join(".gemini").join(SETTINGS), serde_json::to_string_pretty(&settings)?)?;
    symlink(original, attachment.folder.join(ORIGINAL))?;
    let substitute = substitute.to_str().context("the state folder's path is not UTF-8")?;
    attachment.settings.push((VARIABLE.to_owned(), substitute.to_owned()));
    Ok(())
}

/// Moves the files that Gemini has created in the substitute, such as a new login, to the user's `.gemini`.
pub fn return_files(folder: &Path) -> Result<()> {
    let Ok(original) = fs::read_link(folder.join(ORIGINAL)) else { return Ok(()) };
    let created = folder.join(SUBSTITUTE).join(".gemini");
    let is_created = |entry: &walkdir::DirEntry| entry.file_type().is_file() && entry.path() != created.join(SETTINGS);
    for entry in walkdir::WalkDir::new(&created).into_iter().flatten().filter(is_created) {
        let target = original.join(entry.path().strip_prefix(&created)?);
        // Another Gemini may have written the user's file since.
        if target.metadata().and_then(|found| found.modified()).ok() < entry.metadata()?.modified().ok() {
            let parent = target.parent().unwrap_or(&original);
            fs::create_dir_all(parent)?;
            let copy = tempfile::NamedTempFile::new_in(parent)?;
            fs::copy(entry.path(), &copy)?;
            copy.persist(target.canonicalize().unwrap_or(target))?;
        }
    }
    Ok(())
}
