//! The tmux pane in which a person can see a run.

use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pane {
    /// Such as `%3`.
    pub id: String,
    /// The session, window and pane, such as `work:0.1`.
    pub name: String,
    /// The shell command that shows the pane.
    pub attach: String,
}

impl fmt::Display for Pane {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "tmux pane {} ({})", self.name, self.id)
    }
}
