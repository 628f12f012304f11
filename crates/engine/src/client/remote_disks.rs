//! Code disks that are objects in S3. Each version is downloaded once.

use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use firesteel_image::{Digest, DiskImage};
use firesteel_proto::mounts::{BAY, Format};
use firesteel_store::{Bucket, Settings};

use super::Engine;
use crate::calls::Call;

const PIECE: u64 = 8 << 20;

impl Engine {
    /// The variables are this process's if it has any, and otherwise those of the store.
    pub(super) fn store_object(&self, url: &str) -> Result<(Digest, Format)> {
        let home = firesteel_host::home()?;
        let mut variables = Settings::new(String::new(), Settings::CACHE).variables;
        if variables.is_empty() {
            variables = Settings::of(&home)?.map(|it| it.variables).unwrap_or_default();
        }
        let (folder, key) =
            url.rsplit_once('/').filter(|it| it.0 != "s3:/").context("it names no object")?;
        let endpoints = variables.iter().filter(|(name, _)| name.contains("ENDPOINT"));
        let (endpoints, bucket) =
            (format!("{:?}", Vec::from_iter(endpoints)), Bucket::open_with(folder, variables)?);
        let object = bucket.find(key)?.context("there is no such object")?;
        ensure!(object.size <= BAY.0, "it is larger than the limit of {BAY}");
        let version = object.version.context("the store tells of no version")?;
        let memo = Digest::of(format!("{endpoints} {url} {version}").as_bytes());
        let memo = home.join("disks").join(memo.hex());
        // One that cannot be read is made again.
        let known = std::fs::read(&memo).ok().and_then(|it| serde_json::from_slice(&it).ok());
        if let Some((id, format)) = known
            && self.call(Call::StoreDisk(id))?
        {
            return Ok((id, format));
        }
        fs_err::create_dir_all(home.join("disks"))?;
        let file = tempfile::tempfile_in(&home)?;
        firesteel_store::for_each(0..object.size.div_ceil(PIECE), |(): &mut (), number| {
            let part = number * PIECE..object.size.min((number + 1) * PIECE);
            let piece = bucket.get_part(key, part, Some(version.clone()))?;
            Ok(file.write_all_at(
                &piece.context("it changed while it was being read")?,
                number * PIECE,
            )?)
        })?;
        let image = DiskImage::of_file(file)?;
        let stored = (self.store(&image)?, image.format);
        fs_err::write(memo, serde_json::to_vec(&stored)?)?;
        Ok(stored)
    }
}
