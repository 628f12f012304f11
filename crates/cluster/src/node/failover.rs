//! Sandboxes that another node could wake from the store, and the rules that leave one live copy of each.
//!
//! A node lets a VM with failover run for one more period only right after a conditional write to the store,
//! which changes the VM's *turn*. A rescuer takes the VM by a write on the condition that the turn is the one
//! that it read more than a period before. So one of the two writes fails, and no clocks are compared. The
//! node's Lease plays no part in that: without it, the node only stops writing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use firesteel_engine::{Record, Status};
use firesteel_platform::{Sandbox, Tenant, checkpoint_interval};
use firesteel_proto::lock;
use firesteel_server::complain;
use firesteel_server::extension::{Answer, ApiError, Code, blocking, say};

use super::Node;
use crate::peers::{Holding, Whose};

const TICK: Duration = Duration::from_millis(500);
/// Between two looks at whether a sleeping VM has been woken elsewhere, unless the Lease has lapsed.
const BETWEEN_LOOKS: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Renew,
    Checkpoint,
    Look,
    Rescue,
}

/// By tenant and id.
type Key = (String, String);

#[derive(Default)]
pub struct Wards {
    /// When each job that has last succeeded began.
    done: Mutex<BTreeMap<(Key, Job), Instant>>,
    /// Those that are under way, or resting after a failure.
    busy: Mutex<BTreeSet<(Key, Job)>>,
}

/// A job is busy for as long as this lives.
struct Claim<'a>(&'a Wards, (Key, Job));

impl<'a> Claim<'a> {
    fn of(wards: &'a Wards, job: (Key, Job)) -> Option<Self> {
        let is_free = lock(&wards.busy).insert(job.clone());
        is_free.then(|| Self(wards, job))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        lock(&self.0.busy).remove(&self.1);
    }
}

pub fn can_be_rescued(vm: &Record) -> bool {
    checkpoint_interval(vm).is_some() || vm.remarks.is_stowed
}

fn key(tenant: &Tenant, sandbox: &Sandbox) -> Key {
    (tenant.name.clone(), sandbox.id.clone())
}

impl Node {
    fn last(&self, tenant: &Tenant, sandbox: &Sandbox, job: Job) -> Option<Instant> {
        lock(&self.wards.done).get(&(key(tenant, sandbox), job)).copied()
    }

    fn note(&self, tenant: &Tenant, sandbox: &Sandbox, job: Job, began: Instant) {
        lock(&self.wards.done).insert((key(tenant, sandbox), job), began);
    }

    /// On a thread of its own, unless it is under way.
    fn begin(&'static self, job: (Key, Job), work: impl FnOnce() -> Result<()> + Send + 'static) {
        if let Some(claim) = Claim::of(&self.wards, job) {
            thread::spawn(move || {
                if let Err(error) = work() {
                    let ((tenant, id), _) = &claim.1;
                    complain(&error.context(format!("for {id} of {tenant}")));
                    thread::sleep(self.beat() / 4);
                }
                drop(claim);
            });
        }
    }

    pub(super) fn keep_wards(&'static self) {
        self.every(TICK, move || {
            let (tenure, mut present) = (self.tenure(), BTreeSet::new());
            for tenant in self.platform().tenants() {
                for sandbox in tenant.sandboxes().into_iter().filter(|it| it.record(can_be_rescued))
                {
                    present.insert(key(&tenant, &sandbox));
                    tenure.inspect(|&since| self.tend(&tenant, &sandbox, since));
                }
            }
            lock(&self.wards.done)
                .retain(|(key, _), time| present.contains(key) || time.elapsed() < TICK);
            Ok(())
        });
    }

    fn tend(&'static self, tenant: &Arc<Tenant>, sandbox: &Arc<Sandbox>, tenure: Instant) {
        let each = |job, pause, work: fn(&Self, &Tenant, &Sandbox) -> Result<()>| {
            if self.last(tenant, sandbox, job).is_none_or(|it| it < tenure || it.elapsed() > pause)
            {
                let (tenant, sandbox) = (tenant.clone(), sandbox.clone());
                self.begin((key(&tenant, &sandbox), job), move || work(self, &tenant, &sandbox));
            }
        };
        let (is_stowed, interval) =
            sandbox.record(|it| (it.remarks.is_stowed, checkpoint_interval(it)));
        let Some(interval) = interval.filter(|_| !is_stowed) else {
            return each(Job::Look, BETWEEN_LOOKS, Self::look);
        };
        each(Job::Renew, self.beat(), Self::renew_ward);
        if sandbox.record(|it| it.status == Status::Running) && self.is_confirmed(tenant, sandbox) {
            each(Job::Checkpoint, interval, Self::checkpoint);
        }
    }

    fn is_confirmed(&self, tenant: &Tenant, sandbox: &Sandbox) -> bool {
        self.last(tenant, sandbox, Job::Renew).is_some_and(|it| it.elapsed() < self.config.lease)
    }

