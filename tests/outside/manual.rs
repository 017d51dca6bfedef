//! Runs the examples of the README and the manual, with the real Claude Code.

use crate::agents::sandbox;
use crate::provider::{Provider, Turn, looping, shell};
use crate::support::*;
use std::path::PathBuf;

const GUIDE: &str = "docs/first-night.md";

fn pages() -> Vec<PathBuf> {
    let manual = std::fs::read_dir(format!("{REPOSITORY}/docs")).unwrap().map(|entry| entry.unwrap().path());
    manual.filter(|page| page.extension() == Some("md".as_ref())).chain([page("README.md")]).collect()
}

fn page(name: &str) -> PathBuf {
    [REPOSITORY, name].iter().collect()
}

fn blocks(page: &PathBuf, language: &str) -> Vec<String> {
    let (text, opening) = (std::fs::read_to_string(page).unwrap(), format!("{language}\n"));
    text.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(&opening)).map(str::to_owned).collect()
}

fn project(provider: &Provider) -> Sandbox {
    let mut sandbox = sandbox();
    sandbox.set("ANTHROPIC_BASE_URL", &provider.url);
    sandbox.install("make", "#!/bin/sh\necho 12 passed");
    sandbox.write("../state/policy.toml", "host.load = 'off'");
    sandbox
}

/// Runs a line in the directory that the last line left, and waits for the runs that it started.
fn run_line(sandbox: &Sandbox, line: &str) -> String {
    let printed = sandbox.sh(&format!("cd \"$(cat ~/place 2>&- || pwd)\"\n{{ {line}\n}} 2>&1 && pwd >~/place"));
    let is_at_rest = |state: &serde_json::Value| state == "needs_human";
    eventually("the runs to end", || column(&sandbox.json("ps"), "state").iter().all(is_at_rest).then_some(()));
    println!("$ {line}\n{printed}");
    printed
}

#[test]
fn every_policy_is_valid() {
    let sandbox = Sandbox::new();
    let policies: Vec<_> = pages().iter().flat_map(|page| blocks(page, "toml")).collect();
    assert!(!policies.is_empty());
    for policy in policies {
        sandbox.write("example.toml", policy);
        sandbox.sh("loopwarden policy check example.toml || { cat example.toml; false; }");
    }
}

#[test]
fn every_command_succeeds() {
    for lines in pages().iter().map(|page| blocks(page, "sh").concat()).filter(|lines| lines.contains("loopwarden ")) {
        let provider = Provider::start([shell("echo begun >>tracked.txt")]);
        let sandbox = project(&provider);
        run_line(&sandbox, "loopwarden run --task auth --verify false -- claude --allowedTools=Bash -p begin; true");
        for line in lines.lines().filter(|line| line.starts_with("loopwarden ")) {
            run_line(&sandbox, line);
        }
    }
}

#[test]
fn the_first_night_goes_as_the_guide_says() {
    let provider = Provider::start(looping().take(12).chain([
        Turn::Say("I gave up."),
        shell("echo 'refresh_token()' >login.py; git add .; commit 'Refresh the token before the call'"),
        Turn::Say("The token is now refreshed first, and the login test passes."),
        Turn::Say("Should the cache be in memory or in Redis?"),
        shell("echo 'CACHE = {}' >cache.py"),
    ]));
    let sandbox = project(&provider);
    run_line(&sandbox, "claude --allowedTools=Bash -p 'Find the build script'");
    sandbox.write("../state/policy.toml", format!("host.load = 'off'\n{}", blocks(&page(GUIDE), "toml")[0]));
    let session = blocks(&page(GUIDE), "console").concat();
    let printed: String =
        session.lines().filter_map(|line| line.strip_prefix("$ ")).map(|line| run_line(&sandbox, line)).collect();
    assert_has(printed, "1 run delivered");
    assert_eq!(column(&sandbox.json("report")["delivered"], "task"), ["auth", "cache"]);
}
