//! The poll loop that serves the host's requests.

use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use firesteel_proto::agent::{CHUNK, Output, Request};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::boot;
use crate::children::{self, Children};
use crate::job::Job;
use crate::link::Link;
use crate::machine::Machine;
use crate::volume::Volume;
use crate::{changes, devices, ext4, resize, vsock};

/// One request. Its job outlives its link, since no connection survives a restore.
struct Session {
    /// The workload has none while it is frozen.
    link: Option<Link>,
    /// Received, and not yet begun.
    request: Option<Request>,
    job: Option<Job>,
}

/// The link, then the job's stdin, stdout and stderr.
const WAITS: usize = 4;
type Interest<'a> = Option<(BorrowedFd<'a>, PollFlags)>;

pub fn serve() -> Result<Infallible> {
    let children = Children::watch().context("cannot watch for ended processes")?;
    let listener = vsock::listen().context("cannot listen on vsock")?;
    vsock::announce();
    let (mut machine, mut sessions) = (Machine::default(), Vec::<Session>::new());
    let mut chunk = Vec::with_capacity(CHUNK);
    loop {
        let own = [listener.as_fd(), children.as_fd()].map(|fd| Some((fd, PollFlags::IN)));
        let interests = own.into_iter().chain(sessions.iter().flat_map(Session::interests));
        let deadline = sessions.iter().filter_map(|session| session.job.as_ref()?.deadline()).min();
        let all_events = wait(&interests.collect::<Vec<_>>(), deadline)?;
        let events: &[[_; WAITS]] = all_events[own.len()..].as_chunks().0;

        if !all_events[1].is_empty() {
            let mut workload_ended = false;
            let any_left = children.reap(|pid, code| {
                let mut jobs = sessions.iter_mut().filter_map(|session| session.job.as_mut());
                workload_ended |= jobs.any(|job| job.reaped(pid, code) && job.is_workload());
            });
            machine.workload_ended |= workload_ended;
            // Signalling everyone touches each kernel thread too, so it is done only where needed.
            if workload_ended && any_left {
                children::kill_all();
            }
        }
        for (session, events) in sessions.iter_mut().zip(events) {
            session.attempt(|session| session.receive(events[0]));
        }
        thaw_if_asked(&mut sessions, &mut machine);
        for (session, events) in sessions.iter_mut().zip(events) {
            session.attempt(|session| session.step(events, &mut machine, &mut chunk));
        }
        sessions.retain(|session| session.link.is_some() || session.job.is_some());
        if !all_events[0].is_empty()
            && let Ok(socket) = accept_with(&listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
        {
            sessions.push(Session { link: Some(Link::new(socket)), request: None, job: None });
        }
    }
}

/// Gives the connection that asks for a thaw to the workload.
fn thaw_if_asked(sessions: &mut [Session], machine: &mut Machine) {
    let asks = |session: &mut Session| match session
        .request
        .take_if(|r| matches!(r, Request::Thaw { .. }))?
    {
        Request::Thaw { identity, keep_disk } => Some((session.link.take()?, identity, keep_disk)),
        _ => None,
    };
    let Some((mut link, identity, keep_disk)) = sessions.iter_mut().find_map(asks) else { return };
    if identity.is_some() {
        // Every other connection was made to the VM that was saved.
        sessions.iter_mut().for_each(Session::lose_link);
    }
    let thawed = machine.thaw(identity.as_ref(), keep_disk);
    let heir = |session: &&mut Session| match &session.job {
        Some(job) => thawed.is_ok() && job.is_workload(),
        None => thawed.is_err() && session.link.is_none(),
    };
    let Some(heir) = sessions.iter_mut().find(heir) else { return };
    let told = match thawed {
        Ok(()) => link.push(&Output::Started),
        Err(error) => link.answer(Err(error)),
    };
    heir.link = told.is_ok().then_some(link);
}

/// What happened to each of `interests`, in their order.
fn wait(interests: &[Interest], deadline: Option<Instant>) -> Result<Vec<PollFlags>> {
    let wanted = interests.iter().flatten();
    let mut fds: Vec<_> = wanted.map(|&(fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    match poll(&mut fds, left.and_then(|left| left.try_into().ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR | Errno::NOMEM) => {}
        Err(error) => return Err(error).context("cannot wait for events"),
    }
    let mut happened = fds.iter().map(PollFd::revents);
    let events = interests.iter().map(|interest| interest.and_then(|_| happened.next()));
    Ok(events.map(|events| events.unwrap_or(PollFlags::empty())).collect())
}

impl Session {
    fn interests(&self) -> [Interest<'_>; WAITS] {
        let Some(link) = &self.link else { return [None; WAITS] };
        let [stdin, stdout, stderr] = self
            .job
            .as_ref()
            .filter(|_| !link.is_answered())
            .map_or([None; 3], |job| job.interests(link));
        [link.interest(), stdin, stdout, stderr]
    }

    /// An error from `work` means that the link is of no more use.
    fn attempt(&mut self, mut work: impl FnMut(&mut Self) -> io::Result<()>) {
        if work(self).is_err() {
            self.lose_link();
            // What the job had left to do needs no link.
            let _ = work(self);
        }
    }

    /// The workload's output waits for its next link. That of any other process is dropped.
    fn lose_link(&mut self) {
        self.request = None;
        self.link = self.job.as_ref().is_some_and(|job| !job.is_workload()).then(Link::lost);
    }

    fn receive(&mut self, events: PollFlags) -> io::Result<()> {
        let Some(link) = &mut self.link else { return Ok(()) };
        link.receive(events)?;
        if self.job.is_none() && self.request.is_none() && !link.is_answered() {
            self.request = link.inbox.take()?;
            if self.request.is_none() && link.is_silent() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    fn step(
        &mut self,
        events: &[PollFlags; WAITS],
        machine: &mut Machine,
        chunk: &mut Vec<u8>,
    ) -> io::Result<()> {
        if let Some(job) = &mut self.job {
            job.enforce_deadline();
        }
        let Some(link) = &mut self.link else { return Ok(()) };
        // A process that is started in a frozen cgroup would hold the agent with it.
        if let Some(request) = self
            .request
            .take_if(|request| !(machine.is_frozen() && matches!(request, Request::Exec(_))))
        {
            self.job = begin(request, link, machine)?;
        }
        if let Some(job) = self.job.as_mut().filter(|_| !link.is_answered()) {
            let readable = [!events[2].is_empty(), !events[3].is_empty()];
            if let Some(exit) = job.relay(link, readable, chunk)? {
                let finished = if job.is_workload() { machine.finish() } else { Ok(()) };
                link.answer(finished.map(|()| Output::Exited(exit)))?;
                // The host is waiting for this, and not for the job to be taken apart.
                link.flush()?;
                self.job.take().into_iter().for_each(|job| machine.clear_away(job));
            } else if job.has_ended() {
                // The relay stopped at a full link, and must be woken when that has room again.
                return Ok(());
            } else if job.take_freeze() {
                let frozen = machine.freeze();
                job.empty_pipes(link, chunk)?;
                link.answer(frozen.map(|()| Output::Frozen))?;
            }
        }
        link.flush()?;
        if link.is_answered() && link.is_flushed() {
            self.link = None;
        }
        Ok(())
    }
}

fn begin(request: Request, link: &mut Link, machine: &mut Machine) -> io::Result<Option<Job>> {
    let begun = match request {
        Request::Settle => {
            boot::settle();
            Ok(None)
        }
        Request::Prime(root) => machine.prime(&root).map(|()| None),
        Request::Run { identity, process, keep_disk } => {
            machine.run(&identity, &process, keep_disk, link).map(Some)
        }
        Request::Exec(process) => machine.exec(&process, link).map(Some),
        Request::Bind(slot) => devices::bind(&slot).map(|()| None),
        Request::Spare(amount) => resize::check_spare(amount).map(|()| None),
        Request::Resize { slots, size } => machine.resize(&slots, size).map(|()| None),
        Request::Mount(mounts) => machine.mount(&mounts).map(|()| None),
        Request::Release(bay) => machine.release(bay).map(|()| None),
        Request::Sync => {
            rustix::fs::sync();
            Ok(None)
        }
        Request::Grow { slot, size } => {
            machine.volume(&slot).and_then(|it| it.grow(size.0)).map(|()| None)
        }
        Request::Hold(slot) => return hold(machine.volume(&slot), link).map(|()| None),
        Request::Changes => return changes::answer(machine.disk(), &[], link).map(|()| None),
        Request::Harvest(points) => {
            let disk = machine.end_leftovers().and_then(|()| machine.disk());
            return changes::answer(disk, &points, link).map(|()| None);
        }
        Request::Thaw { .. } => Err(anyhow!("the VM is being thawed already")),
    };
    match begun {
        Ok(Some(job)) => link.push(&Output::Started).map(|()| Some(job)),
        other => link.answer(other.map(|_| Output::Done)).map(|()| None),
    }
}

/// The agent waits here, since any other work of its own could come to wait for the volume.
fn hold(volume: Result<&Volume>, link: &mut Link) -> io::Result<()> {
    match volume
        .and_then(|it| ext4::freeze(&it.top).context("cannot write out the volume").map(|()| it))
    {
        Ok(volume) => {
            let held = link.answer(Ok(Output::Done)).and_then(|()| link.wait_for_hang_up());
            ext4::thaw(&volume.top).and(held)
        }
        Err(error) => link.answer(Err(error)),
    }
}
