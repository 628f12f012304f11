//! Copying files into and out of a VM. Only this side ever opens the user's files.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use firesteel_proto::agent::{CHUNK, Process, Stdin, WindowSize};
use firesteel_proto::copy::{ARGV, Cargo, Errand};
use firesteel_proto::frame;
use firesteel_tar::{Packer, Rules, Walk, unpack};

use super::Engine;
use super::stdout::Stdout;
use crate::calls::{Original, Tools};
use crate::spec::Command;

/// How a write fails once the guest has refused the tar.
pub(super) const HUNG_UP: [ErrorKind; 2] = [ErrorKind::BrokenPipe, ErrorKind::ConnectionReset];

/// One `cp`, by Docker's rules.
#[derive(Clone, Copy)]
pub struct CopyFiles<'a> {
    pub vm: &'a str,
    /// The source or the destination in the VM. A relative one starts at the root.
    pub path: &'a Path,
    /// Whether a source that is a link stands for its target.
    pub follow: bool,
    /// Whether files keep their owners. Otherwise they go to the workload's user, or to ours.
    pub keep_owners: bool,
}

/// What copying `source` brings: itself by its name, or its content if it ends in `.` or has no name.
fn cargo(source: &Path) -> Cargo {
    let mut names = source.as_os_str().as_bytes().rsplit(|&byte| byte == b'/');
    match names.find(|name| !name.is_empty()) {
        None | Some(b"." | b"..") => Cargo::Content,
        Some(name) => Cargo::Named(name.into()),
    }
}

impl Engine {
    /// Copies a file or a folder into a VM in any state but paused.
    pub fn copy_in(&self, source: &Path, to: CopyFiles) -> Result<()> {
        let tar = Packer::new(Walk::following(source, ".", to.follow)?);
        self.send_tar(|stdin| tar.pour_into(stdin), cargo(source), to)
    }

    /// Unpacks a tar, which may be compressed, in a folder of a VM.
    pub fn copy_tar_in(&self, tar: impl Read + Send + 'static, to: CopyFiles) -> Result<()> {
        let mut tar = BufReader::with_capacity(CHUNK, firesteel_image::decompressed(tar)?);
        self.send_tar(move |mut stdin| io::copy(&mut tar, &mut stdin).map(drop), Cargo::Archive, to)
    }

    /// Copies a file or a folder out of a VM. Returns how many devices it has left out.
    pub fn copy_out(&self, from: CopyFiles, destination: &Path) -> Result<u64> {
        let rules = Rules { trusted: false, keep_owners: from.keep_owners, owner: None };
        unpack(&mut self.fetch_tar(from, b".".into())?, destination, &cargo(from.path), rules)
    }

    /// Writes a file or a folder of a VM as a tar. It is just as the guest made it.
    pub fn copy_tar_out(&self, from: CopyFiles, mut output: impl Write) -> Result<()> {
        let name = if let Cargo::Named(name) = cargo(from.path) { name } else { b".".into() };
        self.fetch_tar(from, name)?.pour(|bytes| output.write_all(bytes))
    }

    /// `errand` is given the workload's user. The socket is its process's stdin.
    pub(super) fn run_errand(
        &self,
        vm: &str,
        visit: Option<Tools>,
        errand: impl FnOnce(String) -> Errand,
    ) -> Result<(Stdout, UnixStream)> {
        let mut user = None;
        let mut session = self.start_process(vm, visit, |record| {
            user.clone_from(&record.spec.command.user);
            let (argv, user) = (ARGV.map(String::from).into(), Some("0:0".into()));
            let command = Command { argv, user, ..Command::default() };
            let process = command.process(record.hostname(), WindowSize::default());
            Ok(Process { stdin: Stdin::Connection, ..process })
        })?;
        let stdin = session.connection()?;
        // If the process has ended already, the session tells why.
        let _ = frame::send(&stdin, &errand(user.unwrap_or_default()));
        Ok((Stdout::new(session), stdin))
    }

    fn tools_to_visit(&self, vm: &str) -> Result<Option<Tools>> {
        self.tools_for(Original::Vm(vm.into()), false).map(Some)
    }

    fn fetch_tar(&self, from: CopyFiles, name: Vec<u8>) -> Result<Stdout> {
        let errand = Errand::Pack { path: from.absolute_path(), name, follow: from.follow };
        Ok(self.run_errand(from.vm, self.tools_to_visit(from.vm)?, |_| errand)?.0)
    }

    fn send_tar(
        &self,
        pour: impl FnOnce(&UnixStream) -> io::Result<()> + Send + 'static,
        cargo: Cargo,
        to: CopyFiles,
    ) -> Result<()> {
        let (stdout, stdin) =
            self.run_errand(to.vm, self.tools_to_visit(to.vm)?, |user| Errand::Unpack {
                path: to.absolute_path(),
                cargo,
                owner: (!to.keep_owners).then_some(user),
            })?;
        let (report, poured) = mpsc::channel();
        // It is not waited for: after a refusal it may be stuck on a source that is a pipe.
        thread::spawn(move || {
            let _ = report.send(pour(&stdin));
            stdin.shutdown(Shutdown::Write)
        });
        let unpacked = stdout.pour(|_| Ok(()));
        match poured.try_recv() {
            Ok(Err(error)) if unpacked.is_err() && HUNG_UP.contains(&error.kind()) => unpacked,
            Ok(Err(error)) => Err(error.into()),
            _ => unpacked,
        }
    }
}

impl CopyFiles<'_> {
    fn absolute_path(&self) -> Vec<u8> {
        Path::new("/").join(self.path).as_os_str().as_bytes().into()
    }
}
