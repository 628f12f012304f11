//! YAML as a tree that knows its lines, with aliases and `<<` resolved within stated limits.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use firesteel_proto::ByteSize;
use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};
use serde_json::Value;

const LARGEST_FILE: ByteSize = ByteSize::mib(4);
/// Of a file whose aliases have been expanded. Each value counts as 64 bytes more than its text.
const LARGEST_TREE: ByteSize = ByteSize::mib(64);
const DEEPEST: usize = 64;

#[derive(Clone, Debug)]
pub struct Node {
    /// That of its key, if it has one.
    pub line: usize,
    pub tag: Option<Tag>,
    pub content: Content,
    weight: u64,
    height: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tag {
    Reset,
    Override,
}

#[derive(Clone, Debug)]
pub enum Content {
    Scalar(Value),
    List(Vec<Node>),
    Map(BTreeMap<String, Node>),
}

/// Without a byte-order mark, and with plain line ends.
pub fn read_text(path: &Path) -> Result<String> {
    let (mut bytes, name) = (Vec::new(), path.display());
    fs_err::File::open(path)?.take(LARGEST_FILE.0 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE.0, "{name} is over the limit of {LARGEST_FILE}");
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.with_context(|| format!("{name} is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// Gives each document.
pub fn parse(text: &str) -> Result<Vec<Node>> {
    let mut reader =
        Reader { parser: Parser::new_from_str(text), anchors: BTreeMap::new(), spent: 0 };
    let mut documents = Vec::new();
    loop {
        match reader.next()?.0 {
            Event::DocumentStart(_) => documents.extend(reader.node(0)?),
            Event::StreamEnd => return Ok(documents),
            _ => {}
        }
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, Node>,
    spent: u64,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, usize)> {
        match self.parser.next_event().context("it ends too soon")? {
            Ok((event, span)) => Ok((event, span.start.line())),
            Err(error) => bail!("line {}: {}", error.marker().line(), error.info()),
        }
    }

    fn spend(&mut self, weight: u64, line: usize) -> Result<()> {
        self.spent += weight;
        ensure!(
            self.spent <= LARGEST_TREE.0,
            "line {line}: with its aliases expanded, it is over the limit of {LARGEST_TREE}"
        );
        Ok(())
    }

    /// `None` at the end of a list or a mapping.
    fn node(&mut self, depth: usize) -> Result<Option<Node>> {
        let (event, line) = self.next()?;
        let too_deep = || anyhow!("line {line}: it is nested deeper than the limit of {DEEPEST}");
        ensure!(depth <= DEEPEST, too_deep());
        let (content, anchor, tag) = match event {
            Event::Alias(anchor) => {
                let target = self.anchors.get(&anchor);
                let &Node { weight, height, .. } = target
                    .with_context(|| format!("line {line}: an alias lies within its own anchor"))?;
                ensure!(depth + height <= DEEPEST, too_deep());
                self.spend(weight, line)?;
                return Ok(Some(Node { line, ..self.anchors[&anchor].clone() }));
            }
            Event::Scalar(text, style, anchor, tag) => {
                let is_text = style != ScalarStyle::Plain
                    || tag.as_ref().is_some_and(|it| it.suffix == "str");
                (Content::Scalar(if is_text { text.into() } else { plain(&text) }), anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => {
                let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                (Content::List(items.collect::<Result<_>>()?), anchor, tag)
            }
            Event::MappingStart(anchor, tag) => {
                (Content::Map(self.entries(depth + 1)?), anchor, tag)
            }
            _ => return Ok(None),
        };
        let tag =
            match tag.filter(|tag| !tag.is_yaml_core_schema()).as_ref().map(|tag| &*tag.suffix) {
                None => None,
                Some("reset") => Some(Tag::Reset),
                Some("override") => Some(Tag::Override),
                Some(other) => {
                    bail!("line {line}: there is no tag !{other}; put the value in quotes")
                }
            };
        let (length, children) = match &content {
            Content::Scalar(value) => (value.as_str().map_or(0, str::len), Vec::new()),
            Content::List(items) => (0, Vec::from_iter(items)),
            Content::Map(entries) => {
                (entries.keys().map(String::len).sum(), Vec::from_iter(entries.values()))
            }
        };
        let own = 64 + length as u64;
        let weight = own + children.iter().map(|child| child.weight).sum::<u64>();
        let height = children.iter().map(|child| child.height + 1).max().unwrap_or(0);
        let node = Node { line, tag, content, weight, height };
        self.spend(own + if anchor == 0 { 0 } else { weight }, line)?;
        self.anchors.extend((anchor != 0).then(|| (anchor, node.clone())));
        Ok(Some(node))
    }

    fn entries(&mut self, depth: usize) -> Result<BTreeMap<String, Node>> {
        let (mut entries, mut merged) = (BTreeMap::new(), Vec::new());
        while let Some(Node { line, content, .. }) = self.node(depth)? {
            let Content::Scalar(key) = content else { bail!("line {line}: a key must be a word") };
            let (key, value) = (text_of(&key), self.node(depth)?.context("a key has no value")?);
            match value.content {
                Content::List(several) if key == "<<" => merged.extend(several),
                _ if key == "<<" => merged.push(value),
                _ if let Some(Node { line: first, .. }) = entries.get(&key) => {
                    bail!("line {line}: {key} is given on line {first} already")
                }
                _ => drop(entries.insert(key, Node { line, ..value })),
            }
        }
        for Node { line, content, .. } in merged {
            let Content::Map(more) = content else { bail!("line {line}: `<<` takes mappings") };
            more.into_iter().for_each(|(key, value)| _ = entries.entry(key).or_insert(value));
        }
        Ok(entries)
    }
}

pub fn text_of(scalar: &Value) -> String {
    match scalar {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        Value::Number(number) if let Some(real) = number.as_f64().filter(|_| number.is_f64()) => {
            real.to_string()
        }
        other => other.to_string(),
    }
}

/// What a scalar without quotes is. Docker's reader has YAML 1.1's numbers, and 1.2's other words.
pub fn plain(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => return Value::Null,
        "true" | "True" | "TRUE" => return true.into(),
        "false" | "False" | "FALSE" => return false.into(),
        _ if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => {
            return text.into();
        }
        _ => {}
    }
    let number = text.replace('_', "");
    let (sign, bare) = number.split_at(usize::from(number.starts_with(['+', '-'])));
    let prefixes = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8), ("", 10)];
    let whole = prefixes.into_iter().find_map(|(prefix, radix)| {
        let digits = bare.strip_prefix(prefix).filter(|digits| !digits.starts_with(['+', '-']))?;
        i64::from_str_radix(&[sign, digits].concat(), radix).ok()
    });
    let real = || number.parse().ok().filter(|real: &f64| real.is_finite()).map(Value::from);
    whole.map(Value::from).or_else(real).unwrap_or(text.into())
}
