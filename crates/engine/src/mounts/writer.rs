//! Work on a named volume, which is for the keeper of its writer to do while it has one.

use anyhow::{Result, bail};
use firesteel_proto::ByteSize;
use firesteel_proto::channel::Handle;
use serde::de::DeserializeOwned;

use super::volume::Volume;
use crate::calls::{Order, Place};
use crate::folder::Folder;
use crate::keepers::{awake, order};
use crate::layers::Pile;
use crate::vm::Vm;

/// Each but the last has met a writer that was just leaving.
const TRIES: usize = 5;

fn work<T: DeserializeOwned>(
    place: &Place,
    name: &str,
    at_rest: impl FnOnce(Volume) -> Result<T>,
    by_mount_point: impl Fn(String) -> Result<Order>,
) -> Result<T> {
    let state = place.state();
    for _ in 0..TRIES {
        let holder = match Volume::lock(&state, name, None)? {
            Ok(volume) => return at_rest(volume),
            Err(holder) => holder,
        };
        if Vm::open(&state, &holder)?.is_some() {
            let vm = awake(place, &holder)?;
            if let Some(mount) =
                vm.record.spec.mounts.volumes.iter().find(|it| it.writes() == Some(name))
                && let Some(result) = order(&vm, &by_mount_point(mount.target.clone())?)?
            {
                return Ok(result);
            }
            vm.lock(&state)?;
        }
    }
    bail!("the volume {name} keeps changing hands; try again")
}

pub fn capture_order(target: String, to: &Folder) -> Result<Order> {
    Ok(Order::CaptureVolume {
        target,
        folder: Handle::new(to.as_file().try_clone()?),
        path: to.path.clone(),
    })
}

/// Links a volume's content as of now into `to`, as sealed layers that are synced.
pub fn capture(place: &Place, name: &str, to: &Folder) -> Result<Pile> {
    work(place, name, |mut volume| volume.share_with(to), |target| capture_order(target, to))
}

pub fn grow(place: &Place, name: &str, size: ByteSize) -> Result<()> {
    work(
        place,
        name,
        |mut volume| volume.grow(size),
        |target| Ok(Order::GrowVolume { target, size }),
    )
}
