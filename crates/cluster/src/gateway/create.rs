//! Choosing the node of a new sandbox. Nothing here waits for Kubernetes.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use axum::http::StatusCode;
use axum::response::Response;
use firesteel_image::Reference;
use firesteel_platform::{Scope, Token};
use firesteel_proto::{lock, random};
use firesteel_server::extension::{Answer, Code};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::forward::{Call, read};
use super::locate::AT_ONCE;
use super::members::Member;
use super::{Counted, Gateway};
use crate::hints::mark;
use crate::peers::{Holding, Order, Whose};
use crate::placement::{Offer, Wants, draw, rank};
use crate::report::stock;

fn items<'a>(wish: &'a Value, field: &str) -> impl Iterator<Item = &'a Value> {
    wish[field].as_array().into_iter().flatten()
}

fn ranked(members: Vec<Arc<Member>>, wants: Wants) -> Vec<Arc<Member>> {
    let live = Vec::from_iter(members.iter().filter_map(|it| Some((it, it.live()?))));
    let offers = Vec::from_iter(live.iter().map(|(it, report)| Offer {
        mark: it.mark,
        report,
        placed: it.placed.load(SeqCst),
        starting: it.starting.load(SeqCst) as u32,
    }));
    rank(&offers, wants, u64::from_ne_bytes(random()))
        .into_iter()
        .map(|it| live[it].0.clone())
        .collect()
}

impl Gateway {
    /// The nodes are asked only when the count nears the quota.
    async fn check_quota(&'static self, token: &Token, new: usize) -> Answer<()> {
        let (Some(most), tenant) = (token.grant.max_sandboxes, &token.tenant) else {
            return Ok(());
        };
        {
            let mut members = lock(&self.members);
            let (reported, since) = members.counts.entry(tenant.clone()).or_default();
            *since = since.saturating_add(new);
            if reported.saturating_add(*since) <= most {
                return Ok(());
            }
        }
        let count = |member: Arc<Member>| async move {
            let known = || member.residents().iter().filter(|it| it.0 == *tenant).count();
            self.ask(&member, &Order::Count(tenant.clone())).await.unwrap_or_else(known)
        };
        let counts: Vec<usize> =
            stream::iter(self.all()).map(count).buffer_unordered(AT_ONCE).collect().await;
        let total = counts.iter().sum::<usize>().saturating_add(new);
        let mut members = lock(&self.members);
        let (reported, since) = members.counts.entry(tenant.clone()).or_default();
        *since = total.saturating_sub(*reported);
        let refusal = format_args!("the token allows at most {most} sandboxes; remove some");
        if total <= most { Ok(()) } else { Err(Code::QuotaExceeded.saying(refusal)) }
    }

    /// The one node that has its snapshot or its volumes.
    async fn pinned(
        &'static self,
        tenant: &str,
        wish: &Value,
        snapshot: Option<&str>,
        call: &mut Call,
    ) -> Answer<Option<Arc<Member>>> {
        let volumes = items(wish, "volumes").chain(items(wish, "volumeMounts"));
        let volumes = volumes.filter_map(|it| Some(("volumes", it["name"].as_str()?)));
        let (needs, mut pin) = (
            Vec::from_iter(volumes.chain(snapshot.map(|it| ("snapshots", it)))),
            None::<Arc<Member>>,
        );
        for (kind, name) in needs.iter().copied() {
            let holders = self
                .holders(kind, &Whose { tenant: tenant.into(), name: name.into() }, &call.head)
                .await?;
            match &pin {
                None => pin = holders.first().cloned(),
                Some(pin) if holders.is_empty() || holders.iter().any(|it| it.name == pin.name) => {
                }
                Some(_) => {
                    return Err(Code::WrongState
                        .saying("its volumes and its snapshot are not all on one node"));
                }
            }
        }
        // Two creates that each make the same volume then meet on one node.
        let is_homely = needs.iter().any(|it| it.0 == "volumes") || wish["dockerfile"].is_string();
        Ok(pin.or(is_homely.then(|| self.home(tenant)).transpose()?))
    }

    /// The node that has been given this name or key before, and whether it has a sandbox of the name.
    async fn earlier(
        &'static self,
        key: u64,
        sandbox: Option<&Whose>,
        choice: &Arc<Member>,
    ) -> Answer<Option<(Arc<Member>, bool)>> {
        let guess = lock(&self.members).guess(key);
        let noted = self.note(key, Some(choice), true).await;
        for member in [&guess, &noted].into_iter().flatten() {
            match sandbox {
                Some(sandbox)
                    if self.holding(member, sandbox).await.is_some_and(|it| it != Holding::No) =>
                {
                    return Ok(Some((member.clone(), true)));
                }
                _ => {}
            }
        }
        if let Some(sandbox) =
            sandbox.filter(|_| guess.is_some() || noted.as_ref().is_some_and(|it| !it.is_live()))
        {
            // It may have moved, or be out of reach.
            if let Some(member) = self.search(sandbox).await? {
                return Ok(Some((member, true)));
            }
        }
        Ok(noted.filter(|it| it.is_live()).map(|it| (it, false)))
    }

