//! The trees that a Dockerfile can name: its context, other contexts, images and stages.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context as _, Result, anyhow, bail};
use firesteel_dockerfile::Outside;
use firesteel_image::{Digest, Layer, Store};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::context::Context;
use crate::files::Files;
use crate::stages::{Reporter, digest};
use crate::{Event, Options};

pub struct Tree {
    /// The same only for the same layers, or for the same folder.
    pub id: Digest,
    /// Those of a folder are `None`.
    pub layers: Option<Vec<Arc<Layer>>>,
    /// The image that has just these layers.
    pub image: Option<Digest>,
    files: OnceLock<Files>,
    reading: Mutex<()>,
    /// What holds a folder that was fetched.
    _keep: Option<TempDir>,
}

impl Tree {
    pub fn of_layers(layers: Vec<Arc<Layer>>) -> Self {
        let (id, (files, reading)) =
            (digest(&Vec::from_iter(layers.iter().map(|layer| layer.diff_id))), Default::default());
        Self { id, layers: Some(layers), image: None, files, reading, _keep: None }
    }

    /// `name` tells it from other trees whose files could have the same inode numbers and times.
    pub fn of_files(files: Files, name: &impl std::fmt::Debug) -> Self {
        Self {
            id: digest(name),
            layers: None,
            image: None,
            files: files.into(),
            reading: Mutex::default(),
            _keep: None,
        }
    }

    /// `keep` holds its files.
    pub fn fetched(files: Files, keep: Option<TempDir>) -> Self {
        Self { _keep: keep, ..Self::of_files(files, &firesteel_proto::random::<16>()) }
    }

    /// Layers are read only now, so a build that is all cached reads none.
    pub fn files(&self) -> Result<&Files> {
        let _alone = firesteel_proto::lock(&self.reading);
        if let Some(files) = self.files.get() {
            return Ok(files);
        }
        Files::of_layers(self.layers.clone().unwrap_or_default())
            .map(|files| self.files.get_or_init(|| files))
    }
}

/// Finds the images and contexts that a plan names.
pub struct Finder<'a> {
    pub store: &'a Store,
    pub options: &'a Options,
    /// Without one, nothing is downloaded.
    pub reporter: Option<&'a Reporter<'a>>,
    pub found: BTreeMap<String, (Arc<Tree>, Value)>,
}

impl Finder<'_> {
    fn given(&self, name: &str) -> Option<&String> {
        let same = |own: &String| {
            own == name
                || own
                    .parse::<firesteel_image::Reference>()
                    .is_ok_and(|own| name.parse().is_ok_and(|it| own == it))
        };
        self.options.contexts.iter().find(|(own, _)| same(own)).map(|(_, value)| value)
    }

    fn image(&self, name: &str) -> Result<Option<(Tree, Value)>> {
        let image = match (
            self.store.find(name)?.filter(|_| !self.options.pull || self.reporter.is_none()),
            self.reporter,
        ) {
            (Some(image), _) => image,
            (None, None) => return Ok(None),
            (None, Some(reporter)) => reporter.work(&format!("pull {name}"), |work| {
                self.store.pull(name, &|layer, event| {
                    if event == firesteel_image::Event::Finished {
                        work.tell(Event::Output(format!("{}: done\n", layer.short()).as_bytes()));
                    }
                })
            })?,
        };
        let (json, layers) = self.store.open_image(&image.id)?;
        Ok(Some((
            Tree { image: Some(image.id), ..Tree::of_layers(layers) },
            serde_json::from_slice(&json)?,
        )))
    }

    fn find(&self, name: &str) -> Result<Option<(Tree, Value)>> {
        let Some(given) = self.given(name) else { return self.image(name) };
        match given.split_once("://") {
            Some(("docker-image", image)) => self.image(image),
            Some(("oci-layout", _)) => {
                bail!("`firesteel load` takes an OCI layout; then give docker-image://NAME")
            }
            _ if self.reporter.is_none() && (given.contains("://") || crate::is_git(given)) => {
                Ok(None)
            }
            _ => Ok(Some((
                Context::open(self.store, given, self.options)?.into_tree(None)?,
                json!({}),
            ))),
        }
        .with_context(|| anyhow!("the context {name}"))
    }
}

impl Outside for Finder<'_> {
    fn is_context(&self, name: &str) -> bool {
        self.given(name).is_some()
    }

    fn config(&mut self, name: &str) -> Result<Option<Value>> {
        if !self.found.contains_key(name) {
            self.found.extend(
                self.find(name)?.map(|(tree, config)| (name.into(), (tree.into(), config))),
            );
        }
        Ok(self.found.get(name).map(|(_, config)| config.clone()))
    }
}
