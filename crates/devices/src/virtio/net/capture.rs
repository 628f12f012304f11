//! A copy of a guest's frames in the pcap format (draft-ietf-opsawg-pcap), sent as a process's output.

use std::io::{self, IoSlice};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use firesteel_net::{LONGEST_FRAME, VIRTIO_HEADER};
use firesteel_proto::agent::{Failure, FailureKind, Output};
use firesteel_proto::frame::{Bytes, Outbox};
use firesteel_proto::lock;
use zerocopy::IntoBytes;

/// A capture that falls this far behind ends, since one with gaps would mislead.
const MOST_BACKLOG: usize = 16 << 20;
/// With times in microseconds, and every number in this machine's byte order.
const MAGIC: u32 = 0xa1b2_c3d4;
const VERSION: [u16; 2] = [2, 4];
const ETHERNET: u32 = 1;

/// All of a guest's cards share it.
#[derive(Clone)]
pub struct Capture(pub(super) Arc<Mutex<Stream>>);

pub(super) struct Stream {
    pub socket: UnixStream,
    outbox: Outbox,
    has_ended: bool,
}

impl Capture {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let rest = [0, 0, LONGEST_FRAME as u32, ETHERNET];
        let header = [MAGIC.as_bytes(), VERSION.as_bytes(), rest.as_bytes()].concat();
        let mut outbox = Outbox::default();
        outbox.push(&Output::Stdout(Bytes(&header)))?;
        Ok(Self(Arc::new(Mutex::new(Stream { socket, outbox, has_ended: false }))))
    }

    /// Adds the `length` bytes that follow virtio's header in `frame`.
    pub(super) fn record<'a>(&self, frame: impl Iterator<Item = IoSlice<'a>>, length: usize) {
        let mut stream = lock(&self.0);
        if stream.has_ended || length > LONGEST_FRAME {
            return;
        }
        let mut bytes = Vec::with_capacity(VIRTIO_HEADER + length);
        for piece in frame {
            bytes
                .extend_from_slice(&piece[..piece.len().min(VIRTIO_HEADER + length - bytes.len())]);
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let header = [now.as_secs() as u32, now.subsec_micros(), length as u32, length as u32];
        let record = [header.as_bytes(), bytes.get(VIRTIO_HEADER..).unwrap_or_default()].concat();
        stream.has_ended = stream.outbox.backlog() > MOST_BACKLOG;
        let output = match stream.has_ended {
            true => Output::Failed(Failure {
                kind: FailureKind::Other,
                message: "the frames came faster than the capture could be written".into(),
            }),
            false => Output::Stdout(Bytes(&record)),
        };
        let _ = stream.outbox.push(&output);
    }

    /// Says whether there is reason to go on.
    pub(super) fn flush(&self) -> bool {
        let Stream { socket, outbox, has_ended } = &mut *lock(&self.0);
        outbox.flush(&*socket).is_ok() && !(*has_ended && outbox.backlog() == 0)
    }
}
