//! The patterns of `${NAME#PATTERN}` and its kin: `*`, `?`, and `\` before a plain character.

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Any,
    One,
    Plain(char),
}

pub struct Pattern(Vec<Part>);

impl Pattern {
    pub fn new(text: &str) -> Self {
        let (mut parts, mut characters) = (Vec::new(), text.chars());
        while let Some(character) = characters.next() {
            parts.push(match character {
                '*' => Part::Any,
                '?' => Part::One,
                '\\' => Part::Plain(characters.next().unwrap_or('\\')),
                _ => Part::Plain(character),
            });
        }
        parts.dedup_by(|a, b| [*a, *b] == [Part::Any; 2]);
        Self(parts)
    }

    /// The length in bytes of the shortest or the longest start of `text` that matches.
    fn prefix(&self, text: impl Iterator<Item = char>, longest: bool) -> Option<usize> {
        let widen = |used: usize| used..=used + usize::from(self.0.get(used) == Some(&Part::Any));
        let (mut states, mut text, mut length, mut found) =
            (Vec::from_iter(widen(0)), text, 0, None);
        loop {
            found = states.contains(&self.0.len()).then_some(length).or(found);
            let character =
                text.next().filter(|_| !states.is_empty() && (longest || found.is_none()));
            let Some(character) = character else { return found };
            let step = |&used: &usize| match *self.0.get(used)? {
                Part::Any => Some(used),
                part => [Part::One, Part::Plain(character)].contains(&part).then_some(used + 1),
            };
            states = states.iter().filter_map(step).flat_map(widen).collect();
            states.sort_unstable();
            states.dedup();
            length += character.len_utf8();
        }
    }

    pub fn strip_prefix<'a>(&self, text: &'a str, longest: bool) -> &'a str {
        &text[self.prefix(text.chars(), longest).unwrap_or(0)..]
    }

    pub fn strip_suffix(mut self, text: &str, longest: bool) -> &str {
        self.0.reverse();
        &text[..text.len() - self.prefix(text.chars().rev(), longest).unwrap_or(0)]
    }

    /// The pieces between the first match, or between `all` of them.
    pub fn split<'a>(&self, text: &'a str, all: bool) -> Vec<&'a str> {
        let (mut pieces, mut start) = (Vec::new(), 0);
        for (at, _) in text.char_indices() {
            if at >= start
                && (all || pieces.is_empty())
                && let Some(length @ 1..) = self.prefix(text[at..].chars(), true)
            {
                pieces.push(&text[start..at]);
                start = at + length;
            }
        }
        pieces.push(&text[start..]);
        pieces
    }
}
