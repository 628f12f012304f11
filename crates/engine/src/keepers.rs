//! How other processes start a VM's keeper, and give it orders.

use std::os::unix::net::UnixStream;

use anyhow::Result;
use firesteel_proto::agent::Failure;
use firesteel_proto::{channel, frame};
use serde::de::DeserializeOwned;

use crate::calls::{Launch, Order, Place, Started, Subject, Tools, receive_answer};
use crate::keeper::ALREADY_RUNNING;
use crate::record::Status;
use crate::roles;
use crate::vm::Vm;

/// Starts a keeper. Its answer comes on the socket, and closing that first cancels the start.
pub fn launch(place: &Place, subject: Subject, tools: Tools) -> Result<UnixStream> {
    let keeper = firesteel_host::spawn_here(roles::KEEPER)?;
    frame::send(&keeper, &Launch { place: place.clone(), tools, subject, attach: None })?;
    Ok(keeper)
}

/// The VM, woken if it was asleep. Of several callers, one wakes it and the others wait.
pub fn awake(place: &Place, name: &str) -> Result<Vm> {
    let vm = Vm::find(&place.state(), name)?;
    if vm.record.status != Status::Asleep {
        return Ok(vm);
    }
    let subject = Subject::Existing { vm: vm.record.name().into(), cold: false };
    match receive_answer::<Started>(launch(
        place,
        subject,
        Tools { kernel: vm.record.kernel.clone() },
    )?) {
        Err(error) if error.to_string() != ALREADY_RUNNING => {
            Err(error.context(format!("cannot wake {name}")))
        }
        _ => Vm::find(&place.state(), vm.record.name()),
    }
}

/// Gives the VM's keeper an order. `None` means that there is no keeper, or that it went away
/// first; the VM's record then tells what has become of it.
pub fn order<T: DeserializeOwned>(vm: &Vm, order: &Order) -> Result<Option<T>> {
    let Some(keeper) = vm.connect().filter(|keeper| channel::send(keeper, order).is_ok()) else {
        return Ok(None);
    };
    match receive_answer(&keeper) {
        Err(error) if !error.is::<Failure>() => Ok(None),
        answer => answer.map(Some),
    }
}
