//! What users ask for (the policy) and what follows from it (the pure run engine).

mod engine;
pub mod error_budget;
mod settings;

pub use engine::{Engine, replay};
pub use settings::health::{CheckTarget, HealthCheck};
pub use settings::layers::{Loaded, PolicyError, Request, load};
pub use settings::objective::{Objective, WhenSpent};
pub use settings::presets::{PRESETS, starter};
pub use settings::schema::{CheckpointSettings, Policy, StallAction, StallSettings, TraceMode, json_schema};
pub use settings::telemetry::{OtlpSettings, RetentionSettings, ServeSettings};
pub use settings::units::{Globs, Limit, Period, Secret};
