//! Sending sandboxes to other servers and to the store, and finishing what a failure has left open.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use firesteel_engine::{Destination, Engine, Status};
use firesteel_platform::{Platform, Sandbox, Tenant};
use firesteel_proto::{ByteSize, lock};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Client;

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
const BETWEEN_PRUNES: Duration = Duration::from_secs(24 * 3600);

/// The ids of those that this server is sending now, and will settle itself.
static UNDER_WAY: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Moved {
    /// How many bytes of RAM and disks were sent.
    pub sent: u64,
}

pub fn destination(url: &str, token: Option<String>) -> Result<Destination> {
    let engine = Arc::new(Client::new(url, token.clone())?).engine();
    Ok(Destination { engine, url: url.into(), token })
}

/// `token` is one for the other server, with the scope `manage`.
pub fn migrate(tenant: &Tenant, vm: &str, url: &str, token: &str) -> Result<Moved> {
    let (sandbox, to) = (tenant.find(vm)?, destination(url, Some(token.into()))?);
    let is_first = lock(&UNDER_WAY).insert(sandbox.id.clone());
    sandbox.is_leaving.store(true, SeqCst);
    let moved = tenant.own_space().migrate(&sandbox.handle, &to);
    lock(&UNDER_WAY).retain(|id| !is_first || *id != sandbox.id);
    let seen = tenant.refresh();
    sandbox.is_leaving.store(moved.is_ok(), SeqCst);
    moved.and_then(|ByteSize(sent)| seen.map(|()| Moved { sent }))
}

/// Asks the server that a VM was going to. Says whether it has moved, if that was unknown.
pub fn settle(engine: &Engine, vm: &str) -> Result<Option<bool>> {
    let Some(departure) = engine.departure(vm)? else { return Ok(None) };
    engine.settle(vm, &destination(&departure.url, departure.token)?.engine)
}

pub(crate) fn look_after(platform: &'static Platform) {
    for_each_sandbox(platform, |tenant, sandbox| {
        let is_open = sandbox.record(|it| it.remarks.moving_to.is_some());
        if is_open && !lock(&UNDER_WAY).contains(&sandbox.id) {
            settle(tenant.own_engine(), &sandbox.handle).and_then(|_| tenant.refresh())?;
        }
        Ok(())
    });
    for_each_sandbox(platform, |tenant, sandbox| {
        if sandbox.record(|it| it.status != Status::Asleep || it.remarks.is_stowed) {
            return Ok(());
        }
        tenant.stow_if_asleep(sandbox).with_context(|| format!("cannot store {}", sandbox.name))
    });
    thread::spawn(move || {
        loop {
            thread::sleep(BETWEEN_PRUNES);
            for engine in platform.tenants().iter().map(|it| it.own_engine()) {
                let prune = || engine.has_store()?.then(|| engine.prune_store(None)).transpose();
                prune().err().iter().for_each(crate::complain);
            }
        }
    });
}

/// Each job has a thread, since either can wait long for the network.
fn for_each_sandbox(platform: &'static Platform, work: fn(&Tenant, &Sandbox) -> Result<()>) {
    thread::spawn(move || {
        loop {
            let mut pause = BETWEEN_LOOKS;
            for tenant in platform.tenants() {
                for error in tenant.sandboxes().iter().filter_map(|it| work(&tenant, it).err()) {
                    crate::complain(&error);
                    pause = AFTER_FAILURE;
                }
            }
            thread::sleep(pause);
        }
    });
}
