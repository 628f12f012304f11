//! `firesteel compose`

mod copies;
mod front;
mod listings;
mod logs;
mod processes;
mod up;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use firesteel_compose::{Choice, Project, Sources, Variables};
use firesteel_stack::Stack;

use self::front::Terminal;
use crate::process_flags::duration;

/// Run a Compose project, with a VM for each service, and fork it while it runs
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    project: ProjectFlags,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
struct ProjectFlags {
    /// A Compose file; later ones are laid over it [default: compose.yaml and its override, here or above]
    #[arg(short, long, value_name = "FILE")]
    file: Vec<PathBuf>,
    /// The stack's name [default: the file's `name`, or its folder's]
    #[arg(short, long, value_name = "NAME")]
    project_name: Option<String>,
    /// Where relative paths start [default: the first file's folder]
    #[arg(long, value_name = "DIR")]
    project_directory: Option<PathBuf>,
    /// Turn on the services of this profile; `*` for all
    #[arg(long, value_name = "NAME")]
    profile: Vec<String>,
    /// Read the files' variables from this, in place of .env
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Command {
    Up(up::Args),
    /// Stop and remove the VMs, and remove the networks
    Down {
        /// Remove the volumes too, unless they are external
        #[arg(short, long)]
        volumes: bool,
        /// It always removes the VMs of services that the file no longer has
        #[arg(long, hide = true)]
        remove_orphans: bool,
        #[command(flatten)]
        grace: Grace,
    },
    /// Start services that have stopped, and those that they depend on
    Start(Services),
    /// Stop services, each before those that it depends on
    Stop(Stopping),
    /// Stop services and start them again, with the settings that they have
    Restart(Stopping),
    Ps(listings::Ps),
    Ls(listings::Ls),
    Port(listings::Port),
    Config(listings::Config),
    Logs(logs::Args),
    Exec(processes::Exec),
    Run(processes::Run),
    Build(up::Build),
    /// Download the images of services that have no `build`
    Pull(Services),
    Snapshot(copies::Snapshot),
    Fork(copies::Fork),
    Restore(copies::Restore),
    Rollback(copies::Rollback),
}

#[derive(clap::Args)]
struct Services {
    /// [default: all]
    #[arg(value_name = "SERVICE")]
    names: Vec<String>,
}

#[derive(clap::Args)]
struct Grace {
    /// How long to wait before killing [default: each service's stop_grace_period]
    #[arg(short, long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
struct Stopping {
    #[command(flatten)]
    grace: Grace,
    #[command(flatten)]
    services: Services,
}

fn environment() -> Variables {
    std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .collect()
}

impl ProjectFlags {
    fn sources(&self) -> Result<Option<Sources>> {
        let choice = Choice {
            files: self.file.clone(),
            name: self.project_name.clone(),
            folder: self.project_directory.clone(),
            env_files: self.env_file.clone(),
            profiles: self.profile.clone(),
        };
        choice.resolve(&std::env::current_dir()?, &environment())
    }

    fn load(&self, services: &[String]) -> Result<Project> {
        self.sources()?
            .context("there is no compose.yaml here or above; name a file with -f")?
            .load(services)
    }

    /// With a name given, it needs no file.
    fn name(&self) -> Result<String> {
        let given = self
            .project_name
            .clone()
            .or(std::env::var("COMPOSE_PROJECT_NAME").ok().filter(|it| !it.is_empty()));
        let found = given
            .map_or_else(|| self.sources().map(|it| it.map(|it| it.name)), |name| Ok(Some(name)))?;
        found.context(
            "there is no compose.yaml here or above; name a file with -f, or a stack with -p",
        )
    }

    fn with_stack<T>(&self, work: impl FnOnce(&Stack<'_>) -> Result<T>) -> Result<T> {
        work(&Stack { name: self.name()?, engine: &crate::engine()?, front: &Terminal::default() })
    }
}

pub fn run(Args { project, command }: Args) -> Result<ExitCode> {
    let change = |work: &dyn Fn(&Stack<'_>) -> Result<()>| {
        project.with_stack(work).map(|()| ExitCode::SUCCESS)
    };
    match command {
        Command::Up(args) => up::run(&project, args),
        Command::Down { volumes, grace, .. } => {
            // A stack can be taken down even if its file has become unreadable.
            let file = project.load(&[]).ok();
            change(&|stack| stack.down(file.as_ref(), volumes, grace.timeout))
        }
        Command::Start(services) => change(&|stack| stack.start(&services.names)),
        Command::Stop(it) => change(&|stack| stack.stop(&it.services.names, it.grace.timeout)),
        Command::Restart(it) => {
            change(&|stack| stack.restart(&it.services.names, it.grace.timeout))
        }
        Command::Ps(args) => project.with_stack(|stack| args.run(stack)),
        Command::Ls(args) => args.run(),
        Command::Port(args) => project.with_stack(|stack| args.run(stack)),
        Command::Config(args) => args.run(&project),
        Command::Logs(args) => project.with_stack(|stack| args.run(stack)),
        Command::Exec(args) => {
            Ok(crate::outcome::exit_code(project.with_stack(|stack| args.run(stack))))
        }
        Command::Run(args) => Ok(crate::outcome::exit_code(args.run(&project))),
        Command::Build(args) => args.run(&project),
        Command::Pull(services) => up::pull(&project, &services.names),
        Command::Snapshot(args) => args.run(&project),
        Command::Fork(args) => project.with_stack(|stack| args.run(stack)),
        Command::Restore(args) => project.with_stack(|stack| args.run(stack)),
        Command::Rollback(args) => project.with_stack(|stack| args.run(stack)),
    }
}
