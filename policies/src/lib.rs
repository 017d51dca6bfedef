//! The policy's settings, and the pure engines that act on them.

pub mod duplicate_work;
mod engine;
pub mod error_budget;
pub mod evolution;
pub mod fleet;
#[cfg(test)]
mod seeded;
mod settings;

pub use engine::{Engine, feedback, replay};
pub use globset::escape as escape_glob;
pub use settings::budget::{BudgetLimits, Ceiling};
pub use settings::escalation::{Advice, Autonomy, DoubtAction, MediatorSettings, Verify};
pub use settings::fleet::{ClusterSettings, SiblingSettings};
pub use settings::health::{CheckTarget, HealthCheck};
pub use settings::layers::{Loaded, PolicyError, Request, load};
pub use settings::loops::{Loop, Overlap};
pub use settings::matches::MatchContext;
pub use settings::notify::{Address, Notifier, Service};
pub use settings::objective::{Objective, WhenSpent};
pub use settings::presets::{PRESETS, starter_file};
pub use settings::schema::{CheckpointSettings, Policy, StallAction, TraceMode, json_schema};
pub use settings::telemetry::{LogFormat, OtlpSettings, PageUrl, RetentionSettings, ServeSettings};
pub use settings::units::{Globs, Limit, Period, Secret};
