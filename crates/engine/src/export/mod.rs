//! The file that `snapshot export` writes. docs/export.md describes it.

pub mod envelope;
pub mod machine;

use std::io::{Read, Write};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use firesteel_layers::PAGE;
use firesteel_proto::ByteSize;
use firesteel_proto::vmm::MAX_VCPUS;

use crate::folder;
use crate::layers::{Layers, Memory, Pile};
use crate::mounts::{shelf, volume};
use crate::snapshot::Manifest;
use crate::spec::{VmSpec, check_name};
use crate::vmm::printable;

const LONGEST_DESCRIPTION: ByteSize = ByteSize::mib(4);
/// The most RAM that a VM can have, with room for what its image and later growth add to that.
pub const LARGEST_MEMORY: ByteSize = ByteSize::gib(2048);
/// Twice what the largest image adds.
const LARGEST_OVERHEAD: ByteSize = ByteSize::gib(8);

/// Writes the snapshot's name and manifest.
pub fn write_description(
    output: &mut impl Write,
    name: &str,
    mut manifest: Manifest,
) -> Result<()> {
    forget_host(&mut manifest);
    write_block(output, name.as_bytes())?;
    write_block(output, &folder::print(&manifest)?)
}

/// The manifest's layers have names that stand for no file yet.
pub fn read_description(input: &mut impl Read) -> Result<(String, Manifest)> {
    let name = String::from_utf8(read_block(input, "name", LONGEST_DESCRIPTION)?)?;
    let json = read_block(input, "description", LONGEST_DESCRIPTION)?;
    let mut manifest: Manifest = folder::parse(&json).context("cannot read its description")?;
    adopt(&mut manifest).map(|()| (name, manifest))
}

/// Makes a manifest from elsewhere fit for this host, or refuses it.
pub fn adopt(manifest: &mut Manifest) -> Result<()> {
    forget_host(manifest);
    manifest.created = manifest.created.min(SystemTime::now());
    let source = manifest.source.as_mut().context("it does not say what VM it is of")?;
    source.spec.image.name = printable(&source.spec.image.name).replace('\n', "");
    check_name("VM name", &source.name)?;
    check(&source.spec, &manifest.layers)
}

/// Refuses sealed layers from elsewhere that do not go with `spec`.
pub fn check(spec: &VmSpec, layers: &Layers) -> Result<()> {
    spec.check()?;
    if let Some(memory) = &layers.memory {
        ensure!(fits(memory, spec), "its machine is not of the size that it is said to be");
    }
    let bays = &layers.code;
    ensure!(
        bays.len() <= shelf::NUMBERS.len()
            && bays.iter().all(|bay| shelf::NUMBERS.contains(&bay.number)),
        "its code disks are out of place"
    );
    spec.mounts.in_guest(bays, None)?;
    let piles = &layers.volumes;
    let is_sound = |pile: &Pile| pile.size <= volume::LARGEST && pile.size.0.is_multiple_of(PAGE);
    ensure!(
        piles.len() == spec.mounts.volumes.len() && piles.iter().all(is_sound),
        "its volumes are out of place"
    );
    ensure!(!layers.disk.is_empty() || layers.memory.is_none(), "it has memory but no disk");
    Ok(())
}

/// Otherwise a file could take more of the host than its listing shows.
fn fits(Memory { shape, size, .. }: &Memory, spec: &VmSpec) -> bool {
    let sizes = [shape.memory, size.added, size.balloon];
    sizes.iter().all(|&size| size <= LARGEST_MEMORY)
        && shape.overhead <= LARGEST_OVERHEAD.min(shape.memory)
        && shape.memory.0 - shape.overhead.0 + size.added.0
            <= spec.whole_memory().0 + size.balloon.0
        && [shape.vcpus, size.vcpus].iter().all(|vcpus| (1..=shape.max_vcpus).contains(vcpus))
        && shape.max_vcpus <= MAX_VCPUS
}

/// Drops all that names something of a host. A path in a file from elsewhere must never be opened.
pub fn forget_host(manifest: &mut Manifest) {
    if let Some(source) = &mut manifest.source {
        (source.spec.kernel, source.standing) = Default::default();
        source.spec.network.forget_host();
        source.spec.mounts.forget_host();
    }
    if let Some(memory) = &mut manifest.layers.memory {
        memory.resolved.clear();
    }
}

pub fn write_block(output: &mut impl Write, bytes: &[u8]) -> Result<()> {
    output.write_all(&(bytes.len() as u64).to_le_bytes())?;
    Ok(output.write_all(bytes)?)
}

pub fn read_block(input: &mut impl Read, what: &str, most: ByteSize) -> Result<Vec<u8>> {
    let length = read_number(input)?;
    ensure!(length <= most.0, "its {what} is larger than the limit of {most}");
    let mut bytes = vec![0; length as usize];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

pub fn read_number(input: &mut impl Read) -> Result<u64> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}
