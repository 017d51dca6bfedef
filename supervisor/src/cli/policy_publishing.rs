//! `policy publish`, `search`, `import`, `recommend` and `publisher`.

use super::policy::PolicyArgs;
use super::print;
use crate::evolution::Evolution;
use crate::evolution::artifact::{Artifact, MAX_SIZE, Publisher};
use crate::evolution::remote::Remote;
use crate::os::stderr::print_message;
use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use loopwarden_policies::evolution::Variant;
use serde_json::{Value, json};
use std::io::Read;

const PUBLISH_DETAILS: &str = "\
The change goes to the remote's branch `loopwarden`, signed with Ed25519 and named by its SHA-256, with its lineage, \
its scope and the totals of its replay. It holds nothing from a run, except that advice is the text of a reply: read \
that before you publish it.

A remote may hold 2,000 changes of up to 16 KiB. An importer refuses one that is unsigned, altered, of a newer \
format or outside the bounds of `policy suggest`.";

#[derive(Subcommand)]
pub enum Command {
    /// Sign an adopted change, and push it to evolution.remote
    #[command(after_long_help = PUBLISH_DETAILS)]
    Publish {
        /// The change's id [default: the newest in force]
        id: Option<String>,
        #[command(flatten)]
        args: PolicyArgs,
    },
    /// List the changes published on the remote
    Search {
        /// List only entries with this text in their change, id or publisher
        text: Option<String>,
        #[command(flatten)]
        args: PolicyArgs,
    },
    /// Check and store a published change, without adopting it
    Import {
        #[arg(value_name = "ID|FILE")]
        source: String,
        #[command(flatten)]
        args: PolicyArgs,
    },
    /// Try each published or imported change on this host's runs, and say which to adopt and why
    Recommend(PolicyArgs),
    /// Print your own public key, for others' evolution.allow
    Publisher(PolicyArgs),
}

/// The one entry whose id starts with `start`. Fails if several do.
pub fn find_by_prefix<T>(all: Vec<(String, T)>, start: &str) -> Result<Option<(String, T)>> {
    let mut found = all.into_iter().filter(|(id, _)| !start.is_empty() && id.starts_with(start));
    let first = found.next();
    ensure!(found.next().is_none(), "several ids start with {start}; type more of the id");
    Ok(first)
}

fn entry(artifact: &Artifact) -> Value {
    let variant = artifact.variant();
    let body = &artifact.body;
    json!({ "id": variant.id, "digest": artifact.id, "publisher": body.publisher, "change": variant.change, "scope": variant.scope, "lineage": variant.lineage, "claimed": body.replay })
}

fn warn_refused(name: &str, why: &anyhow::Error) {
    print_message(format_args!("{name:.12} is refused: {why:#}"));
}

pub fn execute(command: &Command) -> Result<()> {
    match command {
        Command::Publisher(args) => {
            let id = Publisher::own(&args.evolution()?.store)?.id();
            print::json_or_line(args.json, &json!({ "publisher": id }), &id)
        }
        Command::Publish { id, args } => {
            let evolution = args.evolution()?;
            let is_wanted = |own: &String| {
                evolution.loaded.variants.contains(own) && id.as_ref().is_none_or(|id| own.starts_with(id))
            };
            let adoption = evolution.history()?.into_iter().rfind(|adoption| is_wanted(&adoption.variant.id));
            let adoption = adoption
                .context("only a variant that is in force can be published; `loopwarden policy history` lists them")?;
            let artifact = Publisher::own(&evolution.store)?.sign(adoption.variant, adoption.replay)?;
            Remote::of(&evolution)?.publish(&artifact)?;
            let line = format!("published {} as publisher {}", artifact.variant().id, artifact.body.publisher);
            print::json_or_line(args.json, &entry(&artifact), line)
        }
        Command::Search { text, args } => {
            let mut artifacts = args.evolution()?.published(warn_refused)?;
            artifacts.retain(|found| {
                text.as_ref().is_none_or(|text| entry(found).to_string().to_lowercase().contains(&text.to_lowercase()))
            });
            if args.json {
                return print::json(&artifacts.iter().map(entry).collect::<Vec<_>>());
            }
            let row = |found: &Artifact| {
                [found.variant().id, format!("by {:.12}", found.body.publisher), found.body.variant.change.to_string()]
            };
            print::table_or("nothing was found", artifacts.iter().map(row))
        }
        Command::Import { source, args } => {
            let evolution = args.evolution()?;
            let artifact = fetch(&evolution, source).with_context(|| format!("{source} is refused"))?;
            evolution.store.keep_import(&artifact)?;
            let Variant { id, change, .. } = artifact.variant();
            let line = format!("imported {id}: {change}; `loopwarden policy adopt {id}` tries it and adopts it");
            print::json_or_line(args.json, &entry(&artifact), line)
        }
        Command::Recommend(args) => recommend(&args.evolution()?, args.json),
    }
}

fn fetch(evolution: &Evolution, source: &str) -> Result<Artifact> {
    if source.contains(['/', '.']) {
        let mut bytes = Vec::new();
        std::fs::File::open(source)?.take(MAX_SIZE as u64 + 1).read_to_end(&mut bytes)?;
        return Artifact::read(bytes, None, &evolution.loaded);
    }
    let found = find_by_prefix(Remote::of(evolution)?.files()?, source)?;
    let (name, bytes) = found.context("the remote has no such id; `loopwarden policy search` lists them")?;
    Artifact::read(bytes?, Some(&name), &evolution.loaded)
}

fn recommend(evolution: &Evolution, as_json: bool) -> Result<()> {
    let has_remote = evolution.loaded.policy.evolution.remote.0.is_some();
    let mut artifacts = if has_remote { evolution.published(warn_refused)? } else { Vec::new() };
    for (name, bytes) in evolution.store.imports() {
        if artifacts.iter().all(|known| known.id != name) {
            match Artifact::read(bytes, Some(&name), &evolution.loaded) {
                Ok(artifact) => artifacts.push(artifact),
                Err(why) => warn_refused(&name, &why),
            }
        }
    }
    let past_runs = evolution.past_runs()?;
    let assess = |artifact| Ok((artifact, evolution.assess(artifact, &past_runs)?));
    let mut assessed: Vec<_> = artifacts.iter().map(assess).collect::<Result<_>>()?;
    assessed.sort_by_key(|(_, assessment)| {
        (!assessment.recommended, assessment.replay.map_or(usize::MAX, |comparison| comparison.candidate.false_stops))
    });
    evolution.adopt_automatically(&artifacts, &past_runs)?.into_iter().for_each(print_message);
    if as_json {
        let merged = assessed.iter().map(|(artifact, assessment)| {
            let mut entry = entry(artifact);
            entry["recommended"] = assessment.recommended.into();
            entry["reasons"] = json!(assessment.reasons);
            entry["replay"] = json!(assessment.replay);
            entry
        });
        return print::json(&merged.collect::<Vec<_>>());
    }
    if assessed.is_empty() {
        return print::line("nothing has been published or imported");
    }
    assessed.into_iter().try_for_each(|(artifact, assessment)| {
        let verdict = if assessment.recommended { "recommended" } else { "not recommended" };
        print::line(format!("{}  {verdict}: {}", artifact.variant().id, artifact.body.variant.change))?;
        print::table(assessment.reasons.iter().map(|reason| [format!("  {reason}")]))?;
        super::policy_tuning::print_comparisons(assessment.replay.map(|comparison| ("runs", comparison)).as_slice())
    })
}
