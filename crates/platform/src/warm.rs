//! The VMs that wait in pools, and the reconciler that keeps their number.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use firesteel_engine::{Command, CopyOptions, Original, Record, Watch};
use firesteel_proto::copy::NOTHING;
use firesteel_proto::lock;

use crate::admission::Counted;
use crate::births::Birth;
use crate::{Caller, Platform, Pool, PoolStatus, Tenant};

/// On each VM that a pool has started, for those who list them.
const LABEL: &str = "firesteel.pool";
const BETWEEN_PROBES: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(60)];
/// After a lease, its first command gets the CPUs for this long, unless the pool is running low.
const QUIET: Duration = Duration::from_millis(100);

/// If it is dropped, its VM is removed by the next census.
pub struct Warm {
    pub birth: Birth,
    pub record: Record,
    watch: Watch,
    probed: Instant,
}

#[derive(Default)]
pub struct Stock {
    snapshot: String,
    ready: VecDeque<Warm>,
    /// Those that are starting, or being probed.
    coming: usize,
    leased: Option<Instant>,
    /// Its cause, its time and how long to wait after it.
    failure: Option<(String, Instant, Duration)>,
}

pub type Stocks = BTreeMap<String, Stock>;

impl Tenant {
    /// A VM that was alive a moment ago, if there is one that `suits`. It waits for nothing.
    pub(crate) fn lease(
        &self,
        template: &str,
        snapshot: &str,
        suits: impl Fn(&Record) -> bool,
    ) -> Option<Warm> {
        let mut stocks = lock(&self.stocks);
        let stock = stocks.get_mut(template).filter(|it| it.snapshot == snapshot)?;
        stock.leased = Some(Instant::now());
        std::iter::from_fn(|| stock.ready.pop_front_if(|it| suits(&it.record)))
            .find(|it| it.watch.is_alive())
    }

    pub fn pools(&self) -> Result<Vec<PoolStatus>> {
        let (mut all, stocks) = (self.space.pools()?, lock(&self.stocks));
        for pool in &mut all {
            let stock = stocks.get(&pool.template);
            pool.ready = Some(
                stock.iter().flat_map(|it| &it.ready).filter(|it| it.watch.is_alive()).count(),
            );
            pool.error = stock.and_then(|it| Some(it.failure.as_ref()?.0.clone()));
        }
        Ok(all)
    }

    /// Asks the guests that have not been asked lately. None can be leased while it is in doubt.
    pub(crate) fn probe_pools(&self) {
        let began = Instant::now();
        let due = || {
            lock(&self.stocks).iter_mut().find_map(|(template, stock)| {
                let at = stock.ready.iter().position(|it| it.probed + BETWEEN_PROBES < began)?;
                stock.coming += 1;
                Some((template.clone(), stock.snapshot.clone(), stock.ready.remove(at)?))
            })
        };
        while let Some((template, snapshot, warm)) = due() {
            let probed = self.space.engine.probe(&warm.record.handle(), PATIENCE);
            self.stock(
                &template,
                &snapshot,
                probed.map(|()| Warm { probed: Instant::now(), ..warm }),
            );
        }
    }

    fn stock(&self, template: &str, snapshot: &str, new: Result<Warm>) {
        let mut stocks = lock(&self.stocks);
        let Some(stock) = stocks.get_mut(template).filter(|it| it.snapshot == snapshot) else {
            return;
        };
        stock.coming = stock.coming.saturating_sub(1);
        let pause = stock.failure.take().map_or(PAUSES[0], |it| (it.2 * 2).min(PAUSES[1]));
        match new {
            Ok(warm) => stock.ready.push_back(warm),
            Err(error) => stock.failure = Some((format!("{error:#}"), Instant::now(), pause)),
        }
    }

    /// Drops the dead, counts, trims and refills.
    pub(crate) fn tend_pools(self: &Arc<Self>, platform: &'static Platform) -> Result<()> {
        let pools = self.space.pools.all()?.into_iter();
        let mut pools =
            Vec::from_iter(pools.filter_map(|pool| {
                Some((self.space.template(&pool.template).ok()?.snapshot, pool))
            }));
        let (mut stocks, admission) = (lock(&self.stocks), &platform.admission);
        stocks.retain(|template, stock| {
            pools
                .iter()
                .any(|(snapshot, it)| it.template == *template && stock.snapshot == *snapshot)
        });
        pools.sort_by_key(|(_, pool)| {
            stocks.get(&pool.template).map(|it| it.ready.len() + it.coming)
        });
        for (snapshot, pool) in pools {
            let stock = stocks
                .entry(pool.template.clone())
                .or_insert_with(|| Stock { snapshot: snapshot.clone(), ..Stock::default() });
            stock.ready.retain(|it| it.watch.is_alive());
            stock.ready.truncate(pool.size);
            let is_quiet = stock.leased.is_none_or(|time| time.elapsed() > QUIET)
                || stock.ready.len() * 2 < pool.size;
            let may_try = is_quiet
                && !platform.is_stopping.load(SeqCst)
                && stock.failure.as_ref().is_none_or(|(_, time, pause)| time.elapsed() > *pause);
            // A caller's own start goes first, so that a miss is no slower for the pool.
            let has_budget = || {
                let own = admission.pool_starts.load(SeqCst);
                own < platform.settings.pool_starts && admission.starting.load(SeqCst) <= own
            };
            while may_try && stock.ready.len() + stock.coming < pool.size && has_budget() {
                let (tenant, pool, snapshot) = (self.clone(), pool.clone(), snapshot.clone());
                let turn = Counted::new(&admission.pool_starts, 1);
                thread::Builder::new().spawn(move || {
                    tenant.stock(
                        &pool.template,
                        &snapshot,
                        tenant.warm_up(platform, &pool, &snapshot),
                    );
                    drop(turn);
                    // The reconciler reports what goes wrong here, at its own next turn.
                    let _ = tenant.tend_pools(platform);
                })?;
                stock.coming += 1;
            }
        }
        Ok(())
    }

    fn warm_up(
        self: &Arc<Self>,
        platform: &'static Platform,
        pool: &Pool,
        snapshot: &str,
    ) -> Result<Warm> {
        let (engine, birth) = (
            Caller::new(platform, self.clone(), pool.grant.clone()).engine(),
            self.space.births.begin(None, "sb")?,
        );
        let mut options = CopyOptions {
            name: Some(birth.name.clone()),
            labels: birth.labels([(LABEL.into(), pool.template.clone())].into()),
            ..CopyOptions::default()
        };
        options.update.policy.reset = true;
        engine.fork(Original::Snapshot(snapshot.into()), 1, options)?;
        let (record, watch) = engine.watch(&birth.name)?;
        // This also brings in the pages that its first command would wait for.
        let nothing = |usual| {
            Ok(Command { argv: NOTHING.map(String::from).into(), timeout: Some(PATIENCE), ..usual })
        };
        let exit = engine.exec(&birth.name, Default::default(), nothing)?.finish(|_, _| Ok(()))?;
        anyhow::ensure!(exit.code == 0, "the guest does not answer");
        Ok(Warm { birth, record, watch, probed: Instant::now() })
    }
}
