//! Orders runs by their start, even if the clock steps back between them.

use super::home::{Home, create_private_folder};
use jiff::Timestamp;
use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::{Duration, Instant};

/// The lock is held for microseconds, unless its holder has been stopped.
const LOCK_TIMEOUT: Duration = Duration::from_millis(20);

/// `now` in microseconds, or one more than the last run's number if that is higher.
pub fn next(home: &Home, now: Timestamp) -> io::Result<i64> {
    create_private_folder(&home.state)?;
    let path = home.state.join("last-start");
    let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
    let began = Instant::now();
    while file.try_lock().is_err() && began.elapsed() < LOCK_TIMEOUT {
        std::thread::sleep(Duration::from_micros(200));
    }
    let stored = Timestamp::from_microsecond(io::read_to_string(&file).unwrap_or_default().parse().unwrap_or(i64::MAX));
    // An older release keeps no number, but its last run changed the folder of runs.
    let last = stored.ok().or_else(|| home.state.join("runs").metadata().ok()?.modified().ok()?.try_into().ok());
    let order = now.as_microsecond().max(last.map_or(0, |last| last.as_microsecond() + 1));
    let text = format!("{order:020}");
    file.write_all_at(text.as_bytes(), 0)?;
    file.set_len(text.len() as u64)?;
    Ok(order)
}
