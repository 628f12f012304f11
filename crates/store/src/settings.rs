//! The store that a home has been given, in its `store.json`.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use firesteel_proto::{ByteSize, lock};
use serde::{Deserialize, Serialize};

use crate::cache::Cache;
use crate::{Bucket, Chunks};

const FILE: &str = "store.json";
const FORMAT: u32 = 1;

/// It is kept for the sake of its connections.
static LAST: Mutex<Option<(Settings, Bucket)>> = Mutex::new(None);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    format: u32,
    pub url: String,
    /// Those that start with `AWS_`. A keeper has no environment of its own.
    pub variables: BTreeMap<String, String>,
    /// The most that the host keeps of chunks.
    pub cache: ByteSize,
}

impl Settings {
    pub const UNSET: &str = "no store is set; `firesteel store set s3://BUCKET` sets one";
    pub const CACHE: ByteSize = ByteSize::gib(10);

    /// With the variables of this process.
    pub fn new(url: String, cache: ByteSize) -> Self {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .filter(|(name, _)| name.starts_with("AWS_"));
        Self { format: FORMAT, url, variables: variables.collect(), cache }
    }

    pub fn of(home: &Path) -> Result<Option<Self>> {
        let path = home.join(FILE);
        let text = match fs_err::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text?,
        };
        let it: Self = serde_json::from_slice(&text)
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(it.format == FORMAT, "a newer firesteel has made {}", path.display());
        Ok(Some(it))
    }

    pub fn required(home: &Path) -> Result<Self> {
        Self::of(home)?.context(Self::UNSET)
    }

    /// Makes it the home's store, if it can be written and keeps to the conditions of a write.
    pub fn save(&self, home: &Path) -> Result<()> {
        self.try_out().with_context(|| format!("cannot use {}", self.url))?;
        let mut file = tempfile::NamedTempFile::new_in(home)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.as_file().sync_all()?;
        file.persist(home.join(FILE))?;
        Ok(fs_err::File::open(home)?.sync_all()?)
    }

    fn try_out(&self) -> Result<()> {
        let (bucket, key) = (self.bucket()?, &format!("trials/{}", crate::random_name()));
        bucket.put(key, b"1".into())?;
        let first = bucket.get_versioned(key)?.context("it has lost what it was given")?.version;
        let results = [
            bucket.create(key, b"2".into())?,
            bucket.replace(key, b"3".into(), &first)?,
            bucket.replace(key, b"4".into(), &first)?,
        ];
        bucket.delete([key])?;
        ensure!(
            results == [false, true, false],
            "it does not keep to If-Match and If-None-Match, so two hosts could wake one VM"
        );
        Ok(())
    }

    pub fn remove(home: &Path) -> Result<()> {
        Self::required(home).and_then(|_| Ok(fs_err::remove_file(home.join(FILE))?))
    }

    pub fn bucket(&self) -> Result<Bucket> {
        let mut last = lock(&LAST);
        if let Some((_, bucket)) = last.as_ref().filter(|(settings, _)| settings == self) {
            return Ok(bucket.clone());
        }
        let bucket = Bucket::open_with(&self.url, self.variables.clone())?;
        Ok(last.insert((self.clone(), bucket)).1.clone())
    }

    /// No tenant's keys are beneath another's.
    pub fn bucket_of(&self, tenant: &str) -> Result<Bucket> {
        self.bucket()?.within(&format!("tenants/{tenant}"))
    }

    pub fn chunks_of(&self, home: &Path, tenant: &str) -> Result<Chunks> {
        let cache = Cache { folder: home.join("chunks"), limit: self.cache.0 };
        Ok(Chunks { bucket: self.bucket_of(tenant)?, cache })
    }
}
