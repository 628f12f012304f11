//! Whose a request is, and where it goes. The node that gets it checks its token again.

use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use firesteel_platform::{Token, Tokens};
use firesteel_proto::lock;
use firesteel_server::extension::{Answer, Code, PreviewAddress, bearer};
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::Gateway;
use super::forward::{Call, Head};
use crate::peers::Whose;

impl Gateway {
    pub(super) async fn answer(&'static self, request: Request) -> Response {
        let preview = PreviewAddress::within(self.config.preview_domain.as_ref(), &request);
        let (is_e2b, mut call) = (request.uri().path().starts_with("/e2b/"), Call::new(request));
        let answer = match &preview {
            Some(address) => self.preview(&address.token, &mut call).await,
            None => self.route(&mut call).await,
        };
        answer.unwrap_or_else(|error| match (is_e2b && preview.is_none(), error.code.status()) {
            (true, status) => {
                let status = if error.code == Code::QuotaExceeded {
                    StatusCode::TOO_MANY_REQUESTS
                } else {
                    status
                };
                (status, Json(json!({ "code": status.as_u16(), "message": error.message })))
                    .into_response()
            }
            _ => error.into_response(),
        })
    }

    async fn preview(&'static self, text: &str, call: &mut Call) -> Answer<Response> {
        let missing = || Code::NotFound.saying("there is no such preview");
        let preview = self.signer.verify(text).ok_or_else(missing)?;
        if preview.has_expired() {
            return Err(Code::Forbidden.saying("this preview URL has expired"));
        }
        let reported = lock(&self.members).counts.keys().find(|it| preview.is_of(it)).cloned();
        let with_token = || {
            lock(&self.tokens).values().map(|it| &it.tenant).find(|it| preview.is_of(it)).cloned()
        };
        let tenant = reported.or_else(with_token).ok_or_else(missing)?;
        call.settle().await?;
        self.to_sandbox(Whose { tenant, name: preview.sandbox }, call).await
    }

    pub(super) fn token(&self, head: &Head) -> Answer<Arc<Token>> {
        let key = if head.path.starts_with("/e2b/sandbox/") {
            // What follows the key is the node's to check.
            let mut given = ["x-access-token", "e2b-traffic-access-token"].into_iter();
            given.find_map(|name| head.header(name)?.split_once('.')).map(|it| it.0.into())
        } else if head.path.starts_with("/e2b/") {
            head.header("x-api-key").map(Tokens::key)
        } else {
            bearer(&head.headers).map(Tokens::key)
        };
        let key = key.ok_or_else(|| {
            Code::Unauthorized
                .saying("this needs a token; `firesteel cluster token create` makes one")
        })?;
        match lock(&self.tokens).get(&key) {
            None => Err(Code::Unauthorized.saying("the token is unknown, or has been revoked")),
            Some(token) if token.has_expired() => {
                Err(Code::Expired.saying("the token has expired"))
            }
            Some(token) => Ok(token.clone()),
        }
    }

    async fn route(&'static self, call: &mut Call) -> Answer<Response> {
        let path = call.head.path.split('?').next().unwrap_or_default().to_owned();
        match &*path {
            "/healthz" => {
                return Ok(Json(json!({ "version": env!("CARGO_PKG_VERSION") })).into_response());
            }
            "/openapi.json" => return Ok(self.send(&*self.first_for(0)?, call, None).await?),
            _ => {}
        }
        let (token, method) = (self.token(&call.head)?, call.head.method.clone());
        let whose = |name: &str| Whose {
            tenant: token.tenant.clone(),
            name: format!("{:.300}", percent_decode_str(name).decode_utf8_lossy()),
        };
        call.settle().await?;
        let mut parts = Vec::from_iter(path.split('/').skip(1));
        if parts.starts_with(&["e2b", "api", "v2"]) {
            parts.remove(2);
        }
        match (method.as_str(), &parts[..]) {
            (_, ["nodes", name, ..]) => {
                let member = lock(&self.members).get(name);
                let member =
                    member.ok_or_else(|| Code::NotFound.saying("there is no such node"))?;
                call.head.path.drain(.."/nodes/".len() + name.len());
                member.live().ok_or_else(|| member.unreachable())?;
                Ok(self.send(&member, call, None).await?)
            }
            (_, ["metrics"] | ["v1", "engine"]) => Err(Code::InvalidRequest
                .saying("this is for one node at a time; add /nodes/NAME to the gateway's URL")),
            ("POST", ["v1", "sandboxes"] | ["e2b", "api", "sandboxes"]) => {
                self.create(&token, call).await
            }
            ("POST", ["v1", "sandboxes", id, "fork"] | ["e2b", "api", "sandboxes", id, "fork"]) => {
                self.fork(&token, whose(id), call).await
            }
            (
                "POST",
                ["v1", "sandboxes", id, "snapshots"] | ["e2b", "api", "sandboxes", id, "snapshots"],
            ) => self.snapshot(whose(id), call).await,
            (_, ["v1", "sandboxes", id, ..] | ["e2b", "api", "sandboxes", id, ..]) => {
                self.to_sandbox(whose(id), call).await
            }
            (_, ["e2b", "sandbox", ..]) if let Some(id) = call.head.header("e2b-sandbox-id") => {
                self.to_sandbox(whose(id), call).await
            }
            ("POST", ["mcp"])
                if let Some(id) = call.json().await?["params"]["arguments"]["sandbox"].as_str() =>
            {
                self.to_sandbox(whose(id), call).await
            }
            ("GET", ["v1", "events"]) => self.events(&token, &call.head).await,
            ("GET", ["v1", "templates"]) => self.list_templates(&token, &call.head),
            ("PUT" | "DELETE", ["v1", "templates", name]) => {
                self.change_template(&token, whose(name), call).await
            }
            ("GET", ["v1", kind] | ["e2b", "api", kind]) => {
                self.list(&token.tenant, kind, call).await
            }
            ("POST", ["v1", "disks"]) => self.spread(&token, call).await,
            ("POST", ["v1", "volumes"]) => self.create_volume(&token.tenant, call).await,
            (_, ["v1", kind, name, ..]) if !["builds", "templates"].contains(kind) => {
                self.to_holder(kind, &whose(name), call).await
            }
            (_, ["e2b", "api", "templates", name]) if method == Method::DELETE => {
                self.to_holder("snapshots", &whose(name), call).await
            }
            _ => Ok(self.send(&*self.home(&token.tenant)?, call, None).await?),
        }
    }
}
