//! pi's command line: resuming it, and giving it the extensions that hook it and route it.

use crate::agents::accounts::json;
use crate::agents::arguments::{drop_flags, has_option, take_options};
use crate::agents::hooks::Attachment;
use crate::agents::routing::{ANTHROPIC, OPENAI, Router, Service};
use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};
use std::ffi::OsString;
use std::path::Path;

const EXTENSION: &str = include_str!("extension.js");
const SUBCOMMANDS: [&str; 6] = ["config", "install", "list", "remove", "uninstall", "update"];

/// Every other option takes the next word as its value.
fn is_flag(option: &str) -> bool {
    matches!(option, "-p" | "--print" | "--verbose" | "--offline")
        || option.starts_with("--no-")
        || option.starts_with("-n")
        || option.contains('=')
}

fn has_subcommand(arguments: &[OsString]) -> bool {
    arguments.get(1).is_some_and(|first| SUBCOMMANDS.iter().any(|name| first == name))
}

/// pi would send the old prompt again as a second message, so only the options stay.
pub fn resume(arguments: &mut Vec<OsString>, conversation: Option<&str>, message: &str) -> Option<()> {
    if has_option(arguments, &["--no-session", "rpc"]) {
        return None;
    }
    drop_flags(arguments, &["-c", "--continue", "-r", "--resume"]);
    take_options(arguments, &["--session", "--fork"]);
    let mut is_kept = true;
    arguments.retain(|word| {
        let word = word.to_string_lossy();
        let is_option = word.starts_with('-') && !word.contains(char::is_whitespace);
        std::mem::replace(&mut is_kept, is_option && !is_flag(&word)) || is_option
    });
    // With these at its start, a message would be an option, a file or a command.
    let padding = if message.starts_with(['-', '@', '/']) { " " } else { "" };
    let mut words = vec![OsString::from(format!("{padding}{message}"))];
    if let Some(id) = conversation {
        // Given an id, pi reads every conversation of the folder, and asks before it opens one of another folder.
        let folder = super::session_folder(arguments, &|name| std::env::var_os(name), &std::env::current_dir().ok()?);
        words.splice(..0, ["--session".into(), super::file_of(&folder, id).map_or_else(|| id.into(), Into::into)]);
    }
    arguments.splice(1..1, words);
    Some(())
}

fn add_extension(arguments: &mut Vec<OsString>, file: &Path, code: &str) -> Result<()> {
    ensure!(!has_subcommand(arguments), "a subcommand of `pi` is not a conversation");
    std::fs::write(file, code)?;
    arguments.splice(1..1, ["--extension".into(), file.into()]);
    Ok(())
}

pub fn attach(attachment: &mut Attachment<'_>) -> Result<()> {
    let code = format!("const HOOK = {};\n{EXTENSION}", json!(attachment.hook));
    add_extension(&mut attachment.arguments, &attachment.folder.join("loopwarden.js"), &code)
}

/// pi ignores the usual variables, so an extension gives each provider its new base URL.
pub fn route(router: &mut Router<'_>) {
    let home = super::home(router.variables);
    let option = |name| take_options(&mut router.arguments.clone(), &[name]).pop();
    let of_model = || Some(option("--model")?.split_once('/')?.0.to_owned());
    let of_settings = || Some(json(&home.join("settings.json"))["defaultProvider"].as_str()?.to_owned());
    let chosen = option("--provider").or_else(of_model).or_else(of_settings);
    let mut providers = json(&home.join("models.json"))["providers"].as_object().cloned().unwrap_or_default();
    for service in [ANTHROPIC, OPENAI] {
        providers.entry(service.name).or_insert(Value::Null);
    }
    let mut providers: Vec<_> = providers.into_iter().enumerate().collect();
    providers.sort_by_key(|(_, (name, _))| Some(name) == chosen.as_ref());
    let mut urls = Map::new();
    for (number, (name, provider)) in providers {
        let user_url = provider["baseUrl"].as_str().map(str::to_owned);
        let is_anthropic = name == ANTHROPIC.name || provider["api"] == "anthropic-messages";
        let service =
            Service { credentials: &["PI_CODING_AGENT_DIR"], ..if is_anthropic { ANTHROPIC } else { OPENAI } };
        if user_url.is_some() || name == service.name {
            let route = if Some(&name) == chosen.as_ref() { "pi".to_owned() } else { format!("pi-{number}") };
            urls.insert(name, router.route(&route, service, user_url).into());
        }
    }
    let register =
        "(pi) => { for (const [name, baseUrl] of Object.entries(URLS)) pi.registerProvider(name, { baseUrl }); }";
    let code = format!("const URLS = {};\nexport default {register};\n", Value::from(urls));
    let file = router.folder.as_ref().map(|folder| folder.join("gateway.js"));
    if !router.is_dry() && file.is_none_or(|file| add_extension(&mut router.arguments, &file, &code).is_err()) {
        router.add_gap("pi could not be given the extension that routes it, so its calls bypass the gateway");
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_resumed_command_keeps_its_options_and_loses_its_prompt() {
        let line = "pi --offline @notes.md --model a/b -c -p begin --no-skills more --my-flag on";
        let mut arguments = line.split(' ').map(Into::into).collect();
        super::resume(&mut arguments, None, "-go on").unwrap();
        assert_eq!(arguments, ["pi", " -go on", "--offline", "--model", "a/b", "-p", "--no-skills", "--my-flag", "on"]);
    }
}
