//! A folder with one small JSON file for each thing of a kind, which only its owner can read.

use std::collections::HashMap;
use std::fs::DirBuilder;
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use firesteel_engine::{Document, check_name, if_found, parse_document, print_document};
use firesteel_proto::lock;

#[derive(Clone)]
pub struct Drawer<T>(PathBuf, Arc<Mutex<HashMap<String, (Stamp, T)>>>);

/// It differs for each file that takes a name.
type Stamp = (u64, i64, i64);

pub fn create(folder: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
        .with_context(|| format!("cannot create {}", folder.display()))
}

/// In order, and without drafts.
pub fn names(folder: &Path) -> Result<Vec<String>> {
    let entries = if_found(fs_err::read_dir(folder).map_err(Into::into))?.into_iter().flatten();
    let mut names = entries
        .map(|it| Ok(it?.file_name().to_string_lossy().into()))
        .collect::<Result<Vec<String>>>()?;
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names)
}

impl<T: Document> Drawer<T> {
    /// `T::FILE` names its folder.
    pub fn within(parent: &Path) -> Self {
        Self(parent.join(T::FILE), Arc::default())
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        check_name("name", name).map(|()| self.0.join(name))
    }

    pub fn get(&self, name: &str) -> Result<Option<T>> {
        let path = self.path(name)?;
        let text = if_found(fs_err::read(&path).map_err(Into::into))?;
        text.map(|text| {
            parse_document(&text).with_context(|| format!("cannot read {}", path.display()))
        })
        .transpose()
    }

    /// Like [`Self::get`], for what is asked for often. It reads only a file that has changed.
    pub fn recall(&self, name: &str) -> Result<Option<T>>
    where
        T: Clone,
    {
        let stamp =
            self.path(name)?.metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()));
        if let Some((_, known)) = lock(&self.1).get(name).filter(|it| Some(it.0) == stamp) {
            return Ok(Some(known.clone()));
        }
        let found = self.get(name)?;
        match stamp.zip(found.clone()) {
            Some(entry) => lock(&self.1).insert(name.into(), entry),
            None => lock(&self.1).remove(name),
        };
        Ok(found)
    }

    pub fn names(&self) -> Result<Vec<String>> {
        names(&self.0)
    }

    pub fn all(&self) -> Result<Vec<T>> {
        self.names()?.iter().filter_map(|name| self.get(name).transpose()).collect()
    }

    /// When this returns, it survives a power cut.
    pub fn put(&self, name: &str, content: &T) -> Result<()> {
        let (path, text) = (self.path(name)?, print_document(content)?);
        create(&self.0)?;
        firesteel_image::write_file(&path, |output| Ok(output.write_all(&text)?))
    }

    /// For a new name, which nobody reads before this returns. It survives a kill.
    pub fn put_quickly(&self, name: &str, content: &T) -> Result<()> {
        let (path, text) = (self.path(name)?, print_document(content)?);
        let file = fs_err::File::create(&path)
            .or_else(|_| create(&self.0).and_then(|()| Ok(fs_err::File::create(&path)?)));
        Ok(file?.write_all(&text)?)
    }

    /// Says whether it was there.
    pub fn remove(&self, name: &str) -> Result<bool> {
        Ok(if_found(fs_err::remove_file(self.path(name)?).map_err(Into::into))?.is_some())
    }

    pub fn sync(&self) -> Result<()> {
        Ok(fs_err::File::open(&self.0)?.sync_all()?)
    }
}
