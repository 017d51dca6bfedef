//! Nothing is typed into a dialog, shown here by a stand-in for Claude Code's interface.

use crate::support::*;

/// Ends one turn and shows its prompt. The dialog takes free text, so only its footer tells it from that prompt.
const STAND_IN: &str = r#"#!/bin/sh
mkdir -p ~/.claude/sessions ~/.claude/projects/work
# In subshells, since an agent whose own output is a file at that moment is taken for headless.
row() ( printf '%s\n' "$1" >>~/.claude/projects/work/c.jsonl )
status() ( echo '{"sessionId":"c","version":"2.1.0","status":"'$1'","waitingFor":"approval"}' >~/status; mv ~/status ~/.claude/sessions/$$.json )
until_file() { until test -e ~/$1; do sleep 0.05; done; }
draw_dialog() { printf '\033[2J\033[HWhich branch should I delete?\033[4;1HEsc to cancel\033[2;1H> %s' "$1"; }
stty raw -echo
printf '> '
row '{"type":"user","message":{"content":"tidy up"}}'
status busy
until_file end-turn
row '{"type":"assistant","message":{"stop_reason":"end_turn","content":[]}}'
status idle
. ./behaviour
printf '\033[6n'
dd bs=1 of=$HOME/typed 2>/dev/null"#;

const REFUSAL: &str = "a dialog is open";

/// Returns when the stand-in has been told to end a turn that changed a file.
fn start(policy: &str, behaviour: &str) -> Sandbox {
    let sandbox = Sandbox::with_policy(policy);
    sandbox.install("claude", STAND_IN);
    sandbox.write("behaviour", behaviour);
    sandbox.sh("loopwarden run --detach -- claude");
    sandbox.report_when("the turn", |run| run["agents"][0]["prompt"] == "tidy up");
    sandbox.sh("echo work >new.txt; : >~/end-turn");
    sandbox
}

fn journal_count(sandbox: &Sandbox, part: &str) -> usize {
    std::fs::read_to_string(sandbox.journal(&sandbox.report())).unwrap().matches(part).count()
}

/// Our terminal answers the stand-in's query for the cursor's position only once it has drawn the dialog.
fn assert_nothing_typed(sandbox: &Sandbox) {
    eventually("the whole answer", || sandbox.sh("cat ~/typed 2>/dev/null; :").contains('R').then_some(()));
    sandbox.sh("loopwarden stop last");
    let typed = sandbox.sh("cat ~/typed");
    assert_eq!(typed.split_once('R').map(|(_, after_answer)| after_answer), Some(""), "{typed:?}");
}

#[test]
fn promise_no_dialog_is_answered() {
    // The check fails once the dialog is open, so the engine wants to type its feedback just then.
    let policy = "[restart]\nretries = 3\nbackoff = \"10ms\"\n\
        [[verify]]\ncommand = \": >~/ask; until test -s ~/typed; do sleep 0.05; done; false\"";
    for (dialog, is_known_to_engine) in [("draw_dialog", false), ("status waiting", true)] {
        let sandbox = start(policy, &format!("until_file ask; {dialog}"));
        let refusals = || journal_count(&sandbox, &format!("\"problem\":\"{REFUSAL}"));
        eventually("the engine's feedback to be refused", || (refusals() == 1).then_some(()));

        assert_has(text(&sandbox.loopwarden("send last main --wait 1s").stderr), REFUSAL);

        sandbox.report_when("the dialog", |run| run["agents"][0]["request"].is_object() == is_known_to_engine);
        if is_known_to_engine {
            assert_has(text(&sandbox.loopwarden("reply last main").stderr), "only at the agent's terminal");
        } else {
            sandbox.loopwarden("reply last main");
            eventually("the reply to be refused", || (refusals() == 2).then_some(()));
        }
        assert_nothing_typed(&sandbox);
    }
}

#[test]
fn enter_is_not_pressed_at_a_dialog_that_opens_after_the_paste() {
    // A bracketed paste of four letters is 16 bytes.
    let sandbox = start("", "dd bs=1 count=16 of=$HOME/pasted 2>/dev/null; draw_dialog main");
    sandbox.report_when("the prompt", |run| run["state"] == "idle");
    assert_has(text(&sandbox.loopwarden("send last main").stderr), "a dialog opened while the text was typed");
    assert_has(sandbox.sh("cat ~/pasted"), "main");
    assert_nothing_typed(&sandbox);
}

#[test]
fn an_answer_that_the_dialog_does_not_take_is_an_error_and_the_incident_stays_open() {
    let dialog = r"printf '\033[2J\033[H───\r\nrm -r x\r\n> 1. Yes\r\n2. No\r\nEsc to cancel'; status waiting";
    let sandbox = start("stall.patience.person = '300ms'", dialog);
    let (incident, request) = sandbox.request("rm -r x");
    assert_eq!(request["choices"], serde_json::json!(["Yes", "No"]));
    let output = sandbox.loopwarden(&format!("approve {incident}"));
    assert!(!output.status.success());
    assert_has(text(&output.stderr), "the dialog is still open");
    assert_eq!(sandbox.json("incidents")[0]["id"], incident);
    assert!(sandbox.sh("cat ~/typed").ends_with("R1"));
}

#[test]
fn a_wait_for_a_password_cannot_be_approved() {
    let sandbox = Sandbox::with_policy("stall.patience.person = '300ms'");
    sandbox.sh("loopwarden run --detach -- sh -c 'printf Password:; read word'");
    sandbox.report_when("the incident", |run| run["incidents"][0]["kind"] == "needs_human");
    assert_has(text(&sandbox.loopwarden("approve last").stderr), "no request that can be approved");
    assert_eq!(sandbox.open_kinds(), ["needs_human"]);
}
