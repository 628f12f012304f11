//! An image as an ext4 disk that any VMM can boot.

use std::path::Path;

use anyhow::{Context, Result};
use firesteel_engine::{Command, Drive, Engine, MountSpec};
use firesteel_image::{Ignore, Image, Store};
use firesteel_proto::ByteSize;
use firesteel_proto::agent::WindowSize;
use firesteel_proto::copy::Errand;
use firesteel_tar::Kind;

use crate::Options;
use crate::copy::{Pick, write_tar};
use crate::sources::Tree;

/// What a disk has free unless its size is given.
const SPARE: ByteSize = ByteSize::mib(256);

/// If the image has a `command`, that is what its /sbin/init runs. The file appears once it is whole.
pub fn write_disk(
    store: &Store,
    engine: &Engine,
    (image, command): (&Image, Command),
    size: Option<ByteSize>,
    path: &Path,
) -> Result<()> {
    let write = || {
        let _hold = store.hold()?;
        let (pick, mut needed) =
            (Pick::whole(Tree::of_layers(store.open_image(&image.id)?.1), ""), 0);
        pick.select(&Ignore::default())?.walk(&mut |_, node| {
            // There is an inode for each 8 KiB.
            needed +=
                (8 << 10) + if let Kind::File(content) = node.kind { content.packed() } else { 0 };
            Ok(())
        })?;
        let size =
            size.map_or(needed + needed / 8 + SPARE.0, |size| size.0).next_multiple_of(16 << 20);
        let path = std::path::absolute(path)?;
        let file = tempfile::NamedTempFile::new_in(
            path.parent().context("it is no file")?.canonicalize()?,
        )?;
        file.as_file().set_len(size)?;
        firesteel_host::ext4::format(file.as_file(), size)?;

        let drives = vec![Drive { source: file.path().into(), writable: true, shared: false }];
        let options = Options { vcpus: 1, memory: ByteSize::mib(512), ..Options::default() };
        let workshop = engine.workshop(crate::run::spec(
            &options,
            image.id,
            true,
            MountSpec { drives, ..MountSpec::default() },
        ))?;
        let is_own_init = command.argv.first().is_none_or(|program| program == "/sbin/init");
        let init = (!is_own_init).then(|| command.process("localhost", WindowSize::default()));
        workshop.errand(Errand::Fill { device: "/dev/vdb".into(), init }, |output| {
            write_tar(&pick, "/", output)
        })?;
        workshop.close(|_| {})?;
        file.as_file().sync_all()?;
        anyhow::Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
