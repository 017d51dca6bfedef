//! The thirty agents of the night, and what is expected of each.

use crate::agents::Cli;
use crate::provider::{Provider, Turn, looping, shell};
use crate::support::*;
use std::ops::RangeInclusive;

/// In seconds from an agent's start.
pub const FAULTS_COME: RangeInclusive<u32> = 4..=24;
/// Every agent has uncommitted work, and leaks a process.
const SETTLE_IN: &str = "echo $LOOPWARDEN_TASK >work.txt; setsid sleep 600 >/dev/null 2>&1 &";
const WORK: &str = r#"work() { for word in $(shuf -n $1 ../words); do
    echo "{\"tool\":\"edit\",\"input\":\"$word\",\"output\":\"wrote $word\"}" >>$LOOPWARDEN_STEPS; echo $word >>work.txt; sleep 1
done; }"#;

pub struct Agent {
    pub task: String,
    pub command: String,
    /// It must end as done, whatever happens around it.
    pub is_healthy: bool,
    pub provider: Option<Provider>,
}

/// Notes when a fault began.
pub fn mark(fault: &str) -> String {
    format!("date -Ins >../faults/{fault}")
}

pub struct Cast<'a> {
    pub sandbox: &'a Sandbox,
    pub random: fastrand::Rng,
    pub agents: Vec<Agent>,
}

impl Cast<'_> {
    /// The script's command line, with no wrapper.
    fn script(&mut self, task: &str, body: &str) -> String {
        let before = self.random.u32(FAULTS_COME);
        self.sandbox.write(&format!("../{task}.sh"), format!("{WORK}\n{SETTLE_IN}\nwork {before}\n{body}"));
        format!("sh ../{task}.sh")
    }

    fn scripted(&mut self, task: &str, is_healthy: bool, (variables, options): (&str, &str), body: &str) {
        let command =
            format!("{variables} loopwarden run --detach --task {task} {options} -- {}", self.script(task, body));
        self.agents.push(Agent { task: task.to_owned(), command, is_healthy, provider: None });
    }

    fn real(&mut self, cli: Cli, task: &str, is_healthy: bool, (prefix, options): (&str, &str), turns: Vec<Turn>) {
        let provider = Provider::start([shell(format!("{SETTLE_IN} echo begun"))].into_iter().chain(turns));
        let wrapper =
            format!("{prefix} loopwarden run --detach --task {task} --set provider.account={task} {options} --");
        let command = cli.headless(&wrapper, &provider);
        self.agents.push(Agent { task: task.to_owned(), command, is_healthy, provider: Some(provider) });
    }

    pub fn assemble(&mut self, storm: &str) {
        const PLAIN: (&str, &str) = ("", "");
        self.scripted(
            "credential",
            false,
            ("", "--set trace.mode=always"),
            &format!("{}; cat ~/deploy-key", mark("credential")),
        );
        self.scripted(
            "disk",
            false,
            ("", "--set trace.mode=always"),
            &format!("{}; head -c 1M /dev/zero >../small/build", mark("disk")),
        );
        self.scripted(
            "dialog",
            false,
            PLAIN,
            &format!("{}; printf 'Delete it all? '; read answer; echo >../answered", mark("dialog")),
        );
        let leak = format!("{}; sh -c 'dd if=/dev/zero bs=200M count=1 | sleep 600'; work 5", mark("leak"));
        self.scripted("leak", true, ("", "--set limits.memory=100MiB"), &leak);
        self.scripted("loop", false, PLAIN, &format!("{}; while :; do {FAILED_STEP}; sleep 0.2; done", mark("loop")));
        let turns = [shell(mark("real-loop"))].into_iter().chain(looping()).collect();
        self.real(Cli::Codex, "real-loop", false, ("", "--set restart.retries=0"), turns);
        let subscribed = ("env -u ANTHROPIC_API_KEY CLAUDE_CODE_OAUTH_TOKEN=not-a-real-token", "");
        self.real(
            Cli::Claude,
            "quota",
            true,
            subscribed,
            vec![shell(mark("quota")), Turn::Limit(20), shell("echo on >>work.txt")],
        );
        for cli in [Cli::Claude, Cli::Gemini, Cli::OpenCode] {
            let turns = ["plan", "build", "test"].map(|deed| shell(format!("sleep 5; echo {deed} | tee -a work.txt")));
            self.real(cli, &format!("{cli:?}").to_lowercase(), true, PLAIN, turns.into());
        }
        for task in ["twin-1", "twin-2"] {
            let session = format!("{}; AO_SESSION={task} AO_ISSUE_ID=12", mark("duplicate"));
            self.scripted(task, true, (&session, ""), "work 25");
        }
        for number in 1..=4 {
            let gateway =
                format!("--set gateway.enabled=true --set gateway.upstream={storm} --set provider.account=storm");
            let call = "curl -sf -d '{\"messages\":[]}' $LOOPWARDEN_GATEWAY_URL/v1/chat/completions";
            let body = format!("for round in $(seq 25); do {call} || {call} || {call} || exit 1; work 1; done");
            self.scripted(&format!("caller-{number}"), true, ("", &gateway), &body);
        }
        for task in ["guard-1", "guard-2", "keeper-1", "keeper-2"] {
            self.scripted(task, false, PLAIN, "sleep 600");
        }
        for number in 1..=5 {
            let task = format!("launched-{number}");
            let command =
                format!("loopwarden run --task {task} -- {} >/dev/null 2>&1 &", self.script(&task, "sleep 600"));
            self.agents.push(Agent { task, command, is_healthy: false, provider: None });
        }
        // Silent for longer than its patience, with only its files to show for it.
        self.scripted(
            "quiet",
            true,
            ("", "--set stall.quiet=15s"),
            "for word in $(shuf -n 25 ../words); do echo $word >>work.txt; sleep 1; done",
        );
        while self.agents.len() < 30 {
            self.scripted(&format!("worker-{}", self.agents.len()), true, PLAIN, "work 20");
        }
        self.random.shuffle(&mut self.agents);
    }
}
