//! Saving several VMs as of one instant, and starting copies of all of them together.
//!
//! No vCPU runs from before the first is saved until after the last is. So no copy has received a
//! frame that its sender has yet to send. A group's snapshot is one for each VM: `NAME.1`, `NAME.2`...

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use firesteel_proto::channel::{self, Handle};
use firesteel_proto::frame;
use rustix::fs::OFlags;

use super::Service;
use super::fork::CHOOSE;
use super::snapshots::manifest;
use crate::calls::{CopyOptions, Group, Order, Started, Subject, Tools, receive_answer};
use crate::folder::Folder;
use crate::keeper::copy_of;
use crate::keepers;
use crate::layers::{self, Pile};
use crate::network::Network;
use crate::record::Status;
use crate::snapshot::{Manifest, Snapshot, Source};
use crate::state::Draft;
use crate::vm::Vm;

fn member_name(group: &str, index: usize) -> String {
    format!("{group}.{}", index + 1)
}

/// Lets each go on, once all have answered.
fn in_step<'a>(keepers: impl Iterator<Item = &'a UnixStream> + Clone) -> Result<()> {
    keepers.clone().try_for_each(receive_answer::<()>)?;
    keepers.into_iter().try_for_each(|keeper| Ok(frame::send(keeper, &())?))
}

/// What a copy that fails must take away again.
#[derive(Default)]
struct Made {
    vms: Vec<String>,
    volumes: Vec<String>,
    networks: Vec<String>,
}

impl Service {
    fn capture_group(&self, names: &[String]) -> Result<Vec<(Draft, Manifest)>> {
        let vms = names.iter().map(|name| self.awake(name)).collect::<Result<Vec<_>>>()?;
        // Two of these at once would each hold some of the keepers.
        let first = vms.iter().min_by_key(|vm| vm.record.name()).context("it has no VMs")?;
        let turn = first.folder.open_file("group", OFlags::RDWR | OFlags::CREATE)?;
        turn.lock()?;
        let mut asked = Vec::new();
        for vm in vms {
            let (draft, keeper) =
                (self.state.draft()?, vm.connect().filter(|_| vm.record.is_live()));
            if let Some(keeper) = &keeper {
                let (folder, path) =
                    (Handle::new(draft.as_file().try_clone()?), draft.path.clone());
                channel::send(keeper, &Order::SnapshotInStep { folder, path })?;
            }
            asked.push((vm, draft, keeper));
        }
        (0..3)
            .try_for_each(|_| in_step(asked.iter().filter_map(|(_, _, keeper)| keeper.as_ref())))?;
        let finish = |(vm, draft, keeper): (Vm, Draft, Option<UnixStream>)| match keeper {
            Some(keeper) => Ok((draft, manifest(&vm, receive_answer(keeper)?))),
            None => {
                let (name, saved) = (vm.record.name().to_owned(), self.capture(vm)?);
                ensure!(!saved.1.has_memory(), "the VM {name} has started meanwhile; try again");
                Ok(saved)
            }
        };
        asked.into_iter().map(finish).collect()
    }

    /// The first is published last, and so stands for all.
    pub(super) fn create_group_snapshot(&self, vms: &[String], name: &str) -> Result<()> {
        (0..vms.len())
            .try_for_each(|index| Snapshot::check_free(&self.state, &member_name(name, index)))?;
        let (saved, created) = (self.capture_group(vms)?, std::time::SystemTime::now());
        for (index, (draft, mut manifest)) in saved.into_iter().enumerate().rev() {
            manifest.source.iter_mut().for_each(|source| source.standing.group = Some(vms.len()));
            Manifest { created, ..manifest }
                .publish(&self.state, draft, &member_name(name, index))
                .inspect_err(|_| {
                    (index + 1..vms.len())
                        .for_each(|later| drop(self.remove_snapshot(&member_name(name, later))))
                })?;
        }
        Ok(())
    }

    fn group_size(&self, name: &str) -> Result<usize> {
        let first = Snapshot::lookup(&self.state, &member_name(name, 0))?;
        let size = first.and_then(|first| first.manifest.source?.standing.group);
        size.with_context(|| format!("there is no snapshot {name} of a stack; `firesteel snapshot ls` lists them as NAME.1"))
    }

    pub(super) fn remove_group_snapshot(&self, name: &str) -> Result<()> {
        for member in (0..self.group_size(name)?).rev().map(|index| member_name(name, index)) {
            if Snapshot::lookup(&self.state, &member)?.is_some() {
                self.remove_snapshot(&member)?;
            }
        }
        Ok(())
    }

    fn open_group(&self, name: &str) -> Result<Vec<Snapshot>> {
        let members = (0..self.group_size(name)?)
            .map(|index| Snapshot::find(&self.state, &member_name(name, index)));
        let members = members.collect::<Result<Vec<_>>>()?;
        let is_whole = members.iter().all(|it| it.manifest.created == members[0].manifest.created);
        ensure!(is_whole, "a part of the snapshot {name} has been replaced");
        Ok(members)
    }

    pub(super) fn describe_group(&self, group: &Group) -> Result<Vec<Source>> {
        match group {
            Group::Vms(names) => names
                .iter()
                .map(|name| Ok(Source::of(&Vm::find(&self.state, name)?.record)))
                .collect(),
            Group::Snapshot(name) => {
                self.open_group(name)?.iter().map(|it| it.source().cloned()).collect()
            }
        }
    }

