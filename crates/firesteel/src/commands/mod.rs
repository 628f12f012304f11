//! The command line: one module for each command.

mod attach;
mod build;
mod capture;
mod cluster;
mod commit;
mod completions;
mod compose;
mod cp;
mod create;
mod df;
mod disk;
mod doctor;
mod emulated_host;
mod exec;
mod fork;
mod images;
mod inspect;
mod kill;
mod load;
mod login;
mod logout;
mod logs;
mod mcp;
mod migrate;
mod network;
mod pause;
mod pool;
mod port;
mod prune;
mod ps;
pub mod pull;
mod push;
#[cfg(test)]
mod reference;
mod refusals;
mod repo;
mod restart;
mod restore;
mod resume;
mod rm;
mod rmi;
mod rollback;
mod run;
mod save;
mod serve;
mod sleep;
mod snapshot;
mod start;
mod stats;
mod stop;
mod store;
mod tag;
mod template;
mod token;
mod tui;
mod update;
mod volume;
mod wait;
mod wake;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

/// Runs OCI images as microVMs, without root or a daemon.
#[derive(Parser)]
#[command(name = "firesteel", version)]
pub struct Cli {
    #[command(flatten)]
    target: crate::target::TargetFlags,
    #[command(subcommand)]
    command: Command,
}

// Deferred, only the chosen command's flags are built. All of them would cost each start 0.5 ms.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    Run(run::Args),
    Repo(repo::Args),
    Create(create::Args),
    Start(start::Args),
    Stop(stop::Args),
    Kill(kill::Args),
    Restart(restart::Args),
    Wait(wait::Args),
    Pause(pause::Args),
    #[command(alias = "unpause")]
    Resume(resume::Args),
    Sleep(sleep::Args),
    Wake(wake::Args),
    Update(update::Args),
    Exec(exec::Args),
    Attach(attach::Args),
    Logs(logs::Args),
    Cp(cp::Args),
    Commit(commit::Args),
    Inspect(inspect::Args),
    Stats(stats::Args),
    Port(port::Args),
    Refusals(refusals::Args),
    Capture(capture::Args),
    Network(network::Args),
    Volume(volume::Args),
    Disk(disk::Args),
    Snapshot(snapshot::Args),
    Restore(restore::Args),
    Fork(fork::Args),
    Rollback(rollback::Args),
    Df(df::Args),
    Prune(prune::Args),
    Ps(ps::Args),
    Rm(rm::Args),
    Compose(compose::Args),
    Build(build::Args),
    Images(images::Args),
    Load(load::Args),
    Login(login::Args),
    Logout(logout::Args),
    Pull(pull::Args),
    Push(push::Args),
    Rmi(rmi::Args),
    Save(save::Args),
    Tag(tag::Args),
    Serve(serve::Args),
    Token(token::Args),
    Cluster(cluster::Args),
    Template(template::Args),
    Pool(pool::Args),
    Mcp(mcp::Args),
    Migrate(migrate::Args),
    Store(store::Args),
    Tui(tui::Args),
    Firecracker(firesteel_firecracker::Flags),
    Jailer(firesteel_firecracker::jailer::Flags),
    Doctor(doctor::Args),
    Completions(completions::Args),
    #[command(name = firesteel_host::emulated::SUPERVISOR_ROLE, hide = true)]
    EmulatedHost(emulated_host::Args),
}

impl Cli {
    /// Parses the program's arguments. Help and errors come from the fully built commands.
    pub fn read() -> Result<Self, clap::Error> {
        Self::try_parse().map_err(|brief| {
            let mut whole = Self::command();
            whole.build();
            whole.try_get_matches().err().unwrap_or(brief)
        })
    }

    pub fn run(self) -> Result<ExitCode> {
        self.target.choose()?;
        if matches!(
            self.command,
            Command::Serve(_)
                | Command::Token(_)
                | Command::Mcp(_)
                | Command::Login(_)
                | Command::Logout(_)
                | Command::Doctor(_)
                | Command::Firecracker(_)
                | Command::Jailer(_)
        ) {
            crate::target::require_here()?;
        }
        match self.command {
            Command::Serve(args) => serve::run(args),
            Command::Mcp(args) => mcp::run(args),
            Command::Tui(args) => tui::run(args),
            Command::Cluster(args) => cluster::run(args),
            Command::Token(args) => token::run(args),
            Command::Template(args) => template::run(args),
            Command::Pool(args) => pool::run(args),
            Command::Run(args) => run::run(args),
            Command::Repo(args) => repo::run(args),
            Command::Build(args) => build::run(args),
            Command::Compose(args) => compose::run(args),
            Command::Push(args) => push::run(args),
            Command::Create(args) => create::run(args),
            Command::Start(args) => start::run(args),
            Command::Migrate(args) => migrate::run(args),
            Command::Store(args) => store::run(args),
            Command::Stop(args) => stop::run(args),
            Command::Kill(args) => kill::run(args),
            Command::Restart(args) => restart::run(args),
            Command::Wait(args) => wait::run(args),
            Command::Pause(args) => pause::run(args),
            Command::Resume(args) => resume::run(args),
            Command::Sleep(args) => sleep::run(args),
            Command::Wake(args) => wake::run(args),
            Command::Update(args) => update::run(args),
            Command::Exec(args) => exec::run(args),
            Command::Attach(args) => attach::run(args),
            Command::Logs(args) => logs::run(args),
            Command::Cp(args) => cp::run(args),
            Command::Commit(args) => commit::run(args),
            Command::Inspect(args) => inspect::run(args),
            Command::Stats(args) => stats::run(args),
            Command::Port(args) => port::run(args),
            Command::Refusals(args) => refusals::run(args),
            Command::Capture(args) => capture::run(args),
            Command::Network(args) => network::run(args),
            Command::Volume(args) => volume::run(args),
            Command::Disk(args) => disk::run(args),
            Command::Snapshot(args) => snapshot::run(args),
            Command::Restore(args) => restore::run(args),
            Command::Fork(args) => fork::run(args),
            Command::Rollback(args) => rollback::run(args),
            Command::Df(args) => df::run(args),
            Command::Prune(args) => prune::run(args),
            Command::Ps(args) => ps::run(args),
            Command::Rm(args) => rm::run(args),
            Command::Images(args) => images::run(args),
            Command::Load(args) => load::run(args),
            Command::Login(args) => login::run(args),
            Command::Logout(args) => logout::run(args),
            Command::Pull(args) => pull::run(args),
            Command::Rmi(args) => rmi::run(args),
            Command::Save(args) => save::run(args),
            Command::Tag(args) => tag::run(args),
            Command::Firecracker(flags) => {
                firesteel_firecracker::run(flags).map(|()| ExitCode::SUCCESS)
            }
            Command::Jailer(flags) => {
                firesteel_firecracker::jailer::run(flags).map(|()| ExitCode::SUCCESS)
            }
            Command::Doctor(args) => doctor::run(args),
            Command::Completions(args) => completions::run(args),
            Command::EmulatedHost(args) => emulated_host::run(args),
        }
    }
}
