//! A passing copy of a VM, to read its files as of one instant. Its workload never runs.
//!
//! It has the VM's memory too, and with that what the guest has not written to its disk yet.

use anyhow::Result;

use super::Service;
use crate::calls::{Tools, answer};
use crate::ignition::{Ignition, Route};
use crate::mounts::{Attached, HostPaths, MountChanges};
use crate::record::Record;
use crate::timings::Timings;
use crate::vm::Vm;

impl Service {
    pub(super) fn serve_double(&self, name: &str, tools: &Tools) {
        let serve = || -> Result<()> {
            let (draft, manifest) = self.capture(Vm::find(&self.state, name)?)?;
            let spec = manifest.spec()?;
            let route = Route::choose(spec, &manifest.layers);
            let ignition = Ignition::new(&self.state, &self.place, tools, spec, route)?;
            let mut guest = ignition.retry(|| {
                let mut record =
                    Record { layers: manifest.layers.clone(), ..Record::new(spec.clone()) };
                record.layers.add_tops(&draft)?;
                // Saved memory needs its devices, and a boot needs none.
                let changes =
                    MountChanges { host_paths: Some(HostPaths::ReadOnly), ..Default::default() };
                record.spec.mounts = match route {
                    Route::Saved => record.spec.mounts.for_copy(changes, None, true)?,
                    _ => Default::default(),
                };
                let (_, devices) = Attached::open(&self.place, &draft, &mut record)?;
                Ok(ignition.start(
                    &draft,
                    &mut record.layers,
                    devices,
                    false,
                    &mut Timings::default(),
                ))
            })?;
            // The VMM has its files open, and ends with this process. So a kill leaves nothing.
            drop(draft);
            self.lend(&mut guest, spec)
        };
        if let Err(error) = serve() {
            answer::<()>(&self.client, Err(error));
        }
    }
}
