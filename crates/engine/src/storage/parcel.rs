//! The manifest of something in the store, and turning layers into its parts and back.

use std::fmt;
use std::io::Write;
use std::str::FromStr;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use firesteel_proto::ByteSize;
use firesteel_proto::agent::FailureKind::Missing;
use firesteel_proto::mounts::BAY;
use firesteel_store::{Hash, ROOTS};
use serde::{Deserialize, Serialize};

use super::depot::{Depot, If};
use super::hollow;
use crate::calls::Place;
use crate::export::{LARGEST_MEMORY, machine};
use crate::folder::{self, Document, Folder};
use crate::layers::{self, FileName, Layers};
use crate::lease::Lease;
use crate::record::Record;
use crate::secrets::Secrets;
use crate::snapshot::Manifest;
use crate::spec::{VmSpec, check_name};
use crate::state::random_hex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredKind {
    Snapshot,
    /// A snapshot, whose luggage is the platform's.
    Template,
    Volume,
    /// It is stored under its id.
    Vm,
}

impl StoredKind {
    const ALL: [Self; 4] = [Self::Snapshot, Self::Template, Self::Volume, Self::Vm];

    pub fn folder(self) -> String {
        format!("{ROOTS}/{self}s")
    }

    pub fn key(self, name: &str) -> Result<String> {
        check_name("name", name).map(|()| format!("{}/{name}", self.folder()))
    }

    pub fn missing(self, name: &str) -> anyhow::Error {
        let hint = "`firesteel store ls` lists what it has";
        Missing.saying(format_args!("the store has no {self} {name}; {hint}")).into()
    }
}

impl fmt::Display for StoredKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["snapshot", "template", "volume", "vm"][*self as usize])
    }
}

impl FromStr for StoredKind {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let kind = Self::ALL.into_iter().find(|kind| kind.to_string() == text);
        kind.context("the kinds are snapshot, template, volume and vm")
    }
}

/// What a listing shows of one thing in the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stored {
    pub kind: StoredKind,
    pub name: String,
    pub created: SystemTime,
    /// What was given with it.
    pub luggage: String,
    pub vm: Option<Stowed>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stowed {
    pub id: String,
    pub name: String,
    /// Whether any host may wake it.
    pub is_free: bool,
    pub is_leased: bool,
    /// It changes with each write.
    pub turn: String,
    pub luggage: String,
    pub(crate) restarts: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Parcel {
    /// It stays the same for as long as the content does.
    pub id: String,
    pub created: SystemTime,
    /// The machine's state, each stack of layers in the order of an export, and then the image.
    parts: Vec<String>,
    machine_length: u64,
    pub luggage: String,
    /// The names of its layers stand for no file.
    pub content: Content,
    pub tenure: Tenure,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Snapshot(Box<Manifest>),
    Volume(ByteSize),
    Vm { record: Box<Record>, secrets: Secrets, lease: Option<Lease> },
}

/// Who may run a VM that is in the store.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tenure {
    /// The key of the copy that last wrote or woke it.
    pub holder: Option<String>,
    pub is_free: bool,
    pub turn: String,
}

impl Document for Parcel {
    const FILE: &str = "manifest";
    const FORMAT: u32 = 1;
}

/// What is needed to turn layers into parts, or parts into layers.
pub struct Packing<'a> {
    pub place: &'a Place,
    pub depot: &'a Depot,
    pub folder: &'a Folder,
}

impl Parcel {
    pub fn new(content: Content, luggage: String) -> Self {
        let (id, created, (parts, tenure)) =
            (random_hex(24), SystemTime::now(), Default::default());
        Self { id, created, parts, machine_length: 0, luggage, content, tenure }
    }

    pub fn parse(key: &str, text: &str) -> Result<Self> {
        folder::parse(text.as_bytes()).with_context(|| format!("cannot read {key} in the store"))
    }

    /// With its version.
    pub fn read(depot: &Depot, key: &str) -> Result<Option<(Self, String)>> {
        depot.read(key)?.map(|(text, version)| Ok((Self::parse(key, &text)?, version))).transpose()
    }

    pub fn write(&mut self, depot: &Depot, key: &str, condition: If) -> Result<bool> {
        self.tenure.turn = random_hex(24);
        depot.write(key, String::from_utf8(folder::print(self)?)?, condition)
    }

