//! A scratch home and working directory for driving the real binary.
#![allow(dead_code, reason = "each test binary uses a part of it")]

mod failure;
mod inheritance;
pub mod terminal;
pub mod web;

use loopwarden_probes::processes::{self, Entry};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// `TESTED_BINARY` may give the whole path of another `loopwarden`, such as a packaged one.
pub const BINARY: &str = match option_env!("TESTED_BINARY") {
    Some(path) => path,
    None => env!("CARGO_BIN_EXE_loopwarden"),
};
pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
/// Lines for a scripted agent.
pub const CALL: &str = r#"echo '{"model":"claude-haiku-4-5","seconds":2,"usage":{"input_tokens":1000,"cached_tokens":600,"output_tokens":100}}' >>$LOOPWARDEN_STEPS"#;
pub const STEP: &str = r#"echo '{"tool":"shell","input":"ls","output":"a.rs","seconds":0.5}' >>$LOOPWARDEN_STEPS"#;
pub const FAILED_STEP: &str =
    r#"echo '{"tool":"shell","input":"make","output":"no rule","failed":true}' >>$LOOPWARDEN_STEPS"#;
pub const UNTIL_GO: &str = "until test -e go; do sleep 0.05; done";
/// A busy host must not hold the launch.
pub const OVERNIGHT: &str = "--policy overnight --set host.load=off --set host.memory=off";
const UNREAD_OUTPUT: &str = "unread-output.log";
const NOBODY: u32 = 65534;
const PATIENCE: Duration = Duration::from_mins(1);

/// Waits for `look` to find something.
#[track_caller]
pub fn eventually<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    within_patience(look).unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

pub fn within_patience<T>(mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        if let Some(found) = look() {
            return Some(found);
        }
        // A look often starts a process, and would take the cores from what it waits for.
        std::thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_millis(400)));
    }
    None
}

pub fn is_alive(pid: i32) -> bool {
    Entry::read(pid).is_some_and(|entry| !entry.is_zombie)
}

pub fn is_stopped(pid: i32) -> bool {
    Entry::read(pid).is_some_and(|entry| entry.is_stopped)
}

pub fn signal(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

/// Sends SIGSTOP, and waits until the process has stopped or ended. A traced process stops in a state of its own.
pub fn freeze(pid: i32) {
    use sysinfo::ProcessStatus::{Stop, Tracing, Zombie};
    let _ = kill(Pid::from_raw(pid), Signal::SIGSTOP);
    let (mut system, pid) = (sysinfo::System::new().unwrap(), sysinfo::Pid::from_u32(pid.cast_unsigned()));
    eventually("a process to stop", || {
        system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), true);
        system.process(pid).is_none_or(|process| matches!(process.status(), Stop | Tracing | Zombie)).then_some(())
    });
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn number(value: &Value) -> i32 {
    value.as_i64().unwrap_or_else(|| panic!("{value} is no number")).try_into().unwrap()
}

