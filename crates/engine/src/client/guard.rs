//! Holds the requests of a caller who is not this machine's user to what that caller may do.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use firesteel_proto::ByteSize;
use firesteel_proto::agent::FailureKind::Forbidden;

use super::Engine;
use super::relay::{Kind, Request};
use crate::calls::{Call, CopyOptions, Group, Original, Subject, VolumeSource};
use crate::mounts::HostPaths;
use crate::network::PolicyChanges;
use crate::spec::{VmSpec, check_name};

/// Room that is promised for as long as this lives.
pub type Ticket = Box<dyn Send>;

#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// So many `new` VMs, and so many `starts` of VMs with up to this `memory`.
    Vms { new: usize, starts: usize, memory: ByteSize },
    /// Room on the disk.
    Storage,
}

pub trait Guard: Send + Sync {
    /// It may narrow the spec's policy, and changes nothing else.
    fn confine(&self, spec: &mut VmSpec) -> Result<()>;

    fn check_path(&self, path: &Path, writable: bool) -> Result<()>;

    fn admit(&self, need: Need) -> Result<Ticket>;
}

fn confine(guard: &dyn Guard, spec: &mut VmSpec) -> Result<PolicyChanges> {
    guard.confine(spec)?;
    spec.check()?;
    spec.mounts.host_paths().try_for_each(|(path, writable)| guard.check_path(path, writable))?;
    Ok(PolicyChanges { reset: true, added: spec.network.policy.clone() })
}

/// Judges what the copy would be, and gives its memory.
fn confine_copy(
    guard: &dyn Guard,
    original: &VmSpec,
    options: &mut CopyOptions,
) -> Result<ByteSize> {
    ensure!(
        options.mounts.host_paths != Some(HostPaths::Copy),
        Forbidden.saying("a server does not copy host paths")
    );
    for kin in options.kin.iter() {
        kin.networks
            .values()
            .chain(kin.volumes.values())
            .try_for_each(|name| check_name("name", name))?;
    }
    let mut spec =
        VmSpec { name: options.name.clone(), jailer: options.jailer, ..original.clone() };
    spec.network = spec.network.for_copy(options.network.clone())?;
    spec.mounts = spec.mounts.for_copy(options.mounts.clone(), None, false)?;
    spec = options.update.applied_to(&spec)?;
    options.update.policy = confine(guard, &mut spec)?;
    Ok(spec.memory)
}

