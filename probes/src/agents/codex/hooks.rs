//! Hooks Codex with `-c`. Codex runs only hooks whose hash is trusted, and the recipe is its own, so we ask it for them.
//!
//! Codex's dialogs are answered by keys. A waiting hook would hide the dialog, and Codex's app server would put the agent
//! behind a second process.

use super::launch::add_setting;
use crate::agents::arguments::take_options;
use crate::agents::hooks::Attachment;
use crate::json::{items, text};
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

const EVENTS: [&str; 4] = ["SessionStart", "PreToolUse", "PostToolUse", "PermissionRequest"];
/// It takes a fifth of a second, but thirty agents may be starting at once.
const ANSWER_WITHIN: Duration = Duration::from_mins(1);

pub fn attach(attachment: &mut Attachment<'_>) -> Result<()> {
    let given = take_options(&mut attachment.arguments.clone(), &["-c", "--config"]);
    ensure!(!given.iter().any(|pair| pair.starts_with("hooks")), "the command line sets Codex's hooks itself");
    let line = attachment.shell_line()?;
    let command = toml::Value::from(&*line);
    let settings = EVENTS.map(|event| {
        let timeout = attachment.timeout(event).as_secs();
        format!("hooks.{event}=[{{hooks=[{{type=\"command\",command={command},timeout={timeout}}}]}}]")
    });
    let listed = list_hooks(attachment, &settings).context("Codex did not list its hooks")?;
    let ours = items(&listed["data"][0]["hooks"]).iter().filter(|hook| hook["command"] == line);
    let trust = |hook: &Value| {
        let [key, hash] = ["key", "currentHash"].map(|name| toml::Value::from(text(&hook[name])));
        format!("{key}={{trusted_hash={hash}}}")
    };
    let trusted: Vec<_> = ours.map(trust).collect();
    ensure!(trusted.len() == EVENTS.len(), "Codex does not take hooks; its settings may have turned them off");
    for setting in settings.into_iter().chain([format!("hooks.state={{{}}}", trusted.join(","))]) {
        add_setting(&mut attachment.arguments, &setting);
    }
    Ok(())
}

fn list_hooks(attachment: &Attachment<'_>, settings: &[String]) -> Result<Value> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(ANSWER_WITHIN))?;
    let mut server = Command::new(&attachment.arguments[0])
        .args(settings.iter().flat_map(|setting| [OsStr::new("-c"), setting.as_ref()]))
        .arg("app-server")
        .stdin(OwnedFd::from(theirs.try_clone()?))
        .stdout(OwnedFd::from(theirs))
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()?;
    let client = json!({ "name": "loopwarden", "version": env!("CARGO_PKG_VERSION") });
    let requests = [
        json!({ "id": 1, "method": "initialize", "params": { "clientInfo": client } }),
        json!({ "method": "initialized" }),
        json!({ "id": 2, "method": "hooks/list", "params": {} }),
    ];
    let _ = requests.iter().try_for_each(|request| writeln!(&ours, "{request}"));
    let lines = BufReader::new(&ours).lines().map_while(Result::ok);
    let answer = lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok()).find(|message| message["id"] == 2);
    let _ = kill_process_group(Pid::from_child(&server), Signal::KILL);
    server.wait()?;
    Ok(answer.context("`codex app-server` gave no answer")?["result"].take())
}
