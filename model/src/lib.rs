//! The vocabulary that every other crate shares: plain data, with no clock, file or process behind it.

mod action;
mod activity;
mod agent;
mod checkpoint;
mod finding;
mod health;
mod ids;
mod millis;
mod observation;
mod path;
mod process;
mod record;
mod report;
mod resources;
mod rounds;
mod step;
pub mod text;
mod verdict;

pub use action::{Action, Incident, IncidentKind};
pub use activity::{Activity, Evidence, Note, Resource};
pub use agent::{AgentId, AgentKind, State, Status, Tokens};
pub use checkpoint::{Checkpoint, LeftOut, Omission, Repository};
pub use finding::{Basis, Confidence, Finding, FindingKind};
pub use health::{CheckKind, CheckStatus, Health};
pub use ids::RunId;
pub use observation::{Observation, Role};
pub use path::StoredPath;
pub use process::{Ending, Process, ProcessId, Receipt, Signal, Spared};
pub use record::{Entry, JOURNAL_FORMAT, Mode, Opening, Record};
pub use report::{AgentReport, RunReport};
pub use resources::{Branch, BranchRole, Resources, TreeLine};
pub use rounds::{Round, RoundSource};
pub use step::{Novelty, Reply, Step};
pub use verdict::{Cause, CauseKind, Outcome, Verdict};
