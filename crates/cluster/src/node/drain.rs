//! A cordoned node moves its sandboxes to others.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use firesteel_net::policy::Policy;
use firesteel_platform::{Grant, Sandbox, Scope, Tenant, Token, Tokens};
use firesteel_proto::{lock, random};
use firesteel_server::extension::say;
use tokio::runtime::Handle;

use super::Node;
use crate::hints::mark;
use crate::kubernetes::Objects;
use crate::peers::{BRIEF, Order};
use crate::placement::{Offer, Wants, rank};
use crate::report::{Lease, stock};

/// The name of the tokens with which other nodes move VMs here.
pub const PASS: &str = "node/move";
/// A move whose outcome is unknown needs its token until that is settled.
const PASS_LIFE: Duration = Duration::from_secs(30 * 86400);
const AT_ONCE: usize = 4;
/// How many nodes each sandbox is offered to in one round.
const TRIES: usize = 3;

impl Node {
    /// The token allows just the VM's own policy, so that arriving changes nothing of it.
    pub(super) fn admit(&self, tenant: String, policy: Policy) -> Result<()> {
        let secret = self.peers.pass(&tenant, &policy);
        let grant = Grant {
            scopes: vec![Scope::Run, Scope::Manage, Scope::Ports],
            policy,
            ..Grant::default()
        };
        let (_, token) = Token::mint("move", &tenant, PASS_LIFE, grant)?;
        self.platform().tokens.put(&Tokens::key(&secret), &Token { name: PASS.into(), ..token })
    }

    /// One round. What cannot be moved runs on here.
    pub(super) fn drain(&self, runtime: &Handle, leases: &Objects) -> Result<()> {
        let tenants = self.platform().tenants();
        let of = |tenant| Tenant::sandboxes(tenant).into_iter().map(move |it| (tenant, it));
        if !self.is_draining() || tenants.iter().all(|it| it.sandboxes().is_empty()) {
            lock(&self.report).obstacle = None;
            return Ok(());
        }
        let others = runtime.block_on(leases.list()).inspect_err(|_| thread::sleep(self.beat()))?;
        let others = others.iter().flat_map(Lease::read);
        let others =
            Vec::from_iter(others.filter(|it| it.node != self.config.name && it.seems_fresh()));
        let offers = others.iter().map(|it| Offer {
            mark: mark(&[&it.node]),
            report: &it.report,
            placed: 0,
            starting: 0,
        });
        let offers = Mutex::new(Vec::from_iter(offers));
        let queue = Mutex::new(Vec::from_iter(tenants.iter().map(|it| &**it).flat_map(of)));
        let obstacle = Mutex::new(None);
        let next = || lock(&queue).pop().filter(|_| self.is_draining());
        let work = || {
            while let Some((tenant, sandbox)) = next() {
                if let Err(error) = self.move_away(runtime, &offers, tenant, &sandbox)
                    && tenant.known(&sandbox.id).is_some()
                {
                    let error =
                        error.context(format!("cannot move {} of {}", sandbox.name, tenant.name));
                    firesteel_server::complain(&error);
                    *lock(&obstacle) = Some(format!("{:.500}", format!("{error:#}")));
                }
            }
        };
        thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(work))));
        let obstacle = lock(&obstacle).take();
        lock(&self.report).obstacle.clone_from(&obstacle);
        self.news.notify_one();
        if obstacle.is_some() {
            thread::sleep(self.beat());
        }
        Ok(())
    }

    fn move_away(
        &self,
        runtime: &Handle,
        offers: &Mutex<Vec<Offer>>,
        tenant: &Tenant,
        sandbox: &Sandbox,
    ) -> Result<()> {
        let spec = sandbox.record(|it| it.spec.clone());
        let image = spec.image.name.parse::<firesteel_image::Reference>().ok();
        let source = image.map(|it| stock("source", &tenant.name, &it.to_string()));
        let order = rank(&lock(offers), Wants { pool: None, source }, u64::from_ne_bytes(random()));
        let (policy, mut outcome) = (spec.network.policy, Err(anyhow!("no other node is open")));
        for place in order.into_iter().take(TRIES) {
            let address = {
                let offer = &mut lock(offers)[place];
                (offer.placed, offer.starting) = (offer.placed + 1, offer.starting + 1);
                offer.report.address.clone()
            };
            let (admit, pass) = (
                Order::Admit(tenant.name.clone(), policy.clone()),
                self.peers.pass(&tenant.name, &policy),
            );
            outcome =
                runtime.block_on(self.peers.ask(&address, &admit, BRIEF * 2)).and_then(|()| {
                    firesteel_server::migrate(
                        tenant,
                        &sandbox.id,
                        &format!("node://{address}"),
                        &pass,
                    )
                    .map(drop)
                    .with_context(|| format!("to {address}"))
                });
            lock(offers)[place].starting -= 1;
            if outcome.is_ok() {
                say("info", &format!("{} of {} has moved to {address}", sandbox.id, tenant.name));
                break;
            }
        }
        outcome
    }
}
