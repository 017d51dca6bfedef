//! Finds processes that wait for someone to type.

use crate::processes::{Entry, SystemCall, Tree, is_portable, is_terminal};
use crate::screen::Screen;
use loopwarden_model::Activity;
use std::fs;
use std::time::Duration;

/// These programs wait for keys in a way that looks like any other sleep, so they are recognised by name.
const PAGERS_AND_EDITORS: &str = "less more most pager vi vim vim.basic vim.tiny nvim nano pico emacs editor micro hx";
const PASSWORD_PROMPTS: &str = "pinentry-curses pinentry-tty";
const SCRIPT_FLAGS: &str = "--batch -batch --headless --script -es -Es";
/// A younger process may be blocked only for a moment.
const MIN_AGE: Duration = Duration::from_secs(1);

/// The descriptors that the process's threads are blocked reading.
fn blocked_reads(process: &Entry) -> Vec<i32> {
    let read = |call| if let Some(SystemCall::Read { descriptor }) = call { Some(descriptor) } else { None };
    process.system_calls().filter_map(read).collect()
}

pub fn reads_terminal(process: &Entry) -> bool {
    blocked_reads(process)
        .into_iter()
        .filter_map(|number| process.descriptor(number))
        .any(|device| is_terminal(&device))
}

/// The first process that waits for input at its terminal. The portable back end has only the screen to go by.
pub fn find_prompting<'a>(processes: &[&'a Entry], screen: Option<&Screen>) -> Option<&'a Entry> {
    let seems_to_ask = is_portable() && screen.is_some_and(Screen::seems_to_ask);
    processes.iter().copied().find(|process| seems_to_ask || process.has_terminal && reads_terminal(process))
}

/// Whether the process waits for standard input, in a read or in an event loop.
pub fn reads_stdin(process: &Entry) -> bool {
    let watches_stdin = |number: i32| {
        let watched = process
            .detail(&format!("fdinfo/{number}"))
            .and_then(|file| fs::read_to_string(file).ok())
            .unwrap_or_default();
        watched.lines().any(|line| line.split_whitespace().take(2).eq(["tfd:", "0"]))
    };
    let mut event_loops = process.descriptors().filter(|(_, target)| target.as_os_str() == "anon_inode:[eventpoll]");
    blocked_reads(process).contains(&0) || event_loops.any(|(number, _)| watches_stdin(number))
}

pub fn is_pager_or_editor(process: &Entry) -> bool {
    let is_named = [PAGERS_AND_EDITORS, PASSWORD_PROMPTS]
        .iter()
        .flat_map(|names| names.split(' '))
        .any(|name| process.name == name);
    // A pager with no terminal only copies, and waits for whatever feeds it.
    let only_copies =
        || process.screen_device().is_none() && matches!(&*process.name, "less" | "more" | "most" | "pager");
    let is_scripted = || process.arguments().iter().any(|word| SCRIPT_FLAGS.split(' ').any(|flag| word == flag));
    // The name is not enough: the process must really be that program, and have a keyboard to wait for.
    let is_script = || process.arguments().first().is_none_or(|first| process.program() != *first);
    let has_keyboard = || {
        process.descriptors().any(|(_, device)| is_terminal(&device))
            || process.name.contains("vi")
            || blocked_reads(process).contains(&0)
    };
    is_named && !is_script() && !only_copies() && !is_scripted() && has_keyboard()
}

/// A process that computes, or runs another, is at work, even if one of its threads reads the keyboard.
fn is_at_work(process: &Entry, tree: &Tree) -> bool {
    (process.cpu + process.children_cpu) * 10 >= process.age()
        || process.system_calls().any(|call| call == Some(SystemCall::Running))
        || tree.entries.iter().any(|child| child.parent == process.id.pid)
}

/// The youngest of these processes that `is_waiting` and idle.
pub fn find_blocked<'a>(
    processes: impl DoubleEndedIterator<Item = &'a Entry>,
    tree: &Tree,
    is_waiting: impl Fn(&Entry) -> bool,
) -> Option<Activity> {
    let process =
        processes.rev().find(|process| process.age() > MIN_AGE && is_waiting(process) && !is_at_work(process, tree))?;
    Some(Activity::Blocked { command: process.command(), process: process.id })
}
