//! The guest's end of the errands for sessions that run code.

use std::fs;
use std::io::{BufRead, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use firesteel_proto::agent::{CHUNK, FailureKind};
use firesteel_proto::code::{Order, SOCKETS, TIMED_OUT};
use firesteel_proto::files::Verdict;
use firesteel_proto::frame;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, Signal, kill_process};
use rustix::stdio::stdin;

use crate::copy::stdout;

/// For code to stop once it has been interrupted.
const GRACE: Duration = Duration::from_secs(5);

/// Removes the socket of one that has died.
fn connect(session: &str) -> Verdict<(UnixStream, Pid)> {
    let path = [SOCKETS, session].concat();
    let socket = UnixStream::connect(&path).inspect_err(|error| {
        if error.kind() == ErrorKind::ConnectionRefused {
            let _ = fs::remove_file(&path);
        }
    });
    let found = socket.ok().and_then(|it| socket_peercred(&it).ok().map(|peer| (it, peer.pid)));
    found.ok_or_else(|| FailureKind::Missing.saying(format_args!("there is no session {session}")))
}

fn list() -> Result<Vec<(String, String)>> {
    let entries = Path::new(SOCKETS).with_file_name("").read_dir()?.flatten();
    let describe = |entry: fs::DirEntry| {
        let name = entry.path().to_str()?.strip_prefix(SOCKETS)?.to_owned();
        let folder = fs::read_link(format!("/proc/{}/cwd", connect(&name).ok()?.1.as_raw_pid()));
        Some((name, folder.ok()?.to_string_lossy().into()))
    };
    Ok(entries.filter_map(describe).collect())
}

fn relay(mut socket: UnixStream, session: Pid, timeout: Option<Duration>) -> Result<()> {
    let (mut output, mut buffer, input) = (stdout()?, vec![0; CHUNK], stdin());
    let mut deadline = timeout.and_then(|it| Instant::now().checked_add(it));
    // A session says nothing to a caller until it has finished with those before.
    let (mut has_begun, mut is_interrupted, mut has_timed_out) = (false, false, false);
    loop {
        let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let mut fds = [PollFd::new(&socket, PollFlags::IN), PollFd::new(&input, PollFlags::IN)];
        let watched = if is_interrupted { &mut fds[..1] } else { &mut fds };
        poll(watched, left.map(TryInto::try_into).transpose()?.as_ref())?;
        let [has_news, is_abandoned] = fds.map(|it| !it.revents().is_empty());
        if has_news {
            let Ok(count @ 1..) = socket.read(&mut buffer) else { break };
            has_begun = true;
            output.write_all(&buffer[..count])?;
        }
        if is_abandoned || deadline.is_some_and(|it| it <= Instant::now()) {
            has_timed_out |= !is_abandoned;
            if has_begun {
                kill_process(session, if is_interrupted { Signal::KILL } else { Signal::INT })?;
            }
            if is_interrupted || !has_begun {
                break;
            }
            (is_interrupted, deadline) = (true, Some(Instant::now() + GRACE));
        }
    }
    Ok(output.write_all(if has_timed_out { TIMED_OUT.as_bytes() } else { &[] })?)
}

pub fn run(order: &Order, mut input: impl BufRead) -> Result<()> {
    match order {
        Order::List => Ok(frame::send(stdout()?, &Verdict::Ok(list()?))?),
        Order::End(session) => {
            let ended = connect(session).map(|(_, pid)| {
                let _ =
                    (kill_process(pid, Signal::KILL), fs::remove_file([SOCKETS, session].concat()));
            });
            Ok(frame::send(stdout()?, &ended)?)
        }
        Order::Run { session, timeout } => {
            let found = connect(session);
            frame::send(stdout()?, &found.as_ref().map(drop))?;
            let (Ok((mut socket, pid)), mut line) = (found, Vec::new()) else { return Ok(()) };
            input.read_until(b'\n', &mut line)?;
            socket.write_all(&line)?;
            relay(socket, pid, *timeout)
        }
    }
}
