//! A prefix of an S3 bucket, or a folder, behind calls that block.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    BackoffConfig, ClientConfigKey, Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMode, RetryConfig, UpdateVersion,
};
use tokio::runtime::{Builder, Runtime};

/// It drives the connections, and starts with the first call.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
    runtime.expect("a thread can be started")
});

/// How long an answer may be silent before the request is sent again.
const STALL: &str = "10s";

/// No call may be made from async code.
#[derive(Clone)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    url: String,
    /// If it is a folder.
    root: Option<PathBuf>,
}

/// An object, and what tells it from every other that has had its key.
pub struct Versioned {
    pub content: Vec<u8>,
    pub version: String,
}

pub struct Entry {
    pub key: String,
    pub size: u64,
    /// By the store's clock.
    pub modified: SystemTime,
    /// It changes with the content.
    pub version: Option<String>,
}

impl Bucket {
    /// Opens `s3://BUCKET[/PREFIX]`, with the `AWS_*` variables of the environment, or a folder by
    /// its absolute path.
    pub fn open(url: &str) -> Result<Self> {
        Self::open_with(url, std::env::vars())
    }

    pub fn open_with(
        url: &str,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self> {
        let (store, prefix): (Arc<dyn ObjectStore>, _) = match url.strip_prefix("s3://") {
            Some(rest) => {
                let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                ensure!(!name.is_empty(), "{url} names no bucket");
                let s3 = s3(variables).with_bucket_name(name).build();
                (Arc::new(s3.with_context(|| format!("cannot use {url}"))?), prefix)
            }
            None if url.starts_with('/') => {
                fs_err::create_dir_all(url)?;
                (Arc::new(LocalFileSystem::new_with_prefix(url)?.with_fsync(true)), "")
            }
            None => bail!("a store is s3://BUCKET[/PREFIX] or a folder's absolute path, not {url}"),
        };
        let root = url.starts_with('/').then(|| url.into());
        Ok(Self {
            store,
            prefix: Path::parse(prefix)?,
            url: url.trim_end_matches('/').to_owned(),
            root,
        })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// The part of the bucket whose keys start with `folder/`.
    pub fn within(&self, folder: &str) -> Result<Self> {
        let url = format!("{}/{folder}", self.url);
        Ok(Self { prefix: self.path(folder)?, url, ..self.clone() })
    }

    fn path(&self, key: &str) -> Result<Path> {
        Ok(self.prefix.parts().chain(Path::parse(key)?.parts()).collect())
    }

    fn call<T>(
        &self,
        verb: &str,
        key: &str,
        request: impl AsyncFnOnce(Path) -> object_store::Result<T>,
    ) -> Result<T> {
        // The library's errors repeat each cause in the one above it.
        let result = RUNTIME.block_on(request(self.path(key)?)).map_err(|e| anyhow::anyhow!("{e}"));
        result.with_context(|| format!("cannot {verb} {}/{key}", self.url))
    }

    pub fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.get_versioned(key)?.map(|it| it.content))
    }

    pub fn get_versioned(&self, key: &str) -> Result<Option<Versioned>> {
        self.read(key, GetOptions::default())
    }

    /// Part of an object, unless it is gone or no longer has that `version`.
    pub fn get_part(
        &self,
        key: &str,
        part: Range<u64>,
        version: Option<String>,
    ) -> Result<Option<Vec<u8>>> {
        let options = GetOptions::new().with_range(Some(part)).with_if_match(version);
        Ok(self.read(key, options)?.map(|it| it.content))
    }

    fn read(&self, key: &str, options: GetOptions) -> Result<Option<Versioned>> {
        self.call("read", key, async |path| match self.store.get_opts(&path, options).await {
            Err(Error::NotFound { .. } | Error::Precondition { .. }) => Ok(None),
            Err(error) => Err(error),
            Ok(found) => {
                let tag = found.meta.e_tag.clone().unwrap_or_default();
                let content = Vec::from(found.bytes().await?);
                // A file's tag is made of its inode, time and size, which can all come again.
                let version =
                    self.root.as_ref().map_or(tag, |_| blake3::hash(&content).to_string());
                Ok(Some(Versioned { content, version }))
            }
        })
    }

