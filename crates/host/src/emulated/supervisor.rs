//! The process that owns one home's QEMU, and joins commands to processes inside it.
//!
//! Its descriptor 0 is the listening socket, which the command that started it has bound and
//! connected to. So commands queue up during the boot, and nobody polls.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use firesteel_proto::emulated::{Command, EXPOSED, HOME_MODE, IMAGES, Report};
use firesteel_proto::frame;
use firesteel_proto::mux::{Mux, StreamId};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::qemu::{Machine, Qemu, order};
use super::{Settings, exposed, grants};
use crate::seam::{Role, start_thread};

/// The hidden command that calls [`supervise`].
pub const SUPERVISOR_ROLE: &str = "emulated-host";

/// The frame before each [`Command`]. It changes with that, with [`Reply`], and with any message to
/// the role that [`supervise`] is given, since an emulated host keeps the one that it started with.
pub const VERSION: u32 = 4;

/// The first frame of the starter's connection.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub home: OsString,
    pub qemu: OsString,
    pub kernel: OsString,
    pub settings: Settings,
}

/// The answer to a [`Command`]. After `Ok`, the connection is the process's descriptor 0.
pub type Reply = Result<(), String>;

/// Runs the emulated host until it has been idle for long enough. Each [`crate::Outside::call`] from
/// within is given to `outside`, on a thread of its own.
pub fn supervise(outside: Role) -> Result<()> {
    rustix::process::setsid()?;
    rustix::process::umask(Mode::from_raw_mode(0o077));
    // Descriptor 0 gives up the listener, so that dropping it closes it.
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    listener.set_nonblocking(true)?;
    let (starter, _) = listener.accept().context("only firesteel itself runs this command")?;
    let start: Start = frame::receive(&starter)?;
    let (qemu, mux) = match boot(&start) {
        Ok(booted) => booted,
        Err(error) => {
            let refusal = Reply::Err(format!("{error:#}"));
            for client in [starter].into_iter().chain(listener.incoming().map_while(Result::ok)) {
                let _ = frame::send(&client, &refusal);
            }
            return Err(error);
        }
    };
    let (waiting, last_id, busy) = Default::default();
    let mut relay = Relay { mux, outside, greeting: vec![starter], waiting, last_id, busy };
    let ended = relay.run(&listener, start.settings.idle).map_err(|error| qemu.explain(error));
    // A command that is cut off now starts the next emulated host, which waits for the lock.
    drop((listener, relay.greeting, relay.waiting));
    qemu.shut_down(relay.mux).and(ended)
}

fn boot(Start { home, qemu, kernel, settings }: &Start) -> Result<(Qemu, Mux)> {
    let folder = Folder::new(home.into());
    // QEMU inherits the lock, and it is never closed here.
    let lock =
        rustix::fs::open(folder.lock(), OFlags::CREATE | OFlags::RDWR, Mode::RUSR | Mode::WUSR)
            .map(std::fs::File::from)
            .with_context(|| format!("cannot open {}", folder.lock().display()))?;
    lock.lock()?;
    std::mem::forget(lock);
    exposed::sweep(&folder.exposed())?;
    grants::enforce(folder.grants());
    let machine = Machine {
        qemu: Path::new(qemu),
        kernel: Path::new(kernel),
        folder: folder.path(),
        mode: HOME_MODE,
        memory: settings.memory,
        cpus: settings.cpus,
        counted: false,
        parameters: &settings.parameters,
        disk: &folder.disk(),
        shares: &[(IMAGES, &folder.images()), (EXPOSED, &folder.exposed())],
    };
    machine.boot()
}

struct Relay {
    mux: Mux,
    outside: Role,
    /// Connections whose command has not come yet.
    greeting: Vec<UnixStream>,
    /// Connections whose process is being started, oldest first.
    waiting: VecDeque<(StreamId, UnixStream)>,
    last_id: StreamId,
    /// Whether any process runs inside.
    busy: bool,
}

impl Relay {
    fn run(&mut self, listener: &UnixListener, idle: Duration) -> io::Result<()> {
        let mut idle_since = None;
        loop {
            let in_use = self.busy || self.mux.has_streams();
            let in_use = in_use || !self.greeting.is_empty() || !self.waiting.is_empty();
            idle_since = (!in_use).then(|| idle_since.unwrap_or_else(Instant::now));
            let left = idle_since.map(|since: Instant| idle.saturating_sub(since.elapsed()));

            let greeting = self.greeting.iter().map(AsFd::as_fd);
            let others: Vec<_> = greeting.chain([listener.as_fd()]).collect();
            let ready = self.mux.wait(&others, left)?;
            while let Some(report) = self.mux.receive()? {
                self.note(report)?;
            }
            for (client, &ready) in std::mem::take(&mut self.greeting).into_iter().zip(&ready) {
                if ready { self.greet(client)? } else { self.greeting.push(client) }
            }
            if ready.last() == Some(&true) {
                self.greeting.extend(listener.incoming().map_while(Result::ok));
            } else if left == Some(Duration::ZERO) {
                return Ok(());
            }
        }
    }

    fn greet(&mut self, client: UnixStream) -> io::Result<()> {
        match read_command(&client) {
            Ok(command) => {
                self.last_id += 1;
                self.waiting.push_back((self.last_id, client));
                self.mux.send(&order(command, [Some(self.last_id), None, None]))
            }
            Err(error) => {
                let _ = frame::send(&client, &Reply::Err(error.to_string()));
                Ok(())
            }
        }
    }

    fn note(&mut self, report: Report) -> io::Result<()> {
        match report {
            Report::Spawned(reply) => {
                let (id, client) = self.waiting.pop_front().ok_or(ErrorKind::InvalidData)?;
                // If the command has gone, attaching it passes the hang-up on.
                let _ = frame::send(&client, &reply);
                if reply.is_ok() {
                    self.busy = true;
                    self.mux.attach(id, client)?;
                }
            }
            Report::Caller(id) => {
                let socket = start_thread(self.outside);
                // Without a thread, the caller is hung up on.
                self.mux.attach(id, socket.or_else(|_| UnixStream::pair().map(|pair| pair.0))?)?;
            }
            Report::Idle => self.busy = false,
            Report::Ready | Report::Exited(_) => return Err(ErrorKind::InvalidData.into()),
        }
        Ok(())
    }
}

/// A command writes both frames in one call, so this does not wait once the first byte is there.
fn read_command(client: &UnixStream) -> io::Result<Command> {
    client.set_read_timeout(Some(Duration::from_secs(1)))?;
    if frame::receive::<u32>(client)? != VERSION {
        return Err(io::Error::other(
            "the emulated host was started by another version of firesteel; \
             stop its VMs with that version, and it will go once it is idle",
        ));
    }
    frame::receive(client)
}
