//! `firesteel mcp`

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::Result;
use firesteel_engine::{Engine, random_hex};
use firesteel_net::port::Ports;
use firesteel_platform::{CLOSED_PORTS, Grant, Settings, Space};
use firesteel_proto::ByteSize;
use firesteel_server::mcp::{self, Agent, Limits};

use crate::network_flags::RuleFlags;
use crate::process_flags::limit;
use crate::target::tenant;

/// Give an agent sandboxes, by the Model Context Protocol on stdin and stdout
#[derive(clap::Args)]
pub struct Args {
    /// The image or the template for a call that names none
    #[arg(long, default_value_t = Limits::default().image)]
    image: String,
    /// How many sandboxes it may have at once
    #[arg(long, value_name = "COUNT", default_value_t = Limits::default().sandboxes)]
    max_sandboxes: usize,
    /// The most RAM for each
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize::gib(4))]
    max_memory: ByteSize,
    /// How long a sandbox lasts [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = limit)]
    max_sandbox_time: Option<Duration>,
    /// How long a command may take [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = limit)]
    max_command_time: Option<Duration>,
    /// Run the VMs in the emulated host, which is no barrier to hostile code
    #[arg(long)]
    emulate: bool,
    #[command(flatten)]
    rules: RuleFlags,
    /// When stdin ends, remove all that this agent has left
    #[arg(long, hide = true, value_name = "AGENT")]
    clear_after: Option<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (home, usual) = (firesteel_host::home()?, Limits::default());
    let host = super::serve::host_for_strangers(&home, args.emulate)?;
    if let Some(name) = args.clear_after {
        io::copy(&mut io::stdin(), &mut io::sink())?;
        let space = Space::new(&home, tenant(), Engine::new(host.for_tenant(tenant())))?;
        return mcp::clear(&space, &name).map(|()| ExitCode::SUCCESS);
    }
    let limits = Limits {
        image: args.image,
        sandboxes: args.max_sandboxes,
        command_time: args.max_command_time.unwrap_or(usual.command_time),
        sandbox_time: args.max_sandbox_time.unwrap_or(usual.sandbox_time),
    };
    let settings = Settings {
        closed_ports: CLOSED_PORTS.map(Ports::one).into(),
        public_images: Vec::new(),
        keep_memory: Settings::KEEP_MEMORY,
        keep_disk: Settings::KEEP_DISK,
        pool_starts: 0,
        complain: firesteel_server::complain,
    };
    let grant = Grant {
        policy: args.rules.policy(),
        max_memory: Some(args.max_memory),
        ..Grant::default()
    };
    let agent = Agent { name: random_hex(8), tenant: tenant().into(), grant, limits };
    // In a group of its own, it outlives whatever kills this process.
    let mut clearer = Command::new("/proc/self/exe");
    clearer.arg0("firesteel").args(["--tenant", tenant(), "mcp", "--clear-after", &agent.name]);
    clearer.args(args.emulate.then_some("--emulate")).process_group(0);
    let mut clearer = clearer.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    let served = mcp::serve(&home, host, settings, agent);
    // It may have been reaped already.
    let _ = clearer.wait();
    served.map(|()| ExitCode::SUCCESS)
}
