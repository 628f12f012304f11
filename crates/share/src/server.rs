//! The server's loop, and which code answers which request.

use std::collections::VecDeque;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use firesteel_proto::channel;
use firesteel_proto::vmm::LARGEST_STATE;
use rustix::fs::{AtFlags, FileType, RenameFlags};
use rustix::io::{Errno, Result};
use zerocopy::{Immutable, IntoBytes};

use crate::fuse::*;
use crate::listing::Listing;
use crate::locks::Locks;
use crate::nodes::{Nodes, Share, TRUST};
use crate::owners::Owners;

/// ASYNC_READ, ATOMIC_O_TRUNC, BIG_WRITES, AUTO_INVAL_DATA, DO_READDIRPLUS, READDIRPLUS_AUTO,
/// ASYNC_DIO, MAX_PAGES and HANDLE_KILLPRIV_V2. Without a write-back cache, the host sees each write
/// at once. Locks stay in the guest.
const FEATURES: u32 =
    1 | 1 << 3 | 1 << 5 | 1 << 12 | 1 << 13 | 1 << 14 | 1 << 15 | 1 << 22 | 1 << 28;

/// POSIX_LOCKS, FLOCK_LOCKS and INIT_EXT, and then DIRECT_IO_ALLOW_MMAP.
const FEATURES_AMONG_PEERS: [u32; 2] = [1 << 1 | 1 << 10 | 1 << 30, 1 << 4];

pub struct Server {
    pub nodes: Nodes,
    pub owners: Owners,
    /// Of the folders that are being read, the latest last.
    pub listings: VecDeque<Listing>,
    /// The device whose inode numbers are shown as they are.
    pub device: u64,
    lends: bool,
    /// Whether other guests have the same files, from servers of their own. Its guest then caches
    /// nothing of a file, and leaves its locks to the server.
    pub has_peers: bool,
    pub locks: Locks,
    /// The latest threads that were told to look a node up again, and those nodes.
    pub sent_back: VecDeque<(u32, u64)>,
    /// The answer in hand, and the file that goes with it.
    pub answer: Vec<u8>,
    lent: Option<Rc<OwnedFd>>,
}

impl Server {
    pub fn new(
        roots: impl Iterator<Item = (OwnedFd, bool)>,
        user: u32,
        lends: bool,
    ) -> Result<Self> {
        let shares =
            Vec::from_iter(roots.map(|(root, writable)| Share { root: root.into(), writable }));
        let device = rustix::fs::fstat(&shares.first().ok_or(Errno::INVAL)?.root)?.st_dev;
        let (listings, answer, lent, has_peers, locks, sent_back) = Default::default();
        let owners = Owners { user, workload: [0, 0] };
        Ok(Self {
            nodes: Nodes::new(shares)?,
            owners,
            listings,
            device,
            lends,
            has_peers,
            locks,
            sent_back,
            answer,
            lent,
        })
    }

    pub fn run(&mut self, mut socket: &UnixStream) -> io::Result<()> {
        let (mut input, mut buffer) = (BufReader::with_capacity(16 << 10, socket), Vec::new());
        let mut header = InHeader::default();
        while input.read_exact(header.as_mut_bytes()).is_ok() {
            let longest =
                if header.opcode == RESTORE { LARGEST_STATE.0 as usize } else { LONGEST_BODY };
            let length = (header.len as usize).checked_sub(size_of::<InHeader>());
            let length =
                length.filter(|&length| length <= longest).ok_or(ErrorKind::InvalidData)?;
            buffer.resize(buffer.len().max(length), 0);
            input.read_exact(&mut buffer[..length])?;
            self.handle(header, &buffer[..length]);
            match self.lent.take() {
                Some(file) => {
                    channel::write_with(socket, &self.answer, &[file.as_fd()]).map(drop)?
                }
                None if is_posted(header.opcode) => {}
                None => socket.write_all(&self.answer)?,
            }
        }
        Ok(())
    }

    /// Leaves the answer, with its header, in `self.answer`.
    pub fn handle(&mut self, request: InHeader, body: &[u8]) {
        const START: usize = size_of::<OutHeader>();
        self.answer.resize(START, 0);
        let error = self.dispatch(request, &mut Body(body)).map_or_else(
            |errno| {
                self.answer.truncate(START);
                -errno.raw_os_error()
            },
            |()| 0,
        );
        let header = OutHeader { len: self.answer.len() as u32, error, unique: request.unique };
        self.answer[..START].copy_from_slice(header.as_bytes());
    }

