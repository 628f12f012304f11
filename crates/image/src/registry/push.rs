//! Uploading an image (OCI distribution-spec, "Push").

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::thread;

use anyhow::{Context, Result};
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use ureq::http::Method;
use ureq::http::header::{CONTENT_TYPE, LOCATION};

use super::client::Client;
use crate::layer::Layer;
use crate::manifest::{OCI_CONFIG, OCI_MANIFEST};
use crate::{Digest, Event, Hasher, Progress, Reference, Store};

const GZIP_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
/// Layers that are compressed and sent at once.
const WORKERS: usize = 4;

impl Store {
    /// Sends the image with this name to the registry in the name. Gives its manifest's digest.
    pub fn push(&self, name: &str, progress: Progress) -> Result<Digest> {
        let (id, name) = (self.require(name)?.id, Reference::tagged(name)?);
        let push = || {
            let ((config, layers), mut client) =
                (self.parts(&id)?, Client::for_repository(&name.registry, name.path.clone())?);
            client.actions = "pull,push";
            // This finds a refusal before any layer has been compressed.
            let config = upload(&client, OCI_CONFIG, &self.spool(&config)?)?.0;
            let (client, mut descriptors) = (&client, Vec::new());
            for batch in layers.chunks(WORKERS) {
                let sent = thread::scope(|scope| {
                    let workers = Vec::from_iter(
                        batch
                            .iter()
                            .map(|it| scope.spawn(move || self.push_layer(client, it, progress))),
                    );
                    workers
                        .into_iter()
                        .map(|worker| worker.join().expect("a panic aborts"))
                        .collect::<Result<Vec<_>>>()
                });
                descriptors.extend(sent?);
            }
            let manifest = json!({ "schemaVersion": 2, "mediaType": OCI_MANIFEST, "config": config, "layers": descriptors });
            let (manifest, path) =
                (manifest.to_string(), format!("manifests/{}", name.tag().unwrap_or("latest")));
            let body = self.spool(manifest.as_bytes())?;
            client.send(
                Method::PUT,
                client.locate(&path)?,
                &[(CONTENT_TYPE, OCI_MANIFEST)],
                Some(&body),
            )?;
            Ok(Digest::of(manifest.as_bytes()))
        };
        self.explain(push()).with_context(|| format!("cannot push {name}"))
    }

    fn spool(&self, bytes: &[u8]) -> Result<File> {
        let mut file = tempfile::tempfile_in(self.scratch())?;
        Ok(file.write_all(bytes).map(|()| file)?)
    }

    fn push_layer(&self, client: &Client, layer: &Layer, progress: Progress) -> Result<Value> {
        progress(&layer.diff_id, Event::Started { size: None });
        let file = self.spool(&[])?;
        let mut output = BufWriter::with_capacity(
            256 << 10,
            GzEncoder::new(&file, flate2::Compression::default()),
        );
        layer.replay(&mut output)?;
        output.into_inner().map_err(io::IntoInnerError::into_error)?.finish()?;
        let (descriptor, was_there) = upload(client, GZIP_LAYER, &file)?;
        progress(&layer.diff_id, if was_there { Event::Present } else { Event::Finished });
        Ok(descriptor)
    }
}

/// Gives the blob's descriptor, and whether the registry had it already.
fn upload(client: &Client, media_type: &str, mut file: &File) -> Result<(Value, bool)> {
    let mut hasher = Hasher::default();
    let size = file.rewind().and_then(|()| io::copy(&mut file, &mut hasher))?;
    let digest = hasher.digest();
    let was_there = client
        .send(Method::HEAD, client.locate(&format!("blobs/{digest}"))?, &[], None)?
        .status()
        .is_success();
    if !was_there {
        let begun = client.send(Method::POST, client.locate("blobs/uploads/")?, &[], None)?;
        let place = begun.headers().get(LOCATION).and_then(|value| value.to_str().ok());
        let place = place.context("the registry names no place for the upload")?;
        let url = format!("{place}{}digest={digest}", if place.contains('?') { '&' } else { '?' });
        client.send(
            Method::PUT,
            client.locate(&url)?,
            &[(CONTENT_TYPE, "application/octet-stream")],
            Some(file),
        )?;
    }
    Ok((json!({ "mediaType": media_type, "digest": digest, "size": size }), was_there))
}
