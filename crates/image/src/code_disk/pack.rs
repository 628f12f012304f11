//! Packs a folder as EROFS. Only names, content, links and who may execute a file go in.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use firesteel_proto::mounts::BAY;
use firesteel_tar::Attributes;

use crate::erofs::Metadata;
use crate::ignore::{Ignore, Position};
use crate::layer::{BLOCK, Stored};
use crate::tree::{Body, Folder, Node, ROOT, Tree};

const BUFFER: usize = 256 << 10;
/// All files get one time of the years 2000 to 2019, which follows from the content. With a fixed
/// one, caches that go by time and size would take a new version for the old.
const TIMES: std::ops::Range<i64> = 946_684_800..1_577_836_800;

struct Packer<'a> {
    ignore: Ignore,
    except: Option<&'a fs::Metadata>,
    tree: Tree,
    /// With their sizes, in the order of their data.
    files: Vec<(PathBuf, u64)>,
    blocks: u64,
}

/// Leaves out the file `except`.
pub fn pack(folder: &Path, except: Option<&fs::Metadata>, output: &File) -> Result<()> {
    ensure!(fs_err::metadata(folder)?.is_dir(), "it is no folder");
    let (ignore, tree) = (
        Ignore::read([".firesteelignore", ".dockerignore"].map(|name| folder.join(name)))?,
        Tree::empty(),
    );
    let mut packer = Packer { ignore, except, tree, files: Vec::new(), blocks: 0 };
    for (name, node) in packer.list(folder, &packer.ignore.root())? {
        packer.tree.link(ROOT, name.as_bytes(), node)?;
    }
    let Packer { mut tree, files, blocks, .. } = packer;

    let first = Metadata::plan(&tree)?.blocks;
    let mut output = BufWriter::with_capacity(BUFFER, output);
    output.seek(SeekFrom::Start(u64::from(first) * BLOCK))?;
    let (mut sum, mut buffer) = (flate2::Crc::new(), vec![0; BUFFER]);
    for (path, size) in &files {
        sum.update(path.strip_prefix(folder)?.as_os_str().as_bytes());
        copy(path, *size, &mut buffer, |bytes| {
            sum.update(bytes);
            output.write_all(bytes)
        })
        .with_context(|| path.display().to_string())?;
        output.write_all(&[0; BLOCK as usize][..(size.wrapping_neg() % BLOCK) as usize])?;
    }

    let time = TIMES.start + i64::from(sum.sum()) % (TIMES.end - TIMES.start);
    tree.nodes.iter_mut().for_each(|node| node.attributes.mtime = time);
    output.rewind()?;
    Metadata::plan(&tree)?.write(&mut output, first + blocks as u32, |_, block| first + block)?;
    Ok(output.flush()?)
}

fn copy(
    path: &Path,
    mut left: u64,
    buffer: &mut [u8],
    mut write: impl FnMut(&[u8]) -> io::Result<()>,
) -> Result<()> {
    // A link or a pipe may have taken its place since it was listed.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut file = File::options().read(true).custom_flags(flags).open(path)?;
    loop {
        let count = file.read(buffer)? as u64;
        ensure!(count <= left && (count > 0 || left == 0), "it changed while it was being read");
        if count == 0 {
            return Ok(());
        }
        write(&buffer[..count as usize])?;
        left -= count;
    }
}

impl Packer<'_> {
    /// Makes the nodes of what is in a folder.
    fn list(&mut self, folder: &Path, position: &Position) -> Result<Vec<(OsString, u32)>> {
        let mut entries = fs_err::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_cached_key(fs_err::DirEntry::file_name);
        let mut nodes = Vec::new();
        for entry in entries {
            let position =
                self.ignore.enter(position, &CString::new(entry.file_name().into_vec())?);
            nodes.extend(self.add(&entry, &position)?.map(|node| (entry.file_name(), node)));
        }
        Ok(nodes)
    }

    fn add(&mut self, entry: &fs_err::DirEntry, position: &Position) -> Result<Option<u32>> {
        let (is_ignored, mut children) = (self.ignore.excludes(position), Vec::new());
        if entry.file_type()?.is_dir() && (!is_ignored || self.ignore.may_except_within(position)) {
            children = self.list(&entry.path(), position)?;
        }
        if is_ignored && children.is_empty() {
            return Ok(None);
        }
        let (found, identity) = (entry.metadata()?, |it: &fs::Metadata| (it.dev(), it.ino()));
        let body = if found.is_dir() {
            Body::Folder(Folder::default())
        } else if found.is_symlink() {
            Body::Symlink(fs_err::read_link(entry.path())?.into_os_string().into_vec().into())
        } else if found.is_file() && self.except.map(identity) != Some(identity(&found)) {
            let (size, first_block) = (found.len(), self.blocks as u32);
            self.blocks += size.div_ceil(BLOCK);
            ensure!(self.blocks <= BAY.0 / BLOCK, "it is larger than the limit of {BAY}");
            self.files.push((entry.path(), size));
            Body::File { layer: 0, stored: Stored { size, first_block, ..Stored::default() } }
        } else {
            return Ok(None);
        };
        let mode = if found.is_dir() || found.mode() & 0o100 != 0 { 0o755 } else { 0o644 };
        let node =
            self.tree.add(Node { attributes: Attributes { mode, ..Default::default() }, body })?;
        children
            .iter()
            .try_for_each(|(name, child)| self.tree.link(node, name.as_bytes(), *child))?;
        Ok(Some(node))
    }
}
