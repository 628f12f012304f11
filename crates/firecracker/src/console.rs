//! The streams of the guest's serial port.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::Result;
use firesteel_proto::channel::Handle;
use rustix::fs::{FileType, OFlags, fcntl_getfl, fcntl_setfl, fstat};
use rustix::process::getpgrp;
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr};

use crate::log::open_output;

/// It puts stdin and stdout back as they were when it is dropped.
#[derive(Default)]
pub struct Console {
    terminal: Option<Termios>,
    flags: Option<OFlags>,
}

impl Console {
    /// Gives the guest's input and output. The output is stdout unless there is a path.
    pub fn open(path: Option<&Path>) -> Result<(Self, [Handle; 2])> {
        let (mut console, stdin, stdout) = (Self::default(), io::stdin(), io::stdout());
        // A job in the background would be stopped for touching the terminal, and a file is not meant for the guest.
        let has_input = match FileType::from_raw_mode(fstat(&stdin)?.st_mode) {
            FileType::RegularFile => false,
            _ => tcgetpgrp(&stdin).ok().is_none_or(|group| group == getpgrp()),
        };
        let input =
            if has_input { stdin.as_fd().try_clone_to_owned()? } else { io::pipe()?.0.into() };
        if has_input && let Ok(usual) = tcgetattr(&stdin) {
            let mut raw = usual.clone();
            raw.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
            console.terminal = tcsetattr(&stdin, OptionalActions::Now, &raw).ok().map(|()| usual);
        }
        // A pipe that nobody reads must not stop the guest.
        if path.is_none() && !stdout.is_terminal() {
            let flags = *console.flags.insert(fcntl_getfl(&stdout)?);
            fcntl_setfl(&stdout, flags | OFlags::NONBLOCK)?;
        }
        let output =
            path.map_or_else(|| stdout.as_fd().try_clone_to_owned().map(File::from), open_output)?;
        Ok((console, [Handle::new(input), Handle::new(output)]))
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.terminal
            .iter()
            .for_each(|usual| _ = tcsetattr(io::stdin(), OptionalActions::Now, usual));
        self.flags.iter().for_each(|&flags| _ = fcntl_setfl(io::stdout(), flags));
    }
}
