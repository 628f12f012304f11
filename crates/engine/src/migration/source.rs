//! The side that a VM leaves.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use firesteel_proto::agent::FailureKind::WrongState;
use firesteel_proto::channel::Handle;
use firesteel_proto::{ByteSize, agent, frame};
use firesteel_vmm::Processor;
use rustix::fs::OFlags;
use serde::de::DeserializeOwned;

use super::cargo::{Papers, write_layer};
use super::{Departure, Needs, Offer, Step, Ticket};
use crate::calls::{Answer, Order, Place};
use crate::folder::{Document, Folder, if_found};
use crate::keepers::{self, order};
use crate::layers::{self, FileName};
use crate::mounts::volume::Volume;
use crate::record::{Record, Status};
use crate::state::{Area, Draft};
use crate::storage::hollow;
use crate::vm::{Vm, missing};

/// Its lock is held for as long as the VM is being sent.
const SENDING: &str = "sending";
/// Copying stops when a round has had no more than this to send, or no longer gains on the guest.
const LITTLE: ByteSize = ByteSize::mib(4);
const MOST_ROUNDS: usize = 8;
/// For the target to answer, while the VM is running and while it is not.
const PATIENCE: Duration = Duration::from_secs(600);
const PATIENCE_AT_REST: Duration = Duration::from_secs(30);

fn written_volumes(vm: &Record) -> impl Iterator<Item = &str> {
    vm.spec.mounts.volumes.iter().flat_map(|it| it.writes())
}

fn other_user<'a>(all: &'a [Record], vm: &Record, volume: &str) -> Option<&'a Record> {
    let uses =
        |it: &Record| it.spec.mounts.volumes.iter().any(|it| it.name.as_deref() == Some(volume));
    all.iter().find(|it| it.id != vm.id && uses(it))
}

pub fn offer(place: &Place, name: &str) -> Result<Offer> {
    let (state, vm) = (place.state(), Vm::find(&place.state(), name)?);
    Departure::check_none(&vm).and(vm.record.check_movable())?;
    for volume in written_volumes(&vm.record) {
        if let Some(other) = other_user(&Vm::all(&state)?, &vm.record, volume) {
            bail!(
                WrongState
                    .saying(format_args!("the VM {} has its volume {volume} too", other.name()))
            );
        }
    }
    let needs = || {
        let memory = vm.record.layers.memory.as_ref();
        let saved = memory.map(|it| if_found(vm.folder.read_file(&it.machine))).transpose()?;
        let saved = saved.flatten().filter(|file| file.metadata().is_ok_and(|it| it.len() > 0));
        let usual = (agent::VERSION, firesteel_image::FORMAT);
        anyhow::Ok(Needs {
            processor: saved.map_or_else(Processor::of_host, Processor::of_saved)?,
            versions: memory.map_or(usual, |it| (it.agent, it.image_format)),
        })
    };
    Ok(Offer { needs: vm.record.has_processes().then(needs).transpose()?, record: vm.record })
}

/// The link to the target.
pub struct Sender<'a, W> {
    pub place: &'a Place,
    pub output: W,
    pub input: &'a UnixStream,
}

