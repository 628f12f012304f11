//! From a launch to a running workload. A start that fails leaves everything as it was.

use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use firesteel_proto::agent::{Identity, Request, STDIN_WINDOW, WindowSize};
use firesteel_proto::frame;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Keeper;
use super::client::Upstream;
use crate::calls::{CopyOptions, Launch, Subject, answer};
use crate::care::Restart;
use crate::folder::Folder;
use crate::guest::{Guest, Link};
use crate::ignition::{Ignition, Route};
use crate::layers::{self, Pile};
use crate::lease::Lease;
use crate::migration::target;
use crate::mounts::{Attached, shelf};
use crate::network::Uplink;
use crate::record::{Record, Status};
use crate::secrets::Secrets;
use crate::snapshot::Snapshot;
use crate::spec::VmSpec;
use crate::state::State;
use crate::timings::Timings;
use crate::vm::{Presence, Vm};

/// The terminal of a workload that nobody is attached to.
const WINDOW: WindowSize = WindowSize { rows: 24, columns: 80 };

/// What a caller that only wanted the VM awake can pass over.
pub const ALREADY_RUNNING: &str = "the VM is running already";

struct Start<'a> {
    launch: &'a Launch,
    state: &'a State,
    client: &'a UnixStream,
}

type Running = (Presence, Guest, Uplink, Attached, Link);

pub(super) fn start(launch: &Launch, client: &UnixStream, timings: &mut Timings) -> Result<Keeper> {
    let state = launch.place.state();
    let start = Start { launch, state: &state, client };
    let (vm, (presence, guest, uplink, attached, agent)) = match &launch.subject {
        Subject::New(spec) => start.new_vm(Record::new((**spec).clone()), None, timings)?,
        Subject::Copy { folder, origin, options } => {
            let snapshot = Snapshot::open(Folder::open(folder)?)?;
            start.new_vm(copy_of(&snapshot, origin, options)?, Some(&snapshot), timings)?
        }
        Subject::Existing { vm, cold } => start.existing(Vm::claim(&state, vm)?, *cold, timings)?,
        Subject::Arrival(path) => {
            let folder = Folder::open(path)?;
            folder.as_file().lock()?;
            start.existing(Vm { record: folder.read()?, folder }, false, timings)?
        }
        Subject::Again(vm) => start.existing(Vm::claim(&state, vm)?, false, timings)?,
    };
    guest.vmm.arm_brake(&vm.folder)?;
    vm.unlock().and(attached.unlock())?;
    let spec = &vm.record.spec;
    Ok(Keeper {
        timeout: spec.command.timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
        keep: !spec.remove,
        secrets: Secrets::of(&vm.folder)?,
        place: launch.place.clone(),
        shedding: None,
        state,
        vm,
        presence,
        guest,
        uplink,
        attached,
        agent: Some(agent),
        upstream: Upstream { outbox: Default::default(), stdin_room: STDIN_WINDOW },
        log: Default::default(),
        checkups: super::health::Checkups::new(),
        clients: Vec::new(),
        callers: Vec::new(),
        waiters: Vec::new(),
        stopping: None,
        killed: false,
        exited: false,
        spares: Default::default(),
        outcome: None,
    })
}

pub fn copy_of(snapshot: &Snapshot, origin: &str, options: &CopyOptions) -> Result<Record> {
    let CopyOptions { name, labels, remove, cold, update, jailer, network, mounts, kin } =
        options.clone();
    let mut layers = snapshot.manifest.layers.clone();
    layers.memory.take_if(|_| cold);
    let source = snapshot.source()?;
    let mut spec = VmSpec { name, hostname: None, remove, jailer, ..source.spec.clone() };
    if remove {
        spec.restart = Restart::No;
    }
    spec.labels.extend(labels);
    spec.network = spec.network.for_copy(network)?;
    for index in mounts.volumes.iter().flat_map(|new| spec.mounts.volume_at(&new.target)) {
        layers.volumes.get_mut(index).into_iter().for_each(|replaced| *replaced = Pile::default());
    }
    spec.mounts = spec.mounts.for_copy(mounts, spec.name.as_deref(), layers.memory.is_some())?;
    if let Some(kin) = &kin {
        spec.hostname.clone_from(&source.spec.hostname);
        spec.network.among(source, kin);
        let mounts = spec.mounts.volumes.iter_mut().zip(&source.spec.mounts.volumes);
        for ((mount, old), pile) in mounts.zip(&mut layers.volumes) {
            mount.name = old.name.as_ref().and_then(|name| kin.volumes.get(name)).cloned();
            // The new volume has it already.
            if mount.writes().is_some() {
                *pile = Pile::default();
            }
        }
    }
    let health = source.standing.health.clone().filter(|_| layers.memory.is_some());
    Ok(Record {
        origin: Some(origin.into()),
        layers,
        health,
        ..Record::new(update.applied_to(&spec)?)
    })
}

