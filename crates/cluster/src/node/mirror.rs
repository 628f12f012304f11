//! The node's copies of tokens and templates. They are on its disk, so it can restart during an outage.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use firesteel_platform::Token;
use firesteel_server::complain;

use super::Node;
use crate::kubernetes::{Kubernetes, News};
use crate::peers::Whose;
use crate::templates::Resource;
use crate::tokens;

/// No token that is made on the node has a slash in its name.
const MIRRORED: &str = "cluster/";

impl Node {
    pub(super) fn mirror(&'static self, cluster: &Kubernetes) {
        let (sender, jobs) = mpsc::channel::<Box<dyn FnOnce() -> Result<()> + Send>>();
        std::thread::spawn(|| {
            jobs.into_iter().filter_map(|job| job().err()).for_each(|it| complain(&it))
        });
        let own = sender.clone();
        tokens::follow(cluster, move |all| _ = own.send(Box::new(|| self.copy_tokens(all))));
        let (mut known, mut is_first) = (BTreeMap::<String, Resource>::new(), true);
        let lease = self.config.lease;
        cluster.templates().follow(Box::new(move |news| {
            let spec = match news {
                News::Put(object) if let Ok(new) = Resource::read(object) => {
                    let hash =
                        |it: &Resource| it.status.template.as_ref().map(|it| it.hash.clone());
                    let old = known.insert(new.object.clone(), new.clone());
                    (!is_first && old.is_none_or(|old| hash(&old) != hash(&new)))
                        .then_some(new.spec)
                }
                News::Gone(name) => known.remove(name).map(|it| it.spec),
                // Any may have changed while this server was not running.
                News::Complete if std::mem::take(&mut is_first) => {
                    return drop(sender.send(Box::new(move || self.drop_outdated(None))));
                }
                _ => None,
            };
            let (Some(spec), sender) = (spec, sender.clone()) else { return };
            // One that is gone leaves the store only a little later.
            tokio::spawn(async move {
                for pause in [Duration::ZERO, lease / 6, lease * 2] {
                    tokio::time::sleep(pause).await;
                    let name = Whose { tenant: spec.tenant.clone(), name: spec.name.clone() };
                    _ = sender.send(Box::new(move || self.drop_outdated(Some(&name))));
                }
            });
        }));
    }

    fn copy_tokens(&self, all: BTreeMap<String, Token>) -> Result<()> {
        let own = &self.platform().tokens;
        own.retain(|key, it| match it.name.starts_with(MIRRORED) {
            true => all.contains_key(key),
            false => !(it.name == super::drain::PASS && it.has_expired()),
        })?;
        for (key, token) in all {
            let token = Token { name: format!("{MIRRORED}{}", token.name), ..token };
            if own.find(&key)?.is_none_or(|it| it != token) {
                own.put(&key, &token)?;
            }
        }
        Ok(())
    }

    /// News of a change may reach a gateway, and a caller, before it does this node.
    pub(super) fn has_other_template(&self, name: &Whose, hash: &str) -> bool {
        let tenant = self.platform().known_tenant(&name.tenant);
        let own = tenant.and_then(|it| it.own_space().own_template(&name.name).ok()?);
        own.is_some_and(|own| own.hash != hash)
    }

    /// Drops this template, or each, if the store's is another. Its next use then gets that.
    pub(super) fn drop_outdated(&self, only: Option<&Whose>) -> Result<()> {
        for tenant in self.platform().tenants() {
            let is_meant =
                |name: &str| only.is_none_or(|it| it.tenant == tenant.name && it.name == name);
            let space = tenant.own_space();
            for own in space.templates()?.iter().filter(|it| is_meant(&it.name)) {
                let stored = space.stored_template(&own.name)?;
                let is_outdated = match stored {
                    Some(it) => it.hash != own.hash,
                    None => self.witness.is_there()?,
                };
                if is_outdated {
                    space.forget_template(&tenant.images()?, own)?;
                }
            }
        }
        Ok(())
    }
}
