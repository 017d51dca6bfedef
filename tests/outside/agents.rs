//! Sets each real CLI up with a made-up key, and gives its command lines.

use crate::provider::{Provider, Turn, shell};
use crate::support::{REPOSITORY, Sandbox};
use serde_json::json;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Cli {
    Claude,
    Codex,
    OpenCode,
    Gemini,
    Copilot,
    Pi,
}

const KEY: &str = "not-a-real-key-11111111111111111111";

/// A repository in which every CLI starts without a question.
pub fn sandbox() -> Sandbox {
    furnished(Sandbox::new())
}

pub fn furnished(mut sandbox: Sandbox) -> Sandbox {
    let interfaces = std::fs::read_to_string("/proc/net/route").unwrap();
    assert!(interfaces.lines().count() <= 1, "these tests must have no network: start them with tests/outside/run");
    sandbox.sh(Sandbox::FIRST_COMMIT);
    let work = sandbox.work.display().to_string();
    let approved = json!({ "approved": [KEY[KEY.len() - 20..]] });
    let claude = json!({ "hasCompletedOnboarding": true, "customApiKeyResponses": approved, "projects": { &work: { "hasTrustDialogAccepted": true } } });
    sandbox.write("../home/.claude.json", claude.to_string());
    sandbox.write("../home/.codex/auth.json", json!({ "auth_mode": "apikey", "OPENAI_API_KEY": KEY }).to_string());
    sandbox.write("../home/.codex/config.toml", format!("projects.{work:?}.trust_level = 'trusted'"));
    let gemini = json!({ "security": { "auth": { "selectedType": "gemini-api-key" } } });
    sandbox.write("../home/.gemini/settings.json", gemini.to_string());
    let options = json!({ "baseURL": "{env:MODEL_URL}/v1", "apiKey": KEY });
    let provider = json!({ "npm": "@ai-sdk/openai-compatible", "options": options, "models": { "one": {} } });
    sandbox.set(
        "OPENCODE_CONFIG_CONTENT",
        json!({ "model": "scripted/one", "provider": { "scripted": provider } }).to_string(),
    );
    sandbox.write("../home/.copilot/config.json", json!({ "trustedFolders": [work] }).to_string());
    // Otherwise each home gets its own 235 MB of Copilot.
    sandbox.set("COPILOT_PKG_CACHE_HOME", format!("{REPOSITORY}/target/outside/copilot"));
    sandbox.set("COPILOT_OFFLINE", "true");
    sandbox.set("COPILOT_MODEL", "one");
    // pi takes its provider's address only from a file, so this writes a folder of settings for each provider.
    let provider =
        json!({ "baseUrl": "URL/v1", "api": "openai-completions", "apiKey": KEY, "models": [{ "id": "one" }] });
    sandbox.write("../home/.pi/agent/models.json", json!({ "providers": { "scripted": provider } }).to_string());
    sandbox.install(
        "pi-folder",
        r#"#!/bin/sh
        folder=~/.pi/${1##*:}; mkdir -p $folder ~/.pi/agent/sessions
        ln -sfn ../agent/sessions $folder/sessions; ln -sfn ../agent/extensions $folder/extensions
        sed "s|URL|$1|" ~/.pi/agent/models.json >$folder/models.json; echo $folder"#,
    );
    sandbox.set("GEMINI_API_KEY", KEY);
    sandbox.set("GEMINI_CLI_TRUST_WORKSPACE", "true");
    sandbox.set("ANTHROPIC_API_KEY", KEY);
    sandbox.set("SHELL", "/bin/bash");
    sandbox
}

impl Cli {
    /// A shell command for the full-screen interface that asks before it writes, with `wrapper` just before the program.
    pub fn asking(self, wrapper: &str, provider: &Provider) -> String {
        let url = &provider.url;
        match self {
            Self::Claude => format!("ANTHROPIC_BASE_URL={url} {wrapper} claude --permission-mode default"),
            Self::Codex => format!("{wrapper} codex -c openai_base_url={url}/v1"),
            Self::OpenCode => format!(r#"OPENCODE_PERMISSION='{{"bash":"ask"}}' MODEL_URL={url} {wrapper} opencode"#),
            Self::Gemini => format!("GOOGLE_GEMINI_BASE_URL={url} {wrapper} gemini -m gemini-2.5-flash"),
            Self::Copilot => format!("COPILOT_PROVIDER_BASE_URL={url}/v1 {wrapper} copilot"),
            Self::Pi => format!("PI_CODING_AGENT_DIR=$(pi-folder {url}) {wrapper} pi --offline --model scripted/one"),
        }
    }

    pub fn interactive(self, wrapper: &str, provider: &Provider) -> String {
        let asking = self.asking(wrapper, provider);
        match self {
            Self::Claude => format!("{asking} --allowedTools=Bash"),
            Self::Codex => format!("{asking} -s danger-full-access -c approval_policy=never"),
            Self::OpenCode => asking.replace(r#""ask""#, r#""allow""#),
            Self::Gemini | Self::Copilot => format!("{asking} --yolo"),
            Self::Pi => asking,
        }
    }

    pub fn headless(self, wrapper: &str, provider: &Provider) -> String {
        let interactive = self.interactive(wrapper, provider);
        match self {
            Self::Claude | Self::Gemini | Self::Copilot | Self::Pi => format!("{interactive} -p begin"),
            Self::Codex => format!("{} begin", interactive.replace(" codex ", " codex exec ")),
            Self::OpenCode => format!("{interactive} run begin"),
        }
    }

    /// What the screen shows once it takes a message.
    pub fn ready_mark(self) -> &'static str {
        match self {
            Self::Claude => "❯",
            Self::Codex => "›",
            Self::OpenCode => "ctrl+p commands",
            Self::Gemini => "Type your message",
            Self::Copilot => "/ commands",
            Self::Pi => "(auto)",
        }
    }

    /// A command for which it asks permission, and the words in which it asks.
    pub fn risky(self, command: &str) -> (Turn, &'static str) {
        let escalated =
            json!({ "cmd": command, "sandbox_permissions": "require_escalated", "justification": "to write" });
        match self {
            Self::Claude => (shell(command), "Do you want to proceed?"),
            Self::Codex => (Turn::Tool("exec_command", escalated), "Would you like to run the following command?"),
            Self::OpenCode => (shell(command), "Permission required"),
            Self::Gemini => (shell(command), "Allow execution of"),
            Self::Copilot => (shell(command), "Do you want to run this command?"),
            Self::Pi => unreachable!("pi asks for no permission"),
        }
    }

    /// Writes a new file with the CLI's own editing tool.
    pub fn writing(self, file: &std::path::Path) -> Turn {
        let content = "written by the agent";
        match self {
            Self::Claude => Turn::Tool("Write", json!({ "file_path": file, "content": content })),
            Self::Codex => {
                let patch = format!("*** Begin Patch\n*** Add File: {}\n+{content}\n*** End Patch", file.display());
                Turn::Tool("apply_patch", patch.into())
            }
            Self::OpenCode => Turn::Tool("write", json!({ "filePath": file, "content": content })),
            Self::Gemini => Turn::Tool("write_file", json!({ "file_path": file, "content": content })),
            Self::Copilot => Turn::Tool("create", json!({ "path": file, "file_text": content })),
            Self::Pi => Turn::Tool("write", json!({ "path": file, "content": content })),
        }
    }

    /// Asks "Which colour?", with the choices Red and Blue. Codex asks only when it plans, and Copilot in a form.
    pub fn question(self) -> Option<Turn> {
        let options = ["Red", "Blue"].map(|label| json!({ "label": label, "description": "a colour" }));
        let mut question = json!({ "question": "Which colour?", "header": "Colour", "options": options });
        let tool = match self {
            Self::Claude => {
                question["multiSelect"] = false.into();
                "AskUserQuestion"
            }
            Self::Codex | Self::Copilot | Self::Pi => return None,
            Self::OpenCode => "question",
            Self::Gemini => {
                question["type"] = "choice".into();
                "ask_user"
            }
        };
        Some(Turn::Tool(tool, json!({ "questions": [question] })))
    }

    pub fn delegation(self) -> Turn {
        match self {
            Self::Claude => Turn::Tool("Agent", json!({ "description": "help", "prompt": "help" })),
            Self::Codex => Turn::Tool("spawn_agent", json!({ "task_name": "help", "message": "help" })),
            Self::OpenCode => {
                Turn::Tool("task", json!({ "description": "help", "prompt": "help", "subagent_type": "general" }))
            }
            Self::Gemini => Turn::Tool("invoke_agent", json!({ "agent_name": "generalist", "prompt": "help" })),
            Self::Copilot => Turn::Tool(
                "task",
                json!({ "name": "help", "description": "help", "prompt": "help", "agent_type": "general-purpose" }),
            ),
            Self::Pi => unreachable!("pi has no sub-agents"),
        }
    }
}

/// Makes one test for each CLI, or for those that are named, from a function that takes a [`Cli`].
#[macro_export]
macro_rules! for_each_cli {
    ($test:ident) => {
        for_each_cli!($test: claude codex opencode gemini copilot pi);
    };
    ($test:ident: $($cli:ident)*) => {
        mod $test {
            $(#[test]
            fn $cli() {
                super::$test(stringify!($cli).parse().unwrap());
            })*
        }
    };
}

/// How long a person takes to answer. `ANSWER_AFTER=120 tests/outside/run dialogs hooks` shows that no CLI gives up.
pub fn time_to_answer() -> Duration {
    Duration::from_secs(std::env::var("ANSWER_AFTER").unwrap().parse().unwrap())
}

/// A sandbox that outlasts two slow answers.
pub fn slow_sandbox() -> Sandbox {
    furnished(Sandbox::lasting(Duration::from_mins(4) + 2 * time_to_answer()))
}
