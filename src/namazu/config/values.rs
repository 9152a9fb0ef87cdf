//! Values as Go spells them.

use std::time::Duration;

use serde_json::{Number, Value};

const UNITS: [(&str, f64); 8] =
    [("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("μs", 1e3), ("ms", 1e6), ("s", 1e9), ("m", 60e9), ("h", 3600e9)];
/// The core's limit.
const LONGEST: Duration = Duration::from_hours(365 * 24);

pub fn boolean(text: &str) -> Result<bool, String> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err(format!("`{text}` is not true or false")),
    }
}

/// A negative one is off.
pub fn port(text: &str) -> Result<Option<u16>, String> {
    match text.parse::<i64>() {
        Ok(..0) => Ok(None),
        _ => text.parse().map(Some).map_err(|_| format!("`{text}` is no port from 0 to 65535")),
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let nanos = nanoseconds(text.strip_prefix('+').unwrap_or(text)).ok_or_else(|| {
        format!("`{text}` is not a duration: write numbers with units from ns to h, such as \"80ms\" or \"1m30.5s\"")
    })?;
    let duration = Duration::from_nanos(nanos.round() as u64);
    if duration > LONGEST {
        Err(format!("`{text}` is longer than the limit of 365 days"))
    } else {
        Ok(duration)
    }
}

fn nanoseconds(mut text: &str) -> Option<f64> {
    if text == "0" {
        return Some(0.0);
    }
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = None;
    while !text.is_empty() {
        let (number, rest) = text.split_at(text.find(|c| !is_numeric(c))?);
        let (unit, rest) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit)?;
        *total.get_or_insert(0.0) += number.parse::<f64>().ok()? * scale;
        text = rest;
    }
    total
}

/// serde would make a null of `nan`, which then counted as not given.
pub fn from_toml(value: toml::Value) -> Value {
    match value {
        toml::Value::Table(table) => table.into_iter().map(|(key, value)| (key, from_toml(value))).collect(),
        toml::Value::Float(float) if Number::from_f64(float).is_none() => float.to_string().into(),
        other => serde_json::json!(other),
    }
}

#[cfg(test)]
mod tests {
    use orchestrator_core::Dice;

    use super::*;

    #[test]
    fn a_duration_is_the_sum_of_its_parts() {
        assert_eq!(duration("+1m30.5s"), Ok(Duration::from_millis(90_500)));
        assert_eq!([duration("0"), duration(".5µs")], [0, 500].map(|nanos| Ok(Duration::from_nanos(nanos))));
        for bad in ["", "80", "80 ms", "1d", "-1s", "1e3s", "ms", "1.2.3s", "1s5", "9000h", "+"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
        let mut dice = Dice::new(1);
        for _ in 0..5000 {
            let (mut text, mut nanos) = (String::new(), 0);
            for _ in 0..=dice.below(3) {
                let (number, (unit, scale)) = (dice.below(500), *dice.pick(&UNITS).unwrap());
                text += &format!("{number}{unit}");
                nanos += number * scale as u64;
            }
            assert_eq!(duration(&text), Ok(Duration::from_nanos(nanos)), "{text}");
            let place = text.floor_char_boundary(dice.below(text.len() as u64) as usize);
            text.insert(place, *dice.pick(&[' ', '-', 'x', 'é']).unwrap());
            assert!(duration(&text).is_err(), "{text}");
        }
    }
}
