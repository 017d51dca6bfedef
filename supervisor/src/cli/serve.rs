//! `serve` and `service`: running the daemon, by hand or under the system's manager.

use super::policy_options::PolicyOptions;
use super::print;
use crate::daemon;
use crate::store::home;
use crate::store::secrets;
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Args)]
pub struct Options {
    /// The same as --set serve.listen=ADDRESS [default: 127.0.0.1:9464]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    #[command(flatten)]
    policy: PolicyOptions,
    /// Set when a run starts the daemon
    #[arg(long, hide = true)]
    on_demand: bool,
}

pub fn serve(options: Options) -> Result<()> {
    let policy = options.policy.with("serve.listen", options.listen);
    let arguments = policy.arguments()?;
    let source: daemon::PolicySource = Arc::new(move || policy.load());
    daemon::serve(&source, arguments, options.on_demand)
}

#[derive(Clone, Copy, ValueEnum)]
enum Manager {
    Systemd,
    Launchd,
}

#[derive(Args)]
pub struct ServiceOptions {
    /// The service manager
    #[arg(value_enum, default_value = if cfg!(target_os = "macos") { "launchd" } else { "systemd" })]
    manager: Manager,
    #[command(flatten)]
    policy: PolicyOptions,
    /// Print the file, and write nothing
    #[arg(long)]
    print: bool,
    /// Replace a file that differs
    #[arg(long)]
    force: bool,
}

const LAUNCHD_NAME: &str = "loopwarden.serve";

pub fn write_service(options: &ServiceOptions) -> Result<()> {
    options.policy.load()?;
    let text = |path: PathBuf| path.into_os_string().into_string().ok().context("a service's paths must be UTF-8");
    let command: Vec<_> =
        [text(std::env::current_exe()?)?, "serve".to_owned()].into_iter().chain(options.policy.arguments()?).collect();
    let variable = |name: &'static str| Some((name, text(std::path::absolute(secrets::variable(name)?).ok()?).ok()?));
    let folders = ["LOOPWARDEN_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"].into_iter().filter_map(variable);
    // A manager's own PATH lacks the agents that loops and retries start.
    let variables: Vec<_> = folders.chain(secrets::variable("PATH").map(|path| ("PATH", path))).collect();
    let secrets_file = text(home::user_policy().context("HOME is not set")?.with_file_name("serve.env"))?;
    let (content, path) = match options.manager {
        Manager::Systemd => (
            systemd_unit(&command, &variables, &secrets_file),
            home::xdg_folder("XDG_CONFIG_HOME", ".config").map(|config| config.join("systemd/user/loopwarden.service")),
        ),
        Manager::Launchd => (
            launchd_plist(&command, &variables),
            std::env::home_dir().map(|home| home.join(format!("Library/LaunchAgents/{LAUNCHD_NAME}.plist"))),
        ),
    };
    if options.print {
        return print::raw(content);
    }
    let path = path.context("HOME is not set")?;
    let differs = std::fs::read(&path).is_ok_and(|present| present != content.as_bytes());
    let hint = "--force replaces it, and --print shows the new content";
    ensure!(options.force || !differs, "{} exists and differs; {hint}", path.display());
    let write = || path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(&path, &content));
    write().with_context(|| format!("cannot write {}", path.display()))?;
    let start = match options.manager {
        Manager::Systemd => format!(
            "systemctl --user daemon-reload && systemctl --user enable --now loopwarden\n\
            loginctl enable-linger   # without this, it and its runs end when you log out\n\
            Put the agents' keys and the policy's secrets in {secrets_file}, as NAME=VALUE lines."
        ),
        Manager::Launchd => format!("launchctl bootstrap gui/$(id -u) ~/Library/LaunchAgents/{LAUNCHD_NAME}.plist"),
    };
    format!("wrote {}; start it with:\n{start}", path.display()).lines().try_for_each(print::line)
}

fn systemd_unit(command: &[String], variables: &[(&str, String)], secrets_file: &str) -> String {
    // systemd understands JSON's string escapes.
    let quoted = |word: &str| serde_json::Value::from(word.replace('%', "%%")).to_string();
    let words =
        command.iter().enumerate().map(|(index, word)| quoted(&word.replace('$', if index == 0 { "$" } else { "$$" })));
    let variables =
        variables.iter().map(|(name, value)| format!("Environment={}\n", quoted(&format!("{name}={value}"))));
    format!(
        "[Unit]
Description=loopwarden daemon

[Service]
ExecStart={}
{}EnvironmentFile=-{}
Restart=always
RestartSec=2
# The runs that it starts must outlive a restart, and one agent's lack of memory must not end the others.
KillMode=process
OOMPolicy=continue

[Install]
WantedBy=default.target
",
        words.collect::<Vec<_>>().join(" "),
        variables.collect::<Vec<_>>().concat(),
        secrets_file.replace('%', "%%"),
    )
}

fn launchd_plist(command: &[String], variables: &[(&str, String)]) -> String {
    let string = |text: &str| format!("<string>{}</string>", html_escape::encode_text(text));
    let words: Vec<_> = command.iter().map(|word| string(word)).collect();
    let variables: Vec<_> =
        variables.iter().map(|(name, value)| format!("<key>{name}</key>{}", string(value))).collect();
    format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<plist version="1.0">
<dict>
  <key>Label</key><string>{LAUNCHD_NAME}</string>
  <key>ProgramArguments</key><array>{}</array>
  <key>EnvironmentVariables</key><dict>{}</dict>
  <key>KeepAlive</key><true/>
  <key>AbandonProcessGroup</key><true/>
</dict>
</plist>
"#,
        words.concat(),
        variables.concat(),
    )
}
