//! The calls whose socket goes on to carry a process's streams.

use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use firesteel_proto::agent::FailureKind::WrongState;
use firesteel_proto::agent::{self, Exit, Output};
use firesteel_proto::channel::{self, Handle};
use firesteel_proto::frame;
use rustix::event::{PollFd, PollFlags, poll};

use super::{Service, not_running};
use crate::calls::{Order, Tools, answer, failure};
use crate::changes::Changes;
use crate::guest::Guest;
use crate::ignition::{Ignition, Route};
use crate::layers::{self, Layers};
use crate::log;
use crate::mounts::Attached;
use crate::network::NetMode;
use crate::record::{Record, Status};
use crate::secrets::Secrets;
use crate::session::Stream;
use crate::timings::Timings;
use crate::vm::{Vm, missing};

impl Service {
    /// Answers with the record, and gives the client's socket to the keeper.
    fn hand_over(&self, vm: &Vm, order: fn(Handle) -> Order) -> Result<()> {
        let (keeper, socket) =
            (vm.connect().ok_or_else(|| not_running(vm))?, self.client.try_clone()?);
        answer(&self.client, Ok(&vm.record));
        // If the keeper has just gone, the client finds its socket closed.
        let _ = channel::send(&keeper, &order(Handle::new(socket)));
        Ok(())
    }

    fn refuse(&self, result: Result<()>) {
        if let Err(error) = result {
            answer::<Record>(&self.client, Err(error));
        }
    }

    pub(super) fn attach(&self, name: &str) {
        self.refuse(self.awake(name).and_then(|vm| self.hand_over(&vm, Order::Attach)));
    }

    pub(super) fn watch(&self, name: &str) {
        self.refuse(Vm::find(&self.state, name).and_then(|vm| self.hand_over(&vm, Order::Watch)));
    }

    pub(super) fn capture_frames(&self, name: &str) {
        self.refuse(Vm::find(&self.state, name).and_then(|vm| {
            ensure!(vm.record.spec.network.mode != NetMode::None, "the VM {name} has no network");
            self.hand_over(&vm, Order::Capture)
        }));
    }

    pub(super) fn reach_agent(&self, name: &str, visit: Option<&Tools>) {
        let reach = || loop {
            let mut vm = self.awake(name)?;
            if let Some(tools) = visit.filter(|_| !vm.record.is_live()) {
                vm = vm.lock(&self.state)?.ok_or_else(|| missing(name))?;
                match vm.record.status {
                    Status::Created | Status::Stopped(_) => return self.visit(vm, tools),
                    _ => continue,
                }
            }
            if let Some(reason) = &vm.record.remarks.held {
                bail!(
                    WrongState
                        .saying(format_args!("the VM {} is paused: {reason}", vm.record.name()))
                );
            }
            if vm.record.status == Status::Paused {
                bail!(WrongState.saying(format_args!(
                    "the VM {0} is paused; `firesteel resume {0}` lets it run",
                    vm.record.name()
                )));
            }
            // The client takes each process's variables from there.
            vm.record.spec.command.env.extend(Secrets::of(&vm.folder)?.values);
            return self.hand_over(&vm, Order::Agent);
        };
        self.refuse(reach());
    }

    /// Boots a locked VM without its workload, for as long as the client stays.
    fn visit(&self, mut vm: Vm, tools: &Tools) -> Result<()> {
        vm.make_own(&self.place)?;
        for (files, size) in vm.record.layers.disks(vm.record.spec.disk) {
            layers::settle(&vm.folder, files, size)?;
        }
        let route = Route::choose(&vm.record.spec, &vm.record.layers);
        let ignition = Ignition::new(&self.state, &self.place, tools, &vm.record.spec, route)?;
        let (mut guest, attached, layers): (Guest, _, _) = ignition.retry(|| {
            let mut record = vm.record.clone();
            let (attached, devices) = Attached::open(&self.place, &vm.folder, &mut record)?;
            let guest = ignition.start(
                &vm.folder,
                &mut record.layers,
                devices,
                true,
                &mut Timings::default(),
            );
            Ok(guest.map(|guest| (guest, attached, record.layers)))
        })?;
        attached.unlock()?;
        vm.record.layers = Layers { memory: None, ..layers };
        vm.save_and_tidy()?;
        let lent = self.lend(&mut guest, &vm.record);
        // The next command may want the volumes and drives as soon as it has the VM's lock.
        drop((guest, attached));
        lent
    }

    /// Answers with `what`, and joins the client to the guest's agent until the client leaves.
    pub(super) fn lend(&self, guest: &mut Guest, what: &impl serde::Serialize) -> Result<()> {
        let socket = Handle::new(self.client.try_clone()?);
        answer(&self.client, Ok(what));
        let stay = || -> Result<()> {
            guest.vmm.connect(agent::PORT, socket)?;
            loop {
                let mut fds = [
                    // Only a hang-up: a client that has sent all it has may still wait for more.
                    PollFd::new(&self.client, PollFlags::empty()),
                    PollFd::new(&guest.vmm, PollFlags::IN),
                ];
                rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
                if !fds[0].revents().is_empty() {
                    return Ok(());
                }
                guest.vmm.receive()?;
            }
        };
        // The client has had its answer. If the VM fails, it finds its socket closed.
        let _ = stay();
        Ok(())
    }

    pub(super) fn logs(&self, name: &str, follow: bool, since: Option<SystemTime>) {
        let vm = match Vm::find(&self.state, name) {
            Ok(vm) => vm,
            Err(error) => return answer::<()>(&self.client, Err(error)),
        };
        answer(&self.client, Ok(()));
        let last = match self.send_log(&vm, follow, since) {
            Ok(()) => Output::Exited(Exit::default()),
            Err(error) => Output::Failed(failure(&error)),
        };
        let _ = frame::send(&self.client, &last);
    }

    fn send_log(&self, vm: &Vm, follow: bool, since: Option<SystemTime>) -> Result<()> {
        let changes = follow.then(|| Changes::watch(&vm.folder)).transpose()?;
        let mut reader = log::Reader::new();
        loop {
            // Looked at first, so that what a VM wrote before it stopped is still sent.
            let now = Vm::open(&self.state, vm.record.name())?
                .filter(|now| now.record.id == vm.record.id);
            reader.catch_up(&vm.folder, |log::Entry { stream, bytes, time }| {
                if Some(time) < since {
                    return Ok(());
                }
                let output = if stream == Stream::Stdout {
                    Output::Stdout(bytes)
                } else {
                    Output::Stderr(bytes)
                };
                Ok(frame::send(&self.client, &output)?)
            })?;
            match (&changes, now) {
                (Some(changes), Some(now)) if now.record.goes_on() => {
                    changes.wait(Some(&self.client), now.record.restarts.time_left())?
                }
                _ => return Ok(()),
            }
        }
    }
}
