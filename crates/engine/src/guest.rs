//! A running machine: starting it from a kernel or a snapshot, calling its agent, and saving it.

mod resize;

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use firesteel_image::Digest;
use firesteel_proto::ByteSize;
use firesteel_proto::agent::{self, Failure, Output, Request, Root};
use firesteel_proto::channel::Handle;
use firesteel_proto::frame::{self, Inbox};
use firesteel_proto::vmm::{
    Command, Device, Extent, Machine, NewLayer, Origin, Report, Save, Shape, Size,
};
use firesteel_proto::vmm::{DISK_SLOTS, STACK_SLOT, TAP_SLOT, Tops};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::calls::KernelRef;
use crate::calls::Place;
use crate::custody::Custody;
use crate::folder::Folder;
use crate::layers::{self, FileName, Memory};
use crate::mounts::shelf::Bay;
use crate::network::Cards;
use crate::spec::{Rates, VmSpec};
use crate::storage::supply;
use crate::vmm::{Vmm, printable};

/// Which slot holds what. Every snapshot has this frozen into it.
const VSOCK: u8 = 0;
const RNG: u8 = 1;
const IMAGE: u8 = 2;
pub const DISK: u8 = 3;

/// How long a guest may take to boot or to answer. A busy emulated host needs much of it.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// How long the agent gets to kill a process before the host stops relying on it.
pub const AGENT_GRACE: Duration = Duration::from_secs(10);

/// The same, where it may have much to write out before it answers.
pub const WRITING_GRACE: Duration = Duration::from_secs(60);

/// The files that make up an image's device.
pub struct ImageDevice {
    files: Vec<PathBuf>,
    extents: Vec<Extent>,
}

impl ImageDevice {
    pub fn read(store: &Path, id: &Digest) -> Result<Self> {
        let (mut files, mut extents) = (Vec::new(), Vec::new());
        for firesteel_image::Extent { file, offset, length } in firesteel_image::device(store, id)?
        {
            let known = files.iter().position(|known| *known == file);
            extents.push(Extent { file: known.unwrap_or(files.len()), offset, length });
            files.extend(known.is_none().then_some(file));
        }
        Ok(Self { files, extents })
    }

    /// The machine for `spec`. The guest's kernel spends 64 bytes of RAM on each page of the image,
    /// and that comes on top, in steps that let images of like size share a blank.
    pub fn shape_for(&self, spec: &VmSpec) -> Shape {
        let size: u64 = self.extents.iter().map(|extent| extent.length).sum();
        let overhead = (size / 64).next_multiple_of(ByteSize::mib(16).0);
        let (memory, overhead) = (ByteSize(spec.whole_memory().0 + overhead), ByteSize(overhead));
        Shape { vcpus: spec.vcpus, max_vcpus: spec.most_vcpus(), memory, overhead }
    }
}

/// What a blank lacks: a root filesystem, network cards, and what is to be mounted.
pub struct RootDevices<'a> {
    pub image: &'a ImageDevice,
    pub disk_size: ByteSize,
    pub folder: &'a Folder,
    /// In `folder`, with the private top last.
    pub disk: &'a [FileName],
    pub durable: bool,
    pub cards: Cards,
    pub attached: Vec<(u8, Device)>,
    /// If any of the layers can be hollow.
    pub place: Option<&'a Place>,
}

impl RootDevices<'_> {
    fn open(self) -> Result<Vec<(u8, Device)>> {
        let open = |path: &PathBuf| Ok(Handle::new(File::from(fs_err::File::open(path)?)));
        let files = self.image.files.iter().map(open).collect::<Result<_>>()?;
        let mut devices = vec![
            (IMAGE, Device::Pmem { files, extents: self.image.extents.clone() }),
            (DISK, layers::device(self.folder, self.disk, self.disk_size, self.durable)?),
        ];
        devices.extend(self.cards.tap.then_some((TAP_SLOT, Device::TapCard)));
        devices.extend(self.cards.stack.then_some((STACK_SLOT, Device::StackCard)));
        devices.extend(self.attached);
        Ok(devices)
    }
}

pub struct Guest {
    pub vmm: Vmm,
    custody: Custody,
    shape: Shape,
    size: Size,
    rates: Rates,
    cards: Cards,
    /// The slots of its own disk, its volumes and its drives.
    disks: Vec<u8>,
    /// The call that brings the balloon up. It stays open so that the agent gets to read it.
    balloon_call: Option<UnixStream>,
}

/// A connection to the agent, with what has been read from it.
pub struct Link {
    pub socket: UnixStream,
    pub inbox: Inbox,
}

impl Link {
    /// Waits briefly for the agent to close its end, so that a snapshot need not hold the
    /// connection, which every copy would have to take apart.
    pub fn wait_for_close(self) {
        let soon = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
        let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::RDHUP)], Some(&soon));
    }
}

