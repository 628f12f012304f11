//! What a keeper does for the callers on its control socket.
//!
//! Where these functions give two layers of `Result`, the inner error is for the caller and leaves
//! the VM as it was. The outer one means that the VM has failed.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use firesteel_proto::agent::{self, Input};
use firesteel_proto::channel::{self, Handle};
use firesteel_proto::frame;
use firesteel_proto::vmm::Command;

use super::Keeper;
use super::client::Client;
use crate::calls::{Order, answer};
use crate::folder::Folder;
use crate::lease::Deadline;
use crate::record::{Ending, Status};
use crate::vm::Presence;

/// Ends the keeper's presence, and gives the callers that had asked to hear of the end by then.
/// The others get no answer, and look at the VM again.
pub(super) fn late_waiters(presence: Presence, mut callers: Vec<UnixStream>) -> Vec<UnixStream> {
    if presence.control.set_nonblocking(true).is_ok() {
        callers.extend(presence.control.incoming().map_while(Result::ok));
    }
    drop(presence);
    let order = |caller: &UnixStream| {
        caller.set_nonblocking(true).and_then(|()| channel::receive::<Order>(caller))
    };
    callers.retain(|caller| order(caller).is_ok_and(|order| order.waits()));
    callers
}

impl Order {
    fn waits(&self) -> bool {
        matches!(self, Self::Destroy | Self::Stop { .. } | Self::Wait)
    }
}

impl Keeper {
    pub(super) fn obey(&mut self, caller: UnixStream) -> Result<()> {
        let Ok(order) = channel::receive::<Order>(&caller) else { return Ok(()) };
        if self.outcome.is_some() {
            self.waiters.extend(order.waits().then_some(caller));
            return Ok(());
        }
        if let Some(reason) = self.guest.vmm.held()
            && !matches!(order, Order::Destroy | Order::Wait | Order::Watch(_))
        {
            let paused = format_args!("the VM {} is paused: {reason}", self.vm.record.name());
            answer::<()>(&caller, Err(agent::FailureKind::WrongState.saying(paused).into()));
            return Ok(());
        }
        match order {
            Order::Destroy => {
                self.waiters.push(caller);
                self.keep &= self.vm.record.spec.mounts.outlive();
                self.destroy()?;
            }
            Order::Stop { grace, keep } => {
                self.waiters.push(caller);
                self.stop(grace, keep)?;
            }
            Order::Wait => self.add_waiter(caller),
            Order::Watch(socket) => self.add_waiter(socket.into_fd().into()),
            Order::Signal(number) => {
                self.upstream.outbox.push(&Input::Signal(number))?;
                answer(&caller, Ok(()));
            }
            Order::Pause => answer(&caller, self.pause()?),
            Order::Resume => answer(&caller, self.resume()?),
            Order::Shed { folder, path } => {
                answer(&caller, self.shed(&Folder::received(folder.into_file(), path)))
            }
            Order::EnforceLease(deadline) => answer(&caller, self.enforce_lease(deadline)),
            Order::Sleep | Order::Leave => match self.sleep(matches!(order, Order::Sleep))? {
                Ok(()) => self.waiters.push(caller),
                Err(error) => answer::<Status>(&caller, Err(error)),
            },
            Order::Attach(socket) => {
                self.clients.extend(Client::new(socket.into_fd().into(), false))
            }
            Order::Agent(socket) => self.guest.vmm.connect(agent::PORT, socket)?,
            Order::Update(update) => answer(&caller, self.update(&update)?),
            Order::GuestMemory(socket) => {
                self.guest.start_balloon()?;
                self.guest.vmm.send(&Command::GuestMemory(socket))?;
            }
            Order::Network(socket) => {
                let socket = UnixStream::from(socket.into_fd());
                let _ = frame::send(&socket, &self.uplink.report()?.refusals);
                self.guest.vmm.send(&Command::Traffic(Handle::new(socket)))?;
            }
            Order::Capture(socket) => self.guest.vmm.send(&Command::Capture(socket))?,
            Order::Snapshot { folder, path } => {
                answer(&caller, self.snapshot(&Folder::received(folder.into_file(), path))?);
                self.tidy_layers();
            }
            Order::SnapshotInStep { folder, path } => {
                answer(
                    &caller,
                    self.snapshot_in_step(&Folder::received(folder.into_file(), path), &caller)?,
                );
                self.tidy_layers();
            }
            Order::CaptureVolume { target, folder, path } => {
                answer(
                    &caller,
                    self.capture_volume(&target, &Folder::received(folder.into_file(), path)),
                );
                self.tidy_layers();
            }
            Order::GrowVolume { target, size } => {
                answer(&caller, self.grow_volume(&target, size));
                self.tidy_layers();
            }
        }
        Ok(())
    }

