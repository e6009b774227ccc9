//! A point in time, as a user writes it in a filter.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::Context;

use crate::text::units;

/// A point in time. One without a zone is in UTC, as every time that kspan prints is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment(pub SystemTime);

impl FromStr for Moment {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        let ago = text.trim_start_matches('-').trim_end_matches("ago");
        let relative = || SystemTime::now().checked_sub(units::parse_duration(ago).ok()?);
        absolute(&text.to_uppercase()).or_else(relative).map(Self).context(
            "this is not a time; write one such as 2h (ago), 2026-01-31 or 2026-01-31T05:00:00Z",
        )
    }
}

fn absolute(text: &str) -> Option<SystemTime> {
    let (date, rest) = text.split_at_checked(10).filter(|_| text.is_ascii())?;
    let rest = rest.trim_end_matches("UTC").trim_end_matches('Z');
    let rest = rest.strip_prefix('T').unwrap_or(rest).trim();
    // In a URL, a `+` that was not escaped arrives as a space.
    let (clock, zone) = rest.split_at(rest.find(['+', '-', ' ']).unwrap_or(rest.len()));
    let padding = "00:00:00".get(clock.len()..).unwrap_or_default();
    let local = humantime::parse_rfc3339(&format!("{date}T{clock}{padding}Z")).ok()?;
    if zone.is_empty() {
        return Some(local);
    }
    let digits = zone.trim_start_matches(['+', '-', ' ']).replace(':', "");
    let number: u64 = digits.parse().ok().filter(|_| digits.len() == 4)?;
    let offset = Duration::from_mins(number / 100 * 60 + number % 100);
    if zone.contains('-') { local.checked_add(offset) } else { local.checked_sub(offset) }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_time_may_be_written_in_the_usual_ways() {
        // From `date -ud 2026-01-31T05:00:00Z +%s`.
        let expected = Some(Moment(UNIX_EPOCH + Duration::from_secs(1_769_835_600)));
        for text in [
            "2026-01-31T05:00:00Z",
            "2026-01-31t05:00:00.000z",
            "2026-01-31 05:00",
            "2026-01-31 05:00:00 UTC",
            "2026-01-31T07:30:00+02:30",
            "2026-01-31T07:30:00 02:30",
            "2026-01-31 00:00:00 -0500",
        ] {
            assert_eq!(text.parse().ok(), expected, "{text}");
        }
        assert_eq!(
            "2026-01-31".parse::<Moment>().unwrap(),
            "2026-01-31T00:00:00Z".parse().unwrap()
        );
        for text in ["2h", "-2h", "2 hours ago"] {
            let age = text.parse::<Moment>().unwrap().0.elapsed().unwrap();
            assert_eq!(age.as_secs() / 3600, 2, "{text}");
        }
        for text in ["", "5", "01/02/2026", "2026-13-01", "2026-01-31 05:00 CET"] {
            assert!(text.parse::<Moment>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn any_text_is_a_time_or_gets_advice(text in "(2026-01-31)?[0-9TZ:+. \u{e9}-]{0,20}") {
            prop_assert!(text.parse::<Moment>().err().is_none_or(|error| error.to_string().contains("such as")));
        }
    }
}
