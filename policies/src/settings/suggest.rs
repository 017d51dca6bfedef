//! Guesses which name a mistyped one was meant to be.

/// The nearest of the dotted `known` names. The right key in the wrong table counts as a typo.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase().replace(['-', ' '], "_");
    let (typed_table, typed_key) = split(&typed);
    let score = |name: &str| {
        let (table, key) = split(name);
        let abbreviated = typed_key.len() >= 4 && (key.contains(typed_key) || typed_key.contains(key));
        let similarity =
            strsim::normalized_damerau_levenshtein(typed_key, key).max(if abbreviated { 0.7 } else { 0.0 });
        (similarity >= 0.6).then(|| similarity + strsim::normalized_damerau_levenshtein(typed_table, table) / 2.0)
    };
    let scored = known.into_iter().filter_map(|name| Some((score(name)?, name)));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}
