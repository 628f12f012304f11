//! A machine that has been built: how the settings become the VMM's devices, and changes to them.

use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use firesteel_net::desk::Desk;
use firesteel_proto::ByteSize;
use firesteel_proto::channel::Handle;
use firesteel_proto::vmm::{
    self as wire, BALLOON_SLOT, BalloonTraits, Command, Device, DiskTraits, Fittings, MEM_SLOT,
    Origin, Report, SHELF_SLOT, Shape, Size,
};
use serde_json::{Map, Value, json};

use crate::config::*;
use crate::console::Console;
use crate::faults;
use crate::settings::{Settings, open};
use crate::vmm::{Custody, Vmm};

/// For a boot source that gives none.
const USUAL_PARAMETERS: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";
const VSOCK_SLOT: u8 = 0;
const ENTROPY_SLOT: u8 = 1;
const METADATA_PORT: u16 = 80;

/// A kind of device that a machine has many of. They get their slots in this order.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Drive,
    Card,
    Pmem,
}

impl Config {
    /// Each such device's id, and its slot if there is one left.
    pub fn slots(&self) -> impl Iterator<Item = (Kind, &str, Option<u8>)> {
        let drives = self.drives.iter().map(|it| (Kind::Drive, &*it.drive_id));
        let cards = self.network_interfaces.iter().map(|it| (Kind::Card, &*it.iface_id));
        let mut free =
            (ENTROPY_SLOT + 1..SHELF_SLOT).filter(|slot| ![BALLOON_SLOT, MEM_SLOT].contains(slot));
        let all = drives.chain(cards).chain(self.pmem.iter().map(|it| (Kind::Pmem, &*it.id)));
        all.map(move |(kind, id)| (kind, id, free.next()))
    }

    fn slot(&self, kind: Kind, id: &str) -> Result<u8> {
        let (.., slot) = self
            .slots()
            .find(|it| (it.0, it.1) == (kind, id))
            .with_context(|| format!("the device {id} is not found"))?;
        slot.context(
            "a machine has at most 36 drives, pmem devices and network interfaces together",
        )
    }

    pub fn room(&self) -> ByteSize {
        mib(self.memory_hotplug.as_ref().map_or(0, |it| it.total_size_mib))
    }

    /// What is given for init comes last.
    fn command_line(&self) -> String {
        let given =
            format!("{} ", self.boot_source.boot_args.as_deref().unwrap_or(USUAL_PARAMETERS));
        let is_unquoted = |at: &usize| given[..*at].matches('"').count() % 2 == 0;
        let dashes = given.match_indices(" -- ").map(|(at, _)| at).find(is_unquoted);
        let (kernel, init) = given.split_at(dashes.unwrap_or(given.len() - 1));
        let drive = self.drives.iter().find(|it| it.is_root_device).map(|it| {
            (
                it.partuuid.as_ref().map_or("/dev/vda".into(), |id| format!("PARTUUID={id}")),
                it.is_read_only == Some(true),
            )
        });
        let pmem = self
            .pmem
            .iter()
            .position(|it| it.root_device)
            .map(|at| (format!("/dev/pmem{at}"), self.pmem[at].read_only));
        let root = drive.or(pmem).map(|(name, read_only)| {
            format!(" root={name} {}", if read_only { "ro" } else { "rw" })
        });
        format!("{kernel} pci=off{}{}", root.unwrap_or_default(), init.trim_end())
    }
}

pub fn mib(count: u32) -> ByteSize {
    ByteSize::mib(count.into())
}

pub struct Machine {
    pub vmm: Vmm,
    pub is_paused: bool,
    /// The gateways of the cards that lead to the metadata service.
    pub desks: Vec<Desk>,
    pub started: Instant,
    /// Whether the last snapshot was finished, so that a diff can build on it.
    pub has_whole_snapshot: bool,
    _handler: Option<UnixStream>,
    _console: Console,
}

fn rewound(file: &File) -> Result<Handle> {
    let mut file = file.try_clone()?;
    file.rewind()?;
    Ok(Handle::new(file))
}

