//! VMs that have not been given to anyone yet, and so must go if their maker does.
//!
//! Each has a file, which is made before the VM and is locked by its maker. The VM has the file's name in a
//! label. To claim the VM is to delete the file, and a file that is not locked has been abandoned.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use firesteel_engine::{Engine, Record, random_hex};

use crate::drawer;

const LABEL: &str = "firesteel.birth";
/// A start that was under way when its maker died has ended by now.
const LATEST: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Births {
    folder: PathBuf,
    has_claims: Arc<AtomicBool>,
}

pub struct Birth {
    /// That of its VM, or the start of those of several.
    pub name: String,
    mark: String,
    births: Births,
    _lock: File,
}

/// A copy of such a VM has the label too, but another name.
pub fn mark_of(vm: &Record) -> Option<&str> {
    let (mark, name) = vm.spec.labels.get(LABEL)?.split_once(' ')?;
    vm.name().starts_with(name).then_some(mark)
}

/// Whether a platform has made it, and not a command that has copied such a VM.
pub fn was_born(vm: &Record) -> bool {
    mark_of(vm).is_some()
}

impl Births {
    pub fn within(parent: &Path) -> Self {
        Self { folder: parent.join("births"), has_claims: Arc::default() }
    }

    /// Without a `name`, it is `prefix` and random digits.
    pub fn begin(&self, name: Option<String>, prefix: &str) -> Result<Birth> {
        let mark = random_hex(16);
        drawer::create(&self.folder)?;
        let file = fs_err::File::create(self.folder.join(&mark))?.into_file();
        file.lock()?;
        Ok(Birth {
            name: name.unwrap_or(format!("{prefix}-{mark:.12}")),
            mark,
            births: self.clone(),
            _lock: file,
        })
    }

    pub fn marks(&self) -> Result<BTreeSet<String>> {
        drawer::names(&self.folder).map(BTreeSet::from_iter)
    }

    fn seize(&self, mark: &str) -> Option<File> {
        File::open(self.folder.join(mark)).ok().filter(|file| file.try_lock().is_ok())
    }

    pub fn has_abandoned(&self) -> Result<bool> {
        Ok(self.marks()?.iter().any(|mark| self.seize(mark).is_some()))
    }

    /// Removes those of `vms` that have been abandoned.
    pub fn sweep(&self, engine: &Engine, vms: &[Record]) -> Result<()> {
        for mark in self.marks()? {
            let path = self.folder.join(&mark);
            let Some(file) = self.seize(&mark) else {
                continue;
            };
            let (found, own) = (
                file.metadata()?,
                Vec::from_iter(vms.iter().filter(|vm| mark_of(vm) == Some(&mark))),
            );
            if found.nlink() == 0 {
                // It was claimed just now.
            } else if !own.is_empty() || found.len() == 0 {
                // If one stays, the next sweep tries again. Until it has gone, the file keeps it hidden.
                own.iter().for_each(|vm| drop(engine.remove(&vm.handle(), true)));
                // A length says that its time is that of a sweep.
                File::options()
                    .write(true)
                    .open(&path)?
                    .set_len(1)
                    .and_then(|()| file.set_modified(SystemTime::now()))?;
            } else if found.modified()?.elapsed().is_ok_and(|age| age > LATEST) {
                fs_err::remove_file(path)?;
            }
        }
        Ok(())
    }

    /// Has the claims so far survive a power cut.
    pub fn sync(&self) -> Result<()> {
        if self.has_claims.swap(false, SeqCst) {
            fs_err::File::open(&self.folder)?.sync_all()?;
        }
        Ok(())
    }
}

impl Birth {
    /// `own`, and the one that its VMs must have.
    pub fn labels(&self, mut own: BTreeMap<String, String>) -> BTreeMap<String, String> {
        own.insert(LABEL.into(), format!("{} {}", self.mark, self.name));
        own
    }

    /// From now on its VMs, if it still has any, stay.
    pub fn claim(self) -> Result<()> {
        fs_err::remove_file(self.births.folder.join(&self.mark))?;
        self.births.has_claims.store(true, SeqCst);
        Ok(())
    }
}
