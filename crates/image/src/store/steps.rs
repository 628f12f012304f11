//! The cache of build steps, in `steps/`.
//!
//! A *note* is a symbolic link, whose name is a key and whose target is a line of text. A layer is a
//! file named by its diff id, and is on the disk before any note names it. So whatever a crash or a
//! removal leaves, a note that leads to a layer is right.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;
use firesteel_proto::ByteSize;

use super::{Store, if_exists};
use crate::layer::Layer;
use crate::{Digest, durable};

/// For the layers that no image has.
const MOST: ByteSize = ByteSize::gib(20);
const MOST_NOTES: usize = 100_000;

pub struct StepCache<'a>(&'a Store);

impl Store {
    pub fn steps(&self) -> StepCache<'_> {
        StepCache(self)
    }
}

impl StepCache<'_> {
    fn folder(&self) -> PathBuf {
        self.0.root.join("steps")
    }

    fn path(&self, kind: &str, digest: &Digest) -> PathBuf {
        self.folder().join(format!("{kind}-{}", digest.hex()))
    }

    pub fn note(&self, key: &Digest) -> Option<String> {
        fs::read_link(self.path("note", key)).ok()?.into_os_string().into_string().ok()
    }

    pub fn set_note(&self, key: &Digest, text: &str) -> Result<()> {
        fs_err::create_dir_all(self.folder())?;
        let link =
            tempfile::Builder::new().make_in(self.0.scratch(), |path| symlink(text, path))?;
        Ok(link.persist(self.path("note", key)).map_err(|failure| failure.error)?)
    }

    /// The layer that a step gave, and the time that was noted with it.
    pub fn find(&self, key: &Digest) -> Option<(Layer, String)> {
        let note = self.note(key)?;
        let (diff_id, time) = note.split_once(' ')?;
        let diff_id = diff_id.parse().ok()?;
        let file = File::open(self.path("layer", &diff_id)).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some((Layer::open(diff_id, file).ok()?, time.into()))
    }

    pub fn add(&self, key: &Digest, layer: &Layer, time: &str) -> Result<()> {
        let add = || {
            fs_err::create_dir_all(self.folder())?;
            durable::link(&layer.file, &self.0.scratch(), &self.path("layer", &layer.diff_id))?;
            self.set_note(key, &format!("{} {time}", layer.diff_id))
        };
        self.0.explain(add())
    }

    /// Waits until no other build has `key`, and keeps them out while the result lives.
    pub fn turn(&self, key: &Digest) -> Result<impl Sized + use<>> {
        let file = self.0.lock_file("turns")?;
        crate::sys::lock_byte(file.file(), u32::from_le_bytes(key.0.as_chunks().0[0]))?;
        Ok(file)
    }

    /// Those that were used last come first.
    fn entries(&self) -> Result<Vec<(PathBuf, fs::Metadata)>> {
        let entries = if_exists(fs::read_dir(self.folder()))?.into_iter().flatten().flatten();
        let mut entries = Vec::from_iter(
            entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))),
        );
        entries.sort_by_key(|(_, found)| std::cmp::Reverse(found.mtime()));
        Ok(entries)
    }

    /// How many layers it has, their size, and the size of those that no image has.
    pub fn usage(&self) -> Result<(usize, ByteSize, ByteSize)> {
        let layers = Vec::from_iter(
            self.entries()?.into_iter().map(|(_, found)| found).filter(fs::Metadata::is_file),
        );
        let size = |most_links| {
            ByteSize(
                layers
                    .iter()
                    .filter(|it| it.nlink() <= most_links)
                    .map(|it| it.blocks() * 512)
                    .sum(),
            )
        };
        Ok((layers.len(), size(u64::MAX), size(1)))
    }

    /// Removes what was used longest ago, down to the cache's limits.
    pub fn trim(&self) -> Result<()> {
        let (mut bytes, mut notes) = (0, 0);
        for (path, found) in self.entries()? {
            let (is_note, is_own) = (found.is_symlink(), found.is_file() && found.nlink() == 1);
            (bytes, notes) =
                (bytes + found.len() * u64::from(is_own), notes + usize::from(is_note));
            if is_own && bytes > MOST.0 || is_note && notes > MOST_NOTES {
                if_exists(fs_err::remove_file(path))?;
            }
        }
        Ok(())
    }

    pub fn clear(&self) -> Result<()> {
        self.entries()?
            .into_iter()
            .try_for_each(|(path, _)| Ok(if_exists(fs_err::remove_file(path)).map(drop)?))
    }
}
