//! The files that the guest knows by number.
//!
//! A node holds no descriptor unless it is open, only its folder's number and its name. So there can
//! be millions, they can be saved, and one that the host has moved out of its share is out of reach.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use firesteel_proto::ByteSize;
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, Stat, fstat, openat2};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::fuse::{ROOT, check_name};
use crate::owners::Owner;
use crate::place::{kind, reopen};

/// How long the guest, and the server itself, rely on a name or on attributes without a new look.
/// Linux counts it in whole ticks, and so makes it 10 to 20 ms.
pub const TRUST: Duration = Duration::from_millis(10);
/// The shares' own nodes have the numbers after the root's, and all others start here.
const FIRST_FREE: u64 = 1 << 16;
/// About 2 million nodes. It keeps them within a machine's saved state.
const MOST_WEIGHT: usize = ByteSize::mib(256).0 as usize;
const NODE_WEIGHT: usize = 112;
const LONGEST_PATH: usize = 4095;

/// A device and an inode number.
type Identity = (u64, u64);

/// Differs whenever a file's content or attributes may.
pub type Stamp = (i64, i64, u64);

pub fn stamp(stat: &Stat) -> Stamp {
    (stat.st_size, stat.st_ctime, stat.st_ctime_nsec)
}

fn identity(stat: &Stat) -> Identity {
    (stat.st_dev, stat.st_ino)
}

#[derive(Default, Serialize, Deserialize)]
pub struct Node {
    pub share: usize,
    folder: u64,
    #[serde(with = "firesteel_proto::frame::block")]
    name: Vec<u8>,
    identity: Identity,
    /// The type bits of its mode.
    kind: u32,
    lookups: u64,
    /// How often it is open for reading alone, and for writing. The index is the guest's handle.
    pub opens: [u32; 2],
    pub owner: Option<Owner>,
    #[serde(skip)]
    pub files: [Option<Rc<OwnedFd>>; 2],
    /// The file as the guest last heard of it, and as it was when the guest began to cache its content.
    #[serde(skip)]
    pub told: Option<Stamp>,
    #[serde(skip)]
    pub cached: Option<Stamp>,
}

impl Node {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.kind)
    }

    pub fn open_file(&self) -> Option<Rc<OwnedFd>> {
        self.files.iter().flatten().next().cloned()
    }

    fn is(&self, stat: &Stat) -> bool {
        self.identity == identity(stat) && self.kind() == kind(stat)
    }
}

pub struct Share {
    pub root: Rc<OwnedFd>,
    pub writable: bool,
}

pub struct Nodes {
    pub shares: Vec<Share>,
    all: HashMap<u64, Node>,
    numbers: HashMap<(usize, Identity), u64>,
    next: u64,
    weight: usize,
    /// The folder that was last reached.
    recent: Option<(u64, Rc<OwnedFd>, Instant)>,
}

pub fn number_of_share(share: usize) -> u64 {
    ROOT + 1 + share as u64
}

impl Nodes {
    pub fn new(shares: Vec<Share>) -> Result<Self> {
        let (all, numbers) = Default::default();
        let mut nodes = Self { shares, all, numbers, next: FIRST_FREE, weight: 0, recent: None };
        for share in 0..nodes.shares.len() {
            let stat = fstat(&nodes.shares[share].root)?;
            let (identity, kind) = (identity(&stat), kind(&stat).as_raw_mode());
            nodes.insert(
                number_of_share(share),
                Node { share, identity, kind, ..Node::default() },
            )?;
        }
        Ok(nodes)
    }

    fn insert(&mut self, number: u64, node: Node) -> Result<()> {
        if self.weight + NODE_WEIGHT + node.name.len() > MOST_WEIGHT {
            return Err(Errno::NFILE);
        }
        self.weight += NODE_WEIGHT + node.name.len();
        self.numbers.insert((node.share, node.identity), number);
        self.all.insert(number, node);
        Ok(())
    }

    /// Linux answers ESTALE by looking the whole path up again.
    pub fn get(&mut self, number: u64) -> Result<&mut Node> {
        self.all.get_mut(&number).ok_or(Errno::STALE)
    }

    /// The node's share, if that can be changed.
    pub fn writable(&mut self, number: u64) -> Result<usize> {
        let share = self.get(number)?.share;
        self.shares[share].writable.then_some(share).ok_or(Errno::ROFS)
    }

    /// Notes that a file which the guest may know is now at `name` in `folder`.
    pub fn locate(&mut self, folder: u64, name: &[u8], stat: &Stat) -> Result<Option<u64>> {
        let share = self.get(folder)?.share;
        let Some(&number) = self.numbers.get(&(share, identity(stat))) else { return Ok(None) };
        let Some(node) = self.all.get_mut(&number).filter(|node| node.is(stat)) else {
            return Ok(None);
        };
        if number >= FIRST_FREE && (node.folder, &*node.name) != (folder, name) {
            let weight = self.weight + name.len() - node.name.len();
            self.weight =
                Some(weight).filter(|&weight| weight <= MOST_WEIGHT).ok_or(Errno::NFILE)?;
            (node.folder, node.name) = (folder, name.into());
        }
        Ok(Some(number))
    }

