//! Variables, quotes and escapes within an instruction's words.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

use crate::pattern::Pattern;

pub type Variables = BTreeMap<String, String>;

/// Linux's limit on one argument or variable of a process.
const LONGEST_WORD: usize = 128 << 10;
const DEEPEST: usize = 100;

#[derive(Clone, Copy)]
pub struct Expander<'a> {
    pub variables: &'a Variables,
    pub escape: char,
}

/// Expanded text, and the places in it at which white space parts words.
#[derive(Default)]
struct Text {
    text: String,
    breaks: Vec<usize>,
}

impl Text {
    fn push_unquoted(&mut self, text: &str) {
        let spaces = text.char_indices().filter(|(_, character)| character.is_whitespace());
        self.breaks.extend(spaces.map(|(at, _)| self.text.len() + at));
        self.text += text;
    }
}

struct Reader<'a> {
    expander: Expander<'a>,
    input: Peekable<Chars<'a>>,
    has_quotes: bool,
    longest: usize,
    depth: usize,
}

impl Expander<'_> {
    fn read(self, text: &str, has_quotes: bool, longest: usize) -> Result<Text> {
        Reader { expander: self, input: text.chars().peekable(), has_quotes, longest, depth: 0 }
            .until(None, false)
    }

    fn read_word(self, text: &str) -> Result<Text> {
        self.read(text, true, LONGEST_WORD).with_context(|| format!("cannot expand {text:.200}"))
    }

    pub fn word(self, text: &str) -> Result<String> {
        Ok(self.read_word(text)?.text)
    }

    pub fn words(self, text: &str) -> Result<Vec<String>> {
        let Text { text, breaks } = self.read_word(text)?;
        let (mut words, mut start) = (Vec::new(), 0);
        for end in breaks.into_iter().chain([text.len()]) {
            words.extend(Some(text[start..end].to_owned()).filter(|word| !word.is_empty()));
            start = end + text[end..].chars().next().map_or(0, char::len_utf8);
        }
        Ok(words)
    }

    /// In a heredoc, quotes are plain characters, and the escape character is always the backslash.
    pub fn heredoc(self, text: &str) -> Result<String> {
        Ok(Self { escape: '\\', ..self }.read(text, false, 2 * crate::LONGEST)?.text)
    }
}

impl Reader<'_> {
    /// Reads through `stop`. A pattern `keeps_escapes`, so that it can tell `\*` from `*`.
    fn until(&mut self, stop: Option<char>, keeps_escapes: bool) -> Result<Text> {
        let mut out = Text::default();
        loop {
            ensure!(
                out.text.len() <= self.longest,
                "it grows beyond the limit of {} KiB",
                self.longest >> 10
            );
            match self.input.next() {
                next if next == stop => return Ok(out),
                None => bail!("a {} is missing", stop.unwrap_or_default()),
                Some('$') => out.push_unquoted(&self.dollar()?),
                Some(quote @ ('"' | '\'')) if self.has_quotes => {
                    self.quoted(quote, &mut out.text)?
                }
                Some(escape) if escape == self.expander.escape => {
                    out.text.extend(keeps_escapes.then_some('\\'));
                    out.text.extend(self.input.next());
                }
                Some(other) => out.push_unquoted(other.encode_utf8(&mut [0; 4])),
            }
        }
    }

    fn quoted(&mut self, quote: char, out: &mut String) -> Result<()> {
        let escape = self.expander.escape;
        while out.len() <= self.longest {
            match self.input.next().context("a quote is not closed")? {
                end if end == quote => break,
                '$' if quote == '"' => *out += &self.dollar()?,
                next if next == escape && quote == '"' => {
                    out.push(
                        self.input
                            .next_if(|next| ['"', '$', escape].contains(next))
                            .unwrap_or(escape),
                    );
                }
                other => out.push(other),
            }
        }
        Ok(())
    }

    fn name(&mut self) -> String {
        if let Some(special) = self.input.next_if(|&next| "@*#?-$!".contains(next)) {
            return special.into();
        }
        let is_number = self.input.peek().is_some_and(char::is_ascii_digit);
        let belongs = |&next: &char| {
            if is_number { next.is_ascii_digit() } else { next.is_alphanumeric() || next == '_' }
        };
        std::iter::from_fn(|| self.input.next_if(belongs)).collect()
    }

    /// What follows a `$`.
    fn dollar(&mut self) -> Result<String> {
        let (is_braced, name) = (self.input.next_if_eq(&'{').is_some(), self.name());
        let value = self.expander.variables.get(&name).map(String::as_str);
        if !is_braced {
            return Ok(if name.is_empty() { "$" } else { value.unwrap_or_default() }.into());
        }
        ensure!(!name.is_empty(), "a name is missing after ${{");
        ensure!(self.depth < DEEPEST, "variables are nested more than {DEEPEST} deep");
        self.depth += 1;
        let result = self.modified(&name, value);
        self.depth -= 1;
        result
    }

    fn modified(&mut self, name: &str, value: Option<&str>) -> Result<String> {
        let (has_colon, sign) =
            (self.input.next_if_eq(&':').is_some(), self.input.next().context("a } is missing")?);
        let (set, value) =
            (value.filter(|value| !has_colon || !value.is_empty()), value.unwrap_or_default());
        let is_double = matches!(sign, '#' | '%' | '/') && self.input.next_if_eq(&sign).is_some();
        let mut until = |stop, is_pattern| self.until(Some(stop), is_pattern).map(|word| word.text);
        Ok(match (sign, has_colon) {
            ('}', false) => value.into(),
            ('-', _) => until('}', false).map(|word| set.map_or(word, String::from))?,
            ('+', _) => until('}', false).map(|word| set.map_or(String::new(), |_| word))?,
            ('?', _) => match (until('}', false)?, set) {
                (_, Some(value)) => value.into(),
                (word, None) if word.is_empty() => bail!("{name} needs a value"),
                (word, None) => bail!("{name}: {word}"),
            },
            ('#', false) => Pattern::new(&until('}', true)?).strip_prefix(value, is_double).into(),
            ('%', false) => Pattern::new(&until('}', true)?).strip_suffix(value, is_double).into(),
            ('/', false) => {
                let (pieces, new) =
                    (Pattern::new(&until('/', true)?).split(value, is_double), until('}', false)?);
                ensure!(
                    pieces.len() * new.len() <= self.longest,
                    "it grows beyond the limit of {} KiB",
                    self.longest >> 10
                );
                pieces.join(&new)
            }
            _ => bail!("{sign:?} cannot follow a variable's name there"),
        })
    }
}
