//! The chunks that this host has fetched, as they are in the store.
//!
//! Each is checked whenever it is read, so nothing here is synced or locked, and whatever a crash
//! has left is at worst a miss.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::time::SystemTime;

use crate::Hash;

/// Hashes spread evenly over these, so each is trimmed alone to its share of the limit.
const DRAWERS: u64 = 256;

#[derive(Clone)]
pub struct Cache {
    pub folder: PathBuf,
    pub limit: u64,
}

impl Cache {
    fn drawer(&self, hash: &Hash) -> PathBuf {
        self.folder.join(&hash.to_hex()[..2])
    }

    pub fn get(&self, hash: &Hash) -> io::Result<Vec<u8>> {
        let (mut file, mut packed) = (File::open(self.drawer(hash).join(&*hash.to_hex()))?, vec![]);
        file.set_modified(SystemTime::now())?;
        file.read_to_end(&mut packed).map(|_| packed)
    }

    pub fn put(&self, hash: &Hash, packed: &[u8]) -> io::Result<()> {
        let drawer = self.drawer(hash);
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&drawer)?;
        File::create(drawer.join(&*hash.to_hex()))?.write_all(packed)?;
        let mut files = Vec::from_iter(fs::read_dir(drawer)?.flatten().filter_map(|entry| {
            let found = entry.metadata().ok()?;
            Some((found.modified().ok()?, found.blocks() * 512, entry.path()))
        }));
        files.sort();
        let mut used: u64 = files.iter().map(|(_, size, _)| size).sum();
        for (_, size, path) in files {
            if used <= self.limit / DRAWERS {
                break;
            }
            fs::remove_file(path)?;
            used -= size;
        }
        Ok(())
    }
}
