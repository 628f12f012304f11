//! The pools that a tenant has asked for. A server keeps them filled.

use anyhow::{Result, ensure};
use firesteel_engine::Document;
use firesteel_proto::agent::FailureKind::{Invalid, Missing};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Grant, Space};

const LARGEST: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pool {
    pub template: String,
    pub size: usize,
    /// That of whoever has set it, under which its VMs start.
    pub grant: Grant,
}

impl Document for Pool {
    const FILE: &str = "pools";
    const FORMAT: u32 = 1;
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PoolStatus {
    pub template: String,
    pub size: usize,
    /// How many VMs are waiting. Only a server knows.
    pub ready: Option<usize>,
    /// Why the last start has failed.
    pub error: Option<String>,
}

impl Space {
    pub fn set_pool(&self, pool: &Pool) -> Result<()> {
        self.template(&pool.template)?;
        ensure!(
            (1..=LARGEST).contains(&pool.size),
            Invalid.saying(format_args!("a pool has 1 to {LARGEST} VMs"))
        );
        self.pools.put(&pool.template, pool)
    }

    /// Sandboxes that came from it are not affected.
    pub fn remove_pool(&self, template: &str) -> Result<()> {
        ensure!(
            self.pools.remove(template)?,
            Missing.saying(format_args!("there is no pool of {template}"))
        );
        self.pools.sync()
    }

    /// As they are with no server.
    pub fn pools(&self) -> Result<Vec<PoolStatus>> {
        Ok(self
            .pools
            .all()?
            .into_iter()
            .map(|Pool { template, size, .. }| PoolStatus {
                template,
                size,
                ready: None,
                error: None,
            })
            .collect())
    }
}
