//! Figures for Prometheus.

use std::sync::Mutex;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use firesteel_platform::Newborn;
use firesteel_proto::lock;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::Shared;
use crate::error::Answer;
use crate::seats::blocking;

type Labels = Vec<(&'static str, String)>;
type Times = Family<Labels, Histogram>;

pub struct Metrics {
    registry: Mutex<Registry>,
    requests: Times,
    starts: Times,
    phases: Times,
    sandboxes: Family<Labels, Gauge>,
    pooled: Family<Labels, Gauge>,
}

impl Metrics {
    pub fn new() -> Self {
        let times =
            || Times::new_with_constructor(|| Histogram::new(exponential_buckets(0.0001, 2.0, 20)));
        let ([requests, starts, phases], [sandboxes, pooled]) =
            ([times(), times(), times()], [Family::default(), Family::default()]);
        let mut registry = Registry::with_prefix("firesteel");
        registry.register("request_seconds", "Until a response begins", requests.clone());
        registry.register(
            "start_seconds",
            "Making a sandbox, by where it comes from",
            starts.clone(),
        );
        registry.register("start_phase_seconds", "Each phase of that", phases.clone());
        registry.register("sandboxes", "By tenant and status", sandboxes.clone());
        registry.register("pool_ready", "VMs that are waiting in pools", pooled.clone());
        Self { registry: registry.into(), requests, starts, phases, sandboxes, pooled }
    }

    pub fn request(&self, method: &str, route: &str, status: StatusCode, time: Duration) {
        // A caller must not be able to make labels without end.
        let method = ["GET", "POST", "PUT", "PATCH", "DELETE"]
            .into_iter()
            .find(|it| *it == method)
            .unwrap_or("other");
        let labels = vec![
            ("method", method.into()),
            ("route", route.into()),
            ("status", status.as_str().into()),
        ];
        self.requests.get_or_create(&labels).observe(time.as_secs_f64());
    }

    pub fn start(&self, Newborn { route, timings, .. }: &Newborn) {
        self.starts
            .get_or_create(&vec![("from", (*route).into())])
            .observe(timings.total().as_secs_f64());
        for (phase, time) in &timings.phases {
            self.phases.get_or_create(&vec![("phase", phase.clone())]).observe(time.as_secs_f64());
        }
    }
}

/// Figures for Prometheus, in the OpenMetrics format.
#[utoipa::path(get, path = "/metrics", tag = "server", responses((status = 200, description = "The figures", content_type = "application/openmetrics-text", body = String)))]
pub async fn get_metrics(State(app): Shared) -> Answer<impl IntoResponse> {
    let text = blocking(move || {
        let (Metrics { sandboxes, pooled, .. }, registry, mut text) =
            (&app.metrics, lock(&app.metrics.registry), String::new());
        [sandboxes, pooled].into_iter().for_each(Family::clear);
        for tenant in app.platform.tenants() {
            let labels =
                |key, value: &str| vec![("tenant", tenant.name.clone()), (key, value.into())];
            tenant.refresh()?;
            for sandbox in tenant.sandboxes() {
                sandboxes
                    .get_or_create(&labels("status", sandbox.record(|it| it.status.name())))
                    .inc();
            }
            for pool in tenant.pools()? {
                pooled
                    .get_or_create(&labels("template", &pool.template))
                    .set(pool.ready.unwrap_or(0) as i64);
            }
        }
        prometheus_client::encoding::text::encode(&mut text, &registry)?;
        Ok(text)
    });
    Ok((
        [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        text.await?,
    ))
}
