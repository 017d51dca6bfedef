//! The policy: its keys, their units, the presets, and how layers of them become one.

pub mod budget;
pub mod choices;
pub mod cost;
pub mod escalation;
pub mod evolution;
pub mod fleet;
pub mod health;
pub mod layers;
pub mod notify;
pub mod objective;
pub mod presets;
pub mod schema;
mod suggest;
pub mod telemetry;
pub mod units;

#[cfg(test)]
mod tests;
