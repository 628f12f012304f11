//! A tenant's sandboxes, kept in step with its VMs, whoever changes those.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::Result;
use firesteel_engine::{Record, Status};
use firesteel_proto::agent::FailureKind::Missing;
use firesteel_proto::lock;

use crate::births::mark_of;
use crate::sandbox::Note;
use crate::{Lifetime, Replay, Sandbox, Tenant};

/// For a tenant whose events nobody is following.
const BETWEEN: Duration = Duration::from_secs(10);
/// To put a guest to sleep that has not let that happen.
const BETWEEN_TRIES: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Census {
    by_id: BTreeMap<String, Arc<Sandbox>>,
    ids: BTreeMap<String, String>,
    /// Those that a listing which is under way may still have.
    gone: BTreeSet<String>,
    taken: Option<Instant>,
}

impl Tenant {
    pub fn sandboxes(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.census).by_id.values().cloned().collect()
    }

    pub(crate) fn count(&self) -> usize {
        lock(&self.census).by_id.len()
    }

    /// By its whole id or its name, as of the last census.
    pub fn known(&self, wanted: &str) -> Option<Arc<Sandbox>> {
        let census = lock(&self.census);
        census.by_id.get(wanted).or_else(|| census.by_id.get(census.ids.get(wanted)?)).cloned()
    }

    pub fn find(&self, wanted: &str) -> Result<Arc<Sandbox>> {
        // A command may have given its name to another.
        if self.known(wanted).is_none_or(|it| self.look_at(&it).is_err()) {
            self.refresh()?;
        }
        self.known(wanted)
            .ok_or_else(|| Missing.saying(format_args!("there is no sandbox {wanted:.80}")).into())
    }

    /// The sandbox that was made with this key, and the hash of its request.
    pub fn replayed(&self, key: &str) -> Option<(Arc<Sandbox>, Replay)> {
        let with_key = |it: &Arc<Sandbox>| {
            lock(&it.note)
                .replay
                .as_ref()
                .filter(|own| own.key == key)
                .map(|own| (it.clone(), own.clone()))
        };
        lock(&self.census).by_id.values().find_map(with_key)
    }

    pub(crate) fn enrol(&self, census: &mut Census, record: Record, note: Note) -> Arc<Sandbox> {
        self.events.add(record.status.name(), record.id.as_str(), record.name());
        let sandbox = Arc::new(Sandbox::new(record, note));
        census.ids.insert(sandbox.name.clone(), sandbox.id.clone());
        census.by_id.insert(sandbox.id.clone(), sandbox.clone());
        sandbox
    }

    fn strike(&self, census: &mut Census, sandbox: &Sandbox, why: &'static str) {
        if census.by_id.remove(&sandbox.id).is_some() {
            if census.ids.get(&sandbox.name) == Some(&sandbox.id) {
                census.ids.remove(&sandbox.name);
            }
            census.gone.insert(sandbox.id.clone());
            self.events.add(why, &sandbox.id, &sandbox.name);
        }
    }

    fn update(&self, sandbox: &Sandbox, record: Record, time: Instant) {
        let mut own = lock(&sandbox.record);
        if own.1 <= time {
            if own.0.status != record.status {
                self.events.add(record.status.name(), &sandbox.id, &sandbox.name);
                // A command has woken it, or started it.
                if record.status == Status::Running {
                    sandbox.touch();
                }
            }
            *own = (record, time);
        }
    }

    /// Reads its record again.
    pub fn look_at(&self, sandbox: &Sandbox) -> Result<()> {
        let time = Instant::now();
        self.space.engine.record(&sandbox.handle).map(|record| self.update(sandbox, record, time))
    }

    pub fn remove(&self, sandbox: &Sandbox) -> Result<()> {
        self.remove_as(sandbox, "removed")
    }

    /// Removes this host's copy of one that another host has.
    pub fn yield_up(&self, sandbox: &Sandbox) -> Result<()> {
        self.remove_as(sandbox, "moved")
    }

    fn remove_as(&self, sandbox: &Sandbox, why: &'static str) -> Result<()> {
        self.space.engine.discard(&sandbox.handle)?;
        self.strike(&mut lock(&self.census), sandbox, why);
        Ok(())
    }

    pub fn set_lifetime(&self, sandbox: &Sandbox, lifetime: Lifetime) -> Result<()> {
        let note = Note::new(lifetime, lock(&sandbox.note).replay.clone());
        self.space.notes.put(&sandbox.id, &note).map(|()| *lock(&sandbox.note) = note)
    }

    pub(crate) fn is_census_due(&self) -> Result<bool> {
        let census = lock(&self.census);
        let is_old = census.taken.is_none_or(|time| {
            time.elapsed() > BETWEEN && !(census.by_id.is_empty() && census.gone.is_empty())
        });
        drop(census);
        Ok(is_old || self.events.is_followed() || self.space.births.has_abandoned()?)
    }

    /// Takes in what has changed without this server, and clears up what has been abandoned.
    pub fn refresh(&self) -> Result<()> {
        let (_turn, births, engine) =
            (lock(&self.counting), &self.space.births, &self.space.engine);
        {
            let mut census = lock(&self.census);
            (census.gone, census.taken) = (BTreeSet::new(), Some(Instant::now()));
        }
        // A note is written after its VM has been made, so one of these that has no VM never will.
        let (began, notes, mut unborn) =
            (Instant::now(), self.space.notes.names()?, births.marks()?);
        let vms = engine.list()?;
        unborn.extend(births.marks()?);
        let ids = BTreeSet::from_iter(vms.iter().map(|vm| vm.id.as_str()));
        {
            let mut census = lock(&self.census);
            let is_gone = |it: &&Arc<Sandbox>| !ids.contains(&*it.id) && lock(&it.record).1 < began;
            for sandbox in Vec::from_iter(census.by_id.values().filter(is_gone).cloned()) {
                let was_leaving = sandbox.is_leaving.load(SeqCst)
                    || sandbox.record(|it| it.remarks.moving_to.is_some());
                self.strike(&mut census, &sandbox, if was_leaving { "moved" } else { "removed" });
            }
            for vm in &vms {
                let (id, is_unborn) =
                    (vm.id.as_str(), mark_of(vm).is_some_and(|it| unborn.contains(it)));
                match census.by_id.get(id) {
                    Some(known) => self.update(known, vm.clone(), began),
                    None if is_unborn || self.is_transient || census.gone.contains(id) => {}
                    None => drop(self.enrol(
                        &mut census,
                        vm.clone(),
                        self.space.note_of(vm).unwrap_or_default(),
                    )),
                }
            }
        }
        notes
            .iter()
            .filter(|id| !ids.contains(id.as_str()))
            .try_for_each(|id| self.space.notes.remove(id).map(drop))?;
        births.sweep(engine, &vms)
    }

    pub(crate) fn enforce_lifetimes(&self) -> Result<()> {
        let enforce = |sandbox: &Arc<Sandbox>| {
            let (alone, note) = (sandbox.gate.try_write(), lock(&sandbox.note).clone());
            let is_due =
                |deadline, idle| note.is_past(deadline) || alone.is_ok() && sandbox.has_idled(idle);
            let lifetime = note.lifetime;
            if is_due(lifetime.remove_in_seconds, lifetime.ttl_seconds) {
                return self.remove_as(sandbox, "expired");
            }
            let mut failed = lock(&sandbox.failed_to_sleep);
            if is_due(lifetime.sleep_in_seconds, lifetime.idle_seconds)
                && sandbox.record(|it| it.status == Status::Running)
                && failed.is_none_or(|time| time.elapsed() > BETWEEN_TRIES)
            {
                self.space
                    .engine
                    .sleep(&sandbox.handle)
                    .inspect_err(|_| *failed = Some(Instant::now()))?;
                self.look_at(sandbox)?;
            }
            if is_due(lifetime.sleep_in_seconds, 0)
                && sandbox.record(|it| it.status == Status::Asleep)
            {
                self.set_lifetime(sandbox, Lifetime { sleep_in_seconds: 0, ..sandbox.lifetime() })?;
            }
            Ok(())
        };
        Vec::from_iter(self.sandboxes().iter().map(enforce)).into_iter().collect()
    }
}
