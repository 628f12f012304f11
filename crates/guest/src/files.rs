//! The guest's end of the errands on single files.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use firesteel_proto::agent::FailureKind;
use firesteel_proto::files::{Action, Entry, Task, Verdict};
use firesteel_proto::{frame, random};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::Serialize;

use crate::accounts::Accounts;
use crate::copy::stdout;
use crate::watch::Watch;

pub fn run(task: &Task, input: impl Read) -> Result<()> {
    let path = Path::new(&task.path);
    match &task.action {
        Action::Stat => answer(task, entry(path)),
        &Action::Chmod(mode) => {
            let changed = fs::set_permissions(path, Permissions::from_mode(mode.into()));
            answer(task, changed.and_then(|()| entry(path)))
        }
        Action::MakeFolder => {
            answer(task, make_folder(path, &task.owner).and_then(|()| entry(path)))
        }
        &Action::Write { mode } => answer(task, write(path, mode, &task.owner, input)),
        Action::Read => match open(path) {
            Ok(mut file) => answer(task, Ok(()))
                .and_then(|()| Ok(io::copy(&mut file, &mut stdout()?).map(drop)?)),
            Err(error) => answer::<()>(task, Err(error)),
        },
        Action::List { after, count } => answer(task, list(path, after, *count as usize)),
        Action::Move { to, replace } => answer(task, rename(path, to, *replace)),
        Action::Remove { recursive } => answer(task, remove(path, *recursive)),
        &Action::Watch { recursive } => match Watch::new(path, recursive) {
            Ok(watch) => answer(task, Ok(())).and_then(|()| Ok(watch.report(&stdout()?)?)),
            Err(error) => answer::<()>(task, Err(error)),
        },
    }
}

fn answer<T: Serialize>(task: &Task, result: io::Result<T>) -> Result<()> {
    let verdict: Verdict<T> = result.map_err(|error| {
        let kind = match error.kind() {
            ErrorKind::NotFound => FailureKind::Missing,
            ErrorKind::AlreadyExists => FailureKind::Taken,
            ErrorKind::DirectoryNotEmpty => FailureKind::WrongState,
            _ => FailureKind::Other,
        };
        kind.saying(format_args!("{}: {error}", task.path))
    });
    Ok(frame::send(stdout()?, &verdict)?)
}

fn entry(path: &Path) -> io::Result<Entry> {
    static ACCOUNTS: LazyLock<Accounts> = LazyLock::new(|| Accounts::read().unwrap_or_default());
    let found = path.symlink_metadata()?;
    let [user, group] = ACCOUNTS.names(found.uid(), found.gid());
    let target = found.is_symlink().then(|| path.read_link()).transpose()?;
    Ok(Entry {
        name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into(),
        mode: found.mode(),
        size: found.len(),
        uid: found.uid(),
        gid: found.gid(),
        user,
        group,
        leads_to_folder: found.is_dir() || found.is_symlink() && path.is_dir(),
        modified: found.mtime(),
        target: target.map(|path| path.to_string_lossy().into()),
    })
}

fn list(path: &Path, after: &str, count: usize) -> io::Result<Vec<Entry>> {
    let mut names =
        path.read_dir()?.map(|it| Ok(it?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| *name.to_string_lossy() > *after);
    names.sort_by_cached_key(|name| name.to_string_lossy().into_owned());
    // One may have gone since.
    Ok(names.iter().flat_map(|name| entry(&path.join(name))).take(count).collect())
}

fn no_file() -> io::Error {
    io::Error::other("it is no regular file")
}

fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(no_file()) }
}

fn ids(owner: &str) -> io::Result<(u32, u32)> {
    let user = Accounts::read().and_then(|accounts| accounts.resolve(owner));
    user.map(|user| (user.uid, user.gid)).map_err(io::Error::other)
}

fn make_folder(path: &Path, owner: &str) -> io::Result<()> {
    let missing = Vec::from_iter(path.ancestors().take_while(|it| !it.is_dir()));
    missing.into_iter().rev().try_for_each(|folder| match fs::create_dir(folder) {
        Err(_) if folder.is_dir() => Ok(()),
        made => made
            .and_then(|()| ids(owner))
            .and_then(|(uid, gid)| chown(folder, Some(uid), Some(gid))),
    })
}

/// A reader sees the old content or all of the new. A file that exists keeps its owner and its mode.
fn write(path: &Path, mode: Option<u16>, owner: &str, mut input: impl Read) -> io::Result<Entry> {
    let real = path.canonicalize().unwrap_or(path.into());
    let ((uid, gid), usual) = match real.metadata() {
        Ok(old) if old.is_file() => ((old.uid(), old.gid()), old.mode()),
        Ok(_) => return Err(no_file()),
        Err(_) => (ids(owner)?, 0o644),
    };
    let folder = real.parent().ok_or_else(no_file)?;
    make_folder(folder, owner)?;
    let draft = folder.join(format!(".upload-{:x}", u64::from_ne_bytes(random())));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let mut fill = || {
        while let chunk @ [_, ..] = &frame::receive::<frame::Chunk>(&mut input)?.0[..] {
            file.write_all(chunk)?;
        }
        fchown(&file, Some(uid), Some(gid))?;
        file.set_permissions(Permissions::from_mode(mode.map_or(usual, u32::from)))?;
        fs::rename(&draft, &real)
    };
    fill().inspect_err(|_| drop(fs::remove_file(&draft)))?;
    entry(&real)
}

fn rename(path: &Path, to: &str, replace: bool) -> io::Result<()> {
    let flags = if replace { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
    Ok(renameat_with(CWD, path, CWD, to, flags)?)
}

fn remove(path: &Path, recursive: bool) -> io::Result<()> {
    match (path.symlink_metadata()?.is_dir(), recursive) {
        (false, _) => fs::remove_file(path),
        (true, false) => fs::remove_dir(path),
        (true, true) if path.canonicalize()? == Path::new("/") => {
            Err(io::Error::other("it is the root"))
        }
        (true, true) => fs::remove_dir_all(path),
    }
}
