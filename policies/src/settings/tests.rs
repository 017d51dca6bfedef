use super::schema::StallAction;
use crate::{Loaded, PRESETS, Request, json_schema, load, starter_file};
use std::path::Path;
use std::time::Duration;

fn from_file(text: impl AsRef<[u8]>) -> Result<Loaded, String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("p.toml");
    std::fs::write(&file, text).unwrap();
    let loaded = load(&Request { policy: Some(&file), ..Request::default() });
    loaded.map_err(|error| error.to_string().replace(&format!("{}/", folder.path().display()), ""))
}

#[test]
fn a_mistake_names_the_line_and_what_was_meant() {
    for (text, expected) in [
        ("[run]\n\ndedline = \"1h\"", "p.toml:3: unknown key `run.dedline`; did you mean `run.deadline`?"),
        ("deadline = \"1h\"", "p.toml:1: unknown key `deadline`; did you mean `run.deadline`?"),
        ("[run]\nsteps = 4", "p.toml:2: unknown key `run.steps`; did you mean `stall.steps`?"),
        ("[Stal]\nsteps = 4", "p.toml:2: unknown key `Stal.steps`; did you mean `stall.steps`?"),
        ("[run]\nprivate-tmux = true", "p.toml:2: unknown key `run.private-tmux`; did you mean `run.private_tmux`?"),
        ("[weather]\nenabled = true", "p.toml:2: unknown key `weather.enabled`; the sections are run, stall,"),
        ("\n[weather]", "p.toml:2: unknown key `weather`; the sections are"),
        ("[[run]]\ngrace = \"1s\"", "p.toml:1: `run` is a section, written [run]"),
        ("[run]\nextends = \"ci\"", "p.toml:2: `extends` belongs at the top"),
        ("extends = \"overnite\"", "p.toml:1: unknown preset `overnite`; did you mean `overnight`?"),
        ("extends = \"p.toml\"", "p.toml:1: `extends` forms a cycle"),
        ("[run]\r\ngrace = 5", "p.toml:2: `run.grace`: expected a time with a unit"),
        ("[run]\ndeadline = \"30M\"", "p.toml:2: `run.deadline`: `M` could be minutes or months"),
        ("[run]\ndeadline = \"0s\"", "p.toml:2: `run.deadline`: zero could mean"),
        ("[run]\ndeadline = \"9999 years\"", "p.toml:2: `run.deadline`: the longest time is one year"),
        ("[stall]\nsteps = 0", "p.toml:2: `stall.steps`: expected a whole number"),
        (
            "[stall]\naction = \"kill\"",
            "p.toml:2: `stall.action`: unknown variant `kill`, expected one of `warn`, `nudge`, `stop`",
        ),
        ("[sweep]\nspare = [\"a[\"]", "p.toml:2: `sweep.spare`: error parsing glob 'a['"),
        ("[[verify]]\ncommand = ' '", "p.toml:1: `verify`: `command` is empty"),
        (
            "[[notify]]\nkind = 'command'\ncommand = ''",
            "p.toml:1: `notify`: a notifier of kind \"command\" needs `command`",
        ),
        ("[slo]\nobjective = 0.9", "p.toml:2: each block is written [[slo]]"),
        ("[[slo]]\nobjective = 90", "p.toml:1: `slo`: expected a share"),
        ("[serve]\ntoken = 'abc'", "p.toml:2: `serve.token`: a secret is written"),
        ("[provider]\nrequests = 50", "p.toml:2: `provider.requests`: expected a rate"),
        ("[budget]\ncost = '$5'", "p.toml:2: `budget.cost`: expected a number"),
        ("[[notify]]\nkind = 'slack'", "p.toml:1: `notify`: a notifier of kind \"slack\" needs `url`"),
        ("[run]\ngrace = 5s", "p.toml:2: "),
    ] {
        let error = from_file(text).err().unwrap_or_else(|| panic!("accepted: {text}"));
        assert!(error.starts_with(expected), "{text:?} gave: {error}");
    }
    assert_eq!(from_file(b"\n# caf\xe9").err().unwrap(), "p.toml:2: this is not UTF-8 text; save the file as UTF-8");
}

