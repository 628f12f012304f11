//! The side that a VM comes to.
//!
//! Each attempt has a folder in [`Area::Moves`], in which the VM is put together as [`PENDING`]. That is
//! renamed either into the VMs or to [`REFUSED`], and the kernel lets only one of the two happen. So an
//! attempt whose folder has neither was taken, and one without a folder was not.

use std::collections::BTreeSet;
use std::io::{BufReader, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use firesteel_layers::CHUNK;
use firesteel_proto::agent::{self, FailureKind::Missing};
use firesteel_proto::frame;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};

use super::cargo::{Papers, read_layer};
use super::{Offer, Step, Ticket};
use crate::calls::{Place, Started, Subject, Tools, answer, receive_answer};
use crate::folder::{Document, Folder, if_found};
use crate::layers::{self, FileName};
use crate::mounts::volume::{self, Volume};
use crate::record::{Record, Status};
use crate::spec::check_name;
use crate::state::{Area, State, random_hex};
use crate::storage::stowage::Stowage;
use crate::vm::{self, Vm};
use crate::{export, keepers};

const PENDING: &str = "pending";
const REFUSED: &str = "refused";
/// For the source to speak. Its first round has all of the guest's RAM to go through.
const PATIENCE: Duration = Duration::from_secs(3600);
/// Far more than a VM has, even with every volume.
const MOST_LAYERS: usize = 4096;

#[derive(Serialize, Deserialize)]
struct HostId {
    id: String,
}

impl Document for HostId {
    const FILE: &str = "host.json";
    const FORMAT: u32 = 1;
}

fn host_id(state: &State) -> Result<String> {
    let area = state.open_area(Area::Moves)?;
    area.as_file().lock()?;
    if if_found(area.read::<HostId>())?.is_none() {
        area.write(&HostId { id: random_hex(24) }, true)?;
    }
    Ok(area.read::<HostId>()?.id)
}

/// Refuses a VM that could not run here.
fn judge(state: &State, Offer { record, needs }: &Offer) -> Result<()> {
    check_name("id", record.id.as_str()).and(record.spec.check()).and(record.check_movable())?;
    if let Some(needs) = needs {
        let is_same = needs.versions == (agent::VERSION, firesteel_image::FORMAT);
        ensure!(is_same, "it was started by another version of firesteel than the target has");
        needs.processor.check_host().context("the target's CPU cannot run it")?;
    }
    if let Some(vm) =
        Vm::open(state, record.name())?.map(|vm| vm.lock(state)).transpose()?.flatten()
    {
        // It has slept here, and been woken from the store elsewhere.
        let is_stale =
            vm.record.id == record.id && Stowage::of(&vm.folder)?.is_some_and(|it| !it.is_held());
        ensure!(is_stale, vm::taken(record.name()));
        state.withdraw(vm.folder)?;
    }
    for mount in &record.spec.mounts.volumes {
        let Some(name) = &mount.name else { continue };
        match (mount.writable, Volume::exists(state, name)?) {
            (true, true) => bail!(volume::taken(name)),
            (false, false) => {
                bail!(Missing.saying(format_args!("the target has no volume {name}")))
            }
            _ => {}
        }
    }
    Ok(())
}

