//! Hooks OpenCode with a plugin, which is added to the settings in `OPENCODE_CONFIG_CONTENT`.

use super::CONTENT;
use crate::agents::hooks::Attachment;
use anyhow::{Context, Result};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use serde_json::{Map, Value, json};

const PLUGIN: &str = include_str!("plugin.js");
const NOT_IN_A_URL: AsciiSet = CONTROLS.add(b' ').add(b'%').add(b'#').add(b'?').add(b'\\');
/// With any plugin, OpenCode waits for a package that ours does not use. Offline, its retries take over a minute.
const RETRIES: &str = "npm_config_fetch_retries";

pub fn attach(attachment: &mut Attachment<'_>) -> Result<()> {
    let mut given = attachment.variable(CONTENT).unwrap_or_else(|| "{}".to_owned());
    json_strip_comments::strip(&mut given)?;
    let mut content: Map<_, _> =
        serde_json::from_str(&given).with_context(|| format!("{CONTENT} is not a JSON object"))?;
    let borrowed = attachment.variable(RETRIES).is_none().then_some(RETRIES);
    let file = attachment.folder.join("loopwarden.js");
    let constants = json!({ "hook": attachment.hook, "ownVariable": borrowed });
    std::fs::write(&file, format!("const LOOPWARDEN = {constants};\n{PLUGIN}"))?;
    let url = format!("file://{}", percent_encode(file.as_os_str().as_encoded_bytes(), &NOT_IN_A_URL));
    let plugins = content.entry("plugin").or_insert(json!([])).as_array_mut();
    plugins.with_context(|| format!("`plugin` in {CONTENT} is not a list"))?.push(url.into());
    attachment.settings.push((CONTENT.to_owned(), Value::from(content).to_string()));
    attachment.settings.extend(borrowed.map(|name| (name.to_owned(), "0".to_owned())));
    Ok(())
}
