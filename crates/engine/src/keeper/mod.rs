//! The keeper: one process for each running VM. It owns the VM's folder and its VMM, and stands
//! between the workload and its clients.

mod client;
mod disks;
mod ending;
mod health;
mod orders;
mod piles;
mod relay;
mod restart;
mod save;
mod shed;
mod start;
mod update;
mod volumes;

pub use start::{ALREADY_RUNNING, copy_of};

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::Result;
use firesteel_proto::frame;

use self::client::{Client, Upstream};
use crate::calls::{Launch, Started, answer};
use crate::guest::{Guest, Link};
use crate::log;
use crate::mounts::Attached;
use crate::network::Uplink;
use crate::record::Status;
use crate::state::State;
use crate::timings::Timings;
use crate::vm::{Presence, Vm};

struct Keeper {
    place: crate::calls::Place,
    state: State,
    vm: Vm,
    presence: Presence,
    guest: Guest,
    uplink: Uplink,
    attached: Attached,
    /// The workload's connection. There is none while the guest is frozen.
    agent: Option<Link>,
    upstream: Upstream,
    log: log::Writer,
    checkups: health::Checkups,
    /// Those that its workload was given.
    secrets: crate::secrets::Secrets,
    clients: Vec<Client>,
    /// Connections to the control socket that have yet to give their order.
    callers: Vec<UnixStream>,
    /// Callers that wait for the VM to stop or fall asleep.
    waiters: Vec<UnixStream>,
    /// When the workload's timeout runs out.
    timeout: Option<Instant>,
    /// When a workload that has been asked to stop is killed.
    stopping: Option<Instant>,
    killed: bool,
    /// Whether the agent has reported the workload's exit.
    exited: bool,
    /// Whether the VM stays when it stops.
    keep: bool,
    /// The slots of the disks whose last layer is a spare, waiting to become their top.
    spares: BTreeSet<u8>,
    /// The RAM layers that the VM will have, while the last of them is being written.
    shedding: Option<Vec<crate::layers::FileName>>,
    /// Set when the keeper's work is over.
    outcome: Option<Status>,
}

pub fn serve(client: UnixStream) -> Result<()> {
    let launch: Launch = frame::receive(&client)?;
    let mut timings = Timings::default();
    match start::start(&launch, &client, &mut timings) {
        Ok(mut keeper) => {
            answer(&client, Ok(Started { id: keeper.vm.record.id.clone(), timings }));
            keeper.clients.extend(
                Some(client)
                    .filter(|_| launch.attach.is_some())
                    .and_then(|client| Client::new(client, true)),
            );
            let (name, outcome) = (keeper.vm.record.name().to_owned(), keeper.relay());
            if outcome.as_ref().is_err_and(|it| it.to_string().starts_with(crate::vmm::PANICKED)) {
                // The damage may be in the primed image, and would then end every later VM too.
                let _ = crate::cache::clear(&keeper.state, Some(keeper.vm.record.spec.image.id));
            }
            if let Some(due) = keeper.end(outcome) {
                restart::when_due(&launch, &name, due)?;
            }
        }
        Err(error) => answer::<Started>(&client, Err(error)),
    }
    Ok(())
}
