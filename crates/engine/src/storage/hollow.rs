//! Hollow layers: making one for a part in the store, and filling it.
//!
//! Nothing records which chunks have arrived. A chunk is there if it has its hash, so any number of
//! processes can fill a layer at once, and a crash leaves nothing to repair.
//!
//! Each has a folder in [`Area::Hollow`], by which later pulls share it, and which names its pin.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use firesteel_layers::file::next_data;
use firesteel_layers::{Layer, bridge_gaps, join};
use firesteel_proto::{ByteSize, lock};
use firesteel_store::{Hash, Index};
use serde::{Deserialize, Serialize};

use super::depot::{Depot, If};
use crate::calls::Place;
use crate::export::machine::MOST_MAPPINGS;
use crate::folder::{Document, Folder};
use crate::layers::{self, FileName};
use crate::state::Area;

/// It is there if the pin may be in the store.
const PINNED: &str = "pinned";

#[derive(Serialize, Deserialize)]
struct Note {
    file: FileName,
    pin: String,
}

impl Document for Note {
    const FILE: &str = "hollow.json";
    const FORMAT: u32 = 1;
}

/// Gives `to` a layer for `part`. If it is `lazy`, the part is pinned and the layer stays hollow.
pub fn obtain(
    (place, depot): (&Place, &Depot),
    part: Hash,
    most: ByteSize,
    to: &Folder,
    lazy: bool,
) -> Result<FileName> {
    let (state, name) = (place.state(), part.to_string());
    let folder = loop {
        if let Some(folder) = state.borrow(Area::Hollow, &name)? {
            break folder;
        }
        let (index, draft) = (Index::parse(&depot.chunk(part)?)?, state.draft()?);
        ensure!(index.size <= most.0, "it is larger than the limit of {most}");
        let (file, content) = layers::create_file(&draft)?;
        let mut layer = Layer::create(content, index.size)?;
        let runs = join(index.chunks.iter().map(|&(number, _)| index.range(number)).collect(), 0);
        // No layer is below this one, so it may as well own the holes.
        bridge_gaps(&runs, MOST_MAPPINGS).into_iter().for_each(|run| layer.claim(run));
        layer.commit()?;
        Layer::set_tag(layer.file(), Some(part.into()))?;
        draft.write(&Note { file, pin: firesteel_store::pin_key(&part) }, true)?;
        if let Ok(folder) = draft.publish(&state, Area::Hollow, &name)? {
            state.open_area(Area::Hollow)?.sync()?;
            break folder;
        }
    };
    let Note { file, pin } = folder.read()?;
    layers::link([&file], &folder, to)?;
    let is_pinned = lazy && try_pin(depot, &folder, &pin)?;
    drop(folder);
    if !is_pinned {
        complete(place, to, std::slice::from_ref(&file))?;
    }
    Ok(file)
}

/// Whoever may only read the store cannot keep its chunks from being pruned.
fn try_pin(depot: &Depot, folder: &Folder, pin: &str) -> Result<bool> {
    let is_first = folder.create_file(PINNED).is_ok();
    folder.sync()?;
    let is_pinned = depot.write(pin, String::new(), If::Always).is_ok();
    if is_first && !is_pinned {
        folder.remove_file(PINNED)?;
    }
    Ok(is_pinned)
}

/// Fills those of the layers that are hollow.
pub fn complete<'a>(
    place: &Place,
    folder: &Folder,
    names: impl IntoIterator<Item = &'a FileName>,
) -> Result<()> {
    names.into_iter().try_for_each(|name| {
        let hollow = Hollow::open(place, &folder.read_file(name)?)?;
        hollow.map_or(Ok(()), |hollow| hollow.complete(|| true))
    })
}

