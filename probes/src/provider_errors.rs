//! Tells throttling, overload, a spent quota and a lost login apart, and reads when a limit resets.

use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use loopwarden_model::{ProviderError, ProviderErrorKind};
use regex::Regex;
use std::sync::LazyLock;

/// Starts every error that our gateway makes, so that it is not taken for the provider's when a CLI quotes it.
pub const GATEWAY_ERROR_PREFIX: &str = "loopwarden:";

const QUOTA: [&str; 8] = [
    "usage limit",
    "usage_limit",
    "hit your",
    "insufficient_quota",
    "credit balance",
    "insufficient balance",
    "perday",
    "exhausted your",
];
const LOGIN: [&str; 6] =
    ["authentication_", "invalid api key", "invalid x-api-key", "api key not valid", "oauth token", "run /login"];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// `error` is a provider's answer or a CLI's report of that answer, and never a tool's output.
pub fn classify(status: Option<u64>, error: &str, now: Timestamp) -> Option<ProviderError> {
    static STATUS: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?-u)(?:^|[ (\[=\x22]|:\x20?[\x20]|\x22:)(40[12]|429|50[0234]|529)\b"));
    let lower = error.to_lowercase();
    let has = |marks: &[&str]| marks.iter().any(|mark| lower.contains(mark));
    let kind = match status.or_else(|| STATUS.captures(error)?[1].parse().ok()) {
        _ if has(&[GATEWAY_ERROR_PREFIX]) => return None,
        Some(402) => ProviderErrorKind::QuotaSpent,
        None | Some(400 | 403 | 429) if has(&QUOTA) => ProviderErrorKind::QuotaSpent,
        Some(401) => ProviderErrorKind::LoginLost,
        None | Some(400 | 403) if has(&LOGIN) => ProviderErrorKind::LoginLost,
        Some(429) => ProviderErrorKind::Throttled,
        Some(500 | 502..=504 | 529) => ProviderErrorKind::Overloaded,
        None if has(&["rate limit", "rate_limit", "too many requests", "resource_exhausted"]) => {
            ProviderErrorKind::Throttled
        }
        None if has(&["overloaded", "high demand"]) => ProviderErrorKind::Overloaded,
        _ => return None,
    };
    let until = reset_from_fields(error, now).or_else(|| reset_from_clock_time(error, now, TimeZone::system()));
    Some(ProviderError { kind, until })
}

fn reset_from_fields(error: &str, now: Timestamp) -> Option<Timestamp> {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r#"(?-u)(?:"resets_at": ?|limit reached\|)(\d{10})|(?:"retryDelay": ?"|reset after )([\d.hms]*[hms])"#)
    });
    let found = FIELD.captures(error)?;
    match found.get(1) {
        Some(second) => Timestamp::from_second(second.as_str().parse().ok()?).ok(),
        None => now.checked_add(found[2].parse::<SignedDuration>().ok()?).ok(),
    }
}

/// Such as `resets 6:23pm (UTC)` or `Try again at Dec 27th, 2026 3:45 PM`. The seconds were cut off, so a minute is added.
fn reset_from_clock_time(error: &str, now: Timestamp, local: TimeZone) -> Option<Timestamp> {
    static CLOCK: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?i-u)(?:resets|again at) (?:([a-z]{3}) (\d\d?)[a-z]*,? (?:\d{4} )?(?:at )?)?(\d\d?)(?::(\d\d))? ?([ap])m(?: \(([\w/+-]+)\))?",
        )
    });
    let found = CLOCK.captures(error)?;
    let part = |place| found.get(place).map(|part| part.as_str());
    let zone = part(6).map_or(Some(local), |name| TimeZone::get(name).ok())?;
    let hour = part(3)?.parse::<i8>().ok()? % 12 + if part(5)?.eq_ignore_ascii_case("p") { 12 } else { 0 };
    let time = Time::new(hour, part(4).unwrap_or("0").parse().ok()?, 0, 0).ok()?;
    let today = now.to_zoned_datetime(zone.clone()).date();
    let days = match part(1).zip(part(2)) {
        Some((month, day)) => {
            [0, 1].map(|ahead| Date::strptime("%Y %b %d", format!("{} {month} {day}", today.year() + ahead)).ok())
        }
        None => [Some(today), today.tomorrow().ok()],
    };
    let moments = days.into_iter().filter_map(|day| zone.to_timestamp(day?.to_datetime(time)).ok());
    let mut resets = moments.map(|moment| moment + SignedDuration::from_mins(1));
    resets.find(|reset| *reset + SignedDuration::from_mins(5) > now)
}

#[cfg(test)]
mod tests {
    use super::*;
    use ProviderErrorKind::{LoginLost, Overloaded, QuotaSpent, Throttled};

    fn now() -> Timestamp {
        "2026-12-31T22:00:00Z".parse().unwrap()
    }

    #[test]
    fn the_four_provider_errors_are_told_apart_from_each_other_and_from_other_errors() {
        for (status, error, expected) in [
            (Some(429), r#"{"error":{"code":"insufficient_quota"}}"#, Some(QuotaSpent)),
            (Some(429), r#"You exceeded your current quota "quotaId":"RequestsPerMinute""#, Some(Throttled)),
            (Some(429), r#"You exceeded your current quota "quotaId":"RequestsPerDay""#, Some(QuotaSpent)),
            (None, "exceeded retry limit, last status: 429 Too Many Requests", Some(Throttled)),
            (None, "unexpected status 401 Unauthorized, url: http://127.0.0.1:529/v1", Some(LoginLost)),
            (None, "overloaded_error", Some(Overloaded)),
            (Some(400), "prompt is too long: 500 tokens over", None),
            (None, "cannot reach http://127.0.0.1:429/", None),
            (Some(402), "loopwarden: budget.tokens is spent", None),
        ] {
            assert_eq!(classify(status, error, now()).map(|provider_error| provider_error.kind), expected, "{error}");
        }
    }

    #[test]
    fn a_reset_is_read_as_each_program_words_it() {
        for (text, expected) in [
            ("resets 11:30pm (UTC)", "2026-12-31T23:31:00Z"),
            ("resets 3am (Asia/Tokyo)", "2027-01-01T18:01:00Z"),
            ("Try again at 12:05 AM.", "2027-01-01T00:06:00Z"),
            ("try again at Jan 2nd, 2027 3:45 PM.", "2027-01-02T15:46:00Z"),
            ("quota will reset after 1h2m3s.", "2026-12-31T23:02:03Z"),
            (r#"{"resets_at":1798761600}"#, "2027-01-01T00:00:00Z"),
        ] {
            let read = reset_from_fields(text, now()).or_else(|| reset_from_clock_time(text, now(), TimeZone::UTC));
            assert_eq!(read.unwrap().to_string(), expected, "{text}");
        }
    }
}
