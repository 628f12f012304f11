//! Pushing snapshots and volumes to the store, and pulling them.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use firesteel_proto::ByteSize;
use firesteel_proto::agent::FailureKind::{Taken, WrongState};
use firesteel_store::{Pruned, ROOTS};

use super::Service;
use crate::calls::{Transfer, VolumeSource};
use crate::export;
use crate::layers::Pile;
use crate::mounts::volume;
use crate::snapshot::Snapshot;
use crate::storage::depot::{Depot, If};
use crate::storage::hollow;
use crate::storage::parcel::{Content, Packing, Parcel, Stored, StoredKind};

impl Service {
    pub(super) fn push(&self, what: &Transfer, luggage: String, replace: bool) -> Result<ByteSize> {
        let (Transfer { kind, local, stored }, place) = (what, &self.place);
        let (depot, key) = (&Depot::open(place)?, kind.key(stored)?);
        let taken = || {
            Taken.saying(format_args!("the store has a {kind} {stored}; `--replace` replaces it"))
        };
        ensure!(replace || depot.read(&key)?.is_none(), taken());
        let mut parcel = match kind {
            StoredKind::Snapshot | StoredKind::Template => {
                let Snapshot { folder, mut manifest } = Snapshot::find(&self.state, local)?;
                export::forget_host(&mut manifest);
                let mut parcel = Parcel::new(Content::Snapshot(manifest.clone().into()), luggage);
                let from = Packing { place, depot, folder: &folder };
                parcel.pack(&from, &manifest.layers, manifest.spec()?).map(|()| parcel)?
            }
            StoredKind::Volume => {
                let (draft, pile) = self.capture_volume(&VolumeSource::Named(local.clone()))?;
                let mut parcel = Parcel::new(Content::Volume(pile.size), luggage);
                parcel.pack_stack(&Packing { place, depot, folder: &draft }, &pile.files)?;
                parcel
            }
            StoredKind::Vm => bail!("a VM goes to the store when it sleeps"),
        };
        ensure!(parcel.write(depot, &key, if replace { If::Always } else { If::Absent })?, taken());
        depot.sent().map(ByteSize)
    }

    pub(super) fn pull(
        &self,
        Transfer { kind, local, stored }: &Transfer,
        lazy: bool,
    ) -> Result<()> {
        let (place, depot, key) = (&self.place, &Depot::open(&self.place)?, kind.key(stored)?);
        let (parcel, _) = Parcel::read(depot, &key)?.ok_or_else(|| kind.missing(stored))?;
        self.state.sweep().and_then(|()| hollow::sweep(place))?;
        let check = || if lazy { parcel.check_unchanged(depot, &key) } else { Ok(()) };
        match parcel.content.clone() {
            Content::Snapshot(mut manifest) => {
                Snapshot::check_free(&self.state, local)?;
                export::adopt(&mut manifest)?;
                let (draft, spec) = (self.state.draft()?, manifest.spec()?.clone());
                let to = Packing { place, depot, folder: &draft };
                parcel.unpack(&to, &mut manifest.layers, &spec, lazy).and_then(|()| check())?;
                manifest.publish(&self.state, draft, local)
            }
            Content::Volume(size) => self.add_volume(local, || {
                let (draft, size) = (self.state.draft()?, volume::usable_size(size)?);
                let file =
                    parcel.unpack_volume(&Packing { place, depot, folder: &draft }, size, lazy)?;
                check().map(|()| (draft, Pile { size, files: vec![file] }))
            }),
            Content::Vm { .. } => bail!("a VM comes from the store when it is woken"),
        }
    }

    pub(super) fn stored(&self, kind: Option<StoredKind>) -> Result<Vec<Stored>> {
        let all =
            Depot::open(&self.place)?.read_all(&kind.map_or(ROOTS.into(), StoredKind::folder))?;
        let all = all.iter().map(|(key, text)| Parcel::parse(key, text)?.listed(key));
        let mut all = all.collect::<Result<Vec<_>>>()?;
        all.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
        Ok(all)
    }

    pub(super) fn find_stored(&self, kind: StoredKind, name: &str) -> Result<Option<Stored>> {
        let key = kind.key(name)?;
        let found = Parcel::read(&Depot::open(&self.place)?, &key)?;
        found.map(|(parcel, _)| parcel.listed(&key)).transpose()
    }

    pub(super) fn remove_stored(&self, kind: StoredKind, name: &str, force: bool) -> Result<()> {
        let (depot, key) = (Depot::open(&self.place)?, kind.key(name)?);
        depot.read(&key)?.ok_or_else(|| kind.missing(name))?;
        let loss = "no copy of the VM could then be woken; `--force` removes it all the same";
        ensure!(force || kind != StoredKind::Vm, WrongState.saying(loss));
        depot.delete(&key)
    }

    pub(super) fn prune_store(&self, pin_life: Option<Duration>) -> Result<Pruned> {
        let depot = Depot::open(&self.place)?;
        hollow::sweep(&self.place).and_then(|()| depot.prune(pin_life))
    }
}
