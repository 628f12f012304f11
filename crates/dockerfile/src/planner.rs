//! Follows the stages that a target needs, and keeps track of their variables.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::expand::{Expander, Variables};
use crate::file::Dockerfile;
use crate::lines::{self, Line};
use crate::plan::{Action, Plan, Source, Stage, Step};
use crate::words;

const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// A stage's name. Without one, it is the last stage.
    pub target: Option<String>,
    pub arguments: Variables,
}

/// What a Dockerfile can name that is not in it.
pub trait Outside {
    /// Whether `--build-context` gives this name, and so takes the place of a stage that has it.
    fn is_context(&self, name: &str) -> bool;

    /// The configuration of an image or a context, or `None` if only a download could tell.
    fn config(&mut self, name: &str) -> Result<Option<Value>>;
}

/// A stage as of one of its instructions.
#[derive(Clone)]
pub struct Scope {
    /// An image's configuration.
    pub config: Value,
    /// Its ENVs and ARGs. The later of the two wins.
    pub variables: Variables,
    pub escape: char,
    pub has_own_command: bool,
    /// Whether it starts from an image whose variables are not known.
    is_guess: bool,
}

impl Scope {
    pub fn expander(&self) -> Expander<'_> {
        Expander { variables: &self.variables, escape: self.escape }
    }

    pub fn text(&self, setting: &str) -> Option<String> {
        self.config["config"][setting].as_str().filter(|text| !text.is_empty()).map(String::from)
    }

    pub fn list(&self, setting: &str) -> Vec<String> {
        let values = self.config["config"][setting].as_array().into_iter().flatten();
        values.filter_map(|value| value.as_str().map(String::from)).collect()
    }

    pub fn absolute(&self, path: &str) -> String {
        crate::absolute(&self.text("WorkingDir").unwrap_or_default(), path)
    }

    pub fn in_shell(&self, command: String) -> Vec<String> {
        let shell = Some(self.list("Shell")).filter(|shell| !shell.is_empty());
        [shell.unwrap_or(vec!["/bin/sh".into(), "-c".into()]), vec![command]].concat()
    }
}

#[derive(Clone)]
enum Progress {
    Waiting,
    Begun,
    Done(usize, Box<Scope>),
}

pub struct Planner<'a> {
    file: &'a Dockerfile,
    request: &'a Request,
    outside: &'a mut dyn Outside,
    globals: Variables,
    declared: BTreeSet<String>,
    progress: Vec<Progress>,
    stages: Vec<Stage>,
}

impl Dockerfile {
    pub fn plan(&self, request: &Request, outside: &mut dyn Outside) -> Result<Plan> {
        let target = match &request.target {
            Some(name) => self.find(name, self.stages.len()).with_context(|| {
                let names =
                    Vec::from_iter(self.stages.iter().filter_map(|stage| stage.name.as_deref()));
                format!("it has no stage {name}; those with names are: {}", names.join(", "))
            })?,
            None => self.stages.len() - 1,
        };
        let mut globals = Variables::from([(
            "TARGETSTAGE".into(),
            self.stages[target].name.clone().unwrap_or("default".into()),
        )]);
        let platform = format!("linux/{ARCHITECTURE}");
        for (name, value) in [
            ("PLATFORM", &*platform),
            ("OS", "linux"),
            ("OSVERSION", ""),
            ("ARCH", ARCHITECTURE),
            ("VARIANT", ""),
        ] {
            for name in ["BUILD", "TARGET"].map(|side| side.to_owned() + name) {
                globals.insert(
                    name.clone(),
                    request.arguments.get(&name).map_or(value, String::as_str).into(),
                );
            }
        }
        let (declared, progress) =
            (globals.keys().cloned().collect(), vec![Progress::Waiting; self.stages.len()]);
        let mut planner = Planner {
            file: self,
            request,
            outside,
            globals,
            declared,
            progress,
            stages: Vec::new(),
        };
        for line in &self.preamble {
            let values =
                planner.arguments(line, &planner.globals.clone()).with_context(|| at(line))?;
            planner.globals.extend(values);
        }
        let (_, Scope { config, .. }) = planner.stage(target)?;
        let unused = request
            .arguments
            .keys()
            .filter(|name| !planner.declared.contains(*name))
            .cloned()
            .collect();
        Ok(Plan { stages: planner.stages, config, unused })
    }

    /// The last stage before `end` with this name.
    fn find(&self, name: &str, end: usize) -> Option<usize> {
        self.stages[..end].iter().rposition(|stage| stage.name == Some(name.to_lowercase()))
    }
}

fn at(line: &Line) -> String {
    format!("line {}", line.number)
}

