//! The flags that describe a new VM, and their conversion to a spec.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use firesteel_build::Options;
use firesteel_engine::{Command, ImageRef, NetMode, Rates, VmSpec};
use firesteel_image::{Image, Settings, Store};
use firesteel_proto::ByteSize;

use crate::commands::pull;
use crate::jailer_flag::JailerFlag;
use crate::labels::Labels;
use crate::mount_flags::MountFlags;
use crate::network_flags::NetworkFlags;
use crate::process_flags::ProcessFlags;
use crate::rate_flags::RateFlags;
use crate::signals;

#[derive(clap::Args)]
pub struct VmFlags {
    #[command(flatten)]
    process: ProcessFlags,
    /// Remove the VM and its disk when it stops
    #[arg(long)]
    rm: bool,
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
    pub fn find_image(&self, store: &Store, name: &str) -> Result<Image> {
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
    pub fn spec(
        &self,
        name: &str,
        Image { id, settings }: Image,
        words: &[String],
    ) -> Result<VmSpec> {
        let stop_signal = settings.stop_signal.as_deref().map_or(Ok(libc::SIGTERM), signals::parse);
        Ok(VmSpec {
            name: self.name.clone(),
            hostname: self.hostname.clone(),
            labels: self.labels.map(),
            image: ImageRef { name: name.into(), id },
            kernel: self.kernel.as_ref().map(std::path::absolute).transpose()?,
            vcpus: self.cpus,
            max_vcpus: self.max_cpus,
            memory: self.memory,
            balloon: ByteSize(0),
            disk: self.disk,
            stop_signal: stop_signal.context("the image's stop signal is unusable")?,
            network: self.network.spec(&settings)?,
            mounts: self.mounts.spec(&settings)?,
            command: self.process.over(command(settings, self.entrypoint.as_ref(), words))?,
            remove: self.rm,
            cold: self.cold,
            passing: false,
            jailer: self.jailer.get(),
            rates: self.rates.changes().applied_to(Rates::default()),
        })
    }
}

pub fn command(image: Settings, entrypoint: Option<&String>, words: &[String]) -> Command {
    let (entrypoint, default) = match entrypoint {
        Some(program) => {
            (Vec::from_iter((!program.is_empty()).then(|| program.clone())), Vec::new())
        }
        None => (image.entrypoint, image.cmd),
    };
    let variables = image.env.iter().filter_map(|entry| entry.split_once('='));
    Command {
        argv: [&entrypoint[..], if words.is_empty() { &default } else { words }].concat(),
        env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
        workdir: image.working_dir.map(|path| format!("/{}", path.trim_start_matches('/'))),
        user: image.user,
        ..Command::default()
    }
}
