//! A named volume's folder, and who may write it.
//!
//! The folder's own `flock` is held across a change, or the start of a VM. A keeper then holds that
//! of [`WRITER`], in which is its VM's name. While that VM sleeps, the name alone keeps others out.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use firesteel_proto::ByteSize;
use firesteel_proto::agent::FailureKind::{Missing, Taken};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::folder::{Document, Folder, if_found};
use crate::layers::{self, Pile};
use crate::record::{Record, Status};
use crate::spec::check_name;
use crate::state::{Area, Draft, State};

pub const DEFAULT_SIZE: ByteSize = ByteSize::gib(64);
pub const LARGEST: ByteSize = ByteSize::gib(1024);
/// In these steps, ext4 can use all of a disk.
const STEP: ByteSize = ByteSize::mib(16);
const WRITER: &str = "writer";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeRecord {
    pub created: SystemTime,
    /// The last is its top, which no other folder has.
    pub pile: Pile,
}

impl Document for VolumeRecord {
    const FILE: &str = "volume.json";
    const FORMAT: u32 = 1;
}

/// A volume that nobody else can write.
pub struct Volume {
    /// First, so that whoever gets the folder's lock after a drop finds this one free.
    writer: File,
    /// The line that was in it.
    last_writer: String,
    pub folder: Folder,
    pub record: VolumeRecord,
}

/// The size that a volume gets when `wanted` is asked for.
pub fn usable_size(wanted: ByteSize) -> Result<ByteSize> {
    ensure!((STEP..=LARGEST).contains(&wanted), "a volume has {STEP} to {LARGEST}, not {wanted}");
    Ok(ByteSize(wanted.0.next_multiple_of(STEP.0)))
}

/// An empty filesystem in `folder`, which is its own top.
pub fn new_pile(folder: &Folder, size: ByteSize) -> Result<Pile> {
    Ok(Pile { size, files: vec![layers::create_filesystem(folder, size)?] })
}

fn signature(vm: &Record) -> String {
    format!("{} {}", vm.name(), vm.id)
}

pub fn missing(name: &str) -> anyhow::Error {
    Missing
        .saying(format_args!("there is no volume {name}; `firesteel volume ls` lists them"))
        .into()
}

pub fn taken(name: &str) -> anyhow::Error {
    Taken.saying(format_args!(
        "a volume named {name} exists; remove it with `firesteel volume rm {name}`, or choose another name"
    )).into()
}

impl Volume {
    pub fn exists(state: &State, name: &str) -> Result<bool> {
        check_name("volume name", name)?;
        Ok(state.open(Area::Volumes, name)?.is_some())
    }

    /// Makes the synced `pile` in `draft` a volume, unless the name is taken. Says whether it has.
    pub fn publish(state: &State, draft: Draft, name: &str, pile: Pile) -> Result<bool> {
        let area = state.open_area(Area::Volumes)?;
        draft.open_file(WRITER, OFlags::RDWR | OFlags::CREATE)?;
        draft.write(&VolumeRecord { created: SystemTime::now(), pile }, true)?;
        let is_new = draft.publish(state, Area::Volumes, name)?.is_ok();
        area.sync().map(|()| is_new)
    }

    /// Says whether the name was free.
    pub fn create(state: &State, name: &str, size: ByteSize) -> Result<bool> {
        if Self::exists(state, name)? {
            return Ok(false);
        }
        let draft = state.draft()?;
        let pile = new_pile(&draft, size)?;
        Self::publish(state, draft, name, pile)
    }

    /// For a VM from another host, with `pile` in `from` as its content. One without layers has
    /// never been used.
    pub fn create_for(
        state: &State,
        name: &str,
        vm: &Record,
        from: &Folder,
        mut pile: Pile,
    ) -> Result<()> {
        let draft = state.draft()?;
        match pile.files.pop() {
            Some(_) => {
                layers::link(&pile.files, from, &draft)?;
                layers::add_top(&draft, &mut pile.files)?;
            }
            None => pile = new_pile(&draft, DEFAULT_SIZE)?,
        }
        draft.create_file(WRITER)?.write_all_at(signature(vm).as_bytes(), 0)?;
        draft.sync_file(WRITER)?;
        ensure!(Self::publish(state, draft, name, pile)?, taken(name));
        Ok(())
    }

    pub fn ensure(state: &State, name: &str) -> Result<()> {
        Self::create(state, name, DEFAULT_SIZE).map(drop)
    }

