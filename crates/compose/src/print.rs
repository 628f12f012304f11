//! A project as `docker compose config` shows it.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::load::{Project, RESOURCES};
use crate::schema::Shape;

/// For these, the least value means something else than none.
const ALWAYS_KEPT: [&str; 11] = [
    "command",
    "entrypoint",
    "init",
    "attach",
    "required",
    "create_host_path",
    "scale",
    "replicas",
    "retries",
    "max_attempts",
    "content",
];

/// Drops the keys that say nothing.
pub fn prune(value: &mut Value, shape: &Shape) {
    match (value, shape.core()) {
        (Value::Array(items), Shape::List(inner, _)) => {
            items.iter_mut().for_each(|item| prune(item, inner))
        }
        (Value::Object(entries), Shape::Map(inner, _)) => {
            entries.values_mut().for_each(|it| prune(it, inner))
        }
        (Value::Object(entries), Shape::Keys(_)) => entries.retain(|key, value| {
            let Some(inner) = shape.of_key(key) else { return true };
            prune(value, inner);
            let is_empty = match value {
                Value::Null => return matches!(&**key, "command" | "entrypoint"),
                Value::Array(items) => items.is_empty(),
                Value::Object(entries) => {
                    entries.is_empty() && matches!(inner.core(), Shape::Map(..) | Shape::Pairs(_))
                }
                _ => *value == false || *value == "" || *value == 0,
            };
            !is_empty || ALWAYS_KEPT.contains(&&**key)
        }),
        _ => {}
    }
}

/// So that it can be read as a Compose file again.
fn escaped(value: Value) -> Value {
    match value {
        Value::String(text) => text.replace('$', "$$").into(),
        Value::Array(items) => items.into_iter().map(escaped).collect(),
        Value::Object(entries) => {
            entries.into_iter().map(|(key, value)| (key, escaped(value))).collect()
        }
        other => other,
    }
}

impl Project {
    /// These services, and only the resources that they use.
    pub fn config(&self, services: &[&String]) -> Value {
        let mut used =
            BTreeSet::from_iter(services.iter().flat_map(|name| self.resources_of(name)));
        used.extend(services.iter().map(|name| ("services", &***name)));
        let mut content = self.content.clone();
        for kind in RESOURCES.into_iter().chain(["services"]) {
            let entries = content.get_mut(kind).and_then(Value::as_object_mut);
            entries.into_iter().for_each(|it| it.retain(|name, _| used.contains(&(kind, name))));
        }
        prune(&mut content, &crate::schema::FILE);
        escaped(content)
    }
}

pub fn as_yaml(value: &Value) -> String {
    lines(value).into_iter().map(|line| line + "\n").collect()
}

fn lines(value: &Value) -> Vec<String> {
    let indented = |line: &String| format!("  {line}");
    match value {
        Value::Array(items) if !items.is_empty() => {
            let item = |item| {
                lines(item)
                    .into_iter()
                    .enumerate()
                    .map(|(at, line)| [["- ", "  "][at.min(1)], &line].concat())
            };
            items.iter().flat_map(item).collect()
        }
        Value::Object(entries) if !entries.is_empty() => {
            let entry = |(key, value): (&String, &Value)| match lines(value) {
                inner
                    if value.is_array() && inner != ["[]"]
                        || value.is_object() && inner != ["{}"] =>
                {
                    [format!("{}:", word(key))]
                        .into_iter()
                        .chain(inner.iter().map(indented))
                        .collect()
                }
                inner => vec![format!("{}: {}", word(key), inner.concat())],
            };
            entries.iter().flat_map(entry).collect()
        }
        Value::String(text) => vec![word(text)],
        other => vec![other.to_string()],
    }
}

/// In quotes, unless every reader of YAML takes it for text.
fn word(text: &str) -> String {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:=@".contains(c))
        && !text.ends_with(':')
        && !["y", "n", "yes", "no", "on", "off", "true", "false", "null"]
            .contains(&&*text.to_lowercase());
    if is_plain { text.into() } else { Value::from(text).to_string() }
}
