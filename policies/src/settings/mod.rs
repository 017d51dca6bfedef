//! The policy: its keys, their units, the presets, and how layers of them become one.

pub mod budget;
pub mod cost;
pub mod escalation;
pub mod evolution;
mod files;
pub mod fleet;
pub mod health;
pub mod layers;
pub mod loops;
pub mod matches;
pub mod notify;
pub mod objective;
pub mod presets;
pub(crate) mod price_table;
pub mod require;
pub mod schema;
mod suggest;
pub mod telemetry;
pub mod units;

#[cfg(test)]
mod tests;
