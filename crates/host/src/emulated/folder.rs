//! The files of one home's emulated host, in `HOME/emulated`.

use std::fs::{DirBuilder, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

#[derive(Clone)]
pub struct Folder {
    pub home: PathBuf,
    path: PathBuf,
}

impl Folder {
    pub fn new(home: PathBuf) -> Self {
        Self { path: home.join("emulated"), home }
    }

    /// Makes the folders that are missing, and opens this one.
    pub fn open(&self) -> Result<File> {
        for folder in [self.exposed(), self.images()] {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
            made.with_context(|| format!("cannot create {}", folder.display()))?;
        }
        Ok(fs_err::File::open(&self.path)?.into())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn images(&self) -> PathBuf {
        self.home.join("images")
    }

    pub fn exposed(&self) -> PathBuf {
        self.path.join("exposed")
    }

    pub fn grants(&self) -> PathBuf {
        self.path.join("grants")
    }

    /// The number is the version of the disk's layout.
    pub fn disk(&self) -> PathBuf {
        self.path.join("state-1.ext4")
    }

    /// Held by the supervisor and by QEMU, so that it is free only when both have gone.
    pub fn lock(&self) -> PathBuf {
        self.path.join("lock")
    }
}

/// A socket's address has room for 107 bytes, so it goes through the `opened` folder's descriptor.
pub fn socket(opened: &File) -> String {
    format!("/proc/self/fd/{}/socket", opened.as_raw_fd())
}
