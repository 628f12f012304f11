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

impl Engine {
    fn start_task(&self, vm: &str, path: &str, action: Action) -> Result<(Stdout, UnixStream)> {
        self.run_errand(vm, None, |owner| Errand::Files(Task { path: path.into(), owner, action }))
    }

    /// Gives what the action does, and the output that follows that.
    pub fn on_file<T: DeserializeOwned>(
        &self,
        vm: &str,
        path: &str,
        action: Action,
    ) -> Result<(T, Stdout)> {
        let (mut stdout, _) = self.start_task(vm, path, action)?;
        Ok((verdict(&mut stdout)?, stdout))
    }

    /// If `content` fails, the file stays as it was.
    pub fn write_file(
        &self,
        vm: &str,
        path: &str,
        mode: Option<u16>,
        mut content: impl Read,
    ) -> Result<Entry> {
        let ((mut stdout, stdin), mut chunk) =
            (self.start_task(vm, path, Action::Write { mode })?, vec![0; CHUNK]);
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
        let (mut stdout, stdin) = self.run_errand(vm, None, |_| Errand::Dial(port))?;
        verdict::<()>(&mut stdout)?;
        let (near, far) = UnixStream::pair()?;
        let back = far.try_clone()?;
        thread::Builder::new()
            .spawn(move || (io::copy(&mut &far, &mut &stdin), stdin.shutdown(Shutdown::Both)))?;
        thread::Builder::new()
            .spawn(move || (io::copy(&mut stdout, &mut &back), back.shutdown(Shutdown::Both)))?;
        Ok(near)
    }
}
