//! What ADD brings from the network.

use std::io::{self, Read, Seek};

use anyhow::{Context, Result, ensure};
use firesteel_image::{Digest, Hasher};
use firesteel_proto::ByteSize;

use crate::Event;
use crate::copy::Pick;
use crate::git::{self, Remote};
use crate::proxy::with_proxy;
use crate::sources::Tree;
use crate::stages::{Build, Work, digest};

const LARGEST: ByteSize = ByteSize::gib(64);

impl Build<'_> {
    /// With a checksum, it is downloaded only once.
    pub fn download(&self, url: &str, checksum: Option<&str>) -> Result<Pick> {
        let checksum = checksum.map(str::parse::<Digest>).transpose()?;
        let path = url
            .split(['?', '#'])
            .next()
            .and_then(|it| it.splitn(4, '/').nth(3))
            .unwrap_or_default();
        let name = path
            .rsplit('/')
            .find(|name| !matches!(*name, "" | "." | ".."))
            .unwrap_or("__unnamed__");
        let key = digest(&("download", url, checksum));
        if let Some((layer, _)) = self.store.steps().find(&key).filter(|_| !self.options.no_cache) {
            return Ok(Pick::whole(Tree::of_layers(vec![layer.into()]), name));
        }
        let mut file = tempfile::tempfile_in(self.store.scratch())?;
        let fetch = |proxy| {
            let (body, time) = firesteel_image::download(url, Some(proxy))?;
            let size = io::copy(&mut body.take(LARGEST.0 + 1), &mut file)?;
            ensure!(size <= LARGEST.0, "it is larger than the limit of {LARGEST}");
            Ok((
                size,
                time.and_then(|text| {
                    httpdate::parse_http_date(&text)
                        .ok()?
                        .duration_since(std::time::UNIX_EPOCH)
                        .ok()
                }),
            ))
        };
        let (size, time) = with_proxy(&self.options.network.policy, fetch)
            .with_context(|| format!("cannot download {url}"))?;
        if let Some(expected) = checksum {
            let mut hasher = Hasher::default();
            file.rewind().and_then(|()| io::copy(&mut file, &mut hasher))?;
            let found = hasher.digest();
            ensure!(found == expected, "{url} has the checksum {found}, not {expected}");
        }
        file.rewind()?;
        let pick =
            self.lone_file(name, 0o600, time.unwrap_or_default().as_secs() as i64, size, file)?;
        for layer in pick.tree.layers.iter().flatten().filter(|_| checksum.is_some()) {
            self.store.steps().add(&key, layer, "-")?;
        }
        Ok(pick)
    }

    pub fn clone_repository(
        &self,
        url: &str,
        commit: Option<&str>,
        keep_git_folder: bool,
        work: &Work<'_>,
    ) -> Result<Tree> {
        work.tell(Event::Output(b"fetching\n"));
        let (files, folder) =
            git::check_out(&Remote::parse(url)?, false, commit, keep_git_folder, self.options)?;
        Ok(Tree::fetched(files, Some(folder)))
    }
}
