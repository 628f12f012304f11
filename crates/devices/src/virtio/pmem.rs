//! The persistent memory device (virtio 1.2, section 5.19).
//!
//! It only tells the guest where the memory is. The VMM maps it.

use std::fs::File;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;

use super::{Device, Misuse, Ready, Ring};
use crate::state::{Saved, Section};

#[derive(Serialize, Deserialize)]
pub struct Pmem {
    pub address: u64,
    pub size: u64,
    /// What the memory is mapped from, if the guest can write it.
    #[serde(skip)]
    pub file: Option<File>,
}

impl Saved for Pmem {
    const KIND: &str = "pmem";
    const VERSION: u32 = 1;
}

impl Device for Pmem {
    fn id(&self) -> u32 {
        VIRTIO_ID_PMEM
    }

    fn features(&self) -> u64 {
        0
    }

    fn queue_sizes(&self) -> &'static [u16] {
        &[8]
    }

    fn config(&self) -> Vec<u8> {
        [self.address.to_le_bytes(), self.size.to_le_bytes()].concat()
    }

    fn process(&mut self, rings: &mut [Ring<'_>], _: &[Ready]) -> Result<(), Misuse> {
        // The only request is a flush.
        while let Some(mut request) = rings[0].pop()? {
            let failed = self.file.as_ref().is_some_and(|file| file.sync_data().is_err());
            let status = u32::from(failed).to_le_bytes();
            request.output.put(&status)?;
            rings[0].complete(request, status.len())?;
        }
        Ok(())
    }

    fn reset(&mut self) {}

    fn save(&self) -> Section {
        Section::new(self)
    }

    fn restore(&mut self, saved: &Section) -> Result<()> {
        let Self { address, size, .. } = saved.read()?;
        ensure!(
            (address, size) == (self.address, self.size),
            "the image is not the one that the guest had mounted"
        );
        Ok(())
    }
}
