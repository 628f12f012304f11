//! Framing on a byte stream: a little-endian `u32` length, then one postcard-encoded message.
//!
//! The other end may be hostile, so a frame's length is checked before anything is allocated.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::BorrowedFd;

use rustix::pipe::{SpliceFlags, splice};
use serde::{Deserialize, Serialize};

/// The longest message. It holds the largest command line and environment that Linux can execute.
pub const MAX_FRAME: usize = 8 << 20;
const HEADER: usize = size_of::<u32>();
const FIRST_READ: usize = 2048;

fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("bad message: {}", error.to_string()))
}

/// What was sent as [`Bytes`], for a reader that cannot lend them.
pub struct Chunk(pub Vec<u8>);

impl<'de> Deserialize<'de> for Chunk {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(input).map(|bytes| Self(bytes.into()))
    }
}

/// Appends the frame for `message` to `out`.
pub fn encode<T: Serialize>(out: &mut Vec<u8>, message: &T) -> io::Result<()> {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER]);
    postcard::to_io(message, &mut *out).map_err(invalid)?;
    let length = out.len() - start - HEADER;
    if length > MAX_FRAME {
        out.truncate(start);
        return Err(invalid(format_args!("{length} bytes is over the limit of {MAX_FRAME}")));
    }
    out[start..start + HEADER].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(())
}

/// Writes one frame to a blocking stream.
pub fn send<T: Serialize>(mut stream: impl Write, message: &T) -> io::Result<()> {
    let mut frame = Vec::new();
    encode(&mut frame, message)?;
    stream.write_all(&frame)
}

/// The frame for `message` up to its last field, which is given empty and is to be `length`
/// [`Bytes`]. Those can then be written from where they are.
fn head<T: Serialize>(message: &T, length: usize) -> io::Result<Vec<u8>> {
    let mut head = Vec::with_capacity(16);
    encode(&mut head, message)?;
    head.pop();
    postcard::to_io(&length, &mut head).map_err(invalid)?;
    let header = ((head.len() - HEADER + length) as u32).to_le_bytes();
    head[..HEADER].copy_from_slice(&header);
    body_length(header).map(|_| head)
}

