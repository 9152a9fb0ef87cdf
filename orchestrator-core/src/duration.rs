//! Durations as users write them. Also an adapter for `#[serde(with = "duration")]`.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Keeps all arithmetic on deadlines far from overflow.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// For fields where the adapter does not fit, such as an `Option`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Written(#[serde(with = "self")] pub Duration);

pub fn parse(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= LONGEST => Ok(duration),
        Ok(_) => Err(format!("`{text}` is longer than the limit of 365 days")),
        Err(_) => Err(format!(
            "`{text}` is not a duration: write a number and a unit, such as 500us, 5ms, 1.5s or 2m"
        )),
    }
}

/// Three significant digits, for people.
pub fn brief(duration: Duration) -> String {
    let micros = duration.as_secs_f64() * 1e6;
    let (value, unit) = match micros {
        ..999.5 => (micros, "µs"),
        ..999_500.0 => (micros / 1e3, "ms"),
        _ => (micros / 1e6, "s"),
    };
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    let digits = format!("{value:.decimals$}");
    let digits = if decimals > 0 { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits };
    format!("{digits} {unit}")
}

pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_duration(*duration))
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    struct Text;

    impl de::Visitor<'_> for Text {
        type Value = Duration;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a duration in quotes and with a unit, such as \"5ms\" or \"60s\"")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Duration, E> {
            parse(text).map_err(E::custom)
        }
    }

    deserializer.deserialize_str(Text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_needs_a_unit() {
        assert_eq!(parse("1.5s"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse("80 ms"), Ok(Duration::from_millis(80)));
        assert_eq!(parse("80µs"), Ok(Duration::from_micros(80)));
        for bad in ["80", "", "-1s", "fast", "1000years"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn brief_keeps_three_digits() {
        let cases = [(0, "0 µs"), (100, "100 µs"), (1000, "1 ms"), (12_345, "12.3 ms"), (999_900, "1 s")];
        for (micros, text) in cases {
            assert_eq!(brief(Duration::from_micros(micros)), text);
        }
    }
}
