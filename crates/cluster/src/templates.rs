//! Templates as custom resources. The snapshot of each is in the object store.

use anyhow::{Context, Result};
use firesteel_net::policy::Policy;
use firesteel_platform::{Definition, Template};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::hints::mark;
use crate::kubernetes::{self, Object};

#[derive(Clone, Deserialize)]
pub struct Resource {
    #[serde(skip)]
    pub object: String,
    #[serde(skip)]
    pub generation: i64,
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    pub tenant: String,
    /// By default the resource's own.
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub definition: Definition,
    /// The most that its set-up may reach. The API sets that of its caller's token.
    #[serde(default)]
    pub policy: Policy,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: i64,
    /// The last that could be built.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<Template>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Resource {
    pub fn read(object: &Object) -> Result<Self> {
        let name = kubernetes::name(object);
        let mut own = Self::deserialize(&object.data)
            .with_context(|| format!("cannot use the SandboxTemplate {name}"))?;
        (own.object, own.generation) = (name.into(), object.metadata.generation.unwrap_or(1));
        if own.spec.name.is_empty() {
            own.spec.name = name.into();
        }
        Ok(own)
    }

    pub fn is_due(&self) -> bool {
        self.status.observed_generation < self.generation
    }
}

/// For the resource of a template that has none yet.
pub fn object_name(tenant: &str, name: &str) -> String {
    let plain = format!("{tenant}-{name}").replace(['_', '.'], "-").to_lowercase();
    format!("{plain:.200}-{:016x}", mark(&[tenant, name]))
}

/// Without the fields that are null, which Kubernetes would refuse.
pub fn plain(content: impl Serialize) -> Value {
    fn prune(value: &mut Value) {
        if let Value::Object(fields) = value {
            fields.retain(|_, it| !it.is_null());
            fields.values_mut().for_each(prune);
        }
    }
    let mut value = json!(content);
    prune(&mut value);
    value
}
