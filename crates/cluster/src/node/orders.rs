//! What a node does for gateways and for other nodes.

use anyhow::Result;
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use firesteel_platform::{Caller, Grant, Template};
use firesteel_proto::lock;
use firesteel_server::extension::{Answer, Code, blocking, unwatched};
use serde_json::{Value, json};

use super::Node;
use crate::peers::{HEADER, Holding, Order, Whose};
use crate::templates::Spec;

impl Node {
    /// Gives nothing if the request is to be served.
    pub(super) async fn obey(&'static self, order: Order) -> Answer<Option<Response>> {
        let answer: Value = match order {
            Order::IfHolding(sandbox) => {
                let is_elsewhere = self.holds(sandbox).await? != Holding::Yes;
                let refusal = || (StatusCode::MISDIRECTED_REQUEST, [(HEADER, "1")]).into_response();
                return Ok(is_elsewhere.then(refusal));
            }
            Order::IfOpen { .. } if self.is_draining() => {
                return Err(Code::NoCapacity.saying("the node is being drained"));
            }
            Order::IfOpen { template: Some((name, hash)), image: None, .. } => {
                if self.has_other_template(&name, &hash) {
                    blocking(move || self.drop_outdated(Some(&name))).await?;
                }
                return Ok(None);
            }
            Order::IfOpen { image: None, .. } => return Ok(None),
            Order::IfOpen { image: Some(image), sources, .. } => {
                return self.fetch_image(image, sources).await.map(|()| None);
            }
            Order::Image { image, unless } => {
                return self.give_image(image, unless).await.map(Some);
            }
            Order::Report => json!((&self.config.name, self.report())),
            Order::Find(sandbox) => json!(self.holds(sandbox).await?),
            Order::Rescue(sandbox) => json!(blocking(move || self.rescue(&sandbox)).await?),
            Order::Note { key, node, keep } => {
                let mut notes = lock(&self.notes);
                let known = notes.get(key).cloned();
                node.filter(|_| !keep || known.is_none())
                    .into_iter()
                    .for_each(|it| notes.insert(key, it));
                json!(known)
            }
            Order::Count(tenant) => {
                json!(self.platform().known_tenant(&tenant).map_or(0, |it| it.sandboxes().len()))
            }
            Order::Admit(tenant, policy) => json!(blocking(|| self.admit(tenant, policy)).await?),
            Order::Build(spec) => json!(blocking(|| self.build(*spec)).await?),
            Order::RemoveTemplate(template) => {
                json!(blocking(move || self.remove_template(&template)).await?)
            }
        };
        Ok(Some(Json(answer).into_response()))
    }

    fn build(&self, spec: Spec) -> Result<Template> {
        let (platform, grant) =
            (self.platform(), Grant { policy: spec.policy, ..Grant::default() });
        grant.policy.check()?;
        let caller = Caller::new(platform, platform.tenant(&spec.tenant)?, grant);
        let (store, options) = (caller.store()?, caller.build_options()?);
        unwatched(|observer| {
            caller.space().create_template(&store, &spec.name, spec.definition, &options, observer)
        })
    }

    fn remove_template(&self, template: &Whose) -> Result<()> {
        let tenant = self.platform().tenant(&template.tenant)?;
        match tenant
            .own_space()
            .remove_template(&tenant.images()?, &template.name)
            .map_err(Into::into)
        {
            Err(firesteel_server::extension::ApiError { code: Code::TemplateNotFound, .. }) => {
                Ok(())
            }
            removed => Ok(removed?),
        }
    }
}