    fn enforce_lease(&self, deadline: Deadline) -> Result<()> {
        let (folder, vmm) = (&self.vm.folder, &self.guest.vmm);
        if !deadline.announce(folder)? {
            vmm.brake().and_then(|_| vmm.arm_brake(folder))?;
            deadline.enforce(folder, vmm)?;
        }
        Ok(())
    }

    fn add_waiter(&mut self, new: UnixStream) {
        // Forgets those that have stopped waiting, so that they cannot pile up.
        self.waiters.retain(|waiter| rustix::io::write(waiter, &[]).is_ok());
        self.waiters.push(new);
    }

    pub(super) fn destroy(&mut self) -> Result<()> {
        if self.vm.record.spec.mounts.outlive() && self.guest.vmm.held().is_none() {
            return self.stop(Duration::ZERO, false);
        }
        self.stopping = Some(Instant::now());
        self.outcome.get_or_insert(Status::Stopped(Ending::killed()));
        Ok(())
    }

    pub(super) fn check_not_paused(&self) -> Result<()> {
        let name = self.vm.record.name();
        ensure!(
            self.vm.record.status != Status::Paused,
            agent::FailureKind::WrongState
                .saying(format_args!("the VM {name} is paused; `firesteel resume {name}` first"))
        );
        Ok(())
    }

    fn stop(&mut self, grace: Duration, keep: bool) -> Result<()> {
        if keep && !self.keep {
            // The agent hears at a thaw that it must write the disk out.
            self.keep = true;
            if self.agent.is_some() && self.freeze()?.is_ok() {
                self.thaw()?;
            }
        }
        // A record that cannot be written must not keep the VM from stopping.
        let _ = self.resume()?;
        if !grace.is_zero() {
            self.upstream.outbox.push(&Input::Signal(self.vm.record.spec.stop_signal))?;
        }
        self.stopping =
            [self.stopping, Instant::now().checked_add(grace)].into_iter().flatten().min();
        Ok(())
    }

    fn pause(&mut self) -> Result<Result<()>> {
        if self.agent.is_none() {
            return Ok(Ok(()));
        }
        if self.stopping.is_some() {
            return Ok(Err(anyhow!("the VM is stopping")));
        }
        if let Err(error) = self.freeze()? {
            return Ok(Err(error));
        }
        self.sync_outliving()?;
        self.guest.vmm.call(&Command::Pause)?;
        self.vm.record.set_status(Status::Paused);
        let saved = self.vm.save();
        if saved.is_err() {
            let _ = self.resume()?;
        }
        Ok(saved)
    }

    fn resume(&mut self) -> Result<Result<()>> {
        if self.vm.record.status != Status::Paused {
            return Ok(Ok(()));
        }
        self.guest.vmm.call(&Command::Resume)?;
        self.thaw()?;
        // The agent kills a workload whose time ran out meanwhile, and needs its grace for that.
        self.timeout = self.timeout.map(|due| due.max(Instant::now()));
        self.vm.record.set_status(Status::Running);
        Ok(self.vm.save())
    }
}
