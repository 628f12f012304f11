//! Builds Dockerfiles. Each RUN has a VM to itself. COPY, ADD and WORKDIR run none of the image's
//! code, and so write their layers here, from tar to tar, without a path of the host.

mod archive;
mod context;
mod copy;
mod disk;
mod fetch;
mod files;
mod git;
mod placement;
mod proxy;
mod run;
mod sources;
mod ssh;
mod stages;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
pub use firesteel_dockerfile::{Action, Plan, Request, Source, is_git};
use firesteel_engine::{Command, NetSpec, VmSpec, Workshop};
use firesteel_image::Reference;
use firesteel_proto::ByteSize;

pub use crate::context::{Context, Recipe};
pub use crate::disk::write_disk;
pub use crate::proxy::with_proxy;
pub use crate::stages::{build, check};

pub struct Options {
    pub request: Request,
    pub tags: Vec<Reference>,
    pub labels: BTreeMap<String, String>,
    /// Each a folder, a git URL, a tar's URL, or `docker-image://NAME`.
    pub contexts: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, Vec<u8>>,
    /// The sockets of SSH agents.
    pub agents: BTreeMap<String, PathBuf>,
    pub no_cache: bool,
    /// Whether images are pulled even if they are here.
    pub pull: bool,
    /// For each RUN. Its policy holds for ADD and for submodules too.
    pub network: NetSpec,
    pub vcpus: u8,
    pub memory: ByteSize,
}

impl Default for Options {
    /// Real compilers want all the machine.
    fn default() -> Self {
        let (request, tags, labels, contexts, secrets, agents, no_cache, pull, network) =
            Default::default();
        let (vcpus, memory) = VmSpec::roomy(16);
        Self {
            request,
            tags,
            labels,
            contexts,
            secrets,
            agents,
            no_cache,
            pull,
            network,
            vcpus,
            memory,
        }
    }
}

/// Each piece of work has a number. Several threads report at once.
pub enum Event<'a> {
    Begun(&'a str),
    Output(&'a [u8]),
    Cached,
    Done,
    Failed,
}

pub trait Observer: Sync {
    fn tell(&self, work: usize, event: Event<'_>);

    fn warn(&self, text: &str);

    /// A RUN has begun, which this can end.
    fn running(&self, _: firesteel_engine::SessionInput) {}

    /// `command` has failed in `workshop`, which lasts until this returns.
    fn inspect(&self, work: usize, workshop: &Workshop<'_>, command: Command) -> Result<()>;
}
