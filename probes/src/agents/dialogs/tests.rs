use super::*;
use crate::agents::claude::PROFILE as CLAUDE;
use crate::screen::Screen;

fn dialog(command: &str, choices: &str) -> Shown {
    let text = format!(
        "● Bash(earlier)\n────────\n Bash command\n {command}\n Do you want to proceed?\n{choices}\n esc to cancel"
    );
    CLAUDE.dialog_layout.read(&Screen::new(text.lines().map(str::to_owned).collect(), 0, 0))
}

fn asking(command: &str) -> Shown {
    dialog(command, " ❯ 1. Yes\n   2. Yes, and always allow\n   3. No")
}

#[derive(Default)]
struct Agent {
    dialogs: Dialogs,
    ids: RequestIds,
}

impl Agent {
    fn announce(&mut self, command: &str) {
        let request = AgentRequest { tool: Some("Bash".into()), detail: command.into(), ..AgentRequest::default() };
        let (key, mark) = (command.to_owned(), command.to_owned());
        self.dialogs.announce(Announcement { key, mark, request, is_closed_by_event: false, answer: None }, &self.ids);
    }

    fn show(&mut self, shown: Shown) -> AgentRequest {
        self.dialogs.update(Some("a dialog"), Some(shown), &self.ids);
        self.dialogs.open.as_ref().unwrap().request.clone()
    }
}

#[test]
fn a_dialog_keeps_its_id_only_while_it_asks_the_same_thing() {
    let mut agent = Agent::default();
    let first = agent.show(asking("git push origin main")).id;
    let rewrapped = dialog("git push\n origin main", "   1. Yes\n ❯ 2. Yes, and always allow\n   3. No");
    assert_eq!(agent.show(rewrapped).id, first);
    let second = agent.show(asking("git push origin next")).id;
    assert_ne!(second, first);
    agent.dialogs.note_ended_command("git push origin next");
    assert_ne!(agent.show(asking("git push origin next")).id, second);
}

#[test]
fn where_keys_answer_an_announcement_counts_only_if_it_is_the_only_one() {
    let mut agent = Agent::default();
    let shown = || asking("Reason: clean up before touch stamp\n rm -rf data");
    agent.announce("rm -rf data");
    assert_eq!(agent.show(shown()).detail, "rm -rf data");
    agent.announce("touch stamp");
    let request = agent.show(shown());
    assert!(request.tool.is_none() && request.detail.ends_with("rm -rf data"), "{request:?}");
}

#[test]
fn the_dialog_after_one_that_a_hook_has_answered_is_another_request() {
    let mut agent = Agent::default();
    agent.announce("touch one");
    agent.dialogs.announced[0].0.answer = Some(Box::new(|_| true));
    let first = agent.show(asking("touch one")).id;
    assert!(agent.dialogs.answer_by_hook(&Answer::Approve));
    assert_ne!(agent.show(asking("touch two")).id, first);
}

#[test]
fn a_command_whose_start_is_hidden_is_known_by_its_end() {
    let (mut agent, end) = (Agent::default(), "echo more; ".repeat(10));
    let shown = asking(&format!("... first 25 lines hidden ...\n {end}"));
    assert!(shown.is_cut && !asking("ls").is_cut);
    agent.announce(&format!("touch important; {end}"));
    assert!(agent.show(shown).detail.starts_with("touch important"));
}

#[test]
fn announcements_that_the_screen_cannot_tell_apart_are_not_taken() {
    let mut agent = Agent::default();
    let [kept, removed] = ["build", "src"].map(|folder| format!("cd {}; rm -r {folder}", "deep/".repeat(20)));
    agent.announce(&kept);
    agent.announce(&removed);
    let request = agent.show(asking(&removed));
    assert_eq!((request.tool, request.detail), (None, format!("Bash command\n{removed}")));
}

#[test]
fn approving_presses_only_the_choice_that_allows_once() {
    let keys = |choices| CLAUDE.dialog_layout.keys(&dialog("ls", choices), &Answer::Approve).ok();
    assert_eq!(keys(" ❯ 1. Yes, and always allow\n   2. Yes\n   3. No"), Some(Keys::Press("2".into())));
    assert_eq!(keys(" ❯ 1. Yes, and auto-accept edits\n   2. No"), None);
}

#[test]
fn a_reply_picks_a_choice_or_is_typed_as_ones_own_words() {
    let keys = |choices, words: &str| {
        let answer = Answer::Reply(words.into());
        format!("{:?}", CLAUDE.dialog_layout.keys(&dialog("", choices), &answer).ok())
    };
    let single = " ❯ 1. Red\n      a colour\n   2. Blue\n   3. Type something.\n────────\n   4. Chat about this";
    assert_eq!(keys(single, "blue"), r#"Some(Press("2"))"#);
    assert_eq!(keys(single, "4"), r#"Some(Type("3", "4"))"#);
    assert_eq!(keys(" ❯ 1. [ ] Red\n   2. [ ] Blue\n   3. [ ] Type something", "1"), "None");
    assert_eq!(keys(&format!(" ←  ☐ Colour  ☐ Size  ✔ Submit  →\n{single}"), "1"), "None");
}
