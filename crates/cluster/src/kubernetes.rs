//! The Kubernetes API. Every kind of object is the one untyped type, which keeps the binary small.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use firesteel_server::complain;
use futures_util::StreamExt;
use kube::api::{ApiResource, ListParams, Patch, PatchParams};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Config};
use serde_json::Value;

pub type Object = kube::api::DynamicObject;

/// Of our custom resources, labels and annotations.
pub const GROUP: &str = "cluster.firesteel";
/// The label of our Leases and Secrets.
pub const KIND: &str = "cluster.firesteel/kind";
const PATIENCE: Duration = Duration::from_secs(10);
/// A watch that has been cut off without a word is noticed after about this long.
const WATCH_SECONDS: u32 = 30;

pub struct Kubernetes {
    client: Client,
    namespace: String,
}

/// The objects of one kind that are ours.
#[derive(Clone)]
pub struct Objects {
    api: Api<Object>,
    resource: ApiResource,
    filter: watcher::Config,
}

impl Kubernetes {
    /// By `KUBECONFIG`, `~/.kube/config` or the pod's service account. It must be called on a runtime.
    pub async fn find(namespace: Option<String>) -> Result<Self> {
        // Only the first to install one succeeds.
        let _ = firesteel_server::extension::provider().as_ref().clone().install_default();
        let config = Config::infer().await.context("cannot find a Kubernetes cluster")?;
        let namespace = namespace.unwrap_or(config.default_namespace.clone());
        Ok(Self { client: config.try_into()?, namespace })
    }

    fn objects(&self, group: &str, kind: &str, filter: watcher::Config) -> Objects {
        let resource = ApiResource {
            group: group.into(),
            version: "v1".into(),
            api_version: format!("{group}/v1").trim_start_matches('/').into(),
            kind: kind.into(),
            plural: kind.to_lowercase() + "s",
        };
        let api = match kind {
            "Node" => Api::all_with(self.client.clone(), &resource),
            _ => Api::namespaced_with(self.client.clone(), &self.namespace, &resource),
        };
        Objects { api, resource, filter: filter.timeout(WATCH_SECONDS) }
    }

    pub fn leases(&self) -> Objects {
        let ours = watcher::Config::default().labels(&format!("{KIND}=node"));
        self.objects("coordination.k8s.io", "Lease", ours)
    }

    pub fn tokens(&self) -> Objects {
        self.objects("", "Secret", watcher::Config::default().labels(&format!("{KIND}=token")))
    }

    pub fn templates(&self) -> Objects {
        self.objects(GROUP, "SandboxTemplate", watcher::Config::default())
    }

    pub fn node(&self, name: &str) -> Objects {
        let own = watcher::Config::default().fields(&format!("metadata.name={name}"));
        self.objects("", "Node", own)
    }
}

/// The status of the API's answer, if it has refused.
pub fn status(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref()? {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

pub fn name(object: &Object) -> &str {
    object.metadata.name.as_deref().unwrap_or_default()
}

impl Objects {
    async fn call<T>(&self, verb: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let answer = async { anyhow::Ok(tokio::time::timeout(PATIENCE, call).await??) };
        answer
            .await
            .with_context(|| format!("cannot {verb} {} in Kubernetes", self.resource.plural))
    }

    fn typed(&self, name: &str, mut content: Value) -> Value {
        content["apiVersion"] = self.resource.api_version.clone().into();
        content["kind"] = self.resource.kind.clone().into();
        content["metadata"]["name"] = name.into();
        content
    }

    pub async fn list(&self) -> Result<Vec<Object>> {
        let label_selector = self.filter.label_selector.clone();
        let filter = ListParams { label_selector, ..ListParams::default() };
        Ok(self.call("list", self.api.list(&filter)).await?.items)
    }

    pub async fn create(&self, name: &str, content: Value) -> Result<Object> {
        let object = serde_json::from_value(self.typed(name, content))?;
        self.call("create", self.api.create(&Default::default(), &object)).await
    }

    /// Makes the object, or sets these of its fields and drops those that we have set before.
    pub async fn apply(&self, name: &str, content: Value) -> Result<Object> {
        let (how, patch) =
            (PatchParams::apply("firesteel").force(), Patch::Apply(self.typed(name, content)));
        self.call("write", self.api.patch(name, &how, &patch)).await
    }

    pub async fn merge(&self, name: &str, changes: Value) -> Result<Object> {
        self.call("change", self.api.patch(name, &Default::default(), &Patch::Merge(changes))).await
    }

    pub async fn apply_status(&self, name: &str, content: Value) -> Result<Object> {
        let (how, patch) =
            (PatchParams::apply("firesteel").force(), Patch::Apply(self.typed(name, content)));
        self.call("write the status of", self.api.patch_status(name, &how, &patch)).await
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        self.call("delete", self.api.delete(name, &Default::default())).await.map(drop)
    }

    /// Tells of each object and of each change, through any outage.
    pub fn follow(self, mut take: Box<dyn FnMut(News) + Send>) {
        tokio::spawn(async move {
            let mut events = watcher::watcher(self.api, self.filter).boxed();
            // Each name, and whether the listing that is under way has had it.
            let (mut known, mut is_failing) = (BTreeMap::<String, bool>::new(), false);
            while let Some(event) = events.next().await {
                let was_failing = std::mem::replace(&mut is_failing, event.is_err());
                match event {
                    Ok(Event::Init) => known.values_mut().for_each(|is_listed| *is_listed = false),
                    Ok(Event::InitApply(object) | Event::Apply(object)) => {
                        known.insert(name(&object).into(), true);
                        take(News::Put(&object));
                    }
                    Ok(Event::Delete(object)) => {
                        known.remove(name(&object));
                        take(News::Gone(name(&object)));
                    }
                    Ok(Event::InitDone) => {
                        for (name, _) in known.extract_if(.., |_, is_listed| !*is_listed) {
                            take(News::Gone(&name));
                        }
                        take(News::Complete);
                    }
                    Err(error) => {
                        if !was_failing {
                            let kind = &self.resource.plural;
                            complain(&anyhow::anyhow!("cannot follow {kind}: {error}"));
                        }
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                }
            }
        });
    }
}

pub enum News<'a> {
    Put(&'a Object),
    Gone(&'a str),
    /// Every object has been told of.
    Complete,
}
