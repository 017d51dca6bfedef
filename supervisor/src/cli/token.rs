//! `token`: prints the API's own token, and creates, lists and revokes named tokens.

use super::policy_options::PolicyOptions;
use super::print;
use crate::store::home::Home;
use crate::store::{secrets, tokens};
use crate::views::plain;
use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use loopwarden_policies::PageUrl;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use qrcode::render::unicode::Dense1x2;
use serde_json::json;
use std::io::IsTerminal;

const DETAILS: &str = "\
Give this command the --policy or --set of `serve`, if those name a token. The token that it prints has no name, and \
can only be replaced. A named token is revoked from its next request on, though a stream of events that it has open \
goes on. A read-only token sees all that the page shows, diffs and output included.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print the token as a QR code that signs a phone in to the page at serve.url
    #[arg(long, global = true)]
    qr: bool,
    #[command(flatten)]
    policy: PolicyOptions,
}

#[derive(Subcommand)]
enum Action {
    /// Make a token for one person or program, and print it once
    Create {
        /// The name under which the audit log lists what is done with it
        #[arg(value_parser = name)]
        name: String,
        /// It can see everything, and change nothing
        #[arg(long)]
        read_only: bool,
    },
    /// List the named tokens
    List(super::JsonFlag),
    /// End a named token at once
    Revoke { name: String },
}

fn name(name: &str) -> Result<String> {
    let is_plain = name.chars().all(|sign| sign.is_alphanumeric() || "-_.@".contains(sign));
    ensure!(is_plain && (1..=60).contains(&name.len()), "a name has up to 60 letters, digits and the signs - _ . @");
    Ok(name.to_owned())
}

pub fn execute(options: &Options) -> Result<()> {
    let (home, settings) = (Home::locate()?, options.policy.load()?.policy.serve);
    let missing = "a phone needs the page's address: set serve.url, such as \"https://night.example.org\"";
    let page = options.qr.then(|| settings.url.0.context(missing)).transpose()?;
    let token = match (&options.action, &settings.token.0) {
        (None, Some(secret)) => secrets::reveal("serve.token", secret)?,
        (None, None) => crate::daemon::generated_token(&home)?,
        (Some(Action::Create { name, read_only }), _) => {
            let token = tokens::create(&home, name, *read_only)?;
            super::record(&home, "create-token", name, read_only.then_some("read-only"));
            token
        }
        (Some(Action::Revoke { name }), _) => {
            return tokens::revoke(&home, name).map(|()| super::record(&home, "revoke-token", name, None));
        }
        (Some(Action::List(flag)), _) => return list(&tokens::all(&home)?, flag.json),
    };
    match page {
        Some(page) => print_code(&page, &token),
        None => print::line(token),
    }
}

fn list(all: &[tokens::NamedToken], as_json: bool) -> Result<()> {
    if as_json {
        let entries =
            all.iter().map(|one| json!({ "name": one.name, "read_only": one.read_only, "created_at": one.created_at }));
        return print::json(&entries.collect::<Vec<_>>());
    }
    let access = |read_only| if read_only { "read-only" } else { "full" }.to_owned();
    let rows = all.iter().map(|one| [one.name.clone(), access(one.read_only), plain::local_time(one.created_at)]);
    print::headed_table_or(
        "no named tokens; `loopwarden token create NAME` makes one",
        &["NAME", "ACCESS", "CREATED"],
        rows,
    )
}

fn print_code(page: &PageUrl, token: &str) -> Result<()> {
    // A browser sends no fragment, so the token is in no proxy's log.
    let link = page.with_fragment(&format!("token={}", utf8_percent_encode(token, NON_ALPHANUMERIC)));
    let picture = qrcode::QrCode::new(link)?.render::<Dense1x2>().build();
    // Black on white whatever the terminal's colours, since not every camera reads the reverse.
    let (start, end) = if std::io::stdout().is_terminal() { ("\x1b[30;107m", "\x1b[m") } else { ("", "") };
    print::raw(picture.lines().flat_map(|line| [start, line, end, "\n"]).collect::<String>())?;
    print::line("Whoever scans this is signed in with the token.")
}
