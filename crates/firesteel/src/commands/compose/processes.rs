//! `compose exec` and `compose run`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use firesteel_engine::{Command, NetMode, Timings};
use firesteel_net::port::Publish;
use firesteel_proto::agent::Exit;
use firesteel_stack::{Freshness, Stack};

use super::ProjectFlags;
use super::front::Terminal;
use crate::images;
use crate::network_flags::OutlookFlags;
use crate::process_flags::ProcessFlags;
use crate::stdio::Stdio;

/// Here stdin is always passed on, and a terminal gets a terminal.
#[derive(clap::Args)]
struct Streams {
    #[command(flatten)]
    process: ProcessFlags,
    /// Give the command no terminal, even if this is one
    #[arg(short = 'T', long, alias = "no-TTY", conflicts_with = "tty")]
    no_tty: bool,
}

impl Streams {
    fn over(&self, defaults: Command) -> Result<Command> {
        let command = self.process.over(defaults)?;
        let is_at_one = io::stdin().is_terminal() && io::stdout().is_terminal();
        Ok(Command {
            stdin: true,
            terminal: command.terminal || is_at_one && !self.no_tty,
            ..command
        })
    }
}

/// Run one more command in a service's VM
#[derive(clap::Args)]
pub struct Exec {
    #[command(flatten)]
    streams: Streams,
    /// Which of the service's VMs
    #[arg(long, value_name = "NUMBER", default_value_t = 1)]
    index: usize,
    /// The service, then the command
    #[arg(required = true, trailing_var_arg = true, num_args = 2.., value_names = ["SERVICE", "COMMAND"])]
    words: Vec<String>,
}

impl Exec {
    pub fn run(&self, stack: &Stack<'_>) -> Result<Exit> {
        let vm = stack.member(&self.words[0], self.index)?.vm;
        let command = self
            .streams
            .over(Command { argv: self.words[1..].into(), ..vm.spec.command.clone() })?;
        let stdio = Stdio::for_command(&command)?;
        stdio.relay(stack.engine.exec(vm.name(), stdio.window(), |_| Ok(command))?)
    }
}

/// Run a command in one more VM of a service, after starting those that it depends on
#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    streams: Streams,
    /// Remove the VM when it stops
    #[arg(long)]
    rm: bool,
    /// Leave it running in the background, and print its name
    #[arg(short, long)]
    detach: bool,
    /// Run this in place of the service's entrypoint and command; "" for none
    #[arg(long, value_name = "WORDS")]
    entrypoint: Option<String>,
    /// Start no other service
    #[arg(long)]
    no_deps: bool,
    /// Build images even if they are here
    #[arg(long)]
    build: bool,
    /// Publish the service's ports
    #[arg(short = 'P', long)]
    service_ports: bool,
    /// Publish a port or a range, on loopback unless an address is given
    #[arg(short, long, value_name = "[ADDR:][HOST:]GUEST[/udp]")]
    publish: Vec<String>,
    #[command(flatten)]
    outlook: OutlookFlags,
    /// The service, then a command to run in place of its own
    #[arg(required = true, trailing_var_arg = true, value_names = ["SERVICE", "COMMAND"])]
    words: Vec<String>,
}

impl Run {
    pub fn run(&self, flags: &ProjectFlags) -> Result<Exit> {
        let ((service, words), front) = (self.words.split_at(1), Terminal::default());
        let (project, store, engine) = (flags.load(service)?, images::store()?, crate::engine()?);
        let freshness = Freshness { build: self.build, ..Freshness::default() };
        let plan = front
            .preparer(&project, &store, self.outlook.spec(NetMode::Auto), freshness)
            .prepare(service, self.no_deps)?;
        let entrypoint =
            self.entrypoint.as_deref().map(firesteel_compose::split_words).transpose()?;
        let (stack, hold) =
            (Stack { name: project.name.clone(), engine: &engine, front: &front }, store.hold()?);
        let one_off = stack.one_off(
            plan,
            &service[0],
            entrypoint.as_deref(),
            Some(words).filter(|it| !it.is_empty()),
        )?;
        let run = || {
            let mut spec = one_off.spec.clone();
            (spec.command, spec.remove) = (self.streams.over(spec.command)?, self.rm);
            spec.network.ports.retain(|_| self.service_ports);
            self.publish.iter().try_for_each(|text| {
                Publish::parse(text).map(|more| spec.network.ports.extend(more))
            })?;
            let stdio = (!self.detach).then(|| Stdio::for_command(&spec.command)).transpose()?;
            let (_, session) =
                engine.run(spec, stdio.map(Stdio::window), &mut Timings::default())?;
            drop(hold);
            match stdio {
                Some(stdio) => stdio.relay(session),
                None => {
                    crate::listing::print_lines(one_off.spec.name.iter()).map(|_| Exit::default())
                }
            }
        };
        let outcome = run();
        if !self.detach || outcome.is_err() {
            one_off.finish();
        }
        outcome
    }
}
