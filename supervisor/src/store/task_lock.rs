//! Allows one live run for each `--task`. The kernel frees the lock however its holders die.

use super::home::{Home, create_private_folder, open_private};
use anyhow::{Result, bail};
use loopwarden_model::RunId;
use std::fs::{File, TryLockError};
use std::io::{self, Write};

pub struct TaskLock(File);

impl TaskLock {
    /// Fails only when another run has the task. A state folder that cannot be written gives no lock.
    pub fn acquire(home: &Home, task: &str, id: &RunId) -> Result<Option<Self>> {
        let path = home.task_file(task, "lock");
        let Ok(mut file) = create_private_folder(&home.tasks()).and_then(|()| open_private(&path)) else {
            return Ok(None);
        };
        match file.try_lock() {
            Ok(()) => {
                let _ = file.set_len(0).and_then(|()| file.write_all(id.as_str().as_bytes()));
                Ok(Some(Self(file)))
            }
            Err(TryLockError::WouldBlock) => {
                let holder = io::read_to_string(file).unwrap_or_default();
                bail!("task `{task}` already has the live run {holder}; wait for it, stop it, or choose another --task")
            }
            Err(TryLockError::Error(_)) => Ok(None),
        }
    }

    /// Checks the last holder's journal, since trying the lock could fail a run that is starting just then.
    pub fn is_taken(home: &Home, task: &str) -> bool {
        let holder = std::fs::read_to_string(home.task_file(task, "lock")).ok().and_then(|id| RunId::parse(&id));
        holder.is_some_and(|id| super::journal::is_held(&home.journal(&id)))
    }

    /// Frees the task for guard and keeper alike, so that it can start again as soon as the run shows as ended.
    pub fn release(&self) {
        let _ = self.0.unlock();
    }
}
