//! As much of an 8042 controller and its keyboard as Linux needs to hear Ctrl+Alt+Del, and to reset the machine.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Interrupt;
use crate::state::{Saved, Section};

const MOST_WAITING: usize = 32;
/// Bits of the status register.
const HAS_OUTPUT: u8 = 1;
const UNLOCKED: u8 = 1 << 4;
/// Bits of the configuration byte. That for translation starts out clear, so keys come in scan code set 2.
const INTERRUPTS: u8 = 1;
const PASSED_SELF_TEST: u8 = 1 << 2;

const READ_CONFIGURATION: u8 = 0x20;
const WRITE_CONFIGURATION: u8 = 0x60;
const SELF_TEST: u8 = 0xaa;
const PULSE_RESET: u8 = 0xfe;
/// The commands, other than the one above, that are followed by a byte that is not for the keyboard.
const TAKE_A_BYTE: std::ops::RangeInclusive<u8> = 0xd1..=0xd4;

const IDENTIFY: u8 = 0xf2;
const ACKNOWLEDGE: u8 = 0xfa;
/// Each key goes down, and then each comes up.
const CTRL_ALT_DEL: [u8; 11] = [0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14];

#[derive(Serialize, Deserialize)]
struct State {
    configuration: u8,
    /// A command that waits for its byte.
    command: Option<u8>,
    output: VecDeque<u8>,
}

impl Saved for State {
    const KIND: &str = "keyboard";
    const VERSION: u32 = 1;
}

pub struct Keyboard {
    state: State,
    line: Box<dyn Interrupt>,
}

impl Keyboard {
    pub fn new(line: Box<dyn Interrupt>) -> Self {
        let configuration = INTERRUPTS | PASSED_SELF_TEST;
        Self { state: State { configuration, command: None, output: VecDeque::new() }, line }
    }

    pub fn status(&self) -> u8 {
        UNLOCKED | if self.state.output.is_empty() { 0 } else { HAS_OUTPUT }
    }

    pub fn read(&mut self) -> u8 {
        let byte = self.state.output.pop_front().unwrap_or(0);
        self.announce();
        byte
    }

    /// Says whether the machine is to be reset.
    pub fn command(&mut self, command: u8) -> bool {
        let takes_a_byte = command == WRITE_CONFIGURATION || TAKE_A_BYTE.contains(&command);
        self.state.command = takes_a_byte.then_some(command);
        match command {
            READ_CONFIGURATION => self.state.output = [self.state.configuration].into(),
            SELF_TEST => self.state.output = [0x55].into(),
            _ => {}
        }
        command == PULSE_RESET
    }

    pub fn write(&mut self, byte: u8) {
        match self.state.command.take() {
            Some(WRITE_CONFIGURATION) => self.state.configuration = byte,
            Some(_) => {}
            None => {
                let answer: &[u8] =
                    if byte == IDENTIFY { &[ACKNOWLEDGE, 0xab, 0x83] } else { &[ACKNOWLEDGE] };
                self.state.output = answer.iter().copied().collect();
                self.announce();
            }
        }
    }

    pub fn press_ctrl_alt_del(&mut self) -> Result<()> {
        ensure!(
            self.state.output.len() + CTRL_ALT_DEL.len() <= MOST_WAITING,
            "the guest is not reading its keyboard"
        );
        self.state.output.extend(CTRL_ALT_DEL);
        self.announce();
        Ok(())
    }

    fn announce(&self) {
        if !self.state.output.is_empty() && self.state.configuration & INTERRUPTS != 0 {
            self.line.pulse();
        }
    }

    pub fn save(&self) -> Section {
        Section::new(&self.state)
    }

    pub fn restore(&mut self, saved: &Section) -> Result<()> {
        saved.read().map(|state| self.state = state)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::virtio::driver::Wires;

    #[test]
    fn keys_wait_through_a_restore_but_not_without_bound() {
        let [mut keyboard, mut copy] = [(); 2].map(|()| Keyboard::new(Box::new(Wires::default())));
        assert_eq!([(); 3].map(|()| keyboard.press_ctrl_alt_del().is_ok()), [true, true, false]);
        copy.restore(&keyboard.save()).unwrap();
        let keys = std::iter::from_fn(|| (copy.status() & HAS_OUTPUT != 0).then(|| copy.read()));
        assert_eq!(Vec::from_iter(keys), CTRL_ALT_DEL.repeat(2));
        assert!(copy.command(PULSE_RESET) && !copy.command(SELF_TEST));
    }
}
