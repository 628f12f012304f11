//! Templates, and their pools.

use axum::Json;
use axum::http::StatusCode;
use firesteel_platform::{Definition, PoolStatus, Template};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use super::paging::{Page, Paging};
use crate::error::{Answer, Code};
use crate::extract::{Input, Name, Query, Who};
use crate::progress;
use crate::seats::blocking;

pub fn routes() -> Routes {
    let all = [
        routes!(list_templates),
        routes!(put_template, get_template, remove_template),
        routes!(list_pools),
        routes!(put_pool, get_pool, remove_pool),
    ];
    all.into_iter().fold(Routes::new(), Routes::routes)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PoolSize {
    #[schema(minimum = 1, maximum = 1000)]
    size: usize,
}

/// Make a template, or replace it. If one with the same inputs is there, nothing is built.
#[utoipa::path(put, path = "/v1/templates/{name}", tag = "templates", request_body = Definition, responses((status = 200, description = "The template, which is ready", body = Template)))]
async fn put_template(
    Who(caller): Who,
    Name(name): Name,
    Input(definition): Input<Definition>,
) -> Answer<Json<Template>> {
    let (progress, _cancel) = progress::watch();
    blocking(move || {
        progress
            .explain(caller.space().create_template(
                &caller.store()?,
                &name,
                definition,
                &caller.build_options()?,
                &progress,
            ))
            .map(Json)
    })
    .await
}

/// List templates.
#[utoipa::path(get, path = "/v1/templates", tag = "templates", params(Paging), responses((status = 200, description = "A page of them", body = Page<Template>)))]
async fn list_templates(
    Who(caller): Who,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<Template>>> {
    paging.of(blocking(move || caller.space().templates()).await?, |it| it.name.clone(), |it| it)
}

/// Inspect a template.
#[utoipa::path(get, path = "/v1/templates/{name}", tag = "templates", responses((status = 200, description = "The template", body = Template)))]
async fn get_template(Who(caller): Who, Name(name): Name) -> Answer<Json<Template>> {
    Ok(Json(caller.space().template(&name)?))
}

/// Remove a template that has no pool. Its sandboxes are not affected.
#[utoipa::path(delete, path = "/v1/templates/{name}", tag = "templates", responses((status = 204, description = "It is gone")))]
async fn remove_template(Who(caller): Who, Name(name): Name) -> Answer<StatusCode> {
    blocking(move || {
        caller.space().remove_template(&caller.store()?, &name).map(|()| StatusCode::NO_CONTENT)
    })
    .await
}

/// Keep so many VMs of the template of this name waiting.
#[utoipa::path(put, path = "/v1/pools/{name}", tag = "templates", request_body = PoolSize, responses((status = 200, description = "The pool, which fills from now on", body = PoolStatus)))]
async fn put_pool(
    Who(caller): Who,
    Name(name): Name,
    Input(wish): Input<PoolSize>,
) -> Answer<Json<PoolStatus>> {
    let (own, template) = (caller.clone(), name.clone());
    blocking(move || own.set_pool(template, wish.size)).await?;
    get_pool(Who(caller), Name(name)).await
}

/// List pools.
#[utoipa::path(get, path = "/v1/pools", tag = "templates", params(Paging), responses((status = 200, description = "A page of them", body = Page<PoolStatus>)))]
async fn list_pools(
    Who(caller): Who,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<PoolStatus>>> {
    paging.of(blocking(move || caller.tenant.pools()).await?, |it| it.template.clone(), |it| it)
}

/// Inspect a pool.
#[utoipa::path(get, path = "/v1/pools/{name}", tag = "templates", responses((status = 200, description = "The pool", body = PoolStatus)))]
async fn get_pool(Who(caller): Who, Name(name): Name) -> Answer<Json<PoolStatus>> {
    let found =
        blocking(move || caller.tenant.pools()).await?.into_iter().find(|it| it.template == name);
    found.map(Json).ok_or_else(|| Code::NotFound.saying(format_args!("there is no pool of {name}")))
}

/// Remove a pool, and the VMs that are waiting in it.
#[utoipa::path(delete, path = "/v1/pools/{name}", tag = "templates", responses((status = 204, description = "It is gone")))]
async fn remove_pool(Who(caller): Who, Name(name): Name) -> Answer<StatusCode> {
    blocking(move || caller.space().remove_pool(&name).map(|()| StatusCode::NO_CONTENT)).await
}
