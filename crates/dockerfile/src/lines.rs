//! Splits a Dockerfile into instructions: directives, comments, continued lines and heredocs.

use anyhow::{Context, Result, bail, ensure};

use crate::words::{self, split_first};

#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    /// Where it starts, counted from 1.
    pub number: usize,
    /// In upper case.
    pub keyword: String,
    /// Each as `--name` or `--name=value`, without its quotes.
    pub flags: Vec<String>,
    pub rest: String,
    /// All of it but its heredocs.
    pub text: String,
    pub heredocs: Vec<Heredoc>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Heredoc {
    pub name: String,
    /// As it was written, with a newline after each line.
    pub body: String,
    /// Whether its name had no quotes.
    pub expands: bool,
    pub strips_tabs: bool,
}

impl Heredoc {
    /// Reads a word such as `<<-"END"`.
    pub fn opened_by(word: &str) -> Option<Self> {
        let rest = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")?;
        let quoted = rest.strip_prefix('-').unwrap_or(rest).trim_start();
        let name = quoted.replace(['"', '\'', '\\'], "");
        let (expands, strips_tabs) = (!quoted.contains(['"', '\'']), rest.starts_with('-'));
        (!name.is_empty() && !name.contains('<')).then(|| Self {
            name,
            body: String::new(),
            expands,
            strips_tabs,
        })
    }

    pub fn content(&self) -> String {
        let tabs: &[char] = if self.strips_tabs { &['\t'] } else { &[] };
        self.body.split_inclusive('\n').map(|line| line.trim_start_matches(tabs)).collect()
    }
}

impl Line {
    pub fn new(number: usize, text: &str, escape: char) -> Self {
        let (keyword, rest) = split_first(text);
        let (flags, rest) = words::take_flags(rest, escape);
        let (keyword, text) = (keyword.to_uppercase(), text.trim().into());
        Self { number, keyword, flags, rest: rest.into(), text, heredocs: Vec::new() }
    }

    /// The heredocs that it announces, still empty.
    fn announced(&self, escape: char) -> Vec<Heredoc> {
        match &*self.keyword {
            "ONBUILD" if !split_first(&self.rest).0.eq_ignore_ascii_case("onbuild") => {
                Self::new(self.number, &self.rest, escape).announced(escape)
            }
            "ADD" | "COPY" | "RUN" if !matches!(words::json(&self.rest), Ok(Some(_))) => {
                words::shell_words(&self.rest)
                    .iter()
                    .filter_map(|word| Heredoc::opened_by(word))
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    /// `command`, and then the heredocs as they were written.
    pub fn with_heredocs(&self, command: &str) -> String {
        self.heredocs.iter().fold(command.into(), |text, Heredoc { name, body, .. }| {
            format!("{text}\n{body}{name}")
        })
    }
}

/// Gives the escape character.
fn directives(text: &str) -> Result<char> {
    let (mut escape, mut seen) = ('\\', Vec::new());
    for (number, line) in (1..).zip(text.lines()) {
        let Some((name, value)) =
            line.trim_start().strip_prefix('#').and_then(|it| it.split_once('='))
        else {
            break;
        };
        let (name, value) = (name.trim().to_lowercase(), value.trim());
        let frontend =
            value.trim_start_matches("docker.io/").split([':', '@']).next().unwrap_or_default();
        match (&*name, value) {
            _ if seen.contains(&name) => {
                bail!("line {number}: the directive {name} is given twice")
            }
            (_, "") => break,
            ("escape", "\\" | "`") => escape = value.parse()?,
            ("escape", _) => bail!("line {number}: the escape character is \\ or `, not {value}"),
            ("syntax", _) => ensure!(
                frontend.ends_with("docker/dockerfile")
                    || frontend.ends_with("docker/dockerfile-upstream"),
                "line {number}: the frontend {value} is not supported; only docker/dockerfile is"
            ),
            // It chooses among BuildKit's hints on style, which change no image.
            ("check", _) => {}
            _ => break,
        }
        seen.push(name);
    }
    Ok(escape)
}

/// The line without the escape character at its end, if it has one.
fn continued(line: &str, escape: char) -> Option<&str> {
    line.trim_end_matches([' ', '\t']).strip_suffix(escape).filter(|rest| !rest.ends_with(escape))
}

/// Gives the escape character too.
pub fn split(text: &str) -> Result<(Vec<Line>, char)> {
    let escape = directives(text)?;
    let (mut all, mut lines) = (Vec::new(), (1..).zip(text.lines()));
    let counts =
        |(_, line): &(usize, &str)| !line.trim_start().starts_with('#') && !line.trim().is_empty();
    while let Some((number, mut last)) = lines.find(counts) {
        let mut text = String::new();
        while let Some(start) = continued(last, escape) {
            text += start;
            last = lines.find(counts).map_or("", |(_, line)| line);
        }
        let mut line = Line::new(number, &(text + last), escape);
        for mut heredoc in line.announced(escape) {
            loop {
                let unended =
                    || format!("line {number}: the heredoc has no line with just {}", heredoc.name);
                let (_, next) = lines.next().with_context(unended)?;
                if heredoc.name
                    == if heredoc.strips_tabs { next.trim_start_matches('\t') } else { next }
                {
                    break;
                }
                heredoc.body.extend([next, "\n"]);
            }
            line.heredocs.push(heredoc);
        }
        all.extend(Some(line).filter(|line| !line.keyword.is_empty()));
    }
    Ok((all, escape))
}
