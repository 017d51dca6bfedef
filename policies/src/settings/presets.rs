//! The built-in policies. `default` gives every key a value; the others change a few.

use toml::Table;

const DEFAULT: &str = include_str!("../../presets/default.toml");
const EXAMPLES: &str = include_str!("../../presets/examples.toml");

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

/// A new policy file that extends `preset`, with each key at its value there and an example of each block.
///
/// All that is commented out, and it has no section headers, so that any section can be appended.
pub fn starter_file(preset: &str) -> Option<String> {
    let changes: Table = find(preset)?.1.parse().ok()?;
    let mut file =
        format!("# Remove the # before a key to change it, or add sections at the end.\nextends = \"{preset}\"\n");
    let mut section = "";
    for line in DEFAULT.lines().skip_while(|line| !line.starts_with('[')) {
        if let Some((key, rest)) = line.split_once(" = ") {
            let (default, remark) = rest.split_once(" # ").unwrap_or((rest, ""));
            let changed = changes.get(section).and_then(|table| table.get(key)).map(ToString::to_string);
            let setting = format!("# {section}.{key} = {}", changed.as_deref().unwrap_or(default.trim()));
            let line = if remark.is_empty() { setting } else { format!("{setting:<39} # {remark}") };
            file.extend([&line, "\n"]);
        } else if line.starts_with('[') {
            section = line.trim_matches(['[', ']']);
            file.push('\n');
        }
    }
    file.push('\n');
    file.extend(EXAMPLES.lines().map(|line| if line.is_empty() { "\n".to_owned() } else { format!("# {line}\n") }));
    Some(file)
}
