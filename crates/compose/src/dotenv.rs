//! Files of variables, by Compose's rules: with quotes, comments, `export` and interpolation.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::Variables;
use crate::interpolate::Interpolator;
use crate::yaml::read_text;

pub struct Dotenv<'a> {
    pub interpolator: &'a Interpolator,
    /// These win over the file's own, within its values.
    pub outer: &'a Variables,
    /// Whether each value is taken as it stands.
    pub is_raw: bool,
}

impl Dotenv<'_> {
    pub fn read(&self, path: &Path, variables: &mut Variables) -> Result<()> {
        self.interpolator.check_readable(path)?;
        self.parse(&read_text(path)?, variables).with_context(|| path.display().to_string())
    }

    pub fn parse(&self, whole: &str, variables: &mut Variables) -> Result<()> {
        let mut text = whole.trim_start();
        while !text.is_empty() {
            let line =
                || format!("line {}", 1 + whole[..whole.len() - text.len()].matches('\n').count());
            text = self.statement(text, variables).with_context(line)?.trim_start();
        }
        Ok(())
    }

    /// Gives what follows it.
    fn statement<'t>(&self, text: &'t str, variables: &mut Variables) -> Result<&'t str> {
        let end = |text: &str| text.find('\n').unwrap_or(text.len());
        if text.starts_with('#') {
            return Ok(&text[end(text)..]);
        }
        let text =
            text.strip_prefix("export").filter(|it| it.starts_with([' ', '\t'])).unwrap_or(text);
        let (name, rest) = text.split_at(text.find(['=', ':', '\n']).unwrap_or(text.len()));
        let (name, is_fit) = (name.trim(), |c: char| c.is_alphanumeric() || "_.-[]".contains(c));
        ensure!(!name.is_empty() && name.chars().all(is_fit), "{name:?} is no name of a variable");
        let Some(whole) = rest.strip_prefix(['=', ':']) else {
            variables.extend(self.outer.get(name).map(|value| (name.into(), value.clone())));
            return Ok(rest);
        };
        let start = whole.trim_start_matches(|c: char| c.is_whitespace() && c != '\n');
        let expand = |text: &str| {
            self.interpolator.expand(text, &|name| self.outer.get(name).or(variables.get(name)))
        };
        let (value, rest) = match start.chars().next() {
            _ if self.is_raw => (whole[..end(whole)].into(), &whole[end(whole)..]),
            Some('\'') => quoted(&start[1..], '\'')?,
            Some('"') => {
                quoted(&start[1..], '"').and_then(|(text, rest)| Ok((expand(&text)?, rest)))?
            }
            _ => {
                let (line, rest) = start.split_at(end(start));
                (expand(line.split(" #").next().unwrap_or(line).trim_end())?, rest)
            }
        };
        variables.insert(name.into(), value);
        Ok(rest)
    }
}

fn quoted(text: &str, quote: char) -> Result<(String, &str)> {
    let (mut value, mut characters) = (String::new(), text.chars());
    loop {
        let mut next = || characters.next().with_context(|| format!("a {quote} is not closed"));
        match next()? {
            '\\' => match next()? {
                same if same == quote => value.push(quote),
                '$' if quote == '"' => value += "$$",
                letter if let Some(at) = "abfnrtv\\".find(letter).filter(|_| quote == '"') => {
                    value.push(b"\x07\x08\x0c\n\r\t\x0b\\"[at].into())
                }
                other => value.extend(['\\', other]),
            },
            same if same == quote => return Ok((value, characters.as_str())),
            other => value.push(other),
        }
    }
}
