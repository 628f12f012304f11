//! The API's bodies. A snapshot stores [`Config`] as the API shows it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use firesteel_proto::net::Mac;
use firesteel_proto::vmm::{Bucket, Limit};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::log::Level;

/// Each is a struct whose fields are public, and that refuses any other field.
macro_rules! bodies {
    ($($(#[$outer:meta])* $name:ident { $($(#[$inner:meta])* $field:ident: $kind:ty),* $(,)? })*) => {$(
        #[derive(Clone, Deserialize)]
        $(#[$outer])*
        #[serde(deny_unknown_fields)]
        pub struct $name { $($(#[$inner])* pub $field: $kind),* }
    )*};
}

bodies! {
    /// As in `--config-file` and `GET /vm/config`.
    #[derive(Default, Serialize)]
    #[serde(rename_all = "kebab-case")]
    Config {
        balloon: Option<Balloon>,
        drives: Vec<Drive>,
        boot_source: BootSource,
        cpu_config: Option<Value>,
        #[serde(serialize_with = "null")]
        logger: Option<Logger>,
        machine_config: Option<MachineConfig>,
        #[serde(serialize_with = "null")]
        metrics: Option<Metrics>,
        mmds_config: Option<MmdsConfig>,
        #[serde(default)]
        network_interfaces: Vec<Card>,
        vsock: Option<Vsock>,
        entropy: Option<Entropy>,
        #[serde(default)]
        pmem: Vec<Pmem>,
        memory_hotplug: Option<Hotplug>,
    }

    #[derive(Serialize)]
    MachineConfig {
        vcpu_count: u8,
        mem_size_mib: u32,
        #[serde(default)]
        smt: bool,
        #[serde(skip_serializing)]
        cpu_template: Option<String>,
        #[serde(default)]
        track_dirty_pages: bool,
        #[serde(default)]
        huge_pages: HugePages,
    }

    #[derive(Default, Serialize)]
    BootSource { kernel_image_path: String, initrd_path: Option<String>, boot_args: Option<String> }

    #[derive(Serialize)]
    Drive {
        drive_id: String,
        partuuid: Option<String>,
        is_root_device: bool,
        #[serde(default)]
        cache_type: Cache,
        is_read_only: Option<bool>,
        discard: Option<bool>,
        path_on_host: Option<String>,
        rate_limiter: Option<RateLimiter>,
        io_engine: Option<Engine>,
        blk_size: Option<u32>,
        topology: Option<Topology>,
        socket: Option<String>,
    }
    #[derive(Copy, Serialize)]
    Topology { physical_block_exp: u8, alignment_offset: u8, min_io_size: u16, opt_io_size: u32 }
    DrivePatch { drive_id: String, path_on_host: Option<String>, rate_limiter: Option<RateLimiter> }

    #[derive(Serialize)]
    Pmem {
        id: String,
        path_on_host: String,
        #[serde(default)]
        root_device: bool,
        #[serde(default)]
        read_only: bool,
        rate_limiter: Option<RateLimiter>,
    }
    PmemPatch { id: String, rate_limiter: Option<RateLimiter> }

    #[derive(Serialize)]
    Card {
        iface_id: String,
        host_dev_name: String,
        guest_mac: Option<MacText>,
        mtu: Option<u16>,
        rx_rate_limiter: Option<RateLimiter>,
        tx_rate_limiter: Option<RateLimiter>,
    }
    CardPatch { iface_id: String, rx_rate_limiter: Option<RateLimiter>, tx_rate_limiter: Option<RateLimiter> }

    #[derive(Serialize)]
    Vsock {
        /// Firecracker has deprecated it, and it names nothing.
        #[serde(skip_serializing)]
        vsock_id: Option<String>,
        guest_cid: u32,
        uds_path: String,
    }

    #[derive(Serialize)]
    Entropy { rate_limiter: Option<RateLimiter> }

    #[derive(Serialize)]
    Balloon {
        amount_mib: u32,
        deflate_on_oom: bool,
        #[serde(default)]
        stats_polling_interval_s: u16,
        #[serde(default)]
        free_page_hinting: bool,
        #[serde(default)]
        free_page_reporting: bool,
    }
    BalloonPatch { amount_mib: u32 }
    StatisticsPatch { stats_polling_interval_s: u16 }

    #[derive(Serialize)]
    Hotplug {
        total_size_mib: u32,
        #[serde(default = "number::<2>")]
        block_size_mib: u32,
        #[serde(default = "number::<128>")]
        slot_size_mib: u32,
    }
    HotplugPatch { requested_size_mib: u32 }

    #[derive(Serialize)]
    MmdsConfig {
        #[serde(default)]
        version: MmdsVersion,
        network_interfaces: Vec<String>,
        ipv4_address: Option<Ipv4Addr>,
        #[serde(default)]
        imds_compat: bool,
    }

    Logger {
        log_path: Option<PathBuf>,
        level: Option<Level>,
        show_level: Option<bool>,
        show_log_origin: Option<bool>,
        module: Option<String>,
    }
    Metrics {
        metrics_path: PathBuf,
        #[serde(default)]
        emit_id: bool,
        properties: Option<BTreeMap<String, String>>,
    }
    #[derive(Default)]
    Serial { serial_out_path: Option<PathBuf>, rate_limiter: Option<TokenBucket> }

    #[derive(Copy, Default, PartialEq, Serialize)]
    RateLimiter { bandwidth: Option<TokenBucket>, ops: Option<TokenBucket> }
    #[derive(Copy, PartialEq, Serialize)]
    TokenBucket { size: u64, one_time_burst: Option<u64>, refill_time: u64 }

    ActionBody { action_type: Action }
    StateBody { state: Wanted }

    NewSnapshot {
        #[serde(default)]
        snapshot_type: SnapshotType,
        snapshot_path: PathBuf,
        mem_file_path: PathBuf,
        sync_snapshot_files: Option<bool>,
    }
    Load {
        snapshot_path: PathBuf,
        mem_file_path: Option<PathBuf>,
        mem_backend: Option<Backend>,
        #[serde(default)]
        enable_diff_snapshots: bool,
        #[serde(default)]
        track_dirty_pages: bool,
        #[serde(default)]
        resume_vm: bool,
        #[serde(default)]
        network_overrides: Vec<CardOverride>,
        vsock_override: Option<VsockOverride>,
        #[serde(default)]
        clock_realtime: bool,
        huge_pages: Option<LoadedPages>,
    }
    Backend { backend_path: PathBuf, backend_type: BackendType }
    CardOverride { iface_id: String, host_dev_name: String }
    VsockOverride { uds_path: String }
}

/// Each is an enum whose first word is its default.
macro_rules! words {
    ($($name:ident { $first:ident, $($(#[$inner:meta])* $other:ident),* })*) => {$(
        #[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
        pub enum $name { #[default] $first, $($(#[$inner])* $other),* }
    )*};
}

words! {
    HugePages { None, Transparent, #[serde(rename = "2M")] Reserved }
    LoadedPages { Snapshot, None, Transparent, #[serde(rename = "2M")] Reserved }
    Cache { Unsafe, Writeback }
    Engine { Sync, Async }
    MmdsVersion { V1, V2 }
    Action { FlushMetrics, InstanceStart, SendCtrlAltDel }
    Wanted { Paused, Resumed }
    SnapshotType { Full, Diff }
    BackendType { File, Uffd }
}

fn number<const N: u32>() -> u32 {
    N
}

fn null<T, S: serde::Serializer>(_: &T, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_none()
}

impl Default for MachineConfig {
    fn default() -> Self {
        let (smt, cpu_template, track_dirty_pages, huge_pages) = Default::default();
        Self { vcpu_count: 1, mem_size_mib: 128, smt, cpu_template, track_dirty_pages, huge_pages }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct MacText(pub Mac);

impl TryFrom<String> for MacText {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let byte = |pair: &str| {
            data_encoding::HEXLOWER_PERMISSIVE
                .decode(pair.as_bytes())
                .ok()?
                .try_into()
                .map(u8::from_be_bytes)
                .ok()
        };
        let bytes = text.split(':').map(byte).collect::<Option<Vec<_>>>();
        bytes
            .and_then(|it| it.try_into().ok())
            .map(Self)
            .ok_or(format!("{text:?} is no MAC address"))
    }
}

impl From<MacText> for String {
    fn from(mac: MacText) -> Self {
        mac.0.map(|byte| format!("{byte:02x}")).join(":")
    }
}

impl TokenBucket {
    /// A size or a time of zero sets no limit.
    pub fn bucket(self) -> Option<Bucket> {
        let (period, bonus) =
            (Duration::from_millis(self.refill_time), self.one_time_burst.unwrap_or(0));
        (self.size > 0 && !period.is_zero()).then_some(Bucket {
            tokens: self.size,
            period,
            depth: period,
            bonus,
        })
    }
}

impl RateLimiter {
    /// Takes the buckets that `patch` has, and keeps only those that limit anything.
    pub fn patched(old: Option<Self>, patch: Option<Self>) -> Option<Self> {
        let (old, patch) = (old.unwrap_or_default(), patch.unwrap_or_default());
        let [bandwidth, ops] =
            [patch.bandwidth.or(old.bandwidth), patch.ops.or(old.ops)].map(|bucket| {
                let bucket = bucket.filter(|it| it.bucket().is_some())?;
                Some(TokenBucket {
                    one_time_burst: bucket.one_time_burst.filter(|&it| it > 0),
                    ..bucket
                })
            });
        Some(Self { bandwidth, ops }).filter(|it| *it != Self::default())
    }

    pub fn limit(self) -> Limit {
        let [bytes, requests] =
            [self.bandwidth, self.ops].map(|it| it.and_then(TokenBucket::bucket));
        Limit { bytes, requests }
    }
}
