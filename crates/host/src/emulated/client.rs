//! A command's side of the emulated host: it reaches the supervisor, or starts one.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use firesteel_proto::emulated::Command;
use firesteel_proto::frame;
use rustix::process::{getegid, geteuid};

use super::folder::{Folder, socket};
use super::supervisor::{Reply, SUPERVISOR_ROLE, Start, VERSION};
use super::{Settings, exposed, find_qemu, grants};
use crate::seam::EMULATE;
use crate::{kernel, kvm, native};

/// One attempt can meet a supervisor that is just leaving. More mean that it keeps dying.
const ATTEMPTS: usize = 3;

#[derive(Clone)]
pub struct Client {
    folder: Folder,
    pub notice: fn(&str),
}

impl Client {
    pub fn new(home: PathBuf) -> Self {
        Self { folder: Folder::new(home), notice: |_| {} }
    }

    pub fn has_state(&self) -> bool {
        self.folder.disk().exists()
    }

    pub fn expose(&self, file: &Path, id: &str) -> Result<PathBuf> {
        self.folder.open()?;
        exposed::expose(&self.folder.exposed(), file, id)
    }

    pub fn grant(&self, path: &Path, writable: bool) -> Result<()> {
        self.folder.open()?;
        grants::grant(&self.folder.grants(), path, writable)
    }

    pub fn spawn(&self, role: &str) -> Result<UnixStream> {
        let opened = self.folder.open()?;
        // Each command brings its own executable, so a running emulated host serves a new build.
        let (program, links) = exposed::expose_self(&self.folder.exposed())?;
        let command = Command {
            program: program.into(),
            argv: vec!["firesteel".into(), role.into()],
            env: Vec::new(),
            workdir: "/".into(),
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            links,
        };
        let mut request = Vec::new();
        frame::encode(&mut request, &VERSION)?;
        frame::encode(&mut request, &command)?;
        for _ in 0..ATTEMPTS {
            let mut stream = UnixStream::connect(socket(&opened)).or_else(|_| self.start())?;
            // A refusal can be read even if the supervisor left before this was written.
            let _ = stream.write_all(&request);
            if let Ok(reply) = frame::receive::<Reply>(&stream) {
                return reply.map(|()| stream).map_err(|message| anyhow!(message));
            }
        }
        bail!("the emulated host keeps stopping; see {}/console.log", self.folder.path().display())
    }

    /// Connects to a new supervisor, or to the one that another command has just started.
    fn start(&self) -> Result<UnixStream> {
        let (settings, qemu) = (Settings::from_env()?, find_qemu()?.into());
        let (home, kernel) = (self.folder.home.clone().into(), kernel::ensure()?.path.into());
        // The folder's own lock lets one command at a time replace the socket.
        let turn: File = self.folder.open()?;
        turn.lock()?;
        let address = socket(&turn);
        match UnixStream::connect(&address) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {}
            other => return other.context("cannot reach the emulated host"),
        }
        // The socket gets its name only after our own connection is the first in its queue.
        let new = format!("{address}.new");
        let _ = std::fs::remove_file(&new);
        let listen = || -> std::io::Result<_> {
            let listener = UnixListener::bind(&new)?;
            let stream = UnixStream::connect(&new)?;
            std::fs::rename(&new, &address).map(|()| (listener, stream))
        };
        let (listener, stream) = listen()
            .with_context(|| format!("cannot listen in {}", self.folder.path().display()))?;
        frame::send(&stream, &Start { home, qemu, kernel, settings })?;
        native::spawn_with(SUPERVISOR_ROLE, listener.into())?;
        drop(turn);

        let reason = match kvm::extension() {
            Some(_) => &format!("{EMULATE} is set"),
            None => "this CPU offers no virtualization",
        };
        (self.notice)(&format!(
            "{reason}, so VMs run in an emulated host: slower, and not for hostile code \
             (see `firesteel doctor`)"
        ));
        Ok(stream)
    }
}
