//! The layering of the supervisor's source.

use crate::support::REPOSITORY;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type Imports = BTreeMap<String, BTreeSet<String>>;

/// The code of a file, or of all the files in a folder, without comment lines.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// The first name of each `crate::` path, including those in a group such as `crate::{a, b::{c, d}}`.
fn imported_modules(code: &str) -> BTreeSet<String> {
    let first_name = |path: &str| path.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let mut names = BTreeSet::new();
    for path in code.split("crate::").skip(1) {
        names.insert(first_name(path));
        let mut depth = 0;
        for (at, sign) in path.char_indices() {
            depth += i32::from(sign == '{') - i32::from(sign == '}');
            if depth <= 0 {
                break;
            } else if depth == 1 && matches!(sign, '{' | ',') {
                names.insert(first_name(&path[at + 1..]));
            }
        }
    }
    names
}

/// Follows imports from the last module of `path`, and returns a way back to the first.
fn find_cycle<'a>(imports: &'a Imports, path: &[&'a str]) -> Option<String> {
    imports.get(path[path.len() - 1])?.iter().find_map(|next| {
        let longer = [path, &[next]].concat();
        if path.len() > 1 && next == path[0] {
            Some(longer.join(" -> "))
        } else if path.contains(&next.as_str()) {
            None
        } else {
            find_cycle(imports, &longer)
        }
    })
}

#[test]
fn no_top_level_modules_import_each_other() {
    let mut imports = Imports::new();
    for entry in fs::read_dir(format!("{REPOSITORY}/supervisor/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap().to_owned();
        imports.entry(module).or_default().extend(imported_modules(&code(&path)));
    }
    assert_eq!(imports.keys().find_map(|module| find_cycle(&imports, &[module])), None);

    // The check itself must see a cycle that is hidden in a group and runs through a third module.
    imports.insert("store".to_owned(), imported_modules("use crate::{os::{self, x}, recovery::close_all};"));
    assert!(find_cycle(&imports, &["store"]).unwrap().starts_with("store -> recovery -> "));
    imports.insert("store".to_owned(), imported_modules("crate::gateway::account()"));
    assert_eq!(find_cycle(&imports, &["store"]).unwrap(), "store -> gateway -> ipc -> store");
}
