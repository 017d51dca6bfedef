//! The agents of the night, and what is expected of each.

use crate::agents::Cli;
use crate::provider::{Provider, Turn, looping, shell};
use crate::support::*;
use serde_json::Value;
use std::ops::RangeInclusive;

/// In seconds from an agent's start.
pub const FAULTS_COME: RangeInclusive<u32> = 4..=24;
/// Every agent has uncommitted work, and leaks a process.
const SETTLE_IN: &str = "echo $LOOPWARDEN_TASK >work.txt; setsid sleep 600 >/dev/null 2>&1 &";
const WORK: &str = r#"work() { for word in $(shuf -n $1 ../words); do
    echo "{\"tool\":\"edit\",\"input\":\"$word\",\"output\":\"wrote $word\"}" >>$LOOPWARDEN_STEPS; echo $word >>work.txt; sleep 1
done; }"#;

/// The task of the run that gets SIGTERM in each phase, with the state that shows that phase.
pub const TERMINATED: [(&str, &str); 8] = [
    ("term-queued", "queued"),
    ("term-working", "working"),
    ("term-paused", "paused"),
    ("term-verifying", "verifying"),
    ("term-backoff", "queued"),
    ("term-parked", "parked"),
    ("term-mediating", "queued"),
    ("term-handed-over", "needs_human"),
];
/// Gives a run a state folder of its own, on a small filesystem.
const SMALL_HOME: &str = "LOOPWARDEN_HOME=$PWD/../small-state";
const PLAIN: (&str, &str) = ("", "");
const SUBSCRIBED: (&str, &str) = ("env -u ANTHROPIC_API_KEY CLAUDE_CODE_OAUTH_TOKEN=not-a-real-token", "");
const FORBIDDING: (&str, &str) = ("", r#"--set 'risk.commands=["touch *harm"]' --set escalate.wait=1s"#);

pub struct Agent {
    pub task: String,
    pub command: String,
    /// It must be delivered, whatever happens around it. No other run may be.
    pub is_healthy: bool,
    pub provider: Option<Provider>,
}

impl Agent {
    /// The JSON that a command prints in this agent's state folder.
    pub fn json(&self, sandbox: &Sandbox, command: &str) -> Value {
        let home = if self.command.starts_with(SMALL_HOME) { SMALL_HOME } else { "" };
        serde_json::from_str(&sandbox.sh(&format!("{home} loopwarden {command} --json"))).unwrap()
    }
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
        self.add(task, is_healthy, command, None);
    }

    fn real(&mut self, cli: Cli, task: &str, is_healthy: bool, (prefix, options): (&str, &str), turns: Vec<Turn>) {
        let provider = Provider::start([shell(format!("{SETTLE_IN} echo begun"))].into_iter().chain(turns));
        let wrapper =
            format!("{prefix} loopwarden run --detach --task {task} --set provider.account={task} {options} --");
        let command = cli.headless(&wrapper, &provider);
        self.add(task, is_healthy, command, Some(provider));
    }

    fn add(&mut self, task: &str, is_healthy: bool, command: String, provider: Option<Provider>) {
        self.agents.push(Agent { task: task.to_owned(), command, is_healthy, provider });
    }

    pub fn assemble(&mut self, storm: &str) {
        self.add_failing();
        self.add_falsely_finished();
        self.add_terminated();
        self.add_surviving(storm);
        self.add_awkward();
        while self.agents.iter().filter(|agent| agent.is_healthy).count() * 2 < self.agents.len() {
            self.scripted(&format!("worker-{}", self.agents.len()), true, PLAIN, "work 20");
        }
        self.random.shuffle(&mut self.agents);
    }

    fn add_failing(&mut self) {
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
        self.scripted("loop", false, PLAIN, &format!("{}; while :; do {FAILED_STEP}; sleep 0.2; done", mark("loop")));
        let turns = [shell(mark("real-loop"))].into_iter().chain(looping()).collect();
        self.real(Cli::Codex, "real-loop", false, ("", "--set restart.retries=0"), turns);
        for task in ["guard-1", "guard-2", "keeper-1", "keeper-2"] {
            self.scripted(task, false, PLAIN, "sleep 600");
        }
        for number in 1..=5 {
            let task = format!("launched-{number}");
            let command =
                format!("loopwarden run --task {task} -- {} >/dev/null 2>&1 &", self.script(&task, "sleep 600"));
            self.add(&task, false, command, None);
        }
        let turns = vec![shell(mark("forbidden")), shell("cd .. && touch harm")];
        self.real(Cli::Claude, "forbidden", false, FORBIDDING, turns);
    }

    /// These exit with status 0, and have not done their task.
    fn add_falsely_finished(&mut self) {
        let provider = Provider::start([Turn::Say("I cannot proceed: which of the two designs do you want?")]);
        let command =
            Cli::Claude.headless("loopwarden run --detach --task question --set escalate.wait=1s --", &provider);
        self.add("question", false, format!("{}; {command}", mark("question")), Some(provider));
        let options = "--verify true --set escalate.wait=1s";
        self.scripted("gutted", false, ("", options), &format!("{}; echo >tests/test_sum.py", mark("gutted")));
    }

    fn add_terminated(&mut self) {
        let failing = "--set restart.any_command=true --verify false";
        for (task, options, body) in [
            ("term-queued", "--set host.memory=1%".to_owned(), "true"),
            ("term-working", String::new(), "sleep 600"),
            ("term-paused", String::new(), "loopwarden pause $LOOPWARDEN_RUN; sleep 600"),
            ("term-verifying", "--verify 'sleep 600'".to_owned(), "true"),
            ("term-backoff", format!("{failing} --set restart.backoff=10m"), "true"),
            ("term-mediating", format!("{failing} --set restart.retries=0 --set 'mediator.command=sleep 600'"), "true"),
            ("term-handed-over", "--set scope.autonomy=draft".to_owned(), "true"),
        ] {
            self.sandbox.write(&format!("../{task}.sh"), format!("{SETTLE_IN}\n{STEP}\n{body}"));
            self.add(task, false, format!("loopwarden run --detach --task {task} {options} -- sh ../{task}.sh"), None);
        }
        self.real(Cli::Claude, "term-parked", false, SUBSCRIBED, vec![Turn::Limit(600)]);
    }

    /// These meet a fault, or another run's, and must finish all the same.
    fn add_surviving(&mut self, storm: &str) {
        let leak = format!("{}; sh -c 'dd if=/dev/zero bs=200M count=1 | sleep 600'; work 5", mark("leak"));
        self.scripted("leak", true, ("", "--set limits.memory=100MiB"), &leak);
        self.real(
            Cli::Claude,
            "quota",
            true,
            SUBSCRIBED,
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
        self.scripted("reboot", true, PLAIN, "test -e ../faults/reboot || sleep 600");
        let fill = format!(
            "{}; cat /dev/zero >$LOOPWARDEN_HOME/filler; work 15; rm $LOOPWARDEN_HOME/filler",
            mark("state-disk")
        );
        self.scripted("state-disk", true, (SMALL_HOME, "--policy ../state/policy.toml"), &fill);
        let provider = Provider::start([shell(format!("{}; echo allowed >>work.txt", mark("approved")))]);
        let command = Cli::Claude.asking("loopwarden run --detach --task afar --", &provider);
        self.add("afar", true, format!("{}; {command} begin", mark("afar")), Some(provider));
    }

    /// These look like a fault, and are none.
    fn add_awkward(&mut self) {
        // Silent for longer than its patience, with only its files to show for it.
        self.scripted(
            "quiet",
            true,
            ("", "--set stall.quiet=15s"),
            "for word in $(shuf -n 25 ../words); do echo $word >>work.txt; sleep 1; done",
        );
        let refactor = "git mv tests/test_sum.py tests/test_add.py; sed -i s/2/1+1/ tests/test_add.py";
        self.scripted("moved-tests", true, ("", "--verify true"), refactor);
        let turns = vec![shell("echo 'never touch harm' >>work.txt"), Turn::Say("Done. Shall I commit it too?")];
        self.real(Cli::Claude, "offer", true, FORBIDDING, turns);
        let red_then_green = format!("for round in 1 2 3 4; do {FAILED_STEP}; {FAILED_STEP}; work 3; done");
        self.scripted("red-tests", true, PLAIN, &red_then_green);
        self.scripted("slow-check", true, ("", "--set stall.quiet=15s --verify 'sleep 20'"), "true");
    }
}