fn drive(drive: &Drive, file: &File) -> Result<Device> {
    let found = file.metadata()?;
    let topology = |it: Topology| {
        let (least, best) = (u64::from(it.min_io_size), u64::from(it.opt_io_size));
        (u64::from(it.physical_block_exp)
            | u64::from(it.alignment_offset) << 8
            | least << 16
            | best << 32)
            .to_le_bytes()
    };
    let traits = DiskTraits {
        flushes: drive.cache_type == Cache::Writeback,
        discards: drive.discard == Some(true),
        block_size: drive.blk_size,
        topology: drive.topology.map(topology),
        serial: Some(format!("{}{}{}", found.dev(), found.rdev(), found.ino())),
    };
    Ok(Device::Drive {
        file: rewound(file)?,
        writable: drive.is_read_only != Some(true),
        may_differ: true,
        traits,
    })
}

fn devices(
    Settings { config, drives, taps, .. }: &Settings,
    desks: &mut Vec<Desk>,
) -> Result<Vec<(u8, Device)>> {
    let mut devices = Vec::new();
    devices.extend(
        config
            .vsock
            .as_ref()
            .map(|it| (VSOCK_SLOT, Device::OpenVsock { guest_address: it.guest_cid })),
    );
    devices.extend(config.entropy.as_ref().map(|_| (ENTROPY_SLOT, Device::Rng)));
    devices.extend(
        config.memory_hotplug.as_ref().map(|it| (MEM_SLOT, Device::Mem(mib(it.block_size_mib)))),
    );
    if let Some(it) = &config.balloon {
        let (statistics, reports_free_pages) =
            (it.stats_polling_interval_s > 0, it.free_page_reporting);
        devices.push((
            BALLOON_SLOT,
            Device::Balloon(BalloonTraits {
                statistics,
                reports_free_pages,
                yields: it.deflate_on_oom,
            }),
        ));
    }
    for it in &config.drives {
        devices.push((config.slot(Kind::Drive, &it.drive_id)?, drive(it, &drives[&it.drive_id])?));
    }
    for Card { iface_id: id, guest_mac, mtu, .. } in &config.network_interfaces {
        let mut sideline = None;
        if let Some(address) = config
            .mmds_config
            .as_ref()
            .filter(|it| it.network_interfaces.contains(id))
            .and_then(|it| it.ipv4_address)
        {
            let (desk, socket) = Desk::new(METADATA_PORT)?;
            desks.push(desk);
            sideline = Some((address, socket));
        }
        let (tap, mac) = (Handle::new(taps[id].try_clone()?), guest_mac.map(|it| it.0));
        devices
            .push((config.slot(Kind::Card, id)?, Device::Card { tap, mac, mtu: *mtu, sideline }));
    }
    for Pmem { id, path_on_host, read_only, .. } in &config.pmem {
        let file = open(path_on_host, !read_only)?;
        ensure!(file.metadata()?.len() > 0, "the file of the pmem device {id} is empty");
        devices.push((
            config.slot(Kind::Pmem, id)?,
            Device::PmemFile { file: Handle::new(file), writable: !read_only },
        ));
    }
    Ok(devices)
}

impl Machine {
    pub fn boot(settings: &Settings, custody: &Custody, boot_timer: bool) -> Result<Self> {
        let (kernel, initrd) = settings
            .boot
            .as_ref()
            .context("the machine has no kernel configuration; PUT /boot-source first")?;
        let (kernel, initramfs) = (rewound(kernel)?, initrd.as_ref().map(rewound).transpose()?);
        let origin =
            Origin::Boot { kernel, initramfs, command_line: settings.config.command_line() };
        let mut machine = Self::build(settings, custody, origin, None, boot_timer)?;
        if let Some(balloon) = &settings.config.balloon {
            machine.resize(&settings.config, ByteSize(0), balloon.amount_mib)?;
        }
        machine.set_state(Wanted::Resumed).map(|()| machine)
    }

