//! The output of a stack's VMs, line by line, each after its VM's name.

use std::process::ExitCode;
use std::thread;
use std::time::SystemTime;

use anyhow::Result;
use firesteel_engine::{Engine, Stream};
use firesteel_stack::Stack;

use super::Services;
use crate::stdio;

/// A longer one is shown in parts.
const LONGEST_LINE: usize = 64 << 10;

/// Print what the services have written
#[derive(clap::Args)]
pub struct Args {
    /// Carry on until they stop
    #[arg(short, long)]
    follow: bool,
    /// Leave out the names
    #[arg(long)]
    no_log_prefix: bool,
    #[command(flatten)]
    services: Services,
}

pub struct Prefixes {
    project: String,
    width: usize,
}

impl Prefixes {
    pub fn new<'a>(project: &str, services: impl Iterator<Item = &'a String>) -> Self {
        Self {
            project: format!("{project}-"),
            width: services.map(|name| name.len() + 2).max().unwrap_or(0),
        }
    }

    pub fn of(&self, vm: &str) -> String {
        format!("{:1$} | ", vm.strip_prefix(&self.project).unwrap_or(vm), self.width)
    }
}

fn show(
    engine: &Engine,
    vm: &str,
    prefix: &str,
    follow: bool,
    since: Option<SystemTime>,
) -> Result<()> {
    let mut lines = [Vec::new(), Vec::new()];
    let end = |line: &mut Vec<u8>| {
        let whole = [prefix.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat();
        line.clear();
        let _alone = std::io::stdout().lock();
        stdio::print(Stream::Stdout, &whole)
    };
    engine.logs(vm, follow, since)?.finish(|stream, bytes| {
        let line = &mut lines[stream as usize];
        bytes.split_inclusive(|&byte| byte == b'\n').try_for_each(|piece| {
            line.extend(piece);
            if piece.ends_with(b"\n") || line.len() > LONGEST_LINE { end(line) } else { Ok(()) }
        })
    })?;
    lines.iter_mut().filter(|line| !line.is_empty()).try_for_each(end)
}

/// Follows a VM's present run, and its restarts, to their end.
pub fn attend(vm: &str, prefix: &str, is_shown: bool) -> Result<()> {
    let engine = crate::engine()?;
    if !is_shown || show(&engine, vm, prefix, true, engine.inspect(vm)?.record.started).is_err() {
        engine.logs(vm, true, None)?.finish(|_, _| Ok(()))?;
    }
    eprintln!("{vm}: exited with code {}", engine.wait(vm)?.code);
    Ok(())
}

impl Args {
    pub fn run(&self, stack: &Stack<'_>) -> Result<ExitCode> {
        let mut members = stack.members(&self.services.names)?;
        members.retain(|it| it.role.number > 0 && !it.role.is_helper());
        let prefixes = Prefixes::new(&stack.name, members.iter().map(|it| &it.role.service));
        let show = |vm: &str| {
            show(
                stack.engine,
                vm,
                &if self.no_log_prefix { String::new() } else { prefixes.of(vm) },
                self.follow,
                None,
            )
        };
        let mut names = members.iter().map(|it| it.vm.name());
        let shown = match self.follow {
            false => names.try_for_each(show),
            true => thread::scope(|scope| {
                let threads = Vec::from_iter(names.map(|vm| scope.spawn(|| show(vm))));
                threads.into_iter().try_for_each(|thread| thread.join().expect("a panic aborts"))
            }),
        };
        Ok(crate::outcome::exit_code(shown.map(|()| Default::default())))
    }
}
