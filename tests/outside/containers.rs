//! What a container is made of: a pid namespace, a bare root that cannot be written, and a sidecar beside it.

use crate::support::web::*;
use crate::support::*;
use loopwarden_probes::processes::Tree;
use nix::sys::signal::Signal;
use std::process::{Child, Command, Stdio};

/// `loopwarden ARGUMENTS` as PID 1 and as a user with no name, under a read-only root that holds a shell and no git.
fn container(sandbox: &Sandbox, variables: &str, arguments: &str) -> Command {
    let script = format!(
        r"root=$(mktemp -d); mount -t tmpfs -o mode=755 tmpfs $root; mkdir $root/proc $root/dev $root/state
        mkdir -p ../state; chown 4321 ../state; mount --bind ../state $root/state; mount -t proc proc $root/proc
        touch $root/dev/null; mount --bind /dev/null $root/dev/null; mkdir $root/bin; touch $root/bin/loopwarden
        mount --bind '{BINARY}' $root/bin/loopwarden; cp /bin/sh /bin/sleep $root/bin
        cp --parents -L $(ldd '{BINARY}' | grep -o '/[^ ]*') $root; mount -o remount,ro $root
        exec env -i PATH=/bin {variables} $(command -v chroot) --userspec 4321:4321 $root loopwarden {arguments}"
    );
    let mut command = sandbox.as_root("unshare");
    command.args(["--pid", "--mount", "--fork", "--kill-child", "sh", "-ec", &script]);
    command
}

fn signal_pid_1(container: &Child, blow: Signal) {
    let pid = container.id().cast_signed();
    signal(Tree::below(pid).entries.iter().find(|entry| entry.parent == pid).unwrap().id.pid, blow);
}

#[test]
fn as_pid_1_with_no_home_it_reaps_orphans_and_passes_the_status_on() {
    let sandbox = Sandbox::new();
    let agent = "orphan=$(sleep 0.1 >/dev/null & echo $!); while test -e /proc/$orphan; do sleep 0.1; done; sleep 600 & echo reaped; exit 7";
    let output = container(&sandbox, "", &format!("run -- sh -c '{agent}'")).output().unwrap();
    assert_eq!((text(&output.stdout).as_str(), output.status.code()), ("reaped\n", Some(7)), "{output:?}");
    assert_has(text(&output.stderr), "the run goes on");
}

#[test]
fn as_pid_1_it_ends_on_term_and_pages_before_it_exits() {
    let (sandbox, pager) = (Sandbox::new(), Receiver::start());
    sandbox.write("../state/policy.toml", format!("notify = [{{ kind = 'webhook', url = '{}' }}]", pager.url));
    let mut job =
        container(&sandbox, "LOOPWARDEN_HOME=/state", "run --policy ci -- sh -c 'echo >/state/ready; sleep 600'")
            .spawn()
            .unwrap();
    sandbox.read("../state/ready");
    signal_pid_1(&job, Signal::SIGTERM);
    assert_eq!(finish(&mut job).code(), Some(143));
    assert_eq!(pager.accepted().len(), 1);
    assert_eq!(sandbox.report()["cause"]["kind"], "signalled");
}