impl Guest {
    /// Boots a kernel, and returns when the agent is ready.
    pub fn boot(
        custody: Custody,
        kernel: &KernelRef,
        shape: Shape,
        root: Option<RootDevices<'_>>,
    ) -> Result<Self> {
        let mut initramfs = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
        initramfs.write_all(firesteel_host::initramfs())?;
        std::io::Seek::rewind(&mut initramfs)?;
        let parameters =
            [firesteel_vmm::KERNEL_PARAMETERS, firesteel_host::kernel::BOOT_PARAMETERS];
        let origin = Origin::Boot {
            kernel: Handle::new(File::from(fs_err::File::open(&kernel.path)?)),
            initramfs: Some(Handle::new(initramfs)),
            command_line: format!("{} maxcpus={}", parameters.join(" "), shape.vcpus),
        };
        let (mut ready, far) = UnixStream::pair()?;
        let (size, listener) =
            (Size { vcpus: shape.vcpus, ..Size::default() }, (agent::PORT, Handle::new(far)));
        let mut guest = Self::start(custody, (shape, size), origin, Some(listener), root)?;
        guest.wait_until_readable(&ready, Instant::now(), PATIENCE)?;
        ensure!(ready.read(&mut [0])? == 0, "the guest's agent is not firesteel's");
        Ok(guest)
    }

    /// Restores a machine from files in `folder`. Root devices that it was saved without are added.
    /// Only a blank does anything before the agent is given entropy.
    pub fn restore(
        custody: Custody,
        folder: &Folder,
        memory: &Memory,
        is_blank: bool,
        root: Option<RootDevices<'_>>,
    ) -> Result<Self> {
        ensure!(
            (memory.agent, memory.image_format) == (agent::VERSION, firesteel_image::FORMAT),
            "it was saved by another version of firesteel"
        );
        let state = Handle::new(folder.read_file(&memory.machine)?);
        let origin = Origin::Restore {
            state,
            memory: layers::open_sealed(folder, &memory.layers)?,
            new_generation: is_blank,
            paging: None,
        };
        Self::start(custody, (memory.shape, memory.size), origin, None, root)
    }

    fn start(
        custody: Custody,
        (shape, size): (Shape, Size),
        mut origin: Origin,
        listener: Option<(u32, Handle)>,
        root: Option<RootDevices<'_>>,
    ) -> Result<Self> {
        let mut vmm = Vmm::spawn(custody.limits(shape, size))?;
        let kvm = fs_err::OpenOptions::new().read(true).write(true).open("/dev/kvm")?;
        let mut devices = vec![(VSOCK, Device::Vsock { listener }), (RNG, Device::Rng)];
        let cards = root.as_ref().map_or(Cards::default(), |root| root.cards);
        let place = root.as_ref().and_then(|root| root.place);
        devices.extend(root.map(RootDevices::open).transpose()?.into_iter().flatten());
        if let Some(place) = place {
            supply::arrange(place, &vmm, &mut origin, &mut devices)?;
        }
        let slots = devices.iter().map(|(slot, _)| *slot);
        let disks = slots.filter(|slot| *slot == DISK || DISK_SLOTS.contains(slot)).collect();
        let kvm = Handle::new(File::from(kvm));
        vmm.send(&Machine { kvm, shape, origin, devices, fittings: None })?;
        vmm.answer()?;
        Ok(Self {
            vmm,
            custody,
            shape,
            size,
            rates: Rates::default(),
            cards,
            disks,
            balloon_call: None,
        })
    }

    pub fn wait_until_readable(
        &mut self,
        socket: &UnixStream,
        since: Instant,
        patience: Duration,
    ) -> Result<()> {
        loop {
            let mut fds =
                [PollFd::new(&self.vmm, PollFlags::IN), PollFd::new(socket, PollFlags::IN)];
            let left = self.vmm.deadline(since, patience).saturating_duration_since(Instant::now());
            ensure!(!left.is_zero(), "the guest did not answer in {} s", patience.as_secs());
            rustix::io::retry_on_intr(|| poll(&mut fds, left.try_into().ok().as_ref()))?;
            match fds.map(|fd| !fd.revents().is_empty()) {
                [true, _] => drop(self.vmm.receive()?),
                [_, true] => return Ok(()),
                _ => {}
            }
        }
    }

    /// Sends the agent a request, and waits until it says that it is done or has started it.
    pub fn ask(&mut self, request: &Request) -> Result<Link> {
        let (socket, far) = UnixStream::pair()?;
        self.vmm.connect(agent::PORT, Handle::new(far))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        frame::send(&socket, request).context("cannot reach the guest's agent")?;
        let (mut inbox, since) = (Inbox::default(), Instant::now());
        while !inbox.has_message()? {
            self.wait_until_readable(&socket, since, PATIENCE)?;
            if !matches!(inbox.fill(&socket), Ok(1..)) {
                return Err(self.vmm.explain_silence());
            }
        }
        match inbox.take()? {
            Some(Output::Done | Output::Started) => Ok(Link { socket, inbox }),
            Some(Output::Failed(Failure { kind, message })) => match &self.vmm.disk_error {
                Some(error) => bail!("the host cannot write the VM's disk: {error}"),
                None => bail!(Failure { kind, message: printable(&message) }),
            },
            _ => bail!("the guest's agent answered out of turn"),
        }
    }

