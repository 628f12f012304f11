//! Removing an image, which VMs and snapshots may need.

use anyhow::Result;
use firesteel_image::{Digest, Removed, Store};

use super::Engine;

impl Engine {
    pub fn remove_image(&self, store: &Store, image: &str, force: bool) -> Result<Removed> {
        let user = |id: &Digest| {
            let vms = self.list()?.into_iter().filter(|vm| vm.spec.image.id == *id);
            let mut snapshots = self.snapshots()?;
            snapshots.retain(|saved| {
                saved.manifest.source.as_ref().is_some_and(|vm| vm.spec.image.id == *id)
            });
            let vms = vms.map(|vm| {
                format!("the VM {0}; remove that first with `firesteel rm {0}`", vm.name())
            });
            let hint = |name| {
                format!(
                    "the snapshot {name}; remove that first with `firesteel snapshot rm {name}`"
                )
            };
            Ok(vms.chain(snapshots.into_iter().map(|saved| hint(saved.name))).next())
        };
        let removed = store.remove(image, force, user)?;
        removed.deleted.map_or(Ok(()), |id| self.clear_cache(Some(id))).map(|()| removed)
    }
}
