//! The flags that describe a new VM, and their conversion to a spec.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use firesteel_build::Options;
use firesteel_engine::{Command, NetMode, Rates, Restart, VmSpec, spelling};
use firesteel_image::{Image, Settings};
use firesteel_proto::ByteSize;

use crate::commands::pull;
use crate::health_flags::HealthFlags;
use crate::jailer_flag::JailerFlag;
use crate::labels::Labels;
use crate::mount_flags::MountFlags;
use crate::network_flags::NetworkFlags;
use crate::process_flags::ProcessFlags;
use crate::rate_flags::RateFlags;
use crate::{images, remote, target};

#[derive(clap::Args)]
pub struct VmFlags {
    #[command(flatten)]
    process: ProcessFlags,
    /// Remove the VM and its disk when it stops
    #[arg(long)]
    rm: bool,
    /// Start it again when it stops by itself: no, always, unless-stopped or on-failure[:COUNT]
    #[arg(long, value_name = "WHEN", conflicts_with = "rm")]
    restart: Option<Restart>,
    #[command(flatten)]
    health: HealthFlags,
    /// Limit a resource, such as nofile=1024:4096; -1 is no limit
    #[arg(long, value_name = "NAME=SOFT[:HARD]", value_parser = spelling::ulimit)]
    ulimit: Vec<(String, [u64; 2])>,
    /// Set a parameter of the guest's kernel
    #[arg(long, value_name = "NAME=VALUE", value_parser = sysctl)]
    sysctl: Vec<(String, String)>,
    /// A name for the VM [default: its id]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    labels: Labels,
    /// Run this program in place of the image's entrypoint and command; "" for none
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// The guest's hostname [default: the VM's id]
    #[arg(long, value_name = "NAME")]
    hostname: Option<String>,
    /// The number of vCPUs, from 1 to 32
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    cpus: u8,
    /// The most vCPUs that it, or a copy of it, can be given without a new boot [default: 4, or --cpus if more]
    #[arg(long, value_name = "COUNT")]
    max_cpus: Option<u8>,
    /// RAM, from 64m up
    #[arg(short, long, value_name = "SIZE", default_value_t = VmSpec::DEFAULT_MEMORY)]
    memory: ByteSize,
    /// The size of the writable disk. Only what is written takes room on the host
    #[arg(long, value_name = "SIZE", default_value_t = VmSpec::DEFAULT_DISK)]
    disk: ByteSize,
    /// When to download the image
    #[arg(long, value_name = "WHEN", default_value = "missing")]
    pull: Pull,
    /// Boot this ELF vmlinux in place of firesteel's own kernel
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Boot afresh, and neither use nor make a cached snapshot
    #[arg(long)]
    cold: bool,
    #[command(flatten)]
    mounts: MountFlags,
    #[command(flatten)]
    network: NetworkFlags,
    #[command(flatten)]
    rates: RateFlags,
    #[command(flatten)]
    jailer: JailerFlag,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Pull {
    Always,
    Missing,
    Never,
}

impl VmFlags {
    pub fn find_image(&self, name: &str) -> Result<Image> {
        let store = &match (target::server(), self.pull) {
            (Some(server), Pull::Never) => return remote::find(server, name),
            // A token that may not pull can still run what is there.
            (Some(server), Pull::Missing) => {
                return remote::find(server, name).or_else(|_| remote::pull(server, name, true));
            }
            (Some(server), Pull::Always) => return remote::pull(server, name, false),
            (None, _) => images::store()?,
        };
        match (self.pull, store.find(name)?) {
            (Pull::Always, _) | (Pull::Missing, None) => pull::with_progress(store, name),
            (_, found) => found.with_context(|| {
                format!("there is no image {name} here; `firesteel pull {name}` downloads it")
            }),
        }
    }

    /// For building its image. A RUN reaches what the VM itself will.
    pub fn build_options(&self) -> Result<Options> {
        ensure!(
            self.pull != Pull::Never,
            "a build pulls the images that it lacks; leave out `--pull never`"
        );
        let mode = self.network.spec(&Settings::default())?.mode;
        let network =
            self.network.outlook.spec(if mode == NetMode::None { mode } else { NetMode::Auto });
        Ok(Options { pull: self.pull == Pull::Always, network, ..Options::default() })
    }

    /// `name` is what the user has called the image, and `words` take the place of its command.
    pub fn spec(&self, name: &str, image: Image, words: &[String]) -> Result<VmSpec> {
        let entrypoint =
            self.entrypoint.clone().map(|it| Vec::from_iter((!it.is_empty()).then_some(it)));
        let words = Some(words).filter(|words| !words.is_empty());
        let command = Command::of_image(&image.settings, entrypoint.as_deref(), words);
        let spec = VmSpec {
            name: self.name.clone(),
            hostname: self.hostname.clone(),
            labels: self.labels.map(),
            kernel: self.kernel.as_ref().map(std::path::absolute).transpose()?,
            vcpus: self.cpus,
            max_vcpus: self.max_cpus,
            memory: self.memory,
            disk: self.disk,
            network: self.network.spec(&image.settings)?,
            mounts: self.mounts.spec(&image.settings)?,
            command: self
                .process
                .over(Command { ulimits: self.ulimit.iter().cloned().collect(), ..command })?,
            sysctls: self.sysctl.iter().cloned().collect(),
            remove: self.rm,
            restart: self.restart.unwrap_or_default(),
            cold: self.cold,
            jailer: self.jailer.get(),
            rates: self.rates.changes().applied_to(Rates::default()),
            ..VmSpec::of_image(name, &image, &self.health.changes())?
        };
        ensure!(
            spec.health.is_some() || !self.health.tunes(),
            "the image has no health check; give `--health-cmd`"
        );
        Ok(spec)
    }
}

fn sysctl(text: &str) -> Result<(String, String)> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .context("write it as NAME=VALUE")
}
