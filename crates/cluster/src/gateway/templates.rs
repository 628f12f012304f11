//! The API's templates as custom resources, and the builds of those that someone else has written.
//!
//! Every gateway asks the same node for a build, and there the later ones wait for the first.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use firesteel_platform::{Scope, Template, Token};
use firesteel_proto::lock;
use firesteel_server::complain;
use firesteel_server::extension::{Answer, ApiError, Code};
use serde_json::json;

use super::Gateway;
use super::forward::{Call, Head, read};
use crate::kubernetes::{News, Object, status};
use crate::peers::{Order, Whose};
use crate::templates::{Resource, Spec, Status, object_name, plain};

const TICK: Duration = Duration::from_secs(1);
const BETWEEN_TRIES: Duration = Duration::from_secs(10);
const LONGEST_BUILD: Duration = Duration::from_secs(4 * 3600);

#[derive(Default)]
pub struct Templates {
    /// By the names of their objects, like `building`.
    all: BTreeMap<String, Resource>,
    building: BTreeSet<String>,
}

impl Templates {
    pub fn find(&self, wanted: &Whose) -> Option<&Resource> {
        self.all.values().find(|it| it.spec.tenant == wanted.tenant && it.spec.name == wanted.name)
    }

    fn put(&mut self, object: &Object) {
        let resource = Resource::read(object).inspect_err(complain).ok();
        self.all.extend(resource.map(|it| (it.object.clone(), it)));
    }
}

impl Gateway {
    pub(super) fn follow_templates(&'static self) {
        self.resources.clone().follow(Box::new(move |news| match news {
            News::Put(object) => lock(&self.templates).put(object),
            News::Gone(name) => {
                let gone = lock(&self.templates).all.remove(name);
                gone.map(|it| tokio::spawn(self.remove_from_store(it.spec)));
            }
            News::Complete => self.is_listed.send_modify(|it| it[2] = true),
        }));
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                let Templates { all, building } = &mut *lock(&self.templates);
                for due in
                    all.values().filter(|it| it.is_due() && building.insert(it.object.clone()))
                {
                    let due = due.clone();
                    tokio::spawn(async move {
                        if let Err(error) = self.build(&due).await {
                            complain(&error.context(format!("cannot build {}", due.object)));
                            tokio::time::sleep(BETWEEN_TRIES).await;
                        }
                        lock(&self.templates).building.remove(&due.object);
                    });
                }
            }
        });
    }

    async fn remove_from_store(&'static self, spec: Spec) {
        let template = Whose { tenant: spec.tenant, name: spec.name };
        for _ in 0..30 {
            if lock(&self.templates).find(&template).is_some() {
                return;
            }
            if let Ok(home) = self.home(&template.tenant)
                && self.ask::<()>(&home, &Order::RemoveTemplate(template.clone())).await.is_some()
            {
                return;
            }
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
    }

    /// A build that the node has refused for good is not tried again until the resource changes.
    async fn build(&self, due: &Resource) -> Result<()> {
        let (home, order) = (self.home(&due.spec.tenant)?, Order::Build(due.spec.clone().into()));
        let (template, error) =
            match self.peers.ask(&home.report().address, &order, LONGEST_BUILD).await {
                Ok(template) => (Some(template), None),
                Err(error) => match error.downcast_ref::<ApiError>() {
                    Some(refusal) if !refusal.retryable => {
                        (due.status.template.clone(), Some(refusal.message.clone()))
                    }
                    _ => return Err(error),
                },
            };
        let is_current = lock(&self.templates)
            .all
            .get(&due.object)
            .is_some_and(|it| it.generation == due.generation);
        let status = Status { observed_generation: due.generation, template, error };
        if is_current { self.write_status(&due.object, status).await } else { Ok(()) }
    }

    async fn write_status(&self, object: &str, status: Status) -> Result<()> {
        let written =
            self.resources.apply_status(object, json!({ "status": plain(status) })).await?;
        lock(&self.templates).put(&written);
        Ok(())
    }

    pub(super) fn list_templates(&self, token: &Token, head: &Head) -> Answer<Response> {
        token.grant.require(Scope::Read)?;
        let templates = lock(&self.templates);
        let own = templates.all.values().filter(|it| it.spec.tenant == token.tenant);
        let own =
            own.filter_map(|it| it.status.template.as_ref()).map(|it| (it.name.clone(), json!(it)));
        let (items, next) = super::listings::page(head, own.collect(), false)?;
        Ok(Json(json!({ "items": items, "next": next })).into_response())
    }

    /// A node does it first, for the caller, and so judges the request.
    pub(super) async fn change_template(
        &'static self,
        token: &Token,
        wanted: Whose,
        call: &mut Call,
    ) -> Answer<Response> {
        let is_removal = call.head.method == Method::DELETE;
        let pools = match is_removal {
            true => self.holders("pools", &wanted, &call.head).await?,
            false => Vec::new(),
        };
        let node = pools.first().cloned().map_or_else(|| self.home(&wanted.tenant), Ok)?;
        let (response, made) = read(self.send(&node, call, None).await?).await?;
        let known = lock(&self.templates).find(&wanted).map(|it| it.object.clone());
        let is_left_over = is_removal && made["code"] == "template_not_found" && known.is_some();
        if !response.status().is_success() && !is_left_over {
            return Ok(response);
        }
        let object = known.unwrap_or_else(|| object_name(&wanted.tenant, &wanted.name));
        let record = async {
            if is_removal {
                lock(&self.templates).all.remove(&object);
                return self.resources.delete(&object).await.or_else(|error| {
                    if status(&error) == Some(404) { Ok(()) } else { Err(error) }
                });
            }
            let template: Template = serde_json::from_value(made)?;
            let (definition, policy) = (template.definition.clone(), token.grant.policy.clone());
            let spec = Spec { tenant: wanted.tenant, name: wanted.name, definition, policy };
            let written = self.resources.apply(&object, json!({ "spec": plain(spec) })).await?;
            let observed_generation = written.metadata.generation.unwrap_or(1);
            self.write_status(
                &object,
                Status { observed_generation, template: Some(template), error: None },
            )
            .await
        };
        record
            .await
            .map(|()| response)
            .map_err(|error| Code::Unreachable.saying(format_args!("{error:#}")))
    }
}
