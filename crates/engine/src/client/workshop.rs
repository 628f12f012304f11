//! A VM for one step of a build. It runs nothing by itself, and goes when this side lets go of it.

use std::io::{self, BufWriter, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use firesteel_proto::agent::{CHUNK, Input, Request, WindowSize};
use firesteel_proto::copy::{ARGV, Errand};
use firesteel_proto::frame;
use rustix::process::Signal;

use super::Engine;
use super::copy::HUNG_UP;
use super::stdout::Stdout;
use crate::calls::Call;
use crate::folder::io_kind;
use crate::record::{Record, VmId};
use crate::session::Session;
use crate::spec::{Command, VmSpec};
use crate::timings::Timings;

pub struct Workshop<'a> {
    engine: &'a Engine,
    pub id: VmId,
    owner: Session,
}

impl Engine {
    /// The spec's command is not used.
    pub fn workshop(&self, spec: VmSpec) -> Result<Workshop<'_>> {
        // It waits for an errand that never comes.
        let (argv, user) = (ARGV.map(String::from).into(), Some("0:0".into()));
        let command = Command { argv, user, stdin: true, ..Command::default() };
        let spec = VmSpec { command, remove: true, ..spec };
        let (id, owner) = self.run(spec, Some(WindowSize::default()), &mut Timings::default())?;
        Ok(Workshop { engine: self, id, owner })
    }
}

impl Workshop<'_> {
    pub fn exec(&self, command: Command, window: WindowSize) -> Result<Session> {
        self.engine.exec(self.id.as_str(), window, |_| Ok(command))
    }

    /// Gives its output, and the socket that is its input.
    pub fn start_errand(&self, errand: Errand) -> Result<(Stdout, UnixStream)> {
        self.engine.run_errand(self.id.as_str(), None, |_| errand)
    }

    /// Returns when the errand is done with what `input` has written.
    pub fn errand(
        &self,
        errand: Errand,
        input: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        let (stdout, stdin) = self.start_errand(errand)?;
        let mut buffered = BufWriter::with_capacity(CHUNK, &stdin);
        let written = input(&mut buffered).and_then(|()| Ok(buffered.flush()?));
        let _ = stdin.shutdown(Shutdown::Write);
        // If it has hung up, its output says why.
        written.or_else(|error| {
            io_kind(&error).filter(|kind| HUNG_UP.contains(kind)).map(drop).ok_or(error)
        })?;
        stdout.pour(|_| io::Result::Ok(()))
    }

    /// What its commands have changed, as an OCI layer, without the `mount_points`.
    pub fn harvest(&self, mount_points: Vec<String>) -> Result<Stdout> {
        let (_, socket): (Record, _) =
            self.engine.open(Call::Agent { vm: self.id.to_string(), visit: None })?;
        frame::send(&socket, &Request::Harvest(mount_points)).context("the VM has stopped")?;
        Ok(Stdout::new(Session::new(socket)))
    }

    /// Returns when its volumes and drives have been written out, and are free. `hints` gets what
    /// the policy has refused it. If the VM had failed, the error says why.
    pub fn close(self, mut hints: impl FnMut(&[u8])) -> Result<()> {
        self.owner.input().send(Input::Signal(Signal::KILL.as_raw())).ok();
        let ended = self.owner.finish(|_, bytes| {
            hints(bytes);
            Ok(())
        });
        ended.map(drop)
    }
}
