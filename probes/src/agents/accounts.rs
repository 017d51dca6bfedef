//! Where each CLI keeps its login, and which account it would bill. No secret is kept or shown.

use serde_json::Value;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub type Variables<'a> = &'a dyn Fn(&str) -> Option<OsString>;

pub enum Billing {
    /// Billed by use. The text describes the account.
    Plain(String),
    Subscription(String),
    /// A variable in the environment overrides a login.
    Overridden {
        variable: &'static str,
    },
}

/// The folder that `variable` names, or else `default` below the home folder.
pub fn folder(variables: Variables<'_>, variable: &str, default: &str) -> PathBuf {
    let set = |name| variables(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    set(variable).unwrap_or_else(|| set("HOME").unwrap_or_default().join(default))
}

pub fn json(file: &Path) -> Value {
    crate::files::read_json(file).unwrap_or_default()
}

pub fn first_set(variables: Variables<'_>, names: &[&'static str]) -> Option<&'static str> {
    names.iter().copied().find(|name| variables(name).is_some_and(|value| !value.is_empty()))
}

/// `key` names an environment variable that is set, and that the CLI prefers to `login`.
pub fn billing(key: Option<&'static str>, login: Option<String>, is_subscription: bool) -> Option<Billing> {
    match key {
        Some(variable) if is_subscription => Some(Billing::Overridden { variable }),
        Some(variable) => Some(Billing::Plain(format!("the account behind {variable}, by use"))),
        None => login.map(if is_subscription { Billing::Subscription } else { Billing::Plain }),
    }
}
