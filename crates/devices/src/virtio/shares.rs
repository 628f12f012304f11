//! The file system device (virtio 1.2, section 5.11). The file server answers its requests.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use firesteel_share::Link;
use firesteel_share::fuse::{self, InHeader, OutHeader, Transfer, WriteOut};
use rustix::io::{Errno, preadv, pwritev};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use zerocopy::IntoBytes;

use super::{Buffers, Device, Misuse, Ready, Request, Ring};
use crate::state::{Saved, Section};

/// From this size on, borrowing the file costs less than copying its bytes through the socket.
const LARGE: usize = 12 << 10;

pub struct Shares {
    link: Link,
    /// The body of the request in hand.
    body: Vec<u8>,
}

/// What the server knows of the guest's nodes.
#[derive(Serialize, Deserialize)]
struct State(#[serde(with = "firesteel_proto::frame::block")] Vec<u8>);

impl Saved for State {
    const KIND: &str = "shares";
    const VERSION: u32 = 1;
}

impl Shares {
    pub fn new(server: UnixStream) -> Self {
        Self { link: Link::new(server), body: Vec::new() }
    }

    /// Returns how many bytes of the output it has written.
    fn serve(&mut self, Request { input, output, .. }: &mut Request<'_>) -> Result<usize, Misuse> {
        let header: InHeader = input.take()?;
        if input.len() > fuse::LONGEST_BODY || header.opcode >= fuse::FIRST_PRIVATE {
            return Err(Misuse);
        }
        self.body.clear();
        if matches!(header.opcode, fuse::FORGET | fuse::BATCH_FORGET) {
            input.sources().for_each(|piece| self.body.extend_from_slice(&piece));
            self.link.post(header, &self.body);
            return Ok(0);
        }
        let mut head = output.split_front(size_of::<OutHeader>())?;
        let (error, length) = match self.answer(header, input, output)? {
            Ok(length) => (0, length),
            Err(errno) => (-errno.raw_os_error(), 0),
        };
        let len = size_of::<OutHeader>() + length;
        head.put(OutHeader { len: len as u32, error, unique: header.unique }.as_bytes())?;
        Ok(len)
    }

    fn answer(
        &mut self,
        header: InHeader,
        input: &mut Buffers<'_>,
        output: &mut Buffers<'_>,
    ) -> Result<Result<usize, Errno>, Misuse> {
        if matches!(header.opcode, fuse::READ | fuse::WRITE) {
            let transfer: Transfer = input.take()?;
            if transfer.size as usize >= LARGE
                && !transfer.appends(header.opcode)
                && let Some(file) = self.link.borrow(header, &transfer)
            {
                return transfer_directly(&file, header.opcode, transfer.offset, input, output);
            }
            self.body.extend(transfer.as_bytes());
        }
        input.sources().for_each(|piece| self.body.extend_from_slice(&piece));
        if fuse::is_posted(header.opcode) {
            self.link.post(header, &self.body);
            return Ok(Ok(0));
        }
        Ok(match self.link.call(header, &self.body) {
            Ok(reply) => Ok(output.put(reply).map(|()| reply.len())?),
            Err(errno) => Err(errno),
        })
    }
}

fn transfer_directly(
    file: &File,
    opcode: u32,
    offset: u64,
    input: &Buffers<'_>,
    output: &mut Buffers<'_>,
) -> Result<Result<usize, Errno>, Misuse> {
    if opcode == fuse::READ {
        return Ok(preadv(file, &mut Vec::from_iter(output.targets()), offset));
    }
    Ok(match pwritev(file, &Vec::from_iter(input.sources()), offset) {
        Ok(size) => {
            output.put(WriteOut { size: size as u32, padding: 0 }.as_bytes())?;
            Ok(size_of::<WriteOut>())
        }
        Err(errno) => Err(errno),
    })
}

impl Device for Shares {
    fn id(&self) -> u32 {
        VIRTIO_ID_FS
    }

    fn features(&self) -> u64 {
        0
    }

    /// The second holds a request of 256 pages, with its headers.
    fn queue_sizes(&self) -> &'static [u16] {
        &[128, 512]
    }

    fn config(&self) -> Vec<u8> {
        let mut config = firesteel_proto::mounts::SHARES_TAG.as_bytes().to_vec();
        config.resize(36, 0);
        // One queue for requests.
        config.extend(1u32.to_le_bytes());
        config
    }

    fn process(&mut self, rings: &mut [Ring<'_>], _: &[Ready]) -> Result<(), Misuse> {
        for ring in rings {
            while let Some(mut request) = ring.pop()? {
                let written = self.serve(&mut request)?;
                ring.complete(request, written)?;
            }
        }
        self.link.flush();
        Ok(())
    }

    fn reset(&mut self) {}

    /// Without the server's part, a restored guest finds its nodes stale and looks them up again.
    fn save(&self) -> Section {
        Section::new(&State(self.link.save().unwrap_or_default()))
    }

    fn restore(&mut self, saved: &Section) -> Result<()> {
        let State(nodes) = saved.read()?;
        if nodes.is_empty() {
            return Ok(());
        }
        let restored = self.link.restore(&nodes).map_err(io::Error::from);
        restored.context("the file server cannot take up the shared folders")
    }
}
