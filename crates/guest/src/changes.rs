//! What the workload has changed: the overlay's upper folder as an OCI layer.
//!
//! The kernel's `filesystems/overlayfs.rst` describes the marks in that folder.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use firesteel_proto::agent::{Exit, Output};
use firesteel_tar::{Attributes, Content, Entry, Kind, Member, OPAQUE, Packer, WHITEOUT, Walk};

use crate::identity;
use crate::link::Link;
use crate::rootfs::Disk;

const MARK: &[u8] = b"trusted.overlay.";

pub fn answer(disk: Result<&Disk>, mount_points: &[String], link: &mut Link) -> io::Result<()> {
    let sent = disk.and_then(|disk| {
        let [upper, lower] = disk.layers();
        let etc = Path::new("/etc").canonicalize()?.strip_prefix("/")?.into();
        let real = |path: &String| {
            Some(Path::new(path).canonicalize().ok()?.strip_prefix("/").ok()?.into())
        };
        let (walk, points) =
            (Walk::new(upper.clone(), ""), mount_points.iter().filter_map(real).collect());
        let changes = Changes { walk, upper, lower, etc, points, due: None };
        Ok(Packer::new(changes).pour(&mut |bytes| link.send(bytes))?)
    });
    link.answer(sent.map(|()| Output::Exited(Exit::default())))
}

struct Changes {
    walk: Walk,
    upper: PathBuf,
    lower: PathBuf,
    /// Where /etc really is. Like all paths here, it is relative to the root.
    etc: PathBuf,
    points: Vec<PathBuf>,
    /// The whiteout that follows an opaque folder.
    due: Option<Member>,
}

impl Iterator for Changes {
    type Item = Result<Member>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Some(due) = self.due.take() {
            return Some(Ok(due));
        }
        loop {
            let path = self.walk.next_path()?;
            if let Some(member) = self.change(&path).transpose() {
                return Some(member);
            }
        }
    }
}

impl Changes {
    fn change(&mut self, path: &Path) -> Result<Option<Member>> {
        let is_root = path.as_os_str().is_empty();
        if !is_root && self.is_ours(path)? {
            return Ok(None);
        }
        let below = || self.lower.join(path).symlink_metadata();
        let mut member = match self.walk.enter(path)? {
            Some(member) if member.entry.kind != Kind::DELETED => member,
            // A layer cannot hold a socket, which may have taken the place of a file.
            _ => {
                let name = [WHITEOUT, path.file_name().unwrap_or_default().as_bytes()].concat();
                return Ok(below().is_ok().then(|| whiteout(path.parent().unwrap_or(path), &name)));
            }
        };
        member.entry.check_for_layer()?;
        // The kernel marks folders that are merely new too.
        if take_marks(&mut member.entry.attributes)? && below().is_ok_and(|found| found.is_dir()) {
            self.due = Some(whiteout(path, OPAQUE));
        }
        if member.entry.kind == Kind::Folder {
            member.entry.path.extend(if is_root { &b"./"[..] } else { b"/" });
        }
        Ok(Some(member).filter(|_| !is_root || self.has_new_attributes(path).unwrap_or(true)))
    }

    /// Whether the path is in the upper folder only because it was furnished, or mounted on.
    fn is_ours(&self, path: &Path) -> Result<bool> {
        if ["proc", "sys", "dev"].iter().any(|name| path == Path::new(name)) {
            return Ok(true);
        }
        if let Ok(name) = path.strip_prefix(&self.etc) {
            let (name, full) = (Path::new("/etc").join(name), self.upper.join(path));
            if identity::FILES.into_iter().any(|covered| name == Path::new(covered)) {
                return Ok(full.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() == 0));
            }
            if name == Path::new("/etc/mtab") {
                return Ok(full.read_link().is_ok_and(|to| to == Path::new("/proc/mounts")));
            }
        }
        let is_on_the_way = self.points.iter().chain([&self.etc]).any(|end| end.starts_with(path));
        if is_on_the_way
            && let found = self.upper.join(path).symlink_metadata()?
            && !found.is_dir()
        {
            return Ok(found.is_file()
                && found.len() == 0
                && self.points.iter().any(|point| point == path));
        }
        if !is_on_the_way || self.has_new_attributes(path)? {
            return Ok(false);
        }
        for child in fs::read_dir(self.upper.join(path))? {
            if !self.is_ours(&path.join(child?.file_name()))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a folder differs from the image's in more than its time and its content.
    fn has_new_attributes(&self, path: &Path) -> Result<bool> {
        let read = |layer: &Path| {
            let path = layer.join(path);
            let mut attributes = Attributes::of(&path, &path.symlink_metadata()?)?;
            let is_opaque = take_marks(&mut attributes)?;
            anyhow::Ok((Attributes { mtime: 0, ..attributes }, is_opaque))
        };
        let (now, is_opaque) = read(&self.upper)?;
        Ok(match read(&self.lower) {
            Ok((before, _)) => is_opaque || now != before,
            Err(_) => now != Attributes { mode: 0o755, ..Attributes::default() },
        })
    }
}

fn whiteout(folder: &Path, name: &[u8]) -> Member {
    let path = folder.join(std::ffi::OsStr::from_bytes(name)).as_os_str().as_bytes().into();
    let (kind, attributes) = (Kind::File(Content::whole(0)), Attributes::default());
    Member { entry: Entry { path, kind, attributes }, file: None }
}

/// Leaves the attributes that the workload sees, and says whether the folder was marked opaque.
fn take_marks(attributes: &mut Attributes) -> Result<bool> {
    let (mut kept, mut is_opaque) = (Vec::new(), false);
    for (name, value) in std::mem::take(&mut attributes.xattrs) {
        match name.strip_prefix(MARK) {
            None => kept.push((name, value)),
            Some(escaped) if let Some(own) = escaped.strip_prefix(b"overlay.") => {
                kept.push(([MARK, own].concat(), value));
            }
            Some(mark) => {
                // The overlay is mounted without the features that leave these.
                ensure!(mark != b"redirect" && mark != b"metacopy", "the overlay has redirects");
                is_opaque |= mark == b"opaque" && value == b"y";
            }
        }
    }
    attributes.xattrs = kept.into();
    Ok(is_opaque)
}
