//! Whether two JSON texts say the same. Numbers never pass through a float unless the sink's have.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

/// Anything deeper is equal only if it is spelled alike. No sink that respells takes as much.
const MAX_DEPTH: u32 = 128;
/// Meilisearch's parser can miss the nearest double by a few steps.
const ROUNDING: f64 = 4.0 * f64::EPSILON;

/// The order of fields, spacing and escapes do not count.
pub(super) fn is_equal(built: &str, stored: &str, rounds_numbers: bool) -> bool {
    is_equal_within(built, stored, rounds_numbers, MAX_DEPTH)
}

fn both<'a, T: Deserialize<'a>>(built: &'a str, stored: &'a str) -> Option<(T, T)> {
    serde_json::from_str(built).ok().zip(serde_json::from_str(stored).ok())
}

fn is_equal_within(built: &str, stored: &str, rounds: bool, depth: u32) -> bool {
    if built == stored || depth == 0 {
        return built == stored;
    }
    let inner = |a: &RawValue, b: &RawValue| is_equal_within(a.get(), b.get(), rounds, depth - 1);
    match built.as_bytes().first() {
        Some(b'{') => both::<BTreeMap<String, &RawValue>>(built, stored).is_some_and(|(a, b)| {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| inner(a, b))
        }),
        Some(b'[') => both::<Vec<&RawValue>>(built, stored)
            .is_some_and(|(a, b)| a.len() == b.len() && a.iter().zip(b).all(|(a, b)| inner(a, b))),
        Some(b'"') => both::<String>(built, stored).is_some_and(|(a, b)| a == b),
        _ => rounds && is_rounded(built, stored),
    }
}

fn is_rounded(built: &str, stored: &str) -> bool {
    let is_exact = built != "-0" && (built.parse::<i64>().is_ok() || built.parse::<u64>().is_ok());
    let numbers = built.parse::<f64>().ok().zip(stored.parse::<f64>().ok());
    !is_exact
        && numbers
            .is_some_and(|(a, b)| (a - b).abs() <= (a.abs() * ROUNDING).max(f64::MIN_POSITIVE))
}

#[cfg(test)]
mod tests {
    use super::is_equal;

    #[test]
    fn spelling_does_not_count_and_content_does() {
        let built = r#"{"a":[1,{"b":"é","c":null}],"d":1.10}"#;
        assert!(is_equal(built, r#"{ "d": 1.10, "a": [1, {"c": null, "b": "\u00e9"}] }"#, false));
        for other in [
            r#"{"a":[1,{"b":"é"}],"d":1.10}"#,
            r#"{"a":[{"b":"é","c":null},1],"d":1.10}"#,
            r#"{"a":["1",{"b":"é","c":null}],"d":1.10}"#,
            r#"{"a":[1,{"b":"é","c":null}],"d":1.10,"e":0}"#,
            r#"{"a":[1,{"b":"é","c":null}],"d":1.1000001}"#,
        ] {
            assert!(!is_equal(built, other, false) && !is_equal(built, other, true), "{other}");
        }
    }

    #[test]
    fn only_a_sink_that_rounds_may_round_and_never_a_64_bit_integer() {
        for (built, stored) in
            [("500.00", "500.0"), ("18446744073709551616", "1.8446744073709552e19")]
        {
            assert!(is_equal(built, stored, true) && !is_equal(built, stored, false));
        }
        assert!(!is_equal("9007199254740993", "9007199254740992", true));
    }
}
