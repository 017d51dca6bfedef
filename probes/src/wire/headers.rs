//! Reads quotas and reset times from a provider's response headers.

use crate::provider_errors;
use jiff::{SignedDuration, Timestamp};
use loopwarden_model::{ProviderError, ProviderErrorKind, Quota, QuotaWindow};

pub type Headers<'a> = &'a dyn Fn(&str) -> Option<String>;

fn number(headers: Headers<'_>, name: &str) -> Option<f64> {
    headers(name)?.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

fn moment(headers: Headers<'_>, name: &str) -> Option<Timestamp> {
    Timestamp::from_second(headers(name)?.trim().parse().ok()?).ok()
}

pub fn quotas(headers: Headers<'_>) -> Vec<Quota> {
    let windows = [("5h", QuotaWindow::Session), ("7d", QuotaWindow::Week)];
    let anthropic = windows.into_iter().filter_map(|(name, window)| {
        let name = format!("anthropic-ratelimit-unified-{name}");
        let used = number(headers, &format!("{name}-utilization"))?;
        Some(Quota { window, used, resets_at: moment(headers, &format!("{name}-reset")) })
    });
    let codex = ["x-codex-primary", "x-codex-secondary"].into_iter().filter_map(|name| {
        Some(Quota {
            used: number(headers, &format!("{name}-used-percent"))? / 100.0,
            window: QuotaWindow::lasting(number(headers, &format!("{name}-window-minutes"))?),
            resets_at: moment(headers, &format!("{name}-reset-at")),
        })
    });
    anthropic.chain(codex).collect()
}

fn retry_after(headers: Headers<'_>, now: Timestamp) -> Option<Timestamp> {
    let milliseconds = number(headers, "retry-after-ms");
    match milliseconds.map(|count| count / 1000.0).or_else(|| number(headers, "retry-after")) {
        Some(seconds) => now.checked_add(SignedDuration::try_from_secs_f64(seconds).ok()?).ok(),
        None => jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(headers("retry-after")?).ok(),
    }
}

pub fn provider_error(status: u16, headers: Headers<'_>, body: &str, now: Timestamp) -> Option<ProviderError> {
    if status == 429 && headers("anthropic-ratelimit-unified-status").is_some_and(|status| status == "rejected") {
        let until = moment(headers, "anthropic-ratelimit-unified-reset");
        return Some(ProviderError { kind: ProviderErrorKind::QuotaSpent, until });
    }
    let ProviderError { kind, until } = provider_errors::classify(Some(status.into()), body, now)?;
    let spent = || Quota::last_reset(&quotas(headers)).filter(|_| kind == ProviderErrorKind::QuotaSpent);
    Some(ProviderError { kind, until: spent().or_else(|| retry_after(headers, now)).or(until) })
}
