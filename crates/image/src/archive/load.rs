//! Loading images from an archive or a folder.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::bundle::Bundle;
use super::{FULL_NAME, REF_NAME};
use crate::config::nullable;
use crate::manifest::{Descriptor, Document, choose, verified};
use crate::store::Blob;
use crate::{Digest, Image, Progress, Reference, Store};

#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// An archive, an OCI layout or a root filesystem.
    Path(&'a Path),
    Stdin,
    /// An archive that has no name.
    Upload(&'a std::fs::File),
}

#[derive(Debug)]
pub struct Loaded {
    pub image: Image,
    pub names: Vec<Reference>,
}

/// One image of an archive.
struct Plan<'a> {
    config: Vec<u8>,
    blobs: Vec<Blob<'a>>,
    names: Vec<Reference>,
}

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    #[serde(default, deserialize_with = "nullable")]
    repo_tags: Vec<Reference>,
    #[serde(default, deserialize_with = "nullable")]
    layers: Vec<String>,
}

impl Store {
    /// Loads every image of the source. With `name`, the source must hold one image, which gets
    /// that name instead of its own.
    pub fn load(
        &self,
        source: Source,
        name: Option<&str>,
        progress: Progress,
    ) -> Result<Vec<Loaded>> {
        let name = name.map(Reference::tagged).transpose()?;
        self.explain(self.load_all(source, name, progress)).with_context(|| match source {
            Source::Path(path) => format!("cannot load {}", path.display()),
            Source::Upload(_) => "cannot load the upload".to_owned(),
            Source::Stdin => "cannot load from standard input".to_owned(),
        })
    }

    fn load_all(
        &self,
        source: Source,
        name: Option<Reference>,
        progress: Progress,
    ) -> Result<Vec<Loaded>> {
        let bundle = match source {
            Source::Path(path) if path.is_dir() => Bundle::Folder(path.to_owned()),
            Source::Path(path) => Bundle::tar(File::open(path)?, &self.scratch())?,
            Source::Upload(file) => Bundle::tar(file.try_clone()?, &self.scratch())?,
            Source::Stdin => {
                Bundle::tar(io::stdin().as_fd().try_clone_to_owned()?.into(), &self.scratch())?
            }
        };
        // Where both lists exist, Docker's has only the platform whose layers were saved.
        let mut plans = match &bundle {
            _ if bundle.has("manifest.json") && !is_rootfs(&bundle) => docker_plans(&bundle)?,
            _ if bundle.has("index.json") && !is_rootfs(&bundle) => layout_plans(&bundle)?,
            Bundle::Folder(folder) => {
                let names = Vec::from_iter(name);
                return Ok(vec![Loaded {
                    image: self.load_rootfs(folder, &names, progress)?,
                    names,
                }]);
            }
            Bundle::Tar(..) => bail!(
                "it has neither manifest.json nor index.json, so it is no image archive; \
                 to load a root filesystem, unpack it and give the folder"
            ),
        };
        ensure!(!plans.is_empty(), "it holds no image");
        if let Some(name) = name {
            plans.dedup_by(|a, b| a.config == b.config);
            ensure!(
                plans.len() == 1,
                "it holds {} images, so one name cannot be given",
                plans.len()
            );
            plans[0].names = vec![name];
        }
        let load = |Plan { config, blobs, names }| {
            Ok(Loaded { image: self.import(&config, &blobs, &names, progress)?, names })
        };
        plans.into_iter().map(load).collect()
    }
}

/// A root filesystem may have a `manifest.json` or an `index.json` of its own.
fn is_rootfs(bundle: &Bundle) -> bool {
    let Bundle::Folder(folder) = bundle else { return false };
    let lists_layers =
        |json: Vec<u8>| json.windows(8).any(|key| key.eq_ignore_ascii_case(b"\"layers\""));
    !bundle.has("oci-layout")
        && !folder.join("blobs/sha256").is_dir()
        && !bundle.read("manifest.json").is_ok_and(lists_layers)
}

fn docker_plans(bundle: &Bundle) -> Result<Vec<Plan<'_>>> {
    let images: Vec<DockerImage> = serde_json::from_slice(&bundle.read("manifest.json")?)
        .context("manifest.json is not as `docker save` writes it")?;
    let plan = |image: DockerImage| {
        let mut config = bundle.read(&image.config)?;
        let stem = Path::new(&image.config).file_stem().and_then(|stem| stem.to_str());
        if let Some(id) = stem.and_then(|stem| Digest::from_hex(stem.trim_start_matches("sha256:")))
        {
            config = verified(config, &id).context("the configuration")?;
        }
        let blobs = image.layers.into_iter().map(|name| {
            // A layer that the store has may be left out of an archive.
            let size = bundle.open(&name).map_or(0, |(size, _)| size);
            blob(bundle, name, size)
        });
        Ok(Plan { config, blobs: blobs.collect(), names: image.repo_tags })
    };
    images.into_iter().map(plan).collect()
}

fn layout_plans(bundle: &Bundle) -> Result<Vec<Plan<'_>>> {
    let path = |entry: &Descriptor| format!("blobs/sha256/{}", entry.digest.hex());
    let read = |entry: &Descriptor| entry.read(bundle.open(&path(entry))?.1);
    let index = Document::parse(&bundle.read("index.json")?).context("index.json")?;
    // Entries with one name and a platform each are one image; any other stands for itself.
    let mut images: Vec<Vec<Descriptor>> = Vec::new();
    let label =
        |entry: &Descriptor| [FULL_NAME, REF_NAME].map(|key| entry.annotations.get(key).cloned());
    for entry in index.manifests.into_iter().flatten().filter(|entry| !entry.is_attachment()) {
        let is_sibling = |other: &Descriptor| {
            let both = entry.platform.as_ref().zip(other.platform.as_ref());
            both.is_some_and(|(a, b)| a != b) && label(other) == label(&entry)
        };
        match images.last_mut().filter(|image| is_sibling(&image[0])) {
            Some(image) => image.push(entry),
            None => images.push(vec![entry]),
        }
    }
    let plan = |entries: &Vec<Descriptor>| {
        let entry = choose(entries)?;
        let manifest = Document::parse(&read(entry)?)?.resolve(read)?;
        let blobs = manifest.layers.iter().map(|layer| blob(bundle, path(layer), layer.size));
        // A bare tag, such as `latest`, names no repository.
        let name = label(entry).into_iter().flatten().find(|name| name.contains(['/', ':']));
        let names = name.and_then(|name| Reference::tagged(&name).ok()).into_iter().collect();
        Ok(Plan {
            config: read(&manifest.config).context("the configuration")?,
            blobs: blobs.collect(),
            names,
        })
    };
    images.iter().map(plan).collect()
}

/// A local blob's own digest only names its file. The diff id in the configuration vouches for the
/// content, and is all that the store knows a layer by.
fn blob(bundle: &Bundle, name: String, size: u64) -> Blob<'_> {
    Blob { digest: None, size, open: Box::new(move || Ok(bundle.open(&name)?.1)) }
}
