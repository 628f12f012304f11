//! The sandboxes and snapshots of one agent. It can reach no others.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use firesteel_engine::{Engine, random_hex};
use firesteel_platform::{Caller, Forking, Lifetime, NewSandbox, Sandbox, Space, Use};
use firesteel_proto::lock;

use super::Limits;
use crate::App;
use crate::api::{copies, sandboxes};
use crate::error::{Answer, Code};
use crate::extract::awake;
use crate::seats::blocking;

const LABEL: &str = "mcp";
const SNAPSHOTS_FOR_EACH: usize = 4;

#[derive(Clone)]
pub struct Owner {
    pub(super) app: &'static App,
    pub caller: Caller,
    pub name: String,
    /// The address for its previews.
    pub called: Option<String>,
    pub limits: Limits,
}

/// How many sandboxes each owner has on their way.
#[derive(Default)]
pub struct Places(Mutex<HashMap<String, usize>>);

struct Place<'a>(&'a Owner, usize);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        lock(&self.0.app.places.0).entry(self.0.name.clone()).and_modify(|count| *count -= self.1);
    }
}

fn prefix(owner: &str) -> String {
    format!("mcp-{owner}-")
}

fn snapshots(engine: &Engine, owner: &str) -> Result<Vec<String>> {
    Ok(engine
        .snapshots()?
        .into_iter()
        .map(|it| it.name)
        .filter(|it| it.starts_with(&prefix(owner)))
        .collect())
}

/// Removes all that an agent has left.
pub fn clear(space: &Space, owner: &str) -> Result<()> {
    let (engine, mut vms) = (&space.engine, space.engine.list()?);
    vms.retain(|vm| {
        vm.spec.labels.get(LABEL).is_some_and(|it| it == owner) && firesteel_platform::was_born(vm)
    });
    let mut outcomes = Vec::from_iter(vms.iter().map(|vm| engine.remove(&vm.handle(), true)));
    outcomes.extend(snapshots(engine, owner)?.iter().map(|name| engine.remove_snapshot(name)));
    outcomes.into_iter().chain([space.sweep()]).collect()
}

impl Owner {
    fn owns(&self, sandbox: &Sandbox) -> bool {
        sandbox.record(|it| it.spec.labels.get(LABEL) == Some(&self.name))
    }

    pub fn sandboxes(&self) -> Vec<Arc<Sandbox>> {
        self.caller.tenant.sandboxes().into_iter().filter(|it| self.owns(it)).collect()
    }

    pub async fn snapshots(&self) -> Answer<Vec<String>> {
        let (engine, name) = (self.caller.engine(), self.name.clone());
        blocking(move || snapshots(&engine, &name)).await
    }

    pub fn has_snapshot(&self, name: &str) -> bool {
        name.starts_with(&prefix(&self.name))
    }

    pub fn find(&self, id: &str) -> Answer<Arc<Sandbox>> {
        let missing = || {
            Code::NotFound.saying(format_args!("there is no sandbox {id:.80}; it may have run out of time, and `list` shows those that are left"))
        };
        self.caller.tenant.known(id).filter(|it| self.owns(it)).ok_or_else(missing)
    }

    pub async fn enter(&self, id: &str) -> Answer<Use> {
        awake(self.caller.clone(), self.find(id)?.enter().await).await
    }

    fn reserve(&self, count: usize) -> Answer<Place<'_>> {
        let (mut places, most) = (lock(&self.app.places.0), self.limits.sandboxes);
        let coming = places.entry(self.name.clone()).or_default();
        if count > most.saturating_sub(*coming + self.sandboxes().len()) {
            return Err(Code::QuotaExceeded.saying(format_args!(
                "there can be at most {most} sandboxes at once; `delete` some"
            )));
        }
        *coming += count;
        Ok(Place(self, count))
    }

    fn marks(&self) -> (BTreeMap<String, String>, Lifetime) {
        let remove_in_seconds = self.limits.sandbox_time.as_secs().clamp(1, u32::MAX.into()) as u32;
        (
            [(LABEL.into(), self.name.clone())].into(),
            Lifetime { remove_in_seconds, ..Lifetime::default() },
        )
    }

    /// `source` is one of its snapshots, a template or an image.
    pub async fn start(
        &self,
        source: Option<String>,
        memory_mib: Option<u32>,
    ) -> Answer<Arc<Sandbox>> {
        let (_place, (labels, lifetime)) = (self.reserve(1)?, self.marks());
        let (source, mut wish) = (
            source.unwrap_or(self.limits.image.clone()),
            NewSandbox { labels, lifetime, memory_mib, ..NewSandbox::default() },
        );
        match source {
            name if self.has_snapshot(&name) => wish.snapshot = Some(name),
            name if self.caller.space().template(&name).is_ok() => wish.template = Some(name),
            name => wish.image = Some(name),
        }
        sandboxes::create(self.app, self.caller.clone(), None, wish).await
    }

    pub async fn copy(&self, id: &str, count: usize) -> Answer<Vec<Arc<Sandbox>>> {
        let (sandbox, _place, (labels, lifetime)) =
            (self.enter(id).await?, self.reserve(count)?, self.marks());
        copies::fork(
            self.app,
            self.caller.clone(),
            sandbox,
            Forking { count: Some(count), name: None, labels, lifetime },
        )
        .await
    }

    pub async fn save(&self, id: &str) -> Answer<String> {
        let (sandbox, owner, engine) =
            (self.enter(id).await?, self.name.clone(), self.caller.engine());
        let (name, most) = (
            prefix(&owner) + &random_hex(6),
            self.limits.sandboxes.saturating_mul(SNAPSHOTS_FOR_EACH),
        );
        blocking(move || {
            ensure!(
                snapshots(&engine, &owner)?.len() < most,
                "there can be at most {most} snapshots; `delete` some"
            );
            engine.create_snapshot(&sandbox.handle, &name).map(|()| name)
        })
        .await
    }
}
