//! The store's folders, and how files get into them.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use super::{Store, VERSION};
use crate::Digest;
use crate::durable::{self, sync_folder};

/// A folder whose files are named by a digest.
#[derive(Clone, Copy)]
pub enum Area {
    /// By diff id.
    Layers,
    /// By image id.
    Devices,
    /// By image id.
    Configs,
    /// By the digest of the full name.
    Names,
}

impl Area {
    fn folder(self, store: &Path) -> PathBuf {
        store.join(match self {
            Self::Layers => "layers",
            Self::Devices => "devices",
            Self::Configs => "configs",
            Self::Names => "names",
        })
    }

    pub fn path(self, store: &Path, digest: &Digest) -> PathBuf {
        self.folder(store).join(digest.hex())
    }
}

pub fn if_exists<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl Store {
    pub(super) fn create(&self) -> Result<()> {
        let areas = [Area::Layers, Area::Devices, Area::Configs, Area::Names];
        for folder in areas.map(|area| area.folder(&self.root)).into_iter().chain([self.scratch()])
        {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
            made.with_context(|| format!("cannot create {}", folder.display()))?;
        }
        let _hold = self.hold()?;
        self.replace(&self.root.join("version"), format!("{VERSION}\n").as_bytes())?;
        sync_folder(&self.root.join(".."))
    }

    /// Where files are made. Large ones have no name there, so they vanish with their process.
    pub fn scratch(&self) -> PathBuf {
        self.root.join("tmp")
    }

    pub(super) fn lock_file(&self, name: &str) -> Result<fs_err::File> {
        let mut options = fs_err::OpenOptions::new();
        Ok(options.read(true).write(true).create(true).open(self.root.join(name))?)
    }

    pub(super) fn ids(&self, area: Area) -> Result<Vec<Digest>> {
        let mut ids = Vec::new();
        for entry in fs_err::read_dir(area.folder(&self.root))? {
            ids.extend(entry?.file_name().to_str().and_then(Digest::from_hex));
        }
        Ok(ids)
    }

    pub(super) fn sync(&self, area: Area) -> Result<()> {
        sync_folder(&area.folder(&self.root))
    }

    /// Sets a small file's content, atomically and durably. The caller has a hold.
    pub(super) fn replace(&self, path: &Path, content: &[u8]) -> Result<()> {
        durable::replace(content, &self.scratch(), path)
    }

    /// Gives a durable file its name, unless an equal file has it. The caller has a hold.
    pub(super) fn link(&self, file: &File, area: Area, digest: &Digest) -> Result<()> {
        durable::link(file, &self.scratch(), &area.path(&self.root, digest))
    }

    /// Says that the disk is full, whichever write found it out.
    pub(crate) fn explain<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| {
            let mut kinds =
                error.chain().filter_map(|cause| Some(cause.downcast_ref::<io::Error>()?.kind()));
            if !kinds.any(|kind| matches!(kind, ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
            {
                return error;
            }
            let store = self.root.display();
            anyhow!(
                "the disk that holds {store} is full; free some space, such as with `firesteel rmi`"
            )
        })
    }
}
