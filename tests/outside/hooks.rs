//! The real CLIs, headless, with our hooks attached.

use crate::agents::{Cli, sandbox, slow_sandbox, time_to_answer};
use crate::for_each_cli;
use crate::provider::{Provider, Turn, looping, shell};
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::json;
use std::process::Child;
use std::time::Duration;

const RULES: &str = r#"
[scope]
allow = ["src"]
[risk]
commands = ["touch src/forbidden"]
ask = ["touch src/asked*"]
"#;

fn start(sandbox: &Sandbox, command: &str) -> Child {
    sandbox.script(&format!("{command} >../output 2>&1")).spawn().unwrap()
}

fn with_rules(sandbox: &Sandbox) -> &'static str {
    sandbox.write("../rules.toml", RULES);
    "loopwarden run --policy ../rules.toml --"
}

/// Gives the user a hook of their own, which notes each call in `~/own-hook`.
fn add_own_hook(cli: Cli, sandbox: &Sandbox) {
    let home = sandbox.sh("echo ~");
    let line = format!("echo call >>{home}/own-hook");
    let entry = json!([{ "hooks": [{ "type": "command", "command": line }] }]);
    match cli {
        Cli::Claude => {
            sandbox.write("../home/.claude/settings.json", json!({ "hooks": { "PreToolUse": entry } }).to_string());
        }
        Cli::Codex => {
            let hook = json!({ "async": false, "command": line, "timeout": 600, "type": "command" });
            sandbox.write("../hook.json", json!({ "event_name": "pre_tool_use", "hooks": [hook] }).to_string());
            let hash = sandbox.sh("sha256sum <../hook.json | cut -c-64");
            let state =
                format!("hooks.state.'{home}/.codex/config.toml:pre_tool_use:0:0'.trusted_hash = 'sha256:{hash}'");
            let own = format!("hooks.PreToolUse = [{{ hooks = [{{ type = 'command', command = '{line}' }}] }}]");
            sandbox
                .write("../home/.codex/config.toml", [sandbox.sh("cat ~/.codex/config.toml"), own, state].join("\n"));
        }
        Cli::OpenCode => {
            let before = format!("'tool.execute.before': async () => {{ await $`{line}` }}");
            let plugin = format!("export const Own = async ({{ $ }}) => ({{ {before} }})");
            sandbox.write("../home/.config/opencode/plugin/own.js", plugin);
        }
        Cli::Copilot => {
            let hooks = json!({ "version": 1, "hooks": { "preToolUse": [{ "type": "command", "bash": line }] } });
            sandbox.write("../home/.copilot/hooks/own.json", hooks.to_string());
        }
        Cli::Pi => {
            let note = format!("async () => {{ await pi.exec('sh', ['-c', '{line}']) }}");
            sandbox.write(
                "../home/.pi/agent/extensions/own.js",
                format!("export default (pi) => pi.on('tool_call', {note})"),
            );
        }
        Cli::Gemini => {
            let file = "../home/.gemini/settings.json";
            let rest = sandbox.sh("cat ~/.gemini/settings.json").split_off(1);
            sandbox.write(file, format!("{{ // a comment\n\"hooks\": {{ \"BeforeTool\": {entry} }}, {rest}"));
        }
    }
}

for_each_cli!(calls_are_refused_or_held_before_they_run);
fn calls_are_refused_or_held_before_they_run(cli: Cli) {
    let sandbox = slow_sandbox();
    add_own_hook(cli, &sandbox);
    sandbox.sh("mkdir src; cat ~/.gemini/settings.json >../settings");
    let provider = Provider::start([
        cli.writing(&sandbox.work.join("outside.txt")),
        cli.writing(&sandbox.work.join("src/inside.txt")),
        shell("git clean -fq src"),
        shell("mkdir -p src; touch src/asked-first"),
        shell("touch src/asked-second"),
        shell("echo 'touch src/forbidden' | wc -c"),
        shell("sh -c 'env A=1 touch src/forbidden'"),
    ]);
    let command = cli.headless(with_rules(&sandbox), &provider).replace("Tools=Bash", "Tools=Bash,Write");
    let mut run = start(&sandbox, &command);
    let (first, _) = sandbox.request("asked-first");
    assert_has(provider.conversation(), "the file outside.txt is outside scope.allow");
    // After 30 s Codex lets its model go on, and the scripted model does not wait for the call.
    std::thread::sleep(if cli == Cli::Codex {
        time_to_answer().min(Duration::from_secs(15))
    } else {
        time_to_answer()
    });
    assert_eq!(sandbox.sh("git status --porcelain"), "");
    sandbox.sh(&format!("loopwarden approve {first}"));
    sandbox.sh(&format!("loopwarden reject {} 'one is enough'", sandbox.request("asked-second").0));
    finish(&mut run);

    assert_eq!(sandbox.sh("git status --porcelain -uall"), "?? src/asked-first");
    assert_has(provider.conversation(), "one is enough");
    assert_has(provider.conversation(), "is in risk.commands");
    let report = sandbox.report();
    assert_eq!((&report["outcome"], &report["hooks"]["is_attached"]), (&json!("handed_over"), &json!(true)));
    assert!(report["cause"]["summary"].as_str().unwrap().starts_with("a call was refused before it ran"), "{report:#}");
    let files = |commit: &serde_json::Value| sandbox.sh(&format!("git ls-tree -r --name-only {commit}"));
    assert_has(column(&report["checkpoints"], "commit").iter().map(files).collect::<String>(), "src/inside.txt");
    assert!(sandbox.read("../home/own-hook").lines().count() >= 4);
    sandbox.sh("cmp ~/.gemini/settings.json ../settings");

    provider.add([shell("touch src/forbidden")]);
    sandbox.sh(&format!("MODEL_URL={} loopwarden retry last", provider.url));
    let again =
        sandbox.report_when("a refusal in the retry", |run| run["id"] != report["id"] && run["state"] == "needs_human");
    assert_eq!(again["agents"][0]["conversation"], report["agents"][0]["conversation"]);
    assert_has(&again["hooks"]["refused"], "is in risk.commands");
}

