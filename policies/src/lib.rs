//! What users ask for (the policy) and what follows from it (the pure engines).

mod engine;
pub mod error_budget;
pub mod evolution;
pub mod fleet;
pub mod likeness;
#[cfg(test)]
mod seeded;
mod settings;

pub use engine::{Engine, replay};
pub use settings::budget::Allowance;
pub use settings::choices::{Loop, Overlap, Surroundings};
pub use settings::escalation::{Advice, Autonomy, MediatorSettings, Verify};
pub use settings::fleet::{ClusterSettings, SiblingSettings};
pub use settings::health::{CheckTarget, HealthCheck};
pub use settings::layers::{Loaded, PolicyError, Request, load};
pub use settings::notify::{Address, Notifier, Service};
pub use settings::objective::{Objective, WhenSpent};
pub use settings::presets::{PRESETS, starter};
pub use settings::schema::{CheckpointSettings, Policy, StallAction, StallSettings, TraceMode, json_schema};
pub use settings::telemetry::{OtlpSettings, RetentionSettings, ServeSettings};
pub use settings::units::{Globs, Limit, Period, Secret};
