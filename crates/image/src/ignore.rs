//! Ignore files, with the rules of `.dockerignore`.

use std::ffi::{CStr, CString};
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::sys::name_matches;

#[derive(Default)]
pub struct Ignore(Vec<Pattern>);

struct Pattern {
    /// One for each name of a path. `None` stands for any number of names.
    parts: Vec<Option<CString>>,
    is_exception: bool,
}

/// For one path, and each pattern: how many of its parts the path may have used up.
#[derive(Clone)]
pub struct Position(Vec<Vec<usize>>);

impl Ignore {
    /// Reads the first of `files` that exists.
    pub fn read(files: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        for file in files {
            match std::fs::read_to_string(&file) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                text => {
                    return (|| Self::parse(&text?))().with_context(|| file.display().to_string());
                }
            }
        }
        Ok(Self::default())
    }

    fn parse(text: &str) -> Result<Self> {
        ensure!(!text.contains('\0'), "it holds NUL bytes; save it as UTF-8");
        let lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}').trim());
        let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        Self::of(lines)
    }

    pub fn of<'a>(lines: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let pattern = |line| Pattern::parse(line).with_context(|| format!("the pattern {line:?}"));
        lines.into_iter().map(pattern).collect::<Result<_>>().map(Self)
    }

    pub fn root(&self) -> Position {
        Position(self.0.iter().map(|pattern| pattern.widen([0])).collect())
    }

    pub fn enter(&self, folder: &Position, name: &CStr) -> Position {
        let step = |(pattern, used): (&Pattern, &Vec<usize>)| {
            pattern.widen(used.iter().filter_map(|&at| match pattern.parts.get(at) {
                Some(Some(part)) => name_matches(part, name).then_some(at + 1),
                // What matches a folder matches all that is in it.
                Some(None) | None => Some(at),
            }))
        };
        Position(self.0.iter().zip(&folder.0).map(step).collect())
    }

    /// The last pattern that matches decides.
    pub fn excludes(&self, path: &Position) -> bool {
        let last = self.0.iter().zip(&path.0).rfind(|(own, used)| used.contains(&own.parts.len()));
        last.is_some_and(|(pattern, _)| !pattern.is_exception)
    }

    /// Whether a pattern could match something within a folder.
    pub fn may_match_within(&self, folder: &Position) -> bool {
        folder.0.iter().any(|used| !used.is_empty())
    }

    /// Whether an exception could bring back something within a folder that is left out.
    pub fn may_except_within(&self, folder: &Position) -> bool {
        self.0.iter().zip(&folder.0).any(|(pattern, used)| pattern.is_exception && !used.is_empty())
    }
}

impl Pattern {
    fn parse(line: &str) -> Result<Self> {
        let path = line.strip_prefix('!').unwrap_or(line).trim();
        let mut parts: Vec<Option<CString>> = Vec::new();
        ensure!(!path.is_empty(), "it names nothing");
        for name in path.split('/') {
            match name {
                "" | "." => {}
                // What leads out of the folder matches nothing, as no name has a slash.
                ".." if parts.last().is_none_or(|last| last.as_deref() == Some(c"/")) => {
                    parts.push(Some(c"/".into()))
                }
                ".." => drop(parts.pop()),
                "**" => parts.push(None),
                _ => {
                    ensure!(!name.trim_matches('*').contains("**"), "`**` is within a name");
                    parts.extend(name.starts_with("**").then_some(None));
                    parts.push(Some(CString::new(name)?));
                }
            }
        }
        match parts.last() {
            // `folder/**` is what is in the folder, and `.` is nothing.
            Some(None) => parts.push(Some(c"*".into())),
            None => parts.push(Some(c"/".into())),
            Some(_) => {}
        }
        Ok(Self { parts, is_exception: line.starts_with('!') })
    }

    /// Adds the places after each `**`, which may stand for no name.
    fn widen(&self, used: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut all = Vec::new();
        for at in used {
            all.extend(at..=at + self.parts[at..].iter().take_while(|part| part.is_none()).count());
        }
        all.sort_unstable();
        all.dedup();
        all
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Whether the path is left out, and whether a walk would have stopped short of it.
    fn judge(ignore: &Ignore, path: &str) -> (bool, bool) {
        let (mut position, mut pruned) = (ignore.root(), false);
        for name in path.split('/') {
            pruned |= ignore.excludes(&position) && !ignore.may_except_within(&position);
            position = ignore.enter(&position, &CString::new(name).unwrap());
        }
        (ignore.excludes(&position), pruned)
    }

    #[test]
    fn patterns_match_as_dockers_do() {
        for (text, left_out, kept) in [
            ("*.md", "a.md .md a.md/b", "b/a.md a.mdx"),
            ("/a/../b/", "b b/c", "a a/b"),
            ("*/temp?", "a/temp1 a/temp1/x", "temp1 a/b/temp1 a/temp"),
            ("**/*.go", "a.go a/b/c.go", "a.gone"),
            ("**.go", "a.go a/b/c.go", "a.gone"),
            ("a/**", "a/b a/b/c", "a ab"),
            ("a/**/b", "a/b a/x/y/b", "a/x b"),
            ("[^a-c]\n\\*x", "d *x", "b ax"),
            ("**\n!./keep.txt", "a a/keep.txt", "keep.txt"),
            ("*.md\n! README*\nREADME-secret.md", "a.md README-secret.md", "README.md"),
            ("\u{feff}a \r\n# b\r\n\r\n.\r\n", "a", "b #"),
        ] {
            let ignore = Ignore::parse(text).unwrap();
            left_out.split(' ').for_each(|path| assert!(judge(&ignore, path).0, "{text} {path}"));
            kept.split(' ').for_each(|path| assert!(!judge(&ignore, path).0, "{text} {path}"));
        }
        for bad in ["!", "a**b", "a\0\n\0"] {
            assert!(Ignore::parse(bad).is_err(), "{bad}");
        }
    }

    /// Whether the pattern matches the path or a folder above it.
    fn matches(pattern: &[&str], path: &[&str]) -> bool {
        match (pattern, path) {
            ([], _) => true,
            (_, []) => false,
            (["**", rest @ ..], _) => matches(rest, path) || matches(pattern, &path[1..]),
            ([part, rest @ ..], [name, below @ ..]) => {
                [name, &"*"].contains(&part) && matches(rest, below)
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn a_walk_agrees_with_matching_whole_paths(
            lines in prop::collection::vec("!?(a|b|\\*|\\*\\*)(/(a|b|\\*|\\*\\*)){0,3}", 0..5),
            path in "[ab](/[ab]){0,4}",
        ) {
            let names = Vec::from_iter(path.split('/'));
            let last = lines.iter().rfind(|line| {
                matches(&Vec::from_iter(line.trim_start_matches('!').split('/')), &names)
            });
            let (excluded, pruned) = judge(&Ignore::parse(&lines.join("\n")).unwrap(), &path);
            prop_assert_eq!(excluded, last.is_some_and(|line| !line.starts_with('!')));
            prop_assert!(excluded || !pruned);
        }
    }
}
