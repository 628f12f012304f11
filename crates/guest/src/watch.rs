//! Reports the changes to a file or a folder.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use firesteel_proto::files::Change;
use firesteel_proto::frame;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::stdio::stdin;

pub struct Watch {
    events: OwnedFd,
    paths: BTreeMap<i32, PathBuf>,
    recursive: bool,
}

impl Watch {
    pub fn new(path: &Path, recursive: bool) -> io::Result<Self> {
        let mut watch = Self {
            events: inotify::init(CreateFlags::CLOEXEC)?,
            paths: BTreeMap::new(),
            recursive,
        };
        watch.add(path, &mut |_| Ok(())).map(|()| watch)
    }

    /// `found` is told of all that is below `top` already.
    fn add(
        &mut self,
        top: &Path,
        found: &mut dyn FnMut(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let flags = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::DELETE_SELF;
        let mut pending = vec![top.to_owned()];
        while let Some(path) = pending.pop() {
            match inotify::add_watch(&self.events, &path, flags) {
                Err(rustix::io::Errno::NOENT) if !self.paths.is_empty() => continue,
                added => self.paths.insert(added?, path.clone()),
            };
            let Some(Ok(entries)) = self.recursive.then(|| path.read_dir()) else { continue };
            for entry in entries.flatten() {
                found(&entry.path())?;
                pending.extend(entry.file_type()?.is_dir().then(|| entry.path()));
            }
        }
        Ok(())
    }

    /// Returns when stdin ends.
    pub fn report(mut self, output: &File) -> io::Result<()> {
        let tell = |change: fn(String) -> Change, path: &Path| {
            frame::send(output, &change(path.to_string_lossy().into()))
        };
        let (events, mut buffer) = (self.events.try_clone()?, [MaybeUninit::uninit(); 4096]);
        let (mut reader, input) = (inotify::Reader::new(&events, &mut buffer), stdin());
        loop {
            if reader.is_buffer_empty() {
                let mut fds =
                    [PollFd::new(&input, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
                poll(&mut fds, None)?;
                if !fds[0].revents().is_empty() {
                    return Ok(());
                }
            }
            let event = reader.next()?;
            let has = |flags| event.events().intersects(flags);
            let Some(mut path) = self.paths.get(&event.wd()).cloned() else {
                if has(ReadFlags::QUEUE_OVERFLOW) {
                    frame::send(output, &Change::Overflow)?;
                }
                continue;
            };
            path.extend(event.file_name().map(|name| OsStr::from_bytes(name.to_bytes())));
            let is_top = self.paths.keys().next() == Some(&event.wd());
            if has(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
                tell(Change::Created, &path)?;
                if self.recursive && has(ReadFlags::ISDIR) {
                    self.add(&path, &mut |path| tell(Change::Created, path))?;
                }
            } else if has(ReadFlags::MOVED_FROM) {
                tell(Change::MovedAway, &path)?;
            } else if has(ReadFlags::DELETE) || is_top && has(ReadFlags::DELETE_SELF) {
                tell(Change::Removed, &path)?;
            } else if has(ReadFlags::MODIFY) {
                tell(Change::Written, &path)?;
            } else if has(ReadFlags::ATTRIB) {
                tell(Change::Attributes, &path)?;
            } else if has(ReadFlags::IGNORED) {
                self.paths.remove(&event.wd());
            }
        }
    }
}
