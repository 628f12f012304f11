//! A tree of files that a step reads: a folder of the host, or layers.
//!
//! Paths start at its root and have no slash there. Links are followed here and only here, as if
//! the tree were the root, and so none leads out of it.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use firesteel_image::{Ignore, Layer, Position, View};
use firesteel_proto::lock;
use firesteel_tar::{Attributes, Content, Kind, shown};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

/// Linux's MAXSYMLINKS.
const MOST_LINKS: usize = 40;
/// Times come from a clock this coarse, so a file that has just changed may change again unseen.
const TICK: Duration = Duration::from_millis(50);

pub enum Files {
    Folder(Folder),
    Layers(View),
}

pub struct Folder {
    path: PathBuf,
    root: File,
    ignore: Ignore,
    /// The folder whose entry was last looked at.
    recent: Mutex<(Vec<u8>, Position)>,
}

#[derive(Clone)]
pub struct Node {
    pub kind: Kind,
    pub attributes: Attributes,
    /// The same for all names of one file, where it may have several.
    pub identity: Option<(u64, u64)>,
    /// With the rest, it differs whenever the content may. `None` promises nothing.
    pub version: Option<[u64; 3]>,
}

pub fn join(folder: &[u8], name: &[u8]) -> Vec<u8> {
    if folder.is_empty() || name.is_empty() {
        [folder, name].concat()
    } else {
        [folder, name].join(&b'/')
    }
}

pub fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}

/// A path's folder and its last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter()
        .rposition(|&byte| byte == b'/')
        .map_or((b"", path), |at| (&path[..at], &path[at + 1..]))
}

/// `path` with each link replaced by its target. `link` gives the target of a path that is a link.
pub fn resolve(path: &[u8], link: impl Fn(&[u8]) -> Result<Option<Vec<u8>>>) -> Result<Vec<u8>> {
    let (mut pending, mut done, mut links) =
        (Vec::from_iter(names(path).rev().map(Vec::from)), Vec::new(), 0);
    while let Some(name) = pending.pop() {
        let next = join(&done, &name);
        match &name[..] {
            b"." => {}
            b".." => done.truncate(split(&done).0.len()),
            _ if let Some(target) = link(&next)? => {
                links += 1;
                ensure!(links <= MOST_LINKS, "{} runs through a loop of links", shown(path));
                done.retain(|_| !target.starts_with(b"/"));
                pending.extend(names(&target).rev().map(Vec::from));
            }
            _ => done = next,
        }
    }
    Ok(done)
}

impl Files {
    pub fn of_layers(layers: Vec<Arc<Layer>>) -> Result<Self> {
        View::new(layers).map(Self::Layers)
    }

    pub fn of_folder(path: &Path, ignore: Ignore) -> Result<Self> {
        let (path, recent) = (fs_err::canonicalize(path)?, Mutex::new((Vec::new(), ignore.root())));
        ensure!(path.is_dir(), "{} is no folder", path.display());
        Ok(Self::Folder(Folder { root: fs_err::File::open(&path)?.into(), path, ignore, recent }))
    }

    /// The folder that `path` leads to, as a tree of its own.
    pub fn narrow(self, path: &str) -> Result<Self> {
        match (self.follow(path.as_bytes())?, &self) {
            (Some((real, Node { kind: Kind::Folder, .. })), Self::Folder(folder)) => {
                Self::of_folder(&folder.full(&real), Ignore::default())
            }
            _ => bail!("it has no folder {path}"),
        }
    }

    /// No name of `path` but the last may be a link.
    pub fn look(&self, path: &[u8]) -> Result<Option<Node>> {
        match self {
            Self::Folder(folder) => {
                folder.look(path).with_context(|| format!("cannot read {}", shown(path)))
            }
            Self::Layers(view) => Ok(view.find(names(path)).map(|number| {
                let (kind, attributes) = view.describe(number);
                Node { kind, attributes, identity: Some((0, number.into())), version: Some([0; 3]) }
            })),
        }
    }

    /// In order. It may have names that [`Self::look`] does not find.
    pub fn list(&self, path: &[u8]) -> Result<Vec<Vec<u8>>> {
        match self {
            Self::Folder(folder) => folder.list(path),
            Self::Layers(view) => {
                Ok(view.find(names(path)).map_or(Vec::new(), |number| view.names(number)))
            }
        }
    }

