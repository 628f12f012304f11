//! The flags that give a VM a health check, or change its image's.

use std::time::Duration;

use firesteel_engine::HealthChanges;

use crate::process_flags::duration;

#[derive(clap::Args)]
pub struct HealthFlags {
    /// A shell command that exits with 0 while the VM is healthy [default: the image's]
    #[arg(long, value_name = "COMMAND")]
    health_cmd: Option<String>,
    /// The time between checks [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    health_interval: Option<Duration>,
    /// A check that takes longer has failed [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    health_timeout: Option<Duration>,
    /// So many failures in a row make it unhealthy [default: 3]
    #[arg(long, value_name = "COUNT")]
    health_retries: Option<u32>,
    /// For this long after the start, or until a check passes, failures do not count
    #[arg(long, value_name = "TIME", value_parser = duration)]
    health_start_period: Option<Duration>,
    /// The time between checks meanwhile [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    health_start_interval: Option<Duration>,
    /// Leave out the image's health check
    #[arg(long, conflicts_with = "health_cmd")]
    no_healthcheck: bool,
}

impl HealthFlags {
    pub fn changes(&self) -> HealthChanges {
        let own = self.health_cmd.iter().flat_map(|script| ["CMD-SHELL".into(), script.clone()]);
        HealthChanges {
            test: own.chain(self.no_healthcheck.then(|| "NONE".into())).collect(),
            interval: self.health_interval,
            timeout: self.health_timeout,
            start_period: self.health_start_period,
            start_interval: self.health_start_interval,
            retries: self.health_retries.unwrap_or(0),
        }
    }

    /// Whether any flag needs a check to apply to.
    pub fn tunes(&self) -> bool {
        let HealthChanges { interval, timeout, start_period, start_interval, retries, .. } =
            self.changes();
        interval.or(timeout).or(start_period).or(start_interval).is_some() || retries > 0
    }
}
