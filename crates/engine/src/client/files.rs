//! Single files of a running VM, and connections to its ports.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::{Context, Result};
use firesteel_proto::agent::CHUNK;
use firesteel_proto::copy::Errand;
use firesteel_proto::files::{Action, Entry, Task, Verdict};
use firesteel_proto::frame::{self, Bytes};
use serde::de::DeserializeOwned;

use super::Engine;
use super::stdout::Stdout;
use crate::vmm::printable;

fn verdict<T: DeserializeOwned>(stdout: &mut Stdout) -> Result<T> {
    let verdict: Verdict<T> = frame::receive(stdout).context("the VM has not answered")?;
    Ok(verdict.map_err(|failure| failure.kind.saying(printable(&failure.message)))?)
}

/// A path in a VM.
#[derive(Clone, Debug)]
pub struct FileAt {
    pub vm: String,
    pub path: String,
    /// `USER[:GROUP]`, to whom new files belong. By default it is the workload's.
    pub owner: Option<String>,
}

impl Engine {
    fn start_task(&self, at: FileAt, action: Action) -> Result<(Stdout, UnixStream)> {
        self.run_errand(&at.vm, None, |usual| {
            Errand::Files(Task { path: at.path, owner: at.owner.unwrap_or(usual), action })
        })
    }

    /// For an errand that begins with a verdict. Gives that, and its two streams.
    pub fn ask<T: DeserializeOwned>(
        &self,
        vm: &str,
        errand: Errand,
    ) -> Result<(T, Stdout, UnixStream)> {
        let (mut stdout, stdin) = self.run_errand(vm, None, |_| errand)?;
        Ok((verdict(&mut stdout)?, stdout, stdin))
    }

    /// Gives what the action does, and the output that follows that.
    pub fn on_file<T: DeserializeOwned>(&self, at: FileAt, action: Action) -> Result<(T, Stdout)> {
        let (mut stdout, _) = self.start_task(at, action)?;
        Ok((verdict(&mut stdout)?, stdout))
    }

    /// If `content` fails, the file stays as it was.
    pub fn write_file(
        &self,
        at: FileAt,
        mode: Option<u16>,
        mut content: impl Read,
    ) -> Result<Entry> {
        let ((mut stdout, stdin), mut chunk) =
            (self.start_task(at, Action::Write { mode })?, vec![0; CHUNK]);
        loop {
            let count = content.read(&mut chunk)?;
            // If it has hung up, its verdict says why.
            if frame::send(&stdin, &Bytes(&chunk[..count])).is_err() || count == 0 {
                return verdict(&mut stdout);
            }
        }
    }

    /// A connection to a TCP port in the VM. It cannot be closed by halves.
    pub fn dial(&self, vm: &str, port: u16) -> Result<UnixStream> {
        let ((), mut stdout, stdin) = self.ask(vm, Errand::Dial(port))?;
        let (near, far) = UnixStream::pair()?;
        let back = far.try_clone()?;
        thread::Builder::new()
            .spawn(move || (io::copy(&mut &far, &mut &stdin), stdin.shutdown(Shutdown::Both)))?;
        thread::Builder::new()
            .spawn(move || (io::copy(&mut stdout, &mut &back), back.shutdown(Shutdown::Both)))?;
        Ok(near)
    }
}
