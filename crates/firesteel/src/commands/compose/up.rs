//! `compose up`, `build` and `pull`.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use firesteel_compose::Project;
use firesteel_engine::{NetMode, NetSpec};
use firesteel_proto::lock;
use firesteel_stack::{Freshness, Stack, Up};

use super::front::Terminal;
use super::{ProjectFlags, Services, logs};
use crate::network_flags::OutlookFlags;
use crate::{images, signals};

const INTERRUPTED: u8 = 130;

/// Make and start the services' VMs, and show their output until Ctrl-C stops them
#[derive(clap::Args)]
pub struct Args {
    /// Leave them running in the background
    #[arg(short, long)]
    detach: bool,
    /// The same, once each is running and, if it has a check, healthy
    #[arg(long)]
    wait: bool,
    /// Build images even if they are here
    #[arg(long)]
    build: bool,
    /// Have so many VMs of a service
    #[arg(long, value_name = "SERVICE=COUNT", value_parser = scale)]
    scale: Vec<(String, usize)>,
    /// Leave out the services that these depend on
    #[arg(long)]
    no_deps: bool,
    /// Make VMs anew even if nothing has changed
    #[arg(long)]
    force_recreate: bool,
    /// Keep VMs even if something has
    #[arg(long, conflicts_with = "force_recreate")]
    no_recreate: bool,
    /// Remove the VMs of services that the file no longer has
    #[arg(long)]
    remove_orphans: bool,
    /// Stop all when this service ends, and exit with its code
    #[arg(long, value_name = "SERVICE", conflicts_with_all = ["detach", "wait"])]
    exit_code_from: Option<String>,
    #[command(flatten)]
    outlook: OutlookFlags,
    #[command(flatten)]
    services: Services,
}

fn scale(text: &str) -> Result<(String, usize)> {
    let (service, count) = text.split_once('=').context("write it as SERVICE=COUNT")?;
    Ok((service.into(), count.parse()?))
}

enum News {
    /// A service and its VM.
    Ended(String, String),
    Stopped,
}

pub fn run(flags: &ProjectFlags, args: Args) -> Result<ExitCode> {
    let (project, store, engine) =
        (flags.load(&args.services.names)?, images::store()?, crate::engine()?);
    project.with_needs(&args.exit_code_from)?;
    let (is_attached, (sender, news)) = (!args.detach && !args.wait, mpsc::channel());
    // Each VM's service, and how many there are.
    let running = Arc::new(Mutex::new((BTreeSet::new(), 0)));
    let services =
        project.model.services.iter().map(|(name, it)| (name.clone(), it.attach != Some(false)));
    let shown = std::collections::BTreeMap::from_iter(services);
    let (watched, ends, prefixes) =
        (running.clone(), sender.clone(), logs::Prefixes::new(&project.name, shown.keys()));
    let watcher = move |service: &str, vm: &str| {
        let mut watched = lock(&watched);
        watched.0.insert(service.to_owned());
        if let Some(&is_shown) = shown.get(service).filter(|_| is_attached) {
            let (service, vm, ends, prefix) =
                (service.to_owned(), vm.to_owned(), ends.clone(), prefixes.of(vm));
            watched.1 += 1;
            thread::spawn(move || {
                (logs::attend(&vm, &prefix, is_shown), ends.send(News::Ended(service, vm)))
            });
        }
    };
    let front = Terminal { watcher: Some(Box::new(watcher)), ..Terminal::default() };
    let preparer = front.preparer(
        &project,
        &store,
        args.outlook.spec(NetMode::Auto),
        Freshness { build: args.build, ..Freshness::default() },
    );
    let mut plan = preparer.prepare(&args.services.names, args.no_deps)?;

    let stop = {
        let (name, running) = (project.name.clone(), running.clone());
        move |grace| {
            let services = Vec::from_iter(lock(&running).0.clone());
            let stack = Stack {
                name: name.clone(),
                engine: &crate::engine()?,
                front: &Terminal::default(),
            };
            if services.is_empty() { Ok(()) } else { stack.stop(&services, grace) }
        }
    };
    let (interrupted, stop_at_signal) = (front.interrupted.clone(), stop.clone());
    signals::catch(move |signal| {
        if [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].contains(&signal) {
            let is_second = interrupted.swap(true, SeqCst);
            let (stop, sender) = (stop_at_signal.clone(), sender.clone());
            thread::spawn(move || {
                (stop(is_second.then_some(Duration::ZERO)), sender.send(News::Stopped))
            });
        }
    });
    let recreate = (args.force_recreate || args.no_recreate).then_some(args.force_recreate);
    let options = Up {
        scale: args.scale.into_iter().collect(),
        recreate,
        remove_orphans: args.remove_orphans,
        wait: args.wait,
    };
    let started = Stack { name: project.name.clone(), engine: &engine, front: &front }
        .up(&mut plan, &options);
    drop(plan);
    let (mut code, mut left) = (0, lock(&running).1);
    let is_interrupted = || front.interrupted.load(SeqCst);
    while left > 0 && started.is_ok() {
        match news.recv()? {
            News::Ended(service, vm)
                if args.exit_code_from.as_ref() == Some(&service) && !is_interrupted() =>
            {
                code = engine.wait(&vm)?.code;
                stop(None)?;
                left -= 1;
            }
            News::Ended(..) => left -= 1,
            // One may have started just as the others were being stopped.
            News::Stopped => stop(None)?,
        }
    }
    if is_interrupted() || is_attached && started.is_ok() {
        stop(None)?;
    }
    if is_interrupted() { Ok(INTERRUPTED.into()) } else { started.map(|()| code.into()) }
}

/// Build the images of services that have `build`
#[derive(clap::Args)]
pub struct Build {
    /// Run every step, even if it is cached
    #[arg(long)]
    no_cache: bool,
    /// Pull the images that they start from, even if they are here
    #[arg(long)]
    pull: bool,
    #[command(flatten)]
    outlook: OutlookFlags,
    #[command(flatten)]
    services: Services,
}

impl Build {
    pub fn run(self, flags: &ProjectFlags) -> Result<ExitCode> {
        let freshness = Freshness { build: true, no_cache: self.no_cache, pull: self.pull };
        refresh(
            &flags.load(&self.services.names)?,
            &self.services.names,
            self.outlook.spec(NetMode::Auto),
            freshness,
        )
    }
}

pub fn pull(flags: &ProjectFlags, named: &[String]) -> Result<ExitCode> {
    refresh(
        &flags.load(named)?,
        named,
        NetSpec::default(),
        Freshness { pull: true, ..Freshness::default() },
    )
}

/// For those with `build`, or else for those without.
fn refresh(
    project: &Project,
    named: &[String],
    outlook: NetSpec,
    freshness: Freshness,
) -> Result<ExitCode> {
    let services = &project.model.services;
    let is_built = |name: &String| {
        let own = &services[name];
        own.build.is_some()
            || !freshness.build
                && services.values().any(|it| it.build.is_some() && it.image == own.image)
    };
    let chosen = project
        .enabled
        .iter()
        .filter(|it| (named.is_empty() || named.contains(it)) && is_built(it) == freshness.build);
    Terminal::default()
        .preparer(project, &images::store()?, outlook, freshness)
        .images(&Vec::from_iter(chosen))?;
    Ok(ExitCode::SUCCESS)
}
