//! Reads and rewrites a CLI's command line.

use std::ffi::OsString;

fn is_one_of(word: &OsString, names: &[&str]) -> bool {
    word.to_str().is_some_and(|word| names.contains(&word.split('=').next().unwrap_or_default()))
}

fn is_option(word: &OsString) -> bool {
    word.as_encoded_bytes().starts_with(b"-")
}

/// Takes each of these options out with its value, if it has one, and returns the values.
pub fn take_options(arguments: &mut Vec<OsString>, names: &[&str]) -> Vec<String> {
    let mut values = Vec::new();
    while let Some(place) = arguments.iter().take_while(|word| *word != "--").position(|word| is_one_of(word, names)) {
        let joined = arguments.remove(place).to_string_lossy().split_once('=').map(|(_, value)| value.to_owned());
        let follows = joined.is_none() && arguments.get(place).is_some_and(|next| !is_option(next));
        values.extend(if follows { Some(arguments.remove(place).to_string_lossy().into_owned()) } else { joined });
    }
    values
}

/// For options that take no value.
pub fn drop_flags(arguments: &mut Vec<OsString>, names: &[&str]) {
    arguments.retain(|word| !is_one_of(word, names));
}

pub fn insert(arguments: &mut Vec<OsString>, place: usize, words: &[&str]) {
    arguments.splice(place..place, words.iter().map(OsString::from));
}

pub fn position(arguments: &[OsString], names: &[&str]) -> Option<usize> {
    arguments.iter().position(|word| is_one_of(word, names))
}

pub fn has_option(arguments: &[OsString], names: &[&str]) -> bool {
    position(arguments, names).is_some()
}
