//! The machine as it is described before it starts: what may be asked for, and the files that go with it.
//!
//! A file is opened when it is named, so it may be renamed or removed before the start.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use anyhow::{Context, Result, anyhow, bail, ensure};
use firesteel_net::porch::Porch;
use firesteel_proto::vmm::MAX_VCPUS;

use crate::config::*;

const USUAL_METADATA_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
const LONGEST_COMMAND_LINE: usize = 2047;

pub fn not_implemented(what: &str) -> anyhow::Error {
    anyhow!("firesteel does not implement {what}")
}

pub fn open(path: &str, writable: bool) -> Result<File> {
    let file = fs_err::OpenOptions::new().read(true).write(writable).open(path)?;
    ensure!(!file.metadata()?.is_dir(), "{path} is a folder");
    Ok(file.into())
}

#[derive(Default)]
pub struct Settings {
    pub config: Config,
    pub serial: Serial,
    /// The kernel and the initrd.
    pub boot: Option<(File, Option<File>)>,
    /// These two are by id.
    pub drives: BTreeMap<String, File>,
    pub taps: BTreeMap<String, OwnedFd>,
    pub porch: Option<Porch>,
}

/// Replaces the item with the same id, or adds it. Gives its place.
fn insert<T>(list: &mut Vec<T>, item: T, id: fn(&T) -> &str) -> usize {
    let known = list.iter().position(|it| id(it) == id(&item));
    let place = known.unwrap_or(list.len());
    list.splice(place..place + known.iter().len(), [item]);
    place
}

impl Config {
    pub fn machine(&self) -> MachineConfig {
        self.machine_config.clone().unwrap_or_default()
    }
}

impl Settings {
    /// All of a configuration but its log, its metrics and its kernel.
    pub fn set_all(&mut self, config: Config) -> Result<()> {
        ensure!(config.cpu_config.is_none(), not_implemented("cpu-config"));
        self.set_machine(config.machine())?;
        config.drives.into_iter().try_for_each(|it| self.set_drive(it))?;
        config.pmem.into_iter().try_for_each(|it| self.set_pmem(it))?;
        config.network_interfaces.into_iter().try_for_each(|it| self.set_card(it))?;
        config.vsock.into_iter().try_for_each(|it| self.set_vsock(it))?;
        // The balloon may be as large as both kinds of memory together.
        config.memory_hotplug.into_iter().try_for_each(|it| self.set_hotplug(it))?;
        config.balloon.into_iter().try_for_each(|it| self.set_balloon(it))?;
        config.mmds_config.into_iter().try_for_each(|it| self.set_mmds(it))?;
        config.entropy.into_iter().for_each(|it| self.set_entropy(it));
        Ok(())
    }

    pub fn set_machine(&mut self, wish: MachineConfig) -> Result<()> {
        let MachineConfig { vcpu_count: count, mem_size_mib: mib, huge_pages, .. } = wish;
        ensure!((1..=MAX_VCPUS).contains(&count), "the number of vCPUs must be 1 to {MAX_VCPUS}");
        ensure!(
            !wish.smt || count == 1 || count % 2 == 0,
            "with smt, the number of vCPUs must be 1 or even"
        );
        ensure!(
            mib > 0 && (huge_pages == HugePages::None || mib % 2 == 0),
            "the memory size must be more than 0, and with huge_pages a multiple of 2"
        );
        ensure!(
            huge_pages != HugePages::Reserved,
            not_implemented("huge_pages of 2M; Transparent needs no reserve")
        );
        ensure!(
            wish.cpu_template.as_ref().is_none_or(|it| it == "None"),
            not_implemented("cpu_template")
        );
        let balloon = self.config.balloon.as_ref().map_or(0, |it| it.amount_mib);
        ensure!(
            mib >= balloon,
            "the memory size is smaller than the balloon, which has {balloon} MiB"
        );
        self.config.machine_config = Some(wish);
        Ok(())
    }

    pub fn set_boot_source(&mut self, wish: BootSource) -> Result<()> {
        let kernel =
            open(&wish.kernel_image_path, false).context("the kernel file cannot be opened")?;
        let initrd = wish.initrd_path.as_deref().map(|path| open(path, false));
        let initrd = initrd.transpose().context("the initrd file cannot be opened")?;
        let line = wish.boot_args.as_deref().unwrap_or_default();
        ensure!(
            line.len() <= LONGEST_COMMAND_LINE && !line.contains('\0'),
            "the kernel command line has a NUL, or more than {LONGEST_COMMAND_LINE} bytes"
        );
        (self.boot, self.config.boot_source) = (Some((kernel, initrd)), wish);
        Ok(())
    }

    /// `kind` and `id` are of the device that is to be the root.
    fn check_root(&self, kind: &str, id: &str) -> Result<()> {
        let drives = self
            .config
            .drives
            .iter()
            .filter(|it| it.is_root_device)
            .map(|it| ("block", &*it.drive_id));
        let mut roots = drives
            .chain(self.config.pmem.iter().filter(|it| it.root_device).map(|it| ("pmem", &*it.id)));
        match roots.find(|root| *root != (kind, id)) {
            Some((kind, id)) => {
                bail!("there is one root device, and it is the root {kind} device {id}")
            }
            None => Ok(()),
        }
    }

