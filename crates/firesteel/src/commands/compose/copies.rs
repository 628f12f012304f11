//! `compose snapshot`, `fork`, `restore` and `rollback`.

use std::process::ExitCode;

use anyhow::Result;
use firesteel_stack::Stack;

use super::ProjectFlags;
use crate::copy_flags::HostPathsFlag;
use crate::listing;

/// Save all of the stack's VMs and volumes as of one instant. They carry on
#[derive(clap::Args)]
pub struct Snapshot {
    /// Remove the snapshot instead
    #[arg(long)]
    rm: bool,
    name: String,
}

impl Snapshot {
    pub fn run(&self, flags: &ProjectFlags) -> Result<ExitCode> {
        match self.rm {
            true => crate::engine()?.remove_group_snapshot(&self.name)?,
            false => flags.with_stack(|stack| stack.snapshot(&self.name))?,
        }
        listing::print_lines([&self.name].iter())
    }
}

/// Start copies of the running stack, each with its own networks, volumes and ports, and print their names
#[derive(clap::Args)]
pub struct Fork {
    /// Make so many, as NEW-PROJECT-1, NEW-PROJECT-2 and so on
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    count: Option<u16>,
    #[command(flatten)]
    host_paths: HostPathsFlag,
    #[arg(value_name = "NEW-PROJECT")]
    name: String,
}

impl Fork {
    pub fn run(&self, stack: &Stack<'_>) -> Result<ExitCode> {
        let numbered =
            |count| Vec::from_iter((1..=count).map(|number| format!("{}-{number}", self.name)));
        let names = self.count.map_or(vec![self.name.clone()], numbered);
        stack.fork(&names, self.host_paths.get()).and_then(|()| listing::print_lines(names.iter()))
    }
}

/// Make the stack from a snapshot. With `-p`, that is one more copy
#[derive(clap::Args)]
pub struct Restore {
    #[command(flatten)]
    host_paths: HostPathsFlag,
    snapshot: String,
}

impl Restore {
    pub fn run(&self, stack: &Stack<'_>) -> Result<ExitCode> {
        stack
            .restore(&self.snapshot, self.host_paths.get())
            .and_then(|()| listing::print_lines([&stack.name].iter()))
    }
}

/// Put the stack and its volumes back to a snapshot, and print a new one that undoes this
#[derive(clap::Args)]
pub struct Rollback {
    snapshot: String,
}

impl Rollback {
    pub fn run(&self, stack: &Stack<'_>) -> Result<ExitCode> {
        listing::print_lines([stack.rollback(&self.snapshot)?].iter())
    }
}
