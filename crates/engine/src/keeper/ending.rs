//! The end of a keeper: recording it, telling the clients, and only then taking the machine apart.

use std::time::SystemTime;

use anyhow::Result;
use firesteel_proto::agent::{FailureKind, Output};
use firesteel_proto::frame::Bytes;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Keeper;
use super::client::Client;
use crate::calls::answer;
use crate::network::NetMode;
use crate::record::{Ending, Record, Status};
use crate::state::{Draft, State};
use crate::storage::stowage;
use crate::vm::Vm;

/// How long a client that has been told everything gets the CPU to itself to exit.
const HEAD_START: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
const MOST_HINTS: usize = 5;

fn failed(error: String) -> Ending {
    Ending::failed(FailureKind::Other.exit_code(), error)
}

impl Keeper {
    /// Gives the time at which the VM is to start again, if it is.
    pub fn end(self, outcome: Result<Status>) -> Option<SystemTime> {
        let Self {
            place,
            state,
            mut vm,
            presence,
            mut guest,
            mut uplink,
            attached,
            mut clients,
            mut waiters,
            callers,
            keep,
            exited,
            stopping,
            ..
        } = self;
        let mut status =
            outcome.unwrap_or_else(|error| Status::Stopped(failed(format!("{error:#}"))));
        if let (Status::Stopped(ending), Some(error)) = (&mut status, &guest.vmm.disk_error) {
            *ending = failed(format!("the host could not write the VM's disk: {error}"));
        }
        if exited {
            // What cannot get out is lost, as on any machine that is turned off.
            let _ = guest.drain_network();
        }
        vm.record.reach.refusals = uplink.close();
        if let Status::Stopped(Ending { code: 1.., .. }) = status {
            let hints = refusal_hints(&vm.record);
            let hints = Output::Stderr(Bytes(hints.as_bytes()));
            let owners = clients.iter_mut().filter(|client| client.is_owner);
            owners
                .filter(|_| !vm.record.reach.refusals.is_empty())
                .for_each(|owner| owner.push(&hints));
        }
        if let (Status::Stopped(ending), None) = (&status, stopping) {
            let length = vm.record.started.and_then(|time| time.elapsed().ok()).unwrap_or_default();
            vm.record.restarts.plan(vm.record.spec.restart, ending.code, length);
        }
        let (spec, due) = (&vm.record.spec, vm.record.restarts.due);
        // The user's TAP device and drives are free only once the VMM has gone.
        let has_users_own =
            matches!(spec.network.mode, NetMode::Own(_)) || !spec.mounts.drives.is_empty();
        if keep
            || stopping.is_some()
            || status == Status::Asleep
            || has_users_own
            || spec.mounts.outlive()
        {
            guest.vmm.kill();
        }
        if has_users_own {
            let _ = guest.vmm.process.wait();
        }
        drop(attached);
        let last_record = vm.record.clone();
        let remains = record(&state, vm, &status, keep).unwrap_or_else(|error| {
            if let Status::Stopped(ending) = &mut status {
                ending.error.get_or_insert(format!("{error:#}"));
            }
            (None, None)
        });
        waiters.extend(super::orders::late_waiters(presence, callers));
        let guest = (status != Status::Asleep).then_some(guest);

        waiters.iter().for_each(|waiter| answer(waiter, Ok(&status)));
        let last = match &status {
            Status::Stopped(ending) => ending.output(),
            _ => failed("the VM has been put to sleep".into()).output(),
        };
        clients.iter_mut().for_each(|client| client.push(&last));
        clients.retain_mut(|client| client.flush().is_ok());
        if let Some(owner) = clients.iter().find(|client| client.is_owner && !client.is_behind()) {
            let _ = poll(&mut [PollFd::new(&owner.socket, PollFlags::RDHUP)], Some(&HEAD_START));
        }
        drop((guest, uplink));
        if let (_, Some(removed)) = { remains } {
            let _ = stowage::forget(&place, &removed, &last_record);
        }
        // A client that has stopped reading must not hold a restart up.
        match due {
            Some(_) => drop(std::thread::spawn(|| drain(clients))),
            None => drain(clients),
        }
        due
    }
}

/// The latest refusals, for someone whose command has failed and whose VM may now be removed.
fn refusal_hints(record: &Record) -> String {
    let end = if record.spec.command.terminal { "\r\n" } else { "\n" };
    let refusals = &record.reach.refusals;
    let latest = &refusals[refusals.len().saturating_sub(MOST_HINTS)..];
    latest.iter().map(|refusal| format!("firesteel: {refusal}{end}")).collect()
}

/// Frees the VM's name or stores its status. What is returned holds the folder's lock.
fn record(
    state: &State,
    mut vm: Vm,
    status: &Status,
    keep: bool,
) -> Result<(Option<Vm>, Option<Draft>)> {
    vm.folder.as_file().lock()?;
    if *status != Status::Asleep {
        if !keep {
            return Ok((None, Some(state.withdraw(vm.folder)?)));
        }
        vm.record.set_status(status.clone());
        vm.record.layers.memory = None;
        vm.save()?;
    }
    vm.record.layers.remove_others(&vm.folder)?;
    Ok((Some(vm), None))
}

/// Waits for slow clients to take the rest of the output.
fn drain(mut clients: Vec<Client>) {
    loop {
        clients.retain_mut(|client| client.flush().is_ok() && client.is_behind());
        if clients.is_empty() {
            return;
        }
        let _ = poll(
            &mut Vec::from_iter(clients.iter().map(|c| PollFd::new(&c.socket, PollFlags::OUT))),
            None,
        );
    }
}
