//! The nodes, as a gateway knows them.
//!
//! One whose Lease is late is asked for its report directly. So while Kubernetes is out, all go on being used.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use firesteel_proto::lock;
use firesteel_server::complain;
use firesteel_server::extension::{Answer, ApiError, Code};

use super::Gateway;
use crate::hints::{Hints, mark};
use crate::kubernetes::{Kubernetes, News};
use crate::peers::{BRIEF, Order};
use crate::placement::draw;
use crate::report::{Lease, Listed, Report};

const TICK: Duration = Duration::from_secs(1);

pub struct Member {
    pub name: String,
    pub mark: u64,
    state: Mutex<State>,
    /// As in [`crate::placement::Offer`].
    pub placed: AtomicU64,
    pub starting: AtomicUsize,
    is_asked: AtomicBool,
    is_being_rescued: AtomicBool,
}

#[derive(Default)]
struct State {
    report: Arc<Report>,
    /// When it was last heard from, in any way.
    heard: Option<Instant>,
    /// The time in its Lease, and when that was first seen, unless it was old by then.
    renewed: Option<(SystemTime, Option<Instant>)>,
    /// A connection has failed, and it has not answered since.
    is_suspect: bool,
    /// Its Lease has been deleted.
    is_gone: bool,
    /// The ids in its report that have turned out to be elsewhere, or nowhere.
    departed: BTreeSet<String>,
}

#[derive(Default)]
pub struct Members {
    by_name: BTreeMap<String, Arc<Member>>,
    /// By the mark of a tenant with an id or a name: what reports say, and what has been seen since.
    reported: HashMap<u64, Arc<Member>>,
    seen: Hints<Arc<Member>>,
    /// Each tenant's sandboxes in the reports, and the creates that were let through since it was counted.
    pub counts: BTreeMap<String, (usize, usize)>,
}

impl Member {
    pub fn report(&self) -> Arc<Report> {
        lock(&self.state).report.clone()
    }

    /// Its report, unless it is unreachable.
    pub fn live(&self) -> Option<Arc<Report>> {
        let state = lock(&self.state);
        let is_heard = state.heard.is_some_and(|it| it.elapsed() < state.report.lease());
        (is_heard && !state.is_suspect).then(|| state.report.clone())
    }

    pub fn is_live(&self) -> bool {
        self.live().is_some()
    }

    /// Whether it is worth waiting for an answer that is under way.
    pub fn is_heard(&self) -> bool {
        let state = lock(&self.state);
        state.heard.is_some_and(|it| it.elapsed() < state.report.lease())
    }

    /// Whether its Lease has run out, as far as this gateway can see.
    pub fn has_lapsed(&self) -> bool {
        let state = lock(&self.state);
        state.renewed.and_then(|it| it.1).is_none_or(|it| it.elapsed() > state.report.lease())
    }

    pub fn suspect(&self) {
        lock(&self.state).is_suspect = true;
    }

    pub fn unreachable(&self) -> ApiError {
        Code::Unreachable.saying(format_args!("its node, {}, is unreachable", self.name))
    }

    /// Those in its last report that are not known to have left it, each with its tenant.
    pub fn residents(&self) -> Vec<(String, Listed)> {
        let state = lock(&self.state);
        let all = state.report.listed().filter(|it| !state.departed.contains(&it.1.id));
        all.map(|(tenant, it)| (tenant.into(), it.clone())).collect()
    }

    pub fn has_lost(&self, id: String) {
        lock(&self.state).departed.insert(id);
    }
}