/// Like [`send`] for `wrap(Bytes(bytes))`, which must end with them. It does not copy them.
pub fn send_bytes<T: Serialize>(
    mut stream: impl Write,
    wrap: fn(Bytes<'static>) -> T,
    bytes: &[u8],
) -> io::Result<()> {
    let mut outbox = Outbox::default();
    outbox.pass(&mut stream, wrap, bytes)?;
    stream.write_all(&outbox.buffer)
}

fn body_length(header: [u8; HEADER]) -> io::Result<usize> {
    let length = u32::from_le_bytes(header) as usize;
    if length > MAX_FRAME {
        return Err(invalid(format_args!("{length} bytes is over the limit of {MAX_FRAME}")));
    }
    Ok(length)
}

/// Reads one frame from a blocking stream and not a byte more, so the stream can be handed on.
pub fn receive<T: for<'a> Deserialize<'a>>(mut stream: impl Read) -> io::Result<T> {
    let mut header = [0; HEADER];
    stream.read_exact(&mut header)?;
    let mut body = vec![0; body_length(header)?];
    stream.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(invalid)
}

/// Bytes read from a stream, taken out as whole messages. Messages may borrow from it.
#[derive(Default)]
pub struct Inbox {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Inbox {
    /// Reads once. Returns the byte count, which is 0 at the end of the stream.
    pub fn fill(&mut self, mut stream: impl Read) -> io::Result<usize> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        // The buffer starts small and grows with the frames: every touched page costs a fault.
        let frame = self.frame_length()?.unwrap_or(0);
        let wanted = frame.max(self.end) + FIRST_READ;
        if self.buffer.len() < wanted {
            self.buffer.resize(wanted, 0);
        }
        let count = stream.read(&mut self.buffer[self.end..])?;
        self.end += count;
        Ok(count)
    }

    fn frame_length(&self) -> io::Result<Option<usize>> {
        let header = self.buffer[self.start..self.end].first_chunk();
        header.map(|header| Ok(HEADER + body_length(*header)?)).transpose()
    }

    /// Whether [`Self::take`] has a message to give.
    pub fn has_message(&self) -> io::Result<bool> {
        Ok(self.frame_length()?.is_some_and(|length| length <= self.end - self.start))
    }

    /// The next message, if all of it has arrived.
    pub fn take<'a, T: Deserialize<'a>>(&'a mut self) -> io::Result<Option<T>> {
        let Some(length) = self.frame_length()?.filter(|&n| n <= self.end - self.start) else {
            return Ok(None);
        };
        let body = self.start + HEADER..self.start + length;
        self.start = body.end;
        postcard::from_bytes(&self.buffer[body]).map(Some).map_err(invalid)
    }

    /// The last `count` bytes of the message that was last taken, until the next [`Self::fill`].
    pub fn tail(&self, count: usize) -> &[u8] {
        &self.buffer[self.start - count..self.start]
    }

    /// Waits for the next message on a blocking stream. `None` is the end of the stream.
    pub fn wait<'a, T: Deserialize<'a>>(
        &'a mut self,
        mut stream: impl Read,
    ) -> io::Result<Option<T>> {
        while !self.has_message()? {
            match self.fill(&mut stream) {
                Ok(0) => return Ok(None),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        self.take()
    }
}

/// Frames waiting for room in a non-blocking stream.
#[derive(Default)]
pub struct Outbox {
    buffer: Vec<u8>,
    sent: usize,
}

impl Outbox {
    pub fn push<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.sent));
        encode(&mut self.buffer, message)
    }

    /// Pushes `wrap(Bytes(bytes))`, which must end with them. What the stream takes at once is
    /// written without a copy.
    pub fn pass<T: Serialize>(
        &mut self,
        mut stream: impl Write,
        wrap: fn(Bytes<'static>) -> T,
        bytes: &[u8],
    ) -> io::Result<()> {
        let head = head(&wrap(Bytes(&[])), bytes.len())?;
        let mut parts = &mut [IoSlice::new(&head), IoSlice::new(bytes)][..];
        self.buffer.drain(..std::mem::take(&mut self.sent));
        if self.buffer.is_empty() {
            match stream.write_vectored(parts) {
                Ok(count) => IoSlice::advance_slices(&mut parts, count),
                Err(error)
                    if [ErrorKind::WouldBlock, ErrorKind::Interrupted].contains(&error.kind()) => {}
                Err(error) => return Err(error),
            }
        }
        parts.iter().for_each(|part| self.buffer.extend_from_slice(part));
        Ok(())
    }

    /// Like [`Self::pass`] for `length` bytes that wait in `pipe`.
    pub fn pass_from<T: Serialize>(
        &mut self,
        stream: &File,
        wrap: fn(Bytes<'static>) -> T,
        pipe: BorrowedFd<'_>,
        mut length: usize,
    ) -> io::Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.sent));
        self.buffer.extend(head(&wrap(Bytes(&[])), length)?);
        self.flush(stream)?;
        if self.backlog() == 0 {
            // A failure comes again in the next flush.
            length -= splice(pipe, None, stream, None, length, SpliceFlags::NONBLOCK).unwrap_or(0);
        }
        let start = self.buffer.len();
        self.buffer.resize(start + length, 0);
        match rustix::io::read(pipe, &mut self.buffer[start..])? {
            count if count == length => Ok(()),
            _ => Err(ErrorKind::UnexpectedEof.into()),
        }
    }

    /// Bytes not yet written.
    pub fn backlog(&self) -> usize {
        self.buffer.len() - self.sent
    }

    /// Writes as much as the stream takes without blocking.
    pub fn flush(&mut self, mut stream: impl Write) -> io::Result<()> {
        while self.backlog() > 0 {
            match stream.write(&self.buffer[self.sent..]) {
                Ok(count) => self.sent += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// A byte slice that is encoded as one block, where `&[u8]` would go byte by byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Bytes<'a>(pub &'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// For `#[serde(with)]`: encodes a `Vec<u8>` as one block, like [`Bytes`].
pub mod block {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytes)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        <&[u8]>::deserialize(deserializer).map(<[u8]>::to_vec)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn messages_survive_any_split(messages in vec(vec(any::<u8>(), 0..5000), 0..8), step in 1..3000usize) {
            let (mut outbox, mut wire) = (Outbox::default(), Vec::new());
            for message in &messages {
                match message.len() % 2 {
                    0 => outbox.push(&Bytes(message))?,
                    _ => {
                        let mut narrow = io::Cursor::new(vec![0; step].into_boxed_slice());
                        outbox.pass(&mut narrow, |bytes| bytes, message)?;
                        wire.extend(&narrow.get_ref()[..narrow.position() as usize]);
                    }
                }
                outbox.flush(&mut wire)?;
            }
            let (mut inbox, mut received) = (Inbox::default(), Vec::new());
            for mut piece in wire.chunks(step) {
                while let Some(Bytes(message)) = inbox.wait(&mut piece)? {
                    received.push(message.to_vec());
                }
            }
            prop_assert_eq!(received, messages);
        }

        #[test]
        fn noise_stays_within_the_limit(noise in vec(any::<u8>(), 0..64)) {
            let (mut inbox, mut stream) = (Inbox::default(), &noise[..]);
            while let Ok(Some(_)) = inbox.wait::<crate::agent::Output>(&mut stream) {}
            prop_assert!(inbox.buffer.len() <= MAX_FRAME + HEADER + FIRST_READ);
        }
    }

    #[test]
    fn bytes_from_a_pipe_arrive_in_order_whatever_the_stream_takes() {
        let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
        [&near, &far].iter().for_each(|end| end.set_nonblocking(true).unwrap());
        let near = File::from(std::os::fd::OwnedFd::from(near));
        let (pipe, mut feed) = io::pipe().unwrap();
        let (mut outbox, mut inbox) = (Outbox::default(), Inbox::default());
        // Together they are more than the socket holds.
        let messages = Vec::from_iter((0..40).map(|n| vec![n; 50_000 + usize::from(n)]));
        for message in &messages {
            feed.write_all(message).unwrap();
            let pipe = std::os::fd::AsFd::as_fd(&pipe);
            outbox.pass_from(&near, |bytes| bytes, pipe, message.len()).unwrap();
        }
        assert!(outbox.backlog() > 0);
        for message in &messages {
            while !inbox.has_message().unwrap() {
                outbox.flush(&near).unwrap();
                inbox.fill(&far).unwrap();
            }
            assert!(inbox.take().unwrap() == Some(Bytes(message)));
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        let error = receive::<String>(&u32::MAX.to_le_bytes()[..]).unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }
}
