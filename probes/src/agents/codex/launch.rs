//! Codex's command line: keeping it from its shared daemon, resuming it, and routing it.

use crate::agents::accounts::json;
use crate::agents::arguments::{drop_flags, has_option, insert, position, take_options};
use crate::agents::routing::{Router, Service};
use crate::command;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use toml::Table;

const NO_DAEMON: &str = "--no-daemon";
const HELP_TIMEOUT: Duration = Duration::from_secs(5);

/// The arguments with `--no-daemon` added, if they start a Codex TUI that knows the flag.
///
/// With the shared daemon, every later TUI's tools would run in the first TUI's process tree.
pub fn without_shared_daemon(arguments: &[OsString]) -> Option<Vec<OsString>> {
    let (program, rest) = arguments.split_first().filter(|(program, _)| Path::new(program).ends_with("codex"))?;
    let options: Vec<_> = rest.iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--").collect();
    let settled = [NO_DAEMON, "--remote", "--cloud", "--help", "-h", "--version", "-V"];
    if has_option(&rest[..options.len()], &settled) || options.first().is_some_and(|word| word == "exec") {
        return None;
    }
    let help = command::output(Command::new(program).arg("--help"), b"", Instant::now() + HELP_TIMEOUT).ok()?;
    let help = String::from_utf8_lossy(&help);
    let subcommands = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = subcommands.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()).chain(["e"]);
    let mut headless = names.filter(|name| !matches!(*name, "" | "resume" | "fork"));
    let is_tui = !headless.any(|name| options.iter().any(|word| word == name));
    (is_tui && help.contains(NO_DAEMON)).then(|| [&[program.clone(), NO_DAEMON.into()], rest].concat())
}

/// Near its usage limit the TUI offers a cheaper model, and nobody would be there to close that dialog at the reset.
pub fn fit_for_parking(arguments: &mut Vec<OsString>) {
    const NO_OFFER: &str = "notice.hide_rate_limit_model_nudge=true";
    if Path::new(&arguments[0]).ends_with("codex") && !arguments.iter().any(|word| word == "exec" || word == NO_OFFER) {
        arguments.splice(1..1, ["-c".into(), NO_OFFER.into()]);
    }
}

/// Codex ignores a prompt before `resume`, so the old prompt can stay there.
pub(super) fn resume(arguments: &mut Vec<OsString>, conversation: Option<&str>, message: &str) -> Option<()> {
    if has_option(arguments, &["--ephemeral", "review", "--cloud"]) {
        return None;
    }
    drop_flags(arguments, &["--worktree", "--last", "--all"]);
    take_options(arguments, &["-i", "--image"]);
    let mut rest = arguments.split_off(position(arguments, &["resume", "fork", "--"]).unwrap_or(arguments.len()));
    // Keep the options that followed an earlier `resume`, but not its id or prompt.
    let settings = ["-c", "--config", "--enable", "--disable", "-m", "--model"];
    let permissions = ["-s", "--sandbox", "-a", "--ask-for-approval"];
    let outputs = ["--output-schema", "-o", "--output-last-message"];
    for name in settings.into_iter().chain(permissions).chain(outputs) {
        arguments.extend(take_options(&mut rest, &[name]).into_iter().flat_map(|value| [name.into(), value.into()]));
    }
    let is_long_option = |word: &OsString| word.as_encoded_bytes().starts_with(b"--");
    arguments.extend(rest.into_iter().take_while(|word| word != "--").filter(is_long_option));
    arguments.extend(conversation.into_iter().flat_map(|id| ["resume", id]).chain([message]).map(OsString::from));
    Some(())
}

/// Routes with `-c`, since Codex ignores `OPENAI_BASE_URL`.
pub(super) fn route(router: &mut Router<'_>) {
    let home = super::home(router.variables);
    let mut rest = router.arguments.clone();
    let read = |name: String| std::fs::read_to_string(home.join(name)).ok()?.parse::<Table>().ok();
    let overrides = take_options(&mut rest, &["-c", "--config"]);
    let given = overrides.iter().rev().filter_map(|pair| {
        let (key, value) = pair.split_once('=')?;
        pair.parse::<Table>().or_else(|_| format!("{key} = {}", toml::Value::from(value)).parse()).ok()
    });
    let profile_name = take_options(&mut rest.clone(), &["-p", "--profile"]).pop();
    let profile = profile_name.and_then(|name| read(format!("{name}.config.toml")));
    let user = read("config.toml".to_owned()).filter(|_| !has_option(&rest, &["--ignore-user-config"]));
    let layers: Vec<toml::Value> = given.chain(profile).chain(user).map(Into::into).collect();
    let setting = |key: &str| {
        let values = layers.iter().filter_map(|layer| key.split('.').try_fold(layer, |value, name| value.get(name)));
        values.filter_map(toml::Value::as_str).map(str::to_owned).next()
    };
    let key = match setting("model_provider").filter(|provider| provider != "openai") {
        Some(provider) => format!("model_providers.{provider}.base_url"),
        None => "openai_base_url".to_owned(),
    };
    let user_url = setting(&key);
    if has_option(&rest, &["--oss"]) || user_url.is_none() && key != "openai_base_url" {
        router.add_gap("Codex's provider has no base URL to replace, so its calls bypass the gateway");
        return;
    }
    let has_key = router.variable("CODEX_API_KEY").is_some();
    let is_in_keyring = setting("cli_auth_credentials_store")
        .is_some_and(|store| store == "keyring" || store == "auto" && !home.join("auth.json").exists());
    if is_in_keyring && !has_key && user_url.is_none() && !router.has_chosen_upstream() {
        router.add_gap("Codex keeps its login in the keyring, so its host is unknown and its calls bypass the gateway; set gateway.upstream");
        return;
    }
    let is_subscription = !has_key && super::is_subscription(&json(&home.join("auth.json")));
    let default = if is_subscription { "https://chatgpt.com/backend-api/codex" } else { "https://api.openai.com/v1" };
    let service = Service { name: "codex", default, credentials: &["CODEX_API_KEY", "CODEX_HOME"] };
    let url = router.route("codex", service, user_url);
    add_setting(&mut router.arguments, &format!("{key}=\"{url}\""));
}

/// Puts our `-c` after the user's last, since a subcommand's `-c` options replace earlier ones.
pub(super) fn add_setting(arguments: &mut Vec<OsString>, setting: &str) {
    let after = |(place, word): (usize, &OsString)| match word.to_str()? {
        "-c" | "--config" => Some(place + 2),
        joined => {
            (joined.starts_with("--config=") || joined.starts_with("-c") && joined.contains('=')).then_some(place + 1)
        }
    };
    let place = arguments.iter().take_while(|word| *word != "--").enumerate().filter_map(after).last();
    let place = place.unwrap_or(1).min(arguments.len());
    insert(arguments, place, &["-c", setting]);
}
