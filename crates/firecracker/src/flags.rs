//! Firecracker's command line.

use std::path::PathBuf;

use crate::log::Level;

/// Stand in for Firecracker: run a kernel and disks of your own, through its API
#[derive(clap::Parser)]
#[command(disable_version_flag = true)]
pub struct Flags {
    /// Where the API listens
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    pub api_sock: PathBuf,
    /// The machine's name, in the log and the API
    #[arg(long, default_value = "anonymous-instance", value_parser = crate::instance_id)]
    pub id: String,
    /// Boot at once, as this JSON file says
    #[arg(long, value_name = "PATH")]
    pub config_file: Option<PathBuf>,
    /// Do without the API
    #[arg(long, requires = "config_file")]
    pub no_api: bool,
    /// A JSON file for the metadata service
    #[arg(long, value_name = "PATH")]
    pub metadata: Option<PathBuf>,
    /// A file or a FIFO for the log, in place of stdout
    #[arg(long, value_name = "PATH")]
    pub log_path: Option<PathBuf>,
    /// Off, Error, Warning, Info, Debug or Trace
    #[arg(long)]
    pub level: Option<Level>,
    /// Log only from modules whose path starts so
    #[arg(long)]
    pub module: Option<String>,
    /// Give each line of the log its level
    #[arg(long)]
    pub show_level: bool,
    /// Give each line of the log its place in the source
    #[arg(long)]
    pub show_log_origin: bool,
    /// A file or a FIFO for metrics
    #[arg(long, value_name = "PATH")]
    pub metrics_path: Option<PathBuf>,
    /// Log how long the guest has taken, when it says that it has booted
    #[arg(long)]
    pub boot_timer: bool,
    /// The largest request body
    #[arg(long, value_name = "BYTES", default_value_t = 51200)]
    pub http_api_max_payload_size: usize,
    /// The most metadata; the default is the largest request body
    #[arg(long, value_name = "BYTES")]
    pub mmds_size_limit: Option<usize>,
    /// Run the VMM outside its jail
    #[arg(long)]
    pub no_seccomp: bool,
    /// When the jailer started, by the monotonic clock, for the metrics
    #[arg(long, value_name = "MICROSECONDS")]
    pub start_time_us: Option<u64>,
    /// The CPU time that this process had used before, for the metrics
    #[arg(long, value_name = "MICROSECONDS")]
    pub start_time_cpu_us: Option<u64>,
    /// The CPU time that the jailer has used, for the metrics
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 0)]
    pub parent_cpu_time_us: u64,
    /// Print the release of Firecracker that this stands in for
    #[arg(long)]
    pub version: bool,
    /// Print the format of the snapshots that this makes
    #[arg(long)]
    pub snapshot_version: bool,
    /// Print the format of a snapshot's state file
    #[arg(long, value_name = "PATH")]
    pub describe_snapshot: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub enable_pci: bool,
    #[arg(long, hide = true)]
    pub seccomp_filter: Option<PathBuf>,
    /// The jailer's way to /proc, which its root lacks.
    #[arg(long, hide = true)]
    pub proc_descriptor: Option<i32>,
}
