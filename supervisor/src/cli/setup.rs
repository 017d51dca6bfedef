//! `setup`: asks a few questions, and writes a short policy.

use super::{notify, policy, print, run};
use crate::store::home;
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use loopwarden_policies::{Notifier, Request};
use loopwarden_probes::{files, worktree};
use serde_json::Value;
use std::path::{Path, PathBuf};

/// The first file that a project has decides. A `test` target or script comes before these, being the project's own word.
const TEST_COMMANDS: [(&str, &str); 10] = [
    ("Cargo.toml", "cargo test"),
    ("go.mod", "go test ./..."),
    ("uv.lock", "uv run pytest"),
    ("pyproject.toml", "pytest"),
    ("pytest.ini", "pytest"),
    ("gradlew", "./gradlew test"),
    ("pom.xml", "mvn test"),
    ("mix.exs", "mix test"),
    (".rspec", "bundle exec rspec"),
    ("Package.swift", "swift test"),
];

#[derive(Args)]
pub struct Options {
    /// Where to write the policy [default: your own policy.toml, which every run gets]
    file: Option<PathBuf>,
}

fn test_command(project: &Path) -> Option<String> {
    let has = |name: &str| project.join(name).exists();
    let has_target = |file: &str| {
        let text = std::fs::read_to_string(project.join(file)).unwrap_or_default();
        text.lines().any(|line| line.starts_with("test:"))
    };
    let package: Value = files::read_json(&project.join("package.json")).unwrap_or_default();
    let command = if has_target("Makefile") {
        "make test"
    } else if has_target("justfile") {
        "just test"
    } else if package["scripts"]["test"].as_str().is_some_and(|script| !script.contains("no test specified")) {
        let managers = [("pnpm-lock.yaml", "pnpm test"), ("yarn.lock", "yarn test"), ("bun.lock", "bun run test")];
        managers.into_iter().find(|(lock, _)| has(lock)).map_or("npm test", |(_, command)| command)
    } else {
        TEST_COMMANDS.into_iter().find(|(file, _)| has(file))?.1
    };
    Some(command.to_owned())
}

/// Asks until `read` takes the answer. Enter or `yes` gives the default, and `none` gives nothing.
fn ask<T>(question: &str, default: Option<&str>, read: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
    loop {
        print::raw(format!("{question} [{}] ", default.unwrap_or("none")))?;
        let line = std::io::stdin().lines().next().context("the input ended, so nothing was written")??;
        let answer = Some(line.trim()).filter(|typed| !["", "y", "yes"].contains(&&*typed.to_lowercase())).or(default);
        match answer.filter(|answer| !["none", "no", "n"].contains(&&*answer.to_lowercase())).map(&read).transpose() {
            Ok(value) => return Ok(value),
            Err(error) => print::line(format!("{error:#}"))?,
        }
    }
}

/// A JSON string is a TOML string too.
fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Returns the URL's block, once a test page has been delivered to it.
fn try_notifier(url: &str) -> Result<String> {
    let block = Notifier::block_for(url).map_err(|problem| anyhow!(problem))?;
    let mut loaded = loopwarden_policies::load(&Request::default())?;
    loaded.add_block("notify", block.clone(), "the URL")?;
    if let Some((_, Some(problem))) = notify::send_test(&loaded)?.pop() {
        bail!("the test page was not delivered: {problem}");
    }
    print::line("A test page was delivered.")?;
    Ok(format!("\n[[notify]]\n{block}"))
}

pub fn setup(Options { file }: &Options) -> Result<()> {
    let path = file.clone().or_else(home::user_policy).context("neither HOME nor LOOPWARDEN_HOME is set")?;
    ensure!(!path.exists(), "{} exists; edit it, or give `setup` another file to write", path.display());
    let here = std::env::current_dir()?;
    let project = worktree::discover(&here).map_or(here, |repository| repository.worktree.0);
    print::line("Enter takes the answer in brackets, and `none` leaves a setting out.")?;
    let verify = ask("Which command tests the work here?", test_command(&project).as_deref(), |text| Ok(quoted(text)))?;
    let budget = ask("How many USD may one run cost?", Some("20"), run::amount)?;
    let question = "Refuse forced pushes, hard resets, publishing and the like?";
    let refuses = ask(question, Some("yes"), |text| {
        ensure!(["y", "yes"].contains(&&*text.to_lowercase()), "expected yes or no");
        Ok(())
    })?;
    let notifier =
        ask("Which URL pages you: an ntfy topic, or a Slack, Discord or other webhook?", None, try_notifier)?;

    // Your own policy applies in every project, and the test command belongs to this one.
    let (everywhere, in_project) = if file.is_some() { (verify, None) } else { (None, verify) };
    let directory = quoted(&loopwarden_policies::escape_glob(&project.to_string_lossy()));
    let parts = [
        Some("extends = \"overnight\"\n".to_owned()),
        everywhere.map(|command| format!("verify = [{command}]\n")),
        budget.map(|amount| format!("budget.cost = {amount}\n")),
        refuses.map(|()| "risk.destructive_commands = true\n".to_owned()),
        notifier,
        in_project.map(|command| format!("\n[[match]]\ndirectory = {directory}\nset.verify = [{command}]\n")),
    ];
    let text: String = parts.into_iter().flatten().collect();
    policy::create_file(&path, &text)?;
    let option =
        file.as_ref().map(|_| format!(" --policy {}", std::path::absolute(&path).unwrap_or_default().display()));
    print::raw(format!("\n{text}\n"))?;
    print::line(format!(
        "That is now in {}. Try: loopwarden run{} -- claude",
        path.display(),
        option.unwrap_or_default()
    ))
}
