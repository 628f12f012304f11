//! The node's Lease, and what it reports there.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use firesteel_platform::{Sandbox, Tenant};
use firesteel_proto::lock;
use firesteel_server::complain;

use super::{Node, failover};
use crate::kubernetes::{Kubernetes, News, Objects};
use crate::report::{Listed, Report, stock};

/// However much there is to tell, and after a failure.
const AT_LEAST: Duration = Duration::from_secs(1);
/// Listing images and volumes reads each, so it is done at only one beat in so many.
const BEATS_FOR_STOCK: u32 = 3;

#[derive(Default)]
pub struct Tenure {
    /// When the last renewal that has succeeded was sent.
    renewed: Option<Instant>,
    /// Since when there has been no lapse.
    began: Option<Instant>,
    /// The uid of its Node.
    owner: Option<String>,
}

fn stock_of(tenant: &Tenant) -> Result<Vec<u32>> {
    let (space, mark) = (tenant.own_space(), |kind, name: &str| stock(kind, &tenant.name, name));
    let images = tenant.images()?.list()?.into_iter().flat_map(|it| it.names);
    let sources =
        images.map(|it| it.to_string()).chain(space.templates()?.into_iter().map(|it| it.name));
    let volumes = space.engine.volumes()?.into_iter().map(|it| mark("volume", &it.name));
    Ok(sources.map(|name| mark("source", &name)).chain(volumes).collect())
}

fn listed(sandbox: &Sandbox) -> Listed {
    sandbox.record(|vm| Listed {
        id: sandbox.id.clone(),
        name: sandbox.name.clone(),
        created: vm.created.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis()
            as u64,
        is_stowed: failover::can_be_rescued(vm),
    })
}

impl Node {
    /// Since when it has had its Lease, if it has it now.
    pub(super) fn tenure(&self) -> Option<Instant> {
        let tenure = lock(&self.tenure);
        tenure.began.filter(|_| tenure.renewed.is_some_and(|it| it.elapsed() < self.config.lease))
    }

    pub(super) fn report(&self) -> Report {
        let mut report = lock(&self.report).clone();
        for tenant in self.platform().tenants() {
            let pools = tenant.pools().into_iter().flatten().filter(|it| it.ready > Some(0));
            report.stock.extend(pools.map(|it| stock("pool", &tenant.name, &it.template)));
            let all = Vec::from_iter(tenant.sandboxes().iter().map(|it| listed(it)));
            if !all.is_empty() {
                report.counts.insert(tenant.name.clone(), all.len());
                report.roster.insert(tenant.name.clone(), all);
            }
        }
        report
    }

    fn measure(&self, with_stock: bool) -> Result<()> {
        let tenants = self.platform().tenants();
        let free = tenants[0].own_engine().headroom()?;
        lock(&self.report).free_memory_mib = free.memory.0.saturating_sub(self.keep_memory.0) >> 20;
        if with_stock {
            // One tenant's damaged files are no reason to turn the others away.
            let all = tenants.iter().flat_map(|it| stock_of(it).inspect_err(complain));
            let all = BTreeSet::from_iter(all.flatten());
            lock(&self.report).stock = all;
        }
        anyhow::ensure!(free.disk >= self.keep_disk, "its disk is full");
        Ok(())
    }

    async fn renew(&self, leases: &Objects) -> Result<()> {
        let (sent, name, owner) =
            (Instant::now(), &self.config.name, lock(&self.tenure).owner.clone());
        leases.apply(name, self.report().into_lease(name, owner.as_deref())?).await?;
        let began = self.tenure().or(Some(Instant::now()));
        let mut tenure = lock(&self.tenure);
        (tenure.renewed, tenure.began) = (Some(sent), began);
        Ok(())
    }

    pub(super) fn announce(&'static self, cluster: &Kubernetes) {
        cluster.node(&self.config.name).follow(Box::new(move |news| {
            let node = match news {
                News::Put(node) => Some(node),
                News::Gone(_) => None,
                News::Complete => return,
            };
            lock(&self.tenure).owner = node.and_then(|it| it.metadata.uid.clone());
            let is_cordoned = node.is_some_and(|it| it.data["spec"]["unschedulable"] == true);
            if std::mem::replace(&mut lock(&self.report).is_draining, is_cordoned) != is_cordoned {
                self.news.notify_one();
            }
        }));
        let mut beats = 0u32;
        self.every(self.beat(), move || {
            let measured = self.measure(beats.is_multiple_of(BEATS_FOR_STOCK));
            let trouble = measured.err().map(|error| format!("{:.500}", format!("{error:#}")));
            if std::mem::replace(&mut lock(&self.report).trouble, trouble.clone()) != trouble {
                self.news.notify_one();
            }
            beats = beats.wrapping_add(1);
            Ok(())
        });
        let leases = cluster.leases();
        tokio::spawn(async move {
            let mut was_renewed = true;
            loop {
                let outcome = self.renew(&leases).await;
                outcome.as_ref().err().filter(|_| was_renewed).inspect(|error| complain(error));
                was_renewed = outcome.is_ok();
                tokio::time::sleep(AT_LEAST).await;
                if was_renewed {
                    _ = tokio::time::timeout(self.beat() - AT_LEAST, self.news.notified()).await;
                }
            }
        });
    }
}