impl Members {
    pub fn get(&self, name: &str) -> Option<Arc<Member>> {
        self.by_name.get(name).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Member>> {
        self.by_name.values().cloned().collect()
    }

    pub fn guess(&self, key: u64) -> Option<Arc<Member>> {
        self.seen.get(key).or(self.reported.get(&key)).cloned()
    }

    pub fn saw(&mut self, key: u64, member: Option<&Arc<Member>>) {
        self.seen.remove(key);
        member.into_iter().for_each(|it| self.seen.insert(key, it.clone()));
    }

    fn take(&mut self, member: &Arc<Member>, report: Report) {
        let (old, new) = (member.report(), Arc::new(report));
        let [before, after] = [&old, &new].map(|it| BTreeSet::from_iter(it.listed()));
        let keys =
            |(tenant, it): &(&str, &Listed)| [&it.id, &it.name].map(|it| mark(&[tenant, it]));
        for key in before.difference(&after).flat_map(keys) {
            if self.reported.get(&key).is_some_and(|it| Arc::ptr_eq(it, member)) {
                self.reported.remove(&key);
            }
        }
        let is_heard = lock(&member.state).heard.is_some();
        for key in after.difference(&before).flat_map(keys) {
            // An old Lease may list what has long been elsewhere.
            if is_heard || !self.reported.contains_key(&key) {
                self.reported.insert(key, member.clone());
            }
        }
        for (tenant, count) in &new.counts {
            self.counts.entry(tenant.clone()).or_default().0 += count;
        }
        for (tenant, count) in &old.counts {
            self.counts.entry(tenant.clone()).or_default().0 -= count;
        }
        member.placed.store(0, SeqCst);
        let mut state = lock(&member.state);
        (state.report, state.departed) = (new.clone(), BTreeSet::new());
    }

    fn take_lease(&mut self, lease: Lease) {
        let member = self.by_name.entry(lease.node.clone()).or_insert_with(|| {
            let (state, placed, starting, is_asked, is_being_rescued) = Default::default();
            let (name, mark) = (lease.node.clone(), mark(&[&lease.node]));
            Arc::new(Member { name, mark, state, placed, starting, is_asked, is_being_rescued })
        });
        let (member, now) = (member.clone(), Some(Instant::now()));
        let mut state = lock(&member.state);
        let now = match state.renewed {
            Some((time, _)) if time == lease.renewed => return,
            Some(_) => now,
            None => now.filter(|_| lease.seems_fresh()),
        };
        (state.renewed, state.heard, state.is_gone) = (Some((lease.renewed, now)), now, false);
        drop(state);
        self.take(&member, lease.report);
    }
}

impl Gateway {
    pub(super) fn all(&self) -> Vec<Arc<Member>> {
        lock(&self.members).all()
    }

    pub(super) fn live(&self) -> Vec<Arc<Member>> {
        Vec::from_iter(self.all().into_iter().filter(|it| it.is_live()))
    }

    /// The live nodes in the order that every gateway gives them for this key, with the open ones first.
    pub(super) fn order_for(&self, key: u64) -> Vec<Arc<Member>> {
        let mut all = self.live();
        all.sort_by_cached_key(|it| (!it.report().is_open(), draw(it.mark, key)));
        all
    }

    /// The first of those.
    pub(super) fn first_for(&self, key: u64) -> Answer<Arc<Member>> {
        let members = lock(&self.members);
        let live = members.by_name.values().filter_map(|it| Some((it.live()?, it)));
        let first = live.min_by_key(|(report, it)| (!report.is_open(), draw(it.mark, key)));
        first
            .map(|it| it.1.clone())
            .ok_or_else(|| Code::Unreachable.saying("no node can be reached"))
    }

    /// The first that has its Lease, if any has.
    pub(super) fn rescuer(&self, key: u64) -> Answer<Arc<Member>> {
        let first = self.order_for(key).into_iter().find(|it| !it.has_lapsed());
        first.map_or_else(|| self.first_for(key), Ok)
    }

    /// Where a tenant's builds, uploads and all else that is no sandbox's go.
    pub(super) fn home(&self, tenant: &str) -> Answer<Arc<Member>> {
        self.first_for(mark(&[tenant]))
    }

    pub(super) fn follow_members(&'static self, cluster: &Kubernetes) {
        cluster.leases().follow(Box::new(move |news| match news {
            News::Put(object) => match Lease::read(object) {
                Ok(lease) => lock(&self.members).take_lease(lease),
                Err(error) => complain(&error),
            },
            News::Gone(name) => {
                lock(&self.members).get(name).inspect(|it| lock(&it.state).is_gone = true);
            }
            News::Complete => self.is_listed.send_modify(|it| it[1] = true),
        }));
        tokio::spawn(async move {
            loop {
                self.all().into_iter().for_each(|it| self.tend(it));
                tokio::time::sleep(TICK).await;
            }
        });
    }

    fn tend(&'static self, member: Arc<Member>) {
        let (is_late, is_gone) = {
            let state = lock(&member.state);
            let is_silent = state.heard.is_none_or(|it| it.elapsed() > state.report.lease() / 2);
            (state.is_suspect || is_silent, state.is_gone)
        };
        if is_late && !member.is_asked.swap(true, SeqCst) {
            let member = member.clone();
            tokio::spawn(async move {
                match self.peers.ask(&member.report().address, &Order::Report, BRIEF).await {
                    // Another may have been given its address.
                    Ok::<(String, Report), _>((name, report)) if name == member.name => {
                        lock(&self.members).take(&member, report);
                        let mut state = lock(&member.state);
                        (state.heard, state.is_suspect) = (Some(Instant::now()), false);
                    }
                    _ => member.suspect(),
                }
                member.is_asked.store(false, SeqCst);
            });
        }
        if member.has_lapsed() && !member.is_being_rescued.swap(true, SeqCst) {
            tokio::spawn(async move {
                if self.rescue_all(&member).await && is_gone && !member.is_live() {
                    let mut members = lock(&self.members);
                    members.take(&member, Report::default());
                    members.by_name.remove(&member.name);
                }
                tokio::time::sleep(member.report().lease() / 6).await;
                member.is_being_rescued.store(false, SeqCst);
            });
        }
    }
}