/// Lets go of the layers that are whole by now, or that nothing else has.
pub fn sweep(place: &Place) -> Result<()> {
    let state = place.state();
    for name in state.names(Area::Hollow)? {
        let Some(folder) = state.open(Area::Hollow, &name)? else { continue };
        if folder.as_file().try_lock().is_err() || !folder.is_in_place() {
            continue;
        }
        let Note { file, pin } = folder.read()?;
        if folder.stat(&file)?.st_nlink == 1 || Layer::tag_of(&folder.read_file(&file)?)?.is_none()
        {
            if folder.stat(PINNED).is_ok() {
                Depot::open_if_set(place)?.map_or(Ok(()), |depot| depot.delete(&pin))?;
            }
            state.withdraw(folder)?;
        }
    }
    Ok(())
}

pub struct Hollow {
    pub place: Place,
    pub part: Hash,
    file: File,
    index: Index,
    /// For each chunk of the index, whether this process has seen it in the file.
    present: Vec<Mutex<bool>>,
}

impl Hollow {
    /// `None` if the layer is whole.
    pub fn open(place: &Place, file: &File) -> Result<Option<Self>> {
        let Some(part) = Layer::tag_of(file)?.map(Hash::from) else { return Ok(None) };
        let index = Index::parse(&Depot::open(place)?.chunk(part)?)?;
        let present = index.chunks.iter().map(|_| Mutex::default()).collect();
        Ok(Some(Self { place: place.clone(), part, file: file.try_clone()?, index, present }))
    }

    /// It is held only briefly, since a layer that anyone can write is copied when it is shared.
    fn writer(&self) -> Result<File> {
        let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        File::options().read(true).write(true).open(path).context("cannot open a layer")
    }

    /// Returns when the file has the chunk, and says whether the index lists it. `depot` is opened
    /// if it is needed.
    pub fn fetch(&self, depot: &mut Option<Depot>, number: u64) -> Result<bool> {
        let Ok(at) = self.index.chunks.binary_search_by_key(&number, |chunk| chunk.0) else {
            return Ok(false);
        };
        let (mut is_present, hash) = (lock(&self.present[at]), self.index.chunks[at].1);
        let range = self.index.range(number);
        let (start, length) = (Layer::position(range.start), range.end - range.start);
        if *is_present || Layer::tag_of(&self.file)?.is_none() {
            return Ok(true);
        }
        if next_data(&self.file, start)? < start + length {
            let mut found = vec![0; length as usize];
            self.file.read_exact_at(&mut found, start)?;
            *is_present = firesteel_store::hash(&found) == hash;
        }
        if !*is_present {
            let open = depot.take().map_or_else(|| Depot::open(&self.place), Ok)?;
            let content = open.chunk(hash)?;
            ensure!(content.len() as u64 == length, "a chunk has the wrong length");
            Layer::write_pages(&self.writer()?, range.start, &content)
                .context("cannot write what has come from the store")?;
            (*depot, *is_present) = (Some(open), true);
        }
        Ok(true)
    }

    pub fn fetch_all(&self, numbers: Vec<u64>, is_wanted: impl Fn() -> bool + Sync) -> Result<()> {
        firesteel_store::for_each(numbers, |depot, number| {
            ensure!(is_wanted(), "the layer is no longer wanted");
            self.fetch(depot, number).map(drop)
        })
    }

    /// Makes the layer whole, unless that stops being wanted.
    pub fn complete(&self, is_wanted: impl Fn() -> bool + Sync) -> Result<()> {
        let numbers = Vec::from_iter(self.index.chunks.iter().map(|chunk| chunk.0));
        self.fetch_all(numbers, is_wanted)?;
        Layer::set_tag(&self.writer()?, None).context("cannot write a layer")?;
        // A pin that stays now goes with a later sweep.
        let _ = sweep(&self.place);
        Ok(())
    }

    /// Held by the one process that is filling the layer in the background.
    pub fn wait_for_turn(&self) -> Result<File> {
        let turn = File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?;
        Ok(turn.lock().map(|()| turn)?)
    }
}
