//! Saving and restoring what KVM holds: the vCPUs, the interrupt controllers and the clock.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use firesteel_devices::state::{Saved, Section};
use kvm_bindings::*;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::cpuid;

const TSC_DEADLINE: u32 = 0x6e0;
/// Where KVM cannot give the guest this register, it logs every write to it, even of its reset value.
const UNUSED_DEBUG_CONTROL: (u32, u64) = (0x1d9, 0);
/// Hyper-V's registers. The guest is not offered them, and writing one turns their emulation on.
const HYPER_V: std::ops::Range<u32> = 0x4000_0000..0x4001_0000;
/// Linux calibrates the TSC anew at each boot of the host. KVM tolerates 250 parts in a million.
const TSC_TOLERANCE: u32 = 4000;

#[derive(Serialize, Deserialize)]
struct Board {
    controllers: [kvm_irqchip; 3],
    clock: u64,
    tsc_khz: u32,
}

impl Saved for Board {
    const KIND: &str = "x86-64 board";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct Vcpu {
    cpuid: Vec<kvm_cpuid_entry2>,
    run_state: kvm_mp_state,
    registers: kvm_regs,
    special: kvm_sregs,
    extended: kvm_xsave,
    extended_control: kvm_xcrs,
    debug: kvm_debugregs,
    apic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

impl Saved for Vcpu {
    const KIND: &str = "x86-64 vCPU";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct Features(Vec<kvm_cpuid_entry2>);

impl Saved for Features {
    const KIND: &str = "x86-64 CPU";
    const VERSION: u32 = 1;
}

pub fn features_offered(kvm: &Kvm) -> Result<Section> {
    Ok(Section::new(&Features(cpuid::offered(kvm)?.as_slice().into())))
}

pub fn features_used(vcpu: &Section) -> Result<Section> {
    Ok(Section::new(&Features(vcpu.read::<Vcpu>()?.cpuid)))
}

pub fn check_features(kvm: &Kvm, used: &Section) -> Result<()> {
    cpuid::check_covers(cpuid::offered(kvm)?.as_slice(), &used.read::<Features>()?.0)
}

pub fn save<'a>(
    kvm: &Kvm,
    vm: &VmFd,
    vcpus: impl Iterator<Item = &'a VcpuFd>,
) -> Result<(Section, Vec<Section>)> {
    // KVM's list leaves out the MTRRs. The deadline goes last: it is relative to the TSC.
    let mtrrs = (0x200..0x210).chain([0x250, 0x258, 0x259, 0x2ff]).chain(0x268..0x270);
    let listed = kvm.get_msr_index_list()?;
    let mut msrs: Vec<u32> = listed.as_slice().iter().copied().chain(mtrrs).collect();
    msrs.retain(|msr| *msr != TSC_DEADLINE && !HYPER_V.contains(msr));
    msrs.push(TSC_DEADLINE);

    let (mut sections, mut tsc_khz) = (Vec::new(), 0);
    for vcpu in vcpus {
        sections.push(Section::new(&Vcpu::save(vcpu, &msrs).context("KVM cannot save a vCPU")?));
        tsc_khz = vcpu.get_tsc_khz()?;
    }
    let mut controllers = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC]
        .map(|chip_id| kvm_irqchip { chip_id, ..Default::default() });
    controllers.iter_mut().try_for_each(|chip| vm.get_irqchip(chip))?;
    Ok((Section::new(&Board { controllers, clock: vm.get_clock()?.clock, tsc_khz }), sections))
}

pub fn restore(
    kvm: &Kvm,
    vm: &VmFd,
    vcpus: &[VcpuFd],
    board: &Section,
    saved: &[Section],
    skipped: Duration,
) -> Result<()> {
    let board: Board = board.read()?;
    ensure!(saved.len() == vcpus.len(), "the saved machine has another number of vCPUs");
    let offered = cpuid::offered(kvm)?;
    for (vcpu, saved) in vcpus.iter().zip(saved) {
        let state: Vcpu = saved.read()?;
        cpuid::check_covers(offered.as_slice(), &state.cpuid)?;
        if vcpu.get_tsc_khz()?.abs_diff(board.tsc_khz) > board.tsc_khz / TSC_TOLERANCE {
            vcpu.set_tsc_khz(board.tsc_khz)
                .context("it was saved on a CPU whose clock rate this one cannot match")?;
        }
        state.restore(vcpu).context("KVM refused a vCPU's state")?;
    }
    // Without KVM_CLOCK_REALTIME the guest's uptime carries on from where it was.
    let clock = board.clock.wrapping_add(skipped.as_nanos() as u64);
    vm.set_clock(&kvm_clock_data { clock, ..Default::default() })?;
    // After the local APICs, to which the IOAPIC delivers what is pending as it is set.
    Ok(board.controllers.iter().try_for_each(|chip| vm.set_irqchip(chip))?)
}

impl Vcpu {
    fn save(vcpu: &VcpuFd, msrs: &[u32]) -> Result<Self> {
        Ok(Self {
            // First, since reading it lets KVM act on a pending INIT or start-up signal.
            run_state: vcpu.get_mp_state()?,
            cpuid: vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES)?.as_slice().into(),
            registers: vcpu.get_regs()?,
            special: vcpu.get_sregs()?,
            extended: vcpu.get_xsave()?,
            extended_control: vcpu.get_xcrs()?,
            debug: vcpu.get_debug_regs()?,
            // The deadline is read before the APIC. A timer that fires in between is then saved
            // twice rather than never.
            msrs: read_msrs(vcpu, msrs)?,
            apic: vcpu.get_lapic()?,
            events: vcpu.get_vcpu_events()?,
        })
    }