    pub(super) async fn create(&'static self, token: &Token, call: &mut Call) -> Answer<Response> {
        token.grant.require(Scope::Run)?;
        let (wish, tenant) = (call.json().await?, &token.tenant);
        let whose = |name: &str| Whose { tenant: tenant.clone(), name: format!("{name:.300}") };
        // E2B's one field names a template, a snapshot or an image.
        let any = wish["templateID"].as_str();
        let template = wish["template"]
            .as_str()
            .or(any.filter(|it| lock(&self.templates).find(&whose(it)).is_some()));
        let any = any.filter(|_| template.is_none());
        let image = wish["image"].as_str().or(any);
        let full_name = image.and_then(|it| it.parse::<Reference>().ok()).map(|it| it.to_string());
        let wants = Wants {
            pool: template.map(|it| stock("pool", tenant, it)),
            source: template.or(full_name.as_deref()).map(|it| stock("source", tenant, it)),
        };
        let pin = self.pinned(tenant, &wish, wish["snapshot"].as_str().or(any), call).await?;
        let has_disks = items(&wish, "code_disks").next().is_some();
        let mut choices = match &pin {
            Some(pin) => vec![pin.clone()],
            None => {
                let mut all = if has_disks { self.shelves(tenant) } else { self.all() };
                all.retain(|it| wish["failover_seconds"].is_null() || !it.has_lapsed());
                ranked(all, wants)
            }
        };
        let Some(first) = choices.first() else {
            return Err(Code::NoCapacity.saying("no node is ready for a sandbox; try again later"));
        };
        let named = wish["name"].as_str().map(whose);
        let replay = call.head.header("idempotency-key").map(|it| mark(&[tenant, "key", it]));
        let (key, mut is_pinned) = (named.as_ref().map(Whose::key).or(replay), pin.is_some());
        let earlier = match key {
            Some(key) => self.earlier(key, named.as_ref(), first).await?,
            None => None,
        };
        match earlier {
            Some((holder, true)) => (choices, is_pinned) = (vec![holder], true),
            noted => {
                choices.splice(..0, noted.filter(|_| !is_pinned).map(|it| it.0));
                self.check_quota(token, 1).await?;
            }
        }
        let current = |name: Whose| {
            let hash = lock(&self.templates).find(&name)?.status.template.as_ref()?.hash.clone();
            Some((name, hash))
        };
        let order = Order::IfOpen {
            template: template.map(whose).and_then(current),
            sources: image.map_or(Ok(Vec::new()), |_| self.sources(tenant, wants))?,
            image: image.map(whose),
        };
        let mut last = Err(Code::NoCapacity.saying("no node is ready for a sandbox"));
        for (tried, member) in choices.iter().enumerate() {
            if let Some(key) = key.filter(|_| tried > 0) {
                self.note(key, Some(member), false).await;
            }
            // A node that is being drained still starts what only it can, and then moves that too.
            let order = Some(&order).filter(|_| !is_pinned || member.report().is_open());
            let _starting = Counted::new(&member.starting);
            member.placed.fetch_add(1, SeqCst);
            let (response, made) = match self.send(member, call, order).await {
                Err(lost) if !lost.was_sent => {
                    last = Err(lost.into());
                    continue;
                }
                outcome => read(outcome?).await?,
            };
            match response.status() {
                StatusCode::SERVICE_UNAVAILABLE if made["code"] == "unreachable" => {}
                StatusCode::SERVICE_UNAVAILABLE => member.placed.store(u32::MAX.into(), SeqCst),
                StatusCode::NOT_FOUND if has_disks => {}
                _ => {
                    self.welcome(tenant, &made, member, named.is_some());
                    return Ok(response);
                }
            }
            last = Ok(response);
        }
        last
    }

    /// Who may have an image, in the order in which they are believed: the tenant's home, and then one that has said so.
    fn sources(&self, tenant: &str, wants: Wants) -> Answer<Vec<String>> {
        let (home, key) = (self.home(tenant)?, mark(&[tenant]));
        let has_it = |it: &Arc<Member>| {
            it.live().zip(wants.source).is_some_and(|(it, mark)| it.stock.contains(&mark))
        };
        let other = self.all().into_iter().filter(has_it).min_by_key(|it| draw(it.mark, key));
        let both = [Some(home.clone()), other.filter(|it| it.name != home.name)];
        Ok(both.iter().flatten().map(|it| it.report().address.clone()).collect())
    }

    fn welcome(&'static self, tenant: &str, sandbox: &Value, member: &Arc<Member>, is_named: bool) {
        let id = sandbox["id"].as_str().or(sandbox["sandboxID"].as_str());
        for name in id.into_iter().chain(sandbox["name"].as_str().filter(|_| is_named)) {
            self.remember(mark(&[tenant, name]), member);
        }
    }

    /// The copies start beside their original.
    pub(super) async fn fork(
        &'static self,
        token: &Token,
        original: Whose,
        call: &mut Call,
    ) -> Answer<Response> {
        let wish = call.json().await?;
        let count = wish["count"].as_u64().unwrap_or(1).min(1 << 20) as usize;
        self.check_quota(token, count).await?;
        if let Some(name) = wish["name"].as_str() {
            let own = self.search(&original).await?.map(|it| it.name.clone());
            let names = (1..=count.min(4096))
                .map(|at| if count == 1 { name.into() } else { format!("{name}-{at}") });
            for name in names {
                let copy = Whose { name, ..original.clone() };
                let guess = lock(&self.members).guess(copy.key());
                let is_known = guess.is_some() || self.note(copy.key(), None, true).await.is_some();
                if is_known
                    && self.search(&copy).await?.is_some_and(|it| Some(&it.name) != own.as_ref())
                {
                    return Err(Code::NameTaken
                        .saying(format_args!("a sandbox named {} exists", copy.name)));
                }
            }
        }
        let (response, made) = read(self.to_sandbox(original, call).await?).await?;
        let node = response.headers().get("firesteel-node").and_then(|it| it.to_str().ok());
        let member = node.and_then(|it| lock(&self.members).get(it));
        let for_e2b = made.as_array().into_iter().flatten().map(|it| &it["sandbox"]);
        for (copy, member) in items(&made, "sandboxes").chain(for_e2b).zip(member.iter().cycle()) {
            self.welcome(&token.tenant, copy, member, wish["name"].is_string());
        }
        Ok(response)
    }
}