    /// Counts one lookup. A file that `is_new` gets a new node even if it has an old inode number.
    pub fn learn(&mut self, folder: u64, name: &[u8], stat: &Stat, is_new: bool) -> Result<u64> {
        if !is_new && let Some(number) = self.locate(folder, name, stat)? {
            let node = self.get(number)?;
            node.lookups = node.lookups.saturating_add(1);
            return Ok(number);
        }
        let (share, identity, kind) =
            (self.get(folder)?.share, identity(stat), kind(stat).as_raw_mode());
        let node = Node {
            share,
            folder,
            name: name.into(),
            identity,
            kind,
            lookups: 1,
            ..Node::default()
        };
        self.next += 1;
        self.insert(self.next, node).map(|()| self.next)
    }

    pub fn forget(&mut self, number: u64, lookups: u64) {
        let Some(node) = self.all.get_mut(&number).filter(|_| number >= FIRST_FREE) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            let key = (node.share, node.identity);
            self.weight -= NODE_WEIGHT + node.name.len();
            self.all.remove(&number);
            if self.numbers.get(&key) == Some(&number) {
                self.numbers.remove(&key);
            }
        }
    }

    /// Whatever is at the node's path now. The kernel keeps that beneath the share, and off every link.
    fn follow(&self, number: u64) -> Result<Rc<OwnedFd>> {
        let (mut names, mut at, mut length) = (Vec::new(), number, 0);
        while at >= FIRST_FREE {
            let node = self.all.get(&at).ok_or(Errno::STALE)?;
            names.push(&*node.name);
            (at, length) = (node.folder, length + node.name.len() + 1);
            if length > LONGEST_PATH {
                return Err(Errno::NAMETOOLONG);
            }
        }
        // Saved state could otherwise claim the rights of one share for a file of another.
        let share = self.all.get(&number).ok_or(Errno::STALE)?.share;
        if at != number_of_share(share) {
            return Err(Errno::STALE);
        }
        let root = &self.shares[share].root;
        if names.is_empty() {
            return Ok(root.clone());
        }
        names.reverse();
        let (flags, rules) =
            (OFlags::PATH | OFlags::NOFOLLOW, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
        match openat2(root, names.join(&b'/'), flags, Mode::empty(), rules) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Err(Errno::STALE),
            other => other.map(Rc::new),
        }
    }

    /// The node's file, if that is still at its path.
    pub fn find(&mut self, number: u64) -> Result<(Rc<OwnedFd>, Stat)> {
        let file = self.follow(number)?;
        let stat = fstat(&file)?;
        self.get(number)?.is(&stat).then_some((file, stat)).ok_or(Errno::STALE)
    }

    /// Like [`Self::find`], but an open file needs no path.
    pub fn reach(&mut self, number: u64) -> Result<(Rc<OwnedFd>, Stat)> {
        let file = match self.get(number)? {
            node if node.kind() == FileType::Directory => self.folder(number)?,
            node if let Some(file) = node.open_file() => file,
            _ => return self.find(number),
        };
        fstat(&file).map(|stat| (file, stat))
    }

    pub fn folder(&mut self, number: u64) -> Result<Rc<OwnedFd>> {
        if self.get(number)?.kind() != FileType::Directory {
            return Err(Errno::NOTDIR);
        }
        let now = Instant::now();
        match &self.recent {
            Some((recent, folder, since)) if *recent == number && now < *since + TRUST => {
                Ok(folder.clone())
            }
            _ => {
                let (folder, _) = self.find(number)?;
                Ok(self.recent.insert((number, folder, now)).1.clone())
            }
        }
    }

    pub fn save(&self) -> impl Serialize {
        (self.next, &self.all)
    }

    /// Takes on what [`Self::save`] gave, for the same shares or copies of them. It is not trusted.
    pub fn restore(&mut self, (next, saved): (u64, Vec<(u64, Node)>)) -> Result<()> {
        if self.next != FIRST_FREE || !(FIRST_FREE..1 << 62).contains(&next) {
            return Err(Errno::INVAL);
        }
        let (mut has_moved, mut numbers) = (vec![false; self.shares.len()], Vec::new());
        self.next = next;
        for (number, node) in saved {
            let moved = has_moved.get_mut(node.share).ok_or(Errno::INVAL)?;
            if number == number_of_share(node.share) {
                let own = self.get(number)?;
                if own.kind() != node.kind() {
                    return Err(Errno::NOTDIR);
                }
                (*moved, own.opens) = (own.identity != node.identity, node.opens);
            } else if (FIRST_FREE..=next).contains(&number) && !self.all.contains_key(&number) {
                check_name(&node.name)?;
                self.insert(number, node)?;
            } else {
                return Err(Errno::INVAL);
            }
            numbers.push(number);
        }
        self.numbers.retain(|(share, _), _| !has_moved[*share]);
        for number in numbers {
            // One that is not found is stale.
            let _ = self.take_up(number, &has_moved);
        }
        Ok(())
    }

    fn take_up(&mut self, number: u64, has_moved: &[bool]) -> Result<()> {
        let Node { share, opens, .. } = *self.get(number)?;
        if has_moved[share] {
            let identity = identity(&fstat(self.follow(number)?)?);
            self.get(number)?.identity = identity;
            self.numbers.insert((share, identity), number);
        }
        for handle in (0..2).filter(|&handle| opens[handle] > 0) {
            let (file, stat) = self.find(number)?;
            if kind(&stat) == FileType::RegularFile {
                let writes = handle == 1 && self.shares[share].writable;
                let file = reopen(&file, if writes { OFlags::RDWR } else { OFlags::RDONLY })?;
                self.get(number)?.files[handle] = Some(file.into());
            }
        }
        Ok(())
    }
}