    /// CPUID decides what else is valid, the special registers hold the APIC's mode, the APIC holds
    /// the timer's mode, and setting the registers drops pending events. Hence the order.
    #[allow(unsafe_code, reason = "kvm-ioctls cannot know the size of the XSAVE area")]
    fn restore(&self, vcpu: &VcpuFd) -> Result<()> {
        vcpu.set_cpuid2(&CpuId::from_entries(&self.cpuid)?)?;
        vcpu.set_regs(&self.registers)?;
        vcpu.set_sregs(&self.special)?;
        // SAFETY: the area outgrows `kvm_xsave` only for features that a process must ask for
        // with `arch_prctl`, and this one never does.
        unsafe { vcpu.set_xsave(&self.extended) }?;
        vcpu.set_xcrs(&self.extended_control)?;
        vcpu.set_debug_regs(&self.debug)?;
        vcpu.set_lapic(&self.apic)?;
        write_msrs(vcpu, &self.msrs)?;
        vcpu.set_mp_state(self.run_state)?;
        Ok(vcpu.set_vcpu_events(&self.events)?)
    }
}

fn batch(msrs: impl Iterator<Item = (u32, u64)>) -> Result<Msrs> {
    let entry = |(index, data)| kvm_msr_entry { index, data, ..Default::default() };
    Ok(Msrs::from_entries(&msrs.take(KVM_MAX_MSR_ENTRIES - 1).map(entry).collect::<Vec<_>>())?)
}

/// Reads those of `wanted` that this vCPU has. KVM stops at each one that it lacks.
fn read_msrs(vcpu: &VcpuFd, mut wanted: &[u32]) -> Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    while !wanted.is_empty() {
        let mut batch = batch(wanted.iter().map(|&index| (index, 0)))?;
        let read = vcpu.get_msrs(&mut batch)?;
        values.extend(batch.as_slice()[..read].iter().map(|msr| (msr.index, msr.data)));
        wanted = &wanted[batch.as_slice().len().min(read + 1)..];
    }
    values.retain(|msr| *msr != UNUSED_DEBUG_CONTROL);
    Ok(values)
}

/// Writes every register. KVM may refuse only one that is unused or has that value already.
pub fn write_msrs(vcpu: &VcpuFd, mut msrs: &[(u32, u64)]) -> Result<()> {
    while !msrs.is_empty() {
        let batch = batch(msrs.iter().copied())?;
        let mut done = vcpu.set_msrs(&batch)?;
        if let Some(&kvm_msr_entry { index, data, .. }) = batch.as_slice().get(done) {
            if data != 0 && read_msrs(vcpu, &[index])? != [(index, data)] {
                bail!("this host's CPU does not take {data:#x} in MSR {index:#x}");
            }
            done += 1;
        }
        msrs = &msrs[done..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::ops::Range;
    use std::sync::Arc;

    use firesteel_devices::Interrupt;
    use firesteel_devices::serial::Serial;
    use firesteel_devices::virtio::mem::{Backing, Mem};
    use firesteel_devices::virtio::{self, Device, Memory, Slot, Wakeups, Wiring, Work};
    use firesteel_layers::{Disk, Layer, Stack};
    use firesteel_proto::vmm::MOST_ADDED;

    use super::*;
    use crate::saved::SavedMachine;

    struct Nowhere;

    impl Interrupt for Nowhere {
        fn pulse(&self) {}
    }

    impl Wiring for Nowhere {
        fn route_notifications(&self, _: std::os::fd::BorrowedFd<'_>) {}
        fn start_thread(&self, _: Work) {}
    }

    impl Backing for Nowhere {
        fn plug(&self, part: &Range<u64>) -> std::io::Result<()> {
            assert_eq!(part.end - part.start, 64 << 20);
            Ok(())
        }

        fn unplug(&self, _: &Range<u64>) -> std::io::Result<()> {
            Ok(())
        }
    }

    /// The sample is of a VM with a 16 MiB disk, a balloon, and 64 MiB of added memory. Every later
    /// release must open it, so it is never changed.
    #[test]
    fn a_machine_of_format_1_opens() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(include_bytes!("../../../samples/x86_64-1.machine")).unwrap();
        let saved = SavedMachine::read(file).unwrap();
        assert_eq!(saved.board.read::<Board>().unwrap().tsc_khz, 1_000_000);
        assert_eq!(saved.vcpus[0].read::<Vcpu>().unwrap().special.cs.l, 1);
        Serial::new(Arc::new(Nowhere)).restore(&saved.serial).unwrap();

        let top = Layer::create(tempfile::tempfile().unwrap(), 16 << 20).unwrap();
        let disk = Disk::new(Stack::default(), top);
        let (wakeups, added) = (Arc::new(Wakeups::new().unwrap()), crate::arch::growth_start(0));
        let devices: [Box<dyn Device>; 6] = [
            Box::new(virtio::vsock::Vsock::new(wakeups.clone(), None)),
            Box::new(virtio::rng::Rng),
            Box::new(virtio::pmem::Pmem { address: 4 << 30, size: 2 << 20, file: None }),
            Box::new(virtio::block::Block::new(
                virtio::block::Layered { disk, durable: false },
                drop,
            )),
            Box::new(virtio::balloon::Balloon::default()),
            Box::new(Mem::new(added..added + MOST_ADDED.0, Nowhere)),
        ];
        assert_eq!(saved.devices.len(), devices.len());
        let memory = Arc::new(Memory::new(Default::default()));
        for (device, (_, state)) in devices.into_iter().zip(&saved.devices) {
            Slot::new(device, Some(state), wakeups.clone(), memory.clone(), Box::new(Nowhere))
                .unwrap();
        }
    }
}
