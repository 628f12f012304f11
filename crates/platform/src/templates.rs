//! Templates: snapshots of a VM that has been set up and is ready, addressed by all that went into them.

mod stored;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use firesteel_build::{Context, Observer, Options, Recipe};
use firesteel_engine::{Command, Document, Original, Session, Status, Timings, VmSpec, check_name};
use firesteel_image::{Digest, Image, Store};
use firesteel_proto::agent::FailureKind::{Invalid, MissingTemplate, WrongState};
use firesteel_proto::agent::{self, WindowSize};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::wishes::{idle_spec, mib};
use crate::{Space, seconds_now};

const READY_MADE: &str = include_str!("ready_made.toml");
const READY_SECONDS: u32 = 120;
const BETWEEN_PROBES: Duration = Duration::from_millis(50);
const LONGEST_COMPLAINT: usize = 2000;

/// Without an `image` or a `dockerfile`, the rest is laid over a ready-made definition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Definition {
    pub image: Option<String>,
    /// Its text. It has no files to copy.
    pub dockerfile: Option<String>,
    /// A ready-made definition, such as `python` or `node`. By default it is the template's own name.
    pub from: Option<String>,
    /// Shell commands, run in order as the image's user. Only their files are kept.
    pub setup: Vec<String>,
    /// A shell command, which is then running in every sandbox.
    pub start: Option<String>,
    /// A shell command, tried until it succeeds.
    pub ready: Option<String>,
    /// How long `ready` may take to succeed. By default 120.
    pub ready_seconds: Option<u32>,
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
    /// For `start`, `ready` and all later processes.
    pub user: Option<String>,
    #[schema(maximum = 32)]
    pub cpus: Option<u8>,
    pub memory_mib: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Template {
    pub name: String,
    /// Of its image's content and the rest of its definition.
    pub hash: String,
    pub snapshot: String,
    /// In seconds since the Unix epoch.
    pub created: u64,
    pub definition: Definition,
}

impl Document for Template {
    const FILE: &str = "templates";
    const FORMAT: u32 = 1;
}

fn shell(script: &str) -> Vec<String> {
    ["/bin/sh", "-c", script].map(String::from).into()
}

/// As one word of a Dockerfile, in which nothing is expanded.
fn quoted(text: &str) -> Result<String> {
    ensure!(
        !text.contains(char::is_control),
        Invalid.saying(format_args!("{text:?} has a control character"))
    );
    Ok(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('$', "\\$")))
}

impl Definition {
    pub fn is_ready_made(name: &str) -> bool {
        toml::from_str::<toml::Table>(READY_MADE).is_ok_and(|all| all.contains_key(name))
    }

    fn complete(mut self, name: &str) -> Result<Self> {
        ensure!(
            self.ready_seconds.is_none_or(|it| it <= 3600),
            Invalid.saying("a template has at most an hour to be ready")
        );
        let sources = [&self.image, &self.dockerfile, &self.from].into_iter().flatten().count();
        ensure!(
            sources <= 1,
            Invalid.saying("give only one of an image, a Dockerfile and a ready-made definition")
        );
        if self.image.is_some() || self.dockerfile.is_some() {
            return Ok(self);
        }
        let mut all: BTreeMap<String, Self> = toml::from_str(READY_MADE)?;
        let Some(mut base) = all.remove(&self.from.take().unwrap_or(name.into())) else {
            let names = Vec::from_iter(all.into_keys()).join(", ");
            bail!(Invalid.saying(format_args!(
                "give an image or a Dockerfile, or start from one of {names}"
            )));
        };
        base.env.extend(self.env);
        Ok(Self {
            setup: [base.setup, self.setup].concat(),
            start: self.start.or(base.start),
            ready: self.ready.or(base.ready),
            workdir: self.workdir.or(base.workdir),
            user: self.user.or(base.user),
            cpus: self.cpus.or(base.cpus),
            memory_mib: self.memory_mib.or(base.memory_mib),
            image: base.image,
            env: base.env,
            ..self
        })
    }

    /// The set-up as a Dockerfile, so that each of its steps is cached.
    fn steps(&self, base: &Image) -> Result<String> {
        let mut text = format!("FROM {}\n", base.id);
        for (name, value) in &self.env {
            let is_plain =
                !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            ensure!(is_plain, Invalid.saying(format_args!("{name:?} is no name of a variable")));
            writeln!(text, "ENV {name}={}", quoted(value)?)?;
        }
        if let Some(path) = &self.workdir {
            writeln!(text, "WORKDIR {}", quoted(path)?)?;
        }
        for script in &self.setup {
            writeln!(text, "RUN {}", serde_json::to_string(&shell(script))?)?;
        }
        Ok(text)
    }
}

