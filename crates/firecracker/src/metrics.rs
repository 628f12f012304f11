//! Metrics: a line of JSON each minute. A count is of what has happened since the line before.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::config::{self, Config};
use crate::log::{Log, open_output};
use crate::machine::{Kind, Machine};

const INTERVAL: Duration = Duration::from_secs(60);

/// The names come from the VMM, which is not trusted.
const LONGEST_NAME: usize = 32;
const MOST_TOTALS: usize = 1024;

/// By group and name.
type Table = BTreeMap<(String, String), u64>;

#[derive(Default)]
pub struct Metrics {
    /// With the fields that start each line.
    output: Option<(File, Value)>,
    pub due: Option<Instant>,
    counts: Table,
    /// These keep their last value.
    gauges: Table,
    /// The devices' own totals, as of the last line.
    totals: Table,
}

impl Metrics {
    pub fn open(&mut self, wish: config::Metrics, id: &str) -> Result<()> {
        ensure!(self.output.is_none(), "the metrics can be set up only once");
        let mut fields = if wish.emit_id { json!({ "id": id }) } else { json!({}) };
        wish.properties.into_iter().for_each(|it| fields["properties"] = json!(it));
        self.output = Some((open_output(&wish.metrics_path)?, fields));
        Ok(())
    }

    pub fn count(&mut self, group: &str, name: &str, amount: u64) {
        *self.counts.entry((group.into(), name.into())).or_default() += amount;
    }

    pub fn set(&mut self, group: &str, name: &str, time: Duration) {
        self.gauges.insert((group.into(), name.into()), time.as_micros() as u64);
    }

    pub fn write(&mut self, machine: &mut Machine, config: &Config, log: &mut Log) -> Result<()> {
        let Some((_, fields)) = &self.output else { return Ok(()) };
        let mut line = fields.clone();
        self.due = Some(Instant::now() + INTERVAL);
        self.count("logger", "missed_log_count", std::mem::take(&mut log.missed));
        for (kind, id, slot) in config.slots().filter(|it| it.0 != Kind::Pmem) {
            let all = if kind == Kind::Drive { "block" } else { "net" };
            let own = format!("{all}_{id}");
            for (name, total) in machine.vmm.figures(slot.context("a device has no slot")?)?.0 {
                let is_sane = name.len() <= LONGEST_NAME && self.totals.len() < MOST_TOTALS;
                ensure!(is_sane, "the VMM tells of figures that no device has");
                let before = self.totals.insert((own.clone(), name.clone()), total).unwrap_or(0);
                [all, &own]
                    .into_iter()
                    .for_each(|group| self.count(group, &name, total.saturating_sub(before)));
            }
        }
        line["utc_timestamp_ms"] = json!(SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64);
        self.counts
            .iter_mut()
            .for_each(|((group, name), count)| line[group][name] = std::mem::take(count).into());
        self.gauges.iter().for_each(|((group, name), value)| line[group][name] = (*value).into());
        let written = self
            .output
            .iter_mut()
            .try_for_each(|(file, _)| file.write_all(format!("{line}\n").as_bytes()));
        written.context("cannot write the metrics")
    }
}