    pub fn find(&self, key: &str) -> Result<Option<Entry>> {
        self.call("look for", key, async |path| match self.store.head(&path).await {
            Err(Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(self.entry(found?))),
        })
    }

    /// Stores an object whole or not at all, and durably.
    pub fn put(&self, key: &str, content: Vec<u8>) -> Result<()> {
        self.call("write", key, async |path| self.store.put(&path, content.into()).await.map(drop))
    }

    /// Stores an object unless the key is taken, and says whether it did. Of all who try, one wins.
    pub fn create(&self, key: &str, content: Vec<u8>) -> Result<bool> {
        self.call("write", key, async |path| {
            match self.store.put_opts(&path, content.into(), PutMode::Create.into()).await {
                Err(Error::AlreadyExists { .. }) => Ok(false),
                stored => stored.map(|_| true),
            }
        })
    }

    /// Replaces an object if it still has that `version`, and says whether it did.
    pub fn replace(&self, key: &str, content: Vec<u8>, version: &str) -> Result<bool> {
        if let Some(root) = &self.root {
            // The library has no such write for folders.
            let turn = fs_err::File::open(root)?;
            turn.file().lock()?;
            let is_same = self.get_versioned(key)?.is_some_and(|it| it.version == version);
            return if is_same { self.put(key, content).map(|()| true) } else { Ok(false) };
        }
        let mode = PutMode::Update(UpdateVersion { e_tag: Some(version.into()), version: None });
        self.call("write", key, async |path| {
            match self.store.put_opts(&path, content.into(), mode.into()).await {
                Err(Error::Precondition { .. } | Error::NotFound { .. }) => Ok(false),
                stored => stored.map(|_| true),
            }
        })
    }

    /// All objects beneath `folder`, sorted by key.
    pub fn list(&self, folder: &str) -> Result<Vec<Entry>> {
        let mut entries: Vec<Entry> = self.call("list", folder, async |path| {
            self.store.list(Some(&path)).map_ok(|found| self.entry(found)).try_collect().await
        })?;
        entries.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(entries)
    }

    /// Deletes those of the objects that exist.
    pub fn delete(&self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let paths: Vec<Path> =
            keys.into_iter().map(|key| self.path(key.as_ref())).collect::<Result<_>>()?;
        self.call("delete from", "", async |_| {
            let mut results = self.store.delete_stream(stream::iter(paths).map(Ok).boxed());
            while let Some(result) = results.next().await {
                if !matches!(result, Err(Error::NotFound { .. })) {
                    result?;
                }
            }
            Ok(())
        })
    }

    fn entry(&self, found: ObjectMeta) -> Entry {
        let key: Path = found.location.parts().skip(self.prefix.parts().count()).collect();
        let modified = found.last_modified.into();
        Entry { key: key.into(), size: found.size, modified, version: found.e_tag }
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is small")]
fn s3(variables: impl IntoIterator<Item = (String, String)>) -> AmazonS3Builder {
    // Only the first to install one succeeds.
    let _ = rustls::crypto::ring::default_provider().install_default();
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(2), ..Default::default() };
    let retry = RetryConfig { backoff, max_retries: 8, retry_timeout: Duration::from_secs(25) };
    let client = object_store::aws::AmazonS3ConfigKey::Client;
    let builder = AmazonS3Builder::new()
        .with_retry(retry)
        // Whoever gives an endpoint has written its scheme.
        .with_allow_http(true)
        .with_config(client(ClientConfigKey::ReadTimeout), STALL);
    variables.into_iter().filter(|(name, _)| name.starts_with("AWS_")).fold(
        builder,
        |builder, (name, value)| match name.to_ascii_lowercase().parse() {
            Ok(key) => builder.with_config(key, value),
            Err(_) => builder,
        },
    )
}
