//! `firesteel run`

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use firesteel_engine::{Timings, VmSpec};
use firesteel_proto::agent::Exit;
use rustix::time::{ClockId, clock_gettime};

use crate::image_choice::ImageChoice;
use crate::stdio::Stdio;
use crate::vm_flags::VmFlags;
use crate::{images, outcome};

/// Run a command in a new VM
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    image: ImageChoice,
}

#[derive(clap::Args)]
pub struct RunFlags {
    /// Leave the VM running in the background, and print its id
    #[arg(short, long)]
    detach: bool,
    /// Print to stderr where the time went
    #[arg(long)]
    timings: bool,
    #[command(flatten)]
    vm: VmFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    Ok(args.run.launch(|vm| args.image.spec(vm)))
}

impl RunFlags {
    pub fn launch(&self, spec: impl FnOnce(&VmFlags) -> Result<VmSpec>) -> ExitCode {
        let mut timings = Timings::default();
        if self.timings {
            // So far this process has only computed, so its CPU time is its age.
            let age = clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default();
            timings.phases.push(("start firesteel".into(), age));
        }
        let outcome = self.start(spec, &mut timings);
        if self.timings && outcome.is_ok() {
            timings.end("run the command");
            print(&timings);
        }
        outcome::exit_code(outcome)
    }

    fn start(
        &self,
        spec: impl FnOnce(&VmFlags) -> Result<VmSpec>,
        timings: &mut Timings,
    ) -> Result<Exit> {
        let (engine, hold) = (crate::engine()?, images::hold()?);
        let spec = spec(&self.vm)?;
        let stdio = (!self.detach).then(|| Stdio::for_command(&spec.command)).transpose()?;
        timings.end("find the image");
        let (id, session) = engine.run(spec, stdio.map(Stdio::window), timings)?;
        drop(hold);
        match stdio {
            Some(stdio) => stdio.detachable().relay(session),
            None => Ok(writeln!(io::stdout(), "{id}").map(|()| Exit::default())?),
        }
    }
}

fn print(timings: &Timings) {
    let row = |phase: &str, time: Duration| {
        [phase.into(), format!("{:9.2} ms", time.as_secs_f64() * 1e3)]
    };
    let phases = timings.phases.iter().map(|(phase, time)| row(phase, *time));
    eprint!(
        "{}",
        crate::table::render(&Vec::from_iter(phases.chain([row("total", timings.total())])))
    );
}
