//! Where firesteel keeps things, by the XDG base directory rules.

use std::env;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

/// The folder for images and VMs, made private to its user if it is new.
pub fn home() -> Result<PathBuf> {
    match env::var_os("FIRESTEEL_HOME").filter(|value| !value.is_empty()) {
        Some(home) => create(path::absolute(home)?),
        None => create(xdg("XDG_DATA_HOME", ".local/share")?),
    }
}

/// The folder for what can be made again, such as the guest kernel.
pub fn cache() -> Result<PathBuf> {
    create(xdg("XDG_CACHE_HOME", ".cache")?)
}

/// The tenant whose VMs and images are those of the command line.
pub const LOCAL_TENANT: &str = "local";

/// A tenant's own folder, in place of `folder`.
pub fn tenant_folder(folder: &Path, tenant: &str) -> PathBuf {
    if tenant == LOCAL_TENANT { folder.into() } else { folder.join("tenants").join(tenant) }
}

fn xdg(variable: &str, under_home: &str) -> Result<PathBuf> {
    let set = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = set.or_else(|| Some(env::home_dir()?.join(under_home)));
    Ok(base.with_context(|| format!("neither {variable} nor HOME is set"))?.join("firesteel"))
}

fn create(folder: PathBuf) -> Result<PathBuf> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}
