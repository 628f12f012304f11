//! What happens to sandboxes, as it does.

use axum::http::HeaderMap;
use axum::response::Response;
use axum::response::sse::Event;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::bodies::{event, events};
use crate::error::{Answer, Code};
use crate::extract::{Query, Who};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_events))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Resume {
    /// The id of the last event that has come. The header `Last-Event-ID` goes before this.
    after: Option<u64>,
}

impl Resume {
    pub fn point(&self, headers: &HeaderMap) -> Answer<Option<u64>> {
        let Some(given) = headers.get("last-event-id") else { return Ok(self.after) };
        given
            .to_str()
            .ok()
            .and_then(|it| it.parse().ok())
            .map(Some)
            .ok_or_else(|| Code::InvalidRequest.saying("Last-Event-ID is no number"))
    }
}

/// Stream the changes to sandboxes, from now or from where an earlier stream ended.
#[utoipa::path(get, path = "/v1/events", tag = "sandboxes", params(Resume), responses((status = 200, description = "Events, each an `Event`", content_type = "text/event-stream")))]
async fn get_events(
    Who(caller): Who,
    headers: HeaderMap,
    Query(resume): Query<Resume>,
) -> Answer<Response> {
    let last = caller.tenant.events.last();
    let start = resume.point(&headers)?.map_or(last, |given| given.min(last));
    let rest = stream::unfold((caller.tenant, start), async |(tenant, last)| {
        let next = tenant.events.after(last).await;
        Some((event(&next).id(next.id.to_string()), (tenant, next.id)))
    });
    // A client that is cut off before the first event then knows where to carry on.
    Ok(events(stream::iter([Event::default().id(start.to_string())]).chain(rest)))
}
