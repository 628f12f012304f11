//! Named volumes, and their content as ext4 images.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use firesteel_image::DiskImage;
use firesteel_proto::ByteSize;

use super::Engine;
use super::disks::{pour, send};
use super::stdout::Stdout;
use crate::calls::{Call, VolumeSource};
use crate::export::machine;
use crate::service::VolumeDetails;
use crate::session::Session;

impl Engine {
    pub fn create_volume(&self, name: &str, size: ByteSize) -> Result<()> {
        self.call(Call::CreateVolume { name: name.into(), size })
    }

    /// Every named volume, by name.
    pub fn volumes(&self) -> Result<Vec<VolumeDetails>> {
        self.call_if_used(Call::Volumes)
    }

    /// Refused while any VM has it.
    pub fn remove_volume(&self, name: &str) -> Result<()> {
        self.call(Call::RemoveVolume(name.into()))
    }

    /// Like the two below, it works while a VM is writing the volume, and wakes one that sleeps.
    pub fn grow_volume(&self, name: &str, size: ByteSize) -> Result<()> {
        self.call(Call::GrowVolume { name: name.into(), size })
    }

    pub fn clone_volume(&self, source: VolumeSource, name: &str) -> Result<()> {
        self.call(Call::CloneVolume { source, name: name.into() })
    }

    /// Writes a sparse ext4 image, which appears only once it is whole.
    pub fn export_volume(&self, source: VolumeSource, output: &Path) -> Result<()> {
        ensure!(!output.exists() || output.is_file(), "{} is no file", output.display());
        let ((), socket) = self.open(Call::ExportVolume(source))?;
        let mut pages = Stdout::new(Session::new(socket));
        let fill = |file: &_| {
            machine::read_file(&mut pages, file)?;
            Ok(pages.read_to_end(&mut Vec::new()).map(drop)?)
        };
        firesteel_image::fill_file(output, fill)
            .with_context(|| format!("cannot export to {}", output.display()))
    }

    pub fn import_volume(&self, input: &Path, name: &str) -> Result<()> {
        let import = || {
            let image = DiskImage::open_ext4(input)?;
            let ((), socket) = self.open(Call::ImportVolume(name.into()))?;
            send(&image, pour(&image, io::sink())?, &socket)
        };
        import().with_context(|| format!("cannot import {}", input.display()))
    }
}
