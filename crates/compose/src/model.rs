//! Those keys of a project that a VM can honour, in their long forms.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use firesteel_proto::ByteSize;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::Variables;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Model {
    pub services: BTreeMap<String, Service>,
    pub networks: BTreeMap<String, Network>,
    pub volumes: BTreeMap<String, Volume>,
    pub secrets: BTreeMap<String, Content>,
    pub configs: BTreeMap<String, Content>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Service {
    pub image: Option<String>,
    pub build: Option<Build>,
    pub pull_policy: Option<String>,
    pub platform: Option<String>,
    pub command: Option<Vec<String>>,
    pub entrypoint: Option<Vec<String>>,
    /// One without a value is unset.
    pub environment: BTreeMap<String, Option<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub tty: bool,
    pub stdin_open: bool,
    pub attach: Option<bool>,
    pub hostname: Option<String>,
    pub container_name: Option<String>,
    pub labels: Variables,
    pub ports: Vec<Port>,
    pub networks: BTreeMap<String, Option<Attachment>>,
    pub network_mode: Option<String>,
    pub links: Vec<String>,
    pub extra_hosts: Vec<String>,
    pub dns: Vec<String>,
    pub dns_search: Vec<String>,
    pub volumes: Vec<Mount>,
    pub tmpfs: Vec<String>,
    pub secrets: Vec<Grant>,
    pub configs: Vec<Grant>,
    pub read_only: bool,
    #[serde(deserialize_with = "size")]
    pub shm_size: Option<ByteSize>,
    pub healthcheck: Health,
    pub depends_on: BTreeMap<String, Need>,
    pub restart: Option<String>,
    pub stop_signal: Option<String>,
    #[serde(deserialize_with = "time")]
    pub stop_grace_period: Option<Duration>,
    #[serde(deserialize_with = "size")]
    pub mem_limit: Option<ByteSize>,
    pub cpus: Option<f64>,
    pub cpu_count: Option<f64>,
    pub scale: Option<usize>,
    pub deploy: Deploy,
    /// A number, or `soft` and `hard`.
    pub ulimits: BTreeMap<String, Value>,
    pub sysctls: Variables,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Build {
    pub context: String,
    pub dockerfile: Option<String>,
    pub dockerfile_inline: Option<String>,
    pub target: Option<String>,
    pub args: Variables,
    pub labels: Variables,
    pub additional_contexts: Variables,
    pub network: Option<String>,
    pub extra_hosts: Vec<String>,
    pub secrets: Vec<Grant>,
    pub ssh: Vec<String>,
    pub tags: Vec<String>,
    pub platforms: Vec<String>,
    pub no_cache: bool,
    pub pull: bool,
}

#[derive(Debug, Deserialize)]
pub struct Port {
    pub host_ip: Option<String>,
    pub published: Option<String>,
    pub target: u16,
    pub protocol: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Attachment {
    pub aliases: Vec<String>,
    pub ipv4_address: Option<std::net::Ipv4Addr>,
}

#[derive(Debug, Deserialize)]
pub struct Mount {
    #[serde(rename = "type")]
    pub kind: String,
    pub source: Option<String>,
    pub target: String,
    #[serde(default)]
    pub read_only: bool,
    /// The short form has this, and so makes a folder that is missing.
    pub bind: Option<Bind>,
    #[serde(default)]
    pub volume: VolumeOptions,
    #[serde(default)]
    pub tmpfs: Tmpfs,
}

#[derive(Debug, Deserialize)]
pub struct Bind {
    pub create_host_path: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeOptions {
    pub nocopy: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Tmpfs {
    #[serde(deserialize_with = "size")]
    pub size: Option<ByteSize>,
    pub mode: Option<u16>,
}

/// A secret or a config, as a service has it.
#[derive(Debug, Deserialize)]
pub struct Grant {
    pub source: String,
    pub target: Option<String>,
    pub uid: Option<String>,
    pub gid: Option<String>,
    pub mode: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Health {
    pub test: Vec<String>,
    pub disable: bool,
    pub retries: u32,
    #[serde(deserialize_with = "time")]
    pub interval: Option<Duration>,
    #[serde(deserialize_with = "time")]
    pub timeout: Option<Duration>,
    #[serde(deserialize_with = "time")]
    pub start_period: Option<Duration>,
    #[serde(deserialize_with = "time")]
    pub start_interval: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Need {
    pub condition: Condition,
    pub required: bool,
    /// Whether it is restarted with the other.
    #[serde(default)]
    pub restart: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    #[serde(rename = "service_started")]
    Started,
    #[serde(rename = "service_healthy")]
    Healthy,
    #[serde(rename = "service_completed_successfully")]
    Completed,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Deploy {
    pub replicas: Option<usize>,
    pub resources: Resources,
    pub restart_policy: Option<RestartPolicy>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub limits: Limits,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Limits {
    pub cpus: Option<f64>,
    #[serde(deserialize_with = "size")]
    pub memory: Option<ByteSize>,
}

#[derive(Debug, Deserialize)]
pub struct RestartPolicy {
    pub condition: Option<String>,
    pub max_attempts: Option<u32>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Network {
    pub name: String,
    pub driver: Option<String>,
    pub external: bool,
    pub internal: bool,
    pub ipam: Ipam,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Ipam {
    pub driver: Option<String>,
    pub config: Vec<Pool>,
}

#[derive(Debug, Deserialize)]
pub struct Pool {
    pub subnet: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Volume {
    pub name: String,
    pub driver: Option<String>,
    pub external: bool,
}

/// A secret or a config.
#[derive(Debug, Deserialize)]
pub struct Content {
    pub file: Option<PathBuf>,
    pub environment: Option<String>,
    pub content: Option<String>,
}

/// Zero and -1 stand for none.
fn size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<ByteSize>, D::Error> {
    Ok(String::deserialize(input)?.parse().ok().filter(|&bytes| bytes > 0).map(ByteSize))
}

fn time<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    humantime::parse_duration(&String::deserialize(input)?).map(Some).map_err(D::Error::custom)
}
