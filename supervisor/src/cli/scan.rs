//! `scan`: tells on one screen what the agents' past conversations cost, and where they looped or waited.

use super::policy_options::PolicyOptions;
use super::print;
use crate::scan::{self, ConversationReport, Scan, Spending, size};
use crate::views::plain::{local_time, or_dash};
use anyhow::{Context, Result};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use loopwarden_model::Usage;
use loopwarden_model::text::{counted, excerpt, rounded};
use loopwarden_probes::agents::past::{self, Conversation};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

const DAYS_SHOWN: usize = 5;
const ROWS_SHOWN: usize = 3;
const SUMMARY_WIDTH: usize = 110;

const DETAILS: &str = "\
Spend is every recorded call at today's prices, as if billed by the token. Rows that a fork copied count once. A \
transcript shows no files or processes, so a loop may be reported that a live run would forgive, and silence is not \
judged. Time at dialogs is a lower bound, since an approved command looks like a slow one. The policy's stall, \
budget, deadline, command and parking rules are tried on each conversation alone, and nothing is verified.

--json gives {usage, model_calls, unmetered_calls, unpriced_models, cache_write_tokens, days, projects, models, \
conversations, unknown_rows, unreadable}. Each day, project and model is {usage, top_conversation}. A conversation \
is {id, agent, path, directory, prompt, started_at, ended_at, prompts, steps, model_calls, unmetered_calls, \
lacks_sub_agents, usage, context, dialog_seconds, usage_limit_seconds, loops, actions}, with its first 100 loops as \
{at, summary, usage} and actions as {at, action, summary}.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    /// Files or folders of conversations; by default, where each agent CLI keeps its own
    paths: Vec<PathBuf>,
    /// Leave out what happened earlier: a length of time, a time of day, or a date with an optional time
    #[arg(long, value_name = "T", value_parser = super::report::parse_since)]
    since: Option<Timestamp>,
    #[command(flatten)]
    policy: PolicyOptions,
    /// Print JSON, with every conversation
    #[arg(long)]
    json: bool,
}

pub fn execute(options: &Options) -> Result<()> {
    let mut loaded = options.policy.load()?;
    loaded.set("stall.quiet=off")?;
    let paths: Vec<_> = if options.paths.is_empty() {
        past::default_folders(&|name| std::env::var_os(name))
    } else {
        let resolve = |path: &PathBuf| path.canonicalize().with_context(|| format!("cannot read {}", path.display()));
        options.paths.iter().map(resolve).collect::<Result<_>>()?
    };
    let since = options.since.unwrap_or(Timestamp::MIN);
    let found = past::find(&paths, since);
    // A conversation in a database has no size of its own, so each also counts as one byte.
    let total = found.conversations.iter().map(Conversation::bytes).map(|bytes| bytes + 1).sum();
    let bar =
        ProgressBar::new(total).with_style(ProgressStyle::with_template("reading {wide_bar} {percent}%, {eta} left")?);
    let scan = scan::scan(found, &loaded.policy, since, |bytes| bar.inc(bytes + 1));
    bar.finish_and_clear();
    if options.json {
        return print::json(&scan);
    }
    if scan.conversations.is_empty() {
        let places: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        let since = options.since.map(|since| format!(" since {}", local_time(since))).unwrap_or_default();
        print::line(format!("No conversation{since} was found in {}.", places.join(", ")))?;
    } else {
        print_spending(&scan)?;
        print_loops(&scan.conversations)?;
        print_waits(&scan.conversations)?;
        print_actions(&scan.conversations, &loaded.name)?;
    }
    gaps(&scan).into_iter().try_for_each(print::line)
}

/// Such as `1.7M`.
#[expect(clippy::cast_precision_loss, reason = "it is rounded anyway")]
fn short(count: u64) -> String {
    let unit = [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|(size, _)| count as f64 >= *size);
    unit.map_or_else(|| count.to_string(), |(size, name)| format!("{:.1}{name}", count as f64 / size))
}

fn tokens(usage: &Usage) -> String {
    format!("{} in, {} out", short(usage.tokens.input_tokens), short(usage.tokens.output_tokens))
}

fn cost_or_tokens(usage: &Usage) -> String {
    usage.cost.as_ref().map_or_else(|| counted(usage.tokens.spent(), "token"), ToString::to_string)
}

fn largest_first<T>(items: impl IntoIterator<Item = T>, usage: impl Fn(&T) -> &Usage) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort_by(|one, other| size(usage(other)).partial_cmp(&size(usage(one))).unwrap_or(std::cmp::Ordering::Equal));
    items
}

fn print_spending(scan: &Scan) -> Result<()> {
    let mut by_agent = BTreeMap::new();
    for conversation in &scan.conversations {
        *by_agent.entry(conversation.agent).or_insert(0) += 1;
    }
    let by_agent: Vec<_> = by_agent.iter().map(|(agent, count)| format!("{agent} {count}")).collect();
    let steps = counted(scan.conversations.iter().map(|conversation| conversation.steps).sum::<u64>(), "step");
    let conversations = counted(scan.conversations.len(), "conversation");
    print::line(format!("{conversations} ({}), {steps}, tokens {}.", by_agent.join(", "), tokens(&scan.usage)))?;
    if let Some(cost) = &scan.usage.cost {
        print::line(format!("Billed by the token, they cost {cost}."))?;
    }
    print::line("")?;
    let days: Vec<_> = scan.days.iter().rev().collect();
    let projects = largest_first(&scan.projects, |(_, spending)| &spending.usage);
    let models = largest_first(&scan.models, |(_, spending)| &spending.usage);
    let section = |(noun, groups, shown): (&str, Vec<(&String, &Spending)>, usize)| {
        let part = if groups.len() > shown { format!(" ({shown} of {})", groups.len()) } else { String::new() };
        let heading = [&format!("{noun}{part}"), "COST", "TOKENS", "LARGEST CONVERSATION"].map(str::to_owned);
        let row = |(name, Spending { usage, top_conversation, .. }): (&String, &Spending)| {
            [name.clone(), or_dash(usage.cost.as_ref()), tokens(usage), top_conversation.clone()]
        };
        [heading].into_iter().chain(groups.into_iter().take(shown).map(row)).collect::<Vec<_>>()
    };
    let sections = [("DAY", days, DAYS_SHOWN), ("PROJECT", projects, ROWS_SHOWN), ("MODEL", models, ROWS_SHOWN)];
    print::table(sections.into_iter().flat_map(section))?;
    print::line("")
}

