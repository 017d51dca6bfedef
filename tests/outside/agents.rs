//! Sets each real CLI up with a made-up key, and gives its command lines.

use crate::provider::Provider;
use crate::support::Sandbox;
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cli {
    Claude,
    Codex,
}

const KEY: &str = "not-a-real-key-11111111111111111111";

/// A repository in which every CLI starts without a question.
pub fn sandbox() -> Sandbox {
    let interfaces = std::fs::read_to_string("/proc/net/route").unwrap();
    assert!(interfaces.lines().count() <= 1, "these tests must have no network: start them with tests/outside/run");
    let mut sandbox = Sandbox::with_repository();
    let work = sandbox.work.display().to_string();
    let approved = json!({ "approved": [KEY[KEY.len() - 20..]] });
    let claude = json!({ "hasCompletedOnboarding": true, "customApiKeyResponses": approved, "projects": { &work: { "hasTrustDialogAccepted": true } } });
    sandbox.write("../home/.claude.json", claude.to_string());
    sandbox.write("../home/.codex/auth.json", json!({ "auth_mode": "apikey", "OPENAI_API_KEY": KEY }).to_string());
    sandbox.write("../home/.codex/config.toml", format!("projects.{work:?}.trust_level = 'trusted'"));
    sandbox.set("ANTHROPIC_API_KEY", KEY);
    sandbox.set("SHELL", "/bin/bash");
    sandbox
}

impl Cli {
    /// A shell command for the full-screen interface, with `wrapper` just before the program.
    pub fn interactive(self, wrapper: &str, provider: &Provider) -> String {
        let url = &provider.url;
        match self {
            Self::Claude => {
                format!("ANTHROPIC_BASE_URL={url} {wrapper} claude --permission-mode default --allowedTools=Bash")
            }
            Self::Codex => {
                format!("{wrapper} codex -c openai_base_url={url}/v1 -s danger-full-access -c approval_policy=never")
            }
        }
    }

    pub fn headless(self, wrapper: &str, provider: &Provider) -> String {
        let url = &provider.url;
        match self {
            Self::Claude => format!("{} -p begin", self.interactive(wrapper, provider)),
            Self::Codex => format!("{wrapper} codex exec -c openai_base_url={url}/v1 -s danger-full-access begin"),
        }
    }

    /// What the screen shows once it takes a message.
    pub fn ready_mark(self) -> &'static str {
        match self {
            Self::Claude => "❯",
            Self::Codex => "›",
        }
    }
}

/// Makes one test for each CLI from a function that takes a [`Cli`].
#[macro_export]
macro_rules! for_each_cli {
    ($test:ident) => {
        mod $test {
            use $crate::agents::Cli;

            #[test]
            fn claude() {
                super::$test(Cli::Claude);
            }

            #[test]
            fn codex() {
                super::$test(Cli::Codex);
            }
        }
    };
}
