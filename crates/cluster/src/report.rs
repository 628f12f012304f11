//! What a node says of itself, in its Lease or to a gateway that asks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use firesteel_engine::{Document, parse_document, print_document};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::hints::mark;
use crate::kubernetes::{self, KIND, Object};

const ANNOTATION: &str = "cluster.firesteel/report";
/// An object's annotations can have 256 KiB together.
const LONGEST: usize = 250 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// Its host and port.
    pub address: String,
    pub lease_seconds: u64,
    /// Why it can start nothing.
    pub trouble: Option<String>,
    pub is_draining: bool,
    /// Why a drain has left something behind.
    pub obstacle: Option<String>,
    pub cpus: u32,
    /// Beyond what it keeps free.
    pub free_memory_mib: u64,
    /// The [`stock`] marks of its templates, images, pools and volumes.
    pub stock: BTreeSet<u32>,
    /// How many sandboxes each tenant has.
    pub counts: BTreeMap<String, usize>,
    /// Those sandboxes, as far as a Lease can hold them.
    pub roster: BTreeMap<String, Vec<Listed>>,
}

impl Document for Report {
    const FILE: &str = ANNOTATION;
    const FORMAT: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(String, String, u64, bool)", into = "(String, String, u64, bool)")]
pub struct Listed {
    pub id: String,
    pub name: String,
    /// In milliseconds since the Unix epoch.
    pub created: u64,
    /// Whether another node could wake it from the store.
    pub is_stowed: bool,
}

impl From<(String, String, u64, bool)> for Listed {
    fn from((id, name, created, is_stowed): (String, String, u64, bool)) -> Self {
        Self { id, name, created, is_stowed }
    }
}

impl From<Listed> for (String, String, u64, bool) {
    fn from(it: Listed) -> Self {
        (it.id, it.name, it.created, it.is_stowed)
    }
}

/// `kind` is `source` for templates and images, `pool` or `volume`.
pub fn stock(kind: &str, tenant: &str, name: &str) -> u32 {
    mark(&[kind, tenant, name]) as u32
}

/// A Lease, as it has been read.
pub struct Lease {
    pub node: String,
    pub renewed: SystemTime,
    pub report: Report,
}

impl Report {
    pub fn lease(&self) -> Duration {
        Duration::from_secs(self.lease_seconds)
    }

    pub fn is_open(&self) -> bool {
        self.trouble.is_none() && !self.is_draining
    }

    pub fn listed(&self) -> impl Iterator<Item = (&str, &Listed)> {
        self.roster.iter().flat_map(|(tenant, all)| all.iter().map(move |it| (&**tenant, it)))
    }

    /// What does not fit is left out: first the stock, and then sandboxes that nobody could rescue.
    fn text(mut self) -> Result<String> {
        loop {
            let text = print_document(&self)?;
            let longest = self.roster.values_mut().max_by_key(|it| it.len());
            match longest.filter(|it| !it.is_empty()) {
                _ if text.len() <= LONGEST => return Ok(String::from_utf8(text)?),
                _ if self.stock.len() > 4096 => {
                    drop(self.stock.split_off(&(self.stock.last().unwrap_or(&0) / 2)))
                }
                Some(all) => {
                    all.sort_by_key(|it| !it.is_stowed);
                    all.truncate(all.len() * 9 / 10);
                }
                None => anyhow::bail!("this node has too many tenants for its Lease"),
            }
        }
    }

    /// With the uid of its Node, it goes when that does.
    pub fn into_lease(self, node: &str, owner_uid: Option<&str>) -> Result<Value> {
        let owner = |uid| json!({ "apiVersion": "v1", "kind": "Node", "name": node, "uid": uid });
        let owners = Vec::from_iter(owner_uid.map(owner));
        let renewed = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        Ok(json!({
            "spec": { "holderIdentity": node, "leaseDurationSeconds": self.lease_seconds, "renewTime": renewed },
            "metadata": { "labels": { KIND: "node" }, "annotations": { ANNOTATION: self.text()? }, "ownerReferences": owners },
        }))
    }
}

impl Lease {
    pub fn read(object: &Object) -> Result<Self> {
        let node = kubernetes::name(object);
        let read = || {
            let text = object.metadata.annotations.as_ref().and_then(|all| all.get(ANNOTATION));
            let renewed = object.data["spec"]["renewTime"].as_str().unwrap_or_default();
            anyhow::Ok(Self {
                node: node.into(),
                renewed: humantime::parse_rfc3339(renewed)?,
                report: parse_document(text.context("it has no report")?.as_bytes())?,
            })
        };
        read().with_context(|| format!("cannot read the Lease {node}"))
    }

    /// By this machine's clock, so nothing that must be safe depends on it.
    pub fn seems_fresh(&self) -> bool {
        self.renewed + self.report.lease() > SystemTime::now()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 16, failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_report_of_any_size_fits_its_lease_and_keeps_what_can_be_rescued(count in 0..9000u64, name in "[a-zA-Z_.-]{1,40}", trouble: Option<String>) {
            let listed = |at: u64| Listed { id: format!("{at:012x}"), name: name.clone(), created: at << 30, is_stowed: at.is_multiple_of(10) };
            let report = Report { trouble, lease_seconds: 30, roster: [("acme".into(), (0..count).map(listed).collect())].into(), ..Report::default() };
            let object: Object = serde_json::from_value(report.clone().into_lease("a", None).unwrap()).unwrap();
            prop_assert!(object.metadata.annotations.as_ref().unwrap()[ANNOTATION].len() <= LONGEST);
            let lease = Lease::read(&object).unwrap();
            let stowed = |it: &Report| it.listed().filter(|it| it.1.is_stowed).count();
            prop_assert_eq!(stowed(&lease.report), stowed(&report));
            prop_assert!(count > 3000 || lease.report == report);
        }
    }
}
