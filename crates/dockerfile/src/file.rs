//! A Dockerfile as stages of instructions, each of which has a form that its keyword allows.

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::lines::{self, Line};
use crate::words;

/// In bytes.
pub const LONGEST: usize = 4 << 20;
const MOST_STAGES: usize = 500;

pub struct Dockerfile {
    pub(crate) escape: char,
    /// The ARGs before the first FROM.
    pub(crate) preamble: Vec<Line>,
    pub(crate) stages: Vec<Section>,
}

pub struct Section {
    /// In lower case.
    pub name: Option<String>,
    pub from: Line,
    pub lines: Vec<Line>,
}

impl Dockerfile {
    /// An error starts with its line.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= LONGEST, "it is longer than the limit of {} MiB", LONGEST >> 20);
        ensure!(!bytes.contains(&0), "it holds NUL bytes, as UTF-16 does; save it as UTF-8");
        let text = str::from_utf8(bytes).map_err(|error| {
            let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
            anyhow!("line {line}: it is not UTF-8; save it as that")
        })?;
        let text = text.trim_start_matches('\u{feff}');
        // Where no line ends in LF, they end in CR.
        let text = if text.contains('\n') { text.into() } else { text.replace('\r', "\n") };
        let (lines, escape) = lines::split(&text)?;
        let mut file = Self { escape, preamble: Vec::new(), stages: Vec::new() };
        for line in lines {
            let number = line.number;
            line.check(escape)
                .and_then(|()| file.add(line))
                .with_context(|| format!("line {number}"))?;
        }
        ensure!(!file.stages.is_empty(), "it has no FROM");
        Ok(file)
    }

    fn add(&mut self, line: Line) -> Result<()> {
        match (&*line.keyword, self.stages.last_mut()) {
            ("FROM", _) => {
                ensure!(
                    self.stages.len() < MOST_STAGES,
                    "there are more than the limit of {MOST_STAGES} stages"
                );
                let name = match Vec::from_iter(line.rest.split_whitespace())[..] {
                    [_] => None,
                    [_, word, name] if word.eq_ignore_ascii_case("as") => Some(name.to_lowercase()),
                    _ => bail!("FROM takes an image, and then AS and a name or nothing"),
                };
                if let Some(name) = &name {
                    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
                    ensure!(
                        name.starts_with(|c: char| c.is_ascii_alphabetic())
                            && name.chars().all(is_allowed),
                        "{name:?} is no name for a stage; start with a letter, and use letters, digits, `_`, `.` and `-`"
                    );
                }
                self.stages.push(Section { name, from: line, lines: Vec::new() });
            }
            (_, Some(stage)) => stage.lines.push(line),
            ("ARG", None) => self.preamble.push(line),
            (keyword, None) => bail!("{keyword} comes before the first FROM"),
        }
        Ok(())
    }
}

impl Line {
    pub fn check(&self, escape: char) -> Result<()> {
        const COPYING: [&str; 4] = ["chown", "chmod", "link", "exclude"];
        let (keyword, rest) = (&*self.keyword, &*self.rest);
        let known = match keyword {
            "FROM" => vec!["platform"],
            "RUN" => vec!["mount", "network", "security"],
            "COPY" => [&COPYING[..], &["from", "parents"]].concat(),
            "ADD" => [&COPYING[..], &["checksum", "keep-git-dir", "unpack"]].concat(),
            "HEALTHCHECK" => {
                vec!["interval", "timeout", "start-period", "start-interval", "retries"]
            }
            "ARG" | "CMD" | "ENTRYPOINT" | "ENV" | "EXPOSE" | "LABEL" | "MAINTAINER"
            | "ONBUILD" | "SHELL" | "STOPSIGNAL" | "USER" | "VOLUME" | "WORKDIR" => Vec::new(),
            _ => bail!("{:?} is no instruction", words::split_first(&self.text).0),
        };
        for (name, _) in self.all_flags() {
            ensure!(known.contains(&name), "{keyword} --{name} is not supported");
            ensure!(
                matches!(name, "mount" | "exclude") || self.flags(name).count() == 1,
                "--{name} is given twice"
            );
        }
        ensure!(
            !rest.is_empty() || matches!(keyword, "CMD" | "ENTRYPOINT"),
            "{keyword} needs an argument"
        );
        match keyword {
            "COPY" | "ADD" => {
                ensure!(words::list(rest)?.len() >= 2, "{keyword} needs a source and a destination")
            }
            "ENV" | "LABEL" => drop(words::pairs(rest, escape)?),
            "RUN" | "CMD" | "ENTRYPOINT" | "VOLUME" => drop(words::json(rest)?),
            "SHELL" => ensure!(
                words::json(rest)?.is_some_and(|it| !it.is_empty()),
                "SHELL takes a JSON array"
            ),
            "ONBUILD" => {
                let trigger = Self::new(self.number, rest, escape);
                ensure!(
                    !matches!(&*trigger.keyword, "ONBUILD" | "FROM" | "MAINTAINER"),
                    "ONBUILD cannot take {}",
                    trigger.keyword
                );
                trigger.check(escape)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn all_flags(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.flags.iter().map(|flag| {
            flag[2..]
                .split_once('=')
                .map_or((&flag[2..], None), |(name, value)| (name, Some(value)))
        })
    }

    /// The value of each flag of this name.
    pub fn flags(&self, wanted: &str) -> impl Iterator<Item = Result<&str>> {
        let flags = self.all_flags().filter(move |(name, _)| *name == wanted);
        flags.map(|(name, value)| value.with_context(|| format!("--{name} needs a value")))
    }

    pub fn flag(&self, name: &str) -> Result<Option<&str>> {
        self.flags(name).next().transpose()
    }

    pub fn switch(&self, wanted: &str) -> Result<Option<bool>> {
        let flag = self.all_flags().find(|(name, _)| *name == wanted);
        flag.map(|(name, value)| truth(value).with_context(|| format!("--{name}"))).transpose()
    }
}

/// A switch without a value is on.
pub fn truth(value: Option<&str>) -> Result<bool> {
    match value.map(str::to_lowercase).as_deref() {
        None | Some("true" | "t" | "1") => Ok(true),
        Some("false" | "f" | "0") => Ok(false),
        Some(other) => bail!("{other:?} is neither true nor false"),
    }
}
