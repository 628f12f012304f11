//! Removing images, and collecting the files that no image needs.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::{Area, Store};
use crate::{Digest, Reference};

/// What `Store::remove` did.
#[derive(Debug, PartialEq, Eq, serde::Deserialize)]
pub struct Removed {
    pub untagged: Vec<Reference>,
    /// The image, unless another name or a VM still needs it.
    pub deleted: Option<Digest>,
}

impl Store {
    /// Removes a name, and the image with its last name. An id stands for all the image's names.
    ///
    /// `in_use` describes a VM or snapshot that uses an image. It is called while no `Hold` exists. Such
    /// an image is refused, or with `force` loses its names; it always keeps its data.
    pub fn remove(
        &self,
        name_or_id: &str,
        force: bool,
        in_use: impl FnOnce(&Digest) -> Result<Option<String>>,
    ) -> Result<Removed> {
        let lock = self.lock_file("lock")?;
        lock.file().lock().context("cannot lock the image store")?;
        let found = self.require(name_or_id)?;
        let names = self.names()?.remove(&found.id).unwrap_or_default();
        let count = names.len();
        ensure!(
            force || found.name.is_some() || count <= 1,
            "image {name_or_id} has {count} names; remove them one by one, or all with --force"
        );
        let untagged = found.name.map_or(names, |name| vec![name]);
        let is_last = untagged.len() == count;
        let user = if is_last { in_use(&found.id)? } else { None };
        if let Some(user) = user.as_ref().filter(|_| !force || untagged.is_empty()) {
            bail!("image {name_or_id} is used by {user}");
        }
        untagged.iter().try_for_each(|name| self.remove_name(name))?;
        let deleted = (is_last && user.is_none()).then_some(found.id);
        if let Some(id) = &deleted {
            fs_err::remove_file(Area::Configs.path(&self.root, id))?;
            self.sync(Area::Configs)?;
            self.collect()?;
        }
        Ok(Removed { untagged, deleted })
    }

    /// Sweeps up after commands that died while they linked an image in.
    pub(super) fn collect_if_idle(&self) {
        if let Ok(lock) = self.lock_file("lock")
            && lock.file().try_lock().is_ok()
        {
            // The caller's own work is done. A removal reports what stands in the way of this.
            let _ = self.collect();
        }
    }

    /// The caller has the lock alone.
    fn collect(&self) -> Result<()> {
        let images = BTreeSet::from_iter(self.ids(Area::Configs)?);
        let mut layers = BTreeSet::new();
        for id in &images {
            layers.extend(
                self.config(id)?.into_iter().flat_map(|(_, config)| config.rootfs.diff_ids),
            );
        }
        for (area, needed) in [(Area::Devices, images), (Area::Layers, layers)] {
            for id in self.ids(area)?.iter().filter(|id| !needed.contains(id)) {
                fs_err::remove_file(area.path(&self.root, id))?;
            }
        }
        for entry in fs_err::read_dir(self.scratch())? {
            // NFS shows files that are open but unlinked, and refuses to remove them.
            let _ = fs_err::remove_file(entry?.path());
        }
        Ok(())
    }
}