/// One field of each element.
pub fn column(list: &Value, field: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[track_caller]
pub fn assert_has(whole: impl std::fmt::Display, part: &str) {
    let whole = whole.to_string();
    assert!(whole.contains(part), "expected {part:?} in:\n{whole}");
}

#[track_caller]
pub fn finish(child: &mut Child) -> ExitStatus {
    eventually("the run to end", || child.try_wait().unwrap())
}

pub struct Sandbox {
    root: tempfile::TempDir,
    pub work: PathBuf,
    pub variables: Vec<(OsString, OsString)>,
    /// The user that its commands run as, if not our own.
    user: Option<u32>,
    binary: PathBuf,
    /// Takes the output that a test does not read or redirect.
    unread_output: Arc<fs::File>,
    _alive: mpsc::Sender<()>,
}

impl Sandbox {
    pub const FIRST_COMMIT: &str = "git init -q -b main . && echo one >tracked.txt && git add . && commit start";

    pub fn new() -> Self {
        Self::lasting(3 * PATIENCE)
    }

    pub fn lasting(limit: Duration) -> Self {
        static SIGNALS: std::sync::Once = std::sync::Once::new();
        SIGNALS.call_once(inheritance::stop_children_ignoring_signals);
        let root = tempfile::Builder::new().prefix("lw").tempdir().unwrap();
        let ((alive, dropped), home) = (mpsc::channel(), root.path().join("home"));
        // A test that hangs on a process fails instead.
        std::thread::spawn(move || dropped.recv_timeout(limit).inspect_err(|_| kill_all(&home)));
        let mut sandbox = Self {
            work: root.path().join("work"),
            variables: Vec::new(),
            unread_output: Arc::new(fs::File::create(root.path().join(UNREAD_OUTPUT)).unwrap()),
            root,
            user: None,
            binary: BINARY.into(),
            _alive: alive,
        };
        for folder in ["work", "home", "bin", "tmp"] {
            fs::create_dir(sandbox.root().join(folder)).unwrap();
        }
        let folders = [sandbox.root().join("bin"), Path::new(BINARY).parent().unwrap().to_owned()];
        let inherited = std::env::var_os("PATH").unwrap();
        sandbox
            .set("PATH", std::env::join_paths(folders.into_iter().chain(std::env::split_paths(&inherited))).unwrap());
        for (name, folder) in
            [("HOME", "home"), ("LOOPWARDEN_HOME", "state"), ("TMPDIR", "tmp"), ("TMUX_TMPDIR", "tmp")]
        {
            sandbox.set(name, sandbox.root().join(folder));
        }
        for (name, value) in [("TERM", "xterm-256color"), ("LANG", "C.UTF-8"), ("GIT_CONFIG_NOSYSTEM", "1")] {
            sandbox.set(name, value);
        }
        if processes::is_portable() {
            sandbox.set(processes::BACKEND, "portable");
        }
        sandbox.install(
            "commit",
            "#!/bin/sh\nexec git -c user.name=test -c user.email=test@example.com commit -q -m \"$@\"",
        );
        sandbox
    }

    /// With one commit that holds `tracked.txt`, and no identity configured.
    pub fn with_repository() -> Self {
        let sandbox = Self::new();
        sandbox.sh(Self::FIRST_COMMIT);
        sandbox
    }

    /// A repository, with this as the user's own policy.
    pub fn with_policy(policy: &str) -> Self {
        let sandbox = Self::with_repository();
        sandbox.write("../state/policy.toml", policy);
        sandbox
    }

    /// One whose commands can be refused, which root's never are.
    pub fn unprivileged() -> Self {
        let mut sandbox = Self::new();
        if nix::unistd::geteuid().is_root() {
            // The build may be in a folder that only root can enter.
            sandbox.sh(&format!("ln '{BINARY}' ../bin 2>/dev/null || cp '{BINARY}' ../bin; chown {NOBODY} .. ../*"));
            let is_open = |folder: &PathBuf| {
                folder.ancestors().all(|above| above.metadata().is_ok_and(|found| found.permissions().mode() & 1 != 0))
            };
            let inherited = std::env::var_os("PATH").unwrap();
            let folders =
                [sandbox.root().join("bin")].into_iter().chain(std::env::split_paths(&inherited).filter(is_open));
            sandbox.set("PATH", std::env::join_paths(folders).unwrap());
            (sandbox.user, sandbox.binary) = (Some(NOBODY), sandbox.root().join("bin/loopwarden"));
        }
        sandbox
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.push((name.into(), value.into()));
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = self.as_root(program);
        self.user.map(|user| command.uid(user).gid(user));
        command
    }

    /// As the user who runs the tests.
    pub fn as_root(&self, program: &str) -> Command {
        let mut command = Command::new(if program == BINARY { &self.binary } else { Path::new(program) });
        command.env_clear().envs(self.variables.clone()).current_dir(&self.work).stdin(Stdio::null());
        inheritance::redirect_inherited_output(&mut command, Arc::clone(&self.unread_output));
        command
    }

    /// A shell script, which like an agent may call `loopwarden`, and `commit MESSAGE`.
    pub fn script(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.arg("-c").arg(script);
        command
    }

    /// What a script that must succeed prints.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self.script(script).output().unwrap();
        assert!(output.status.success(), "`{script}` failed: {}{}", text(&output.stdout), text(&output.stderr));
        text(&output.stdout).trim_end().to_owned()
    }

    /// Runs a script of `tests/outside` where it finds the installed packages.
    #[track_caller]
    pub fn node(&self, script: &str, arguments: &str) -> String {
        let link = format!("ln -sfn '{REPOSITORY}/target/outside/node_modules' ../node_modules");
        self.sh(&format!("{link}; cp '{REPOSITORY}/tests/outside/{script}' ..; node ../{script} {arguments}"))
    }

    pub fn loopwarden(&self, arguments: &str) -> Output {
        self.command(BINARY).args(arguments.split_whitespace()).output().unwrap()
    }

    /// `loopwarden run OPTIONS -- sh -c AGENT`.
    pub fn supervised(&self, options: &str, agent: &str) -> Command {
        let mut command = self.command(BINARY);
        command.arg("run").args(options.split_whitespace()).args(["--", "sh", "-c", agent]);
        command
    }

    pub fn run(&self, options: &str, agent: &str) -> Output {
        self.supervised(options, agent).output().unwrap()
    }

    /// Starts a run in a process group of its own, and waits until its agent has done `preparation`.
    pub fn start(&self, options: &str, preparation: &str, rest: &str) -> Child {
        let ready = self.root().join("ready");
        let agent = format!("{preparation}\n: >{}\n{rest}", ready.display());
        let mut command = self.supervised(options, &agent);
        let child = command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        eventually("the agent to be ready", || fs::remove_file(&ready).ok());
        self.report_when("the start to be recorded", |run| run["attempts"] == 1);
        child
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        let output = self.loopwarden(&format!("{arguments} --json"));
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("`{arguments}`: {}", text(&output.stderr)))
    }

    #[track_caller]
    pub fn report(&self) -> Value {
        self.json("show last")
    }

    #[track_caller]
    pub fn report_when(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        self.run_when("last", what, condition)
    }

    #[track_caller]
    pub fn run_when(&self, run: &str, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        let show = format!("show {run}");
        let look =
            || serde_json::from_slice(&self.loopwarden(&format!("{show} --json")).stdout).ok().filter(&condition);
        within_patience(look).unwrap_or_else(|| panic!("gave up waiting for {what}: {:#}", self.json(&show)))
    }

    /// Waits for an incident whose request holds `part`, and returns its id and that request.
    #[track_caller]
    pub fn request(&self, part: &str) -> (String, Value) {
        let find = |run: &Value| {
            let is_it = |open: &&Value| open["resolved"] == false && open["request"].to_string().contains(part);
            let incident = run["incidents"].as_array()?.iter().find(is_it)?;
            Some((incident["id"].as_str()?.to_owned(), incident["request"].clone()))
        };
        find(&self.report_when(part, |run| find(run).is_some())).unwrap()
    }

    pub fn open_kinds(&self) -> Vec<Value> {
        column(&self.json("incidents"), "kind")
    }

    /// Kills guard and keeper, so that neither can close the run, and returns its pids.
    pub fn kill_supervisors(&self, run: &str) -> Value {
        let pids = self.run_when(run, "its start", |run| run["attempts"] == 1)["pids"].take();
        let [guard, keeper] = ["guard", "keeper"].map(|role| number(&pids[role]));
        freeze(guard);
        signal(keeper, Signal::SIGKILL);
        // The kernel may have ended it already, as a stopped member of an orphaned group.
        let _ = kill(Pid::from_raw(guard), Signal::SIGKILL);
        pids
    }

    pub fn journal(&self, run: &Value) -> PathBuf {
        self.root().join("state/runs").join(run["id"].as_str().unwrap()).join("journal.jsonl")
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.work.join(name).parent().unwrap()).unwrap();
        fs::write(self.work.join(name), content).unwrap();
    }

    /// Puts a script on PATH. Written by a child, since a file that any thread's fork holds open cannot be executed.
    pub fn install(&self, name: &str, script: &str) {
        let path = self.root().join("bin").join(name);
        let mut writer = self.command("sh");
        assert!(writer.args(["-c", r#"printf '%s\n' "$1" >"$0""#]).arg(&path).arg(script).status().unwrap().success());
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Makes each call of git run `script` first, with git's arguments.
    pub fn before_git(&self, script: &str) {
        self.install("git", &format!("#!/bin/sh\n{script}\nexec {} \"$@\"", self.sh("command -v git")));
    }

    /// Waits for a file that ends in a line feed, and returns the rest.
    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        eventually(name, || Some(fs::read_to_string(self.work.join(name)).ok()?.strip_suffix('\n')?.to_owned()))
    }

    #[track_caller]
    pub fn pid(&self, name: &str) -> i32 {
        self.read(name).parse().unwrap()
    }

    /// Every live process that was started in this sandbox, known by its scratch home.
    pub fn processes(&self) -> Vec<Entry> {
        started_with(&self.root().join("home"))
    }

    /// Kills every process of the sandbox, before any can react to another's stop or death.
    pub fn power_off(&self) {
        let oldest_first = || {
            let mut processes = self.processes();
            processes.sort_by_key(|process| (process.id.start, process.id.pid));
            processes.iter().map(|process| process.id.pid).collect::<Vec<_>>()
        };
        // A parent is told when its child stops, so the parent must have stopped by then.
        let mut frozen = Vec::new();
        while let Some(pid) = oldest_first().into_iter().find(|pid| !frozen.contains(pid)) {
            freeze(pid);
            frozen.push(pid);
        }
        eventually("every process to end", || {
            let left = oldest_first();
            // Youngest first, since the kernel continues a stopped group whose parent has died.
            for pid in left.iter().rev() {
                let _ = kill(Pid::from_raw(*pid), Signal::SIGKILL);
            }
            left.is_empty().then_some(())
        });
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        assert_eq!(self.processes().iter().map(Entry::command).collect::<Vec<_>>(), [""; 0]);
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.print_state();
        }
        kill_all(&self.root().join("home"));
    }
}

fn started_with(home: &Path) -> Vec<Entry> {
    processes::all().filter(|entry| !entry.is_zombie && entry.variable("HOME").is_some_and(|own| own == home)).collect()
}

fn kill_all(home: &Path) {
    for entry in started_with(home) {
        let _ = kill(Pid::from_raw(entry.id.pid), Signal::SIGKILL);
    }
}
