//! The VMM's process, and calls to it. Nothing that it says is trusted.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use firesteel_jail::{Prisoner, open_pagemap};
use firesteel_proto::channel::{self, Handle};
use firesteel_proto::vmm::{Command, Figures, Report};
use serde::Serialize;

use crate::faults;

/// An honest VMM has far fewer unanswered.
const MOST_NEWS: usize = 1024;

/// How a VMM is started.
pub struct Custody {
    pub is_jailed: bool,
    /// A way to /proc, which is given up once a guest runs.
    pub proc: Option<OwnedFd>,
}

pub struct Vmm {
    process: Prisoner,
    socket: UnixStream,
    pub pagemap: Arc<OwnedFd>,
    pub faults: Option<OwnedFd>,
    /// What it has reported unasked.
    pub news: VecDeque<Report>,
}

impl Vmm {
    pub fn start(custody: &Custody, with_faults: bool) -> Result<Self> {
        let proc = custody.proc.as_ref().context("there is no /proc")?;
        // Only the process itself can make the one, and under the jailer only it can name the other.
        let prepare = |socket: &UnixStream| {
            let open = || {
                let pagemap =
                    open_pagemap(proc, "self/pagemap").context("cannot open /proc/self/pagemap")?;
                let faults = with_faults.then(faults::create).transpose();
                let faults = faults
                    .context("cannot use userfaultfd, which needs access to /dev/userfaultfd")?;
                anyhow::Ok((Handle::new(pagemap), faults.map(Handle::new)))
            };
            let _ = channel::send(socket, &open().map_err(|error| format!("{error:#}")));
        };
        let (socket, far) = UnixStream::pair()?;
        let process = Prisoner::fork(far, custody.is_jailed, prepare, firesteel_vmm::serve)?;
        let opened: Result<(Handle, Option<Handle>), String> = channel::receive(&socket)?;
        let (pagemap, faults) = opened.map_err(anyhow::Error::msg)?;
        let (pagemap, faults) = (pagemap.into_fd().into(), faults.map(Handle::into_fd));
        Ok(Self { process, socket, pagemap, faults, news: VecDeque::new() })
    }

    pub fn send(&mut self, message: &impl Serialize) {
        // If it has gone, the next read says why.
        let _ = channel::send(&self.socket, message);
    }

    pub fn call(&mut self, message: &impl Serialize) -> Result<Report> {
        self.send(message);
        loop {
            if let Some(answer) = self.receive()? {
                return Ok(answer);
            }
        }
    }

    /// Takes one report, and gives it if it is an answer.
    pub fn receive(&mut self) -> Result<Option<Report>> {
        match channel::receive(&self.socket) {
            Ok(Report::Refused(reason)) => bail!(reason),
            Ok(
                news @ (Report::Call(_)
                | Report::Booted
                | Report::DiskError(_)
                | Report::Stopped { .. }),
            ) => {
                ensure!(self.news.len() < MOST_NEWS, "the VMM spoke out of turn");
                self.news.push_back(news);
                Ok(None)
            }
            Ok(answer) => Ok(Some(answer)),
            Err(_) => {
                self.process.kill();
                bail!(
                    "the VMM ended unexpectedly ({}) {:?}",
                    self.process.wait()?,
                    self.process.last_words()
                )
            }
        }
    }

    /// Also says whether the guest's driver has started the device.
    pub fn figures(&mut self, slot: u8) -> Result<(Figures, bool)> {
        match self.call(&Command::Figures(slot))? {
            Report::Figures { is_live, figures } => Ok((figures, is_live)),
            _ => bail!("the VMM spoke out of turn"),
        }
    }
}

impl AsFd for Vmm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
