//! Values, numbered so that the checks compare integers.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use serde_json::Value as Json;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(u32);

impl Value {
    pub const ABSENT: Self = Self(0);
    pub const EMPTY_TEXT: Self = Self(1);
    /// In no history: what a register holds where a search starts in the middle.
    pub const ANY: Self = Self(u32::MAX);
}

pub struct Values {
    texts: Vec<Rc<str>>,
    by_text: FxHashMap<Rc<str>, Value>,
}

impl Values {
    pub fn new() -> Self {
        let mut values = Self { texts: Vec::new(), by_text: FxHashMap::default() };
        assert_eq!(
            [Json::Null, "".into()].map(|json| values.intern(json)),
            [Value::ABSENT, Value::EMPTY_TEXT]
        );
        values
    }

    pub fn intern(&mut self, json: Json) -> Value {
        *self.by_text.entry(canonical(json).to_string().into()).or_insert_with_key(|text| {
            self.texts.push(text.clone());
            Value(self.texts.len() as u32 - 1)
        })
    }

    /// Compact JSON, which is equal only for equal values.
    pub fn text(&self, value: Value) -> &str {
        &self.texts[value.0 as usize]
    }
}

/// Stores and shells respell values: 3 comes back as `"3"`, `"3\n"` or `3.0`. Taking two values for one
/// can hide a violation but never invent one.
pub fn canonical(json: Json) -> Json {
    match json {
        Json::String(text) => serde_json::from_str(&text).map_or_else(|_| text.trim().into(), canonical),
        Json::Number(number) => match number.as_f64() {
            Some(float) if number.is_f64() && float == float as i64 as f64 => (float as i64).into(),
            _ => number.into(),
        },
        Json::Array(items) => items.into_iter().map(canonical).collect(),
        Json::Object(fields) => fields.into_iter().map(|(name, field)| (name, canonical(field))).collect(),
        Json::Null | Json::Bool(_) => json,
    }
}
