//! The file that holds a machine's state, apart from its RAM and disks.
//!
//! It is a magic string, a version, a CRC-32 of the rest, and then [`SavedMachine`] in postcard.
//! The keyboard follows that, if the machine has one.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use firesteel_devices::state::Section;
use firesteel_devices::virtio::SavedDevice;
use firesteel_proto::vmm::{LARGEST_STATE, Shape};
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 12] = *b"firesteel-vm";
const VERSION: u32 = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 12],
    version: U32,
    checksum: U32,
}

#[derive(Serialize, Deserialize)]
pub struct SavedMachine {
    pub shape: Shape,
    /// What the architecture has once in a machine: interrupt controllers and clocks.
    pub board: Section,
    pub vcpus: Vec<Section>,
    pub serial: Section,
    pub devices: Vec<(u8, SavedDevice)>,
    #[serde(skip)]
    pub keyboard: Option<Section>,
}

impl SavedMachine {
    pub fn write(&self, mut file: File) -> Result<()> {
        let body = self
            .keyboard
            .iter()
            .try_fold(postcard::to_stdvec(self)?, |body, it| postcard::to_extend(it, body))?;
        let checksum = crc32fast::hash(&body).into();
        let header = Header { magic: MAGIC, version: VERSION.into(), checksum };
        Ok(file.write_all(&[header.as_bytes(), &body].concat())?)
    }

    pub fn read(file: File) -> Result<Self> {
        let mut bytes = vec![0; firesteel_layers::length(&file)?.min(LARGEST_STATE.0) as usize];
        file.read_exact_at(&mut bytes, 0)?;
        let Some((header, body)) =
            Header::read_from_prefix(&bytes).ok().filter(|(header, _)| header.magic == MAGIC)
        else {
            bail!("the machine's state was not saved by firesteel");
        };
        let version = header.version;
        ensure!(
            version == VERSION,
            "the machine's state has format {version}; a newer firesteel made it"
        );
        ensure!(header.checksum == crc32fast::hash(body), "the machine's state is cut or damaged");
        let decode = |(machine, rest): (Self, &[u8])| {
            let keyboard = (!rest.is_empty()).then(|| postcard::from_bytes(rest)).transpose()?;
            Ok(Self { keyboard, ..machine })
        };
        postcard::take_from_bytes(body).and_then(decode).context("the machine's state is damaged")
    }
}