/// Answers `source` with a ticket, and then takes its [`Step`]s.
pub fn receive(place: &Place, offer: &Offer, tools: Tools, source: &UnixStream) {
    let state = place.state();
    let begin = || {
        sweep(&state).and_then(|()| judge(&state, offer))?;
        let (ticket, draft) =
            (Ticket { host: host_id(&state)?, number: random_hex(24) }, state.draft()?);
        fs_err::create_dir(draft.path.join(PENDING))?;
        draft.sync()?;
        let attempt =
            draft.publish(&state, Area::Moves, &ticket.number)?.ok().context("try again")?;
        state.open_area(Area::Moves)?.sync()?;
        source.set_read_timeout(Some(PATIENCE))?;
        anyhow::Ok((ticket, Folder::open(attempt.path.join(PENDING))?, attempt))
    };
    let (ticket, folder, attempt) = match begin() {
        Ok(begun) => begun,
        Err(error) => return answer::<()>(source, Err(error)),
    };
    answer(source, Ok(&ticket));
    let mut input = BufReader::with_capacity(CHUNK as usize, source);
    let mut arrival = Arrival { place, offered: &offer.record, folder, present: BTreeSet::new() };
    let taken = (|| loop {
        match frame::receive(&mut input)? {
            Step::Layers(names) => arrival.round(names, &mut input, source)?,
            Step::Take { record, runs } => return arrival.take(*record, runs, tools),
        }
    })();
    let has_failed = taken.is_err();
    // If this fails too, the source's question or the next sweep sees to it.
    let _ = refuse_unless_taken(&state, &attempt);
    answer(source, taken);
    if has_failed {
        // The source reads only between its rounds.
        let _ = std::io::copy(&mut input, &mut std::io::sink());
    }
}

struct Arrival<'a> {
    place: &'a Place,
    offered: &'a Record,
    folder: Folder,
    present: BTreeSet<FileName>,
}

impl Arrival<'_> {
    fn round(
        &mut self,
        names: Vec<FileName>,
        input: &mut impl Read,
        source: &UnixStream,
    ) -> Result<()> {
        ensure!(names.len() <= MOST_LAYERS, "it has too many layers");
        let names = BTreeSet::from_iter(names);
        let mut wanted = &names - &self.present;
        if self.present.is_empty() {
            self.link_known(&mut wanted)?;
        }
        answer(source, Ok(Vec::from_iter(&wanted)));
        for name in &wanted {
            read_layer(input, &self.folder, name, self.offered.spec.disk)?;
        }
        Papers::read(input, &self.folder)?;
        (&names - &self.present).iter().try_for_each(|name| self.folder.sync_file(name))?;
        self.present.extend(names);
        answer(source, Ok(()));
        Ok(())
    }

    /// Takes the sealed layers that this host has already off the list.
    fn link_known(&self, wanted: &mut BTreeSet<FileName>) -> Result<()> {
        let state = self.place.state();
        for area in [Area::Snapshots, Area::Vms, Area::Cache] {
            for folder in state.names(area)?.iter().flat_map(|it| state.open(area, it)).flatten() {
                // Of a VM, only its record tells which layers can no longer change.
                let mut names = match area {
                    Area::Vms => {
                        folder.read::<Record>().map_or(Vec::new(), |it| it.surely_sealed())
                    }
                    _ => {
                        folder.names().into_iter().flatten().flat_map(FileName::try_from).collect()
                    }
                };
                names.retain(|name| wanted.contains(name));
                for name in names {
                    // The folder may be going away.
                    if layers::seal_and_link([&name], &folder, &self.folder).is_ok() {
                        wanted.remove(&name);
                    }
                }
            }
        }
        Ok(())
    }

    fn take(&mut self, sent: Record, runs: bool, tools: Tools) -> Result<()> {
        let (state, Record { id, spec, luggage, .. }) = (self.place.state(), self.offered.clone());
        let kernel = tools.kernel.clone();
        let mut record =
            Record { id, spec, luggage, kernel, ..sent.for_elsewhere(sent.layers.clone()) };
        export::check(&record.spec, &record.layers)?;
        let is_asleep = record.status == Status::Asleep;
        ensure!(
            !record.is_live()
                && is_asleep == record.layers.memory.is_some()
                && record.layers.all().all(|name| self.present.contains(name)),
            "the VM has not come whole"
        );
        record.layers.add_tops(&self.folder)?;
        // First, so that a refusal finds the volumes.
        self.folder.write(&record, true)?;
        let mounts = record.spec.mounts.volumes.clone();
        for (index, name) in
            mounts.iter().enumerate().filter_map(|(at, it)| Some((at, it.writes()?)))
        {
            Volume::create_for(
                &state,
                name,
                &record,
                &self.folder,
                record.layers.volumes[index].clone(),
            )?;
            if !is_asleep {
                record.layers.volumes[index] = Default::default();
                self.folder.write(&record, true)?;
            }
        }
        if !(runs && is_asleep) {
            let mut vm = Vm { folder: Folder::open(&self.folder.path)?, record };
            return commit(&state, &mut vm)
                .and_then(|()| vm.record.layers.remove_others(&vm.folder));
        }
        let keeper =
            keepers::launch(self.place, Subject::Arrival(self.folder.path.clone()), tools)?;
        receive_answer::<Started>(keeper).map(drop)
    }
}