    pub(super) fn fork_group(
        &self,
        group: &Group,
        copies: Vec<Vec<CopyOptions>>,
        tools: &[Tools],
    ) -> Result<()> {
        let (sources, first) =
            (self.describe_group(group)?, copies.first().context("no copy is wanted")?);
        let unsettled =
            sources.iter().zip(first).filter(|(_, options)| options.mounts.host_paths.is_none());
        let paths = Vec::from_iter(
            unsettled.flat_map(|(it, options)| options.mounts.inherited(&it.spec.mounts)),
        );
        let (members, _drafts, _turn) = match group {
            Group::Snapshot(name) => {
                (self.open_group(name)?, Vec::new(), self.be_only_writer(&paths, copies.len())?)
            }
            Group::Vms(_) if let Some(path) = paths.first() => {
                bail!("the stack can write {}, {CHOOSE}", path.display())
            }
            Group::Vms(names) => {
                let saved = self.capture_group(names)?;
                let open = |(draft, manifest): &(Draft, Manifest)| {
                    draft.write(manifest, false)?;
                    Ok(Snapshot { folder: Folder::open(&draft.path)?, manifest: manifest.clone() })
                };
                (saved.iter().map(open).collect::<Result<_>>()?, saved, None)
            }
        };
        let mut made = Made::default();
        let started = copies
            .into_iter()
            .try_for_each(|copy| self.start_together(&members, copy, tools, &mut made));
        if started.is_err() {
            made.vms.iter().for_each(|name| drop(self.remove(name, true)));
            made.volumes.iter().for_each(|name| drop(self.remove_volume(name)));
            made.networks.iter().for_each(|name| drop(self.remove_network(name)));
        }
        started
    }

    /// Makes the networks and the volumes that the copies are to have.
    fn furnish(
        &self,
        members: &[Snapshot],
        options: &[CopyOptions],
        made: &mut Made,
    ) -> Result<()> {
        let (mut subnets, mut piles) = (BTreeMap::new(), BTreeMap::<_, (&Folder, &Pile)>::new());
        for (member, options) in members.iter().zip(options) {
            let (source, kin) =
                (member.source()?, options.kin.as_ref().context("a copy has no kin")?);
            for (old, new) in
                kin.networks.iter().filter(|(old, _)| source.spec.network.networks.contains(old))
            {
                let own = source
                    .standing
                    .addresses
                    .iter()
                    .find(|(name, _)| name == old)
                    .map(|(_, own)| own.trunc());
                let known = subnets.entry(new).or_insert(None);
                *known = own
                    .or(*known)
                    .or_else(|| Some(Network::borrow(&self.state, old).ok()?.0.subnet));
            }
            for (mount, pile) in
                source.spec.mounts.volumes.iter().zip(&member.manifest.layers.volumes)
            {
                let new = mount.name.as_ref().and_then(|name| kin.volumes.get(name));
                if let Some(new) = new.filter(|new| mount.writable || !piles.contains_key(new)) {
                    piles.insert(new, (&member.folder, pile));
                }
            }
        }
        for (name, subnet) in subnets {
            match Network::borrow(&self.state, name) {
                Ok((found, _)) if Some(found.subnet) == subnet => {}
                found => {
                    found.map(drop).map_or(Ok(()), |()| self.remove_network(name))?;
                    self.create_network(name, subnet)?;
                    made.networks.push(name.clone());
                }
            }
        }
        for (name, (folder, pile)) in
            piles.into_iter().filter(|(_, (_, pile))| !pile.files.is_empty())
        {
            self.add_volume(name, || {
                let draft = self.state.draft()?;
                layers::link(&pile.files, folder, &draft).map(|()| (draft, pile.clone()))
            })?;
            made.volumes.push(name.clone());
        }
        Ok(())
    }

    fn start_together(
        &self,
        members: &[Snapshot],
        options: Vec<CopyOptions>,
        tools: &[Tools],
        made: &mut Made,
    ) -> Result<()> {
        self.furnish(members, &options, made)?;
        let (mut names, mut starting) = (Vec::new(), Vec::new());
        for ((member, options), tools) in members.iter().zip(options).zip(tools) {
            let (origin, name) = (
                member.source()?.name.clone(),
                options.name.clone().context("a copy has no name")?,
            );
            if member.manifest.has_memory() {
                let subject = Subject::Copy {
                    folder: member.folder.path.clone(),
                    origin,
                    options: options.into(),
                };
                starting.push(keepers::launch(&self.place, subject, tools.clone())?);
                names.push(name);
                continue;
            }
            let (draft, mut record) = (self.state.draft()?, copy_of(member, &origin, &options)?);
            record.layers.link(&member.folder, &draft)?;
            record.layers.add_tops(&draft)?;
            record.status =
                member.source()?.standing.ending.clone().map_or(Status::Created, Status::Stopped);
            Vm::publish(&self.state, draft, record)?;
            made.vms.push(name);
        }
        if let Err(error) = in_step(starting.iter()) {
            // Each then leaves its networks before it answers.
            for keeper in &starting {
                let _ = (
                    keeper.shutdown(std::net::Shutdown::Write),
                    std::io::copy(&mut &*keeper, &mut std::io::sink()),
                );
            }
            return Err(error);
        }
        let answers = names.into_iter().zip(starting).map(|(name, keeper)| {
            receive_answer::<Started>(keeper)
                .with_context(|| format!("cannot start {name}"))
                .map(|_| made.vms.push(name))
        });
        Vec::from_iter(answers).into_iter().collect()
    }
}
