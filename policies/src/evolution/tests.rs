use super::*;
use crate::Loaded;
use loopwarden_model::IncidentKind;

#[test]
fn a_variant_reaches_nothing_but_thresholds_within_bounds_and_visible_advice() {
    let mut loaded = Loaded::defaults(String::new());
    let threshold = |key: &str, value: &str| Change::Threshold { key: key.to_owned(), value: value.parse().unwrap() };
    let reachable = |setting: &&crate::settings::layers::Setting| {
        threshold(&setting.key, &setting.value.to_string()).apply_to(&loaded).is_ok()
    };
    assert_eq!(
        loaded.settings.iter().filter(reachable).map(|setting| &setting.key).collect::<Vec<_>>(),
        variant::THRESHOLDS
    );
    loaded.set("stall.patience.tool=off").unwrap();
    for (key, value) in [
        ("steps", "2"),
        ("steps", "51"),
        ("quiet", "'off'"),
        ("quiet", "'1m'"),
        ("quiet", "'5h'"),
        ("patience.tool", "'1h'"),
    ] {
        assert!(threshold(&format!("stall.{key}"), value).apply_to(&loaded).is_err(), "{key} = {value}");
    }
    for (text, is_valid) in [
        ("Use \"port\" 8080, s'il vous plaît. हिंदी", true),
        ("", false),
        ("a\nb", false),
        ("a\u{200b}b", false),
        ("a\u{e0041}", false),
    ] {
        let advice = Change::Advice { cause: "a".to_owned(), about: IncidentKind::Failure, text: text.to_owned() };
        assert_eq!(
            advice.apply_to(&loaded).map(|with| with.policy.advice[0].text.clone()).ok(),
            is_valid.then(|| text.to_owned())
        );
    }
}

#[test]
fn a_scope_is_the_thresholds_however_they_are_written() {
    let scope_with = |set: &str| {
        let mut loaded = Loaded::defaults(String::new());
        loaded.set(set).map(|()| scope(&loaded)).unwrap()
    };
    assert_eq!(scope_with("stall.quiet=900 seconds"), scope_with("run.label=shop"));
    assert_ne!(scope_with("stall.quiet=901 seconds"), scope_with("run.label=shop"));
}
