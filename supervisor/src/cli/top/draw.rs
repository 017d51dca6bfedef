//! Draws `top`. All text from an agent goes through `plain`, which escapes control characters.

use super::{InputMode, Top};
use crate::views::decisions::Decision;
use crate::views::money;
use crate::views::overview::Overview;
use crate::views::plain::{or_dash, span};
use crate::views::row::Row;
use loopwarden_model::text::{bytes, excerpt, printable};
use loopwarden_model::{Outcome, State};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Layout;
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{self, Block, Borders, Cell, Paragraph, Table, TableState, Wrap};

const MAX_INCIDENTS: u16 = 5;

fn plain(text: &str) -> String {
    printable(&excerpt(text, 400))
}

fn colour(row: &Row) -> Color {
    match (row.outcome, row.state) {
        _ if row.in_doubt => Color::Magenta,
        _ if row.failed => Color::Red,
        _ if row.delivered => Color::Green,
        (Some(Outcome::Verified | Outcome::Done), _) => Color::Green,
        (Some(Outcome::HandedOver), _) | (None, State::NeedsHuman) => Color::Magenta,
        (Some(Outcome::Failed | Outcome::Lost), _) | (None, State::Stalled) => Color::Red,
        (Some(Outcome::Stopped), _) | (None, State::Throttled | State::Parked | State::Paused | State::Queued) => {
            Color::Yellow
        }
        (None, State::Idle | State::Unknown) => Color::Reset,
        (None, State::Verifying | State::Working | State::WaitingOnTool | State::WaitingOnModel | State::Ended) => {
            Color::Cyan
        }
    }
}

fn headline(Overview { totals, incidents, runs, .. }: &Overview) -> Line<'static> {
    let stalled = runs.iter().filter(|row| row.state == State::Stalled).count();
    let figure = |count: usize, what: &str, colour| {
        let style = if count > 0 { Style::new().fg(colour).bold() } else { Style::new().dim() };
        Span::styled(format!("  {count} {what}"), style)
    };
    Line::from(vec![
        " loopwarden ".bold().reversed(),
        figure(incidents.len(), "for you", Color::Magenta),
        figure(stalled, "stalled", Color::Red),
        figure(totals.live, "live", Color::Cyan),
        format!("  {}   in 12 h:", bytes(totals.memory_bytes)).dim(),
        figure(totals.results.delivered, "delivered", Color::Green),
        figure(totals.results.failed, "failed", Color::Red),
        format!("  {}", plain(&money(&totals.costs.sums))).bold(),
    ])
}

fn row(run: &Row) -> widgets::Row<'static> {
    let right = |text: String| Cell::from(Line::from(text).right_aligned());
    let since = if run.outcome.is_some() { run.started_at } else { run.state_since };
    let cost = run.cost.as_ref().map(|cost| {
        format!("{}{}", if cost.partial { "≥" } else { "" }, loopwarden_model::text::money(cost.amount, ""))
    });
    widgets::Row::new([
        Cell::from(plain(&run.task)),
        Cell::from(run.agent.to_string()).dim(),
        Cell::from(run.status.clone()).fg(colour(run)),
        right(span(since, run.ended_at)),
        right(run.steps.to_string()),
        right(or_dash(cost.as_deref().map(str::trim_end))),
        Cell::from(plain(&run.detail)).dim(),
    ])
}

pub fn all(frame: &mut Frame<'_>, top: &Top) {
    let overview = &top.overview;
    let rule = |title: String| Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(title);
    let waiting = u16::try_from(overview.incidents.len()).unwrap_or(u16::MAX).min(MAX_INCIDENTS);
    let heights = [Length(1), Length(waiting + waiting.min(1)), Fill(1), Length(3), Length(1)];
    let [head, needs, runs, detail, foot] = Layout::vertical(heights).areas(frame.area());
    frame.render_widget(headline(overview), head);
    let incidents = overview.incidents.iter().map(|Decision { incident, .. }| {
        let task = plain(incident.task.as_deref().unwrap_or("the fleet"));
        widgets::Row::new([
            Cell::from(task).bold(),
            Cell::from(incident.kind.to_string().replace('_', " ")).magenta(),
            Cell::from(plain(&incident.summary)),
        ])
    });
    let incidents = Table::new(incidents, [Length(22), Length(14), Fill(1)]).column_spacing(2);
    frame.render_widget(incidents.block(rule("─ Needs you ".to_owned())), needs);
    let heading = widgets::Row::new(["TASK", "AGENT", "STATE", "    FOR", "STEPS", "    COST", "WHY"]).dim();
    let widths = [Length(20), Length(8), Length(17), Length(7), Length(5), Length(8), Fill(1)];
    let table = Table::new(overview.runs.iter().map(row), widths)
        .header(heading)
        .block(rule("─ Runs ".to_owned()))
        .row_highlight_style(Style::new().bold())
        .highlight_symbol("▶ ")
        .column_spacing(2);
    frame.render_stateful_widget(table, runs, &mut TableState::new().with_selected(top.selected_index()));
    let task = top.row().map(|run| plain(&run.task)).unwrap_or_default();
    let (title, why) = top.row().map_or_else(
        || (String::new(), "No runs in the last 12 hours. Start one with `loopwarden run -- COMMAND`.".to_owned()),
        |run| (format!("─ {task} · {} ", run.id), plain(&run.detail)),
    );
    frame.render_widget(Paragraph::new(why).wrap(Wrap { trim: true }).block(rule(title)), detail);
    let prompt = match &top.mode {
        InputMode::ConfirmStop => format!("Stop {task}? Its files stay as they are. y/n").bold(),
        InputMode::Reply(text) => format!("Reply to {task} (Enter sends, Esc cancels): {}█", printable(text)).bold(),
        InputMode::Browse if top.notice.is_empty() => {
            "↑↓ choose   r reply   x acknowledge   a attach   s stop   q quit".dim()
        }
        InputMode::Browse => plain(&top.notice).yellow(),
    };
    let overflow =
        if matches!(top.mode, InputMode::Reply(_)) { prompt.width().saturating_sub(foot.width.into()) } else { 0 };
    frame.render_widget(Paragraph::new(prompt).scroll((0, overflow.try_into().unwrap_or(u16::MAX))), foot);
}
