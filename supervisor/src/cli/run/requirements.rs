//! Applies `[require]` and the SLOs of `serve` to the policy of a run.

use crate::os::stderr::print_message;
use crate::store::home::Home;
use crate::store::serve_policy;
use anyhow::{Result, ensure};
use loopwarden_policies::Loaded;

/// Applies the policy's own `[require]`, and what the policy of `serve` demands of every run.
pub fn bind(mut loaded: Loaded, home: Option<&Home>, is_watch_only: bool) -> Result<Loaded> {
    if loaded.requires_anything() {
        loaded.tighten(&loaded.clone())?;
    }
    home.and_then(Home::other_owner).into_iter().for_each(print_message);
    if let Some(of_serve) = home.map(serve_policy::read).transpose()?.flatten() {
        let why = "the policy of `serve` has [require], which --watch-only would not enforce";
        ensure!(!is_watch_only || !of_serve.requires_anything(), why);
        loaded.tighten(&of_serve)?;
        loaded.add_binding_slos(&of_serve)?;
    }
    Ok(loaded)
}

/// Also says where a value that the user chose has given way. Lists are left out, since they are only added to.
pub fn bind_and_tell(asked_for: &Loaded, home: Option<&Home>, is_watch_only: bool) -> Result<Loaded> {
    let bound = bind(asked_for.clone(), home, is_watch_only)?;
    for own in asked_for.differences_from(&bound).filter(|own| own.source != "default" && !own.value.is_array()) {
        let (key, value) = (&own.key, &own.value);
        print_message(format_args!("[require] overrules {key} = {value}; `policy show` has the value in force"));
    }
    Ok(bound)
}
