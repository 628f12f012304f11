//! Serves the calls that need no keeper of their own.

mod disks;
mod double;
mod export;
mod fork;
mod group;
mod inspect;
mod lifecycle;
mod networks;
mod snapshots;
mod store;
mod stowing;
mod streams;
mod update;
mod volumes;

use std::os::unix::net::UnixStream;

use anyhow::Result;
use firesteel_proto::agent::FailureKind::WrongState;
use firesteel_proto::frame;

pub use self::inspect::{Details, DiskUsage, Headroom, Room, SnapshotDetails, Usage};
pub use self::volumes::VolumeDetails;
use crate::cache;
use crate::calls::{Call, Order, Place, answer};
use crate::keepers::{self, order};
use crate::migration::source::{self, Sender};
use crate::migration::target;
use crate::state::State;
use crate::vm::Vm;

struct Service {
    place: Place,
    state: State,
    client: UnixStream,
}

pub fn serve(client: UnixStream) -> Result<()> {
    let (place, call): (Place, Call) = frame::receive(&client)?;
    let service = Service { state: place.state(), place, client };
    let (client, place) = (&service.client, &service.place);
    let frees_layers = matches!(
        call,
        Call::Remove { .. }
            | Call::Discard(_)
            | Call::RemoveSnapshot(_)
            | Call::RemoveVolume(_)
            | Call::ClearCache(_)
    );
    match call {
        Call::List => answer(client, service.list()),
        Call::Record(vm) => answer(client, Vm::find(&service.state, &vm).map(|vm| vm.record)),
        Call::Inspect(vm) => answer(client, service.inspect(&vm)),
        Call::Describe(original) => answer(client, service.describe(&original)),
        Call::Create(spec) => answer(client, service.create(*spec)),
        Call::Remove { vm, force } => answer(client, service.remove(&vm, force)),
        Call::Discard(vm) => answer(client, service.remove_with(&vm, true, false)),
        Call::Stop { vm, grace, keep } => answer(client, service.stop(&vm, grace, keep)),
        Call::Signal { vm, signal } => answer(client, service.signal(&vm, signal)),
        Call::Wait(vm) => answer(client, service.wait(&vm)),
        Call::Pause(vm) => answer(client, service.tell_running(&vm, &Order::Pause)),
        Call::Resume(vm) => answer(client, service.tell_running(&vm, &Order::Resume)),
        Call::Sleep(vm) => answer(client, service.sleep(&vm)),
        Call::Wake(vm) => answer(client, service.awake(&vm).and_then(|vm| running(&vm))),
        Call::Update { vm, update } => answer(client, service.update(&vm, update)),
        Call::Attach(vm) => service.attach(&vm),
        Call::Agent { vm, visit } => service.reach_agent(&vm, visit.as_ref()),
        Call::Logs { vm, follow, since } => service.logs(&vm, follow, since),
        Call::AwaitHealth(vm) => answer(client, service.await_health(&vm)),
        Call::DescribeGroup(group) => answer(client, service.describe_group(&group)),
        Call::CreateGroupSnapshot { vms, name } => {
            answer(client, service.create_group_snapshot(&vms, &name))
        }
        Call::RemoveGroupSnapshot(name) => answer(client, service.remove_group_snapshot(&name)),
        Call::ForkGroup { group, copies, tools } => {
            answer(client, service.fork_group(&group, copies, &tools))
        }
        Call::CreateSnapshot { vm, name } => answer(client, service.create_snapshot(&vm, &name)),
        Call::Snapshots => answer(client, service.snapshots()),
        Call::RemoveSnapshot(name) => answer(client, service.remove_snapshot(&name)),
        Call::Fork { original, count, options, tools } => {
            answer(client, service.fork(&original, count, &options, &tools))
        }
        Call::Rollback { vm, snapshot } => answer(client, service.rollback(&vm, &snapshot)),
        Call::Double { vm, tools } => service.serve_double(&vm, &tools),
        Call::Export(name) => service.export(&name),
        Call::Import { name, manifest } => answer(client, service.import(&name, *manifest)),
        Call::CreateNetwork { name, subnet } => {
            answer(client, service.create_network(&name, subnet))
        }
        Call::Networks => answer(client, service.networks()),
        Call::RemoveNetwork(name) => answer(client, service.remove_network(&name)),
        Call::Watch(vm) => service.watch(&vm),
        Call::ChangeSecrets { vm, changes } => {
            answer(client, crate::secrets::change(&service.place, &vm, changes))
        }
        Call::Headroom => answer(client, service.headroom()),
        Call::Capture(vm) => service.capture_frames(&vm),
        Call::StoreDisk(disk) => service.store_disk(disk),
        Call::CreateVolume { name, size } => answer(client, service.create_volume(&name, size)),
        Call::Volumes => answer(client, service.volumes()),
        Call::RemoveVolume(name) => answer(client, service.remove_volume(&name)),
        Call::GrowVolume { name, size } => answer(client, service.grow_volume(&name, size)),
        Call::CloneVolume { source, name } => answer(client, service.clone_volume(&source, &name)),
        Call::ExportVolume(source) => service.export_volume(&source),
        Call::ImportVolume(name) => answer(client, service.import_volume(&name)),
        Call::DiskUsage => answer(client, service.disk_usage()),
        Call::Push { what, luggage, replace } => {
            answer(client, service.push(&what, luggage, replace))
        }
        Call::Pull { what, lazy } => answer(client, service.pull(&what, lazy)),
        Call::Stored(kind) => answer(client, service.stored(kind)),
        Call::FindStored(kind, name) => answer(client, service.find_stored(kind, &name)),
        Call::RemoveStored { kind, name, force } => {
            answer(client, service.remove_stored(kind, &name, force))
        }
        Call::PruneStore(pin_life) => answer(client, service.prune_store(pin_life)),
        Call::Stow { vm, luggage } => answer(client, service.stow(&vm, luggage)),
        Call::Recall { id, tools } => answer(client, service.recall(&id, tools)),
        Call::Revoke { id, turn } => answer(client, service.revoke(&id, &turn)),
        Call::Renew { vm, period } => answer(client, service.renew(&vm, period)),
        Call::Offer(vm) => answer(client, source::offer(place, &vm)),
        Call::Arrive { offer, tools } => target::receive(place, &offer, tools, client),
        Call::Depart { offered, departure } => service.pour((), |output| {
            Sender { place, output, input: client }.send(&offered, departure, |vm, draft| {
                Ok(service.capture_at_rest(vm, &mut Default::default(), draft)?.layers)
            })
        }),
        Call::Departure(vm) => answer(client, source::departure(place, &vm)),
        Call::Settle { ticket, wake } => {
            answer(client, target::settle(place, &ticket, wake.as_deref()))
        }
        Call::Conclude { vm, ticket, taken } => {
            answer(client, source::conclude(place, &vm, &ticket, taken))
        }
        Call::Forget(ticket) => answer(client, target::forget(&service.state, &ticket)),
        Call::TryJail => answer(client, firesteel_jail::trial()),
        Call::ClearCache(image) => answer(client, cache::clear(&service.state, image)),
    }
    if frees_layers { crate::storage::hollow::sweep(place) } else { Ok(()) }
}

impl Service {
    fn awake(&self, name: &str) -> Result<Vm> {
        keepers::awake(&self.place, name)
    }
}

fn running(vm: &Vm) -> Result<()> {
    if vm.record.is_live() { Ok(()) } else { Err(not_running(vm)) }
}

fn not_running(vm: &Vm) -> anyhow::Error {
    WrongState
        .saying(format_args!(
            "the VM {0} is not running; `firesteel start {0}` starts it",
            vm.record.name()
        ))
        .into()
}
