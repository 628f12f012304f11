//! Listings come in pages, in the order of a key. So none repeats or skips what has stayed.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::error::{Answer, Code};

const USUAL: usize = 100;
const MOST: usize = 1000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The `next` of the page before.
    pub after: Option<String>,
    /// By default 100.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// It is null on the last page.
    pub next: Option<String>,
}

impl Paging {
    pub fn limit(&self) -> Answer<usize> {
        Some(self.limit.unwrap_or(USUAL))
            .filter(|it| (1..=MOST).contains(it))
            .ok_or_else(|| Code::InvalidRequest.saying("a page has 1 to 1000 items"))
    }

    pub fn of<T, V>(
        &self,
        all: Vec<T>,
        key: impl Fn(&T) -> String,
        view: impl FnMut(T) -> V,
    ) -> Answer<Json<Page<V>>> {
        let (limit, keyed) = (self.limit()?, all.into_iter().map(|it| (key(&it), it)));
        let mut rest = Vec::from_iter(keyed.filter(|(key, _)| Some(key) > self.after.as_ref()));
        rest.sort_by(|a, b| a.0.cmp(&b.0));
        let next = (rest.len() > limit).then(|| rest[limit - 1].0.clone());
        Ok(Json(Page {
            items: rest.into_iter().take(limit).map(|it| it.1).map(view).collect(),
            next,
        }))
    }
}
