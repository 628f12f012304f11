//! The keeper's loop while the workload runs. An idle VM never wakes it.

use std::io::ErrorKind;
use std::time::Instant;

use anyhow::{Result, bail};
use firesteel_proto::agent::{Input, Output, STDIN_WINDOW};
use firesteel_proto::frame::Bytes;
use firesteel_proto::vmm::Command;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;

use super::Keeper;
use super::client::Client;
use crate::guest::{AGENT_GRACE, WRITING_GRACE};
use crate::record::{Ending, Status};
use crate::session::Stream;
use crate::spec::Rates;
use crate::vmm::printable;

/// How often it looks whether a VM that is being held still has been let go.
const WHILE_HELD: std::time::Duration = std::time::Duration::from_millis(200);

impl Keeper {
    /// Returns when the VM has stopped or fallen asleep. An error means that it has failed.
    pub fn relay(&mut self) -> Result<Status> {
        self.guest.vmm.send(&Command::WatchMemory)?;
        loop {
            if let Some(answer) = self.pass_on_output()? {
                answer?;
                bail!("the guest's agent spoke out of turn");
            }
            self.retain_clients(|keeper, client| {
                client.feed(&mut keeper.upstream).and_then(|()| client.flush()).is_ok()
            })?;
            if self.outcome.is_none() && self.guest.vmm.held().is_some() {
                self.wait(Some(Instant::now() + WHILE_HELD))?;
                continue;
            }
            let deadline = self.enforce_deadlines()?;
            if let Some(outcome) = self.outcome.take() {
                return Ok(outcome);
            }
            if self.guest.vmm.memory_in_use {
                self.guest.start_balloon()?;
            }
            self.uplink.attend(&mut self.guest.vmm)?;
            self.flush_upstream();
            let checkup = self.check_health()?;
            self.wait(deadline.into_iter().chain(checkup).min())?;
        }
    }

    /// Takes what the agent has sent. Gives its answer to a freeze, if that has come.
    pub(super) fn pass_on_output(&mut self) -> Result<Option<Result<()>>> {
        let Some(agent) = &mut self.agent else { return Ok(None) };
        while let Some(output) = agent.inbox.take()? {
            let (stream, bytes) = match output {
                Output::Stdout(Bytes(bytes)) => (Stream::Stdout, bytes),
                Output::Stderr(Bytes(bytes)) => (Stream::Stderr, bytes),
                Output::StdinTaken(count) => {
                    self.upstream.stdin_room =
                        (self.upstream.stdin_room + count as usize).min(STDIN_WINDOW);
                    continue;
                }
                Output::Exited(exit) => {
                    (self.outcome, self.exited) = (Some(Status::Stopped(exit.into())), true);
                    break;
                }
                Output::Frozen => return Ok(Some(Ok(()))),
                Output::Failed(failure) => {
                    return Ok(Some(Err(anyhow::anyhow!(printable(&failure.message)))));
                }
                Output::Done | Output::Started => bail!("the guest's agent spoke out of turn"),
            };
            self.clients.iter_mut().for_each(|client| client.push(&output));
            self.log.append(&self.vm.folder, stream, &self.secrets.hide(bytes));
        }
        Ok(None)
    }

    pub(super) fn flush_upstream(&mut self) {
        if let Some(agent) = &self.agent {
            // If the agent has hung up, reading tells why.
            let _ = self.upstream.outbox.flush(&agent.socket);
        }
    }

    /// Lets go of the clients for which `stays` is false. A VM that was to be removed anyway goes
    /// with its owner, and any other carries on.
    fn retain_clients(
        &mut self,
        mut stays: impl FnMut(&mut Self, &mut Client) -> bool,
    ) -> Result<()> {
        for mut client in std::mem::take(&mut self.clients) {
            if stays(self, &mut client) {
                self.clients.push(client);
            } else if client.is_owner && self.keep {
                self.upstream.outbox.push(&Input::CloseStdin)?;
            } else if client.is_owner {
                self.destroy()?;
            }
        }
        Ok(())
    }

    /// Does what has fallen due, and says when something next does.
    fn enforce_deadlines(&mut self) -> Result<Option<Instant>> {
        let now = Instant::now();
        let timeout = self.timeout.filter(|_| self.agent.is_some());
        if self.stopping.is_some_and(|due| now >= due) && !self.killed {
            self.upstream.outbox.push(&Input::Signal(Signal::KILL.as_raw()))?;
            self.killed = true;
        }
        if self.killed || timeout.is_some_and(|due| now >= due) {
            // A limit could keep the guest from writing its disk out within the grace.
            self.guest.throttle(Rates::default())?;
        }
        let writes = self.keep || self.vm.record.spec.mounts.outlive();
        let grace = if writes { WRITING_GRACE } else { AGENT_GRACE };
        let dues = [timeout, self.stopping].into_iter().flatten();
        let next = dues
            .map(|due| if now >= due { self.guest.vmm.deadline(due, grace) } else { due })
            .min();
        if next.is_some_and(|next| now >= next) {
            let timed_out = timeout.is_some_and(|due| now >= due);
            self.outcome.get_or_insert(Status::Stopped(Ending { timed_out, ..Ending::killed() }));
        }
        Ok(next)
    }

    /// Whether the workload is to wait for a slow reader. One that is being killed is not.
    fn is_held_up(&self) -> bool {
        let ending = self.killed || self.timeout.is_some_and(|due| Instant::now() >= due);
        !ending && self.clients.iter().any(|client| client.is_owner && client.is_behind())
    }

    /// Sleeps until something happens, and takes it in.
    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, !self.is_held_up());
        flags.set(PollFlags::OUT, self.upstream.outbox.backlog() > 0);
        let mut fds = vec![
            PollFd::new(&self.guest.vmm, PollFlags::IN),
            PollFd::new(&self.presence.control, PollFlags::IN),
        ];
        fds.extend(self.uplink.watched());
        fds.extend(self.agent.iter().map(|agent| PollFd::new(&agent.socket, flags)));
        fds.extend(
            self.clients.iter().map(|client| PollFd::new(&client.socket, client.interest())),
        );
        fds.extend(self.callers.iter().map(|caller| PollFd::new(caller, PollFlags::IN)));
        fds.extend(self.checkups.watched());
        let left = deadline.and_then(|deadline| {
            deadline.saturating_duration_since(Instant::now()).try_into().ok()
        });
        rustix::io::retry_on_intr(|| poll(&mut fds, left.as_ref()))?;
        let readable = fds.iter().map(|fd| !(fd.revents() - PollFlags::OUT).is_empty());
        let mut readable = readable.collect::<Vec<_>>().into_iter();
        let mut is_readable = || readable.next().unwrap_or(false);

        let (vmm, control) = (is_readable(), is_readable());
        if vmm {
            self.guest.vmm.receive()?;
        }
        self.uplink.hear(&mut is_readable)?;
        if self.agent.is_some() && is_readable() {
            self.read_agent()?;
        }
        self.retain_clients(|keeper, client| {
            !is_readable() || client.receive(&mut keeper.upstream).is_ok()
        })?;
        let callers: Vec<_> = self.callers.extract_if(.., |_| is_readable()).collect();
        if control && let Ok((caller, _)) = self.presence.control.accept() {
            self.callers.push(caller);
        }
        callers.into_iter().try_for_each(|caller| self.obey(caller))
    }

    pub(super) fn read_agent(&mut self) -> Result<()> {
        match self.agent.as_mut().map(|agent| agent.inbox.fill(&agent.socket)) {
            Some(Ok(1..)) | None => Ok(()),
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            _ => Err(self.guest.vmm.explain_silence()),
        }
    }
}
