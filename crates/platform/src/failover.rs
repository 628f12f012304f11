//! The choice of failover, which is a label, and so goes wherever its VM and the VM's copies do.

use std::time::Duration;

use anyhow::{Result, ensure};
use firesteel_engine::Record;
use firesteel_proto::agent::FailureKind::Invalid;

use crate::NewSandbox;

const LABEL: &str = "firesteel.failover";

/// How often a VM is to be saved to the store, if it has failover.
pub fn checkpoint_interval(vm: &Record) -> Option<Duration> {
    vm.spec.labels.get(LABEL)?.parse().ok().map(Duration::from_secs)
}

impl NewSandbox {
    pub(crate) fn failover_label(&self) -> Result<Option<(String, String)>> {
        let Some(seconds) = self.failover_seconds else { return Ok(None) };
        ensure!(seconds > 0, Invalid.saying("failover_seconds is at least 1"));
        ensure!(
            self.shares.is_empty() && self.volumes.iter().all(|it| it.name.is_none()),
            Invalid.saying("shares and named volumes are one node's, and so rule out failover")
        );
        Ok(Some((LABEL.into(), seconds.to_string())))
    }
}
