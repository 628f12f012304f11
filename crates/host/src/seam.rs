//! The one seam between a command and the place where its VMs run.

use std::env;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use firesteel_proto::emulated as inside;
use serde::{Deserialize, Serialize};

use crate::emulated::Client;
use crate::folders::tenant_folder;
use crate::{kvm, native};

/// Set to 1, it chooses the emulated host whatever the CPU offers.
pub(crate) const EMULATE: &str = "FIRESTEEL_EMULATE";

/// Where the VMs of one home run: on this machine's KVM, or in an emulated host.
#[derive(Clone)]
pub struct Host {
    state: PathBuf,
    images: PathBuf,
    tenancy: Tenancy,
    emulated: Option<Client>,
}

/// Whose the VMs are, as this machine sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tenancy {
    pub home: PathBuf,
    pub tenant: String,
}

impl Tenancy {
    fn local(home: PathBuf) -> Self {
        Self { home, tenant: crate::LOCAL_TENANT.into() }
    }

    pub fn images(&self) -> PathBuf {
        tenant_folder(&self.home.join("images"), &self.tenant)
    }
}

/// What a process or a thread does with the socket that it is started with.
pub type Role = fn(UnixStream) -> Result<()>;

/// The way back, for a spawned process, to the machine whose network and files are the user's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outside(Option<PathBuf>);

impl Outside {
    /// Has a thread of that machine play the role, which must be the one that
    /// [`crate::emulated::supervise`] is given. Stream sockets can be sent both ways.
    pub fn call(&self, play: Role) -> io::Result<UnixStream> {
        self.0.as_ref().map_or_else(|| start_thread(play), UnixStream::connect)
    }

    /// Whether open files can be sent both ways too.
    pub fn passes_files(&self) -> bool {
        self.0.is_none()
    }

    /// Refuses what needs the caller itself to be on the user's network.
    pub fn require_here(&self, what: &str) -> Result<()> {
        anyhow::ensure!(
            self.0.is_none(),
            "{what} needs hardware KVM: the emulated host has no network card"
        );
        Ok(())
    }
}

pub(crate) fn start_thread(play: Role) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    std::thread::Builder::new().spawn(move || play(theirs)).map(|_| ours)
}

impl Host {
    /// Starts nothing, and costs a few system calls.
    pub fn detect(home: &Path) -> Result<Self> {
        if wants_emulation() {
            return Self::emulate(home);
        }
        let home = path::absolute(home)?;
        kvm::check_access()?;
        let (state, images) = (home.join("state"), home.join("images"));
        Ok(Self { state, images, tenancy: Tenancy::local(home), emulated: None })
    }

    /// The emulated host, whatever the CPU offers.
    pub fn emulate(home: &Path) -> Result<Self> {
        let (state, images) = (inside::STATE.into(), inside::IMAGES.into());
        let home = path::absolute(home)?;
        Ok(Self {
            state,
            images,
            tenancy: Tenancy::local(home.clone()),
            emulated: Some(Client::new(home)),
        })
    }

    /// The same place, with the VMs and the images of a tenant, which no other sees.
    pub fn for_tenant(self, name: &str) -> Self {
        Self {
            state: tenant_folder(&self.state, name),
            images: tenant_folder(&self.images, name),
            tenancy: Tenancy { tenant: name.into(), ..self.tenancy },
            ..self
        }
    }

    /// Has `print` called with one line for the user, whenever this starts an emulated host.
    pub fn with_notice(mut self, print: fn(&str)) -> Self {
        if let Some(client) = &mut self.emulated {
            client.notice = print;
        }
        self
    }

    pub fn tenancy(&self) -> &Tenancy {
        &self.tenancy
    }

    pub fn emulated(&self) -> bool {
        self.emulated.is_some()
    }

    /// The folder for VM state, as a spawned process sees it. It exists by the time that one starts.
    pub fn state(&self) -> &Path {
        &self.state
    }

    /// The image store, as a spawned process sees it. It may be read-only there, and a name in it
    /// must never be given to other bytes.
    pub fn images(&self) -> &Path {
        &self.images
    }

    /// False if no process was ever spawned, so that there can be no VM to ask about.
    pub fn has_state(&self) -> bool {
        self.emulated.as_ref().map_or_else(|| self.state.exists(), Client::has_state)
    }

    /// Gives the path at which the next spawned process can read `file`. `id` is a file name that
    /// changes whenever the file's bytes may.
    pub fn expose(&self, file: &Path, id: &str) -> Result<PathBuf> {
        match &self.emulated {
            Some(client) => client.expose(file, id),
            None => Ok(path::absolute(file)?),
        }
    }

    /// Lets spawned processes ask for a file or folder of the user's, through [`Outside::call`].
    pub fn grant(&self, path: &Path, writable: bool) -> Result<()> {
        self.emulated.as_ref().map_or(Ok(()), |client| client.grant(path, writable))
    }

    /// Starts this executable as `firesteel ROLE`, with the other end of the stream as descriptor 0.
    ///
    /// It gets /dev/null as 1 and 2, no other descriptor, no environment and `/` as its working
    /// folder. It outlives the caller, and should call `setsid`. [`crate::reap`] clears up after it.
    pub fn spawn(&self, role: &str) -> Result<UnixStream> {
        if let Some(client) = &self.emulated {
            return client.spawn(role);
        }
        self.create_state()?;
        native::spawn_here(role)
    }

    /// Like [`Self::spawn`], for a role that need not outlive the caller. Where VMs run on this
    /// machine, a thread plays it, which saves starting a process.
    pub fn call(&self, role: &str, play: Role) -> Result<UnixStream> {
        if let Some(client) = &self.emulated {
            return client.spawn(role);
        }
        self.create_state()?;
        Ok(start_thread(play)?)
    }

    pub fn outside(&self) -> Outside {
        Outside(self.emulated.as_ref().map(|_| inside::DOOR.into()))
    }

    fn create_state(&self) -> Result<()> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.state);
        made.with_context(|| format!("cannot create {}", self.state.display()))
    }
}

pub(crate) fn wants_emulation() -> bool {
    env::var_os(EMULATE).is_some_and(|value| value == "1") || kvm::extension().is_none()
}