impl Engine {
    /// Each kind of request is named here, so that none is added without being judged.
    pub(super) fn vet(&self, request: &mut Request) -> Result<Option<Ticket>> {
        let Some(guard) = self.guard.as_deref() else { return Ok(None) };
        let start = |vm: &String| {
            let memory = self.spec_of(Original::Vm(vm.clone()))?.memory;
            anyhow::Ok(Need::Vms { new: 0, starts: 1, memory })
        };
        let call = match &mut request.0 {
            Kind::Launch { subject: Subject::New(spec), .. } => {
                confine(guard, spec)?;
                return guard.admit(Need::Vms { new: 1, starts: 1, memory: spec.memory }).map(Some);
            }
            Kind::Launch { subject: Subject::Existing { vm, .. }, .. } => {
                return guard.admit(start(vm)?).map(Some);
            }
            Kind::Launch { .. } => bail!(Forbidden.saying("only a keeper may ask for that")),
            Kind::Image(_) => return guard.admit(Need::Storage).map(Some),
            Kind::Call(call) => call,
        };
        let need = match call {
            Call::Create(spec) => confine(guard, spec).map(|_| Need::Vms {
                new: 1,
                starts: 0,
                memory: ByteSize(0),
            })?,
            Call::Wake(vm) => start(vm)?,
            Call::Update { vm, update } => {
                let mut spec = update.applied_to(&self.spec_of(Original::Vm(vm.clone()))?)?;
                let policy = confine(guard, &mut spec)?;
                if !update.policy.is_empty() {
                    update.policy = policy;
                }
                return Ok(None);
            }
            Call::Fork { original, count, options, .. } => {
                options.names(*count)?;
                let memory = confine_copy(guard, &self.spec_of(original.clone())?, options)?;
                Need::Vms { new: *count, starts: *count, memory }
            }
            Call::ForkGroup { group, copies, tools } => {
                let (members, mut memory) = (self.describe_group(group)?, ByteSize(0));
                for copy in copies.iter_mut() {
                    ensure!(
                        [copy.len(), tools.len()] == [members.len(); 2],
                        "the group has changed; try again"
                    );
                    for (member, options) in members.iter().zip(copy) {
                        memory = memory.max(confine_copy(guard, &member.spec, options)?);
                    }
                }
                let new = members.len() * copies.len();
                Need::Vms { new, starts: new, memory }
            }
            Call::Rollback { vm, snapshot } => {
                let network = self.spec_of(Original::Vm(vm.clone()))?.network;
                let mut spec =
                    VmSpec { network, ..self.spec_of(Original::Snapshot(snapshot.clone()))? };
                confine(guard, &mut spec).map(|_| Need::Storage)?
            }
            Call::CreateSnapshot { name, .. }
            | Call::CreateGroupSnapshot { name, .. }
            | Call::CreateNetwork { name, .. }
            | Call::CreateVolume { name, .. }
            | Call::GrowVolume { name, .. }
            | Call::ImportVolume(name) => check_name("name", name).map(|()| Need::Storage)?,
            Call::CloneVolume { source, name } => {
                if let VolumeSource::Named(source) = source {
                    check_name("volume name", source)?;
                }
                check_name("volume name", name).map(|()| Need::Storage)?
            }
            Call::StoreDisk(_) | Call::Pull { .. } | Call::Push { .. } => Need::Storage,
            Call::Recall { .. } => Need::Vms { new: 1, starts: 0, memory: ByteSize(0) },
            Call::Arrive { offer, .. } => {
                let record = &mut offer.record;
                confine(guard, &mut record.spec)?;
                Need::Vms { new: 1, starts: record.is_live().into(), memory: record.spec.memory }
            }
            Call::DescribeGroup(Group::Snapshot(name))
            | Call::RemoveGroupSnapshot(name)
            | Call::RemoveSnapshot(name)
            | Call::RemoveNetwork(name)
            | Call::RemoveVolume(name)
            | Call::ExportVolume(VolumeSource::Named(name)) => {
                return check_name("name", name).map(|()| None);
            }
            Call::Offer(_)
            | Call::Depart { .. }
            | Call::Departure(_)
            | Call::Conclude { .. }
            | Call::Revoke { .. }
            | Call::Renew { .. }
            | Call::Stow { .. }
            | Call::Import { .. }
            | Call::Export(_)
            | Call::Double { .. }
            | Call::TryJail => {
                bail!(Forbidden.saying("that works only on the server's own machine"))
            }
            Call::List
            | Call::Record(_)
            | Call::Inspect(_)
            | Call::Describe(_)
            | Call::DescribeGroup(Group::Vms(_))
            | Call::Remove { .. }
            | Call::Discard(_)
            | Call::Stop { .. }
            | Call::Signal { .. }
            | Call::Wait(_)
            | Call::Pause(_)
            | Call::Resume(_)
            | Call::Sleep(_)
            | Call::Attach(_)
            | Call::Agent { .. }
            | Call::Logs { .. }
            | Call::AwaitHealth(_)
            | Call::Watch(_)
            | Call::ChangeSecrets { .. }
            | Call::Capture(_)
            | Call::Snapshots
            | Call::Networks
            | Call::Volumes
            | Call::ExportVolume(VolumeSource::Mounted { .. })
            | Call::DiskUsage
            | Call::Headroom
            | Call::Stored(_)
            | Call::FindStored(..)
            | Call::RemoveStored { .. }
            | Call::PruneStore(_)
            | Call::Settle { .. }
            | Call::Forget(_)
            | Call::ClearCache(_) => return Ok(None),
        };
        guard.admit(need).map(Some)
    }
}
