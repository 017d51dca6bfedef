//! Makes this process the only daemon of its state folder. The kernel frees the lock however its holder dies.

use crate::ipc::daemon::{self, FromDaemon, LOG, SOCKET, ToDaemon};
use crate::os::platform::{self, by_short_path};
use crate::store::home::{Home, create_private_folder, open_private};
use anyhow::{Context, Result, bail};
use std::fs::File;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LOG_BYTES: u64 = 1 << 20;

/// Drops the session, descriptors and signal mask inherited from the run that started the daemon.
pub fn detach_from_run(home: &Home) -> Result<()> {
    platform::name_as_background();
    let _ = nix::unistd::setsid();
    crate::os::close_inherited_descriptors();
    nix::sys::signal::SigSet::empty().thread_set_mask()?;
    let log = open_private(&home.state.join(LOG))?;
    if log.metadata()?.len() > MAX_LOG_BYTES {
        log.set_len(0)?;
    }
    Ok(())
}

/// An on-demand daemon gets `None` if another daemon is running. `serve` replaces an on-demand daemon.
pub fn acquire(home: &Home, is_on_demand: bool) -> Result<Option<(File, UnixListener)>> {
    let opened = create_private_folder(&home.state).and_then(|()| open_private(&home.daemon_lock()));
    let lock_file = opened.with_context(|| format!("cannot write to {}", home.state.display()))?;
    let began = Instant::now();
    while lock_file.try_lock().is_err() {
        if is_on_demand {
            return Ok(None);
        }
        match daemon::ask(home, &ToDaemon::Shutdown) {
            Ok((_, FromDaemon::Refused(why))) => bail!(why),
            _ if began.elapsed() > TAKEOVER_TIMEOUT => {
                bail!("another daemon holds {}, and does not answer", home.daemon_lock().display())
            }
            _ => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    for stale in [home.state.join(SOCKET), home.daemon_address()] {
        let _ = std::fs::remove_file(stale);
    }
    let socket = by_short_path(&home.state, SOCKET, UnixListener::bind).context("cannot open the daemon's socket")?;
    socket.set_nonblocking(true)?;
    Ok(Some((lock_file, socket)))
}
