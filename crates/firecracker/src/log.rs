//! The log, with lines as Firecracker's readers expect them: `TIME [ID:THREAD:LEVEL:FILE:LINE] TEXT`.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::panic::Location;
use std::path::Path;
use std::str::FromStr;
use std::time::SystemTime;

use anyhow::Result;
use fs_err::os::unix::fs::OpenOptionsExt;
use serde::Deserialize;

use crate::config::Logger;

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Deserialize)]
#[serde(try_from = "String")]
pub enum Level {
    Off,
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

impl FromStr for Level {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match &*text.to_lowercase() {
            "off" => Self::Off,
            "error" => Self::Error,
            "warn" | "warning" => Self::Warn,
            "info" => Self::Info,
            "debug" => Self::Debug,
            "trace" => Self::Trace,
            _ => return Err("a log's Level is Off, Error, Warning, Info, Debug or Trace"),
        })
    }
}

impl TryFrom<String> for Level {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        text.parse()
    }
}

/// Opens a file or a FIFO for output. A FIFO needs no reader, and never makes its writer wait.
pub fn open_output(path: &Path) -> io::Result<File> {
    let mut options = fs_err::OpenOptions::new();
    options.create(true).read(true).append(true).custom_flags(libc::O_NONBLOCK);
    options.open(path).map(File::from)
}

#[derive(Default)]
pub struct Log {
    pub id: String,
    file: Option<File>,
    level: Level,
    module: String,
    shows_level: bool,
    shows_origin: bool,
    /// Lines that could not be written.
    pub missed: u64,
}

impl Log {
    pub fn new(id: &str) -> Self {
        Self { id: id.into(), ..Self::default() }
    }

    /// What is not given stays as it is, but for the level.
    pub fn update(&mut self, wish: Logger) -> Result<()> {
        self.file = wish.log_path.as_deref().map(open_output).transpose()?.or(self.file.take());
        self.level = wish.level.unwrap_or_default();
        self.shows_level = wish.show_level.unwrap_or(self.shows_level);
        self.shows_origin = wish.show_log_origin.unwrap_or(self.shows_origin);
        self.module = wish.module.unwrap_or(std::mem::take(&mut self.module));
        Ok(())
    }

    #[track_caller]
    pub fn say(&mut self, level: Level, text: impl Display) {
        let origin = Location::caller();
        let file = Path::new(origin.file()).file_stem().unwrap_or_default().display();
        if level > self.level || !format!("firecracker::{file}").starts_with(&self.module) {
            return;
        }
        let time = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
        let mut line = format!("{} [{}:main", time.trim_end_matches('Z'), self.id);
        line.extend(self.shows_level.then(|| format!(":{level:?}").to_uppercase()));
        line.extend(self.shows_origin.then(|| format!(":{}:{}", origin.file(), origin.line())));
        // Some of it comes from a client or from the VMM.
        let line = format!("{line}] {}\n", text.to_string().replace(char::is_control, " "));
        let written = match &mut self.file {
            Some(file) => file.write_all(line.as_bytes()),
            None => rustix::io::write(io::stdout(), line.as_bytes()).map(drop).map_err(Into::into),
        };
        self.missed += u64::from(written.is_err());
    }
}
