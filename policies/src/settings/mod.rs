//! The policy: its keys, their units, the presets, and how layers of them become one.

pub mod health;
pub mod layers;
pub mod presets;
pub mod schema;
mod suggest;
pub mod units;

#[cfg(test)]
mod tests;
