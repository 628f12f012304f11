//! One document, checked against the schema and put into its long form.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use firesteel_proto::ByteSize;
use serde_json::{Map, Value};

use crate::Variables;
use crate::interpolate::Interpolator;
use crate::schema::{FILE, Shape};
use crate::yaml::{Content, Node, Tag, text_of};

/// The keys that lead to a value.
pub type Key = Vec<String>;

#[derive(Clone, Default)]
pub struct Document {
    pub content: Value,
    /// What it drops of that which it is laid over.
    pub dropped: Vec<Key>,
}

pub struct Reader<'a> {
    pub file: &'a Path,
    /// Where relative paths start.
    pub folder: &'a Path,
    pub variables: &'a Variables,
    pub interpolator: &'a Interpolator,
    /// The file and the line that last gave each key.
    pub places: &'a mut BTreeMap<Key, (PathBuf, usize)>,
}

/// Where the reader is, and what it has found so far.
#[derive(Default)]
struct Trail {
    key: Key,
    line: usize,
    dropped: Vec<Key>,
}

/// Without `.` and `..`, as text.
pub fn absolute(folder: &Path, path: &Path) -> PathBuf {
    let mut whole = PathBuf::new();
    for part in folder.join(path).components() {
        if part == Component::ParentDir { _ = whole.pop() } else { whole.push(part) }
    }
    whole
}

impl Reader<'_> {
    pub fn document(&mut self, node: Node) -> Result<Document> {
        let mut trail = Trail::default();
        let content = self
            .interpolated(node, &mut trail)
            .and_then(|value| self.long(value, &FILE, &mut trail));
        let line = (1..=trail.key.len()).rev().find_map(|end| self.places.get(&trail.key[..end]));
        let (file, line) = (self.file.display(), line.map_or(trail.line, |(_, line)| *line));
        let key =
            if trail.key.is_empty() { String::new() } else { format!(": {}", trail.key.join(".")) };
        Ok(Document {
            content: content.with_context(|| format!("{file}: line {line}{key}"))?,
            dropped: trail.dropped,
        })
    }

    /// After an error, `trail` leads to its cause.
    fn interpolated(
        &mut self,
        Node { line, tag, content, .. }: Node,
        trail: &mut Trail,
    ) -> Result<Value> {
        trail.line = line;
        if trail.key.len() <= 5 {
            self.places.insert(trail.key.clone(), (self.file.into(), line));
        }
        trail.dropped.extend(tag.map(|_| trail.key.clone()));
        let mut child = |key: String, node: Node| {
            let is_kept = node.tag != Some(Tag::Reset);
            trail.key.push(key);
            let value = self.interpolated(node, trail)?;
            anyhow::Ok(trail.key.pop().zip(is_kept.then_some(value)))
        };
        Ok(match content {
            Content::Scalar(Value::String(text)) => {
                self.interpolator.expand(&text, &|name| self.variables.get(name))?.into()
            }
            Content::Scalar(other) => other,
            Content::List(items) => {
                let items = (0..).zip(items).map(|(index, item)| child(format!("{index}"), item));
                items
                    .filter_map(Result::transpose)
                    .map(|item| Ok(item?.1))
                    .collect::<Result<_>>()?
            }
            Content::Map(entries) => {
                let entries =
                    entries.into_iter().filter_map(|(key, node)| child(key, node).transpose());
                Value::Object(entries.collect::<Result<_>>()?)
            }
        })
    }

    fn within(&self, key: &str, value: Value, shape: &Shape, trail: &mut Trail) -> Result<Value> {
        trail.key.push(key.into());
        self.long(value, shape, trail).inspect(|_| _ = trail.key.pop())
    }

    fn long(&self, value: Value, shape: &Shape, trail: &mut Trail) -> Result<Value> {
        let is_scalar = !value.is_array() && !value.is_object();
        Ok(match (shape, value) {
            (Shape::Any, value) | (_, value @ Value::Null) => value,
            (Shape::Short(lengthen, inner), value) if is_scalar => {
                self.long(lengthen(&text_of(&value))?, inner, trail)?
            }
            (
                Shape::Short(_, inner) | Shape::Idle(_, inner) | Shape::Impossible(_, inner),
                value,
            ) => self.long(value, inner, trail)?,
            (Shape::Words, Value::String(text)) => {
                shell_words::split(&text).context("cannot split it into words")?.into()
            }
            (Shape::Words, Value::Array(words)) => {
                words.iter().map(scalar).collect::<Result<_>>()?
            }
            (Shape::List(inner, _), Value::Array(items)) => {
                let mut all = Vec::new();
                for (index, item) in items.into_iter().enumerate() {
                    ensure!(!item.is_null(), "an item is empty");
                    trail.key.push(index.to_string());
                    for item in several(item, inner)? {
                        all.push(self.long(item, inner, trail)?);
                    }
                    trail.key.pop();
                }
                crate::merge::merged(Value::Array(Vec::new()), all.into(), shape)
            }
            (Shape::List(..), value) if is_scalar => self.long(vec![value].into(), shape, trail)?,
            (Shape::Entries, value) if !is_scalar => entries(value)?.into(),
            (Shape::Pairs(_), Value::Array(items)) => {
                let pair = |item: &Value| {
                    let text =
                        scalar(item).context("write KEY=VALUE, or a mapping without dashes")?;
                    Ok(text
                        .split_once('=')
                        .map_or((text.clone(), Value::Null), |(a, b)| (a.into(), b.into())))
                };
                self.long(
                    Value::Object(items.iter().map(pair).collect::<Result<_>>()?),
                    shape,
                    trail,
                )?
            }
            (Shape::Map(_, each), Value::Array(names)) if let Ok(each) = each.parse::<Value>() => {
                Value::Object(
                    names
                        .iter()
                        .map(|name| Ok((scalar(name)?, each.clone())))
                        .collect::<Result<_>>()?,
                )
            }
            (Shape::Keys(_) | Shape::Map(..) | Shape::Pairs(_), Value::Object(entries)) => {
                self.mapping(entries, shape, trail)?.into()
            }
            // The older way to name something external.
            (Shape::Flag, value @ Value::Object(_))
                if trail.key.last().is_some_and(|it| it == "external") =>
            {
                value
            }
            (Shape::Keys(_) | Shape::Map(..) | Shape::Pairs(_), _) => bail!("it must be a mapping"),
            (Shape::List(..) | Shape::Entries | Shape::Words, _) => bail!("it must be a list"),
            (Shape::Mode, Value::Number(bits)) => {
                format!("0{:o}", bits.as_u64().context("it is no mode")?).into()
            }
            (_, value) => self.typed(&scalar(&value)?, shape)?,
        })
    }

    fn mapping(
        &self,
        entries: Map<String, Value>,
        shape: &Shape,
        trail: &mut Trail,
    ) -> Result<Map<String, Value>> {
        let mut long = Map::new();
        for (key, value) in entries {
            match shape.of_key(&key) {
                Some(inner) => {
                    drop(long.insert(key.clone(), self.within(&key, value, inner, trail)?))
                }
                None if key.starts_with("x-") => {
                    long.extend(trail.key.is_empty().then_some((key, value)))
                }
                None => {
                    trail.key.push(key);
                    bail!("Compose has no such key")
                }
            }
        }
        if matches!(shape, Shape::Keys(_)) {
            if long.get("type").is_some_and(|kind| kind == "bind")
                && let Some(Value::String(source)) = long.get_mut("source")
            {
                *source = self.path(source)?;
            }
            if let Some(Value::Object(external)) = long.get("external").cloned() {
                long.extend(external.into_iter().chain([("external".into(), true.into())]));
            }
        }
        Ok(long)
    }

    fn path(&self, text: &str) -> Result<String> {
        let whole = match text.strip_prefix('~') {
            Some(rest) => {
                format!("{}/{rest}", self.variables.get("HOME").context("HOME is not set")?)
            }
            None if text.starts_with('/') => return Ok(text.into()),
            None => text.into(),
        };
        absolute(self.folder, whole.as_ref())
            .into_os_string()
            .into_string()
            .ok()
            .context("its path is not UTF-8")
    }

    fn typed(&self, text: &str, shape: &Shape) -> Result<Value> {
        let wrong = |kind: &str| anyhow!("{text:?} is not {kind}");
        Ok(match shape {
            Shape::Flag => match &*text.to_lowercase() {
                "true" | "yes" | "y" | "on" => true.into(),
                "false" | "no" | "n" | "off" => false.into(),
                _ => bail!(wrong("true or false")),
            },
            Shape::Integer => text.parse::<i64>().map_err(|_| wrong("a whole number"))?.into(),
            Shape::Number => Some(crate::yaml::plain(text))
                .filter(Value::is_number)
                .ok_or_else(|| wrong("a number"))?,
            Shape::Size if text == "-1" => text.into(),
            Shape::Size => {
                text.parse::<ByteSize>().map_err(anyhow::Error::msg)?.0.to_string().into()
            }
            Shape::Time => {
                go_time(humantime::parse_duration(text).map_err(|_| wrong("a time such as 1m30s"))?)
                    .into()
            }
            Shape::Mode => {
                format!("0{:o}", u16::from_str_radix(text, 8).map_err(|_| wrong("a mode"))?).into()
            }
            Shape::Context
                if text.contains("://")
                    || text.starts_with("git@")
                    || text.starts_with("service:") =>
            {
                text.into()
            }
            Shape::Path | Shape::Context => self.path(text)?.into(),
            _ => text.into(),
        })
    }
}

