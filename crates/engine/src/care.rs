//! How a VM is looked after while it runs: its health check, and when it starts again.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use firesteel_image::Healthcheck;
use serde::{Deserialize, Serialize};

/// After a run of this length, the next restart comes at once again.
const STEADY: Duration = Duration::from_secs(10);
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(60)];
/// If a restart is this late, the keeper that was to see to it has been killed.
const OVERDUE: Duration = Duration::from_secs(30);
const LONGEST: Duration = Duration::from_secs(365 * 86400);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HealthCheck {
    pub argv: Vec<String>,
    pub interval: Duration,
    pub timeout: Duration,
    /// Until the first success or the end of this, failures do not count, and `start_interval` holds.
    pub start_period: Duration,
    pub start_interval: Duration,
    /// So many failures in a row make it unhealthy.
    pub retries: u32,
}

/// What a user gives in place of the image's own settings. Zero is as none.
#[derive(Clone, Debug, Default)]
pub struct HealthChanges {
    /// As in [`Healthcheck`].
    pub test: Vec<String>,
    pub interval: Option<Duration>,
    pub timeout: Option<Duration>,
    pub start_period: Option<Duration>,
    pub start_interval: Option<Duration>,
    pub retries: u32,
}

impl HealthChanges {
    pub fn over(&self, image: Option<&Healthcheck>) -> Result<Option<HealthCheck>> {
        let image = image.cloned().unwrap_or_default();
        let argv = match &(if self.test.is_empty() { &image.test } else { &self.test })[..] {
            [] => return Ok(None),
            [kind, ..] if kind == "NONE" => return Ok(None),
            [kind, words @ ..] if kind == "CMD" && !words.is_empty() => words.into(),
            [kind, script @ ..] if kind == "CMD-SHELL" => {
                [&["/bin/sh".into(), "-c".into()], script].concat()
            }
            _ => bail!("a health check is NONE, or CMD or CMD-SHELL and then a command"),
        };
        let time = |own: Option<Duration>, nanos: i64, usual: u64| {
            let given = own
                .into_iter()
                .chain(nanos.try_into().map(Duration::from_nanos))
                .find(|it| !it.is_zero());
            given.unwrap_or(Duration::from_secs(usual)).clamp(Duration::ZERO, LONGEST)
        };
        Ok(Some(HealthCheck {
            argv,
            interval: time(self.interval, image.interval, 30),
            timeout: time(self.timeout, image.timeout, 30),
            start_period: time(self.start_period, image.start_period, 0),
            start_interval: time(self.start_interval, image.start_interval, 5),
            retries: [self.retries, image.retries.try_into().unwrap_or(0)]
                .into_iter()
                .find(|&it| it > 0)
                .unwrap_or(3),
        }))
    }
}

impl HealthCheck {
    pub(crate) fn check(&self) -> Result<()> {
        let is_fit = |time: &Duration| (Duration::from_millis(1)..=LONGEST).contains(time);
        ensure!(
            [self.interval, self.timeout, self.start_interval].iter().all(is_fit),
            "a health check's intervals and timeout are from 1 ms to a year"
        );
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    #[default]
    Starting,
    Healthy,
    /// With what the check that settled it has said.
    Unhealthy(String),
}

impl Health {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Healthy => "healthy",
            Self::Unhealthy(_) => "unhealthy",
        }
    }
}

/// None starts a VM that was told to stop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    #[default]
    No,
    Always,
    /// At most so often.
    OnFailure(Option<u32>),
}

impl FromStr for Restart {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.split_once(':').unwrap_or((text, "0")) {
            ("no" | "false", "0") => Self::No,
            // They differ only when a daemon starts.
            ("always" | "unless-stopped", "0") => Self::Always,
            ("on-failure", most) => Self::OnFailure(
                Some(most.parse().context("it takes a count")?).filter(|&most| most > 0),
            ),
            _ => bail!("{text:?} is not no, always, unless-stopped or on-failure[:COUNT]"),
        })
    }
}

/// Those since a user last started the VM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restarts {
    pub count: u32,
    /// The wait before the latest.
    pause: Duration,
    /// That of the next, if the VM has stopped and is to start again.
    pub(crate) due: Option<SystemTime>,
}

impl Restarts {
    /// For a VM that has ended by itself with `code`, after a run of this `length`.
    pub(crate) fn plan(&mut self, policy: Restart, code: u8, length: Duration) {
        let is_wanted = match policy {
            Restart::No => false,
            Restart::Always => true,
            Restart::OnFailure(most) => code != 0 && most.is_none_or(|most| self.count < most),
        };
        self.pause =
            if length >= STEADY { PAUSES[0] } else { (self.pause * 2).clamp(PAUSES[0], PAUSES[1]) };
        self.due = is_wanted.then(|| SystemTime::now() + self.pause);
    }

    /// For how long the next can still be counted on.
    pub(crate) fn time_left(&self) -> Option<Duration> {
        (self.due? + OVERDUE).duration_since(SystemTime::now()).ok()
    }

    pub fn is_pending(&self) -> bool {
        self.time_left().is_some()
    }
}
