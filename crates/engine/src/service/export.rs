//! The ends of an export and of an import that are where the snapshots are.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use firesteel_proto::agent::{CHUNK, Exit, Input, Output};
use firesteel_proto::frame::{self, Bytes, Inbox};

use serde::Serialize;

use super::Service;
use crate::calls::{answer, failure};
use crate::export::machine;
use crate::snapshot::{Manifest, Snapshot};

impl Service {
    pub(super) fn export(&self, name: &str) {
        let snapshot = match Snapshot::find(&self.state, name) {
            Ok(snapshot) => snapshot,
            Err(error) => return answer::<()>(&self.client, Err(error)),
        };
        let Snapshot { folder, manifest } = &snapshot;
        self.pour(manifest, |output| {
            crate::storage::hollow::complete(&self.place, folder, manifest.layers.all())?;
            machine::write(folder, &manifest.layers, output)
        });
    }

    /// Answers with `first`, and then sends what `write` writes as a process's output would come.
    pub(super) fn pour(
        &self,
        first: impl Serialize,
        write: impl FnOnce(&mut BufWriter<Outgoing<'_>>) -> Result<()>,
    ) {
        answer(&self.client, Ok(first));
        let mut output = BufWriter::with_capacity(CHUNK, Outgoing(&self.client));
        let last = match write(&mut output).and_then(|()| Ok(output.flush()?)) {
            Ok(()) => Output::Exited(Exit::default()),
            Err(error) => Output::Failed(failure(&error)),
        };
        let _ = frame::send(&self.client, &last);
    }

    pub(super) fn import(&self, name: &str, mut manifest: Manifest) -> Result<()> {
        Snapshot::check_free(&self.state, name)?;
        self.state.sweep()?;
        let (draft, disk) = (self.state.draft()?, manifest.spec()?.disk);
        answer(&self.client, Ok(()));

        let mut input =
            Incoming { socket: &self.client, inbox: Inbox::default(), rest: Default::default() };
        machine::read(&mut input, &draft, &mut manifest.layers, disk)?;
        manifest.layers.sync(&draft)?;
        Snapshot::check_free(&self.state, name)?;
        answer(&self.client, Ok(()));

        frame::receive::<bool>(&self.client).context("the import was cancelled")?;
        manifest.publish(&self.state, draft, name)
    }
}

pub(super) struct Outgoing<'a>(&'a UnixStream);

impl Write for Outgoing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(CHUNK)];
        frame::send_bytes(self.0, Output::Stdout, piece).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// It may be read only until it has once given its end.
struct Incoming<'a> {
    socket: &'a UnixStream,
    inbox: Inbox,
    rest: std::collections::VecDeque<u8>,
}

impl Read for Incoming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.rest.is_empty() {
            match self.inbox.wait(self.socket)? {
                Some(Input::Stdin(Bytes(bytes))) => self.rest.extend(bytes),
                Some(Input::CloseStdin) => {}
                _ => return Err(io::Error::other("the import was cancelled")),
            }
        }
        self.rest.read(buffer)
    }
}
