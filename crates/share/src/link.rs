//! The VMM's end of its socket to the file server. One request at a time waits for an answer.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use firesteel_proto::channel::{Carrier, Handle};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, IntoBytes};

use crate::fuse::{BORROW, InHeader, OutHeader, RESTORE, SAVE, Transfer};

/// Enough for a page and its header.
const FIRST_READ: usize = 8192;

pub struct Link {
    socket: UnixStream,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    handles: VecDeque<Handle>,
    lends: bool,
}

impl Link {
    pub fn new(socket: UnixStream) -> Self {
        let (outgoing, incoming, handles) = Default::default();
        Self { socket, outgoing, incoming, handles, lends: true }
    }

    /// Queues a request that has no answer.
    pub fn post(&mut self, header: InHeader, body: &[u8]) {
        queue(&mut self.outgoing, header, body);
    }

    /// If the server has gone, the next call tells.
    pub fn flush(&mut self) {
        let _ = self.socket.write_all(&self.outgoing);
        self.outgoing.clear();
    }

    pub fn call(&mut self, header: InHeader, body: &[u8]) -> Result<&[u8]> {
        self.post(header, body);
        self.flush();
        receive(&self.socket, &mut self.incoming, &mut self.handles)
    }

    /// The open file for a read or a write, if the server will lend it.
    pub fn borrow(&mut self, header: InHeader, transfer: &Transfer) -> Option<File> {
        if self.lends {
            let header = InHeader { opcode: BORROW, ..header };
            self.lends = self.call(header, transfer.as_bytes()) != Err(Errno::NOSYS);
        }
        self.handles.pop_front().map(Handle::into_file)
    }

    /// Nothing may be queued.
    pub fn save(&self) -> Result<Vec<u8>> {
        let mut buffer = Vec::new();
        queue(&mut buffer, InHeader { opcode: SAVE, ..InHeader::default() }, &[]);
        (&self.socket).write_all(&buffer).or(Err(Errno::NOTCONN))?;
        receive(&self.socket, &mut buffer, &mut VecDeque::new()).map(Vec::from)
    }

    pub fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.call(InHeader { opcode: RESTORE, ..InHeader::default() }, saved).map(drop)
    }
}

fn queue(outgoing: &mut Vec<u8>, header: InHeader, body: &[u8]) {
    let len = (size_of::<InHeader>() + body.len()) as u32;
    outgoing.extend_from_slice(InHeader { len, ..header }.as_bytes());
    outgoing.extend_from_slice(body);
}

fn receive<'a>(
    socket: &UnixStream,
    buffer: &'a mut Vec<u8>,
    handles: &mut VecDeque<Handle>,
) -> Result<&'a [u8]> {
    let mut read = || -> io::Result<OutHeader> {
        let (mut filled, mut wanted) = (0, FIRST_READ);
        loop {
            buffer.resize(buffer.len().max(wanted), 0);
            match Carrier(socket, handles).read(&mut buffer[filled..]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                count => filled += count?,
            }
            match OutHeader::read_from_prefix(&buffer[..filled]) {
                Ok((header, _)) if header.len as usize <= filled => return Ok(header),
                Ok((header, _)) => wanted = header.len as usize,
                Err(_) => {}
            }
        }
    };
    // FUSE's own error for a server that has gone.
    match read().or(Err(Errno::NOTCONN))? {
        OutHeader { error: 0, len, .. } => {
            buffer.get(size_of::<OutHeader>()..len as usize).ok_or(Errno::IO)
        }
        OutHeader { error, .. } => Err(Errno::from_raw_os_error(error.clamp(-511, -1).abs())),
    }
}
