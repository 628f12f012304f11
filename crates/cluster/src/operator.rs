//! What an operator does to a cluster, with their own Kubernetes account.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use firesteel_platform::{Grant, Keyring, Token, Tokens};
use serde::Serialize;
use serde_json::json;
use tokio::runtime::Runtime;

use crate::kubernetes::{Kubernetes, status};
use crate::report::Lease;
use crate::tokens;

pub struct Operator {
    cluster: Kubernetes,
    runtime: Runtime,
}

/// A node, as its Lease has it.
#[derive(Serialize)]
pub struct Standing {
    pub name: String,
    pub address: String,
    /// `ready`, `failing`, `draining`, `drained` or `unreachable`.
    pub status: &'static str,
    pub sandboxes: usize,
    pub free_memory_mib: u64,
    pub error: Option<String>,
}

impl Standing {
    fn of(lease: Lease) -> Self {
        let (is_fresh, Lease { node, report, .. }) = (lease.seems_fresh(), lease);
        let sandboxes = report.counts.values().sum();
        let status = match &report {
            _ if !is_fresh => "unreachable",
            it if it.is_draining && sandboxes == 0 => "drained",
            it if it.is_draining => "draining",
            it if it.trouble.is_some() => "failing",
            _ => "ready",
        };
        let (free_memory_mib, error) = (report.free_memory_mib, report.obstacle.or(report.trouble));
        Self { name: node, address: report.address, status, sandboxes, free_memory_mib, error }
    }
}

impl Operator {
    pub fn new(namespace: Option<String>) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { cluster: runtime.block_on(Kubernetes::find(namespace))?, runtime })
    }

    pub fn nodes(&self) -> Result<Vec<Standing>> {
        let leases = self.runtime.block_on(self.cluster.leases().list())?;
        leases.iter().map(|it| Lease::read(it).map(Standing::of)).collect()
    }

    fn node(&self, name: &str) -> Result<Standing> {
        let found = self.nodes()?.into_iter().find(|it| it.name == name);
        found.with_context(|| {
            format!("there is no node {name}; `firesteel cluster nodes` lists them")
        })
    }

    pub fn cordon(&self, node: &str, is_cordoned: bool) -> Result<()> {
        let change = json!({ "spec": { "unschedulable": is_cordoned } });
        self.node(node)?;
        self.runtime.block_on(self.cluster.node(node).merge(node, change)).map(drop)
    }

    /// Returns once the node has no sandbox.
    pub fn drain(&self, node: &str, patience: Duration) -> Result<()> {
        let began = Instant::now();
        self.cordon(node, true)?;
        loop {
            let Standing { status, sandboxes, error, .. } = self.node(node)?;
            match (status, error) {
                ("drained", _) => return Ok(()),
                ("unreachable", _) => bail!("{node} is unreachable, and can move nothing"),
                ("draining", Some(error)) => {
                    bail!("{node} still has {sandboxes} sandboxes, and goes on trying: {error}")
                }
                _ => ensure!(began.elapsed() < patience, "{node} still has {sandboxes} sandboxes"),
            }
            thread::sleep(Duration::from_secs(1));
        }
    }
}

impl Keyring for Operator {
    fn create(&self, name: &str, tenant: &str, life: Duration, grant: Grant) -> Result<String> {
        let (secret, token) = Token::mint(name, tenant, life, grant)?;
        let (object, content) =
            (tokens::secret_name(name), tokens::secret(&Tokens::key(&secret), &token)?);
        match self.runtime.block_on(self.cluster.tokens().create(&object, content)) {
            Err(error) if status(&error) == Some(409) => {
                bail!("a token named {name} exists; revoke it, or choose another name")
            }
            made => made.map(|_| secret),
        }
    }

    fn list(&self) -> Result<Vec<Token>> {
        let secrets = self.runtime.block_on(self.cluster.tokens().list())?;
        secrets.iter().map(|it| Ok(tokens::read(it)?.1)).collect()
    }

    fn revoke(&self, name: &str) -> Result<()> {
        match self.runtime.block_on(self.cluster.tokens().delete(&tokens::secret_name(name))) {
            Err(error) if status(&error) == Some(404) => {
                bail!("there is no token {name}; `firesteel cluster token ls` lists them")
            }
            done => done,
        }
    }
}
