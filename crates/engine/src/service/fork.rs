//! Starts copies of a VM or a snapshot.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::Service;
use crate::calls::{CopyOptions, Description, Original, Started, Subject, Tools, receive_answer};
use crate::folder::Folder;
use crate::keepers;
use crate::record::{Status, VmId};
use crate::snapshot::Snapshot;
use crate::spec::VmSpec;
use crate::state::Area;
use crate::vm::Vm;

pub(super) const CHOOSE: &str =
    "and two writers could corrupt it; choose with `--host-paths share`, `ro` or `copy`";
/// Enough starts at once to keep a CPU busy while some wait for the disk.
const STARTS_PER_CPU: usize = 2;

#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
enum Found<'a> {
    Vm(Vm),
    Snapshot(&'a str, Snapshot),
}

impl Service {
    pub(super) fn fork(
        &self,
        original: &Original,
        count: usize,
        options: &CopyOptions,
        tools: &Tools,
    ) -> Result<Vec<VmId>> {
        let copy = |name| CopyOptions { name, ..options.clone() };
        let copies = Vec::from_iter(options.names(count)?.into_iter().map(copy));
        let unsettled = |spec: &VmSpec| match options.mounts.host_paths {
            Some(_) => Vec::new(),
            None => options.mounts.inherited(&spec.mounts),
        };
        match self.resolve(original)? {
            Found::Snapshot(name, snapshot) => {
                let _turn = self.be_only_writer(&unsettled(&snapshot.source()?.spec), count)?;
                self.start_copies(&snapshot.folder.path, name, copies, tools)
            }
            Found::Vm(vm) => {
                if let Some(path) = unsettled(&vm.record.spec).first() {
                    bail!("the VM {} can write {}, {CHOOSE}", vm.record.name(), path.display());
                }
                let origin = vm.record.name().to_owned();
                let (draft, manifest) = self.capture(vm)?;
                // No copy needs the saved memory after a power cut, and the disk is synced.
                draft.write(&manifest, false)?;
                self.start_copies(&draft.path, &origin, copies, tools)
            }
        }
    }

    /// Refuses to start `count` writers of `paths` unless they would have one. No other restore
    /// passes this while the result lives.
    pub(super) fn be_only_writer(&self, paths: &[PathBuf], count: usize) -> Result<Option<Folder>> {
        let Some(first) = paths.first() else { return Ok(None) };
        ensure!(count == 1, "each copy could write {}, {CHOOSE}", first.display());
        let turn = self.state.open_area(Area::Vms)?;
        turn.as_file().lock()?;
        for vm in Vm::all(&self.state)?.iter().filter(|vm| vm.has_processes()) {
            if let Some(path) =
                vm.spec.mounts.writable_paths().find(|&own| paths.iter().any(|it| it == own))
            {
                bail!("the VM {} can write {}, {CHOOSE}", vm.name(), path.display());
            }
        }
        Ok(Some(turn))
    }

    fn resolve<'a>(&self, original: &'a Original) -> Result<Found<'a>> {
        match original {
            Original::Vm(name) => Vm::find(&self.state, name).map(Found::Vm),
            Original::Snapshot(name) => {
                Ok(Found::Snapshot(name, Snapshot::find(&self.state, name)?))
            }
            Original::VmOrSnapshot(name) => match Snapshot::lookup(&self.state, name)? {
                None => Vm::find(&self.state, name).map(Found::Vm),
                Some(_) if self.state.open(Area::Vms, name)?.is_some() => {
                    bail!(
                        "{name} names both a VM and a snapshot; give the VM's id, or use `firesteel restore`"
                    )
                }
                Some(snapshot) => Ok(Found::Snapshot(name, snapshot)),
            },
        }
    }

    pub(super) fn describe(&self, original: &Original) -> Result<Description> {
        Ok(match self.resolve(original)? {
            Found::Vm(Vm { record, .. }) => Description {
                has_memory: record.has_processes(),
                running: (record.status == Status::Running).then(|| record.name().into()),
                spec: record.spec,
            },
            Found::Snapshot(_, snapshot) => Description {
                spec: snapshot.source()?.spec.clone(),
                has_memory: snapshot.manifest.has_memory(),
                running: None,
            },
        })
    }

    fn start_copies(
        &self,
        folder: &Path,
        origin: &str,
        copies: Vec<CopyOptions>,
        tools: &Tools,
    ) -> Result<Vec<VmId>> {
        let at_once = if copies.len() > 1 {
            STARTS_PER_CPU * std::thread::available_parallelism()?.get()
        } else {
            1
        };
        let (mut waiting, mut starting) = (copies.into_iter(), VecDeque::new());
        let (mut started, mut failure) = (Vec::new(), None);
        loop {
            while starting.len() < at_once
                && let Some(options) = waiting.next().filter(|_| failure.is_none())
            {
                let name = options.name.clone();
                starting.push_back((
                    name,
                    keepers::launch(
                        &self.place,
                        Subject::Copy {
                            folder: folder.into(),
                            origin: origin.into(),
                            options: options.into(),
                        },
                        tools.clone(),
                    ),
                ));
            }
            let Some((name, keeper)) = starting.pop_front() else { break };
            match keeper.and_then(receive_answer::<Started>) {
                Ok(Started { id, .. }) => started.push((name, id)),
                Err(error) => drop(failure.get_or_insert(error)),
            }
        }
        let Some(error) = failure else {
            return Ok(started.into_iter().map(|(_, id)| id).collect());
        };
        for (name, id) in started {
            // One that has ended by itself may be gone already.
            let _ = self.remove(name.as_deref().unwrap_or(id.as_str()), true);
        }
        Err(error)
    }
}