fn scalar(value: &Value) -> Result<String> {
    ensure!(
        !value.is_array() && !value.is_object(),
        "it must be a single value; put text that has `: ` in quotes"
    );
    Ok(text_of(value))
}

/// The items that one of a list stands for.
fn several(item: Value, shape: &Shape) -> Result<Vec<Value>> {
    Ok(match shape {
        Shape::Short(lengthen, _) if !item.is_object() => match lengthen(&scalar(&item)?)? {
            Value::Array(items) => items,
            one => vec![one],
        },
        _ => vec![item],
    })
}

fn entries(value: Value) -> Result<Vec<String>> {
    let Value::Object(entries) = value else {
        let joined =
            |text: String| if text.contains('=') { text } else { text.replacen(':', "=", 1) };
        return value
            .as_array()
            .into_iter()
            .flatten()
            .map(|item| scalar(item).map(joined))
            .collect();
    };
    let mut all = Vec::new();
    for (name, values) in &entries {
        for value in values.as_array().map_or(std::slice::from_ref(values), Vec::as_slice) {
            all.push(if value.is_null() {
                name.clone()
            } else {
                format!("{name}={}", scalar(value)?)
            });
        }
    }
    Ok(all)
}

/// As Go prints it.
fn go_time(time: Duration) -> String {
    let (seconds, nanos) = (time.as_secs(), f64::from(time.subsec_nanos()));
    let last = Duration::new(seconds % 60, time.subsec_nanos()).as_nanos() as f64 / 1e9;
    match seconds {
        0 if !time.is_zero() => format!("{}ms", nanos / 1e6),
        ..60 => format!("{last}s"),
        60..3600 => format!("{}m{last}s", seconds / 60),
        _ => format!("{}h{}m{last}s", seconds / 3600, seconds / 60 % 60),
    }
}
