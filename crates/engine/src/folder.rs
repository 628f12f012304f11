//! An open folder. It stays the same folder when it is renamed, and its errors name their file.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, Mode, OFlags, linkat, openat, renameat, unlinkat};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub struct Folder {
    file: File,
    pub path: PathBuf,
}

/// A JSON file in a folder, which states the version of its format.
pub trait Document: Serialize + DeserializeOwned {
    const FILE: &str;
    /// Raised whenever older files no longer parse, together with a migration from the last one.
    const FORMAT: u32;
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// Turns "it is not there" into `None`.
pub fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if io_kind(&error) == Some(ErrorKind::NotFound) => Ok(None),
        other => other.map(Some),
    }
}

pub fn io_kind(error: &anyhow::Error) -> Option<ErrorKind> {
    error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind)
}

pub fn print<T: Document>(content: &T) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned { format: T::FORMAT, content })?)
}

pub fn parse<T: Document>(text: &[u8]) -> Result<T> {
    let Versioned { format, content: () } = serde_json::from_slice(text)?;
    ensure!(format == T::FORMAT, "it has format {format}; a newer firesteel made it");
    Ok(serde_json::from_slice(text)?)
}

impl Folder {
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        let (file, path) = fs_err::File::open(path)?.into_parts();
        Ok(Self { file, path })
    }

    /// A folder that another process has opened.
    pub fn received(file: File, path: PathBuf) -> Self {
        Self { file, path }
    }

    fn explain<T, E: Into<io::Error>>(
        &self,
        verb: &str,
        name: &str,
        result: Result<T, E>,
    ) -> Result<T> {
        result
            .map_err(Into::into)
            .with_context(|| format!("cannot {verb} {}", self.path.join(name).display()))
    }

    pub fn open_file(&self, name: &str, flags: OFlags) -> Result<File> {
        let opened = openat(&self.file, name, flags | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
        self.explain("open", name, opened).map(File::from)
    }

    pub fn read_file(&self, name: &str) -> Result<File> {
        self.open_file(name, OFlags::RDONLY)
    }

    pub fn create_file(&self, name: &str) -> Result<File> {
        self.open_file(name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)
    }

    /// Gives a file of this folder the same name in `other`.
    pub fn link_into(&self, name: &str, other: &Self) -> Result<()> {
        self.explain("link", name, linkat(&self.file, name, &other.file, name, AtFlags::empty()))
    }

    pub fn stat(&self, name: &str) -> Result<rustix::fs::Stat> {
        self.explain("find", name, rustix::fs::statat(&self.file, name, AtFlags::empty()))
    }

    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.explain("rename", from, renameat(&self.file, from, &self.file, to))
    }

    pub fn remove_file(&self, name: &str) -> Result<()> {
        if_found(self.explain("remove", name, unlinkat(&self.file, name, AtFlags::empty())))
            .map(drop)
    }

    /// A path to `name` that is short enough for a socket, however long the folder's own is.
    pub fn short_path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.file.as_raw_fd()).into()
    }

    pub fn names(&self) -> Result<Vec<String>> {
        names_in(&self.short_path(""))
    }

    pub fn read<T: Document>(&self) -> Result<T> {
        let mut text = Vec::new();
        self.explain("read", T::FILE, self.read_file(T::FILE)?.read_to_end(&mut text))?;
        parse(&text).with_context(|| format!("cannot read {}", self.path.join(T::FILE).display()))
    }

    /// Replaces the document in one step. If `durable`, it then survives a power cut, as does the
    /// name of every file in the folder.
    pub fn write<T: Document>(&self, content: &T, durable: bool) -> Result<()> {
        let text = print(content)?;
        let next = &format!("next-{}", T::FILE);
        let mut file = self.open_file(next, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
        self.explain("write", T::FILE, file.write_all(&text))?;
        if durable {
            self.explain("write", T::FILE, file.sync_data())?;
        }
        self.rename(next, T::FILE)?;
        if durable { self.sync() } else { Ok(()) }
    }

    pub fn sync(&self) -> Result<()> {
        self.explain("write", "", self.file.sync_all())
    }

    pub fn sync_file(&self, name: &str) -> Result<()> {
        self.explain("write", name, self.read_file(name)?.sync_data())
    }

    /// Whether the folder is still where it was opened.
    pub fn is_in_place(&self) -> bool {
        let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
        rustix::fs::stat(&self.path).map(identity) == rustix::fs::fstat(&self.file).map(identity)
    }

    /// For `flock`, which every folder of the state uses to say that it is being worked on.
    pub fn as_file(&self) -> &File {
        &self.file
    }
}

pub fn names_in(path: &Path) -> Result<Vec<String>> {
    let entries = fs_err::read_dir(path)?;
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}
