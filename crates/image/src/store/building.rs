//! What a build needs of the store: images as layers, and layers as images.

use std::io::Read;
use std::sync::Arc;

use anyhow::Result;

use super::{Area, Hold, Image, Store};
use crate::config::Config;
use crate::layer::{self, Layer};
use crate::limits::Budget;
use crate::{Digest, Reference, device};

fn borrowed(layers: &[Arc<Layer>]) -> Vec<&Layer> {
    layers.iter().map(|layer| &**layer).collect()
}

impl Store {
    /// An image's configuration as it came, and its layers.
    pub fn open_image(&self, id: &Digest) -> Result<(Vec<u8>, Vec<Arc<Layer>>)> {
        self.parts(id).map(|(json, layers)| (json, layers.into_iter().map(Arc::new).collect()))
    }

    /// A layer of a tar, which goes when it is dropped unless something has kept it.
    pub fn make_layer(&self, tar: impl Read + Send) -> Result<Layer> {
        self.explain(layer::convert(tar, None, &self.scratch(), &Budget::default()))
    }

    /// Gives an id under which a VM can start from `layers` during the hold. It is in no listing.
    pub fn offer(&self, _: &Hold, layers: &[Arc<Layer>]) -> Result<Digest> {
        let id = Digest::of(
            String::from_iter(layers.iter().map(|layer| layer.diff_id.to_string())).as_bytes(),
        );
        let offer = || {
            layers
                .iter()
                .try_for_each(|layer| self.link(&layer.file, Area::Layers, &layer.diff_id))?;
            if !Area::Devices.path(&self.root, &id).exists() {
                let file = tempfile::tempfile_in(self.scratch())?;
                device::write(&borrowed(layers), &file)?;
                self.link(&file, Area::Devices, &id)?;
            }
            Ok(id)
        };
        self.explain(offer())
    }

    pub fn add_image(
        &self,
        json: &[u8],
        layers: &[Arc<Layer>],
        names: &[Reference],
    ) -> Result<Image> {
        Config::parse(json)?.check()?;
        self.explain(self.install(json, &borrowed(layers), names))
    }

    /// Ends a hold, and removes what was offered during it unless another hold is left.
    pub fn release(&self, hold: Hold) {
        drop(hold);
        self.collect_if_idle();
    }
}