#[test]
fn a_file_as_people_save_it_is_no_mistake() {
    for grace in ["90 seconds", "90s", "1m 30s", "1.5 minutes", " 90 Seconds "] {
        let loaded = from_file(format!("\u{feff}[stall]\r\n[run]\r\ngrace = \"{grace}\"\r\n")).unwrap();
        assert_eq!(loaded.policy.run.grace.0, Duration::from_secs(90), "{grace}");
    }
}

#[test]
fn later_layers_win_and_a_preset_lies_under_all_that_the_user_wrote() {
    let folder = tempfile::tempdir().unwrap();
    let user_file = folder.path().join("policy.toml");
    std::fs::write(&user_file, "[run]\ndeadline = \"3h\"\ngrace = \"9s\"").unwrap();
    let sets = ["run.grace=1s".to_owned()];
    let policy =
        load(&Request { user_file: Some(user_file), policy: Some(Path::new("ci")), sets: &sets, ..Request::default() })
            .unwrap()
            .policy;
    assert_eq!(policy.stall.action, StallAction::Stop);
    assert_eq!(policy.run.deadline.0, Some(Duration::from_hours(3)));
    assert_eq!(policy.run.grace.0, Duration::from_secs(1));
}

#[test]
fn a_starter_file_equals_its_preset_with_or_without_its_comments() {
    for (name, _) in PRESETS {
        let preset = load(&Request { policy: Some(Path::new(name)), ..Request::default() }).unwrap().to_json();
        let text = starter_file(name).unwrap();
        assert_eq!(from_file(&text).unwrap().to_json(), preset);
        let keys = text.split_once("\n# [[").unwrap().0;
        assert_eq!(from_file(keys.replace("\n# ", "\n").replace("extends", "#")).unwrap().to_json(), preset);
    }
}

#[test]
fn a_starter_file_has_a_working_example_of_each_block_and_takes_any_section() {
    let text = starter_file("default").unwrap();
    let all = from_file(text.replace("\n# ", "\n")).unwrap().to_json();
    let lists = all.as_object().unwrap().iter().filter_map(|(key, value)| Some((key, value.as_array()?.len())));
    assert_eq!(lists.filter(|(_, examples)| *examples != 1).collect::<Vec<_>>(), []);
    let appended = from_file(text + "[stall]\nsteps = 7\n[[verify]]\ncommand = 'make'").unwrap().policy;
    assert_eq!((appended.stall.steps.0, appended.verify.len()), (7, 1));
}

#[test]
fn a_verification_may_be_written_as_its_command_alone() {
    let blocks = from_file("[[verify]]\ncommand = 'make test'").unwrap().to_json();
    for text in ["verify = ['make test']", "verify = 'make test'"] {
        assert_eq!(from_file(text).unwrap().to_json(), blocks);
    }
    assert!(from_file("verify = [' ']").is_err());
}

#[test]
fn a_notifiers_kind_is_told_from_its_url() {
    let kind = |url| crate::Notifier::block_for(url).map(|block| block["kind"].as_str().unwrap().to_owned()).ok();
    for (url, expected) in [
        ("https://ntfy.sh/night", "ntfy"),
        ("https://me:word@NTFY.example.com:8443/a+b", "ntfy"),
        ("ntfy+http://10.0.0.2/night", "ntfy"),
        ("https://hooks.slack.com/services/T/B/X", "slack"),
        ("https://discord.com/api/webhooks/1/x", "discord"),
        ("http://localhost:9093", "alertmanager"),
        ("https://notslack.com/ntfy", "webhook"),
    ] {
        assert_eq!(kind(url).as_deref(), Some(expected), "{url}");
    }
    assert_eq!(["ntfy.sh/night", "https://api.telegram.org/bot1"].map(kind), [None, None]);
}

#[test]
fn a_stored_policy_loads_even_when_it_predates_a_key() {
    let loaded = Loaded::from_json("old", &serde_json::json!({"run": {"grace": "7s"}})).unwrap();
    assert_eq!((loaded.policy.run.grace.0, loaded.policy.stall.steps.0), (Duration::from_secs(7), 10));
}

#[test]
fn the_schema_describes_every_key_and_requires_none() {
    let schema = json_schema();
    for setting in load(&Request::default()).unwrap().settings {
        let described = setting.key.split('.').fold(&schema, |schema, name| &schema["properties"][name]);
        assert!(described["description"].is_string() && !described["default"].is_null(), "{}", setting.key);
    }
    assert!(schema["required"].is_null() && schema["properties"]["budget"]["properties"]["task"]["required"].is_null());
}