impl Space {
    pub fn templates(&self) -> Result<Vec<Template>> {
        self.templates.all()
    }

    /// Without asking the store.
    pub fn own_template(&self, name: &str) -> Result<Option<Template>> {
        self.templates.recall(name)
    }

    pub fn template(&self, name: &str) -> Result<Template> {
        let missing = || {
            MissingTemplate
                .saying(format_args!(
                    "there is no template {name}; `firesteel template ls` lists them"
                ))
                .into()
        };
        if let Some(template) = self.own_template(name)? {
            return Ok(template);
        }
        let Some(template) = self.stored_template(name)? else { return Err(missing()) };
        self.pull_template(&template).and_then(|()| self.templates.put(name, &template))?;
        Ok(template)
    }

    /// Builds a Dockerfile that has no files to copy.
    pub fn build_text(
        &self,
        store: &Store,
        text: &str,
        options: &Options,
        observer: &dyn Observer,
    ) -> Result<Image> {
        let (context, recipe) =
            (Context::of_stream(store, &[][..])?, Recipe::read("Dockerfile", text.as_bytes())?);
        firesteel_build::build(
            (store, &|| Ok(self.engine.clone())),
            context,
            &recipe,
            options,
            observer,
        )
    }

    /// Gives `name` to the template of this definition, which is built only if there is none.
    pub fn create_template(
        &self,
        store: &Store,
        name: &str,
        definition: Definition,
        options: &Options,
        observer: &dyn Observer,
    ) -> Result<Template> {
        check_name("template name", name)?;
        let (definition, hold) = (definition.complete(name)?, store.hold()?);
        let base = match (&definition.image, &definition.dockerfile) {
            (Some(image), _) => store.find_or_pull(image, &|_, _| {})?,
            (None, text) => {
                self.build_text(store, text.as_deref().unwrap_or_default(), options, observer)?
            }
        };
        let rest =
            Definition { image: None, dockerfile: None, ready_seconds: None, ..definition.clone() };
        let hash = Digest::of(&serde_json::to_vec(&(base.id, rest, agent::VERSION))?);
        let (snapshot, turn) = (format!("template-{}", hash.short()), store.steps().turn(&hash)?);
        let stored = self.stored_template(name)?.filter(|it| it.snapshot == snapshot);
        stored.iter().try_for_each(|it| self.pull_template(it))?;
        if !self.has_snapshot(&snapshot) {
            let image = self
                .build_text(store, &definition.steps(&base)?, options, observer)
                .context("the set-up has failed")?;
            self.save_when_ready(&definition, &image, options, &snapshot)?;
        }
        let old = self.templates.get(name)?;
        let created = old
            .as_ref()
            .filter(|it| it.snapshot == snapshot)
            .map_or(seconds_now(), |it| it.created);
        let template =
            Template { name: name.into(), hash: hash.to_string(), snapshot, created, definition };
        // First, so that a template that the store lacks is one that has been removed.
        if stored.is_none() && self.engine.has_store()? {
            self.push_template(&template).context("cannot put it in the store")?;
        }
        self.templates.put(name, &template)?;
        drop((turn, hold));
        old.iter().try_for_each(|old| self.release(store, old))?;
        Ok(template)
    }

    fn save_when_ready(
        &self,
        definition: &Definition,
        image: &Image,
        options: &Options,
        snapshot: &str,
    ) -> Result<()> {
        self.sweep()?;
        let birth = self.births.begin(None, "template")?;
        let mut usual = idle_spec(definition.image.as_deref().unwrap_or(snapshot), image)?;
        usual.mounts.add_image_volumes(image.settings.volumes.keys());
        let spec = VmSpec {
            name: Some(birth.name.clone()),
            labels: birth.labels(BTreeMap::new()),
            vcpus: definition.cpus.unwrap_or(usual.vcpus),
            memory: definition.memory_mib.map_or(usual.memory, mib),
            network: options.network.clone(),
            command: Command {
                argv: definition.start.as_deref().map_or(usual.command.argv.clone(), shell),
                user: definition.user.clone().or(usual.command.user.clone()),
                ..usual.command.clone()
            },
            ..usual
        };
        self.engine.run(spec, None, &mut Timings::default())?;
        let saved = self.await_ready(&birth.name, definition).and_then(|()| {
            self.engine.create_snapshot(&birth.name, snapshot)?;
            self.check_running(&birth.name)
                .inspect_err(|_| drop(self.engine.remove_snapshot(snapshot)))
        });
        saved.and(self.engine.remove(&birth.name, true).and_then(|()| birth.claim()))
    }

