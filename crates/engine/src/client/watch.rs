//! Telling whether a VM is alive.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use firesteel_proto::agent::{Output, Request};
use firesteel_proto::frame::{self, Inbox};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Engine;
use crate::calls::Call;
use crate::record::Record;

/// A line to a VM's keeper.
pub struct Watch(UnixStream);

impl Watch {
    /// False from the moment that the VM stops or sleeps, or its keeper dies. It is one system call.
    pub fn is_alive(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    }
}

impl Engine {
    pub fn watch(&self, vm: &str) -> Result<(Record, Watch)> {
        self.open(Call::Watch(vm.into())).map(|(record, socket)| (record, Watch(socket)))
    }

    /// Fails unless the guest itself answers in time.
    pub fn probe(&self, vm: &str, patience: Duration) -> Result<()> {
        let (_, socket): (Record, _) = self.open(Call::Agent { vm: vm.into(), visit: None })?;
        socket.set_read_timeout(Some(patience))?;
        frame::send(&socket, &Request::Sync)?;
        ensure!(Inbox::default().wait(&socket)? == Some(Output::Done), "the guest does not answer");
        Ok(())
    }
}
