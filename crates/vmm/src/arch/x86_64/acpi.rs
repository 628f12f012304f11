//! The ACPI tables that describe the machine to its guest.

use acpi_tables::Aml;
use acpi_tables::aml::*;
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use firesteel_proto::vmm::CORE_SLOTS;

use super::Plan;
use super::layout::*;

pub const VIRTIO_MMIO_ID: &str = "LNRO0005";
const SOFT_OFF: u8 = 5;
/// The sleep control register's SLP_TYPx and SLP_EN (ACPI 6.5, 4.8.3.7).
pub const POWER_OFF: u8 = SOFT_OFF << 2 | 1 << 5;
pub const RESET: u8 = 1;

const OEM: [u8; 6] = *b"FSTEEL";
const MODEL: [u8; 8] = *b"MICROVM ";
/// IA-PC boot flags (5.2.9.3). The bit for legacy devices stays clear.
const HAS_8042: u16 = 1 << 1;
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_RTC: u16 = 1 << 5;
const TABLE_ALIGNMENT: usize = 64;

/// All tables, to be placed at [`ACPI_TABLES`].
pub fn tables(plan: &Plan) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(TABLE_ALIGNMENT), 0);
        let address = ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let power = GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, POWER_PORT.into());
    let mut fadt = FADTBuilder::new(OEM, MODEL, 1)
        .dsdt_64(place(&dsdt(plan)))
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch =
        (NO_VGA | NO_CMOS_RTC | if plan.has_keyboard { HAS_8042 } else { 0 }).into();
    (fadt.sleep_control_reg, fadt.sleep_status_reg) = (power, power);
    (fadt.reset_reg, fadt.reset_value) = (power, RESET);

    let mut madt = MADT::new(OEM, MODEL, 1, LocalInterruptController::Address(LOCAL_APIC));
    madt.add_structure(IoApic::new(0, IO_APIC, 0));
    for id in 0..plan.max_vcpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }

    let mut xsdt = XSDT::new(OEM, MODEL, 1);
    xsdt.add_entry(place(&fadt.finalize()));
    xsdt.add_entry(place(&madt));
    let mut rsdp = Vec::new();
    Rsdp::new(OEM, place(&xsdt)).to_aml_bytes(&mut rsdp);
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    bytes
}

fn name(name: &str, value: &dyn Aml) -> Name {
    Name::new(name.into(), value)
}

fn edge(line: u32, shared: bool) -> Interrupt {
    Interrupt::new(true, true, false, shared, line)
}

fn dsdt(plan: &Plan) -> Sdt {
    let mut body = Vec::new();
    let mut device = |path: &str, id: &dyn Aml, rest: &[&dyn Aml]| {
        let id = name("_HID", id);
        let children = [&[&id as &dyn Aml], rest].concat();
        Device::new(format!("_SB_.{path}").as_str().into(), children).to_aml_bytes(&mut body);
    };
    let resources = |list: &[&dyn Aml]| name("_CRS", &ResourceTemplate::new(list.into()));

    let ports = IO::new(SERIAL_PORTS.start, SERIAL_PORTS.start, 1, SERIAL_PORTS.len() as u8);
    device("COM1", &EISAName::new("PNP0501"), &[&resources(&[&edge(SERIAL_LINE, false), &ports])]);

    if plan.has_keyboard {
        let [data, control] =
            [KEYBOARD_DATA, KEYBOARD_CONTROL].map(|port| IO::new(port, port, 1, 1));
        let resources = resources(&[&data, &control, &edge(KEYBOARD_LINE, false)]);
        device("KBD_", &EISAName::new("PNP0303"), &[&resources]);
    }

    for &slot in &plan.slots {
        let registers = Memory32Fixed::new(true, slot_address(slot) as u32, SLOT_SIZE as u32);
        let resources = resources(&[&registers, &edge(slot_line(slot), slot >= CORE_SLOTS)]);
        device(&format!("V{slot:03}"), &VIRTIO_MMIO_ID, &[&name("_UID", &slot), &resources]);
    }

    // Microsoft's "Virtual Machine Generation ID": ADDR is the ID's address in two halves, and
    // notification 0x80 says that it has changed. A generic event device raises that.
    let address = name("ADDR", &Package::new(vec![&(GENERATION_ID as u32), &0u8]));
    device("VGEN", &"VMGENCTR", &[&name("_CID", &"VM_Gen_Counter"), &address]);
    let generation = Path::new("\\_SB_.VGEN");
    let notify = Notify::new(&generation, &0x80u8);
    let on_event = Method::new("_EVT".into(), 1, true, vec![&notify]);
    device("GED_", &"ACPI0013", &[&resources(&[&edge(GENERATION_LINE, false)]), &on_event]);

    name("_S5_", &Package::new(vec![&SOFT_OFF])).to_aml_bytes(&mut body);
    let mut table = Sdt::new(*b"DSDT", 36, 2, OEM, MODEL, 1);
    table.append_slice(&body);
    table
}