    /// The inner error is the agent's own refusal.
    pub fn request(&mut self, request: &Request) -> Result<Result<()>> {
        match self.ask(request) {
            Err(error) if error.is::<Failure>() => Ok(Err(anyhow!("{error}"))),
            other => other.map(|_| Ok(())),
        }
    }

    pub fn shelve(&mut self, folder: &Folder, bays: &[Bay]) -> Result<()> {
        for bay in bays {
            self.vmm.call(&Command::Shelve(
                bay.number,
                Some(Handle::new(folder.read_file(&bay.file)?)),
            ))?;
        }
        Ok(())
    }

    pub fn throttle(&mut self, rates: Rates) -> Result<()> {
        let old = std::mem::replace(&mut self.rates, rates);
        let cards = self.card_slots().into_iter().flatten().map(|slot| (slot, old.net, rates.net));
        let disks = self.disks.iter().map(|&slot| (slot, old.disk, rates.disk));
        for (slot, old, rate) in cards.chain(disks).chain([(RNG, old.rng, rates.rng)]) {
            if rate != old {
                self.vmm.call(&Command::Throttle { slot, queue: None, limit: rate.into() })?;
            }
        }
        Ok(())
    }

    fn card_slots(&self) -> [Option<u8>; 2] {
        [self.cards.tap.then_some(TAP_SLOT), self.cards.stack.then_some(STACK_SLOT)]
    }

    /// Gives what the guest's processes sent before they ended some time to get out.
    pub fn drain_network(&mut self) -> Result<()> {
        if self.cards == Cards::default() {
            return Ok(());
        }
        let (socket, far) = UnixStream::pair()?;
        self.vmm.send(&Command::Drain(Handle::new(far)))?;
        self.wait_until_readable(&socket, Instant::now(), AGENT_GRACE)
    }

    /// Has the agent mount the root filesystem, and bring up the network cards.
    pub fn prime(&mut self) -> Result<()> {
        let slots = [IMAGE, DISK].map(firesteel_vmm::slot_name);
        let [tap_card, stack_card] =
            self.card_slots().map(|slot| slot.map(firesteel_vmm::slot_name));
        self.ask(&Request::Prime(Root { slots, tap_card, stack_card })).map(drop)
    }

    /// Saves the machine into `folder`, which has the `last` memory that it was saved with or
    /// restored from. Gives the slots of the disks that were sealed, whose spare is now their top.
    pub fn save(
        &mut self,
        folder: &Folder,
        last: Option<&Memory>,
        tops: Vec<Tops>,
        (most_runs, merges): (usize, bool),
    ) -> Result<(Memory, Vec<u8>)> {
        let (stack, layer) = self.new_layer(folder, last, most_runs, merges)?;
        let (machine, state) = layers::create_machine_file(folder)?;
        let sealed = self.seal(&Command::Save(Save { state: Handle::new(state), layer, tops }))?;
        Ok((self.memory(machine, stack), sealed))
    }

    /// A file for the RAM that has changed since `last`, and the stack that it will be the top of.
    /// Unless it `merges`, that may get deeper than it should stay.
    pub fn new_layer(
        &self,
        folder: &Folder,
        last: Option<&Memory>,
        most_runs: usize,
        merges: bool,
    ) -> Result<(Vec<FileName>, NewLayer)> {
        let below = last.map_or(&[][..], |memory| &memory.layers);
        let keep = if merges { layers::layers_to_keep(folder, below)? } else { below.len() };
        let (name, file) = layers::create_file(folder)?;
        let layer = NewLayer {
            pagemap: Handle::new(self.vmm.process.pagemap()?),
            memory: Handle::new(file),
            saved_memory: Handle::new(folder.read_file(&name)?),
            keep,
            most_runs,
        };
        Ok(([&below[..keep], &[name]].concat(), layer))
    }

    pub fn memory(&self, machine: FileName, layers: Vec<FileName>) -> Memory {
        let (shape, agent, image_format) = (self.shape, agent::VERSION, firesteel_image::FORMAT);
        Memory {
            shape,
            size: self.size,
            agent,
            image_format,
            machine,
            layers,
            resolved: Vec::new(),
        }
    }

    /// Gives the slots of the disks that `command` has sealed.
    pub fn seal(&mut self, command: &Command) -> Result<Vec<u8>> {
        match self.vmm.call(command)? {
            Report::Sealed(slots) => Ok(slots),
            _ => bail!("the VMM answered out of turn"),
        }
    }
}
