//! The built-in policies. `default` gives every key a value; the others change a few.

use toml::Table;

const DEFAULT: &str = include_str!("../../presets/default.toml");

pub const PRESETS: [(&str, &str); 3] = [
    ("default", DEFAULT),
    ("overnight", include_str!("../../presets/overnight.toml")),
    ("ci", include_str!("../../presets/ci.toml")),
];

pub fn find(name: &str) -> Option<(&'static str, &'static str)> {
    PRESETS.into_iter().find(|(preset, _)| *preset == name)
}

pub fn defaults() -> Table {
    DEFAULT.parse().expect("the default preset is valid TOML")
}

/// A new policy file that extends `preset` and shows each key, commented out, with the value it has there.
pub fn starter_file(preset: &str) -> Option<String> {
    let changes: Table = find(preset)?.1.parse().ok()?;
    let mut file = format!("# Remove the # before a key to change it.\nextends = \"{preset}\"\n");
    let mut section = "";
    for line in DEFAULT.lines().skip(1) {
        if let Some((key, rest)) = line.split_once(" = ") {
            let (default, remark) = rest.split_once(" # ").unwrap_or((rest, ""));
            let changed = changes.get(section).and_then(|table| table.get(key)).map(ToString::to_string);
            let setting = format!("# {key} = {}", changed.as_deref().unwrap_or(default.trim()));
            let line = if remark.is_empty() { setting } else { format!("{setting:<30}# {remark}") };
            file += &line;
        } else {
            section = line.trim_matches(['[', ']']);
            file += line;
        }
        file.push('\n');
    }
    Some(file)
}
