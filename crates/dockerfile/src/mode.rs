//! The value of `--chmod`: octal, or symbolic as for chmod(1).

use std::str::FromStr;

use anyhow::{Context, Error, Result, bail};

#[derive(Clone, Debug, PartialEq)]
pub enum Mode {
    Octal(u16),
    /// The bits of those whom it is for, `+`, `-` or `=`, and the letters after that.
    Symbolic(Vec<(u16, char, String)>),
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = || format!("{text:?} is no mode; give one such as 644 or u=rwX,go=rX");
        if text.starts_with(|c: char| c.is_ascii_digit()) {
            return u16::from_str_radix(text, 8)
                .ok()
                .filter(|&bits| bits <= 0o7777)
                .map(Self::Octal)
                .with_context(wrong);
        }
        let mut changes = Vec::new();
        for clause in text.split(',') {
            let (who, actions) = clause.split_at(clause.find(['+', '-', '=']).with_context(wrong)?);
            let bits = |letter| {
                [('u', 0o4700), ('g', 0o2070), ('o', 0o1007), ('a', 0o7777)]
                    .into_iter()
                    .find(|it| it.0 == letter)
            };
            let who = who
                .chars()
                .try_fold(0, |all, letter| Some(all | bits(letter)?.1))
                .with_context(wrong)?;
            for character in actions.chars() {
                match (character, changes.last_mut()) {
                    ('+' | '-' | '=', _) => changes.push((
                        if who == 0 { 0o7777 } else { who },
                        character,
                        String::new(),
                    )),
                    (
                        'r' | 'w' | 'x' | 'X' | 's' | 't' | 'u' | 'g' | 'o',
                        Some((_, _, letters)),
                    ) => letters.push(character),
                    _ => bail!(wrong()),
                }
            }
        }
        Ok(Self::Symbolic(changes))
    }
}

impl Mode {
    pub fn applied_to(&self, old: u16, is_folder: bool) -> u16 {
        let changes = match self {
            Self::Octal(bits) => return *bits,
            Self::Symbolic(changes) => changes,
        };
        changes.iter().fold(old, |mode, (who, sign, letters)| {
            let bits = |letter| match letter {
                'r' => 0o444,
                'w' => 0o222,
                'x' => 0o111,
                'X' => 0o111 * u16::from(is_folder || old & 0o111 != 0),
                's' => 0o6000,
                't' => 0o1000,
                'u' => (mode >> 6 & 7) * 0o111,
                'g' => (mode >> 3 & 7) * 0o111,
                _ => (mode & 7) * 0o111,
            };
            let bits = letters.chars().fold(0, |all, letter| all | bits(letter)) & who;
            match sign {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !who | bits,
            }
        })
    }
}
