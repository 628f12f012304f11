//! A file of the user's as a block device's medium. Where its descriptor cannot reach the VMM, the
//! process that has it [`serve`]s a socket.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use firesteel_layers::file::{punch, read_or_zero, write_all};
use firesteel_proto::frame::{self, block};
use rustix::fs::{FileType, SeekFrom, fstat, seek};
use serde::{Deserialize, Serialize};

use super::block::Medium;
use crate::state::{Saved, Section};

/// Three times the largest request that Linux makes unless it is told to.
const MOST_RELAYED: usize = 4 << 20;

pub struct Drive {
    way: Way,
    size: u64,
    writable: bool,
    may_differ: bool,
}

enum Way {
    Direct(File),
    Relayed(UnixStream),
}

#[derive(Serialize, Deserialize)]
enum Ask {
    Read(u64, usize),
    Write(u64, #[serde(with = "block")] Vec<u8>),
    Zero(u64, u64),
    Sync,
    Size,
    Time,
}

#[derive(Default, Serialize, Deserialize)]
struct Answer {
    number: u64,
    #[serde(with = "block")]
    bytes: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct State {
    size: u64,
    /// When the file was last written, if that could be synced.
    time: Option<u64>,
}

impl Saved for State {
    const KIND: &str = "drive";
    const VERSION: u32 = 1;
}

fn perform(file: &File, ask: Ask) -> io::Result<Answer> {
    let mut answer = Answer::default();
    match ask {
        Ask::Read(at, length) => {
            answer.bytes = vec![0; length.min(MOST_RELAYED)];
            read_or_zero(file, &mut [IoSliceMut::new(&mut answer.bytes)], at)?;
        }
        Ask::Write(at, bytes) => write_all(file, &mut [IoSlice::new(&bytes)], at)?,
        Ask::Zero(at, length) => punch(file, at, length)?,
        Ask::Sync => file.sync_data()?,
        // `fstat` does not give the size of a block device.
        Ask::Size => answer.number = seek(file, SeekFrom::End(0))?,
        Ask::Time => {
            let stat = fstat(file)?;
            answer.number = (stat.st_mtime as u64) << 30 | stat.st_mtime_nsec;
        }
    }
    Ok(answer)
}

/// Stands in for `file` until the socket closes.
pub fn serve(file: &File, socket: &UnixStream) -> io::Result<()> {
    while let Ok(ask) = frame::receive(socket) {
        frame::send(socket, &perform(file, ask).map_err(|error| error.raw_os_error()))?;
    }
    Ok(())
}

impl Way {
    fn ask(&self, ask: Ask) -> io::Result<Answer> {
        match self {
            Self::Direct(file) => perform(file, ask),
            Self::Relayed(socket) => {
                frame::send(socket, &ask)?;
                frame::receive::<Result<_, Option<i32>>>(socket)?.map_err(|code| {
                    code.map_or(ErrorKind::Other.into(), io::Error::from_raw_os_error)
                })
            }
        }
    }
}

impl Drive {
    pub fn new(file: File, writable: bool, may_differ: bool) -> io::Result<Self> {
        let way = match FileType::from_raw_mode(fstat(&file)?.st_mode) {
            FileType::Socket => Way::Relayed(std::os::fd::OwnedFd::from(file).into()),
            _ => Way::Direct(file),
        };
        Ok(Self { size: way.ask(Ask::Size)?.number, way, writable, may_differ })
    }

    fn check(&self, offset: u64, length: u64) -> io::Result<()> {
        let fits = offset.checked_add(length).is_some_and(|end| end <= self.size);
        fits.then_some(()).ok_or(ErrorKind::InvalidInput.into())
    }

    fn time(&self) -> Option<u64> {
        self.way.ask(Ask::Time).ok().map(|answer| answer.number)
    }
}

fn relayable(length: usize) -> io::Result<usize> {
    Some(length).filter(|&length| length <= MOST_RELAYED).ok_or(ErrorKind::InvalidInput.into())
}

impl Medium for Drive {
    fn size(&self) -> u64 {
        self.size
    }

    fn is_writable(&self) -> bool {
        self.writable
    }

    fn read_at(&mut self, buffers: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<()> {
        let length = buffers.iter().map(|buffer| buffer.len()).sum();
        self.check(offset, length as u64)?;
        if let Way::Direct(file) = &self.way {
            return read_or_zero(file, buffers, offset);
        }
        let answer = self.way.ask(Ask::Read(offset, relayable(length)?))?;
        (&answer.bytes[..]).read_vectored(buffers).map(drop)
    }

    fn write_at(&mut self, buffers: &mut [IoSlice<'_>], offset: u64) -> io::Result<()> {
        let length = buffers.iter().map(|buffer| buffer.len()).sum();
        self.check(offset, length as u64)?;
        if let Way::Direct(file) = &self.way {
            return write_all(file, buffers, offset);
        }
        let mut bytes = Vec::with_capacity(relayable(length)?);
        buffers.iter().for_each(|buffer| bytes.extend_from_slice(buffer));
        self.way.ask(Ask::Write(offset, bytes)).map(drop)
    }

    fn zero(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.check(offset, length)?;
        self.way.ask(Ask::Zero(offset, length)).map(drop)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.way.ask(Ask::Sync).map(drop)
    }

    fn save(&self) -> Section {
        let time = self.way.ask(Ask::Sync).ok().and_then(|_| self.time());
        Section::new(&State { size: self.size, time })
    }

    fn restore(&mut self, saved: &Section) -> Result<()> {
        let State { size, time } = saved.read()?;
        ensure!(size == self.size, "a drive's size is not the one that the guest knew");
        ensure!(
            self.may_differ || time.is_some() && time == self.time(),
            "a drive has been written since, and the guest remembers what it held before"
        );
        Ok(())
    }
}