impl Start<'_> {
    fn has_kin(&self) -> bool {
        matches!(&self.launch.subject, Subject::Copy { options, .. } if options.kin.is_some())
    }

    fn ignition(&self, record: &Record) -> Result<Ignition<'_>> {
        let route = Route::choose(&record.spec, &record.layers);
        Ignition::new(self.state, &self.launch.place, &self.launch.tools, &record.spec, route)
    }

    fn new_vm(
        &self,
        record: Record,
        source: Option<&Snapshot>,
        timings: &mut Timings,
    ) -> Result<(Vm, Running)> {
        let ignition = self.ignition(&record)?;
        ignition.retry(|| {
            let (draft, mut record) = (self.state.draft()?, record.clone());
            source.map_or(Ok(()), |snapshot| record.layers.link(&snapshot.folder, &draft))?;
            record.layers.add_tops(&draft)?;
            shelf::stock(self.state, &draft, &record.spec.mounts, &mut record.layers.code)?;
            let mut uplink = Uplink::open(&self.launch.place, &mut record)?;
            // Its first frames must find each of the others on the network.
            if self.has_kin() {
                answer(self.client, Ok(()));
                frame::receive::<()>(self.client).context("the start was cancelled")?;
            }
            let (attached, devices) = Attached::open(&self.launch.place, &draft, &mut record)?;
            let mut guest = match ignition.start(
                &draft,
                &mut record.layers,
                devices,
                !record.spec.remove,
                timings,
            ) {
                Ok(guest) => guest,
                Err(error) => return Ok(Err(error)),
            };
            let presence = Presence::take(&draft)?;
            record.set_running(&self.launch.tools);
            let vm = Vm::publish(self.state, draft, record)?;
            match self.start_workload((&mut guest, &mut uplink), &vm, ignition.route, timings) {
                Ok(link) => Ok(Ok((vm, (presence, guest, uplink, attached, link)))),
                Err(error) => self.state.withdraw(vm.folder).map(|_| Err(error)),
            }
        })
    }

    fn existing(&self, mut vm: Vm, cold: bool, timings: &mut Timings) -> Result<(Vm, Running)> {
        if vm.record.is_live() {
            bail!(ALREADY_RUNNING);
        }
        // From before the store is asked, since another host may take the VM a lease after that.
        let deadline = Lease::of(&vm.folder)?.map(Lease::deadline);
        vm.make_own(&self.launch.place)?;
        let before = vm.record.clone();
        let mut from = before.clone();
        if before.status != Status::Asleep || cold {
            (from.layers.memory, from.started, from.health) = Default::default();
        }
        if let Subject::Again(_) = self.launch.subject {
            ensure!(from.restarts.due.take().is_some(), "the restart has been called off");
            from.restarts.count += 1;
        } else if before.status != Status::Asleep {
            from.restarts = Default::default();
        }
        let ignition = self.ignition(&from)?;
        let running = ignition.retry(|| {
            vm.record = from.clone();
            for (files, size) in vm.record.layers.disks(before.spec.disk) {
                match files.last().filter(|_| before.status == Status::Asleep) {
                    // Only a wake that failed can have written to a sleeping VM's top.
                    Some(top) => layers::open_top(&vm.folder, top)?.set_len(0)?,
                    None => drop(layers::settle(&vm.folder, files, size)?),
                }
            }
            let mut uplink = Uplink::open(&self.launch.place, &mut vm.record)?;
            let (attached, devices) =
                Attached::open(&self.launch.place, &vm.folder, &mut vm.record)?;
            let attempt = || {
                let mut guest = ignition.start(
                    &vm.folder,
                    &mut vm.record.layers,
                    devices,
                    !from.spec.remove,
                    timings,
                )?;
                let presence = Presence::take(&vm.folder)?;
                if let Subject::Arrival(_) = self.launch.subject {
                    target::commit(self.state, &mut vm)?;
                }
                deadline.map_or(Ok(()), |it| it.enforce(&vm.folder, &guest.vmm))?;
                vm.record.set_running(&self.launch.tools);
                // A sleeping VM's memory stops matching its disk here, even if the power fails.
                vm.folder.write(&vm.record, true)?;
                let link =
                    self.start_workload((&mut guest, &mut uplink), &vm, ignition.route, timings)?;
                Ok((presence, guest, uplink, attached, link))
            };
            let result = attempt();
            if result.is_err() {
                vm.record = before.clone();
                // If this fails too, the next command finds the VM stopped, with its disk.
                let _ = vm.save_and_tidy();
            }
            Ok(result)
        })?;
        vm.record.layers.remove_others(&vm.folder)?;
        Ok((vm, running))
    }

    fn start_workload(
        &self,
        (guest, uplink): (&mut Guest, &mut Uplink),
        Vm { record, folder }: &Vm,
        route: Route,
        timings: &mut Timings,
    ) -> Result<Link> {
        timings.end("record the VM");
        let mut client = [PollFd::new(self.client, PollFlags::RDHUP)];
        ensure!(poll(&mut client, Some(&Timespec::default()))? == 0, "the start was cancelled");
        guest.fit(&record.spec)??;
        guest.throttle(record.spec.rates)?;
        uplink.attend(&mut guest.vmm)?;
        let (identity, keep_disk) =
            (Identity { keeps_peers: self.has_kin(), ..record.identity()? }, !record.spec.remove);
        let link = guest.ask(&if route == Route::Saved {
            Request::Thaw { identity: Some(identity), keep_disk }
        } else {
            let mut command = record.spec.command.clone();
            command.env.extend(Secrets::of(folder)?.values);
            let process = command.process(record.hostname(), self.launch.attach.unwrap_or(WINDOW));
            Request::Run { identity, process, keep_disk }
        })?;
        link.socket.set_nonblocking(true)?;
        timings.end("start the command");
        Ok(link)
    }
}
