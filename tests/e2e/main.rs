//! Drives the real binary with real processes. The tests named `promise_…` guard the lines of `docs/promises.md`.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod checkpoints;
mod detached;
mod endings;
mod evidence;
mod forensics;
mod health;
mod identity;
mod jobs;
mod limits;
mod policy;
mod record;
mod stalls;
#[path = "../support/mod.rs"]
mod support;
mod sweep;
mod terminal;
mod transcripts;
mod transparency;
