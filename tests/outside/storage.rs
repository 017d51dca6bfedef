//! The state folder on a small filesystem that fills up, and on a disk that is slow to sync.

use crate::support::web::*;
use crate::support::*;
use serde_json::json;

const FILL_BLOCKS: &str = "cat /dev/zero >../state/filler; true";
const FILL_INODES: &str = "mkdir ../state/filler; n=0; while touch ../state/filler/$n; do n=$((n+1)); done";
const MAKE_ROOM: &str = "rm -r ../state/filler";

/// A sandbox whose state folder is a filesystem of its own, in the mount namespace that `tests/outside/run` made.
struct SmallDisk(Sandbox);

impl SmallDisk {
    fn new(pager: &Receiver, more_policy: &str) -> Self {
        let sandbox = Sandbox::new();
        sandbox.sh("mkdir ../state; mount -t tmpfs -o size=2m,nr_inodes=200 tmpfs ../state");
        sandbox.write("paged.toml", format!("{more_policy}\n[[notify]]\nkind = 'webhook'\nurl = '{}'", pager.url));
        Self(sandbox)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = self.0.script("umount --lazy ../state").status();
    }
}

fn pages_with(pager: &Receiver, words: &str) -> usize {
    pager.accepted().iter().filter(|page| text(&page.body).contains(words)).count()
}

#[track_caller]
fn wait_for_pages(pager: &Receiver, words: &str, count: usize) {
    eventually(words, || (pages_with(pager, words) >= count).then_some(()));
}

#[test]
fn a_full_state_disk_pages_and_stops_readiness_and_the_heartbeat_until_there_is_room() {
    let [pager, monitor, witness] = [(); 3].map(|()| Receiver::start());
    let heartbeat = |url: &str| format!("escalate = {{ heartbeat = '{url}', heartbeat_every = '200ms' }}");
    let disk = SmallDisk::new(&pager, &heartbeat(&monitor.url));
    let sandbox = &disk.0;
    let served = sandbox.serve("--policy paged.toml");
    // A healthy daemon's heartbeats measure how long the other has been silent.
    let healthy = Sandbox::with_policy(&heartbeat(&witness.url));
    let _healthy = healthy.serve("");
    let wait_for_beats = |receiver: &Receiver, count: usize| {
        let before = receiver.requests().len();
        eventually("heartbeats", || (receiver.requests().len() >= before + count).then_some(()));
    };
    let wait_for_readiness = |status: u16| {
        eventually("readiness to change", || (served.call("GET", "/readyz").0 == status).then_some(()));
    };
    wait_for_readiness(200);
    for (round, fill) in (1..).zip([FILL_BLOCKS, FILL_INODES]) {
        sandbox.sh(fill);
        wait_for_pages(&pager, "the disk is full", round);
        wait_for_readiness(503);
        wait_for_beats(&witness, 2);
        let beats = monitor.requests().len();
        assert_eq!(sandbox.run("", "exit 4").status.code(), Some(4));
        assert_has(text(&sandbox.loopwarden("doctor").stdout), "the disk is full");
        assert_has(text(&sandbox.loopwarden("notify outbox").stderr), "the disk is full");
        wait_for_beats(&witness, 10);
        assert_eq!((monitor.requests().len(), pages_with(&pager, "the disk is full")), (beats, round));

        sandbox.sh(MAKE_ROOM);
        wait_for_readiness(200);
        wait_for_beats(&monitor, 1);
        sandbox.run(&format!("--task after{round}"), "exit 1");
        wait_for_pages(&pager, &format!("after{round}"), 1);
        let is_recorded =
            || sandbox.sh("loopwarden incidents --all --json").matches("the disk is full").count() == round;
        eventually("the incident's record", || is_recorded().then_some(()));
    }
}

#[test]
fn a_run_that_fills_the_state_disk_pages_and_is_closed_once_there_is_room() {
    let pager = Receiver::start();
    let disk = SmallDisk::new(&pager, "");
    let agent = format!("{FILL_BLOCKS}; for n in $(seq 99); do {STEP}; done; exit 3");
    assert_eq!(disk.0.run("--policy paged.toml --task filler", &agent).status.code(), Some(3));
    wait_for_pages(&pager, "the disk is full", 1);
    disk.0.sh(MAKE_ROOM);
    wait_for_pages(&pager, "\"task\":\"filler\"", 1);
    assert_eq!(disk.0.json("ps"), json!([]));
}

#[test]
fn a_daemon_that_starts_on_a_full_state_disk_pages_and_the_next_does_not() {
    let pager = Receiver::start();
    let sandbox = &SmallDisk::new(&pager, "").0;
    let replace_daemon = |meanwhile: &str| {
        let old = eventually("a daemon", || sandbox.daemons_on_demand().pop());
        freeze(old);
        sandbox.sh(&format!("{meanwhile}; kill -KILL {old}"));
        eventually("a new daemon", || sandbox.daemons_on_demand().pop().filter(|new| *new != old));
    };
    let mut run = sandbox.start("--policy paged.toml", "", &format!("{UNTIL_GO}; exit 3"));
    replace_daemon(FILL_BLOCKS);
    eventually("the page's marker", || sandbox.root().join("state/disk-full").exists().then_some(()));
    replace_daemon("true");
    eventually("its answer", || text(&sandbox.loopwarden("doctor").stdout).contains("its disk is full").then_some(()));
    sandbox.sh(&format!("{MAKE_ROOM}; touch go"));
    finish(&mut run);
    wait_for_pages(&pager, "status 3", 1);
    assert_eq!(pages_with(&pager, "the disk is full"), 1);
}

#[test]
fn runs_that_start_on_a_full_state_disk_page_once_with_no_daemon() {
    let pager = Receiver::start();
    let disk = SmallDisk::new(&pager, "");
    for round in 1..=2 {
        disk.0.sh(FILL_BLOCKS);
        for _ in 0..3 {
            assert!(disk.0.run("--policy paged.toml", "true").status.success());
        }
        assert_eq!(pages_with(&pager, "the disk is full"), round);
        disk.0.sh(&format!("{MAKE_ROOM}; loopwarden run -- true"));
        assert_eq!(disk.0.sh("ls ../state/runs").lines().count(), round);
    }
}

#[test]
fn a_journal_is_synced_at_its_start_and_end_and_a_slow_sync_holds_up_no_agent() {
    let sandbox = Sandbox::new();
    let strace = "strace -f -y -o ../syncs -e trace=fsync,fdatasync";
    let run = "loopwarden run --set trace.mode=off -- sh -c";
    let count = "grep -c 'sync(.*journal.jsonl' ../syncs";
    sandbox.sh(&format!("{strace} {run} 'until grep -q state/live ../syncs; do sleep 0.05; done'"));
    assert!(sandbox.sh(count).parse::<u32>().unwrap() >= 2);

    // The first sync outlasts the test, while the keeper must answer a command and end the agent.
    let slow = format!("{strace} -e inject=fdatasync:delay_exit=600s {run} 'echo $$ >agent; exec sleep 600'");
    sandbox.sh(&format!("rm ../syncs; {slow} >/dev/null 2>&1 &"));
    let agent = sandbox.pid("agent");
    eventually("a sync", || sandbox.script(count).output().unwrap().status.success().then_some(()));
    sandbox.sh("loopwarden stop last >/dev/null 2>&1 &");
    assert_eq!(sandbox.report_when("its end", |run| run["state"] == "ended")["outcome"], "stopped");
    assert!(!is_alive(agent));
}
