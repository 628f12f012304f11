//! Takes a plan through its stages, each on a thread, and makes an image of the last.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::{self, ThreadId};
use std::time::SystemTime;

use anyhow::{Context as _, Result, anyhow, ensure};
use firesteel_dockerfile::{Action, Plan, Source, Stage};
use firesteel_engine::{Engine, SessionInput};
use firesteel_image::{Digest, Hold, Ignore, Image, Layer, Store};
use firesteel_proto::agent::Input;
use firesteel_proto::lock;
use serde_json::{Value, json};

use crate::context::{Context, Recipe};
use crate::copy::{Pick, write_tar};
use crate::run::PROXY_ARGUMENTS;
use crate::sources::{Finder, Tree};
use crate::{Event, Observer, Options, archive};

/// Raised whenever a step would give another layer, which empties the cache in effect.
const KEYS: u32 = 1;
const MOST_VMS: usize = 4;

pub fn digest(inputs: &impl Debug) -> Digest {
    Digest::of(format!("{KEYS} {inputs:?}").as_bytes())
}

pub struct Reporter<'a> {
    pub observer: &'a dyn Observer,
    count: AtomicUsize,
}

pub struct Work<'a> {
    observer: &'a dyn Observer,
    pub number: usize,
    was_cached: AtomicBool,
}

impl Reporter<'_> {
    pub fn work<T>(&self, title: &str, act: impl FnOnce(&Work<'_>) -> Result<T>) -> Result<T> {
        let work = Work {
            observer: self.observer,
            number: self.count.fetch_add(1, SeqCst) + 1,
            was_cached: false.into(),
        };
        work.tell(Event::Begun(title));
        let result = act(&work);
        work.tell(match result {
            Ok(_) if work.was_cached.load(SeqCst) => Event::Cached,
            Ok(_) => Event::Done,
            Err(_) => Event::Failed,
        });
        result
    }
}

impl Work<'_> {
    pub fn tell(&self, event: Event<'_>) {
        self.observer.tell(self.number, event);
    }

    pub fn found_cached(&self) {
        self.was_cached.store(true, SeqCst);
    }
}

/// A stage as of one of its steps.
#[derive(Clone)]
pub struct State {
    pub tree: Arc<Tree>,
    history: Vec<Value>,
    /// When its last layer was made. So a build that is all cached gives the same image again.
    created: Value,
}

/// Bounds the VMs that run at once.
#[derive(Default)]
pub struct Seats(Mutex<usize>, Condvar);

pub struct Seat<'a>(&'a Seats);

impl Seats {
    pub fn take(&self) -> Seat<'_> {
        *self
            .1
            .wait_while(lock(&self.0), |taken| *taken >= MOST_VMS)
            .unwrap_or_else(PoisonError::into_inner) += 1;
        Seat(self)
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        *lock(&self.0.0) -= 1;
        self.0.1.notify_one();
    }
}

pub struct Build<'a> {
    pub store: &'a Store,
    pub hold: &'a Hold,
    pub options: &'a Options,
    pub reporter: &'a Reporter<'a>,
    pub seats: Seats,
    engine: &'a (dyn Fn() -> Result<Engine> + Sync),
    opened: OnceLock<Engine>,
    context: Arc<Tree>,
    named: BTreeMap<String, (Arc<Tree>, Value)>,
    /// `None` for a stage that has failed.
    results: Vec<OnceLock<Option<State>>>,
    /// The thread whose error ended the build.
    failed: OnceLock<ThreadId>,
    commands: Mutex<Vec<(ThreadId, SessionInput)>>,
    has_added: AtomicBool,
}

fn plan(recipe: &Recipe, finder: &mut Finder<'_>, observer: &dyn Observer) -> Result<Plan> {
    let plan =
        recipe.file.plan(&finder.options.request.clone(), finder).context(recipe.name.clone())?;
    for name in plan.unused.iter().filter(|name| !PROXY_ARGUMENTS.contains(&&*name.to_lowercase()))
    {
        observer.warn(&format!("no ARG takes --build-arg {name}"));
    }
    Ok(plan)
}

/// Plans, with no VM and no network.
pub fn check(
    store: &Store,
    recipe: &Recipe,
    options: &Options,
    observer: &dyn Observer,
) -> Result<Plan> {
    plan(recipe, &mut Finder { store, options, reporter: None, found: BTreeMap::new() }, observer)
}

