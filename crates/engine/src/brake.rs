//! Stops a VMM dead from any thread, whatever the keeper or the guest is doing, and says why.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use firesteel_proto::lock;
use rustix::fs::OFlags;
use rustix::process::{Signal, pidfd_send_signal};

use crate::folder::{Folder, if_found};

/// In the VM's folder while it is held, with the reason.
pub const FILE: &str = "held";

pub struct Brake {
    vmm: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// That of the VM, once its start is over.
    folder: Option<Folder>,
    reasons: BTreeSet<(Instant, String)>,
    released: Option<Instant>,
}

/// The VM goes on when the last of these is dropped.
pub struct Hold(Arc<Brake>, (Instant, String));

pub fn reason_in(folder: &Folder) -> Result<Option<String>> {
    Ok(if_found(folder.read_file(FILE))?.map(std::io::read_to_string).transpose()?)
}

impl Brake {
    pub fn new(vmm: OwnedFd) -> Self {
        Self { vmm, state: Mutex::default() }
    }

    pub fn arm(&self, folder: Folder) {
        lock(&self.state).folder = Some(folder);
    }

    /// Until it is armed this ends the VMM instead, so that the start fails with that reason.
    pub fn hold(self: &Arc<Self>, reason: String) -> Option<Hold> {
        let (mut state, reason) = (lock(&self.state), (Instant::now(), reason));
        state.reasons.insert(reason.clone());
        self.apply(&state);
        state.folder.is_some().then(|| Hold(self.clone(), reason))
    }

    fn apply(&self, state: &State) {
        let signal = match (&state.folder, state.reasons.is_empty()) {
            (None, _) => Signal::KILL,
            (_, false) => Signal::STOP,
            (_, true) => Signal::CONT,
        };
        // Once the VMM has ended, the folder may be another keeper's.
        let (Ok(()), Some(folder)) = (pidfd_send_signal(&self.vmm, signal), &state.folder) else {
            return;
        };
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
        // With a full disk, it is held without a reason.
        let _ = match state.reasons.first() {
            Some((_, reason)) => folder
                .open_file(FILE, flags)
                .and_then(|mut it| Ok(it.write_all(reason.as_bytes())?)),
            None => folder.remove_file(FILE),
        };
    }

    pub fn reason(&self) -> Option<String> {
        lock(&self.state).reasons.first().map(|(_, reason)| reason.clone())
    }

    /// The last time at which the guest could not run.
    pub fn last_held(&self) -> Option<Instant> {
        let state = lock(&self.state);
        if state.reasons.is_empty() { state.released } else { Some(Instant::now()) }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.reasons.remove(&self.1);
        state.released = Some(Instant::now());
        self.0.apply(&state);
    }
}
