//! Brings up the machine for a VM in the quickest way that its layers allow.

use anyhow::{Context, Result, ensure};
use firesteel_proto::agent::Failure;
use firesteel_proto::vmm::Device;

use crate::cache::Cache;
use crate::calls::{KernelRef, Place, Tools};
use crate::custody::Custody;
use crate::folder::Folder;
use crate::guest::{Guest, ImageDevice, RootDevices};
use crate::layers::{self, Layers};
use crate::spec::VmSpec;
use crate::state::State;
use crate::timings::Timings;

/// How a machine is to come up.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// It carries on, frozen, from the VM's own saved memory.
    Saved,
    /// A new disk: the primed image.
    Primed,
    /// A disk that has been used: the blank, which then mounts it.
    Blank,
    Cold,
}

impl Route {
    pub fn choose(spec: &VmSpec, layers: &Layers) -> Self {
        match layers {
            Layers { memory: Some(_), .. } => Self::Saved,
            _ if spec.cold => Self::Cold,
            Layers { disk, .. } if disk.is_empty() && !spec.passing => Self::Primed,
            _ => Self::Blank,
        }
    }
}

pub struct Ignition<'a> {
    state: &'a State,
    place: &'a Place,
    tools: &'a Tools,
    spec: VmSpec,
    image: ImageDevice,
    pub route: Route,
}

impl<'a> Ignition<'a> {
    pub fn new(
        state: &'a State,
        place: &'a Place,
        tools: &'a Tools,
        spec: &VmSpec,
        route: Route,
    ) -> Result<Self> {
        let image = ImageDevice::read(&place.images, &spec.image.id);
        let image = image.with_context(|| format!("cannot find the image {}", spec.image.name))?;
        Ok(Self { state, place, tools, spec: spec.clone(), image, route })
    }

    fn kernel(&self) -> Result<&KernelRef> {
        self.tools.kernel.as_ref().context("the VM has stopped meanwhile")
    }

    fn cache(&self) -> Result<Cache<'_>> {
        Ok(Cache::new(self.state, &self.place.build, self.kernel()?, &self.image, &self.spec))
    }

    /// Starts the machine with its root mounted, and brings `layers` up to date. Its disk's flushes
    /// reach the host's if `durable`.
    pub fn start(
        &self,
        folder: &Folder,
        layers: &mut Layers,
        attached: Vec<(u8, Device)>,
        durable: bool,
        timings: &mut Timings,
    ) -> Result<Guest> {
        let disk_size = self.spec.disk;
        match self.route {
            Route::Saved => {}
            Route::Primed => {
                Layers { memory: layers.memory, disk: layers.disk, .. } =
                    self.cache()?.primed(timings)?.share_with(folder)?;
                layers::add_top(folder, &mut layers.disk)?;
            }
            Route::Blank => {
                layers.memory = self.cache()?.blank(timings)?.share_with(folder)?.memory
            }
            Route::Cold => {}
        }
        if layers.disk.is_empty() {
            layers.disk.push(layers::create_filesystem(folder, disk_size)?);
        }
        timings.end("make the disk");
        let root = Some(RootDevices {
            image: &self.image,
            disk_size,
            folder,
            disk: &layers.disk,
            durable,
            cards: self.spec.network.mode.cards(),
            attached,
            place: Some(self.place),
        });
        let custody = Custody::new(self.spec.jailer, folder)?;
        let mut guest = match &layers.memory {
            Some(memory) => {
                Guest::restore(custody, folder, memory, self.route == Route::Blank, root)
            }
            None => Guest::boot(custody, self.kernel()?, self.image.shape_for(&self.spec), root),
        }
        .map_err(|error| self.explain(error))?;
        timings.end(if layers.memory.is_some() {
            "restore the machine"
        } else {
            "boot the kernel"
        });
        if matches!(self.route, Route::Blank | Route::Cold) {
            guest.prime()?;
            timings.end("mount the image");
        }
        Ok(guest)
    }

    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match self.route {
            Route::Saved => anyhow::anyhow!(
                "the saved memory cannot be used: {error:#}; `--cold` boots from the saved disk alone"
            ),
            _ => error,
        }
    }

    /// Gives `attempt` a second try if its inner error was the fault of a cached snapshot, which is
    /// then made anew.
    pub fn retry<T>(&self, mut attempt: impl FnMut() -> Result<Result<T>>) -> Result<T> {
        let error = match attempt()? {
            Err(error)
                if !error.is::<Failure>() && matches!(self.route, Route::Primed | Route::Blank) =>
            {
                error
            }
            other => return other,
        };
        ensure!(self.cache()?.discard_if_unusable(self.route == Route::Primed)?, error);
        attempt()?
    }
}
