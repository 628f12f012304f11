//! Tells a VM that another node has removed from one that is missing because the store is empty, or another.
//!
//! Each node puts one object in the store, once. A store that lacks it is not the one that the node has used.

use std::path::{Path, PathBuf};

use anyhow::Result;
use firesteel_engine::random_hex;
use firesteel_store::Settings;

/// In the home. It holds the object's key.
const FILE: &str = "witness";

pub struct Witness(PathBuf);

impl Witness {
    /// It fails without a store.
    pub fn place(home: &Path) -> Result<Self> {
        let (path, store) = (home.join(FILE), Settings::required(home)?);
        if !fs_err::exists(&path)? {
            let key = format!("nodes/{}", random_hex(24));
            store.bucket()?.put(&key, b"1".into())?;
            firesteel_image::write_file(&path, |output| Ok(output.write_all(key.as_bytes())?))?;
        }
        Ok(Self(home.into()))
    }

    pub fn is_there(&self) -> Result<bool> {
        let key = fs_err::read_to_string(self.0.join(FILE))?;
        Ok(Settings::required(&self.0)?.bucket()?.find(&key)?.is_some())
    }
}
