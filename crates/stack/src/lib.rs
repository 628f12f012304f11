//! Runs a Compose project with a VM for each service, and forks it while it runs.
//!
//! A stack has no process and no file of its own. It is the VMs that have its label, and their labels
//! say all that it takes to stop, start or copy them without the project's files.

mod copies;
mod images;
mod lifecycle;
mod member;
mod one_off;
mod order;
mod plan;
mod service;
mod sharing;
mod up;

use anyhow::Result;
use firesteel_build::{Context, Options, Recipe};
use firesteel_engine::Engine;
use firesteel_image::Image;

pub use crate::images::{Freshness, Preparer};
pub use crate::member::{Member, Role, members};
pub use crate::one_off::OneOff;
pub use crate::plan::Prepared;
pub use crate::up::Up;

pub struct Stack<'a> {
    pub name: String,
    pub engine: &'a Engine,
    pub front: &'a dyn Front,
}

/// Whoever shows the work to the user. Several threads call it at once.
pub trait Front: Sync {
    fn tell(&self, subject: &str, news: &str);

    fn warn(&self, text: &str);

    /// `up` has started this VM of a service, or has found it running.
    fn runs(&self, service: &str, vm: &str);

    /// Whether the user wants no more VMs to start.
    fn is_interrupted(&self) -> bool;

    fn pull(&self, name: &str) -> Result<Image>;

    fn build(&self, context: Context, recipe: &Recipe, options: &Options) -> Result<Image>;
}

fn random_hex<const BYTES: usize>() -> String {
    firesteel_proto::random::<BYTES>().map(|byte| format!("{byte:02x}")).concat()
}
