//! The instructions that change an image's configuration.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::lines::Line;
use crate::plan::Action;
use crate::planner::Scope;
use crate::words;

impl Scope {
    fn put(&mut self, setting: &str, value: impl Into<Value>) {
        self.config["config"][setting] = value.into();
    }

    fn add(&mut self, setting: &str, key: &str, value: Value) {
        if !self.config["config"][setting].is_object() {
            self.put(setting, json!({}));
        }
        self.config["config"][setting][key] = value;
    }

    pub(crate) fn set(&mut self, line: &Line) -> Result<Action> {
        let rest = &*line.rest;
        match &*line.keyword {
            "ENV" => {
                let mut env = self.list("Env");
                for (name, value) in self.pairs(rest)? {
                    let entry = format!("{name}={value}");
                    match env.iter_mut().find(|old| old.split('=').next() == Some(&name)) {
                        Some(old) => *old = entry,
                        None => env.push(entry),
                    }
                    self.variables.insert(name, value);
                }
                self.put("Env", env);
            }
            "LABEL" => self
                .pairs(rest)?
                .into_iter()
                .for_each(|(name, value)| self.add("Labels", &name, value.into())),
            "MAINTAINER" => self.config["author"] = rest.into(),
            "CMD" => {
                self.put("Cmd", self.command(rest)?);
                self.has_own_command = true;
            }
            "ENTRYPOINT" => {
                self.put("Entrypoint", self.command(rest)?);
                if !self.has_own_command {
                    self.put("Cmd", Value::Null);
                }
            }
            "SHELL" => self.put("Shell", words::list(rest)?),
            "USER" => {
                ensure!(
                    !rest.contains(char::is_whitespace) || rest.contains('$'),
                    "USER takes one argument"
                );
                self.put("User", self.expander().word(rest)?);
            }
            "STOPSIGNAL" => {
                let signal = self.expander().word(rest)?;
                firesteel_proto::signal::parse(&signal).map_err(anyhow::Error::msg)?;
                self.put("StopSignal", signal);
            }
            "EXPOSE" => {
                for word in self.expander().words(rest)? {
                    let (ports, protocol) = ports(&word)
                        .with_context(|| format!("{word:?} is not PORT[-PORT][/tcp|udp]"))?;
                    ports.for_each(|port| {
                        self.add("ExposedPorts", &format!("{port}/{protocol}"), json!({}))
                    });
                }
            }
            "VOLUME" => {
                for word in words::list(rest)? {
                    let path = self.expander().word(word.trim())?;
                    ensure!(!path.is_empty(), "a VOLUME's path is empty");
                    self.add("Volumes", &path, json!({}));
                }
            }
            "HEALTHCHECK" => self.put("Healthcheck", health_check(line)?),
            "ONBUILD" => {
                self.put("OnBuild", [self.list("OnBuild"), vec![line.with_heredocs(rest)]].concat())
            }
            "WORKDIR" => {
                let path = self.absolute(&self.expander().word(rest)?);
                self.put("WorkingDir", &*path);
                return Ok(Action::Folder { path, owner: self.text("User") });
            }
            other => bail!("{other} cannot stand here"),
        }
        Ok(Action::Setting)
    }

    /// All are expanded with the variables from before the instruction.
    fn pairs(&self, text: &str) -> Result<Vec<(String, String)>> {
        let expand = |(name, value)| {
            let name = self.expander().word(name)?;
            ensure!(!name.is_empty(), "a name is empty");
            Ok((name, self.expander().word(value)?))
        };
        words::pairs(text, self.escape)?.into_iter().map(expand).collect()
    }

    fn command(&self, text: &str) -> Result<Vec<String>> {
        Ok(words::json(text)?.unwrap_or_else(|| {
            if text.is_empty() { Vec::new() } else { self.in_shell(text.into()) }
        }))
    }
}

/// BuildKit takes `-p`'s forms too, and passes over the host's part.
fn ports(word: &str) -> Option<(std::ops::RangeInclusive<u16>, String)> {
    let (ports, protocol) =
        word.rsplit(':').next().map(|it| it.split_once('/').unwrap_or((it, "")))?;
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    let protocol = if protocol.is_empty() { "tcp".into() } else { protocol.to_lowercase() };
    let ports = first.parse().ok()?..=last.parse().ok()?;
    (!ports.is_empty() && matches!(&*protocol, "tcp" | "udp" | "sctp")).then_some((ports, protocol))
}

fn health_check(line: &Line) -> Result<Value> {
    let (kind, rest) = words::split_first(&line.rest);
    let test = match (&*kind.to_uppercase(), words::json(rest)?) {
        ("NONE", _) if rest.is_empty() => vec!["NONE".into()],
        ("CMD", Some(argv)) if !argv.is_empty() => [vec!["CMD".into()], argv].concat(),
        ("CMD", None) if !rest.is_empty() => vec!["CMD-SHELL".to_owned(), rest.into()],
        _ => bail!("HEALTHCHECK takes NONE, or CMD and a command"),
    };
    let mut check = json!({ "Test": test });
    let periods = [
        ("interval", "Interval"),
        ("timeout", "Timeout"),
        ("start-period", "StartPeriod"),
        ("start-interval", "StartInterval"),
    ];
    for (flag, key) in periods {
        let period =
            line.flag(flag)?.filter(|&text| text != "0").map(humantime::parse_duration).transpose();
        if let Some(period) = period
            .with_context(|| format!("--{flag} takes a time such as 30s"))?
            .filter(|it| !it.is_zero())
        {
            ensure!(period.as_millis() > 0, "--{flag} is at least 1ms");
            check[key] = i64::try_from(period.as_nanos()).context("the time is too long")?.into();
        }
    }
    if let Some(retries @ 1..) = line
        .flag("retries")?
        .map(str::parse::<u32>)
        .transpose()
        .context("--retries takes a count")?
    {
        check["Retries"] = retries.into();
    }
    Ok(check)
}