    fn check_running(&self, vm: &str) -> Result<()> {
        let Status::Stopped(ending) = self.engine.record(vm)?.status else { return Ok(()) };
        let (_, said) = last_words(self.engine.logs(vm, false, None)?)?;
        bail!("its start command has ended, with exit code {}: {said}", ending.code)
    }

    fn await_ready(&self, vm: &str, definition: &Definition) -> Result<()> {
        let Some(probe) = &definition.ready else { return Ok(()) };
        let (began, limit) = (
            Instant::now(),
            Duration::from_secs(definition.ready_seconds.unwrap_or(READY_SECONDS).into()),
        );
        loop {
            let timeout = Some(limit.saturating_sub(began.elapsed()).max(Duration::from_secs(1)));
            let command = |usual| Ok(Command { argv: shell(probe), timeout, ..usual });
            let tried = self.engine.exec(vm, WindowSize::default(), command).and_then(last_words);
            self.check_running(vm)?;
            match tried? {
                (0, _) => return Ok(()),
                (code, said) => ensure!(
                    began.elapsed() < limit,
                    "it was not ready within {limit:?}; its probe's last exit code was {code}: {said}"
                ),
            }
            thread::sleep(BETWEEN_PROBES);
        }
    }

    /// Its sandboxes are not affected.
    pub fn remove_template(&self, store: &Store, name: &str) -> Result<()> {
        let template = self.template(name)?;
        ensure!(
            self.pools.get(name)?.is_none(),
            WrongState.saying(format_args!("the template {name} has a pool; remove that first"))
        );
        if self.stored_template(name)?.is_some() {
            self.engine.remove_stored(firesteel_engine::StoredKind::Template, name, false)?;
        }
        self.forget_template(store, &template)
    }

    /// Removes it from this host alone.
    pub fn forget_template(&self, store: &Store, template: &Template) -> Result<()> {
        self.templates.remove(&template.name).and_then(|_| self.templates.sync())?;
        self.release(store, template)
    }

    /// Removes the snapshot and the image that it was set up in, unless something else has them.
    fn release(&self, store: &Store, old: &Template) -> Result<()> {
        let turn = store.steps().turn(&old.hash.parse()?)?;
        let is_used = self.templates()?.iter().any(|it| it.snapshot == old.snapshot);
        if let (false, Ok(spec)) =
            (is_used, self.engine.spec_of(Original::Snapshot(old.snapshot.clone())))
        {
            self.engine.remove_snapshot(&old.snapshot)?;
            drop(turn);
            if store.list()?.iter().any(|it| it.id == spec.image.id && it.names.is_empty()) {
                let _ = self.engine.remove_image(store, &spec.image.id.to_string(), false);
            }
        }
        Ok(())
    }
}

/// The exit code of a process, and the end of its output.
fn last_words(session: Session) -> Result<(u8, String)> {
    let mut said = Vec::new();
    let exit = session.finish(|_, bytes| {
        said.extend(bytes);
        said.drain(..said.len().saturating_sub(LONGEST_COMPLAINT));
        Ok(())
    })?;
    Ok((
        exit.code,
        String::from_utf8_lossy(&said).trim().replace(|c: char| c.is_control() && c != '\n', ""),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ready_made_definition_can_be_added_to() {
        for name in
            ["python", "node", "bun", "go", "browser", "agent", "base", "code-interpreter-v1"]
        {
            let own = Definition {
                from: Some(name.into()),
                setup: vec!["last".into()],
                cpus: Some(3),
                ..Definition::default()
            };
            let whole = own.complete("mine").unwrap();
            assert!(whole.image.is_some() && whole.ready.is_some());
            assert_eq!((whole.setup.last().unwrap().as_str(), whole.cpus), ("last", Some(3)));
        }
        assert!(
            Definition::default()
                .complete("mine")
                .unwrap_err()
                .to_string()
                .contains("agent, base, browser")
        );
    }
}
