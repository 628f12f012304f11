//! Freezing and saving a running VM. The two layers of `Result` are as in [`super::orders`].

use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use firesteel_proto::agent::{Input, Request};
use firesteel_proto::frame;
use firesteel_proto::vmm::Command;
use rustix::event::{PollFd, PollFlags, poll};

use super::Keeper;
use crate::calls::answer;
use crate::folder::Folder;
use crate::guest::{Link, PATIENCE};
use crate::layers::{Layers, Memory};
use crate::record::{Record, Status};

/// With a dozen layers, this keeps a VMM within Linux's default of 65,530 mappings.
pub const MOST_RUNS: usize = 2048;

impl Keeper {
    /// Stops the workload, and takes all the output that it had written.
    pub(super) fn freeze(&mut self) -> Result<Result<()>> {
        self.upstream.outbox.push(&Input::Freeze)?;
        let since = Instant::now();
        let answer = loop {
            self.flush_upstream();
            if let Some(answer) = self.pass_on_output()? {
                break answer;
            }
            let Some(agent) = self.agent.as_ref().filter(|_| self.outcome.is_none()) else {
                return Ok(Err(anyhow!("the VM has stopped")));
            };
            let mut flags = PollFlags::IN;
            flags.set(PollFlags::OUT, self.upstream.outbox.backlog() > 0);
            let mut fds =
                [PollFd::new(&self.guest.vmm, PollFlags::IN), PollFd::new(&agent.socket, flags)];
            let left =
                self.guest.vmm.deadline(since, PATIENCE).saturating_duration_since(Instant::now());
            ensure!(!left.is_zero(), "the guest's agent no longer answers");
            rustix::io::retry_on_intr(|| poll(&mut fds, left.try_into().ok().as_ref()))?;
            if fds[0].revents().is_empty() {
                self.read_agent()?
            } else {
                drop(self.guest.vmm.receive()?)
            }
        };
        self.agent.take().into_iter().for_each(Link::wait_for_close);
        if answer.is_err() {
            self.thaw()?;
        }
        Ok(answer)
    }

    pub(super) fn thaw(&mut self) -> Result<()> {
        let link = self.guest.ask(&Request::Thaw { identity: None, keep_disk: self.keep })?;
        link.socket.set_nonblocking(true)?;
        self.agent = Some(link);
        Ok(())
    }

    /// Saves the frozen guest into the VM's own folder.
    fn save(&mut self, merges: bool) -> Result<()> {
        self.shedding = None;
        let resolved = self.uplink.resolved()?;
        let tops = self.disk_slots().map(|slot| self.open_tops(slot)).collect::<Result<_>>()?;
        let last = &mut self.vm.record.layers.memory;
        let (memory, sealed) =
            self.guest.save(&self.vm.folder, last.as_ref(), tops, (MOST_RUNS, merges))?;
        *last = Some(Memory { resolved, ..memory });
        self.spares.retain(|slot| !sealed.contains(slot));
        Ok(())
    }

    /// Has the guest write out the disks that outlive the VM, which may never run again.
    pub(super) fn sync_outliving(&mut self) -> Result<()> {
        if self.vm.record.spec.mounts.outlive() && self.vm.record.status != Status::Paused {
            self.guest.ask(&Request::Sync)?;
        }
        Ok(())
    }

    /// Does `work` with the guest frozen and spares at hand. The guest is then as it was, unless
    /// `work` has ended the keeper's.
    fn while_frozen<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<Result<T>> {
        let was_running = self.agent.is_some();
        if was_running {
            // Those that a restore has replaced. Its first caller would have had to wait for this.
            self.empty_bays()?;
        }
        let mut ready = self.disk_slots().try_for_each(|slot| self.add_spare(slot));
        if was_running && ready.is_ok() {
            ready = self.freeze()?;
        }
        if let Err(error) = ready {
            return Ok(Err(error));
        }
        let result = work(self);
        if was_running && self.outcome.is_none() {
            self.thaw()?;
        }
        Ok(result)
    }

    pub(super) fn snapshot(&mut self, target: &Folder) -> Result<Result<Layers>> {
        Ok(self.while_frozen(|keeper| keeper.save(true))?.and_then(|()| self.link_into(target)))
    }

    fn link_into(&mut self, target: &Folder) -> Result<Layers> {
        let layers = self.sealed_layers()?;
        layers.seal_and_link(&self.vm.folder, target).map(|()| layers)
    }

    /// If `leader` goes away at any step, the VM carries on.
    pub(super) fn snapshot_in_step(
        &mut self,
        target: &Folder,
        leader: &UnixStream,
    ) -> Result<Result<Layers>> {
        let step = || {
            answer(leader, Ok(()));
            frame::receive::<()>(leader).context("the other VMs cannot be saved")
        };
        let is_paused = self.vm.record.status == Status::Paused;
        let saved = self.while_frozen(|keeper| {
            step()?;
            keeper.guest.vmm.call(&Command::Pause)?;
            let saved = step().and_then(|()| keeper.save(true)).and_then(|()| step());
            if is_paused { saved } else { keeper.guest.vmm.call(&Command::Resume).and(saved) }
        })?;
        Ok(saved.and_then(|()| self.link_into(target)))
    }

    pub(super) fn sleep(&mut self, merges: bool) -> Result<Result<()>> {
        let slept = self.while_frozen(|keeper| keeper.fall_asleep(merges))?;
        if slept.is_err() {
            self.tidy_layers();
        }
        Ok(slept)
    }

    fn fall_asleep(&mut self, merges: bool) -> Result<()> {
        self.sync_outliving()?;
        self.save(merges)?;
        self.disk_slots().filter(|_| merges).try_for_each(|slot| self.compact(slot))?;
        self.attached.0.values().try_for_each(|volume| volume.keep_claim().and(volume.tidy()))?;
        let mut asleep = Record { layers: self.sealed_layers()?, ..self.vm.record.clone() };
        asleep.layers.sync(&self.vm.folder)?;
        asleep.layers.add_tops(&self.vm.folder)?;
        asleep.set_status(Status::Asleep);
        // Held until the keeper has gone, so that a wake waits for that.
        self.vm.folder.as_file().lock()?;
        self.vm.folder.write(&asleep, true).inspect_err(|_| drop(self.vm.unlock()))?;
        (self.vm.record, self.outcome) = (asleep, Some(Status::Asleep));
        Ok(())
    }
}
