//! The errands of a build.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result};
use firesteel_proto::agent::Process;
use firesteel_proto::copy::{Bind, Cargo, Owner, read_agent_message};
use firesteel_proto::lock;
use firesteel_tar::{Rules, unpack};
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, unmount};

use crate::{boot, mounts, standalone};

pub fn bind(Bind { source, target, writable, owner }: &Bind) -> Result<()> {
    let bind = || -> io::Result<()> {
        if let Some(Owner { uid, gid, mode }) = *owner {
            chown(source, Some(uid), Some(gid))?;
            fs::set_permissions(source, Permissions::from_mode(mode.into()))?;
        }
        mounts::make_point(target, fs::metadata(source)?.is_dir())?;
        mount_bind(source, target)?;
        if *writable { Ok(()) } else { Ok(mounts::set_writable(target, false)?) }
    };
    bind().with_context(|| format!("cannot mount {target}"))
}

pub fn relay_agent(path: &str, answers: impl Read + Send) -> Result<()> {
    let (listener, answers) = (UnixListener::bind(path)?, &Mutex::new(answers));
    let send = |bytes: &[u8]| io::stdout().write_all(bytes).and_then(|()| io::stdout().flush());
    send(&[0])?;
    let serve = |number: u32, mut caller: UnixStream| -> io::Result<()> {
        loop {
            let question = read_agent_message(&caller)?;
            let mut answers = lock(answers);
            send(&[&number.to_be_bytes(), &question[..]].concat())?;
            match read_agent_message(&mut *answers)? {
                answer if answer == [0; 4] => return Ok(()),
                answer => caller.write_all(&answer)?,
            }
        }
    };
    thread::scope(|scope| {
        for (number, caller) in (0..).zip(listener.incoming()) {
            let caller = caller?;
            scope.spawn(move || serve(number, caller));
        }
        Ok(())
    })
}

pub fn fill(device: &str, tar: &mut dyn BufRead, init: Option<&Process>) -> Result<()> {
    const PLACE: &str = "/dev/.disk";
    boot::mount(device, PLACE, "ext4", MountFlags::empty(), c"noinit_itable")?;
    unpack(
        tar,
        PLACE.as_ref(),
        &Cargo::Archive,
        Rules { trusted: true, keep_owners: true, owner: None },
    )?;
    // The image's links are to be followed within it.
    let mut own = fs::File::open("/proc/self/exe")?;
    let outside = fs::File::open("/")?;
    rustix::process::chroot(PLACE)?;
    ["/dev", "/proc", "/sys"].into_iter().try_for_each(fs::create_dir_all)?;
    if let Some(process) = init {
        standalone::install(&mut own, process).context("cannot add /sbin/init")?;
    }
    rustix::process::fchdir(outside).and_then(|()| rustix::process::chroot("."))?;
    Ok(unmount(PLACE, UnmountFlags::empty())?)
}
