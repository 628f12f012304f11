//! The user's files that commands have named. Whatever takes over the emulated host can ask the
//! supervisor for those, and for no others.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, ensure};

/// Set in the supervisor.
static FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// A grant is a folder. With `in` before each of its names, no other path leads through it.
fn mark(folder: &Path, path: &Path, writable: bool) -> PathBuf {
    let mut mark = folder.join(if writable { "rw" } else { "ro" });
    for name in path.iter().skip(1) {
        mark.extend(["in".as_ref(), name]);
    }
    mark.join("granted")
}

/// `path` is absolute, and has no link or `..` in it.
pub fn grant(folder: &Path, path: &Path, writable: bool) -> Result<()> {
    Ok(fs_err::create_dir_all(mark(folder, path, writable))?)
}

pub fn enforce(folder: PathBuf) {
    FOLDER.get_or_init(|| folder);
}

/// For a thread that [`crate::Outside::call`] has started, before it opens `path` for its caller.
pub fn check_granted(path: &Path, writable: bool) -> Result<()> {
    let Some(folder) = FOLDER.get() else { return Ok(()) };
    let is_plain = path.is_absolute() && path.iter().all(|name| name != "..");
    let is_granted = [true, writable].iter().any(|&kind| mark(folder, path, kind).exists());
    ensure!(is_plain && is_granted, "no command has named {}", path.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_named_is_granted() {
        let folder = tempfile::tempdir().unwrap();
        for (path, writable) in [("/a/b", false), ("/c/granted", true)] {
            grant(folder.path(), path.as_ref(), writable).unwrap();
        }
        enforce(folder.path().into());
        let is_granted =
            |(path, writable): (&str, _)| check_granted(path.as_ref(), writable).is_ok();
        assert!(
            [("/a/b", false), ("/c/granted", true), ("/c/granted", false)]
                .into_iter()
                .all(is_granted)
        );
        let others = [("/a/b", true), ("/a", false), ("/c", true), ("/", false), ("x/a/b", false)];
        assert!(!others.into_iter().chain([("/a/../b", false)]).any(is_granted));
    }
}
