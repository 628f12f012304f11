//! An image's configuration (OCI image-spec, config.md).

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer, Serialize};

use crate::manifest::Platform;
use crate::{Digest, limits};

/// How an image asks to be run. What it leaves out is empty or `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Settings {
    #[serde(deserialize_with = "nullable")]
    pub entrypoint: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    pub cmd: Vec<String>,
    /// `NAME=value` pairs.
    #[serde(deserialize_with = "nullable")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "non_empty")]
    pub user: Option<String>,
    #[serde(deserialize_with = "non_empty")]
    pub working_dir: Option<String>,
    #[serde(deserialize_with = "non_empty")]
    pub stop_signal: Option<String>,
    /// Its keys are `PORT`, `PORT/tcp` or `PORT/udp`.
    #[serde(deserialize_with = "nullable")]
    pub exposed_ports: serde_json::Map<String, serde_json::Value>,
    /// Its keys are paths.
    #[serde(deserialize_with = "nullable")]
    pub volumes: serde_json::Map<String, serde_json::Value>,
    pub healthcheck: Option<Healthcheck>,
}

/// Docker's addition to the format. Times are in nanoseconds, and zero stands for the usual value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Healthcheck {
    /// `NONE`, `CMD` and the words, or `CMD-SHELL` and a script.
    #[serde(deserialize_with = "nullable")]
    pub test: Vec<String>,
    pub interval: i64,
    pub timeout: i64,
    pub start_period: i64,
    pub start_interval: i64,
    pub retries: i64,
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    pub platform: Platform,
    pub created: Option<String>,
    #[serde(default, rename = "config", deserialize_with = "nullable")]
    pub settings: Settings,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub(crate) struct RootFs {
    /// The digests of the uncompressed layers, lowest first.
    #[serde(default, deserialize_with = "nullable")]
    pub diff_ids: Vec<Digest>,
}

impl Config {
    pub fn parse(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json).context("the configuration is not that of a container image")
    }

    /// Refuses an image that this machine cannot run, before any layer is read.
    pub fn check(&self) -> Result<()> {
        let (own, host) = (&self.platform, Platform::host());
        ensure!(own.is_host(), "the image is for {own}, and this machine runs {host}");
        let (layers, most) = (self.rootfs.diff_ids.len(), limits::LAYERS);
        ensure!(layers <= most, "the image has {layers} layers; the limit is {most}");
        Ok(())
    }
}

/// Go writes an empty list or object as `null`.
pub(crate) fn nullable<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

pub(crate) fn non_empty<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(input)?.filter(|text| !text.is_empty()))
}
