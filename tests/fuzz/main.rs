//! Feeds the parser named in `PARSER`, which must neither panic nor hang. Start it with `tests/fuzz/run`.
#![no_main]
#![allow(clippy::unwrap_used, reason = "a panic is how it fails")]

mod grammar;

use grammar::Grammar;
use jiff::Timestamp;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use loopwarden_model::{Answer, text};
use loopwarden_policies::{Loaded, Request, load};
use loopwarden_probes::shell::{CommandMatcher, Places};
use loopwarden_probes::{agents, escapes, overlap, processes, provider_errors, redact, screen::Screen, steps, wire};
use loopwarden_telemetry::{otlp, trace_context};
use serde_json::json;
use std::path::Path;
use std::sync::LazyLock;

type Feed = fn(&Grammar, &mut Unstructured<'_>) -> Result<()>;

macro_rules! sources {
    ($($path:literal),*) => { &[$(include_str!(concat!("../../", $path, ".rs"))),*] };
}

const PARSERS: [(&str, &[&str], Feed); 19] = [
    ("policy", sources!("policies/src/settings/schema", "policies/src/settings/layers"), policy),
    ("values", sources!("policies/src/settings/units", "policies/src/settings/notify"), values),
    ("steps", sources!("probes/src/steps/format", "probes/src/steps/recording", "model/src/spend"), recorded_steps),
    (
        "output",
        sources!("probes/src/redact/tests", "probes/src/redact/shapes", "probes/src/escapes", "probes/src/steps/mask"),
        output,
    ),
    ("screen", sources!("probes/src/screen", "probes/src/agents/claude/mod", "probes/src/agents/codex/mod"), screen),
    ("shell", sources!("probes/src/shell/tests", "probes/src/shell/command", "probes/src/shell/reader"), shell),
    ("request", sources!("probes/src/wire/request"), request),
    ("reply", sources!("probes/src/wire/reply"), reply),
    ("refusal", sources!("probes/src/provider_errors", "probes/src/wire/headers"), refusal),
    ("helpers", sources!("probes/src/overlap", "probes/src/processes/lsof"), helpers),
    ("otel", sources!("telemetry/src/otlp/target", "telemetry/src/trace_context"), otel),
    (
        "claude",
        sources!(
            "probes/src/agents/claude/rows",
            "probes/src/agents/claude/errors",
            "probes/src/agents/claude/background"
        ),
        transcript,
    ),
    ("codex", sources!("probes/src/agents/codex/rows", "probes/src/agents/codex/errors"), transcript),
    ("gemini", sources!("probes/src/agents/gemini/rows"), transcript),
    ("copilot", sources!("probes/src/agents/copilot"), transcript),
    ("pi", sources!("probes/src/agents/pi/rows"), transcript),
    ("opencode", sources!("probes/src/agents/opencode/session"), |words, bytes| {
        words.lines(bytes, "").map(|lines| agents::fuzz::read_opencode_rows(&lines))
    }),
    ("acp", sources!("probes/src/agents/acp/mod", "probes/src/agents/acp/session"), acp),
    ("hook", sources!("probes/src/agents/hooks/event", "probes/src/agents/hooks/output"), hook),
];

static DEFAULTS: LazyLock<Loaded> = LazyLock::new(|| load(&Request::default()).unwrap());

fn in_file(content: &str, read: impl FnOnce(&Path)) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), content).unwrap();
    read(file.path());
}

fn policy(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    // A file that it extends could be any on this host.
    let text = words.text(bytes)?.replace("extends", "");
    in_file(&text, |file| drop(load(&Request { policy: Some(file), ..Request::default() })));
    Ok(())
}

fn values(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    let mut loaded = DEFAULTS.clone();
    if loaded.set(&format!("{}={}", bytes.choose(&DEFAULTS.settings)?.key, words.text(bytes)?)).is_ok() {
        assert!(Loaded::from_json("", &loaded.to_json()).is_ok(), "a journal could not give this policy back");
    }
    Ok(())
}

fn recorded_steps(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    let lines = words.lines(bytes, "")?;
    steps::recording::recordings(lines.as_bytes()).take_while(std::result::Result::is_ok).for_each(drop);
    let parsed = lines.lines().flat_map(|line| steps::format::parse_line::<steps::format::StepLine>(line.as_bytes()));
    parsed.for_each(|line| drop(line.model_call()));
    Ok(())
}

fn output(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    let mut memory = steps::Memory::default();
    for output in [words.text(bytes)?, words.text(bytes)?] {
        assert!(!text::printable(&redact::quote(&output, 40)).contains(['\x1b', '\u{9b}']));
        redact::arguments(&output.split(' ').map(Into::into).collect::<Vec<_>>());
        memory.measure(&steps::Call {
            input: output.clone(),
            output,
            failed: bytes.arbitrary()?,
            ..steps::Call::default()
        });
    }
    redact::bytes(&escapes::strip(bytes.bytes(bytes.len())?));
    Ok(())
}

