//! What a server knows of a VM beyond its record: how long it is to live, and who is using it.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use firesteel_engine::{Document, Record};
use firesteel_proto::lock;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};
use utoipa::ToSchema;

use crate::Process;

/// Both count from the end of its last use. Zero is never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Lifetime {
    /// It is then removed, with its disk.
    pub ttl_seconds: u32,
    /// It then sleeps, until its next use.
    pub idle_seconds: u32,
}

/// The hashes of an idempotency key, and of the request that came with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replay {
    pub key: String,
    pub request: String,
}

/// It is stored under the VM's id.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub lifetime: Lifetime,
    pub replay: Option<Replay>,
}

impl Document for Note {
    const FILE: &str = "sandboxes";
    const FORMAT: u32 = 1;
}

pub struct Sandbox {
    pub id: String,
    pub name: String,
    /// For the engine.
    pub handle: String,
    /// With the time at which it was known to be true.
    pub(crate) record: Mutex<(Record, Instant)>,
    pub(crate) note: Mutex<Note>,
    pub(crate) processes: Mutex<BTreeMap<u64, Arc<Process>>>,
    /// Its users share this. Putting it to sleep, or removing it, for being idle takes it alone.
    pub(crate) gate: Arc<RwLock<()>>,
    pub(crate) failed_to_sleep: Mutex<Option<Instant>>,
    used: Mutex<Instant>,
}

/// While this lives, the sandbox is not idle.
pub struct Use {
    pub sandbox: Arc<Sandbox>,
    _gate: OwnedRwLockReadGuard<()>,
}

impl Sandbox {
    pub(crate) fn new(record: Record, note: Note) -> Self {
        let now = Instant::now();
        Self {
            id: record.id.to_string(),
            name: record.name().into(),
            handle: record.handle(),
            record: (record, now).into(),
            note: note.into(),
            processes: Mutex::default(),
            gate: Arc::default(),
            failed_to_sleep: Mutex::default(),
            used: now.into(),
        }
    }

    /// As of its last change by this server, or of the last census.
    pub fn record<T>(&self, look: impl FnOnce(&Record) -> T) -> T {
        look(&lock(&self.record).0)
    }

    pub fn lifetime(&self) -> Lifetime {
        lock(&self.note).lifetime
    }

    pub(crate) fn touch(&self) {
        *lock(&self.used) = Instant::now();
    }

    pub(crate) fn has_idled(&self, seconds: u32) -> bool {
        seconds > 0 && lock(&self.used).elapsed() >= Duration::from_secs(seconds.into())
    }

    /// Waits, if it is just being put to sleep.
    pub async fn enter(self: Arc<Self>) -> Use {
        Use { _gate: self.gate.clone().read_owned().await, sandbox: self }
    }
}

impl Deref for Use {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        self.touch();
    }
}