/// Takes a VM that is pending, unless it has been refused.
pub fn commit(state: &State, vm: &mut Vm) -> Result<()> {
    let (area, pending) = (state.open_area(Area::Vms)?, &vm.folder.path);
    let path = area.path.join(vm.record.name());
    let attempt = Folder::open(pending.parent().context("the VM is not pending")?)?;
    renameat_with(CWD, pending, CWD, &path, RenameFlags::NOREPLACE)
        .context("the target cannot give the VM its name")?;
    vm.folder.path = path;
    area.sync().and(attempt.sync())
}

/// Says whether the VM has been taken. If not, it never will be, and nothing is left of it.
fn refuse_unless_taken(state: &State, attempt: &Folder) -> Result<bool> {
    if_found(attempt.rename(PENDING, REFUSED))?;
    let Some(refused) = if_found(Folder::open(attempt.path.join(REFUSED)))? else {
        // Another refusal takes the folder away before it empties it.
        return attempt.sync().map(|()| attempt.is_in_place());
    };
    attempt.sync()?;
    if let Some(record) = if_found(refused.read::<Record>())?
        && Vm::open(state, record.name())?.is_none_or(|vm| vm.record.id != record.id)
    {
        for name in record.spec.mounts.volumes.iter().flat_map(|it| it.writes()) {
            if Volume::exists(state, name)?
                && let Ok(volume) = Volume::lock(state, name, Some(&record))?
                && volume.was_written_by(&record)
            {
                state.withdraw(volume.folder)?;
            }
        }
    }
    if_found(Folder::open(&attempt.path).and_then(|folder| state.withdraw(folder)))?;
    Ok(false)
}

/// Refuses the attempts that nothing is receiving any more.
pub fn sweep(state: &State) -> Result<()> {
    for name in state.names(Area::Moves)?.iter().filter(|name| !name.ends_with(HostId::FILE)) {
        if let Some(attempt) = state.open(Area::Moves, name)?
            && attempt.as_file().try_lock().is_ok()
        {
            refuse_unless_taken(state, &attempt)?;
        }
    }
    Ok(())
}

/// Says whether the VM has been taken, and wakes it if it has not come to run as it was to.
pub fn settle(place: &Place, ticket: &Ticket, wake: Option<&str>) -> Result<bool> {
    let state = place.state();
    check_name("ticket", &ticket.number)?;
    ensure!(host_id(&state)? == ticket.host, "another host answers there than the VM was sent to");
    let Some(attempt) = state.open(Area::Moves, &ticket.number)? else { return Ok(false) };
    let taken = refuse_unless_taken(&state, &attempt)?;
    if let Some(vm) = wake.filter(|_| taken) {
        // It may have been removed since. If it cannot wake, its next use says why.
        let _ = keepers::awake(place, vm);
    }
    Ok(taken)
}

/// For an attempt whose source will not ask again.
pub fn forget(state: &State, ticket: &Ticket) -> Result<()> {
    check_name("ticket", &ticket.number).and_then(|()| state.delete(Area::Moves, &ticket.number))
}
