//! Runs the real agent CLIs against a scripted model, and real tmux. Start it with `tests/outside/run`.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(clippy::float_cmp, reason = "metrics are counts")]

mod acp;
mod agents;
mod background;
mod causes;
mod cluster;
mod containers;
mod continuations;
mod coverage;
mod dialogs;
mod doubts;
mod drill;
mod errors;
mod examples;
mod faults;
mod gateway;
mod headless;
mod healing;
mod healthy_programs;
mod hooks;
mod interactive;
mod langgraph;
mod manual;
mod monitoring;
mod notifiers;
mod orchestrator;
mod overhead;
mod page;
mod pane;
mod parking;
mod provider;
mod scripts;
mod sdks;
mod sending;
mod servers;
mod storage;
#[path = "../support/mod.rs"]
mod support;
mod telemetry;
mod tls;
mod wire;