    /// The parts of a file, one after another.
    pub fn parts(&self, path: &[u8]) -> Result<Box<dyn Read + Send + '_>> {
        let open = || match self {
            Self::Folder(Folder { root, .. }) => {
                // A link or a pipe may have taken its place since it was looked at.
                let (flags, rules) = (
                    OFlags::NONBLOCK | OFlags::CLOEXEC,
                    ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
                );
                anyhow::Ok(Box::new(File::from(openat2(root, path, flags, Mode::empty(), rules)?))
                    as Box<dyn Read + Send>)
            }
            Self::Layers(view) => Ok(view.parts(view.find(names(path)).context("it is missing")?)),
        };
        open().with_context(|| format!("cannot read {}", shown(path)))
    }

    pub fn link(&self, path: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.look(path)?.and_then(|node| {
            if let Kind::Symlink(target) = node.kind { Some(target) } else { None }
        }))
    }

    /// What `path` leads to, and its own path.
    pub fn follow(&self, path: &[u8]) -> Result<Option<(Vec<u8>, Node)>> {
        let real = resolve(path, |path| self.link(path))?;
        Ok(self.look(&real)?.map(|node| (real, node)))
    }

    /// The start of the file that `path` leads to, if there is one.
    pub fn read(&self, path: &str, most: usize) -> Result<Option<Vec<u8>>> {
        let Some((real, Node { kind: Kind::File(_), .. })) = self.follow(path.as_bytes())? else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        self.parts(&real)?.take(most as u64).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }
}

impl Folder {
    fn full(&self, path: &[u8]) -> PathBuf {
        self.path.join(OsStr::from_bytes(path))
    }

    fn list(&self, path: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut names = fs_err::read_dir(self.full(path))?
            .map(|entry| Ok(entry?.file_name().into_vec()))
            .collect::<Result<Vec<_>>>()?;
        names.sort_unstable();
        Ok(names)
    }

    fn position(&self, path: &[u8]) -> Result<Position> {
        let enter =
            |at: Position, name: &[u8]| anyhow::Ok(self.ignore.enter(&at, &CString::new(name)?));
        let ((folder, name), mut recent) = (split(path), lock(&self.recent));
        if recent.0 != folder {
            *recent = (folder.into(), names(folder).try_fold(self.ignore.root(), enter)?);
        }
        Ok(self.ignore.enter(&recent.1, &CString::new(name)?))
    }

    /// A folder that is left out stays if an exception brings back something in it.
    fn is_ignored(&self, path: &[u8]) -> Result<bool> {
        let position = self.position(path)?;
        if path.is_empty() || !self.ignore.excludes(&position) {
            return Ok(false);
        }
        if self.ignore.may_except_within(&position)
            && self.full(path).symlink_metadata().is_ok_and(|it| it.is_dir())
        {
            for name in self.list(path)? {
                if !self.is_ignored(&join(path, &name))? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn look(&self, path: &[u8]) -> Result<Option<Node>> {
        if self.is_ignored(path)? {
            return Ok(None);
        }
        let full = self.full(path);
        let found = match full.symlink_metadata() {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            other => other?,
        };
        let kind = match found.file_type() {
            kind if kind.is_dir() => Kind::Folder,
            kind if kind.is_file() => Kind::File(Content::whole(found.len())),
            kind if kind.is_symlink() => {
                Kind::Symlink(full.read_link()?.into_os_string().into_vec())
            }
            kind if kind.is_fifo() => Kind::Fifo,
            _ => return Ok(None),
        };
        let mut attributes = Attributes { uid: 0, gid: 0, ..Attributes::of(&full, &found)? };
        // These speak of this host's users and labels.
        let is_local = |name: &[u8]| {
            [&b"system."[..], b"security.selinux", b"user.firesteel."]
                .iter()
                .any(|it| name.starts_with(it))
        };
        attributes.xattrs =
            attributes.xattrs.into_iter().filter(|(name, _)| !is_local(name)).collect();
        let changed =
            SystemTime::UNIX_EPOCH + Duration::new(found.ctime() as u64, found.ctime_nsec() as u32);
        let tick = if found.ctime_nsec() == 0 { Duration::from_secs(2) } else { TICK };
        let is_settled = changed.elapsed().is_ok_and(|age| age > tick);
        Ok(Some(Node {
            identity: (found.nlink() > 1).then_some((found.dev(), found.ino())),
            version: is_settled.then_some([
                found.ino(),
                found.ctime() as u64,
                found.ctime_nsec() as u64,
            ]),
            kind,
            attributes,
        }))
    }
}