impl<W: Write> Sender<'_, W> {
    fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.output.flush()?;
        let answer =
            frame::receive::<Answer<T>>(self.input).context("the target does not answer")?;
        let said = |it: agent::Failure| it.kind.saying(crate::vmm::printable(&it.message));
        Ok(answer.map_err(said)?)
    }

    /// Gives how much of the layers it has sent.
    fn round(
        &mut self,
        from: &Folder,
        names: Vec<FileName>,
        vm: &Folder,
        papers: &mut Papers,
    ) -> Result<u64> {
        frame::send(&mut self.output, &Step::Layers(names.clone()))?;
        let (wanted, mut size) = (self.answer::<Vec<FileName>>()?, 0);
        ensure!(wanted.iter().all(|name| names.contains(name)), "the target spoke out of turn");
        hollow::complete(self.place, from, &wanted)?;
        for name in &wanted {
            write_layer(from, name, &mut self.output)?;
            size += from.stat(name)?.st_blocks as u64 * 512;
        }
        papers.write(vm, &mut self.output)?;
        self.answer::<()>().map(|()| size)
    }

    /// `at_rest` links the layers of a locked VM that is not running into a draft. If this fails and
    /// the VM still has its [`Departure`], only the target can tell where the VM is.
    pub fn send(
        mut self,
        offered: &Record,
        mut departure: Departure,
        at_rest: impl FnOnce(&mut Vm, &Draft) -> Result<layers::Layers>,
    ) -> Result<()> {
        let (place, state, handle) = (self.place, self.place.state(), offered.handle());
        let (vm, mut papers) = (Vm::find(&state, &handle)?, Papers::default());
        let turn = sending(&vm)?;
        ensure!(turn.try_lock().is_ok(), WrongState.saying("the VM is being moved already"));
        self.input.set_read_timeout(Some(PATIENCE))?;
        let (draft, mut last) = (state.draft()?, u64::MAX);
        for _ in 0..MOST_ROUNDS {
            let Some(names) = shed(&vm, &draft)? else { break };
            // Now, so that the last sync has little to do.
            names.iter().try_for_each(|name| draft.sync_file(name))?;
            layers::remove_others(&names, &draft)?;
            let size = self.round(&draft, names, &vm.folder, &mut papers)?;
            if size <= LITTLE.0 || size > last / 4 * 3 {
                break;
            }
            last = size;
        }

        let vm = vm.lock(&state)?.ok_or_else(|| missing(offered.name()))?;
        Departure::check_none(&vm)?;
        departure.runs = vm.record.status == Status::Running;
        vm.folder.write(&departure, true).and(vm.unlock())?;
        if departure.runs {
            self.input.set_read_timeout(Some(PATIENCE_AT_REST))?;
        }
        let come_to_rest = || {
            order::<Status>(&vm, &Order::Leave)?;
            let mut vm = vm.lock(&state)?.ok_or_else(|| missing(offered.name()))?;
            ensure!(!vm.record.is_live(), "the VM has not come to rest");
            ensure!(vm.record.spec == offered.spec, "the VM has been changed meanwhile; try again");
            let layers = at_rest(&mut vm, &draft)?;
            vm.unlock()?;
            self.round(&draft, layers.all().cloned().collect(), &vm.folder, &mut papers)?;
            anyhow::Ok(vm.record.for_elsewhere(layers))
        };
        let record = match come_to_rest() {
            Ok(record) => record,
            Err(error) => {
                return conclude(place, &handle, &departure.ticket, false).and(Err(error));
            }
        };
        frame::send(&mut self.output, &Step::Take { record: record.into(), runs: departure.runs })?;
        self.answer::<()>().and_then(|()| conclude(place, &handle, &departure.ticket, true))
    }
}

fn sending(vm: &Vm) -> Result<File> {
    vm.folder.open_file(SENDING, OFlags::RDWR | OFlags::CREATE)
}

/// Links all that a live VM has so far into `draft`, and gives those files.
fn shed(vm: &Vm, draft: &Folder) -> Result<Option<Vec<FileName>>> {
    loop {
        let (folder, path) = (Handle::new(draft.as_file().try_clone()?), draft.path.clone());
        let began = Instant::now();
        match order::<Option<Vec<FileName>>>(vm, &Order::Shed { folder, path })? {
            // The guest gets at least half of the time.
            Some(None) => std::thread::sleep(began.elapsed()),
            done => return Ok(done.flatten()),
        }
    }
}

/// That of a VM, once nothing is sending it any more.
pub fn departure(place: &Place, name: &str) -> Result<Option<Departure>> {
    let vm = Vm::find(&place.state(), name)?;
    let turn = sending(&vm)?;
    turn.lock()?;
    Departure::of(&vm.folder)
}

/// Removes the VM if the target has `taken` it, and otherwise lets it go on here.
pub fn conclude(place: &Place, name: &str, ticket: &Ticket, taken: bool) -> Result<()> {
    let state = place.state();
    let Some(vm) = Vm::find(&state, name)?.lock(&state)? else { return Ok(()) };
    let Some(departure) = Departure::of(&vm.folder)?.filter(|it| it.ticket == *ticket) else {
        return Ok(());
    };
    if !taken {
        vm.folder.remove_file(Departure::FILE).and(vm.folder.sync()).and(vm.unlock())?;
        return if departure.runs { keepers::awake(place, name).map(drop) } else { Ok(()) };
    }
    for name in written_volumes(&vm.record) {
        if Volume::exists(&state, name)?
            && other_user(&Vm::all(&state)?, &vm.record, name).is_none()
            && let Ok(volume) = Volume::lock(&state, name, Some(&vm.record))?
            && volume.was_written_by(&vm.record)
        {
            state.withdraw(volume.folder)?;
        }
    }
    let _gone = state.withdraw(vm.folder)?;
    state.open_area(Area::Vms)?.sync()
}
