//! A saved machine in a folder: a manifest, and the layers that it names.

use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use firesteel_net::port::Published;
use firesteel_proto::agent::FailureKind::{Missing, Taken};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::care::Health;
use crate::folder::{Document, Folder};
use crate::layers::Layers;
use crate::record::{Ending, Record, Status};
use crate::spec::{VmSpec, check_name};
use crate::state::{Area, Draft, State};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub created: SystemTime,
    /// The VM that was saved. A cached snapshot has none.
    pub source: Option<Source>,
    /// All of them sealed. The snapshot of a stopped VM has no memory.
    pub(crate) layers: Layers,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub name: String,
    pub spec: VmSpec,
    #[serde(default)]
    pub standing: Standing,
}

/// What a VM had come to when it was saved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub health: Option<Health>,
    pub addresses: Vec<(String, Ipv4Net)>,
    pub ports: Vec<Published>,
    /// If it had stopped.
    pub ending: Option<Ending>,
    /// How many VMs were saved together, if that was asked for.
    pub group: Option<usize>,
}

impl Source {
    pub(crate) fn of(vm: &Record) -> Self {
        let ending =
            if let Status::Stopped(ending) = &vm.status { Some(ending.clone()) } else { None };
        let (health, addresses, ports) =
            (vm.health.clone(), vm.reach.networks.clone(), vm.reach.ports.clone());
        Self {
            name: vm.name().into(),
            spec: vm.spec.clone(),
            standing: Standing { health, addresses, ports, ending, group: None },
        }
    }
}

impl Document for Manifest {
    const FILE: &str = "snapshot.json";
    const FORMAT: u32 = 1;
}

impl Manifest {
    pub(crate) fn new(source: Option<Source>, layers: Layers) -> Self {
        Self { created: SystemTime::now(), source, layers }
    }

    /// Whether it holds running processes, and not only a disk.
    pub fn has_memory(&self) -> bool {
        self.layers.memory.is_some()
    }

    pub(crate) fn spec(&self) -> Result<&VmSpec> {
        Ok(&self.source.as_ref().context("the snapshot does not say what VM it is of")?.spec)
    }

    /// Makes `folder`, which holds the layers, a snapshot that survives a power cut.
    pub(crate) fn finish(&self, folder: &Folder) -> Result<()> {
        self.layers.sync(folder)?;
        folder.write(self, true)
    }

    /// Gives the snapshot in `draft` a name that users can restore it by.
    pub(crate) fn publish(&self, state: &State, draft: Draft, name: &str) -> Result<()> {
        self.finish(&draft)?;
        match draft.publish(state, Area::Snapshots, name)? {
            Ok(_) => state.open_area(Area::Snapshots)?.sync(),
            Err(_) => Err(taken(name)),
        }
    }
}

pub struct Snapshot {
    pub folder: Folder,
    pub manifest: Manifest,
}

impl Snapshot {
    pub fn open(folder: Folder) -> Result<Self> {
        Ok(Self { manifest: folder.read()?, folder })
    }

    /// A user's snapshot, which is not removed while the result lives.
    pub fn lookup(state: &State, name: &str) -> Result<Option<Self>> {
        check_name("snapshot name", name)?;
        state.borrow(Area::Snapshots, name)?.map(Self::open).transpose()
    }

    pub fn find(state: &State, name: &str) -> Result<Self> {
        Self::lookup(state, name)?.ok_or_else(|| missing(name))
    }

    /// Refuses early a name that [`Manifest::publish`] would.
    pub fn check_free(state: &State, name: &str) -> Result<()> {
        check_name("snapshot name", name)?;
        if state.open(Area::Snapshots, name)?.is_some() {
            bail!(taken(name));
        }
        Ok(())
    }

    /// Gives `folder` the snapshot's layers too.
    pub fn share_with(&self, folder: &Folder) -> Result<Layers> {
        self.manifest.layers.link(&self.folder, folder)?;
        Ok(self.manifest.layers.clone())
    }

    pub fn source(&self) -> Result<&Source> {
        self.manifest.source.as_ref().context("the snapshot does not say what VM it is of")
    }
}

fn taken(name: &str) -> anyhow::Error {
    Taken.saying(format_args!("a snapshot named {name} exists; remove it with `firesteel snapshot rm {name}`, or choose another name")).into()
}

pub fn missing(name: &str) -> anyhow::Error {
    Missing
        .saying(format_args!("there is no snapshot {name}; `firesteel snapshot ls` lists them"))
        .into()
}
