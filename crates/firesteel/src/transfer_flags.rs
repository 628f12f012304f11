//! `push` and `pull`, which snapshots and volumes both have.

use std::process::ExitCode;

use anyhow::Result;
use firesteel_engine::{StoredKind, Transfer};

use crate::outcome;

#[derive(clap::Args)]
pub struct Push {
    /// Replace what the store has under that name
    #[arg(long)]
    replace: bool,
    /// Its name on this host
    name: String,
    /// Its name in the store [default: the same]
    stored_name: Option<String>,
}

#[derive(clap::Args)]
pub struct Pull {
    /// Return at once, and fetch its pages as VMs need them
    #[arg(long)]
    lazy: bool,
    /// Its name in the store
    stored_name: String,
    /// Its name on this host [default: the same]
    name: Option<String>,
}

impl Push {
    pub fn run(self, kind: StoredKind) -> Result<ExitCode> {
        outcome::change_each(&[self.stored_name.unwrap_or(self.name.clone())], |engine, stored| {
            let what = Transfer { kind, local: self.name.clone(), stored: stored.into() };
            engine.push(what, String::new(), self.replace).map(|sent| eprintln!("Sent {sent}"))
        })
    }
}

impl Pull {
    pub fn run(self, kind: StoredKind) -> Result<ExitCode> {
        outcome::change_each(&[self.name.unwrap_or(self.stored_name.clone())], |engine, local| {
            let what = Transfer { kind, local: local.into(), stored: self.stored_name.clone() };
            engine.pull(what, self.lazy)
        })
    }
}