    pub fn set_drive(&mut self, mut wish: Drive) -> Result<()> {
        if wish.is_root_device {
            self.check_root("block", &wish.drive_id)?;
        }
        ensure!(wish.socket.is_none(), not_implemented("a drive's socket, for vhost-user"));
        ensure!(
            *wish.io_engine.get_or_insert_default() == Engine::Sync,
            not_implemented("the io_engine Async")
        );
        let (read_only, discard) =
            (*wish.is_read_only.get_or_insert(false), *wish.discard.get_or_insert(false));
        ensure!(!(read_only && discard), "a read-only block device cannot have discard");
        wish.blk_size.get_or_insert(512);
        wish.topology.get_or_insert(Topology {
            physical_block_exp: 0,
            alignment_offset: 0,
            min_io_size: 0,
            opt_io_size: 128,
        });
        let path = wish.path_on_host.as_deref().context("a block device needs a path_on_host")?;
        self.drives.insert(wish.drive_id.clone(), open(path, !read_only)?);
        wish.rate_limiter = RateLimiter::patched(None, wish.rate_limiter);
        let (is_root, drives) = (wish.is_root_device, &mut self.config.drives);
        let place = insert(drives, wish, |it| &it.drive_id);
        if is_root {
            // It is to be /dev/vda.
            drives[..=place].rotate_right(1);
        }
        Ok(())
    }

    pub fn set_pmem(&mut self, wish: Pmem) -> Result<()> {
        if wish.root_device {
            self.check_root("pmem", &wish.id)?;
        }
        insert(&mut self.config.pmem, wish, |it| &it.id);
        Ok(())
    }

    pub fn set_card(&mut self, mut wish: Card) -> Result<()> {
        let cards = &mut self.config.network_interfaces;
        if let Some(mac) = wish.guest_mac {
            let is_taken =
                cards.iter().any(|it| it.guest_mac == Some(mac) && it.iface_id != wish.iface_id);
            ensure!(!is_taken, "the MAC address is already in use: {}", String::from(mac));
        }
        ensure!(wish.mtu.is_none_or(|mtu| mtu >= 68), "the MTU must be 68 or more");
        let (id, name) = (&wish.iface_id, &wish.host_dev_name);
        ensure!(name.len() < libc::IFNAMSIZ, "the tap device's name {name:?} is too long");
        if !cards.iter().any(|it| (&it.iface_id, &it.host_dev_name) == (id, name)) {
            let tap = firesteel_net::tap::attach(name, 0)
                .with_context(|| format!("cannot open the tap device {name}"))?;
            self.taps.insert(id.clone(), tap);
        }
        for limiter in [&mut wish.rx_rate_limiter, &mut wish.tx_rate_limiter] {
            *limiter = RateLimiter::patched(None, *limiter);
        }
        insert(cards, wish, |it| &it.iface_id);
        Ok(())
    }

    pub fn set_vsock(&mut self, wish: Vsock) -> Result<()> {
        if let Some(old) = self.config.vsock.take() {
            self.porch = None;
            fs_err::remove_file(old.uds_path)?;
        }
        let path = &wish.uds_path;
        let listener = UnixListener::bind(path)
            .with_context(|| format!("the vsock device cannot listen on {path}"))?;
        (self.porch, self.config.vsock) = (Some(Porch::new(listener)?), Some(wish));
        Ok(())
    }

    pub fn set_entropy(&mut self, wish: Entropy) {
        self.config.entropy =
            Some(Entropy { rate_limiter: RateLimiter::patched(None, wish.rate_limiter) });
    }

    pub fn set_balloon(&mut self, wish: Balloon) -> Result<()> {
        ensure!(
            !wish.free_page_hinting,
            not_implemented("free_page_hinting; free_page_reporting gives memory back too")
        );
        self.check_balloon(wish.amount_mib)?;
        self.config.balloon = Some(wish);
        Ok(())
    }

    pub fn check_balloon(&self, mib: u32) -> Result<()> {
        let most = u64::from(self.config.machine().mem_size_mib) + (self.config.room().0 >> 20);
        ensure!(u64::from(mib) <= most, "the balloon is too large for {most} MiB of memory");
        Ok(())
    }

    pub fn set_hotplug(&mut self, wish: Hotplug) -> Result<()> {
        let Hotplug { total_size_mib: total, block_size_mib: block, slot_size_mib: slot } = wish;
        ensure!(
            block >= 2 && block.is_power_of_two(),
            "the block size must be a power of 2, from 2 MiB on"
        );
        ensure!(
            slot >= 128 && slot % block == 0,
            "the slot size must be a multiple of the block size, from 128 MiB on"
        );
        ensure!(
            total >= slot && total % slot == 0,
            "the total size must be one or more times the slot size"
        );
        self.config.memory_hotplug = Some(wish);
        Ok(())
    }

    pub fn set_mmds(&mut self, mut wish: MmdsConfig) -> Result<()> {
        // RFC 3927, 2.1
        let address = wish.ipv4_address.get_or_insert(USUAL_METADATA_ADDRESS).octets();
        ensure!(
            matches!(address, [169, 254, 1..=254, _]),
            "the MMDS IPv4 address is not link local"
        );
        ensure!(!wish.network_interfaces.is_empty(), "the list of network interface IDs is empty");
        for id in &wish.network_interfaces {
            ensure!(self.taps.contains_key(id), "there is no network interface {id}");
        }
        self.config.mmds_config = Some(wish);
        Ok(())
    }
}