#[test]
fn a_sidecar_sees_and_stops_runs_of_another_pid_namespace_and_drains_on_term() {
    let (sandbox, pager, collector, port) = (Sandbox::new(), Receiver::start(), Receiver::start(), free_port());
    let policy = format!(
        "notify = [{{ kind = 'webhook', url = '{}' }}]\notlp.endpoint = '{}'\nserve.drain = '1m'",
        pager.url, collector.url
    );
    sandbox.write("../state/sidecar.toml", policy);
    let start = |arguments: &str| {
        container(&sandbox, "LOOPWARDEN_HOME=/state", arguments).stderr(Stdio::null()).spawn().unwrap()
    };
    let (url, process) = (
        format!("http://127.0.0.1:{port}"),
        start(&format!("serve --policy /state/sidecar.toml --listen 127.0.0.1:{port}")),
    );
    eventually("the sidecar", || get(&format!("{url}/readyz")));
    let mut sidecar = Served { url, token: format!("Bearer {}", sandbox.sh("loopwarden token")), process };
    let [mut first, mut last] = ["first", "last-words"].map(|task| start(&format!("run --task {task} -- sleep 600")));
    eventually("both runs", || (column(&sidecar.call("GET", "/api/v1/runs").1, "attempts") == [1, 1]).then_some(()));
    assert_eq!(sidecar.metric("runs_started_total"), 2.0);
    assert_eq!(sidecar.call("POST", "/api/v1/runs/first/stop").0, 202);
    assert_eq!(finish(&mut first).code(), Some(124));

    signal_pid_1(&sidecar.process, Signal::SIGTERM);
    signal_pid_1(&last, Signal::SIGKILL);
    finish(&mut last);
    assert!(finish(&mut sidecar.process).success());
    assert_eq!(
        pager.accepted().iter().map(|page| page.json()["run"]["task"].clone()).collect::<Vec<_>>(),
        ["last-words"]
    );
    let logs = collector.accepted().into_iter().filter(|sent| sent.path == "/v1/logs");
    assert_eq!(logs.map(|sent| text(&sent.body).matches("run_ended").count()).sum::<usize>(), 2);
}

/// The layout of `examples/kubernetes/sidecar.yml`: a pid namespace each, and only the state folder to write in.
#[test]
fn under_bubblewrap_a_sidecar_starts_no_agent_and_stays_for_the_scrape_of_the_outcome() {
    let (sandbox, port) = (Sandbox::new(), free_port());
    let bubblewrap = |arguments: &str| {
        let layout =
            "--unshare-pid --as-pid-1 --die-with-parent --ro-bind / / --proc /proc --dev /dev --bind $state $state";
        sandbox.script(&format!("state=$LOOPWARDEN_HOME; mkdir -p $state; exec bwrap {layout} loopwarden {arguments}"))
    };
    let url = format!("http://127.0.0.1:{port}");
    let process = bubblewrap(&format!("serve --listen 127.0.0.1:{port} --set serve.drain=5m")).spawn().unwrap();
    eventually("the sidecar", || get(&format!("{url}/readyz")));
    let mut sidecar = Served { url, token: format!("Bearer {}", sandbox.sh("loopwarden token")), process };
    sidecar.scrape();
    assert_eq!(bubblewrap("run -- false").status().unwrap().code(), Some(1));
    let (status, answer) = sidecar.call("POST", "/api/v1/runs/last/retry");
    assert_eq!((status, column(&sandbox.json("ps --all"), "outcome")), (409, vec!["failed".into()]));
    assert_has(answer, "ran in another container");

    signal_pid_1(&sidecar.process, Signal::SIGTERM);
    let failed =
        |count| format!(r#"loopwarden_runs_ended_total{{agent="custom",label="default",outcome="failed"}} {count}"#);
    assert_has(sidecar.scrape(), &failed(0));
    assert_has(sidecar.scrape(), &failed(1));
    // A scrape that came before the daemon had taken the signal does not count.
    let ended =
        eventually("its end", || sidecar.process.try_wait().unwrap().or_else(|| sidecar.try_scrape().and(None)));
    assert!(ended.success());
}

#[test]
fn systemd_accepts_the_unit() {
    let sandbox = Sandbox::new();
    sandbox.write("50% $off.toml", "");
    assert_has(sandbox.sh("loopwarden service --policy 50*"), "enable-linger");
    let unit = "~/.config/systemd/user/loopwarden.service";
    assert_has(sandbox.sh(&format!("cat {unit}")), "KillMode=process");
    let verify = format!("XDG_RUNTIME_DIR=$TMPDIR systemd-analyze --user verify {unit} 2>&1");
    assert_eq!(sandbox.sh(&verify), "");
    assert_has(sandbox.sh(&format!("sed -i s/OOMPolicy=/OOMPolicy=x/ {unit}; {verify}; true")), "xcontinue");
}
