//! The registers of the MMIO transport, version 2 (virtio 1.2, section 4.2.2).

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use firesteel_proto::vmm::Limit;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueState, QueueT};

use super::throttle::Throttle;
use super::{Device, Memory, Misuse, Ready, Ring};
use crate::state::{Saved, Section};

const RING_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// A register of a slot that holds no device. Device ID 0 tells the driver to pass it over.
pub fn read_empty_slot(register: u32) -> u32 {
    match register {
        VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
        VIRTIO_MMIO_VERSION => 2,
        _ => 0,
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    queue: u32,
}

pub(super) struct Transport {
    pub device: Box<dyn Device>,
    registers: Registers,
    queues: Vec<(Queue, Throttle)>,
    /// Changes with the configuration space. A driver only compares two readings, so it is not saved.
    pub generation: u32,
}

/// What one call of a device came to.
#[derive(Default)]
pub(super) struct Turn {
    /// Bits for the interrupt status register.
    pub interrupt: u32,
    /// How soon it needs another turn, whether or not the driver asks for one.
    pub again: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedDevice {
    transport: Section,
    device: Section,
}

#[derive(Serialize, Deserialize)]
struct State {
    registers: Registers,
    interrupt_status: u32,
    queues: Vec<SavedQueue>,
}

impl Saved for State {
    const KIND: &str = "virtio-mmio";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

impl Transport {
    pub fn new(device: Box<dyn Device>) -> Self {
        let queue = |&size: &u16| Queue::new(size).expect("queue sizes are powers of two");
        let queues = device.queue_sizes().iter().map(|size| (queue(size), Throttle::default()));
        let queues = queues.collect();
        Self { device, registers: Registers::default(), queues, generation: 0 }
    }

    pub fn throttle(&mut self, queue: Option<u8>, limit: Limit) {
        for (number, (_, throttle)) in (0..).zip(&mut self.queues) {
            if queue.is_none_or(|queue| queue == number) {
                *throttle = Throttle::new(limit, Instant::now());
            }
        }
    }

    /// Whether the driver has the device running.
    pub fn is_live(&self) -> bool {
        let live = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;
        let stopped = VIRTIO_CONFIG_S_NEEDS_RESET | VIRTIO_CONFIG_S_FAILED;
        self.registers.status & (live | stopped) == live
    }

    fn offered(&self) -> u64 {
        self.device.features() | RING_FEATURES
    }

    pub fn read(&self, register: u32) -> u32 {
        let queue = self.queues.get(self.registers.queue as usize).map(|(queue, _)| queue);
        match register {
            VIRTIO_MMIO_DEVICE_ID => self.device.id(),
            VIRTIO_MMIO_DEVICE_FEATURES => match self.registers.device_features_page {
                page @ 0..2 => (self.offered() >> (32 * page)) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_STATUS => self.registers.status,
            VIRTIO_MMIO_CONFIG_GENERATION => self.generation,
            // A length of all ones says that there is no such shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => read_empty_slot(register),
        }
    }

    pub fn write(&mut self, register: u32, value: u32) {
        let registers = &mut self.registers;
        let negotiating = registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0;
        match register {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES if negotiating && registers.driver_features_page < 2 => {
                let shift = 32 * registers.driver_features_page;
                registers.driver_features &= !(u64::from(u32::MAX) << shift);
                registers.driver_features |= u64::from(value) << shift;
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue = value,
            VIRTIO_MMIO_STATUS => self.set_status(value),
            VIRTIO_MMIO_CONFIG.. => self.device.write_config(register - VIRTIO_MMIO_CONFIG, value),
            _ => self.write_queue(register, value),
        }
    }

    fn write_queue(&mut self, register: u32, value: u32) {
        let Some((queue, _)) = self.queues.get_mut(self.registers.queue as usize) else { return };
        match register {
            VIRTIO_MMIO_QUEUE_READY => {
                queue.set_event_idx(
                    self.registers.driver_features & 1 << VIRTIO_RING_F_EVENT_IDX != 0,
                );
                queue.set_ready(value == 1);
            }
            _ if queue.ready() => {}
            VIRTIO_MMIO_QUEUE_NUM => queue.set_size(value as u16),
            VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, Some(value)),
            _ => {}
        }
    }

    fn set_status(&mut self, mut status: u32) {
        if status == 0 {
            self.registers = Registers::default();
            self.queues.iter_mut().for_each(|(queue, _)| queue.reset());
            return self.device.reset();
        }
        let accepted = self.registers.driver_features;
        let required = self.device.required_features() | 1 << VIRTIO_F_VERSION_1;
        if accepted & !self.offered() != 0 || required & !accepted != 0 {
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        // Only a reset clears a status bit (2.1.1).
        self.registers.status |= status;
    }

    /// Gives the device one turn, if its driver has it running. A `hurried` one waits for no throttle.
    pub fn process(&mut self, memory: &Memory, ready: &[Ready], hurried: bool) -> Turn {
        if !self.is_live() {
            return Turn::default();
        }
        self.try_process(memory, ready, hurried).unwrap_or_else(|Misuse| {
            self.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
            self.device.reset();
            Turn { interrupt: VIRTIO_MMIO_INT_CONFIG, again: None }
        })
    }

    fn try_process(
        &mut self,
        memory: &Memory,
        ready: &[Ready],
        hurried: bool,
    ) -> Result<Turn, Misuse> {
        let readable = memory.readable.read().or(Err(Misuse))?;
        let ring = |queue| Ring::new(queue, &memory.ram, &readable, hurried);
        let mut rings: Vec<_> = self.queues.iter_mut().map(ring).collect();
        self.device.process(&mut rings, ready)?;
        let again = rings.iter().filter_map(Ring::next_turn).chain(self.device.next_turn()).min();
        let mut turn = Turn { interrupt: 0, again };
        for ring in &mut rings {
            if ring.wants_interrupt()? {
                turn.interrupt = VIRTIO_MMIO_INT_VRING;
            }
        }
        Ok(turn)
    }

    pub fn save(&self, interrupt_status: u32) -> SavedDevice {
        let queues = self.queues.iter().map(|(queue, _)| SavedQueue(queue.state())).collect();
        let state = State { registers: self.registers, interrupt_status, queues };
        SavedDevice { transport: Section::new(&state), device: self.device.save() }
    }

    /// Returns the interrupt status that was saved.
    pub fn restore(&mut self, saved: &SavedDevice) -> Result<u32> {
        self.device.restore(&saved.device)?;
        let state: State = saved.transport.read()?;
        self.registers = state.registers;
        for ((queue, _), SavedQueue(saved)) in self.queues.iter_mut().zip(state.queues) {
            ensure!(saved.max_size == queue.max_size(), "a saved virtqueue has the wrong size");
            *queue = Queue::try_from(saved).context("a saved virtqueue is damaged")?;
        }
        Ok(state.interrupt_status)
    }
}