impl Planner<'_> {
    /// The values that an ARG gives.
    fn arguments(&mut self, line: &Line, known: &Variables) -> Result<Variables> {
        let (escape, mut known, mut values) = (self.file.escape, known.clone(), Variables::new());
        for word in words::quoted_words(&line.rest, escape) {
            let expander = Expander { variables: &known, escape };
            let (name, default) =
                word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let name = expander.word(name)?;
            ensure!(!name.is_empty(), "an ARG needs a name");
            let value = match (self.request.arguments.get(&name), default) {
                (None, Some(default)) => Some(expander.word(default)?),
                (given, _) => given.or(self.globals.get(&name)).cloned(),
            };
            values.extend(value.map(|value| (name.clone(), value)));
            known.extend(values.get(&name).map(|value| (name.clone(), value.clone())));
            self.declared.insert(name);
        }
        Ok(values)
    }

    /// Plans a stage of the file unless that has been done. Gives its index in the plan, and its end.
    fn stage(&mut self, index: usize) -> Result<(usize, Scope)> {
        let section = &self.file.stages[index];
        let name = section.name.clone().unwrap_or_else(|| format!("stage-{index}"));
        match std::mem::replace(&mut self.progress[index], Progress::Begun) {
            Progress::Waiting => {}
            Progress::Begun => bail!("the stage {name} depends on itself"),
            Progress::Done(planned, scope) => {
                self.progress[index] = Progress::Done(planned, scope.clone());
                return Ok((planned, *scope));
            }
        }
        let (base, mut scope) = self.base(index).with_context(|| at(&section.from))?;
        let (triggers, mut steps) = (scope.list("OnBuild"), Vec::new());
        scope.config["config"].as_object_mut().map(|settings| settings.remove("OnBuild"));
        for text in triggers {
            let mut follow = || {
                let (lines, escape) = lines::split(&text)?;
                let [line] = &lines[..] else { bail!("it is not one instruction") };
                let line = Line {
                    number: section.from.number,
                    text: format!("ONBUILD {}", line.text),
                    ..line.clone()
                };
                line.check(escape).and_then(|()| self.step(&line, &mut scope))
            };
            steps.push(
                follow().with_context(|| format!("{}: ONBUILD {text:.200}", at(&section.from)))?,
            );
        }
        for line in &section.lines {
            steps.push(self.step(line, &mut scope).with_context(|| at(line))?);
        }
        self.stages.push(Stage { name, line: section.from.number, base, steps });
        self.progress[index] = Progress::Done(self.stages.len() - 1, scope.clone().into());
        Ok((self.stages.len() - 1, scope))
    }

    fn base(&mut self, index: usize) -> Result<(Source, Scope)> {
        let (from, escape) = (&self.file.stages[index].from, self.file.escape);
        let expander = Expander { variables: &self.globals, escape };
        if let Some(platform) =
            from.flag("platform")?.map(|text| expander.word(text)).transpose()?
        {
            let mut parts = platform.split('/').filter(|&part| part != "linux");
            let is_ours = parts.next().is_none_or(|it| {
                it.replace("x86_64", "amd64").replace("aarch64", "arm64") == ARCHITECTURE
            });
            ensure!(is_ours, "this machine builds for linux/{ARCHITECTURE}, not for {platform}");
        }
        let name = expander.word(words::split_first(&from.rest).0)?;
        ensure!(!name.is_empty(), "the image's name is empty; is its ARG above the first FROM?");
        if let Some(earlier) =
            self.file.find(&name, index).filter(|_| !self.outside.is_context(&name))
        {
            let (planned, scope) = self.stage(earlier)?;
            return Ok((Source::Stage(planned), Scope { has_own_command: false, ..scope }));
        }
        let (base, config) = match name == "scratch" {
            true => (Source::Scratch, Some(json!({}))),
            false => (Source::Named(name.clone()), self.outside.config(&name)?),
        };
        let (is_guess, config) =
            (config.is_none(), config.filter(Value::is_object).unwrap_or(json!({})));
        let mut scope =
            Scope { config, variables: Variables::new(), escape, has_own_command: false, is_guess };
        if !scope.config["config"].is_object() {
            scope.config["config"] = json!({});
        }
        (scope.config["os"], scope.config["architecture"]) = ("linux".into(), ARCHITECTURE.into());
        let mut env = scope.list("Env");
        env.extend(env.iter().all(|entry| !entry.starts_with("PATH=")).then(|| PATH.into()));
        scope.variables = env
            .iter()
            .filter_map(|entry| entry.split_once('='))
            .map(|(a, b)| (a.into(), b.into()))
            .collect();
        scope.config["config"]["Env"] = env.into();
        Ok((base, scope))
    }

    /// What `--from` or `from=` names.
    pub fn source(&mut self, name: Option<&str>) -> Result<Source> {
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(Source::Context) };
        ensure!(
            !name.contains('$'),
            "`from` takes no variable; add a stage `FROM {name} AS NAME`, and name that"
        );
        let count = self.file.stages.len();
        let stage = name
            .parse()
            .ok()
            .or(self.file.find(name, count))
            .filter(|_| !self.outside.is_context(name));
        Ok(match stage {
            Some(index) if index >= count => bail!("there is no stage {index}"),
            Some(index) => Source::Stage(self.stage(index)?.0),
            None if name == "scratch" => Source::Scratch,
            None => self.outside.config(name).map(|_| Source::Named(name.into()))?,
        })
    }

    fn step(&mut self, line: &Line, scope: &mut Scope) -> Result<Step> {
        let action = match &*line.keyword {
            "ARG" => self
                .arguments(line, &scope.variables)
                .map(|new| scope.variables.extend(new))
                .map(|()| Action::Setting),
            "RUN" => self.run(line, scope).map(Action::Run),
            "COPY" | "ADD" => self.copy(line, scope).map(Action::Copy),
            _ => scope.set(line),
        };
        // The image may have the variable that would put it right.
        let action = action.or_else(|error| {
            if scope.is_guess && line.text.contains('$') { Ok(Action::Setting) } else { Err(error) }
        })?;
        let rest = line.text.strip_prefix("ONBUILD ").filter(|_| line.keyword != "ONBUILD");
        let (prefix, own) = rest.map_or(("", &*line.text), |rest| ("ONBUILD ", rest));
        Ok(Step {
            line: line.number,
            text: format!("{prefix}{} {}", line.keyword, words::split_first(own).1),
            action,
        })
    }
}
