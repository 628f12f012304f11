//! Templates, pools and sandboxes, and the tenants whose they are.
//!
//! A sandbox is a VM like any other. Each tenant has a state folder and an image store to itself, so no
//! name or id can lead from one to another.

mod admission;
mod births;
mod caller;
mod census;
mod code;
mod creation;
mod drawer;
mod events;
mod failover;
mod grant;
mod pools;
mod previews;
mod processes;
mod sandbox;
mod space;
mod templates;
mod tenant;
mod tokens;
mod travel;
mod warm;
mod wishes;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use firesteel_engine::Engine;
use firesteel_host::{Host, LOCAL_TENANT, tenant_folder};
use firesteel_image::Reference;
use firesteel_net::port::Ports;
use firesteel_proto::{ByteSize, lock};

use crate::admission::Admission;
pub use crate::births::was_born;
pub use crate::caller::Caller;
pub use crate::code::{
    Cell, Code, CodeError, CodeEvent, CodeResult, CodeSession, Language, timeout,
};
pub use crate::creation::Newborn;
pub use crate::drawer::create as create_folder;
pub use crate::events::{Event, Events};
pub use crate::failover::checkpoint_interval;
pub use crate::grant::{Folder, Grant, Scope};
pub use crate::pools::{Pool, PoolStatus};
pub use crate::previews::{Preview, Signer};
pub use crate::processes::{Outcome, Piece, Process, Reader};
pub use crate::sandbox::{Lifetime, Replay, Sandbox, Use};
pub use crate::space::Space;
pub use crate::templates::{Definition, Template};
pub use crate::tenant::Tenant;
pub use crate::tokens::{Keyring, TOKEN_PREFIX, Token, Tokens};
pub use crate::wishes::{Change, DiskMount, Forking, Network, NewSandbox, SandboxVolume, mib};

const CENSUS: Duration = Duration::from_secs(1);
const POOLS: Duration = Duration::from_millis(100);

/// Those of mail, and then those that mining pools use most.
pub const CLOSED_PORTS: [u16; 13] =
    [25, 465, 587, 2525, 3333, 4444, 5555, 7777, 9999, 14433, 14444, 45560, 45700];

/// What the operator has chosen for all tenants.
pub struct Settings {
    pub closed_ports: Vec<Ports>,
    /// Those of the operator's images that every tenant may have.
    pub public_images: Vec<Reference>,
    /// No VM is started that would leave less than these.
    pub keep_memory: ByteSize,
    pub keep_disk: ByteSize,
    /// How many VMs may be starting for pools at once.
    pub pool_starts: usize,
    /// Told of trouble that no caller is waiting to hear of.
    pub complain: fn(&anyhow::Error),
}

impl Settings {
    pub const KEEP_MEMORY: ByteSize = ByteSize::mib(256);
    pub const KEEP_DISK: ByteSize = ByteSize::gib(1);
}

pub struct Platform {
    home: PathBuf,
    host: Host,
    settings: Settings,
    admission: Admission,
    tenants: Mutex<BTreeMap<String, Arc<Tenant>>>,
    pub tokens: Tokens,
    pub signer: Signer,
    is_stopping: AtomicBool,
    /// The lock that makes it the home's one server. Without it, it is transient.
    only: Option<File>,
}

/// Where all that is not a VM or an image is kept.
pub fn folder(home: &Path) -> PathBuf {
    home.join("platform")
}

fn seconds_now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Platform {
    fn new(home: &Path, host: Host, settings: Settings, is_server: bool) -> Result<&'static Self> {
        let folder = folder(home);
        drawer::create(&folder)?;
        let only = is_server.then(|| File::open(&folder)).transpose()?;
        ensure!(
            only.iter().all(|it| it.try_lock().is_ok()),
            "another server is serving {}",
            home.display()
        );
        Ok(Box::leak(Box::new(Self {
            admission: Admission::new(Engine::new(host.clone()), home),
            tokens: Tokens::of(home),
            signer: Signer::open(&folder)?,
            home: home.into(),
            tenants: Mutex::default(),
            is_stopping: false.into(),
            only,
            host,
            settings,
        })))
    }

    /// One that can run beside a server. It has no pools, and knows only the sandboxes that it has made.
    /// Once this process has ended, those count as abandoned.
    pub fn transient(home: &Path, host: Host, settings: Settings) -> Result<&'static Self> {
        let platform = Self::new(home, host, settings, false)?;
        platform.every(CENSUS, |_, tenant| {
            firesteel_host::reap();
            tenant.enforce_lifetimes()
        });
        Ok(platform)
    }

    /// Takes up what an earlier server has left. Threads then look after lifetimes and pools.
    pub fn start(home: &Path, host: Host, settings: Settings) -> Result<&'static Self> {
        let platform = Self::new(home, host, settings, true)?;
        platform.find_tenants()?;
        platform.every(CENSUS, |platform, tenant| {
            if tenant.name == LOCAL_TENANT {
                firesteel_host::reap();
                // A command may have given a pool to a tenant that no caller has used.
                platform.find_tenants()?;
            }
            if tenant.is_census_due()? {
                tenant.refresh()?;
            }
            tenant.enforce_lifetimes().inspect(|()| tenant.probe_pools())
        });
        platform.every(POOLS, |platform, tenant| {
            tenant.space.births.sync().and(tenant.tend_pools(platform))
        });
        Ok(platform)
    }

    /// Removes the VMs that are waiting in pools. Sandboxes run on.
    pub fn stop(&self) -> Result<()> {
        self.is_stopping.store(true, SeqCst);
        while self.admission.pool_starts.load(SeqCst) > 0 {
            thread::sleep(POOLS);
        }
        self.tenants().iter().try_for_each(|tenant| {
            lock(&tenant.stocks).clear();
            tenant.refresh().and(tenant.space.births.sync())
        })
    }

    fn find_tenants(&self) -> Result<()> {
        let others = drawer::names(&tenant_folder(&folder(&self.home), ""))?;
        others
            .iter()
            .map(|it| &**it)
            .chain([LOCAL_TENANT])
            .try_for_each(|name| self.tenant(name).map(drop))
    }

    fn every(&'static self, pause: Duration, work: fn(&'static Self, &Arc<Tenant>) -> Result<()>) {
        thread::spawn(move || {
            loop {
                thread::sleep(pause);
                self.tenants()
                    .iter()
                    .filter_map(|tenant| work(self, tenant).err())
                    .for_each(|error| (self.settings.complain)(&error));
            }
        });
    }

    pub fn tenants(&self) -> Vec<Arc<Tenant>> {
        lock(&self.tenants).values().cloned().collect()
    }

    /// Those that have been used answer at once.
    pub fn known_tenant(&self, name: &str) -> Option<Arc<Tenant>> {
        lock(&self.tenants).get(name).cloned()
    }

    pub fn tenant(&self, name: &str) -> Result<Arc<Tenant>> {
        if let Some(known) = self.known_tenant(name) {
            return Ok(known);
        }
        let tenant = Tenant::new(&self.home, self.host.clone(), name, self.only.is_none())?;
        // If this fails, each later census says why. The other tenants are served meanwhile.
        let _ = self.only.is_some().then(|| tenant.refresh());
        Ok(lock(&self.tenants).entry(name.into()).or_insert(tenant.into()).clone())
    }
}
