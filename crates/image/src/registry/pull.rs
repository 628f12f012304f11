//! Pulling an image, from a mirror or from its own registry.

use anyhow::{Context, Result, anyhow, ensure};
use ureq::http::header::ACCEPT;

use super::client::Client;
use super::download::Download;
use super::network::is_loopback;
use super::setting;
use crate::manifest::{self, Descriptor, Document, Manifest, read_document, verified};
use crate::reference::{DOCKER_HUB, Version, registry_name};
use crate::store::Blob;
use crate::{Image, Progress, Reference, Store};

const MIRRORS: &str = "FIRESTEEL_REGISTRY_MIRROR";

/// One for whom none of this user's credentials are used.
pub struct Stranger {
    /// A SOCKS proxy, for every connection but to this user's mirrors.
    pub proxy: std::net::SocketAddr,
    /// A user name and a password for the registry.
    pub login: Option<(String, String)>,
}

impl Store {
    /// Asks the registry what the name stands for now, and downloads what the store lacks of it.
    pub fn pull(&self, name: &str, progress: Progress) -> Result<Image> {
        match &self.puller {
            Some(puller) => puller(self, name, progress),
            None => self.pull_for(None, name, progress),
        }
    }

    /// Asks the registry only if the store has no such image.
    pub fn find_or_pull(&self, name: &str, progress: Progress) -> Result<Image> {
        self.find(name)?.map_or_else(|| self.pull(name, progress), Ok)
    }

    pub fn pull_for(
        &self,
        stranger: Option<&Stranger>,
        name: &str,
        progress: Progress,
    ) -> Result<Image> {
        let name: Reference = name.parse()?;
        let pulled = locate(&name, stranger)
            .and_then(|(client, manifest)| self.download(&client, &manifest, &name, progress));
        self.explain(pulled).with_context(|| format!("cannot pull {name}"))
    }

    fn download(
        &self,
        client: &Client,
        manifest: &Manifest,
        name: &Reference,
        progress: Progress,
    ) -> Result<Image> {
        let config = match self.config(&manifest.config.digest)? {
            Some((json, _)) => json,
            None => {
                let json = Download::start(client, &manifest.config)
                    .and_then(|body| manifest.config.read(body));
                json.context("the configuration")?
            }
        };
        let blobs = manifest.layers.iter().map(|layer| Blob {
            digest: Some(layer.digest),
            size: layer.size,
            open: Box::new(move || Ok(Box::new(Download::start(client, layer)?))),
        });
        self.import(&config, &Vec::from_iter(blobs), std::slice::from_ref(name), progress)
    }
}

/// Finds the first of the mirrors and the registry itself that has the image.
fn locate(name: &Reference, stranger: Option<&Stranger>) -> Result<(Client, Manifest)> {
    let mut sources = mirrors(&setting(&[MIRRORS]).unwrap_or_default(), name).context(MIRRORS)?;
    sources.push((name.registry.clone(), name.path.clone()));
    let mut failures = Vec::new();
    let last = sources.len() - 1;
    for (index, (registry, repository)) in sources.into_iter().enumerate() {
        let client = match stranger {
            Some(stranger) => Client::for_stranger(
                &registry,
                repository,
                Some(stranger).filter(|_| index == last),
            )?,
            None => Client::for_repository(&registry, repository)?,
        };
        match fetch_manifest(&client, &name.version) {
            Ok(manifest) => return Ok((client, manifest)),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    Err(anyhow!(failures.join("; then ")))
}

fn fetch_manifest(client: &Client, version: &Version) -> Result<Manifest> {
    let accept = manifest::MEDIA_TYPES.join(", ");
    let get = |version: &dyn std::fmt::Display| {
        let response = client.get(&format!("manifests/{version}"), &[(ACCEPT, &accept)])?;
        read_document(response.into_body().into_reader())
    };
    let by_digest = |digest| verified(get(&digest)?, &digest).context("the manifest");
    let json = match version {
        Version::Tag(tag) => get(tag)?,
        Version::Digest(digest) => by_digest(*digest)?,
    };
    Document::parse(&json)?.resolve(|entry: &Descriptor| by_digest(entry.digest))
}

/// The registries and repositories that mirror a name. Entries are `[REGISTRY=]MIRROR[/PREFIX]`.
fn mirrors(list: &str, name: &Reference) -> Result<Vec<(String, String)>> {
    let mut mirrors = Vec::new();
    for entry in list.split([',', ' ']).filter(|entry| !entry.is_empty()) {
        let (registry, url) = entry.split_once('=').unwrap_or((DOCKER_HUB, entry));
        let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
        let (host, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let host = registry_name(host)?;
        ensure!(
            scheme == "https" || scheme == "http" && is_loopback(&url.parse()?),
            "{url} does not use HTTPS, and plain HTTP is allowed only on loopback"
        );
        if registry_name(registry)? == name.registry {
            let prefix = prefix.split('/').filter(|part| !part.is_empty());
            let prefix = prefix.enumerate().filter(|&part| part != (0, "v2")).map(|(_, part)| part);
            mirrors.push((host, Vec::from_iter(prefix.chain([name.path.as_str()])).join("/")));
        }
    }
    Ok(mirrors)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mirrors_serve_docker_hub_unless_they_name_a_registry() {
        let list = "https://a.test/, b.test:5000/hub,other.test=http://localhost:5000/v2/";
        let of = |name: &str| {
            let found = mirrors(list, &name.parse().unwrap()).unwrap();
            Vec::from_iter(found.iter().map(|(host, path)| format!("{host} {path}")))
        };
        assert_eq!(of("alpine"), ["a.test library/alpine", "b.test:5000 hub/library/alpine"]);
        assert_eq!(of("other.test/x/y"), ["localhost:5000 x/y"]);
        assert!(of("third.test/x").is_empty());
        let error = mirrors("http://a.test", &"alpine".parse().unwrap()).unwrap_err();
        assert!(error.to_string().contains("only on loopback"));
    }
}
