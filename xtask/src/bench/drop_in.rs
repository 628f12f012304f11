//! The rows in which `firesteel firecracker` takes the very turns that Firecracker does.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fs_err as fs;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::figures::{Figure, figure};
use super::firecracker::{self, SIDE};
use super::firecracker_api::{self, Machine};
use super::images::{BUSYBOX, Subject};
use super::network::{DOWN, UP, their_tap, their_vsock};
use super::rows::{Rival, Row};
use super::storage::{READ, SMALL, WRITE, their_transfer};
use super::turns::Lab;

fn standing_in<T>(lab: &Lab, work: impl FnOnce() -> T) -> T {
    lab.stands_in.store(true, Relaxed);
    let result = work();
    lab.stands_in.store(false, Relaxed);
    result
}

pub fn rows() -> [Row; 11] {
    macro_rules! row {
        ($name:literal, $turn:expr, $target:literal) => {
            Row {
                measure: concat!("drop-in-", $name),
                subject: BUSYBOX,
                ours: |lab, subject| standing_in(lab, || $turn(lab, subject)),
                rival: Rival::Firecracker,
                theirs: $turn,
                target: $target,
                warm_ups: 0,
                turns: 3,
                host_mib: 3072,
            }
        };
    }
    [
        Row { warm_ups: 2, turns: 9, ..row!("start", start, 2.0) },
        row!("boot", firecracker::boot, 1.0),
        row!("snapshot", firecracker_api::snapshot, 2.0),
        row!("restore", firecracker_api::restore, 1.0),
        row!("write", their_transfer::<WRITE>, 1.0),
        row!("read", their_transfer::<READ>, 1.0),
        row!("4k", their_transfer::<SMALL>, 1.0),
        row!("tap-up", their_tap::<UP>, 1.0),
        row!("tap-down", their_tap::<DOWN>, 1.0),
        row!("vsock-up", their_vsock::<UP>, 1.0),
        row!("vsock-down", their_vsock::<DOWN>, 1.0),
    ]
}

/// To the API's first answer. This is too short for the tests' way of starting a command.
fn start(lab: &Lab, _: Subject) -> Result<Duration> {
    lab.reset(SIDE)?;
    let (socket, changes) = (lab.state(SIDE)?.join("api"), inotify::init(CreateFlags::CLOEXEC)?);
    inotify::add_watch(&changes, lab.state(SIDE)?, WatchFlags::CREATE)?;
    let mut command = Command::new(lab.programs().join(firecracker::program(lab)));
    command.env_clear().stdin(Stdio::null()).args(["--level", "Error", "--api-sock"]).arg(&socket);
    let (start, mut process) = (Instant::now(), command.spawn()?);
    let ask = || {
        poll(&mut [PollFd::new(&changes, PollFlags::IN)], Some(&lab.patience.try_into()?))?;
        // The socket's file comes just before it listens.
        let mut api = loop {
            match UnixStream::connect(&socket) {
                Err(_) if start.elapsed() < lab.patience => thread::yield_now(),
                connected => break connected?,
            }
        };
        let mut reply = [0; 12];
        api.set_read_timeout(Some(lab.patience))?;
        api.write_all(b"GET / HTTP/1.1\r\n\r\n").and_then(|()| api.read_exact(&mut reply))?;
        ensure!(reply == *b"HTTP/1.1 200", "the API has failed");
        Ok(start.elapsed())
    };
    let time = ask();
    process.kill().and_then(|()| process.wait())?;
    time
}

/// In KiB, for a process and its children, less the guest's RAM and image. A shared page counts in part.
fn own_memory(id: &str) -> Result<u64> {
    let (mut sum, mut is_the_guests, mut is_nameless) = (0, false, false);
    for line in fs::read_to_string(format!("/proc/{id}/smaps"))?.lines() {
        let mut words = line.split_whitespace();
        match (words.next().unwrap_or_default(), words.next().and_then(|it| it.parse::<u64>().ok()))
        {
            // Guest RAM may be in several pieces. A thread's stack is smaller than any.
            ("Size:", Some(kib)) => is_the_guests |= is_nameless && kib >= 4 << 10,
            ("Pss:", Some(kib)) if !is_the_guests => sum += kib,
            (first, _) if !first.ends_with(':') => {
                (is_the_guests, is_nameless) =
                    (line.ends_with("/image"), line.trim_end().ends_with(" 0"))
            }
            _ => {}
        }
    }
    let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children"))?;
    children.split_whitespace().try_fold(sum, |sum, child| Ok(sum + own_memory(child)?))
}

pub fn memory(lab: &Lab, _: Subject) -> Result<Vec<Figure>> {
    const COUNT: usize = 4;
    let measure = |name: &str| {
        let first = Machine::boot(lab)?;
        let used = |what: String| {
            anyhow::Ok(figure(what, own_memory(&first.process.id().to_string())? as f64, "KiB"))
        };
        let alone = used(format!("One VMM, {name}"))?;
        let another =
            |_| Machine::free_the_sockets(lab).and_then(|()| Machine::boot_as_configured(lab));
        let _others = (1..COUNT).map(another).collect::<Result<Vec<_>>>()?;
        anyhow::Ok([alone, used(format!("Each of {COUNT}, {name}"))?])
    };
    Ok(standing_in(lab, || measure("firesteel"))?
        .into_iter()
        .chain(measure("Firecracker")?)
        .collect())
}
