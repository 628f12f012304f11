//! The guest's end of `cp` and of other errands: this program once more, as a process beside the workload.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use firesteel_proto::agent::CHUNK;
use firesteel_proto::copy::Errand;
use firesteel_proto::frame;
use firesteel_tar::{Packer, Rules, Walk, unpack};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::stdin;

use crate::accounts::Accounts;
use crate::{building, code, dial, files, load};

/// Stdin, waited for. It cannot be made to block, since the agent writes to the same socket.
struct Connection;

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match rustix::io::read(stdin(), &mut *buffer) {
                Err(Errno::AGAIN) => poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None)?,
                result => return Ok(result?),
            };
        }
    }
}

fn path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

/// Without the search for line ends that the usual one makes.
pub fn stdout() -> io::Result<File> {
    Ok(io::stdout().as_fd().try_clone_to_owned()?.into())
}

pub fn run() -> Result<()> {
    let mut input = BufReader::with_capacity(CHUNK, Connection);
    match frame::receive(&mut input)? {
        Errand::Pack { path: root, name, follow } => {
            let tar = Packer::new(Walk::following(path(&root), path(&name), follow)?);
            Ok(tar.pour_into(&stdout()?)?)
        }
        Errand::Unpack { path: to, cargo, owner } => {
            let user = owner.map(|name| Accounts::read()?.resolve(&name)).transpose()?;
            let (keep_owners, owner) = (user.is_none(), user.map(|user| (user.uid, user.gid)));
            unpack(&mut input, path(&to), &cargo, Rules { trusted: true, keep_owners, owner })
                .map(drop)
        }
        Errand::Files(task) => files::run(&task, input),
        Errand::Dial(port) => dial::run(port, input),
        Errand::Code(order) => code::run(&order, input),
        Errand::Load => load::report(),
        Errand::Bind(binds) => binds.iter().try_for_each(building::bind),
        Errand::SshAgent(path) => building::relay_agent(&path, input),
        Errand::Fill { device, init } => building::fill(&device, &mut input, init.as_ref()),
    }
}
