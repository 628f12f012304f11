//! The VMM's side of its socket to the keeper.

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use firesteel_devices::virtio::balloon::Balloon;
use firesteel_devices::virtio::vsock::Vsock;
use firesteel_proto::channel;
use firesteel_proto::lock;
use firesteel_proto::vmm::{self as wire, Command, Report};
use rustix::event::{PollFd, PollFlags, poll};

use crate::appetite::Appetite;
use crate::machine::Machine;
use crate::policy;

/// Descriptors that fit before the table must grow, which waits for RCU once threads exist.
const DESCRIPTOR_ROOM: i32 = 255;

/// Sends reports, from any thread.
#[derive(Clone)]
pub struct Reporter(Arc<Mutex<UnixStream>>);

impl Reporter {
    pub fn send(&self, report: &Report) {
        // If the keeper has gone, the main thread sees that and ends the process.
        let _ = channel::send(&lock(&self.0), report);
    }

    /// For while the machine is being built, when no other thread reads.
    pub fn send_and_wait(&self, report: &Report) -> Result<()> {
        self.send(report);
        Ok(channel::receive(&lock(&self.0))?)
    }

    fn answer(&self, result: Result<Report>) {
        self.send(&result.unwrap_or_else(|error| Report::Refused(format!("{error:#}"))));
    }
}

/// Runs the machine that `socket` describes until the socket closes. The process must be a
/// new [`firesteel_jail::Prisoner`], and must then exit.
pub fn serve(socket: &UnixStream) -> Result<()> {
    drop(rustix::io::fcntl_dupfd_cloexec(socket, DESCRIPTOR_ROOM));
    let reporter = Reporter(Arc::new(Mutex::new(socket.try_clone()?)));
    let jailed = firesteel_jail::enter(policy::main_thread()).context("cannot jail the VMM");
    let mut runs_at_once = false;
    let started = jailed.and_then(|_| {
        let wanted: wire::Machine = channel::receive(socket)?;
        runs_at_once = wanted.fittings.is_none();
        Machine::start(wanted, &reporter)
    });
    let mut machine = match started {
        Ok(machine) => machine,
        Err(error) => {
            reporter.answer(Err(error));
            return Ok(());
        }
    };
    reporter.send(&Report::Done);
    if runs_at_once {
        machine.resume();
    }
    let mut appetite: Option<Appetite> = None;
    loop {
        let always = [socket.as_fd(), machine.device_threads().as_fd()];
        let watched = always.into_iter().chain(appetite.as_ref().map(AsFd::as_fd));
        let mut fds = Vec::from_iter(watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        let [command, thread, tick] =
            [0, 1, 2].map(|index| fds.get(index).is_some_and(|fd| !fd.revents().is_empty()));
        if thread {
            machine.device_threads().start_waiting().context("cannot start a device's thread")?;
        }
        if tick && appetite.as_ref().map_or(Ok(false), Appetite::has_grown)? {
            appetite = None;
            reporter.send(&Report::MemoryInUse);
        }
        if !command {
            continue;
        }
        match channel::receive(socket) {
            Ok(Command::Connect { port, socket, greet }) => {
                machine.connect(port, socket.into_fd().into(), greet)
            }
            Ok(Command::Plug(cable)) => machine.plug(cable).context("cannot join the network")?,
            Ok(Command::Traffic(socket)) => machine.tell_traffic(socket.into_fd().into()),
            Ok(Command::Capture(socket)) => machine.capture(socket.into_fd().into()),
            Ok(Command::Drain(socket)) => machine.drain(socket.into_fd()),
            Ok(Command::Pause) => {
                machine.pause();
                reporter.send(&Report::Done);
            }
            Ok(Command::Resume) => {
                machine.resume();
                reporter.send(&Report::Done);
            }
            Ok(Command::Seal { tops, size }) => reporter.answer(machine.seal(tops, size)),
            Ok(Command::Restack(slot, below)) => reporter.answer(machine.restack(slot, below)),
            Ok(Command::Shelve(bay, disk)) => reporter.answer(machine.shelve(bay, disk)),
            Ok(Command::Resize(size)) => reporter.answer(machine.resize(size)),
            Ok(Command::Throttle { slot, queue, limit }) => {
                reporter.answer(machine.throttle(slot, queue, limit))
            }
            Ok(Command::Figures(slot)) => reporter.answer(machine.figures(slot)),
            Ok(Command::SwapDrive(slot, file, writable)) => {
                reporter.answer(machine.swap_drive(slot, file, writable))
            }
            Ok(Command::CtrlAltDel) => reporter.answer(machine.press_ctrl_alt_del()),
            Ok(Command::Dump(dump)) => reporter.answer(machine.dump(dump)),
            Ok(Command::Accept(ports, socket)) => machine.with(|vsock: &mut Vsock| {
                vsock.accept(ports, socket.map(|it| it.into_fd().into()))
            }),
            Ok(Command::PollBalloon(interval)) => {
                machine.with(|balloon: &mut Balloon| balloon.poll(interval))
            }
            Ok(Command::WatchMemory) => match Appetite::watch() {
                Ok(watched) => appetite = Some(watched),
                // The user may have run out of timers. Reporting at once only costs a little.
                Err(_) => reporter.send(&Report::MemoryInUse),
            },
            // Without a balloon the guest only keeps its memory.
            Ok(Command::AddBalloon) => drop(machine.add_balloon()),
            Ok(Command::GuestMemory(socket)) => machine.tell_guest_memory(socket.into_fd().into()),
            Ok(Command::BeginShedding(layer)) => reporter.answer(machine.begin_shedding(layer)),
            Ok(Command::Shed) => reporter.answer(machine.shed()),
            Ok(Command::Save(save)) => reporter.answer(machine.save(save)),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}
