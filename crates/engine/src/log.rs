//! A VM's log: the last of what its workload has written, in two files that take turns.
//!
//! Each file is [`HEADER`] and then frames of [`Entry`].

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use firesteel_proto::frame::{self, Bytes, Inbox};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::folder::{Folder, if_found};
use crate::session::Stream;

const HEADER: &[u8] = b"firesteel-log 1\n";
pub const CURRENT: &str = "log";
pub const PREVIOUS: &str = "log.previous";
/// So a log holds between this much and twice this much of the latest output.
const FILE_SIZE: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
pub struct Entry<'a> {
    pub time: SystemTime,
    pub stream: Stream,
    #[serde(borrow)]
    pub bytes: Bytes<'a>,
}

#[derive(Default)]
pub struct Writer {
    /// Opened by the first output, with the length of its whole entries.
    file: Option<(File, u64)>,
}

impl Writer {
    /// An entry that the disk has no room for is left out, and the workload carries on.
    pub fn append(&mut self, folder: &Folder, stream: Stream, bytes: &[u8]) {
        let entry = Entry { time: SystemTime::now(), stream, bytes: Bytes(bytes) };
        if self.try_append(folder, &entry).is_err() {
            self.file = None;
        }
    }

    fn try_append(&mut self, folder: &Folder, entry: &Entry<'_>) -> Result<()> {
        if self.file.take_if(|(_, length)| *length >= FILE_SIZE).is_some() {
            folder.rename(CURRENT, PREVIOUS)?;
        }
        let (file, length) = match &mut self.file {
            Some(open) => open,
            None => self.file.insert(open_for_more(folder)?),
        };
        let mut bytes = if *length == 0 { HEADER.into() } else { Vec::new() };
        frame::encode(&mut bytes, entry)?;
        file.write_all_at(&bytes, *length)?;
        *length += bytes.len() as u64;
        Ok(())
    }
}

/// Drops the end of an entry that a crash or a full disk has cut.
fn open_for_more(folder: &Folder) -> Result<(File, u64)> {
    let mut file = folder.open_file(CURRENT, OFlags::RDWR | OFlags::CREATE)?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let mut rest = bytes.strip_prefix(HEADER).unwrap_or(&bytes);
    while let Some((length, body)) = rest.split_first_chunk()
        && let length @ 1.. = u32::from_le_bytes(*length) as usize
        && let Some(next) = body.get(length..)
    {
        rest = next;
    }
    let whole = (bytes.len() - rest.len()) as u64;
    if !rest.is_empty() {
        file.set_len(whole)?;
    }
    Ok((file, whole))
}

pub struct Reader {
    /// The file in hand, and what has been read of it.
    file: Option<(File, Inbox)>,
}

impl Reader {
    pub fn new() -> Self {
        Self { file: None }
    }

    /// Gives `take` every entry that has been written since the last call.
    pub fn catch_up(
        &mut self,
        folder: &Folder,
        mut take: impl FnMut(Entry<'_>) -> Result<()>,
    ) -> Result<()> {
        // Opened in this order, the two are neighbours or the same, even if they swap meanwhile.
        let (current, previous) =
            (if_found(folder.read_file(CURRENT))?, if_found(folder.read_file(PREVIOUS))?);
        let inode = |file: &File| file.metadata().map(|file| file.ino());
        let mut files = Vec::from_iter([previous, current].into_iter().flatten());
        files.dedup_by_key(|file| inode(file).ok());
        if let Some((held, _)) = &self.file {
            let held = inode(held)?;
            files.drain(
                ..files
                    .iter()
                    .rposition(|file| inode(file).ok() == Some(held))
                    .map_or(0, |at| at + 1),
            );
        }
        self.drain(&mut take)?;
        for file in files {
            self.file = Some((file, Inbox::default()));
            self.drain(&mut take)?;
        }
        Ok(())
    }

    fn drain(&mut self, take: &mut impl FnMut(Entry<'_>) -> Result<()>) -> Result<()> {
        let Some((file, inbox)) = &mut self.file else { return Ok(()) };
        if file.stream_position()? == 0 {
            let mut header = [0; HEADER.len()];
            if file.read_exact_at(&mut header, 0).is_err() || header == [0; HEADER.len()] {
                return Ok(());
            }
            ensure!(header == HEADER, "the log is damaged, or a newer firesteel wrote it");
            file.seek_relative(HEADER.len() as i64)?;
        }
        // After a power cut, the file may end in zeros.
        while let Ok(Some(entry)) = inbox.wait(&*file) {
            take(entry)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(reader: &mut Reader, folder: &Folder) -> Vec<(Stream, Vec<u8>)> {
        let mut entries = Vec::new();
        let take = |entry: Entry| {
            entries.push((entry.stream, entry.bytes.0.to_vec()));
            Ok(())
        };
        reader.catch_up(folder, take).unwrap();
        entries
    }

    fn folder() -> (tempfile::TempDir, Folder) {
        let temporary = tempfile::tempdir().unwrap();
        let folder = Folder::open(temporary.path()).unwrap();
        (temporary, folder)
    }

    #[test]
    fn format_1_is_read() {
        let (temporary, folder) = folder();
        std::fs::write(
            temporary.path().join(CURRENT),
            b"firesteel-log 1\n\x06\0\0\0\x09\0\x01\x02hi",
        )
        .unwrap();
        assert_eq!(read(&mut Reader::new(), &folder), [(Stream::Stderr, b"hi".to_vec())]);
    }

    #[test]
    fn a_follower_misses_nothing_and_the_log_stays_bounded() {
        let (_temporary, folder) = folder();
        let (mut writer, mut follower, mut seen) = (Writer::default(), Reader::new(), Vec::new());
        for number in 0..=250 {
            writer.append(&folder, Stream::Stdout, &[number; 128 << 10]);
            if number % 50 == 0 {
                seen.extend(read(&mut follower, &folder).iter().map(|(_, bytes)| bytes[0]));
            }
        }
        assert!(seen.into_iter().eq(0..=250));
        let kept = read(&mut Reader::new(), &folder);
        assert!(kept.iter().map(|(_, bytes)| bytes[0]).eq(128..=250));
    }

    #[test]
    fn a_cut_entry_is_dropped_and_the_log_goes_on() {
        for cut in [1, 9, 25, 50] {
            let (_temporary, folder) = folder();
            let mut writer = Writer::default();
            writer.append(&folder, Stream::Stdout, &[1; 100]);
            writer.append(&folder, Stream::Stdout, &[2; 40]);
            let (file, length) = writer.file.unwrap();
            file.set_len(length - cut).unwrap();
            Writer::default().append(&folder, Stream::Stderr, b"after");
            let expected = [(Stream::Stdout, vec![1; 100]), (Stream::Stderr, b"after".to_vec())];
            assert_eq!(read(&mut Reader::new(), &folder), expected);
        }
    }
}
