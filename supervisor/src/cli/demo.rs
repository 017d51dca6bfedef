//! `demo`: the real commands on a scripted agent, in a scratch repository with a scratch state folder.

use anyhow::{Context, Result, ensure};
use loopwarden_probes::{command, worktree};
use std::fs;
use std::io::{Write, stdout};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

pub fn demo() -> Result<()> {
    let scratch =
        tempfile::Builder::new().prefix("loopwarden-demo-").permissions(PermissionsExt::from_mode(0o700)).tempdir()?;
    let project = scratch.path().join("project");
    fs::create_dir(&project)?;
    fs::write(scratch.path().join("agent.sh"), include_str!("demo_agent.sh"))?;
    let deadline = Instant::now() + Duration::from_secs(30);
    command::output(worktree::git(&project).args(["init", "-q"]), b"", deadline).context("the demo needs git")?;
    let run_step = |caption: &str, arguments: &str| -> Result<ExitStatus> {
        writeln!(stdout(), "\n# {caption}\n$ loopwarden {arguments}")?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments.split(' ')).current_dir(&project).stdin(Stdio::null());
        Ok(command.env("LOOPWARDEN_HOME", scratch.path().join("state")).env_remove("LOOPWARDEN_POLICY").status()?)
    };

    let run = "run --task fix-login --set stall.action=stop --set run.grace=1s -- sh ../agent.sh";
    let status = run_step("A scripted agent writes a file, leaks two processes, and repeats a failing test.", run)?;
    ensure!(status.code() == Some(124), "the looping agent should have been stopped, but the run ended with {status}");
    let shown = run_step("The exit status was 124. One command tells what happened.", "show fix-login")?;
    ensure!(shown.success(), "`show` failed");
    fs::remove_file(project.join("login.py"))?;
    run_step("Its work was never committed, and now login.py has been deleted.", "restore fix-login")?;
    let restored = fs::read_to_string(project.join("login.py")).context("the work was not restored")?;
    writeln!(stdout(), "$ cat login.py\n{restored}\n# Now try it on your own agent: loopwarden run -- claude")?;
    Ok(())
}