    /// For how many nanoseconds the guest may cache a node's name and attributes.
    pub fn trust(&self, attr: &Attr) -> u32 {
        let is_folder = FileType::from_raw_mode(attr.mode) == FileType::Directory;
        if self.has_peers && !is_folder { 0 } else { TRUST.subsec_nanos() }
    }

    pub fn put(&mut self, value: impl IntoBytes + Immutable) -> Result<()> {
        self.answer.extend_from_slice(value.as_bytes());
        Ok(())
    }

    fn dispatch(&mut self, request: InHeader, body: &mut Body<'_>) -> Result<()> {
        let (node, caller) = (request.node, [request.uid, request.gid]);
        match request.opcode {
            INIT => self.init(body.take()?),
            // A folder needs no handle. Without an answer here, Linux would cache its listing.
            OPENDIR => self.put(OpenOut::default()),
            DESTROY | RELEASEDIR => Ok(()),
            LOOKUP => self.lookup(node, body.name()?).and_then(|entry| self.put(entry)),
            FORGET => body.take().map(|count| self.nodes.forget(node, count)),
            BATCH_FORGET => {
                let [count, _]: [u32; 2] = body.take()?;
                (0..count).try_for_each(|_| {
                    body.take().map(|[node, count]: [u64; 2]| self.nodes.forget(node, count))
                })
            }
            GETATTR => self.get_attributes(node),
            SETATTR => self.set_attributes(node, body.take()?),
            STATFS => self.measure(node),
            READLINK => self.read_link(node),
            SYMLINK => self.symlink(node, caller, body.name()?, body.text()?),
            MKNOD => self.make_node(node, caller, body.take()?, body.name()?),
            MKDIR => self.make_folder(node, caller, body.take()?, body.name()?),
            CREATE => self.create(node, caller, body.take()?, body.name()?),
            LINK => self.link(body.take()?, node, body.name()?),
            UNLINK => self.remove(node, body.name()?, AtFlags::empty()),
            RMDIR => self.remove(node, body.name()?, AtFlags::REMOVEDIR),
            RENAME => self.rename(
                [node, body.take()?],
                [body.name()?, body.name()?],
                RenameFlags::empty(),
            ),
            RENAME2 => {
                let Rename2In { folder, flags, .. } = body.take()?;
                self.rename(
                    [node, folder],
                    [body.name()?, body.name()?],
                    RenameFlags::from_bits_retain(flags),
                )
            }
            OPEN => self.open(node, request.pid, body.take()?),
            RELEASE => self.release(node, body.take()?),
            FLUSH if self.has_peers => {
                body.take().map(|it: ReleaseIn| self.locks.drop_owner(node, it.lock_owner))
            }
            GETLK if self.has_peers => self.test_lock(node, body.take()?),
            SETLK if self.has_peers => self.set_lock(node, body.take()?),
            READ => self.read(node, body.take()?),
            WRITE => self.write(node, body.take()?, body.0),
            FSYNC => self.sync_file(node, body.take()?),
            FALLOCATE => self.allocate(node, body.take()?),
            COPY_FILE_RANGE => self.copy(node, body.take()?),
            READDIR | READDIRPLUS => self.list(node, body.take()?, request.opcode == READDIRPLUS),
            FSYNCDIR => self.sync_folder(node),
            SYNCFS => self.sync_all(),
            BORROW if self.lends => {
                self.file(node, body.take()?).map(|file| self.lent = Some(file))
            }
            SAVE => {
                let state = (self.owners.workload, self.nodes.save());
                postcard::to_io(&state, &mut self.answer).map(drop).or(Err(Errno::IO))
            }
            RESTORE => {
                let nodes;
                (self.owners.workload, nodes) =
                    postcard::from_bytes(body.0).or(Err(Errno::INVAL))?;
                self.nodes.restore(nodes)
            }
            // Linux then does without, and asks no more.
            _ => Err(Errno::NOSYS),
        }
    }

    fn init(&mut self, InitIn { major, flags, .. }: InitIn) -> Result<()> {
        if major != 7 {
            return Err(Errno::PROTO);
        }
        let [more, flags2] = if self.has_peers { FEATURES_AMONG_PEERS } else { [0; 2] };
        self.put(InitOut {
            major,
            minor: MINOR,
            max_readahead: u32::MAX,
            flags: flags & (FEATURES | more),
            flags2,
            max_background: 64,
            congestion_threshold: 48,
            max_write: LONGEST_TRANSFER as u32,
            time_gran: 1,
            max_pages: MOST_PAGES,
            ..InitOut::default()
        })
    }
}