    /// Drops a copy that is out of date.
    fn yield_up(&self, tenant: &Tenant, sandbox: &Sandbox) -> Result<()> {
        let is_stored = tenant.own_engine().find_stowed(&sandbox.id)?.is_some();
        ensure!(
            is_stored || self.witness.is_there()?,
            "the store does not have it, and is not the one that this node has used; it is kept"
        );
        say(
            "info",
            &format!("{} of {} has been taken over by another node", sandbox.id, tenant.name),
        );
        tenant.yield_up(sandbox)
    }

    fn renew_ward(&self, tenant: &Tenant, sandbox: &Sandbox) -> Result<()> {
        let (began, engine) = (Instant::now(), tenant.own_engine());
        if !engine.renew(&sandbox.handle, self.config.lease)? {
            return self.yield_up(tenant, sandbox);
        }
        self.note(tenant, sandbox, Job::Renew, began);
        Ok(())
    }

    fn checkpoint(&self, tenant: &Tenant, sandbox: &Sandbox) -> Result<()> {
        let record = sandbox.record(Record::clone);
        tenant.own_space().stow(&record).context("cannot save it to the store")?;
        // From its end, so that a slow store leaves the VM time to run.
        self.note(tenant, sandbox, Job::Checkpoint, Instant::now());
        tenant.look_at(sandbox)
    }

    /// It has its lease before it is first stored, and so can be rescued from then on.
    pub(super) fn adopt(&self, tenant: &Tenant, sandbox: &Sandbox) -> Result<()> {
        let lapsed = Code::NoCapacity.saying("failover needs a node that has its Lease");
        ensure!(self.tenure().is_some(), lapsed);
        let _claim = Claim::of(&self.wards, (key(tenant, sandbox), Job::Checkpoint));
        self.renew_ward(tenant, sandbox).and_then(|()| self.checkpoint(tenant, sandbox))?;
        self.news.notify_one();
        Ok(())
    }

    /// Brings a copy that is in the store up to date, or drops it if another node has the VM.
    fn look(&self, tenant: &Tenant, sandbox: &Sandbox) -> Result<()> {
        let began = Instant::now();
        match tenant.recall(&sandbox.id).map_err(ApiError::from) {
            Ok(_) => self.note(tenant, sandbox, Job::Look, began),
            Err(ApiError { code: Code::WrongState | Code::NotFound, .. }) => {
                self.yield_up(tenant, sandbox)?
            }
            Err(error) => bail!(error),
        }
        Ok(())
    }

    pub(super) async fn holds(&'static self, wanted: Whose) -> Answer<Holding> {
        let Some(tenant) = self.platform().known_tenant(&wanted.tenant) else {
            return Ok(Holding::No);
        };
        let Some(sandbox) = tenant.known(&wanted.name) else { return Ok(Holding::No) };
        let is_stowed = sandbox.record(|it| it.remarks.is_stowed);
        if !sandbox.record(can_be_rescued) || !is_stowed && self.is_confirmed(&tenant, &sandbox) {
            return Ok(Holding::Yes);
        }
        blocking(move || {
            let is_sure = if is_stowed {
                // If the store cannot say, a wake is still fenced.
                self.look(&tenant, &sandbox).unwrap_or_else(|error| complain(&error));
                true
            } else {
                self.tenure().is_some() && self.renew_ward(&tenant, &sandbox).is_ok()
            };
            Ok(match tenant.known(&sandbox.id) {
                None => Holding::No,
                Some(_) if is_sure => Holding::Yes,
                Some(_) => Holding::Pending,
            })
        })
        .await
    }

    pub(super) fn rescue(&'static self, wanted: &Whose) -> Result<Holding> {
        let (tenant, id) = (self.platform().tenant(&wanted.tenant)?, wanted.name.clone());
        let is_id = id.len() == 12 && id.bytes().all(|it| it.is_ascii_hexdigit());
        let stowed = is_id.then(|| tenant.own_engine().find_stowed(&id)).transpose()?.flatten();
        let (Some(stowed), read) = (stowed, Instant::now()) else { return Ok(Holding::No) };
        if stowed.is_free {
            return tenant.recall(&id).map(|_| Holding::Yes);
        }
        if stowed.is_leased && self.tenure().is_some() {
            self.begin(((tenant.name.clone(), id.clone()), Job::Rescue), move || {
                thread::sleep(self.config.lease * 3 / 2);
                // After an outage, the holder gets its whole time to come back.
                if self.tenure().is_some_and(|since| since < read)
                    && tenant.own_engine().revoke(&id, &stowed.turn)?
                {
                    say("info", &format!("taking over {id} of {}", tenant.name));
                    let sandbox = tenant.recall(&id)?;
                    tenant
                        .own_engine()
                        .wake(&sandbox.handle)
                        .and_then(|()| tenant.look_at(&sandbox))?;
                    self.news.notify_one();
                }
                Ok(())
            });
        }
        Ok(Holding::Pending)
    }
}
