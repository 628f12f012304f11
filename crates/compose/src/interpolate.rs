//! `$NAME`, and `${NAME}` with Compose's six operators.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use firesteel_proto::ByteSize;

/// Of all the values that one project's variables stand for.
const MOST: ByteSize = ByteSize::mib(64);
const DEEPEST: usize = 32;

pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<&'a String>;

#[derive(Default)]
pub struct Interpolator {
    /// Those that have been taken for empty.
    pub unset: RefCell<BTreeSet<String>>,
    spent: Cell<u64>,
    /// A stranger's project, which is this text and may read no file.
    pub only_text: Option<String>,
}

impl Interpolator {
    pub fn check_readable(&self, path: &std::path::Path) -> Result<()> {
        anyhow::ensure!(
            self.only_text.is_none(),
            "the project must be one text, and names the file {}",
            path.display()
        );
        Ok(())
    }
}

/// A variable's name, and what follows it.
fn split_name(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    text.split_at(if text.starts_with(|c: char| c.is_ascii_digit()) { 0 } else { end })
}

impl Interpolator {
    pub fn expand(&self, text: &str, lookup: Lookup<'_>) -> Result<String> {
        self.nested(text, lookup, 0)
    }

    fn nested(&self, mut text: &str, lookup: Lookup<'_>, depth: usize) -> Result<String> {
        ensure!(depth <= DEEPEST, "variables are nested deeper than the limit of {DEEPEST}");
        let mut result = String::new();
        while let Some((before, rest)) = text.split_once('$') {
            let value;
            (value, text) = match (rest.strip_prefix('{'), split_name(rest)) {
                (Some(inner), _) => {
                    let mut open = 1;
                    let end = inner.find(|c| {
                        open += i32::from(c == '{') - i32::from(c == '}');
                        open == 0
                    });
                    let end = end.context("a `${` is not closed; write `$$` for a dollar")?;
                    (self.braced(&inner[..end], lookup, depth)?, &inner[end + 1..])
                }
                (None, ("", _)) => ("$".into(), rest.strip_prefix('$').unwrap_or(rest)),
                (None, (name, rest)) => (self.braced(name, lookup, depth)?, rest),
            };
            self.spent.update(|spent| spent + value.len() as u64);
            ensure!(
                self.spent.get() <= MOST.0,
                "the variables come to more than the limit of {MOST}"
            );
            result.extend([before, &value]);
        }
        Ok(result + text)
    }

    fn braced(&self, inner: &str, lookup: Lookup<'_>, depth: usize) -> Result<String> {
        let (name, rest) = split_name(inner);
        let (operation, takes_empty) =
            rest.strip_prefix(':').map_or((rest, true), |rest| (rest, false));
        let value = lookup(name).filter(|value| takes_empty || !value.is_empty());
        let word = || self.nested(&operation[1..], lookup, depth + 1);
        match (operation.chars().next().filter(|_| !name.is_empty()), value) {
            (None, _) if rest.is_empty() && !name.is_empty() => {
                self.unset.borrow_mut().extend(value.is_none().then(|| name.into()));
                Ok(value.cloned().unwrap_or_default())
            }
            (Some('-' | '?'), Some(value)) => Ok(value.clone()),
            (Some('-'), None) | (Some('+'), Some(_)) => word(),
            (Some('+'), None) => Ok(String::new()),
            (Some('?'), None) if operation == "?" => bail!("the variable {name} needs a value"),
            (Some('?'), None) => bail!("the variable {name} needs a value: {}", word()?),
            _ => bail!("${{{inner:.64}}} is no variable; write `$$` for a dollar"),
        }
    }
}