    /// It is paused. `handler` is the socket of the program that serves the faults of its RAM.
    pub fn build(
        settings: &Settings,
        custody: &Custody,
        origin: Origin,
        handler: Option<&Path>,
        boot_timer: bool,
    ) -> Result<Self> {
        let (started, config, size) = (Instant::now(), &settings.config, settings.config.machine());
        let mut vmm = Vmm::start(custody, handler.is_some())?;
        let (console, [console_input, console_output]) =
            Console::open(settings.serial.serial_out_path.as_deref())?;
        let fittings = Fittings {
            console_input,
            console_output,
            console_limit: settings.serial.rate_limiter.and_then(TokenBucket::bucket),
            pairs_vcpus: size.smt,
            huge_pages: size.huge_pages == HugePages::Transparent,
            room: config.room(),
            boot_timer,
        };
        let (vcpus, mut desks) = (size.vcpu_count, Vec::new());
        let answer = vmm.call(&wire::Machine {
            kvm: Handle::new(open("/dev/kvm", true)?),
            shape: Shape {
                vcpus,
                max_vcpus: vcpus,
                memory: mib(size.mem_size_mib),
                overhead: ByteSize(0),
            },
            origin,
            devices: devices(settings, &mut desks)?,
            fittings: Some(fittings),
        })?;
        let mut connection = None;
        if let (Report::Mapped(addresses), Some(handler), Some(faults)) =
            (answer, handler, &vmm.faults)
        {
            connection = Some(faults::hand_over(faults, addresses, handler)?);
            vmm.call(&())?;
        }
        let mut machine = Self {
            vmm,
            is_paused: true,
            desks,
            started,
            has_whole_snapshot: false,
            _handler: connection,
            _console: console,
        };
        let mut limiters =
            Vec::from_iter(config.entropy.as_ref().map(|it| (ENTROPY_SLOT, 0, it.rate_limiter)));
        let lists = config.drives.iter().map(|it| vec![it.rate_limiter]);
        let lists = lists.chain(
            config.network_interfaces.iter().map(|it| vec![it.rx_rate_limiter, it.tx_rate_limiter]),
        );
        for (list, slot) in lists
            .chain(config.pmem.iter().map(|it| vec![it.rate_limiter]))
            .zip(config.slots().filter_map(|it| it.2))
        {
            limiters.extend((0..).zip(list).map(|(queue, limiter)| (slot, queue, limiter)));
        }
        limiters.into_iter().try_for_each(|(slot, queue, limiter)| {
            machine.limit(slot, queue, &mut None, limiter)
        })?;
        config.balloon.iter().for_each(|it| machine.poll_balloon(it.stats_polling_interval_s));
        Ok(machine)
    }

    pub fn set_state(&mut self, state: Wanted) -> Result<()> {
        self.vmm.call(if state == Wanted::Paused { &Command::Pause } else { &Command::Resume })?;
        self.is_paused = state == Wanted::Paused;
        Ok(())
    }

    fn limit(
        &mut self,
        slot: u8,
        queue: u8,
        limiter: &mut Option<RateLimiter>,
        patch: Option<RateLimiter>,
    ) -> Result<()> {
        if patch.is_some() {
            *limiter = RateLimiter::patched(*limiter, patch);
            self.vmm.call(&Command::Throttle {
                slot,
                queue: Some(queue),
                limit: limiter.unwrap_or_default().limit(),
            })?;
        }
        Ok(())
    }

    pub fn patch_drive(&mut self, config: &mut Config, patch: DrivePatch) -> Result<()> {
        let slot = config.slot(Kind::Drive, &patch.drive_id)?;
        ensure!(
            patch.path_on_host.is_some() || patch.rate_limiter.is_some(),
            "to patch a block device, give a path_on_host or a rate_limiter"
        );
        for drive in config.drives.iter_mut().filter(|it| it.drive_id == patch.drive_id) {
            if let Some(path) = &patch.path_on_host {
                let writable = drive.is_read_only != Some(true);
                self.vmm.call(&Command::SwapDrive(
                    slot,
                    Handle::new(open(path, writable)?),
                    writable,
                ))?;
                drive.path_on_host = Some(path.clone());
            }
            self.limit(slot, 0, &mut drive.rate_limiter, patch.rate_limiter)?;
        }
        Ok(())
    }

    pub fn patch_pmem(&mut self, config: &mut Config, patch: PmemPatch) -> Result<()> {
        let slot = config.slot(Kind::Pmem, &patch.id)?;
        let mut named = config.pmem.iter_mut().filter(|it| it.id == patch.id);
        named.try_for_each(|it| self.limit(slot, 0, &mut it.rate_limiter, patch.rate_limiter))
    }

    pub fn patch_card(&mut self, config: &mut Config, patch: CardPatch) -> Result<()> {
        let slot = config.slot(Kind::Card, &patch.iface_id)?;
        config
            .network_interfaces
            .iter_mut()
            .filter(|it| it.iface_id == patch.iface_id)
            .try_for_each(|it| {
                self.limit(slot, 0, &mut it.rx_rate_limiter, patch.rx_rate_limiter)?;
                self.limit(slot, 1, &mut it.tx_rate_limiter, patch.tx_rate_limiter)
            })
    }

