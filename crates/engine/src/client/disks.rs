//! Sends a user's code disk to where the VMs are, unless it is there.

use std::io::{BufWriter, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use firesteel_image::{Digest, DiskImage, Hasher};
use firesteel_proto::frame;
use flate2::CrcWriter;

use super::Engine;
use crate::calls::{Call, receive_answer};
use crate::export::machine;
use crate::folder::io_kind;
use crate::mounts::CodeDisk;

impl Engine {
    /// `source` is a filesystem image, its `s3://` URL, or a folder to pack. The result is for use at once.
    pub fn code_disk(&self, source: &Path, target: String, writable: bool) -> Result<CodeDisk> {
        if let Some(url) = source.to_str().filter(|it| it.starts_with("s3://")) {
            let stored = self.store_object(url);
            let (id, format) =
                stored.with_context(|| format!("cannot use {url} as a code disk"))?;
            return Ok(CodeDisk { source: url.into(), id, format, target, writable });
        }
        let image = DiskImage::open(source)?;
        let source = source.display().to_string();
        let id = self.store(&image).with_context(|| format!("cannot store {source}"))?;
        Ok(CodeDisk { source, id, format: image.format, target, writable })
    }

    pub(super) fn store(&self, image: &DiskImage) -> Result<Digest> {
        let mut hasher = Hasher::default();
        let (sum, id) = (pour(image, &mut hasher)?, hasher.digest());
        let (is_known, socket): (bool, _) = self.open(Call::StoreDisk(id))?;
        if is_known { Ok(id) } else { send(image, sum, &socket).map(|()| id) }
    }
}

/// Sends the image's pages and whether they still have the checksum `sum`, and takes the answer.
pub(super) fn send(image: &DiskImage, sum: u32, socket: &UnixStream) -> Result<()> {
    let sent = pour(image, socket).and_then(|sent| Ok(frame::send(socket, &(sent == sum))?));
    let _ = socket.shutdown(Shutdown::Write);
    // If the other side has hung up, its answer says why.
    let has_hung_up = |error: &anyhow::Error| io_kind(error) == Some(ErrorKind::BrokenPipe);
    sent.or_else(|error| if has_hung_up(&error) { Ok(()) } else { Err(error) })?;
    receive_answer(socket)
}

/// Writes the image's pages, and gives a checksum, which tells whether the file has changed.
pub(super) fn pour(image: &DiskImage, output: impl Write) -> Result<u32> {
    let mut output = CrcWriter::new(BufWriter::with_capacity(256 << 10, output));
    machine::write_file(&image.file, image.size, &mut output)?;
    output.flush()?;
    Ok(output.crc().sum())
}
