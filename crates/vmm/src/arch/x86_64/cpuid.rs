//! The CPU that the guest sees: the host's, as one package of cores, with no
//! virtualization and no performance counters.

use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::{Cap, Kvm};

const VMX: u32 = 1 << 5;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const MANY_CORES: u32 = 1 << 28;
const SVM: u32 = 1 << 2;
const AMD_CORE_COUNTERS: u32 = 1 << 23;
/// KVM's asynchronous page faults. One that is outstanding at a snapshot is never answered.
const ASYNC_PAGE_FAULTS: u32 = 1 << 4 | 1 << 10 | 1 << 14;
const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

/// The features that this host can give a guest.
pub fn offered(kvm: &Kvm) -> Result<CpuId> {
    let mut leaves = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    for leaf in leaves.as_mut_slice() {
        match leaf.function {
            1 => {
                // KVM emulates the deadline timer, but older versions do not list it here.
                let deadline =
                    if kvm.check_extension(Cap::TscDeadlineTimer) { TSC_DEADLINE } else { 0 };
                leaf.ecx = leaf.ecx & !VMX | HYPERVISOR | deadline;
                leaf.edx |= MANY_CORES;
            }
            0x4000_0001 => leaf.eax &= !ASYNC_PAGE_FAULTS,
            0x8000_0001 => leaf.ecx &= !(SVM | AMD_CORE_COUNTERS),
            0xa | 0x8000_000a | 0x8000_0022 => [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = [0; 4],
            _ => {}
        }
    }
    Ok(leaves)
}

/// `offered` as vCPU `id` of `count` sees it. If they are `paired`, each core has two threads.
pub fn for_vcpu(offered: &CpuId, id: u32, count: u32, paired: bool) -> Result<CpuId> {
    let thread_bits = u32::from(paired && count > 1);
    let id_bits = count.next_power_of_two().ilog2();
    let last_id = (1 << id_bits) - 1;
    let mut leaves = Vec::new();
    for &(mut leaf) in offered.as_slice() {
        match leaf.function {
            1 => leaf.ebx = id << 24 | (last_id + 1) << 16 | leaf.ebx & 0xffff,
            4 | 0x8000_001d if leaf.eax & 0x1f != 0 => {
                let sharers = if leaf.eax >> 5 & 7 >= 3 { last_id } else { thread_bits };
                let cores = if leaf.function == 4 { last_id >> thread_bits } else { 0 };
                leaf.eax = cores << 26 | sharers << 14 | leaf.eax & 0x3fff;
            }
            function if TOPOLOGY_LEAVES.contains(&function) => {
                if leaf.index == 0 {
                    let (flags, edx) = (KVM_CPUID_FLAG_SIGNIFCANT_INDEX, id);
                    let level = |index, eax, ebx, kind: u32| kvm_cpuid_entry2 {
                        index,
                        flags,
                        eax,
                        ebx,
                        ecx: kind << 8 | index,
                        edx,
                        ..leaf
                    };
                    leaves.extend([
                        level(0, thread_bits, 1 << thread_bits, 1),
                        level(1, id_bits, count, 2),
                        level(2, 0, 0, 0),
                    ]);
                }
                continue;
            }
            0x8000_0008 => leaf.ecx = id_bits << 12 | (count - 1),
            0x8000_001e => {
                [leaf.eax, leaf.ebx, leaf.ecx] = [id, thread_bits << 8 | id >> thread_bits, 0]
            }
            _ => {}
        }
        leaves.push(leaf);
    }
    CpuId::from_entries(&leaves).context("the CPU has too many CPUID leaves")
}

/// The registers that list features, as leaf, subleaf and a mask each for EAX, EBX, ECX and EDX.
const FEATURES: [(u32, u32, [u32; 4]); 8] = [
    // Less the bits that KVM sets from the guest's own state: MONITOR, OSXSAVE and OSPKE.
    (1, 0, [0, 0, !(1 << 3 | 1 << 27), !0]),
    (7, 0, [0, !0, !(1 << 4), !0]),
    (7, 1, [!0, 0, 0, !0]),
    (0xd, 0, [!0, 0, 0, !0]),
    (0xd, 1, [!0, 0, !0, !0]),
    (0x4000_0001, 0, [!0, 0, 0, 0]),
    (0x8000_0001, 0, [0, 0, !0, !0]),
    (0x8000_0008, 0, [0, !0, 0, 0]),
];

/// Checks that a guest which has seen the CPU `used` can carry on with the one `offered`.
pub fn check_covers(offered: &[kvm_cpuid_entry2], used: &[kvm_cpuid_entry2]) -> Result<()> {
    let registers = |leaves: &[kvm_cpuid_entry2], function, index| {
        let leaf = leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
        leaf.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
    };
    ensure!(
        registers(offered, 0, 0)[1..] == registers(used, 0, 0)[1..],
        "it was saved on a CPU from another maker"
    );
    for (function, index, masks) in FEATURES {
        let (here, there) = (registers(offered, function, index), registers(used, function, index));
        for (register, name) in ["EAX", "EBX", "ECX", "EDX"].iter().enumerate() {
            let missing = there[register] & !here[register] & masks[register];
            ensure!(
                missing == 0,
                "it uses CPU features that this host lacks (CPUID {function:#x}.{index} {name} {missing:#x})"
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leaf_7(ebx: u32) -> [kvm_cpuid_entry2; 1] {
        [kvm_cpuid_entry2 { function: 7, ebx, ..Default::default() }]
    }

    #[test]
    fn a_richer_cpu_will_do_and_a_poorer_one_is_named() {
        check_covers(&leaf_7(0b111), &leaf_7(0b101)).unwrap();
        let error = check_covers(&leaf_7(0b001), &leaf_7(0b101)).unwrap_err().to_string();
        assert!(error.ends_with("(CPUID 0x7.0 EBX 0x4)"), "{error}");
    }
}
