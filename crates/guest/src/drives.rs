//! The user's raw disks, as nodes in the workload's /dev.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::accounts::User;
use crate::devices;

/// Gives `user` the disk in `slot` and its partitions. `dev` is the kernel's folder of devices.
pub fn add(slot: &str, dev: &str, user: &User) -> Result<()> {
    let (_, path) = devices::open_disk(slot, dev)?;
    for entry in fs::read_dir(dev)? {
        let entry = entry?;
        let rest =
            entry.path().to_str().and_then(|other| other.strip_prefix(&path)).map(String::from);
        if rest.is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_digit())) {
            let node = std::path::Path::new("/dev").join(entry.file_name());
            mknodat(
                CWD,
                &node,
                FileType::BlockDevice,
                Mode::RUSR | Mode::WUSR,
                entry.metadata()?.rdev(),
            )
            .with_context(|| format!("cannot create {}", node.display()))?;
            chown(node, Some(user.uid), Some(user.gid))?;
        }
    }
    Ok(())
}
