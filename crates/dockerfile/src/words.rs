//! The ways in which an instruction's text falls into arguments. Nothing is expanded here.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

pub fn split_first(text: &str) -> (&str, &str) {
    let (first, rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
    (first, rest.trim_start())
}

/// The length of the first word. White space within quotes or after `escape` does not end it.
fn word_length(text: &str, escape: char) -> usize {
    let (mut characters, mut quote) = (text.char_indices(), None);
    while let Some((at, character)) = characters.next() {
        match (character, quote) {
            (_, None) if character.is_whitespace() => return at,
            (_, None | Some('"')) if character == escape => drop(characters.next()),
            ('"' | '\'', None) => quote = Some(character),
            _ => drop(quote.take_if(|quote| *quote == character)),
        }
    }
    text.len()
}

/// Words as they were written, with their quotes.
pub fn quoted_words(text: &str, escape: char) -> Vec<&str> {
    let (mut words, mut rest) = (Vec::new(), text.trim());
    while !rest.is_empty() {
        let (word, after) = rest.split_at(word_length(rest, escape));
        words.push(word);
        rest = after.trim_start();
    }
    words
}

/// The same for a shell, to which `<< END` is one word.
pub fn shell_words(text: &str) -> Vec<String> {
    let mut words = Vec::<String>::new();
    for word in quoted_words(text, '\\') {
        match words
            .last_mut()
            .filter(|last| matches!(last.trim_start_matches(char::is_numeric), "<<" | "<<-"))
        {
            Some(last) => *last += word,
            None => words.push(word.into()),
        }
    }
    words
}

/// Gives the flags at the start, and what follows them.
pub fn take_flags(mut text: &str, escape: char) -> (Vec<String>, &str) {
    let mut flags = Vec::new();
    while text.starts_with("--") {
        let (word, rest) = text.split_at(word_length(text, escape));
        text = rest.trim_start();
        if word == "--" {
            break;
        }
        let (mut flag, mut characters, mut quote) = (String::new(), word.chars(), None);
        while let Some(character) = characters.next() {
            match (character, quote) {
                _ if character == escape => flag.extend(characters.next()),
                ('"' | '\'', None) => quote = Some(character),
                _ if quote == Some(character) => quote = None,
                _ => flag.push(character),
            }
        }
        flags.push(flag);
    }
    (flags, text)
}

/// `None` if the text is no JSON array, and so is in the shell's form.
pub fn json(text: &str) -> Result<Option<Vec<String>>> {
    let Ok(array) = serde_json::from_str::<Vec<Value>>(text) else { return Ok(None) };
    let strings = array.iter().map(|value| value.as_str().map(String::from)).collect::<Option<_>>();
    ensure!(strings.is_some(), "a JSON array can hold only strings here");
    Ok(strings)
}

/// A JSON array, or else words without regard to quotes.
pub fn list(text: &str) -> Result<Vec<String>> {
    Ok(json(text)?.unwrap_or_else(|| text.split_whitespace().map(String::from).collect()))
}

/// `NAME=VALUE...`, or one `NAME VALUE` whose value is all the rest.
pub fn pairs(text: &str, escape: char) -> Result<Vec<(&str, &str)>> {
    let words = quoted_words(text, escape);
    if words.first().is_none_or(|first| !first.contains('=')) {
        let (name, value) = split_first(text);
        ensure!(!value.is_empty(), "give NAME=VALUE");
        return Ok(vec![(name, value)]);
    }
    let pair = |word| match str::split_once(word, '=') {
        Some(pair @ (name, _)) if !name.is_empty() => Ok(pair),
        _ => bail!("{word:?} is not NAME=VALUE"),
    };
    words.into_iter().map(pair).collect()
}
