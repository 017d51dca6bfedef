//! Points an agent at the gateway through its variables and arguments, and keeps each upstream that the user had set.

use super::accounts::Variables;
use super::adapter::{Profile, profile_of};
use crate::processes::Entry;
use crate::shell::CommandMatcher;
use loopwarden_model::AgentKind;
use std::ffi::OsString;
use std::path::PathBuf;

#[derive(Clone)]
pub struct Route {
    pub name: String,
    pub upstream: String,
    /// The upstream's host, with a short digest of where the credentials come from.
    pub account: String,
}

pub struct Router<'a> {
    pub variables: Variables<'a>,
    /// `None` when only the account is wanted.
    gateway: Option<&'a str>,
    policy_upstream: Option<&'a str>,
    /// A private folder for files that the agent is given.
    pub folder: Option<PathBuf>,
    pub arguments: Vec<OsString>,
    /// The route that the command most likely uses comes last.
    pub routes: Vec<Route>,
    pub settings: Vec<(String, String)>,
    /// What is not routed, and why.
    pub gaps: Vec<String>,
}

pub const ANTHROPIC: Service = Service {
    name: "anthropic",
    default: "https://api.anthropic.com",
    credentials: &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CONFIG_DIR"],
};
pub const OPENAI: Service =
    Service { name: "openai", default: "https://api.openai.com/v1", credentials: &["OPENAI_API_KEY"] };

#[derive(Clone, Copy)]
pub struct Service {
    pub name: &'static str,
    pub default: &'static str,
    /// The variables whose values tell this service's accounts apart.
    pub credentials: &'static [&'static str],
}

/// The account whose limits a command shares, if it is an agent CLI or a shell line that plainly starts just one.
pub fn account_of(arguments: &[OsString], variables: Variables<'_>) -> Option<String> {
    if let Some(profile) = profile_of(arguments[0].as_ref()) {
        return Some(account_of_cli(profile, arguments, variables));
    }
    let is_cli = |line: &str| line.split(' ').next().is_some_and(|program| profile_of(program.as_ref()).is_some());
    let line = arguments.join(" ".as_ref()).to_string_lossy().into_owned();
    // A variable or a setting in the line may choose another account.
    if line.contains('=') || !line.split([' ', '\n', ';', '|', '(', '&']).any(is_cli) {
        return None;
    }
    let hits = CommandMatcher::new(Box::new(is_cli), false, None).check_arguments(arguments).hits;
    let mut accounts = hits.iter().filter_map(|hit| {
        let words: Vec<OsString> = hit.command.split(' ').map(Into::into).collect();
        Some(account_of_cli(profile_of(words[0].as_ref())?, &words, variables))
    });
    accounts.next().filter(|first| accounts.all(|other| other == *first))
}

pub(super) fn account_of_process(profile: &Profile, process: &Entry) -> String {
    let mut arguments = process.arguments();
    // An interpreter and its options come before the program.
    arguments.drain(..arguments.iter().position(|word| (profile.is_program)(word.as_ref())).unwrap_or(0));
    arguments.resize(arguments.len().max(1), OsString::new());
    account_of_cli(profile, &arguments, &|name| process.variable(name))
}

/// The CLI's name stands for an account that cannot be told.
fn account_of_cli(profile: &Profile, arguments: &[OsString], variables: Variables<'_>) -> String {
    let name = profile.kind.to_string();
    let route = Router::plan(arguments, variables, None, None, None).routes.pop();
    route.filter(|route| profile.kind == AgentKind::Claude || route.name == name).map_or(name, |route| route.account)
}

impl<'a> Router<'a> {
    pub fn plan(
        arguments: &[OsString],
        variables: Variables<'a>,
        gateway: Option<&'a str>,
        policy_upstream: Option<&'a str>,
        folder: Option<PathBuf>,
    ) -> Self {
        let mut router = Self {
            variables,
            gateway,
            policy_upstream,
            folder,
            arguments: arguments.to_vec(),
            routes: Vec::new(),
            settings: Vec::new(),
            gaps: Vec::new(),
        };
        router.by_variable(ANTHROPIC, "ANTHROPIC_BASE_URL");
        router.by_variable(OPENAI, "OPENAI_BASE_URL");
        // The service that the user has configured is most likely the one in use.
        if router.variable("OPENAI_BASE_URL").is_none()
            && ["ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"].iter().any(|name| router.variable(name).is_some())
        {
            router.routes.reverse();
        }
        if let Some(profile) = profile_of(arguments[0].as_ref()) {
            (profile.route)(&mut router);
        }
        router
    }

    pub fn is_dry(&self) -> bool {
        self.gateway.is_none()
    }

    pub fn has_chosen_upstream(&self) -> bool {
        self.policy_upstream.is_some()
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        (self.variables)(name)?.into_string().ok().filter(|value| !value.trim().is_empty())
    }

    /// Returns the gateway URL that forwards to `user_url`, or else to the service's default.
    pub fn route(&mut self, name: &str, service: Service, user_url: Option<String>) -> String {
        // Some clients add the version to their base URL, and some expect it there.
        let has_version = |url: &str| url.trim_end_matches('/').matches('/').count() > 2;
        let fitted = |url: &str| match (url.trim_end_matches('/'), has_version(service.default)) {
            (url, true) if !has_version(url) => format!("{url}/v1"),
            (url, true) => url.to_owned(),
            (url, false) => url.trim_end_matches("/v1").to_owned(),
        };
        let upstream = self.policy_upstream.map(fitted).or(user_url).unwrap_or_else(|| service.default.to_owned());
        let upstream = upstream.trim().trim_end_matches('/').to_owned();
        let host = upstream.split(['/', '?']).nth(2).unwrap_or_default().rsplit('@').next().unwrap_or_default();
        let sources: Vec<_> = service.credentials.iter().filter_map(|name| self.variable(name)).collect();
        let account = format!("{host}-{}", crate::steps::short_digest(sources.join("\0").as_bytes()));
        self.routes.retain(|route| route.name != name);
        self.routes.push(Route { name: name.to_owned(), upstream, account });
        format!("{}/{name}", self.gateway.unwrap_or_default())
    }

    pub fn set(&mut self, variable: &str, value: String) {
        self.settings.retain(|(name, _)| name != variable);
        self.settings.push((variable.to_owned(), value));
    }

    pub fn add_gap(&mut self, gap: &str) {
        if !self.gaps.iter().any(|known| known == gap) {
            self.gaps.push(gap.to_owned());
        }
    }

    pub fn by_variable(&mut self, service: Service, variable: &str) {
        // Our variable would override a `.env` file, and the file's key would then go to the wrong provider.
        let names_it = |file: &&str| {
            let text = std::fs::read_to_string(file).unwrap_or_default();
            text.lines().any(|line| line.trim_start().trim_start_matches("export ").starts_with(variable))
        };
        let user_url = self.variable(variable);
        let file = [".env", ".env.local", ".gemini/.env"].into_iter().find(names_it);
        if let Some(file) = file.filter(|_| user_url.is_none() && self.policy_upstream.is_none()) {
            let advice = "export it, or set gateway.upstream";
            return self.add_gap(&format!("{file} sets {variable}, so those calls bypass the gateway; {advice}"));
        }
        let url = self.route(service.name, service, user_url);
        self.set(variable, url);
    }
}
