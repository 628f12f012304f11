//! The state folder: one subfolder for each VM, snapshot, cached snapshot, network and volume.
//!
//! Such a folder is put together in `tmp` and appears under its name by one rename, and it leaves
//! the same way. Whoever works on it holds its `flock`, so one in `tmp` that is not locked was left
//! by a crash. Folders share layers by hard links: the filesystem counts the references, and a
//! layer is freed with the last folder that has it.

use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::path::PathBuf;

use anyhow::{Context, Result};
use firesteel_proto::random;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::folder::{Folder, if_found, names_in};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Area {
    Vms,
    Snapshots,
    Cache,
    Networks,
    Volumes,
    Hollow,
    Moves,
    Tmp,
}

impl Area {
    const ALL: [Self; 8] = [
        Self::Vms,
        Self::Snapshots,
        Self::Cache,
        Self::Networks,
        Self::Volumes,
        Self::Hollow,
        Self::Moves,
        Self::Tmp,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Vms => "vms",
            Self::Snapshots => "snapshots",
            Self::Cache => "cache",
            Self::Networks => "networks",
            Self::Volumes => "volumes",
            Self::Hollow => "hollow",
            Self::Moves => "moves",
            Self::Tmp => "tmp",
        }
    }
}

/// Up to 32 random hexadecimal digits.
pub fn random_hex(digits: usize) -> String {
    format!("{:032x}", u128::from_ne_bytes(random()))[..digits].into()
}

pub struct State(pub PathBuf);

/// A locked folder in `tmp`, which is deleted unless it is published.
pub struct Draft(Option<Folder>);

impl State {
    pub fn area(&self, area: Area) -> PathBuf {
        self.0.join(area.name())
    }

    pub fn open_area(&self, area: Area) -> Result<Folder> {
        if let Some(folder) = if_found(Folder::open(self.area(area)))? {
            return Ok(folder);
        }
        Area::ALL.iter().try_for_each(|&area| fs_err::create_dir_all(self.area(area)))?;
        self.0.ancestors().take(2).try_for_each(|path| Folder::open(path)?.sync())?;
        Folder::open(self.area(area))
    }

    pub fn open(&self, area: Area, name: &str) -> Result<Option<Folder>> {
        if_found(Folder::open(self.area(area).join(name)))
    }

    pub fn names(&self, area: Area) -> Result<Vec<String>> {
        Ok(if_found(names_in(&self.area(area)))?.unwrap_or_default())
    }

    pub fn draft(&self) -> Result<Draft> {
        // Keeps a sweep from seeing the new folder before it is locked.
        let tmp = self.open_area(Area::Tmp)?;
        tmp.as_file().lock_shared()?;
        let path = tmp.path.join(random_hex(16));
        fs_err::create_dir(&path)?;
        let folder = Folder::open(path)?;
        folder.as_file().lock()?;
        Ok(Draft(Some(folder)))
    }

    /// Takes a locked folder's name away. Its files go when the result is dropped.
    pub fn withdraw(&self, mut folder: Folder) -> Result<Draft> {
        let path = self.area(Area::Tmp).join(random_hex(16));
        fs_err::rename(&folder.path, &path)?;
        folder.path = path;
        Ok(Draft(Some(folder)))
    }

    /// A folder that cannot be withdrawn while the result lives.
    pub fn borrow(&self, area: Area, name: &str) -> Result<Option<Folder>> {
        let Some(folder) = self.open(area, name)? else { return Ok(None) };
        folder.as_file().lock_shared()?;
        Ok(folder.is_in_place().then_some(folder))
    }

    /// Deletes a folder, if it is there, once nobody is working on it.
    pub fn delete(&self, area: Area, name: &str) -> Result<()> {
        let Some(folder) = self.open(area, name)? else { return Ok(()) };
        folder.as_file().lock()?;
        if folder.is_in_place() { self.withdraw(folder).map(drop) } else { Ok(()) }
    }

    /// Deletes what crashed processes left in `tmp`.
    pub fn sweep(&self) -> Result<()> {
        let Some(tmp) = self.open(Area::Tmp, "")? else { return Ok(()) };
        tmp.as_file().lock()?;
        let folders =
            tmp.names()?.into_iter().filter_map(|name| Folder::open(tmp.path.join(name)).ok());
        let left =
            folders.filter(|folder| folder.as_file().try_lock().is_ok() && folder.is_in_place());
        left.for_each(|folder| drop(Draft(Some(folder))));
        Ok(())
    }
}

impl Draft {
    /// Moves the folder into place, still locked. If the name is taken, the draft comes back.
    pub fn publish(
        mut self,
        state: &State,
        area: Area,
        name: &str,
    ) -> Result<Result<Folder, Self>> {
        let path = state.area(area).join(name);
        match renameat_with(CWD, &self.path, CWD, &path, RenameFlags::NOREPLACE)
            .map_err(io::Error::from)
        {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(Err(self)),
            other => other.with_context(|| format!("cannot create {}", path.display()))?,
        }
        let mut folder = self.0.take().expect("a draft has its folder");
        folder.path = path;
        Ok(Ok(folder))
    }
}

impl Deref for Draft {
    type Target = Folder;

    fn deref(&self) -> &Folder {
        self.0.as_ref().expect("a draft has its folder")
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(folder) = &self.0 {
            // What cannot be deleted now is left to the next sweep.
            let _ = std::fs::remove_dir_all(&folder.path);
        }
    }
}