/// `engine` is called only if a RUN is not cached.
pub fn build(
    (store, engine): (&Store, &(dyn Fn() -> Result<Engine> + Sync)),
    context: Context,
    recipe: &Recipe,
    options: &Options,
    observer: &dyn Observer,
) -> Result<Image> {
    options.network.policy.check()?;
    let (hold, reporter) = (store.hold()?, Reporter { observer, count: 0.into() });
    let mut finder = Finder { store, options, reporter: Some(&reporter), found: BTreeMap::new() };
    let (context, plan) =
        (context.into_tree(Some(recipe))?.into(), plan(recipe, &mut finder, observer)?);
    let (seats, opened, failed, commands, has_added) = Default::default();
    let (named, results) = (finder.found, plan.stages.iter().map(|_| OnceLock::new()).collect());
    let build = Build {
        store,
        hold: &hold,
        options,
        reporter: &reporter,
        seats,
        engine,
        opened,
        context,
        named,
        results,
        failed,
        commands,
        has_added,
    };
    let image = build
        .all_stages(&plan)
        .context(recipe.name.clone())
        .and_then(|state| build.finish(plan.config, &state));
    let has_added = build.has_added.into_inner();
    store.release(hold);
    if has_added { store.steps().trim().and(image) } else { image }
}

impl Build<'_> {
    pub fn engine(&self) -> Result<&Engine> {
        self.opened
            .get()
            .map_or_else(|| (self.engine)().map(|engine| self.opened.get_or_init(|| engine)), Ok)
    }

    fn all_stages(&self, plan: &Plan) -> Result<State> {
        let errors = thread::scope(|scope| {
            let start = |(stage, result): (_, &'_ OnceLock<_>)| {
                let built = self.stage(stage, plan.stages.len() > 1);
                let is_cause = built.is_err() && self.is_first_failure();
                let _ = result.set(built.as_ref().ok().cloned());
                built.err().filter(|_| is_cause)
            };
            let threads = Vec::from_iter(
                plan.stages.iter().zip(&self.results).map(|pair| scope.spawn(move || start(pair))),
            );
            Vec::from_iter(
                threads.into_iter().filter_map(|thread| thread.join().expect("a panic aborts")),
            )
        });
        errors.into_iter().next().map_or_else(|| self.result(plan.stages.len() - 1).cloned(), Err)
    }

    /// Ends the build for this thread's sake, unless another has ended it.
    pub fn is_first_failure(&self) -> bool {
        let is_first =
            *self.failed.get_or_init(|| thread::current().id()) == thread::current().id();
        let kill = Input::Signal(rustix::process::Signal::KILL.as_raw());
        lock(&self.commands).drain(..).for_each(|(_, command)| drop(command.send(kill)));
        is_first
    }

    /// Has a failure elsewhere kill the command that `wait` waits for.
    pub fn cancellable<T>(&self, command: SessionInput, wait: impl FnOnce() -> T) -> Result<T> {
        let own = thread::current().id();
        lock(&self.commands).push((own, command));
        ensure!(self.failed.get().is_none(), "another stage has failed");
        let result = wait();
        lock(&self.commands).retain(|(thread, _)| *thread != own);
        Ok(result)
    }

    fn result(&self, stage: usize) -> Result<&State> {
        self.results[stage].wait().as_ref().ok_or_else(|| anyhow!("another stage has failed"))
    }

    /// Waits for a stage.
    pub fn tree(&self, source: &Source) -> Result<Arc<Tree>> {
        Ok(match source {
            Source::Scratch => Tree::of_layers(Vec::new()).into(),
            Source::Context => self.context.clone(),
            Source::Stage(index) => self.result(*index)?.tree.clone(),
            Source::Named(name) => self.named[name].0.clone(),
        })
    }

    fn start(&self, base: &Source, title: &str) -> Result<State> {
        let mut state =
            State { tree: self.tree(&Source::Scratch)?, history: Vec::new(), created: Value::Null };
        match base {
            Source::Stage(index) => return self.result(*index).cloned(),
            Source::Named(name)
                if let (tree, config) = &self.named[name]
                    && tree.layers.is_some() =>
            {
                (state.tree, state.created) = (tree.clone(), config["created"].clone());
                // Tools match the entries with the layers, and so an image that has none gets one for each.
                let blanks = || vec![json!({}); tree.layers.iter().flatten().count()];
                state.history = config["history"]
                    .as_array()
                    .cloned()
                    .filter(|it| !it.is_empty())
                    .unwrap_or_else(blanks);
            }
            Source::Named(name) => {
                self.reporter.work(&format!("[{title}] FROM {name}"), |work| {
                    let (picks, all) = (
                        Vec::from_iter(Pick::at(&self.tree(base)?, b"", false)?),
                        Ignore::default(),
                    );
                    let reading = self.read(&picks, &all)?;
                    self.step(digest(&("base", reading.digest)), &mut state, work, || {
                        Ok((
                            archive::layer(self.store, |output| write_tar(&picks[0], "/", output))?,
                            self.is_current(&reading, &picks, &all)?,
                        ))
                    })?;
                    state.history.push(json!({}));
                    Ok(())
                })?
            }
            Source::Scratch | Source::Context => {}
        }
        Ok(state)
    }

    fn stage(&self, Stage { name, line, base, steps }: &Stage, is_named: bool) -> Result<State> {
        let mut state = self.start(base, name).with_context(|| format!("line {line}"))?;
        let (total, number) =
            (steps.iter().filter(|step| step.action != Action::Setting).count(), Cell::new(0));
        for step in steps {
            let below = state.tree.id;
            let act = |work: &Work<'_>| match &step.action {
                Action::Setting => Ok(()),
                Action::Folder { path, owner } => {
                    self.make_folder(path, owner.as_deref(), &mut state, work)
                }
                Action::Copy(copy) => self.copy(copy, &mut state, work),
                Action::Run(run) => self.run(run, &mut state, work),
            };
            if step.action != Action::Setting {
                step.action.sources().try_for_each(|source| self.tree(source).map(drop))?;
                ensure!(self.failed.get().is_none(), "another stage has failed");
                number.update(|number| number + 1);
                let stage = if is_named { format!("{name} ") } else { String::new() };
                let title = format!("[{stage}{}/{total}] {}", number.get(), step.text);
                self.reporter
                    .work(&title, act)
                    .with_context(|| format!("line {}: {:.200}", step.line, step.text))?;
            }
            let mut entry = json!({ "created": state.created, "created_by": step.text, "empty_layer": state.tree.id == below });
            entry
                .as_object_mut()
                .into_iter()
                .for_each(|entry| entry.retain(|_, value| !value.is_null() && *value != false));
            state.history.push(entry);
        }
        Ok(state)
    }

    /// Adds the layer for `key`. `make` gives it if need be, and says whether it may be cached.
    pub fn step(
        &self,
        key: Digest,
        state: &mut State,
        work: &Work<'_>,
        make: impl FnOnce() -> Result<(Layer, bool)>,
    ) -> Result<()> {
        let cache = self.store.steps();
        let (layer, created) = match cache.find(&key).filter(|_| !self.options.no_cache) {
            Some(found) => {
                work.found_cached();
                found
            }
            None => {
                let ((layer, is_sound), now) =
                    (make()?, humantime::format_rfc3339_nanos(SystemTime::now()).to_string());
                if is_sound {
                    cache.add(&key, &layer, &now)?;
                }
                self.has_added.store(true, SeqCst);
                (layer, now)
            }
        };
        let layers = state.tree.layers.iter().flatten().cloned().chain([layer.into()]);
        (state.tree, state.created) = (Tree::of_layers(layers.collect()).into(), created.into());
        Ok(())
    }

    fn finish(&self, mut config: Value, state: &State) -> Result<Image> {
        let layers = state.tree.layers.as_deref().unwrap_or_default();
        for (name, value) in &self.options.labels {
            config["config"]["Labels"][name] = value.clone().into();
        }
        config["rootfs"] = json!({ "type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|layer| layer.diff_id)) });
        (config["history"], config["created"]) =
            (state.history.clone().into(), state.created.clone());
        // These three are of the container that once made the base image.
        let is_kept = |name: &String, value: &mut Value| {
            !value.is_null()
                && !matches!(&**name, "container" | "container_config" | "docker_version")
        };
        config["config"].as_object_mut().into_iter().for_each(|object| object.retain(is_kept));
        config.as_object_mut().into_iter().for_each(|object| object.retain(is_kept));
        self.reporter.work("write the image", |_| {
            self.store.add_image(&serde_json::to_vec(&config)?, layers, &self.options.tags)
        })
    }
}
