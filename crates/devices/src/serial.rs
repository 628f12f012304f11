//! A 16550A serial port. It keeps the end of what the guest has written, and can pass all of it on.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use firesteel_proto::vmm::{Bucket, Limit};
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};

use crate::Interrupt;
use crate::state::{Saved, Section};
use crate::virtio::throttle::Throttle;

/// Enough for a kernel panic with its stack trace.
const KEPT_BYTES: usize = 16 << 10;

pub struct Serial(vm_superio::Serial<Line, NoEvents, Tail>);

#[derive(Clone)]
struct Line(Arc<dyn Interrupt>);

impl vm_superio::Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.0.pulse();
        Ok(())
    }
}

#[derive(Default)]
struct Tail(VecDeque<u8>, Option<(File, Throttle)>);

impl Write for Tail {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some((file, throttle)) = &mut self.1
            && throttle.delay(Instant::now).is_none()
        {
            throttle.charge(bytes.len(), Instant::now);
            // As on a wire, what nobody takes is lost.
            let _ = file.write_all(bytes);
        }
        self.0.extend(bytes);
        self.0.drain(..self.0.len().saturating_sub(KEPT_BYTES));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct State(#[serde(with = "Registers")] SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Saved for State {
    const KIND: &str = "serial";
    const VERSION: u32 = 1;
}

impl Serial {
    pub fn new(line: Arc<dyn Interrupt>) -> Self {
        Self(vm_superio::Serial::new(Line(line), Tail::default()))
    }

    /// Raises an interrupt that was pending, so the interrupt controller must be restored first.
    pub fn restore(&mut self, saved: &Section) -> Result<()> {
        let (State(state), line) = (saved.read()?, self.0.interrupt_evt().clone());
        let tail = std::mem::take(self.0.writer_mut());
        self.0 = vm_superio::Serial::from_state(&state, line, NoEvents, tail)
            .map_err(|error| anyhow!("the serial state is damaged: {error}"))?;
        Ok(())
    }

    /// Writes the guest's output to `file` too, but for what exceeds `limit`.
    pub fn copy_to(&mut self, file: File, limit: Option<Bucket>) {
        self.0.writer_mut().1 =
            Some((file, Throttle::new(Limit { bytes: limit, requests: None }, Instant::now())));
    }

    /// Gives the guest input, and says how much of it there was room for.
    pub fn give(&mut self, bytes: &[u8]) -> usize {
        self.0.enqueue_raw_bytes(bytes).unwrap_or(0)
    }

    pub fn has_input(&mut self) -> bool {
        const LINE_STATUS: u8 = 5;
        self.0.read(LINE_STATUS) & 1 != 0
    }

    pub fn read(&mut self, register: u8) -> u8 {
        self.0.read(register)
    }

    pub fn write(&mut self, register: u8, value: u8) {
        // Neither the line nor the tail can fail.
        let _ = self.0.write(register, value);
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&Vec::from(self.0.writer().0.clone())).into_owned()
    }

    pub fn save(&self) -> Section {
        Section::new(&State(self.0.state()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::virtio::driver::Wires;

    #[test]
    fn a_flood_keeps_only_its_end() {
        let mut serial = Serial::new(Arc::new(Wires::default()));
        let text = "noise ".repeat(KEPT_BYTES) + "last words";
        text.bytes().for_each(|byte| serial.write(0, byte));
        assert_eq!(serial.output(), text[text.len() - KEPT_BYTES..]);
    }

    #[test]
    fn saves_the_same_after_a_restore() {
        let mut serial = Serial::new(Arc::new(Wires::default()));
        serial.write(7, 0x5a);
        let mut restored = Serial::new(Arc::new(Wires::default()));
        restored.restore(&serial.save()).unwrap();
        assert_eq!(restored.save(), serial.save());
        assert_eq!(restored.read(7), 0x5a);
    }
}
