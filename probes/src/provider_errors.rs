//! Tells throttling, overload, a spent quota and a lost login apart, and reads when a limit resets.

use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use loopwarden_model::{ProviderError, ProviderErrorKind};
use regex::Regex;
use std::sync::LazyLock;

/// Starts every error that our gateway makes, so that it is not taken for the provider's when a CLI quotes it.
pub const GATEWAY_ERROR_PREFIX: &str = "loopwarden:";

/// These outweigh the words of [`QUOTA`], which they often contain.
const THROTTLING: [&str; 2] = ["not your usage limit", "temporarily limiting"];
const NO_CAPACITY: [&str; 3] = ["model_capacity_ex", "no capacity available", "capacity exceeded"];
/// Google words a limit of seconds and one of hours alike.
const GOOGLE_LIMIT: [&str; 3] = ["exhausted your capacity", "resource_exhausted", "retry in "];
/// Gemini CLI itself waits out a limit of up to this long, and gives up on a longer one.
const LONGEST_THROTTLING: SignedDuration = SignedDuration::from_mins(5);
const QUOTA: [&str; 19] = [
    "usage limit",
    "usage_limit",
    "usagelimit",
    "usage_not_included",
    "hit your",
    "limit reached|",
    "insufficient_quota",
    "credit balance",
    "insufficient balance",
    "credits_balance",
    "quota_exhausted",
    "perday",
    "daily quota",
    "exhausted your",
    "terminalquotaerror",
    "spend limit",
    "spend_limit",
    "spending cap",
    "spend cap",
];
const LOGIN: [&str; 8] = [
    "authentication_",
    "invalid api key",
    "invalid x-api-key",
    "api key not valid",
    "api key expired",
    "unauthenticated",
    "oauth token",
    "run /login",
];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// `error` is a provider's answer or a CLI's report of that answer, and never a tool's output.
pub fn classify(status: Option<u64>, error: &str, now: Timestamp) -> Option<ProviderError> {
    static STATUS: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?-u)(?:^|[ (\[=\x22]|:\x20?[\x20]|\x22:)(40[12]|429|50[0234]|529)\b"));
    static NO_ALLOWANCE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?-u)\blimit: 0(?:$|[\x20,\]\n\\])"));
    let lower = error.to_lowercase();
    let has = |marks: &[&str]| marks.iter().any(|mark| lower.contains(mark));
    let is_soon = reset(error, now).map(|until| until <= now + LONGEST_THROTTLING);
    let kind = match status.or_else(|| STATUS.captures(error)?[1].parse().ok()) {
        Some(402) => ProviderErrorKind::QuotaSpent,
        None | Some(429) if has(&THROTTLING) => ProviderErrorKind::Throttled,
        None | Some(429 | 499) if has(&NO_CAPACITY) => ProviderErrorKind::Overloaded,
        // A daily quota comes with advice to retry in seconds, which says nothing of its reset.
        None | Some(429 | 499) if has(&["perday", "daily quota"]) || NO_ALLOWANCE.is_match(&lower) => {
            let error = of_kind(ProviderErrorKind::QuotaSpent, error, now)?;
            return Some(ProviderError { until: error.until.filter(|_| is_soon == Some(false)), ..error });
        }
        None | Some(429 | 499) if has(&GOOGLE_LIMIT) && is_soon == Some(false) => ProviderErrorKind::QuotaSpent,
        None | Some(429 | 499) if has(&GOOGLE_LIMIT[..1]) && (is_soon.is_some() || !has(&["quota_exhausted"])) => {
            ProviderErrorKind::Throttled
        }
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
    of_kind(kind, error, now)
}

/// An error whose kind a CLI has recorded, with the reset that its words give. `None` if it is our gateway's own.
pub fn of_kind(kind: ProviderErrorKind, error: &str, now: Timestamp) -> Option<ProviderError> {
    (!error.contains(GATEWAY_ERROR_PREFIX)).then(|| ProviderError { kind, until: reset(error, now) })
}

fn reset(error: &str, now: Timestamp) -> Option<Timestamp> {
    reset_from_fields(error, now).or_else(|| reset_from_clock_time(error, now, TimeZone::system()))
}

fn reset_from_fields(error: &str, now: Timestamp) -> Option<Timestamp> {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r#"(?-u)(?:"resets_at": ?|limit reached\|)(\d{10})|(?:retryDelay"?: ?["']|reset after |retry (?:in|after) )([\d.hms]*[hms])|again in ~(\d+) min"#,
        )
    });
    let found = FIELD.captures(error)?;
    match (found.get(1), found.get(3)) {
        (Some(second), _) => Timestamp::from_second(second.as_str().parse().ok()?).ok(),
        // pi rounds to the nearest minute.
        (_, Some(minutes)) => {
            now.checked_add(SignedDuration::from_mins(i64::from(minutes.as_str().parse::<u16>().ok()?) + 1)).ok()
        }
        (None, None) => now.checked_add(found[2].parse::<SignedDuration>().ok()?).ok(),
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
            (Some(429), "Server is temporarily limiting requests (not your usage limit)", Some(Throttled)),
            (
                Some(429),
                "You have exhausted your capacity on this model. Your quota will reset after 1s.",
                Some(Throttled),
            ),
            (
                None,
                "You have exhausted your capacity on this model. Your quota will reset after 3h2m.",
                Some(QuotaSpent),
            ),
            (Some(429), r#"You have exhausted your capacity "reason":"QUOTA_EXHAUSTED""#, Some(QuotaSpent)),
            (Some(429), r#"No capacity available for model "reason":"MODEL_CAPACITY_EXHAUSTED""#, Some(Overloaded)),
            (
                Some(429),
                "Quota exceeded for metric: requests, limit: 0, model: pro. Please retry in 20.5s.",
                Some(QuotaSpent),
            ),
            (Some(429), "Quota exceeded for metric: requests, limit: 0.5. Please retry in 20.5s.", Some(Throttled)),
            (Some(429), r#""status":"RESOURCE_EXHAUSTED","retryDelay":"7200s""#, Some(QuotaSpent)),
            (Some(400), "Your project has exceeded its monthly spending cap.", Some(QuotaSpent)),
            (Some(402), "loopwarden: budget.tokens is spent", None),
        ] {
            assert_eq!(classify(status, error, now()).map(|provider_error| provider_error.kind), expected, "{error}");
        }
    }

    #[test]
    fn a_daily_quota_does_not_reset_in_the_seconds_that_its_answer_advises() {
        let error = classify(Some(429), r#""quotaId":"RequestsPerDay","retryDelay":"34s""#, now());
        assert_eq!(error, Some(ProviderError { kind: QuotaSpent, until: None }));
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