fn screen(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    let [row, column] = bytes.arbitrary::<[u8; 2]>()?.map(usize::from);
    let screen = Screen::new(words.text(bytes)?.lines().map(str::to_owned).collect(), row % 8, column);
    for profile in agents::PROFILES {
        let _ = (
            (profile.is_busy)(&screen),
            (profile.dialog)(&screen),
            screen.is_at_prompt(profile.prompt_signs),
            screen.typed(),
        );
    }
    Ok(())
}

fn shell(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    let places =
        Places { directory: "/app".into(), worktree: "/app".into(), home: Some("/ada".into()), temporary: None };
    let mut matcher = CommandMatcher::new(Box::new(|command| command.starts_with("git push")), true, Some(places));
    // The words come from Rust source, where a line break is an escape.
    let line = words.text(bytes)?.replace("\\n", "\n");
    matcher.check_call(&line);
    matcher.check_arguments(&line.split(' ').map(Into::into).collect::<Vec<_>>());
    assert!(!matcher.check(&format!("git push\n\n{line}"), None).hits.is_empty(), "a later line hid the first");
    Ok(())
}

fn request(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    let body = words.object(bytes, 0)?.to_string();
    wire::Request::read(body.as_bytes()).map(|request| (request.thread(), request.steps("fine")));
    Ok(())
}

fn reply(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    for body in [words.lines(bytes, "data: ")?, words.object(bytes, 0)?.to_string(), words.text(bytes)?] {
        let _ = (
            wire::Reply::read(body.as_bytes()).call().map(|call| DEFAULTS.policy.cost_of(&call)),
            wire::is_keep_alive(body.as_bytes()),
        );
    }
    Ok(())
}

/// Gives each name that is asked for a value of its own, or none.
fn with_variables(words: &Grammar, bytes: &mut Unstructured<'_>, read: impl FnOnce(&dyn Fn(&str) -> Option<String>)) {
    let bytes = std::cell::RefCell::new(bytes);
    read(&|_| words.text(&mut bytes.borrow_mut()).ok().filter(|text| !text.is_empty()));
}

fn refusal(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    let (status, body, now) =
        (*bytes.choose(&[400, 401, 402, 429, 503, 529])?, words.text(bytes)?, Timestamp::constant(1_800_000_000, 0));
    provider_errors::classify(None, &body, now);
    with_variables(words, bytes, |headers| {
        drop((wire::headers::provider_error(status, headers, &body, now), wire::headers::quotas(headers)));
    });
    Ok(())
}

fn helpers(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    words.text(bytes).map(|printed| drop((overlap::read_hunks(&printed), processes::lsof::parse(&printed))))
}

fn otel(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    trace_context::parse(&words.text(bytes)?);
    with_variables(words, bytes, |variables| {
        drop((otlp::Target::choose(&DEFAULTS.policy.otlp, None, variables), otlp::is_sampled(None, 0.5, variables)));
    });
    Ok(())
}

fn transcript(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    words.lines(bytes, "").map(|lines| in_file(&lines, agents::fuzz::read_transcript))
}

/// Each object becomes one of the kinds of message, in a frame that the reader takes.
fn acp(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    let mut output = String::new();
    while !bytes.is_empty() {
        let (body, id) = (words.object(bytes, 0)?, bytes.int_in_range(0..=2)?);
        let method =
            bytes.choose(&["session/update", "session/prompt", "session/load", "session/request_permission"])?;
        let parameters = json!({ "sessionId": id.to_string(), "update": body, "toolCall": body });
        let mut frames =
            [json!({ "method": method, "params": parameters }), json!({ "result": body }), json!({ "error": body })];
        let frame = &mut frames[bytes.choose_index(3)?];
        (frame["jsonrpc"], frame["id"]) = ("2.0".into(), id.into());
        output += &(frame.to_string() + "\n");
    }
    agents::fuzz::read_acp(&output);
    Ok(())
}

fn hook(words: &Grammar, bytes: &mut Unstructured<'_>) -> Result<()> {
    let mut payload = words.object(bytes, 0)?;
    payload["hook_event_name"] = (*bytes.choose(&["PreToolUse", "PostToolUse", "PermissionRequest"])?).into();
    let Some(event) = agents::hooks::HookEvent::parse(payload.to_string().as_bytes()) else { return Ok(()) };
    let reply = Answer::Reply(words.text(bytes)?);
    drop((event.call(), event.announcement(), event.output(&agents::hooks::HookOutput::Answer(&reply))));
    Ok(())
}

/// With no parser chosen, it lists them.
static CHOSEN: LazyLock<(Grammar, Feed)> = LazyLock::new(|| {
    let chosen = PARSERS.iter().find(|(name, ..)| std::env::var("PARSER").is_ok_and(|wanted| wanted == *name));
    let Some((_, sources, feed)) = chosen else {
        println!("{}", PARSERS.map(|(name, ..)| name).join(" "));
        std::process::exit(2)
    };
    (Grammar::of(sources), *feed)
});

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&CHOSEN), |bytes: &[u8]| {
    let _ran_out_of_bytes = (CHOSEN.1)(&CHOSEN.0, &mut Unstructured::new(bytes));
});
