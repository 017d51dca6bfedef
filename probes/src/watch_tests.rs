//! Makes probes panic beside a real process, and checks that the other probes go on.

use crate::processes::{Entry, Tree};
use crate::resources::ReadingSettings;
use crate::screen::OwnTerminal;
use crate::steps::Call;
use crate::watch::{Sample, Setup, Source, Watch, Workspace};
use crate::wire::Exchange;
use loopwarden_model::{Evidence, ModelCall, Observation};
use std::fs::{self, File};
use std::io::Read;
use std::process::{Child, Command, Stdio};

/// A script that waits for ever, with its output on a terminal.
pub struct Script {
    folder: tempfile::TempDir,
    child: Child,
    terminal: nix::pty::OpenptyResult,
}

impl Script {
    pub fn start(name: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let terminal = nix::pty::openpty(None, None).unwrap();
        fs::create_dir(folder.path().join("work")).unwrap();
        // No redirection here, since the shell would point its stdout away from the terminal meanwhile.
        fs::write(folder.path().join(name), "echo; read line").unwrap();
        let mut shell = Command::new("/bin/sh");
        shell.arg(name).env_clear().env("HOME", folder.path()).current_dir(folder.path());
        shell.stdin(Stdio::piped()).stdout(terminal.slave.try_clone().unwrap());
        let child = shell.spawn().unwrap();
        File::from(terminal.master.try_clone().unwrap()).read_exact(&mut [0]).unwrap();
        Self { folder, child, terminal }
    }

    pub fn tree(&self) -> Tree {
        Tree { entries: vec![Entry::read(self.child.id().cast_signed()).unwrap()], in_flux: false }
    }

    fn setup(&self) -> Setup {
        Setup {
            acp: crate::agents::acp::Tap::default(),
            command: self.tree().entries[0].id,
            started: jiff::Timestamp::now(),
            workspace: Workspace::new(&self.folder.path().join("work"), Vec::new(), None, 0),
            steps_file: Some(self.folder.path().join("steps")),
            parents_steps_file: None,
            output: Vec::new(),
            is_output_whole: true,
            terminal: None,
            shortest_patience: None,
            is_remembered: false,
            reading_settings: ReadingSettings::default(),
            relayed: None,
            command_rules: crate::agents::CommandRules::default(),
            request_ids: crate::agents::dialogs::RequestIds::default(),
        }
    }

    fn broken_terminal(&self) -> OwnTerminal {
        OwnTerminal {
            device: nix::unistd::ttyname(&self.terminal.slave).unwrap(),
            read: Box::new(|| panic!("the screen says hunter22")),
            keyboard: File::from(self.terminal.master.try_clone().unwrap()),
        }
    }

    fn write(&self, name: &str, content: &str) {
        fs::write(self.folder.path().join(name), content).unwrap();
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

/// For whom `subject` is reported as missed: an agent's name, or `run`.
pub fn missed(observations: &[Observation], subject: &str) -> Vec<String> {
    let name = |observation: &Observation| {
        let Observation::ReadingMissed { agent, reason } = observation else { return None };
        assert!(!reason.contains("hunter22") && reason.contains(".rs:"), "{reason}");
        reason.contains(subject).then(|| agent.as_ref().map_or("run".to_owned(), ToString::to_string))
    };
    observations.iter().filter_map(name).collect()
}

fn count_steps_and_calls(observations: &[Observation]) -> usize {
    observations
        .iter()
        .filter(|one| matches!(one, Observation::StepTaken { .. } | Observation::TokensUsed { .. }))
        .count()
}

fn call(input: &str) -> Exchange {
    let steps = vec![Call { input: input.to_owned(), ..Call::default() }];
    Exchange { steps, usage: Some(Ok(ModelCall::default())), ..Exchange::default() }
}

#[test]
fn a_screen_that_panics_leaves_steps_output_and_files_readable() {
    let script = Script::start("script");
    let output = Sample::default();
    let terminal = Some(script.broken_terminal());
    let mut watch =
        Watch::new(Setup { terminal, output: vec![Source::Relayed(output.clone())], ..script.setup() }).from_outside();
    assert_eq!(missed(&watch.look(false), "the screen"), ["run"]);

    output.push(b"built\n");
    script.write("work/new.txt", "work");
    script.write("steps", "{\"tool\":\"shell\",\"input\":\"ls\"}\n");
    let observations = watch.look(true);
    assert_eq!(count_steps_and_calls(&observations), 1);
    for wanted in [Evidence::Output, Evidence::Files] {
        let is_wanted =
            |one: &Observation| matches!(one, Observation::EvidenceSeen { evidence, .. } if *evidence == wanted);
        assert!(observations.iter().any(is_wanted), "{wanted}");
    }
    let (output, screen) = watch.last_output();
    assert_eq!((&*output.all, screen), ("built\n", Vec::new()));
}

#[test]
fn a_probe_that_keeps_panicking_is_reported_for_every_agent_on_thorough_looks_only() {
    let script = Script::start("claude");
    let mut watch = Watch::new(Setup { terminal: Some(script.broken_terminal()), ..script.setup() }).from_outside();
    assert_eq!(missed(&watch.take_exchange(call("ls")), "the screen"), ["run", "claude"]);
    for _ in 0..3 {
        assert!((0..5).all(|_| missed(&watch.look(false), "").is_empty()));
        assert_eq!(missed(&watch.look(true), "the screen"), ["run", "claude"]);
    }
    assert!(watch.send(None, "go on").is_err());
}

#[test]
fn a_risk_check_that_panics_loses_no_step_and_no_usage() {
    let script = Script::start("script");
    let is_listed = Box::new(|line: &str| if line == "boom" { panic!("hunter22") } else { line == "rm -r" });
    let forbidden = Some(crate::shell::CommandMatcher::new(is_listed, false, None));
    let command_rules = crate::agents::CommandRules { forbidden, to_ask: None };
    let mut watch = Watch::new(Setup { command_rules, ..script.setup() }).from_outside();
    let observations = watch.take_exchange(call("boom"));
    assert_eq!(missed(&observations, "risk.commands"), ["run"]);
    assert_eq!(count_steps_and_calls(&observations), 2);

    script.write("steps", "{\"tool\":\"shell\",\"input\":\"boom\"}\n{\"tool\":\"shell\",\"input\":\"rm -r\"}\n");
    let observations = watch.look(true);
    assert_eq!(missed(&observations, "risk.commands"), ["run"]);
    assert_eq!(count_steps_and_calls(&observations), 2);
    assert_eq!(format!("{observations:?}").matches("rm -r").count(), 2, "once as a step and once as a breach");
    assert!(missed(&watch.look(true), "").is_empty(), "it has not panicked again");
}
