//! What a server knows of a VM beyond its record: how long it is to live, and who is using it.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use firesteel_engine::{Document, Record};
use firesteel_proto::lock;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};
use utoipa::ToSchema;

use crate::births::Birth;
use crate::{Process, seconds_now};

/// In each, zero is never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Lifetime {
    /// So long after its last use, it is removed with its disk.
    pub ttl_seconds: u32,
    /// So long after its last use, it sleeps until the next.
    pub idle_seconds: u32,
    /// So long from now, it is removed even if it is in use.
    pub remove_in_seconds: u32,
    /// So long from now it is put to sleep, once, even if it is in use.
    pub sleep_in_seconds: u32,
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
    /// When its deadlines were set, in seconds since the Unix epoch.
    #[serde(default)]
    since: u64,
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
    /// Whether this server is sending it to another.
    pub is_leaving: AtomicBool,
    /// With the time at which it was known to be true.
    pub(crate) record: Mutex<(Record, Instant)>,
    pub(crate) note: Mutex<Note>,
    pub(crate) processes: Mutex<BTreeMap<u64, Arc<Process>>>,
    /// Its users share this. Putting it to sleep, or removing it, for being idle takes it alone.
    pub(crate) gate: Arc<RwLock<()>>,
    pub(crate) failed_to_sleep: Mutex<Option<Instant>>,
    used: Mutex<Instant>,
    /// Held while a session for code is looked for, and started.
    pub(crate) starting_session: Mutex<()>,
    /// On a transient platform, what keeps it from being swept away.
    pub(crate) birth: OnceLock<Arc<Birth>>,
}

/// While this lives, the sandbox is not idle.
pub struct Use {
    pub sandbox: Arc<Sandbox>,
    _gate: OwnedRwLockReadGuard<()>,
}

impl Note {
    pub fn new(lifetime: Lifetime, replay: Option<Replay>) -> Self {
        let has_deadline = lifetime.remove_in_seconds > 0 || lifetime.sleep_in_seconds > 0;
        Self { lifetime, replay, since: if has_deadline { seconds_now() } else { 0 } }
    }

    /// Whether more than so many seconds have passed since it was made. Zero is never.
    pub fn is_past(&self, seconds: u32) -> bool {
        seconds > 0 && seconds_now() > self.since + u64::from(seconds)
    }
}

impl Sandbox {
    pub(crate) fn new(record: Record, note: Note) -> Self {
        let now = Instant::now();
        Self {
            id: record.id.to_string(),
            name: record.name().into(),
            handle: record.handle(),
            is_leaving: false.into(),
            record: (record, now).into(),
            note: note.into(),
            processes: Mutex::default(),
            gate: Arc::default(),
            failed_to_sleep: Mutex::default(),
            used: now.into(),
            starting_session: Mutex::default(),
            birth: OnceLock::new(),
        }
    }

    /// As of its last change by this server, or of the last census.
    pub fn record<T>(&self, look: impl FnOnce(&Record) -> T) -> T {
        look(&lock(&self.record).0)
    }

    /// With its deadlines as of now.
    pub fn lifetime(&self) -> Lifetime {
        let &Note { lifetime, since, .. } = &*lock(&self.note);
        let passed = seconds_now().saturating_sub(since).try_into().unwrap_or(u32::MAX);
        let [remove_in_seconds, sleep_in_seconds] =
            [lifetime.remove_in_seconds, lifetime.sleep_in_seconds]
                .map(|it| it.saturating_sub(passed).max(it.min(1)));
        Lifetime { remove_in_seconds, sleep_in_seconds, ..lifetime }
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
