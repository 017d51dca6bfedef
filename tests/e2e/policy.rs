//! Policy files as people write them.

use crate::support::*;

#[test]
fn a_mistake_names_its_place_and_starts_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("night.toml", "[run]\n\ndedline = \"1h\"\n");
    let output = sandbox.run("--policy night.toml", "touch started");
    assert_eq!(output.status.code(), Some(125));
    for part in ["night.toml:3", "`run.deadline`"] {
        assert_has(text(&output.stderr), part);
    }
    assert!(!sandbox.work.join("started").exists());
    for arguments in [
        "policy check night.toml",
        "run --set run.grace=soon -- true",
        "run --policy nigth -- true",
        "run --nope -- true",
    ] {
        assert_eq!(sandbox.loopwarden(arguments).status.code(), Some(125), "{arguments}");
    }
}

#[test]
fn later_layers_win_and_each_value_names_its_source() {
    let mut sandbox = Sandbox::new();
    sandbox.write("../state/policy.toml", "[run]\ngrace = '1s'\n[stall]\nsteps = 4");
    sandbox.write(
        "night.toml",
        "\u{feff}extends = \"overnight\"\r\n[run]\r\ngrace = \"90 seconds\"\r\ndeadline = \"1h\"\r\n",
    );
    sandbox.write("policy.toml", "not even TOML");
    sandbox.set("LOOPWARDEN_POLICY", "night.toml");
    let shown = sandbox.json("policy show --set run.deadline=2h");
    assert_eq!([&shown["values"]["run"]["grace"], &shown["values"]["run"]["deadline"]], ["90 seconds", "2h"]);
    assert_eq!(shown["values"]["stall"]["steps"], 4);
    assert_has(&shown["sources"]["run.grace"], "night.toml:3");
    assert_has(&shown["sources"]["stall.action"], "overnight");
}

#[test]
fn init_writes_a_valid_policy_once() {
    let sandbox = Sandbox::new();
    sandbox.sh("loopwarden policy init --preset ci && loopwarden policy check");
    assert_eq!(sandbox.json("policy show")["values"], sandbox.json("policy show ci")["values"]);
    assert!(!sandbox.loopwarden("policy init").status.success());
    assert_eq!(sandbox.json("policy schema")["properties"]["run"]["properties"]["grace"]["default"], "5s");
}
