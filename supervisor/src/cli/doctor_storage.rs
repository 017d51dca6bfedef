//! `doctor`'s checks of our own storage: the disk, the ledger and `fleet.json`.

use super::doctor::{Check, Status, failed, passed};
use crate::store::disk;
use crate::store::home::Home;
use crate::store::ledger::repair;

pub fn checks(home: &Home) -> Vec<Check> {
    let disk = disk::problem(home, false).map(|problem| {
        failed(Status::Problem, "disk", problem, "make room there; `loopwarden prune` removes old runs")
    });
    let fleet = crate::daemon::fleet_memory_corruption(home).map(|corruption| {
        failed(
            Status::Problem,
            "fleet",
            corruption,
            "the next daemon sets it aside; then trip again what must stay stopped",
        )
    });
    [disk, Some(ledger(home)), fleet].into_iter().flatten().collect()
}

fn ledger(home: &Home) -> Check {
    let (path, copy) = (home.ledger(), home.corrupt_ledger());
    let (status, summary, fix) = match repair::find_corruption(home) {
        Ok(None) if !copy.exists() => return passed("ledger", "no corruption was found"),
        Ok(None) => (
            Status::Warning,
            format!("a corrupt ledger was set aside as {}, and rebuilt from the journals", copy.display()),
            "check the disk, and then delete that file",
        ),
        Ok(Some(corruption)) => (
            Status::Problem,
            format!("{} is corrupt ({corruption})", path.display()),
            "`loopwarden notify outbox` sets it aside and rebuilds it",
        ),
        Err(error) => (
            Status::Problem,
            format!("{} cannot be used ({error}), so no message can be sent", path.display()),
            "correct that, or move the file away to have it rebuilt",
        ),
    };
    failed(status, "ledger", summary, fix)
}