    pub fn listed(self, key: &str) -> Result<Stored> {
        let (folder, name) = key.rsplit_once('/').unwrap_or_default();
        let kind = StoredKind::ALL.into_iter().find(|kind| kind.folder() == folder);
        let vm = match self.content {
            Content::Vm { record, lease, .. } => Some(Stowed {
                id: name.into(),
                name: record.name().into(),
                is_free: self.tenure.is_free,
                is_leased: lease.is_some(),
                turn: self.tenure.turn,
                luggage: self.luggage.clone(),
                restarts: record.spec.restart != crate::Restart::No,
            }),
            _ => None,
        };
        let kind = kind.with_context(|| format!("{key} in the store is of no known kind"))?;
        Ok(Stored { kind, name: name.into(), created: self.created, luggage: self.luggage, vm })
    }

    pub fn pack_stack(&mut self, from: &Packing<'_>, stack: &[FileName]) -> Result<()> {
        hollow::complete(from.place, from.folder, stack)?;
        let part = from.depot.put_pages(|to| machine::write_pages(from.folder, stack, to))?;
        self.parts.push(part.to_string());
        Ok(())
    }

    /// Stores sealed layers, and the image that they go with.
    pub fn pack(&mut self, from: &Packing<'_>, layers: &Layers, spec: &VmSpec) -> Result<()> {
        if let Some(memory) = &layers.memory {
            let file = from.folder.read_file(&memory.machine)?;
            self.machine_length = file.metadata()?.len();
            let part =
                from.depot.put_pages(|to| machine::write_file(&file, self.machine_length, to));
            self.parts.push(part?.to_string());
        }
        layers.stacks().try_for_each(|stack| self.pack_stack(from, stack))?;
        self.parts.extend(from.depot.put_image(spec.image.id)?.iter().map(Hash::to_string));
        Ok(())
    }

    fn parts(&self) -> Result<std::vec::IntoIter<Hash>> {
        let parts = self.parts.iter().map(|name| name.parse()).collect::<Result<Vec<Hash>, _>>();
        Ok(parts.context("the manifest is damaged")?.into_iter())
    }

    pub fn unpack_volume(&self, to: &Packing<'_>, size: ByteSize, lazy: bool) -> Result<FileName> {
        let part = self.parts()?.next().context("the manifest is damaged")?;
        hollow::obtain((to.place, to.depot), part, size, to.folder, lazy)
    }

    /// Makes the files that `layers` tells of, and puts their names into it. The image and the code
    /// disks are never `lazy`.
    pub fn unpack(
        &self,
        to: &Packing<'_>,
        layers: &mut Layers,
        spec: &VmSpec,
        lazy: bool,
    ) -> Result<()> {
        let mut parts = self.parts()?;
        let mut next = || parts.next().context("the manifest lacks a part");
        let obtain =
            |part, most, lazy| hollow::obtain((to.place, to.depot), part, most, to.folder, lazy);
        if let Some(memory) = &mut layers.memory {
            let (state, (name, mut file)) =
                (to.depot.part(next()?)?, layers::create_machine_file(to.folder)?);
            file.write_all(state.get(..self.machine_length as usize).context("its state is cut")?)?;
            (memory.machine, memory.layers) = (name, vec![obtain(next()?, LARGEST_MEMORY, lazy)?]);
        }
        if !layers.disk.is_empty() {
            layers.disk = vec![obtain(next()?, spec.disk, lazy)?];
        }
        for bay in &mut layers.code {
            bay.file = obtain(next()?, BAY, false)?;
        }
        for pile in layers.volumes.iter_mut().filter(|pile| !pile.files.is_empty()) {
            pile.files = vec![obtain(next()?, pile.size, lazy)?];
        }
        to.depot.get_image(spec.image.id, parts.collect()).context("cannot fetch its image")
    }

    /// Its pins hold only if it was still in the store after they were made.
    pub fn check_unchanged(&self, depot: &Depot, key: &str) -> Result<()> {
        let is_same = Self::read(depot, key)?.is_some_and(|(now, _)| now.id == self.id);
        ensure!(is_same, "it has just been replaced or removed in the store; try again");
        Ok(())
    }
}
