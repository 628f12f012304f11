//! Tars: writing those of steps, and opening those that users bring.

use std::io::{self, BufReader, BufWriter, Cursor, Read, Write};
use std::thread;

use anyhow::{Result, ensure};
use firesteel_image::{Layer, Store};
use firesteel_tar::{Attributes, Entry, Kind, RECORD, header, padding, shown};

use crate::files::Files;
use crate::placement::Emit;

/// Writes a whole tar of the entries that `fill` emits.
pub fn write(output: &mut dyn Write, fill: impl FnOnce(Emit<'_>) -> Result<()>) -> Result<()> {
    fill(&mut |path, kind, attributes, content| {
        let content = content.filter(|_| matches!(kind, Kind::File(_)));
        add(
            output,
            path,
            kind,
            attributes,
            content.map(|(files, path)| files.parts(path)).transpose()?,
        )
    })?;
    Ok(output.write_all(&[0; 2 * RECORD as usize])?)
}

pub fn add(
    output: &mut dyn Write,
    path: &[u8],
    kind: Kind,
    attributes: Attributes,
    parts: Option<impl Read>,
) -> Result<()> {
    let length = if let Kind::File(content) = &kind { content.packed() } else { 0 };
    let entry = Entry {
        path: [path, if kind == Kind::Folder { b"/" } else { b"" }].concat(),
        kind,
        attributes,
    };
    entry.check_for_layer()?;
    output.write_all(&header(&entry))?;
    let copied = parts.map_or(Ok(0), |parts| io::copy(&mut parts.take(length), output))?;
    ensure!(copied == length, "{} changed while it was being read", shown(path));
    Ok(output.write_all(&[0; RECORD as usize][..padding(length)])?)
}

/// The layer of the tar that `write` writes.
pub fn layer(store: &Store, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Layer> {
    let (reader, writer) = io::pipe()?;
    // Without that, the two sides only take more turns.
    let _ = rustix::pipe::fcntl_setpipe_size(&writer, 1 << 20);
    thread::scope(|scope| {
        let converter = scope.spawn(|| store.make_layer(reader));
        let mut output = BufWriter::with_capacity(256 << 10, writer);
        let written = write(&mut output).and_then(|()| Ok(output.flush()?));
        drop(output);
        let layer = converter.join().expect("a panic aborts");
        match written {
            Err(error)
                if layer.is_ok()
                    || error.downcast_ref().map(io::Error::kind)
                        != Some(io::ErrorKind::BrokenPipe) =>
            {
                Err(error)
            }
            _ => layer,
        }
    })
}

fn peek<'a>(
    mut input: Box<dyn Read + Send + 'a>,
    count: u64,
) -> io::Result<(Vec<u8>, Box<dyn Read + Send + 'a>)> {
    let mut head = Vec::new();
    input.by_ref().take(count).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(input))))
}

/// The files of a tar, which is plain or in gzip, zstd, xz or bzip2. `None` if it is no tar.
pub fn open(store: &Store, input: Box<dyn Read + Send + '_>) -> Result<Option<Files>> {
    let (head, input) = peek(input, 6)?;
    let plain: Box<dyn Read + Send> = match head[..] {
        [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            Box::new(lzma_rust2::XzReader::new(BufReader::new(input), true))
        }
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A'] => {
            Box::new(bzip2::read::MultiBzDecoder::new(input))
        }
        _ => firesteel_image::decompressed(input)?,
    };
    match peek(plain, RECORD) {
        Ok((head, tar)) if is_header(&head) => {
            Files::of_layers(vec![store.make_layer(tar)?.into()]).map(Some)
        }
        _ => Ok(None),
    }
}

/// By its checksum, since the oldest form has no magic.
fn is_header(record: &[u8]) -> bool {
    let Some(field) = record.get(148..156).filter(|_| record.len() == RECORD as usize) else {
        return false;
    };
    let sum = |bytes: &[u8]| bytes.iter().copied().map(u32::from).sum::<u32>();
    let stated = u32::from_str_radix(String::from_utf8_lossy(field).trim_matches([' ', '\0']), 8);
    stated == Ok(sum(record) - sum(field) + sum(b"        "))
}
