//! The keeper's hold on its VMM process. Nothing that the VMM says is trusted.

use std::cell::OnceCell;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use firesteel_jail::{Limits, Prisoner};
use firesteel_proto::channel::{self, Handle};
use firesteel_proto::vmm::{Command, Report};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;

use crate::brake::Brake;
use crate::folder::Folder;
use crate::roles;

/// Long enough to write out all the RAM of the largest VM.
const PATIENCE: Duration = Duration::from_secs(3600);
/// A disk error, and the reason why the guest stopped.
const UNASKED_REPORTS: u64 = 2;
pub const PANICKED: &str = "the guest's kernel panicked";
const CONSOLE_LINES: usize = 12;

pub struct Vmm {
    pub process: Prisoner,
    socket: UnixStream,
    /// Why the host could not read or write the disk, if that has happened.
    pub disk_error: Option<String>,
    /// Whether it has sent [`Report::MemoryInUse`].
    pub memory_in_use: bool,
    /// How many more reports it may send. Each message to it earns one.
    allowance: u64,
    /// Few VMs ever need one.
    brake: OnceCell<Arc<Brake>>,
}

impl Vmm {
    /// Without `limits`, it is not jailed.
    pub fn spawn(limits: Option<Limits>) -> Result<Self> {
        let (socket, far) = UnixStream::pair()?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Self {
            process: Prisoner::spawn(roles::VMM, far.into(), limits.as_ref())?,
            socket,
            disk_error: None,
            memory_in_use: false,
            allowance: UNASKED_REPORTS,
            brake: OnceCell::new(),
        })
    }

    pub fn brake(&self) -> Result<Arc<Brake>> {
        let new = Brake::new(self.process.pidfd()?);
        Ok(self.brake.get_or_init(|| new.into()).clone())
    }

    /// For a VM whose start is over.
    pub fn arm_brake(&self, folder: &Folder) -> Result<()> {
        if let Some(brake) = self.brake.get() {
            brake.arm(Folder::open(folder.short_path("."))?);
        }
        Ok(())
    }

    /// Why it is being held still, if it is.
    pub fn held(&self) -> Option<String> {
        self.brake.get()?.reason()
    }

    /// When `patience` with the guest runs out. The time up to its last hold does not count.
    pub fn deadline(&self, since: Instant, patience: Duration) -> Instant {
        self.brake.get().and_then(|it| it.last_held()).map_or(since, |held| held.max(since))
            + patience
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.allowance += 1;
        match channel::send(&self.socket, message) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => loop {
                // What the VMM said last tells why it has gone.
                self.receive()?;
            },
            other => other.context("cannot reach the VMM"),
        }
    }

    /// Waits for the answer to what was sent.
    pub fn answer(&mut self) -> Result<Report> {
        loop {
            if let Some(answer) = self.receive()? {
                return Ok(answer);
            }
        }
    }

    pub fn call(&mut self, command: &Command) -> Result<Report> {
        self.send(command)?;
        self.answer()
    }

    /// Joins `socket` to a vsock port of the guest.
    pub fn connect(&mut self, port: u32, socket: Handle) -> Result<()> {
        self.send(&Command::Connect { port, socket, greet: false })
    }

    /// Takes one report, and gives it if it is an answer. The end of the VM is an error.
    pub fn receive(&mut self) -> Result<Option<Report>> {
        self.allowance = self.allowance.checked_sub(1).context("the VMM spoke out of turn")?;
        match channel::receive(&self.socket) {
            Ok(Report::DiskError(error)) => self.disk_error = Some(printable(&error)),
            Ok(Report::MemoryInUse) => self.memory_in_use = true,
            Ok(Report::Refused(reason)) => bail!(printable(&reason)),
            Ok(Report::Stopped { reason, console }) => {
                bail!(printable(&explain_stop(&reason, &console)))
            }
            Ok(answer) => return Ok(Some(answer)),
            Err(error)
                if [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset]
                    .contains(&error.kind()) =>
            {
                self.kill();
                self.held().map_or(Ok(()), |reason| Err(anyhow!(reason)))?;
                let ended = format!("the VMM ended unexpectedly ({})", self.process.wait()?);
                let words = printable(&self.process.last_words());
                bail!(if words.is_empty() { ended } else { format!("{ended}: {words}") });
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock && self.held().is_some() => {
                self.allowance += 1
            }
            Err(error) => return Err(anyhow!(error).context("the VMM does not answer")),
        }
        Ok(None)
    }

    /// Why the connection to the agent has closed. If the VMM or the guest has died, the report
    /// of that is on its way.
    pub fn explain_silence(&mut self) -> anyhow::Error {
        let soon = Timespec { tv_sec: 1, tv_nsec: 0 };
        let spoke = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&soon)) == Ok(1);
        let report = spoke.then(|| self.receive().err()).flatten();
        report.unwrap_or_else(|| anyhow!("the guest's agent hung up"))
    }

    /// Ends the VM without waiting for KVM to take it apart.
    pub fn kill(&mut self) {
        self.process.kill();
    }
}

impl AsFd for Vmm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Text from a guest or a VMM, cut to a sane length and made harmless to a terminal.
pub fn printable(text: &str) -> String {
    text.chars().filter(|&c| c == '\n' || !c.is_control()).take(4096).collect()
}

fn explain_stop(reason: &str, console: &str) -> String {
    let after =
        |marker: &str| console.lines().find_map(|line| Some(line.split_once(marker)?.1.trim()));
    let panic = after("Kernel panic - not syncing:");
    if panic.is_some_and(|text| text.contains("memory") || text.contains("Failed to allocate")) {
        return "the VM ran out of memory; raise --memory".into();
    }
    if let Some(failure) = after("firesteel-guest:") {
        return format!("the guest agent failed: {failure}");
    }
    if let Some(panic) = panic {
        // "Fatal exception" alone says nothing of the cause.
        let markers = ["BUG: ", "Oops: ", "RIP: "].into_iter();
        let causes = markers.filter_map(|marker| Some(format!("\n  {marker}{}", after(marker)?)));
        return format!("{PANICKED}: {panic}{}", String::from_iter(causes));
    }
    let lines: Vec<_> = console.lines().collect();
    let last = lines[lines.len().saturating_sub(CONSOLE_LINES)..].iter();
    last.fold(format!("the guest stopped: {reason}"), |text, line| text + "\n  " + line)
}