fn print_loops(conversations: &[ConversationReport]) -> Result<()> {
    let loops =
        conversations.iter().flat_map(|conversation| conversation.loops.iter().map(move |each| (conversation, each)));
    let loops = largest_first(loops, |(_, each)| &each.usage);
    if loops.is_empty() {
        return print::line("Loops: none.");
    }
    let mut all = Usage::default();
    for (_, each) in &loops {
        all += &loopwarden_model::ModelCall {
            tokens: each.usage.tokens,
            cost: each.usage.cost.clone(),
            ..Default::default()
        };
    }
    print::line(format!("Loops: {}, which used {}.", loops.len(), cost_or_tokens(&all)))?;
    for (conversation, each) in loops.into_iter().take(ROWS_SHOWN) {
        print::line(format!("  {}  {}  {}", conversation.id, local_time(each.at), cost_or_tokens(&each.usage)))?;
        print::line(format!("    {}", excerpt(&each.summary, SUMMARY_WIDTH)))?;
    }
    Ok(())
}

fn print_waits(conversations: &[ConversationReport]) -> Result<()> {
    let line = |title: &str, amount: fn(&ConversationReport) -> u64, shown: fn(u64) -> String| {
        let affected = conversations.iter().filter(|conversation| amount(conversation) > 0);
        let Some(most) = affected.clone().max_by_key(|conversation| amount(conversation)) else {
            return print::line(format!("{title}: none."));
        };
        let (all, count) = (affected.clone().map(amount).sum(), counted(affected.count(), "conversation"));
        print::line(format!("{title}: {} in {count}; {} in {}.", shown(all), shown(amount(most)), most.id))
    };
    let time = |seconds| rounded(Duration::from_secs(seconds));
    line("Waiting at dialogs", |conversation| conversation.dialog_seconds, time)?;
    line("Waiting at usage limits", |conversation| conversation.usage_limit_seconds, time)?;
    line("Compactions", |conversation| conversation.context.compactions.unwrap_or(0), |count| count.to_string())
}

fn print_actions(conversations: &[ConversationReport], policy: &str) -> Result<()> {
    let kinds = [("stop_run", "stopped"), ("park", "parked"), ("open_incident", "opened an incident in")];
    // Each conversation is listed once, with the strongest action.
    let strongest = |conversation: &ConversationReport| {
        let find = |(place, (kind, _)): (usize, &(&str, &str))| {
            Some((place, conversation.actions.iter().find(|action| action.action == *kind)?.summary.clone()))
        };
        kinds.iter().enumerate().find_map(find).map(|(place, summary)| (place, conversation.id.clone(), summary))
    };
    let mut affected: Vec<_> = conversations.iter().rev().filter_map(strongest).collect();
    affected.sort_by_key(|(place, ..)| *place);
    let describe =
        |alike: &[(usize, String, String)]| format!("{} {}", kinds[alike[0].0].1, counted(alike.len(), "conversation"));
    let done: Vec<_> = affected.chunk_by(|one, other| one.0 == other.0).map(describe).collect();
    let done = if done.is_empty() { "done nothing".to_owned() } else { done.join(", and ") };
    print::line(format!("Policy {policy} would have {done}."))?;
    print::table(
        affected.into_iter().take(ROWS_SHOWN).map(|(_, id, summary)| [format!("  {id}"), excerpt(&summary, 75)]),
    )
}

/// What the figures leave out.
fn gaps(scan: &Scan) -> Vec<String> {
    let mut gaps = Vec::new();
    if scan.unmetered_calls > 0 {
        gaps.push(format!(
            "Not counted: {} for compaction, which the CLIs do not record.",
            counted(scan.unmetered_calls, "model call")
        ));
    }
    let lacking = scan.conversations.iter().filter(|conversation| conversation.lacks_sub_agents).count();
    if lacking > 0 {
        gaps.push(format!(
            "Not counted: the sub-agents of {}, whose transcripts are missing.",
            counted(lacking, "conversation")
        ));
    }
    if !scan.unpriced_models.is_empty() {
        gaps.push(format!("No known price: {}.", scan.unpriced_models.iter().cloned().collect::<Vec<_>>().join(", ")));
    }
    for (agent, kinds) in &scan.unknown_rows {
        let kinds: Vec<_> = kinds.iter().map(|(kind, rows)| format!("{kind} ({rows})")).collect();
        gaps.push(format!(
            "Rows of {agent} that were not understood: {}.",
            excerpt(&kinds.join(", "), SUMMARY_WIDTH * 2)
        ));
    }
    if let Some(first) = scan.unreadable.first() {
        gaps.push(format!("Not fully read: {}, such as {first}.", counted(scan.unreadable.len(), "file")));
    }
    gaps
}
