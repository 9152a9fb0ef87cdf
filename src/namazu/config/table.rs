//! A configuration's values by their dotted keys, whose case does not matter.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::Value;

/// By lowercase key.
#[derive(Default)]
pub struct Table(BTreeMap<String, Entry>);

struct Entry {
    key: String,
    value: Value,
    is_read: bool,
}

impl Table {
    pub fn new(value: Value) -> Result<Self> {
        ensure!(value.is_object() || value.is_null(), "expected a table of keys and values");
        let mut table = Self::default();
        table.add(String::new(), value)?;
        Ok(table)
    }

    fn add(&mut self, key: String, value: Value) -> Result<()> {
        match value {
            Value::Null => {}
            Value::Object(inner) => {
                let prefix = if key.is_empty() { key } else { key + "." };
                for (name, value) in inner {
                    self.add(format!("{prefix}{name}"), value)?;
                }
            }
            value => {
                if let Some(twin) = self.0.insert(key.to_lowercase(), Entry { key, value, is_read: false }) {
                    bail!("{} is given twice", twin.key);
                }
            }
        }
        Ok(())
    }

    fn find(&mut self, key: &str) -> Result<Option<&Value>> {
        let lowercase = key.to_lowercase();
        let is_inside =
            |inner: &str, outer: &str| inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('.'));
        for (other, entry) in &self.0 {
            ensure!(!is_inside(&lowercase, other), "{}: expected a table", entry.key);
            ensure!(!is_inside(other, &lowercase), "{key}: expected a value, not a table");
        }
        Ok(self.0.get_mut(&lowercase).map(|entry| {
            entry.is_read = true;
            &entry.value
        }))
    }

    /// Any value may be written as a string, so `parse` is given all as strings.
    pub fn get<T, E: Display>(&mut self, key: &str, parse: fn(&str) -> Result<T, E>) -> Result<Option<T>> {
        let text = self.find(key)?.map(|value| single(key, value)).transpose()?;
        text.map(|text| parse(&text).map_err(|error| anyhow!("{key}: {error}"))).transpose()
    }

    /// An empty one counts as none.
    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        Ok(self.get(key, str::parse::<String>)?.filter(|text| !text.is_empty()))
    }

    pub fn list(&mut self, key: &str) -> Result<Vec<String>> {
        match self.find(key)? {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => items.iter().map(|item| single(key, item)).collect(),
            Some(words) => Ok(single(key, words)?.split_whitespace().map(str::to_owned).collect()),
        }
    }

    pub fn unread(&self) -> impl Iterator<Item = &str> {
        self.0.values().filter(|entry| !entry.is_read).map(|entry| entry.key.as_str())
    }
}

fn single(key: &str, value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        // Without a fraction, it is written as an integer.
        Value::Number(number) if let Some(float) = number.as_f64().filter(|_| number.is_f64()) => {
            Ok(float.to_string())
        }
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => bail!("{key}: expected a single value, not {value}"),
    }
}
