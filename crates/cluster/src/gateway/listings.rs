//! One page of a listing, from the same page of every node.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::response::{IntoResponse, Response};
use firesteel_server::extension::{Answer, Code};
use serde_json::{Value, json};

use super::Gateway;
use super::forward::{Call, Head};
use super::members::Member;
use crate::report::Listed;

const NEXT: &str = "x-next-token";

/// What nodes sort by, and take as `after`.
fn key(kind: &str, item: &Value, is_ascending: bool) -> String {
    let text = |field: &str| item[field].as_str().unwrap_or_default();
    match kind {
        "sandboxes" if let Ok(time) = humantime::parse_rfc3339(text("startedAt")) => {
            let age =
                time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
            format!("{:020}-{}", if is_ascending { age } else { !age }, text("sandboxID"))
        }
        "sandboxes" => format!("{}-{}", text("created"), text("id")),
        "images" => text("id").trim_start_matches("sha256:").into(),
        "pools" => text("template").into(),
        _ => item["name"].as_str().unwrap_or(text("snapshotID")).into(),
    }
}

/// All that its node's Lease says of a sandbox, in the shape of the rest.
fn unreachable(member: &Member, sandbox: Listed) -> Value {
    json!({
        "id": sandbox.id, "name": sandbox.name, "status": "unreachable", "error": member.unreachable().message,
        "created": crate::time(SystemTime::UNIX_EPOCH + Duration::from_millis(sandbox.created)),
        "exit_code": null, "image": "", "origin": null, "cpus": 0, "memory_mib": 0, "disk_mib": 0, "labels": {},
        "network": firesteel_platform::Network::default(), "code_disks": [], "volumes": [],
        "lifetime": firesteel_platform::Lifetime::default(), "failover_seconds": null,
        "paused_because": null, "moving_to": null,
    })
}

/// The first of those after the query's `after`, and the `next` of that page.
pub fn page(
    head: &Head,
    mut all: BTreeMap<String, Value>,
    has_more: bool,
) -> Answer<(Vec<Value>, Option<String>)> {
    let limit = head
        .query("limit")
        .map_or(Some(100), |it| it.parse().ok())
        .filter(|it| (1..=1000).contains(it));
    let limit = limit.ok_or_else(|| Code::InvalidRequest.saying("a page has 1 to 1000 items"))?;
    let after = head.query("after");
    all.retain(|key, _| Some(key) > after.as_ref());
    let next =
        all.keys().take(limit).next_back().filter(|_| has_more || all.len() > limit).cloned();
    Ok((all.into_values().take(limit).collect(), next))
}

impl Gateway {
    pub(super) async fn list(
        &'static self,
        tenant: &str,
        kind: &str,
        call: &mut Call,
    ) -> Answer<Response> {
        let head = call.head.get(call.head.path.clone());
        let is_e2b = head.path.starts_with("/e2b/");
        let is_ascending = head.query("order").is_some_and(|it| it == "asc");
        let (mut all, mut has_more) = (BTreeMap::<String, Value>::new(), false);
        let (live, mut silent): (Vec<_>, Vec<_>) =
            self.all().into_iter().partition(|it| it.is_live());
        for (member, answer) in self.send_to_all(live, &head).await {
            let Some((response, mut page)) = answer.filter(|it| !it.0.status().is_server_error())
            else {
                silent.push(member);
                continue;
            };
            has_more |= page["next"].is_string() || response.headers().contains_key(NEXT);
            let items = if page.is_object() { page["items"].take() } else { page };
            let Value::Array(items) = items else { return Ok(response) };
            for item in items {
                // A node may still have the sleeping or paused copy of what has woken elsewhere.
                let own = all.entry(key(kind, &item, is_ascending)).or_default();
                if own.is_null() || own["status"] == "asleep" || own["paused_because"].is_string() {
                    *own = item;
                }
            }
        }
        if silent.len() == self.all().len() {
            return Err(Code::Unreachable.saying("no node can be reached"));
        }
        for member in silent
            .iter()
            .filter(|_| kind == "sandboxes" && !is_e2b && head.query("label").is_none())
        {
            for (_, listed) in member.residents().into_iter().filter(|it| it.0 == tenant) {
                let item = unreachable(member, listed);
                all.entry(key(kind, &item, true)).or_insert(item);
            }
        }
        let (items, next) = page(&head, all, has_more)?;
        let missing = (!silent.is_empty())
            .then(|| [("firesteel-unreachable-nodes", silent.len().to_string())]);
        Ok(match is_e2b {
            true => (missing, next.map(|it| [(NEXT, it)]), Json(items)).into_response(),
            false => (missing, Json(json!({ "items": items, "next": next }))).into_response(),
        })
    }
}
