//! The project's own chores. The Makefile calls them.

mod bench;

use anyhow::{Context, Result};
use clap::Parser;
use firesteel_host::emulated::{Once, run_once};
use firesteel_host::kernel;
use firesteel_proto::ByteSize;
use firesteel_testkit::Image;

#[derive(Parser)]
enum Task {
    /// Print the guest kernel's folder, after building it if need be
    Kernel,
    /// Make the kernel and the test images, with the progress that tests would hide
    Prepare,
    Bench(bench::Args),
    /// Run a command in an emulated host on the counted clock, to profile it
    Counted {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    #[command(hide = true)]
    Measure {
        plan: String,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Kernel => {
            println!("{}", kernel::ensure()?.path.parent().context("no folder")?.display());
        }
        Task::Bench(args) => bench::run(args)?,
        Task::Counted { command } => {
            let machine = Once { memory: ByteSize::gib(8), cpus: 1, counted: true };
            std::process::exit(run_once(machine, &command)?.into());
        }
        Task::Measure { plan } => bench::measure_plan(&plan)?,
        Task::Prepare => {
            kernel::ensure()?;
            for image in [
                Image::BUSYBOX,
                Image::SCRATCH,
                Image::PYTHON,
                Image::NETWORK,
                Image::WORKSHOP,
                Image::LANGUAGES,
                Image::FLASK,
                Image::SANDBOX,
                Image::OWN_GUEST,
            ] {
                image.cached()?;
            }
        }
    }
    Ok(())
}