    fn figure(&mut self, slot: u8, name: &str) -> Result<u64> {
        Ok(self.vmm.figures(slot)?.0.into_iter().find(|it| it.0 == name).map_or(0, |it| it.1))
    }

    fn require_driver(&mut self, slot: u8) -> Result<()> {
        ensure!(
            self.vmm.figures(slot)?.1,
            "the device is not active: the guest has not started its driver"
        );
        Ok(())
    }

    fn resize(&mut self, config: &Config, added: ByteSize, balloon_mib: u32) -> Result<()> {
        let size = Size { vcpus: config.machine().vcpu_count, added, balloon: mib(balloon_mib) };
        self.vmm.call(&Command::Resize(size)).map(drop)
    }

    pub fn patch_balloon(
        &mut self,
        settings: &mut Settings,
        BalloonPatch { amount_mib }: BalloonPatch,
    ) -> Result<()> {
        balloon(&mut settings.config)?;
        self.require_driver(BALLOON_SLOT)?;
        settings.check_balloon(amount_mib)?;
        let added = settings
            .config
            .memory_hotplug
            .as_ref()
            .map_or(Ok(0), |_| self.figure(MEM_SLOT, "requested_bytes"))?;
        self.resize(&settings.config, ByteSize(added), amount_mib)?;
        balloon(&mut settings.config).map(|it| it.amount_mib = amount_mib)
    }

    fn poll_balloon(&mut self, seconds: u16) {
        if seconds > 0 {
            self.vmm.send(&Command::PollBalloon(Duration::from_secs(seconds.into())));
        }
    }

    pub fn patch_statistics(&mut self, config: &mut Config, patch: StatisticsPatch) -> Result<()> {
        let (old, new) =
            (&mut balloon(config)?.stats_polling_interval_s, patch.stats_polling_interval_s);
        ensure!(
            (*old == 0) == (new == 0),
            "statistics cannot be turned on or off once the machine has started"
        );
        *old = new;
        self.poll_balloon(new);
        Ok(())
    }

    pub fn statistics(&mut self, config: &mut Config) -> Result<Value> {
        ensure!(
            balloon(config)?.stats_polling_interval_s > 0,
            "the balloon's statistics are disabled"
        );
        let mut all = Map::new();
        for (name, value) in self.vmm.figures(BALLOON_SLOT)?.0 {
            all.extend(
                name.strip_suffix("_pages")
                    .map(|stem| (format!("{stem}_mib"), (value / 256).into())),
            );
            all.insert(name, value.into());
        }
        Ok(all.into())
    }

    pub fn hotplug(&mut self, config: &Config) -> Result<Value> {
        let mut status = json!(hotplug(config)?);
        for stem in ["plugged", "requested"] {
            status[format!("{stem}_size_mib")] =
                (self.figure(MEM_SLOT, &format!("{stem}_bytes"))? >> 20).into();
        }
        Ok(status)
    }

    pub fn patch_hotplug(
        &mut self,
        config: &Config,
        HotplugPatch { requested_size_mib: size }: HotplugPatch,
    ) -> Result<()> {
        let &Hotplug { total_size_mib: total, block_size_mib: block, .. } = hotplug(config)?;
        self.require_driver(MEM_SLOT)?;
        if size > total || size % block != 0 {
            bail!("the size is invalid: it must be a multiple of {block} MiB, up to {total} MiB");
        }
        self.resize(config, mib(size), config.balloon.as_ref().map_or(0, |it| it.amount_mib))
    }
}

pub fn balloon(config: &mut Config) -> Result<&mut Balloon> {
    config.balloon.as_mut().context("the balloon device is not found")
}

fn hotplug(config: &Config) -> Result<&Hotplug> {
    config.memory_hotplug.as_ref().context("the device for /hotplug/memory is not found")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_root_is_named_before_what_is_for_init() {
        let line = |given: &str, pmem: Value| {
            let config = json!({ "drives": [], "pmem": pmem, "boot-source": { "kernel_image_path": "", "boot_args": given } });
            serde_json::from_value::<Config>(config).unwrap().command_line()
        };
        let two = json!([{ "id": "a", "path_on_host": "" }, { "id": "b", "path_on_host": "", "root_device": true }]);
        assert_eq!(
            line(r#"a="b -- c" -- d -- e"#, two),
            r#"a="b -- c" pci=off root=/dev/pmem1 rw -- d -- e"#
        );
        assert_eq!(line("quiet --", json!([])), "quiet pci=off --");
        assert_eq!(line("", json!([])), " pci=off");
    }
}
