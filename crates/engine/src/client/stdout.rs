//! The output of one of our own tasks, as a reader. If the task fails, so does the last read.

use std::io::{self, BufRead, Read};

use anyhow::{Result, bail, ensure};

use crate::session::{Session, Stream};
use crate::vmm::printable;

const LONGEST_COMPLAINT: usize = 4096;

pub struct Stdout {
    /// `None` once the task has ended.
    session: Option<Session>,
    /// How much of the last frame has not been read. It stays in the session.
    left: usize,
    complaint: Vec<u8>,
}

impl Stdout {
    pub(super) fn new(session: Session) -> Self {
        Self { session: Some(session), left: 0, complaint: Vec::new() }
    }

    /// By which another thread can end it.
    pub fn input(&self) -> Option<crate::SessionInput> {
        self.session.as_ref().map(Session::input)
    }

    /// Gives `output` all of it.
    pub fn pour(mut self, mut output: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
        while self.session.is_some() {
            self.step(&mut output)?;
        }
        Ok(())
    }

    fn step(&mut self, mut output: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
        let Some(session) = &mut self.session else { return Ok(()) };
        let exit = session.step(|stream, bytes| {
            match stream {
                Stream::Stdout => output(bytes)?,
                Stream::Stderr if self.complaint.len() < LONGEST_COMPLAINT => {
                    self.complaint.extend(bytes)
                }
                Stream::Stderr => {}
            }
            Ok(())
        })?;
        let Some(exit) = exit else { return Ok(()) };
        self.session = None;
        match printable(String::from_utf8_lossy(&self.complaint).trim()) {
            _ if exit.code == 0 => Ok(()),
            complaint if complaint.is_empty() => {
                ensure!(!exit.out_of_memory, "the VM ran out of memory");
                bail!("the copy was ended in the VM, with code {}", exit.code)
            }
            complaint => bail!("in the VM: {complaint}"),
        }
    }
}

impl BufRead for Stdout {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.left == 0 && self.session.is_some() {
            let mut count = 0;
            let note = |bytes: &[u8]| {
                count = bytes.len();
                Ok(())
            };
            self.step(note).map_err(io::Error::other)?;
            self.left = count;
        }
        Ok(self.session.as_ref().map_or(&[], |session| session.tail(self.left)))
    }

    fn consume(&mut self, count: usize) {
        self.left -= count;
    }
}

impl Read for Stdout {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
