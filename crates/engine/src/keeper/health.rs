//! Runs the VM's health check, by Docker's rules, and records each change of its verdict.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::Result;
use firesteel_proto::agent::{self, Exit, Output, Request, WindowSize};
use firesteel_proto::channel::Handle;
use firesteel_proto::frame::{Bytes, Inbox, Outbox};
use rustix::event::{PollFd, PollFlags};

use super::Keeper;
use crate::care::{Health, HealthCheck};
use crate::guest::AGENT_GRACE;
use crate::spec::Command;
use crate::vmm::printable;

const MOST_OUTPUT: usize = 4096;

pub struct Checkups {
    began: Instant,
    /// When the last check ended, or the one in hand began.
    last: Instant,
    failures: u32,
    probe: Option<Probe>,
}

struct Probe {
    socket: UnixStream,
    inbox: Inbox,
    outbox: Outbox,
    output: Vec<u8>,
}

impl Checkups {
    pub fn new() -> Self {
        Self { began: Instant::now(), last: Instant::now(), failures: 0, probe: None }
    }

    pub fn watched(&self) -> Option<PollFd<'_>> {
        let Probe { socket, outbox, .. } = self.probe.as_ref()?;
        Some(PollFd::new(socket, if outbox.backlog() > 0 { PollFlags::OUT } else { PollFlags::IN }))
    }
}

impl Probe {
    /// Once it has ended, gives why it has failed, if it has.
    fn advance(&mut self) -> std::io::Result<Option<Result<(), String>>> {
        self.outbox.flush(&self.socket)?;
        match self.inbox.fill(&self.socket) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
        while let Some(output) = self.inbox.take()? {
            return Ok(Some(match output {
                Output::Exited(Exit { timed_out: true, .. }) => Err("it timed out".into()),
                Output::Exited(Exit { code: 0, .. }) => Ok(()),
                Output::Exited(Exit { code, .. }) => Err(format!("exit code {code}")),
                Output::Failed(failure) => Err(failure.message),
                Output::Stdout(Bytes(bytes)) | Output::Stderr(Bytes(bytes)) => {
                    self.output.extend(bytes.iter().take(MOST_OUTPUT - self.output.len()));
                    continue;
                }
                _ => continue,
            }));
        }
        Ok(None)
    }
}

impl Keeper {
    /// Does what has fallen due, and says when something next does. A frozen VM is not checked.
    pub(super) fn check_health(&mut self) -> Result<Option<Instant>> {
        let Some(check) = self.vm.record.spec.health.clone().filter(|_| self.agent.is_some())
        else {
            self.checkups.probe = None;
            return Ok(None);
        };
        let now = Instant::now();
        if let Some(probe) = &mut self.checkups.probe {
            let deadline = self.checkups.last + check.timeout + AGENT_GRACE;
            let result = match probe.advance() {
                Ok(Some(result)) => result,
                Ok(None) if now < deadline => return Ok(Some(deadline)),
                _ => Err("the guest's agent does not answer".into()),
            };
            let output = String::from_utf8_lossy(&probe.output);
            let result = result.map_err(|cause| {
                printable(format!("{cause}: {}", output.trim()).trim_end_matches(": "))
            });
            self.judge(&check, result);
            (self.checkups.probe, self.checkups.last) = (None, now);
        }
        let due = self.checkups.last
            + if self.is_starting(&check) { check.start_interval } else { check.interval };
        if now < due {
            return Ok(Some(due));
        }
        let (record, (socket, far)) = (&self.vm.record, UnixStream::pair()?);
        let (argv, timeout) = (check.argv, Some(check.timeout));
        let command =
            Command { argv, timeout, terminal: false, stdin: false, ..record.spec.command.clone() };
        let (inbox, mut outbox, output): (_, Outbox, _) = Default::default();
        outbox.push(&Request::Exec(command.process(record.hostname(), WindowSize::default())))?;
        socket.set_nonblocking(true)?;
        self.guest.vmm.connect(agent::PORT, Handle::new(far))?;
        (self.checkups.probe, self.checkups.last) =
            (Some(Probe { socket, inbox, outbox, output }), now);
        Ok(Some(now))
    }

    fn is_starting(&self, check: &HealthCheck) -> bool {
        self.vm.record.health == Some(Health::Starting)
            && self.checkups.last - self.checkups.began < check.start_period
    }

    fn judge(&mut self, check: &HealthCheck, result: Result<(), String>) {
        let counts = !self.is_starting(check);
        let failures = &mut self.checkups.failures;
        *failures = if result.is_ok() { 0 } else { failures.saturating_add(counts.into()) };
        let verdict = match result {
            Ok(()) => Health::Healthy,
            Err(cause) if *failures >= check.retries => Health::Unhealthy(cause),
            Err(_) => return,
        };
        if self.vm.record.health.as_ref().is_none_or(|old| old.name() != verdict.name()) {
            let old = self.vm.record.health.replace(verdict);
            // With a full disk, the next check tries again.
            if self.vm.save().is_err() {
                self.vm.record.health = old;
            }
        }
    }
}
