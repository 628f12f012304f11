//! The flags that describe a process in a VM.

use std::time::Duration;

use anyhow::Result;
use firesteel_engine::Command;

use crate::environment::Environment;
use crate::stdio::Stdio;

#[derive(clap::Args)]
pub struct ProcessFlags {
    /// Pass stdin on to the command
    #[arg(short, long)]
    interactive: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    environment: Environment,
    /// The working folder, made if it is missing
    #[arg(short, long, value_name = "PATH")]
    workdir: Option<String>,
    /// Run as this user, by name or number
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Kill the command and all that it started after this long, such as 30s or 5m
    #[arg(long, value_name = "TIME", value_parser = limit)]
    timeout: Option<Duration>,
}

impl ProcessFlags {
    pub fn stdio(&self) -> Result<Stdio> {
        Stdio::for_command(&Command {
            terminal: self.tty,
            stdin: self.interactive,
            ..Command::default()
        })
    }

    /// `defaults`, with these flags laid over it.
    pub fn over(&self, mut defaults: Command) -> Result<Command> {
        self.environment.apply(&mut defaults.env)?;
        Ok(Command {
            workdir: self.workdir.clone().or(defaults.workdir),
            user: self.user.clone().or(defaults.user),
            terminal: self.tty,
            stdin: self.interactive,
            timeout: self.timeout,
            ..defaults
        })
    }
}

/// A number alone is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or_else(|| humantime::parse_duration(text).ok())
        .ok_or("write a time like 30s, 5m or 1h".into())
}

pub fn limit(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|time| !time.is_zero())
        .ok_or("leave the flag out for no limit".into())
}