    /// Locks the folder and keeps writers out, or gives the name of the VM that is its writer.
    pub fn lock(
        state: &State,
        name: &str,
        caller: Option<&Record>,
    ) -> Result<Result<Self, String>> {
        Ok(match Self::lock_folder(state, name, caller)? {
            Ok((writer, last_writer, folder)) => {
                Ok(Self { writer, last_writer, record: folder.read()?, folder })
            }
            Err(holder) => Err(holder),
        })
    }

    /// The same, even if its record is damaged.
    pub fn lock_folder(
        state: &State,
        name: &str,
        caller: Option<&Record>,
    ) -> Result<Result<(File, String, Folder), String>> {
        check_name("volume name", name)?;
        let folder = state.open(Area::Volumes, name)?.ok_or_else(|| missing(name))?;
        folder.as_file().lock()?;
        ensure!(folder.is_in_place(), missing(name));
        let writer = folder.open_file(WRITER, OFlags::RDWR)?;
        let last_writer = io::read_to_string(&writer)?;
        let vm = last_writer.split(' ').next().unwrap_or_default();
        let sleeps = || {
            // Not `Vm::open`, which can wait for a VM that is waiting for this volume.
            let Some(folder) =
                check_name("name", vm).ok().and_then(|()| state.open(Area::Vms, vm).ok()?)
            else {
                return anyhow::Ok(false);
            };
            Ok(if_found(folder.read::<Record>())?.is_some_and(|record| {
                let writes = record.spec.mounts.volumes.iter().any(|it| it.writes() == Some(name));
                writes && record.status == Status::Asleep && signature(&record) == last_writer
            }))
        };
        let is_callers = caller.is_some_and(|caller| signature(caller) == last_writer);
        if writer.try_lock().is_err() || !is_callers && sleeps()? {
            return Ok(Err(vm.into()));
        }
        Ok(Ok((writer, last_writer, folder)))
    }

    /// Makes `vm` the writer of a volume, which is made if it is missing. The folder stays locked.
    pub fn claim(state: &State, name: &str, vm: &Record) -> Result<Self> {
        Self::ensure(state, name)?;
        let volume = match Self::lock(state, name, Some(vm))? {
            Ok(volume) => volume,
            Err(holder) => bail!(
                "the VM {holder} is writing the volume {name}; stop it, mount the volume with `:ro`, \
                 or copy it with `firesteel volume clone`"
            ),
        };
        if !volume.was_written_by(vm) {
            let sign = volume
                .writer
                .set_len(0)
                .and_then(|()| volume.writer.write_all_at(signature(vm).as_bytes(), 0));
            sign.with_context(|| format!("cannot write to the volume {name}"))?;
        }
        Ok(volume)
    }

    /// Whether no other VM has had it since `vm`.
    pub fn was_written_by(&self, vm: &Record) -> bool {
        self.last_writer == signature(vm)
    }

    /// Has the claim last through a power cut, for a VM that is to sleep.
    pub fn keep_claim(&self) -> Result<()> {
        self.folder.sync_file(WRITER)
    }

    pub fn save(&self) -> Result<()> {
        self.folder.write(&self.record, true)
    }

    pub fn tidy(&self) -> Result<()> {
        layers::remove_others(&self.record.pile.files, &self.folder)
    }

    /// Links its content as of now into `to`. No VMM may have it.
    pub fn share_with(&mut self, to: &Folder) -> Result<Pile> {
        let Pile { size, files } = &mut self.record.pile;
        if layers::seal_at_rest(&self.folder, files, *size)? {
            self.save().and_then(|()| self.tidy())?;
        }
        let mut pile = self.record.pile.clone();
        pile.files.pop();
        layers::seal_and_link(&pile.files, &self.folder, to).map(|()| pile)
    }

    /// Replaces its content with that of `pile` in `from`, whose top is empty.
    pub fn adopt(&mut self, from: &Folder, mut pile: Pile) -> Result<()> {
        pile.files.pop();
        layers::link(&pile.files, from, &self.folder)?;
        layers::add_top(&self.folder, &mut pile.files)?;
        self.record.pile = pile;
        self.save().and_then(|()| self.tidy())
    }

    /// The filesystem follows when it is next mounted.
    pub fn grow(&mut self, size: ByteSize) -> Result<()> {
        let pile = &mut self.record.pile;
        check_growth(pile.size, size)?;
        layers::seal_at_rest(&self.folder, &mut pile.files, pile.size)?;
        // A top has its size written in it.
        pile.files.pop();
        layers::add_top(&self.folder, &mut pile.files)?;
        pile.size = size;
        self.save().and_then(|()| self.tidy())
    }
}

pub fn check_growth(old: ByteSize, new: ByteSize) -> Result<()> {
    ensure!(new >= old, "the volume has {old}, and cannot shrink to {new}");
    Ok(())
}
