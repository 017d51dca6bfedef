//! What users have stored, and the names that their programs rely on. Nothing in `tests/fixtures` is ever changed or removed.

use crate::support::*;
use serde_json::Value;
use std::collections::BTreeSet;
use std::fs;

fn stored_home(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.sh(&format!("cp -R '{REPOSITORY}/tests/fixtures/homes/{name}' ../state"));
    ledger(&sandbox).execute_batch(&sandbox.read("../state/ledger.sql")).unwrap();
    sandbox
}

fn ledger(sandbox: &Sandbox) -> rusqlite::Connection {
    rusqlite::Connection::open(sandbox.root().join("state/ledger.sqlite")).unwrap()
}

/// Every value that is no list or object, by its JSON pointer.
fn leaves(value: &Value, path: &str) -> Vec<(String, Value)> {
    let below = |name: &dyn std::fmt::Display, inner| leaves(inner, &format!("{path}/{name}"));
    match value {
        Value::Object(fields) => fields.iter().flat_map(|(name, inner)| below(name, inner)).collect(),
        Value::Array(items) if !items.is_empty() => {
            (0..).zip(items).flat_map(|(place, inner)| below(&place, inner)).collect()
        }
        leaf => vec![(path.to_owned(), leaf.clone())],
    }
}

#[test]
fn every_stored_home_opens_and_tells_what_it_told_its_own_release() {
    for home in fs::read_dir(format!("{REPOSITORY}/tests/fixtures/homes")).unwrap() {
        let name = home.unwrap().file_name().into_string().unwrap();
        let sandbox = stored_home(&name);
        let told: serde_json::Map<_, _> = serde_json::from_str(&sandbox.read("../state/told.json")).unwrap();
        for (command, then) in told {
            let now = sandbox.json(&command);
            for (pointer, value) in leaves(&then, "") {
                assert_eq!(now.pointer(&pointer), Some(&value), "{name}: `{command}` at {pointer}");
            }
        }
        assert_eq!(text(&sandbox.loopwarden("ps").stderr), "", "{name}");
        sandbox.sh("loopwarden policy check; loopwarden replay last");
    }
}

#[test]
fn a_newer_format_is_refused_and_left_as_it_is() {
    let sandbox = stored_home("journal-1-ledger-2");
    let journal = sandbox.journal(&sandbox.report());
    fs::write(&journal, fs::read_to_string(&journal).unwrap().replacen(r#""format":1"#, r#""format":99"#, 1)).unwrap();
    ledger(&sandbox).pragma_update(None, "user_version", 99).unwrap();
    sandbox.write("../state/policy.toml", "future.key = 1\nformat = 99");
    let digests = || sandbox.sh("cd ../state; cksum ledger.sqlite policy.toml runs/*/journal.jsonl");
    let before = digests();
    let said = sandbox.sh("loopwarden ps --all 2>&1; loopwarden run -- true 2>&1; loopwarden ack any 2>&1; true");
    for kind in ["journal", "ledger", "policy"] {
        assert_has(&said, &format!("{kind} format 99, which needs a newer loopwarden"));
    }
    assert_eq!(digests(), before);
}

fn commands_and_flags(sandbox: &Sandbox) -> Vec<String> {
    let pages = sandbox.sh("loopwarden man ../man; cd ../man; ls *.1");
    let of_command = |page: &str| {
        let command = page.trim_end_matches(".1").replace('-', " ");
        let help = sandbox.sh(&format!("{command} --help"));
        let flags = help
            .lines()
            .filter(|line| line.trim_start().starts_with('-'))
            .filter_map(|line| line.split([' ', ',']).find(|word| word.starts_with("--")));
        flags.map(|flag| format!("flag {command} {flag}").replace(" --help", "")).collect::<Vec<_>>()
    };
    pages.lines().flat_map(of_command).collect()
}

#[test]
fn every_public_name_is_kept_and_listed() {
    let (sandbox, listed) = (stored_home("journal-1-ledger-2"), include_str!("../fixtures/names.txt"));
    let mut names = BTreeSet::from_iter(commands_and_flags(&sandbox));
    let fields = |source: &str, value: &Value| {
        let shape = |(pointer, _): (String, _)| {
            pointer
                .split('/')
                .map(|part| if part.parse::<u32>().is_ok() { "*" } else { part })
                .collect::<Vec<_>>()
                .join("/")
        };
        leaves(value, "").into_iter().map(shape).map(|shape| format!("json {source} {shape}")).collect::<Vec<_>>()
    };
    let schema: Value = serde_json::from_str(&sandbox.sh("loopwarden policy schema")).unwrap();
    let keys = leaves(&schema, "").into_iter().filter_map(|(pointer, _)| {
        let parts: Vec<_> = pointer.split('/').collect();
        let key: Vec<_> = parts.windows(2).filter(|pair| pair[0] == "properties").map(|pair| pair[1]).collect();
        (!key.is_empty()).then(|| format!("key {}", key.join(".")))
    });
    names.extend(keys);
    for command in ["ps --all", "incidents --all", "breakers", "report --since 2020-01-01", "slo"] {
        // The stored runs leave the objective's window as they age.
        (command == "slo").then(|| sandbox.run("", CALL));
        names.extend(fields(command.split(' ').next().unwrap(), &sandbox.json(command)));
    }
    let served = sandbox.serve("");
    for line in served.metrics().lines().filter(|line| !line.starts_with('#')) {
        let (name, labels) = line.split_once(['{', ' ']).unwrap();
        let labels: Vec<_> = labels.split(',').filter_map(|label| Some(label.split_once('=')?.0)).collect();
        names.insert(format!("metric {name} {}", labels.join(",")).trim_end().to_owned());
    }
    let incident = sandbox.json("incidents --all")[0]["id"].take();
    let is_served = |line: &&str| {
        let Some((method, path)) = line.strip_prefix("route ").and_then(|route| route.split_once(' ')) else {
            return false;
        };
        let url =
            format!("{}{}", served.url, path.replace("RUN", "last").replace("INCIDENT", incident.as_str().unwrap()));
        let request = ureq::http::Request::builder().method(method).uri(url).header("authorization", &served.token);
        !matches!(web::client().run(request.body("").unwrap()).unwrap().status().as_u16(), 404 | 405)
    };
    names.extend(listed.lines().filter(is_served).map(str::to_owned));

    let listed: BTreeSet<_> = listed.lines().map(str::to_owned).collect();
    assert_eq!(listed.difference(&names).collect::<Vec<_>>(), [""; 0], "these names are gone");
    let new: Vec<_> = names.difference(&listed).map(String::as_str).collect();
    assert!(new.is_empty(), "add these to tests/fixtures/names.txt:\n{}\n", new.join("\n"));
}

#[test]
fn a_ledger_of_the_first_format_is_made_anew() {
    let sandbox = Sandbox::new();
    sandbox.run("--task old", STEP);
    sandbox.sh("loopwarden ps; rm ../state/ledger.sqlite");
    let ledger = rusqlite::Connection::open(sandbox.root().join("state/ledger.sqlite")).unwrap();
    ledger
        .execute_batch("CREATE TABLE runs (id, task, started, live, cursor, report); PRAGMA user_version = 1")
        .unwrap();
    assert_eq!((sandbox.serve("").metric("steps_total"), &sandbox.json("show old")["outcome"]), (1.0, &"done".into()));
}
