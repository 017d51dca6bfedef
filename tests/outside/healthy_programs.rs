//! Real programs whose healthy work looks like a leak, a hang or a prompt.

use crate::support::*;

const IMPATIENT: &str = "--set stall.action=stop --set stall.quiet=3s";

#[track_caller]
fn assert_is_left_alone(sandbox: &Sandbox, command: &str) {
    sandbox.sh(&format!("loopwarden run {OVERNIGHT} {command}"));
    let report = sandbox.report();
    assert_eq!([&report["incidents"], &report["stopped"]], [&serde_json::json!([]); 2]);
}

#[test]
fn a_pool_of_workers_is_no_leak() {
    let sandbox = Sandbox::new();
    sandbox.write("p.py", "import concurrent.futures as f, time\nwith f.ProcessPoolExecutor(128) as pool: list(pool.map(time.sleep, [4] * 128))");
    assert_is_left_alone(&sandbox, "-- python3 p.py");
    sandbox.write("p.py", "import subprocess\nassert not any([one.wait() for one in [subprocess.Popen(['sleep', '4']) for _ in range(128)]])");
    assert_is_left_alone(&sandbox, "-- python3 p.py");
}

#[test]
fn a_busy_vim_waits_for_nobody() {
    let sandbox = Sandbox::new();
    for work in [
        "let start = reltime() | while reltimefloat(reltime(start)) < 8 | endwhile",
        "call system('timeout 8 sh -c \"while :; do :; done\"')",
    ] {
        sandbox.write("test.vim", format!("{work}\nqa!\n"));
        assert_is_left_alone(&sandbox, &format!("{IMPATIENT} --pty -- sh -c 'vim -Nu NONE -S test.vim; :' >/dev/null"));
    }
}

#[test]
fn a_stream_over_a_unix_socket_is_work_in_either_direction() {
    for is_sender in [true, false] {
        let sandbox = Sandbox::new();
        let listener = std::os::unix::net::UnixListener::bind(sandbox.root().join("socket")).unwrap();
        std::thread::spawn(move || {
            use std::io::Write;
            let (mut peer, _) = listener.accept().unwrap();
            while !is_sender && peer.write_all(b"x").is_ok() {
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
            std::io::copy(&mut peer, &mut std::io::sink())
        });
        let transfer = if is_sender { "peer.send(b'x'); time.sleep(0.1)" } else { "peer.recv(1)" };
        sandbox.write("s.py", format!("import socket, time\npeer = socket.socket(socket.AF_UNIX)\npeer.connect('../socket')\nfor _ in range(80): {transfer}"));
        assert_is_left_alone(&sandbox, &format!("{IMPATIENT} -- python3 s.py"));
    }
}
