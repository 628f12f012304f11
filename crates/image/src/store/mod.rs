//! The image store: a folder of immutable, content-addressed files, and names for them.
//!
//! An image exists once its configuration does. That is linked in after its layers and its device,
//! and unlinked before them, so readers need no lock. Additions share the store's lock, and
//! removal has it alone.

mod building;
mod commit;
mod files;
mod import;
mod names;
mod remove;
mod steps;
mod stream;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fs_err::File;

pub(crate) use self::files::{Area, if_exists};
pub(crate) use self::import::Blob;
pub use self::remove::Removed;
pub use self::steps::StepCache;
pub use self::stream::Staged;
use crate::config::Config;
use crate::digest::is_hex;
use crate::layer::Layer;
use crate::{Digest, Reference, Settings};

const VERSION: &str = "1";

pub struct Store {
    root: PathBuf,
    pub(crate) puller: Option<Puller>,
}

/// Takes the place of [`Store::pull`], for a store that is not this user's own.
pub type Puller = Box<dyn Fn(&Store, &str, crate::Progress) -> Result<Image> + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
pub struct Image {
    /// The digest of its configuration, as in Docker.
    pub id: Digest,
    pub settings: Settings,
}

/// An image as `list` describes it.
#[derive(Debug, serde::Deserialize)]
pub struct Listing {
    pub id: Digest,
    pub names: Vec<Reference>,
    /// RFC 3339, as the image states it.
    pub created: Option<String>,
    /// The size of its device, in bytes.
    pub size: u64,
}

/// While this lives, no image is removed.
pub struct Hold {
    _lock: File,
}

/// What a user's text stands for: an image, and the name if the text was one.
pub(crate) struct Found {
    pub id: Digest,
    pub name: Option<Reference>,
}

impl Store {
    /// Opens the store at `path`, and makes it if it is new.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        let store = Self { root: path.into(), puller: None };
        match if_exists(fs_err::read_to_string(store.root.join("version")))? {
            Some(version) => ensure!(
                version.trim() == VERSION,
                "the image store at {} has format {}, which needs a newer firesteel",
                store.root.display(),
                version.trim()
            ),
            None => store.explain(store.create())?,
        }
        Ok(store)
    }

    pub fn with_puller(self, puller: Puller) -> Self {
        Self { puller: Some(puller), ..self }
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Looks an image up by its name, its id, or the start of its id.
    pub fn find(&self, name_or_id: &str) -> Result<Option<Image>> {
        let Some(found) = self.resolve(name_or_id)? else { return Ok(None) };
        self.image(found.id)
    }

    /// Every image, newest first.
    pub fn list(&self) -> Result<Vec<Listing>> {
        let _hold = self.hold()?;
        let mut names = self.names()?;
        let mut listings = Vec::new();
        for id in self.ids(Area::Configs)? {
            let Some((_, config)) = self.config(&id)? else { continue };
            let size = crate::device(&self.root, &id)?.iter().map(|extent| extent.length).sum();
            let names = names.remove(&id).unwrap_or_default();
            listings.push(Listing { id, names, created: config.created, size });
        }
        listings.sort_by(|a, b| (&b.created, &a.names, a.id).cmp(&(&a.created, &b.names, b.id)));
        Ok(listings)
    }

    /// Gives an image one more name, which any other image loses.
    pub fn tag(&self, source: &str, name: &str) -> Result<()> {
        let name = Reference::tagged(name)?;
        let _hold = self.hold()?;
        self.explain(self.set_name(&name, &self.require(source)?.id))
    }

    /// Keeps removal away. Pulls, loads and other holds go on.
    pub fn hold(&self) -> Result<Hold> {
        let lock = self.lock_file("lock")?;
        lock.file().lock_shared().context("cannot lock the image store")?;
        Ok(Hold { _lock: lock })
    }

    pub(crate) fn require(&self, name_or_id: &str) -> Result<Found> {
        let found = self.resolve(name_or_id)?;
        found.with_context(|| format!("no image is called {name_or_id}; see `firesteel images`"))
    }

    fn resolve(&self, text: &str) -> Result<Option<Found>> {
        let hex = text.strip_prefix("sha256:").unwrap_or(text);
        if let Some(id) = Digest::from_hex(hex) {
            return Ok(self.has(&id)?.then_some(Found { id, name: None }));
        }
        let name = text.parse()?;
        if let Some(id) = self.named(&name)? {
            return Ok(Some(Found { id, name: Some(name) }));
        }
        // Shorter words, such as `db`, are far more likely to be names.
        if hex.len() < 4 || !is_hex(hex) {
            return Ok(None);
        }
        let mut ids = self.ids(Area::Configs)?;
        ids.retain(|id| id.hex().starts_with(hex));
        if ids.len() > 1 {
            bail!("the ids of {} images start with {hex}; give more digits", ids.len());
        }
        Ok(ids.pop().map(|id| Found { id, name: None }))
    }

    fn has(&self, id: &Digest) -> Result<bool> {
        Ok(fs_err::exists(Area::Configs.path(&self.root, id))?)
    }

    fn image(&self, id: Digest) -> Result<Option<Image>> {
        Ok(self.config(&id)?.map(|(_, config)| Image { id, settings: config.settings }))
    }

    /// An image's configuration, as it came and parsed.
    pub(crate) fn config(&self, id: &Digest) -> Result<Option<(Vec<u8>, Config)>> {
        let path = Area::Configs.path(&self.root, id);
        let Some(json) = if_exists(fs_err::read(&path))? else { return Ok(None) };
        let config =
            Config::parse(&json).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Some((json, config)))
    }

    /// An image's configuration and its layers, lowest first. They stay readable if it is removed.
    pub(crate) fn parts(&self, id: &Digest) -> Result<(Vec<u8>, Vec<Layer>)> {
        let _hold = self.hold()?;
        let damaged = || format!("image {} is damaged; remove it and get it again", id.short());
        let (json, config) = self.config(id)?.with_context(damaged)?;
        let layers = config.rootfs.diff_ids.iter().map(|id| self.layer(id)?.with_context(damaged));
        Ok((json, layers.collect::<Result<_>>()?))
    }

    pub(crate) fn layer(&self, diff_id: &Digest) -> Result<Option<Layer>> {
        let path = Area::Layers.path(&self.root, diff_id);
        let Some(file) = if_exists(File::open(&path))? else { return Ok(None) };
        let layer = Layer::open(*diff_id, file.into_file());
        layer.map(Some).with_context(|| format!("cannot read {}", path.display()))
    }
}