for_each_cli!(a_sub_agents_command_is_refused: claude codex opencode gemini copilot);
fn a_sub_agents_command_is_refused(cli: Cli) {
    let sandbox = sandbox();
    let forbidden = Turn::Delegated(Box::new(shell("mkdir src; touch src/forbidden")));
    // Claude Code's and Codex's sub-agents run beside their parents, which must wait for them.
    let waits = matches!(cli, Cli::Claude | Cli::Codex)
        .then(|| shell("until loopwarden show last | grep -q ^refused; do sleep 0.1; done"));
    let provider = Provider::start([cli.delegation(), forbidden].into_iter().chain(waits));
    finish(&mut start(&sandbox, &cli.headless(with_rules(&sandbox), &provider)));
    assert_has(&sandbox.report()["hooks"]["refused"][0], "`touch src/forbidden` is in risk.commands");
    assert!(!sandbox.work.join("src").exists());
}

for_each_cli!(a_repeating_agent_gets_one_hint);
fn a_repeating_agent_gets_one_hint(cli: Cli) {
    let sandbox = sandbox();
    let provider = Provider::start(looping().take(8).chain([shell("seq 6000 6005")]));
    let wrapper = r#"loopwarden run --set stall.hint=3 --set 'risk.commands=["halt"]' --"#;
    sandbox.sh(&cli.headless(wrapper, &provider));
    assert_eq!(provider.conversation().matches("brought nothing new").count(), 1);
    assert_has(sandbox.sh("loopwarden report"), "new evidence followed 1 of 1 hint (100%)");
}

for_each_cli!(promise_a_killed_hook_or_a_hung_keeper_stops_no_agent);
fn promise_a_killed_hook_or_a_hung_keeper_stops_no_agent(cli: Cli) {
    let sandbox = sandbox();
    let provider = Provider::start([shell("mkdir src; touch src/asked; until test -e ../go; do sleep 0.1; done")]);
    // While the start is traced, a stopped keeper stops the agent too.
    let wrapper = with_rules(&sandbox).replace(" run ", " run --set trace.mode=off ");
    let mut run = start(&sandbox, &cli.headless(&wrapper, &provider));
    sandbox.request("src/asked");
    let is_hook =
        |process: &&loopwarden_probes::processes::Entry| process.arguments().get(1).is_some_and(|word| word == "hook");
    signal(sandbox.processes().iter().find(is_hook).unwrap().id.pid, Signal::SIGKILL);
    eventually("the call", || sandbox.work.join("src/asked").exists().then_some(()));

    let keeper = number(&sandbox.report()["pids"]["keeper"]);
    freeze(keeper);
    provider.add([shell("touch src/unhindered")]);
    sandbox.write("../go", "");
    eventually("the next call", || sandbox.work.join("src/unhindered").exists().then_some(()));
    signal(keeper, Signal::SIGCONT);
    finish(&mut run);
    assert_has(&sandbox.report()["cause"]["summary"], "is in risk.ask, and no hook was there to hold it");
}

for_each_cli!(with_hooks_turned_off_in_the_agent_rules_are_checked_afterwards: claude codex opencode gemini);
fn with_hooks_turned_off_in_the_agent_rules_are_checked_afterwards(cli: Cli) {
    let mut sandbox = sandbox();
    match cli {
        Cli::Claude => sandbox.write("../home/.claude/settings.json", r#"{"disableAllHooks":true}"#),
        Cli::Codex => drop(sandbox.sh(r"printf '\nfeatures.hooks = false' >>~/.codex/config.toml")),
        Cli::OpenCode => sandbox.set("OPENCODE_PURE", "1"),
        Cli::Gemini => drop(sandbox.sh(r#"sed -i 's/^{/{"hooksConfig":{"enabled":false},/' ~/.gemini/settings.json"#)),
        Cli::Copilot | Cli::Pi => unreachable!("no setting turns off a hook that the command line names"),
    }
    let provider = Provider::start([shell("mkdir src; touch src/forbidden")]);
    finish(&mut start(&sandbox, &cli.headless(with_rules(&sandbox), &provider)));
    let shown = sandbox.sh("loopwarden show last");
    assert_has(&shown, "rules are checked only afterwards");
    assert_has(&shown, "`touch src/forbidden` is in risk.commands");
}

#[test]
fn claude_is_hooked_beside_the_users_settings_and_in_bypass_mode() {
    let (sandbox, provider) = (sandbox(), Provider::start([shell("mkdir src; touch src/forbidden")]));
    let command =
        Cli::Claude.headless(with_rules(&sandbox), &provider).replace("mode default", "mode bypassPermissions");
    finish(&mut start(&sandbox, &format!("IS_SANDBOX=1 {command} --settings '{{}}'")));
    assert_has(provider.conversation(), "is in risk.commands");
    assert!(!sandbox.work.join("src").exists());
}
