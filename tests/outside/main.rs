//! Runs the real agent CLIs against a scripted model, and real tmux. Start it with `tests/outside/run`.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(clippy::float_cmp, reason = "metrics are counts")]

mod agents;
mod cluster;
mod containers;
mod drill;
mod examples;
mod faults;
mod gateway;
mod headless;
mod healing;
mod healthy_programs;
mod interactive;
mod langgraph;
mod notifiers;
mod orchestrator;
mod page;
mod pane;
mod parking;
mod provider;
mod sending;
mod servers;
mod storage;
#[path = "../support/mod.rs"]
mod support;
mod telemetry;
mod wire;
