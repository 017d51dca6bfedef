//! Drives the real binary with real processes. The tests named `promise_…` guard the lines of `docs/promises.md`.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(clippy::float_cmp, reason = "metrics are counts")]

mod admission;
mod budgets;
mod checkpoint_limits;
mod checkpoints;
mod costs;
mod daemon;
mod detached;
mod dialogs;
mod endings;
mod escalation;
mod evidence;
mod evolution;
mod forensics;
mod formats;
mod gateway;
mod health;
mod healthy_work;
mod identity;
mod incidents;
mod jobs;
mod layout;
mod lifecycle;
mod limits;
mod loops;
mod notifiers;
mod original_text;
mod otlp;
mod policy;
mod random_histories;
mod record;
mod replay;
mod restoring;
mod retention;
mod revert;
mod rounds;
mod scope;
mod secrets;
mod shims;
mod siblings;
mod stalls;
mod storage;
#[path = "../support/mod.rs"]
mod support;
mod sweep;
mod terminal;
mod transcripts;
mod transparency;
mod verification;
mod views;
mod watching;
