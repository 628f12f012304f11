//! The process from its start to its exit: one loop that hears the API, the VMM and the guest's callers.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use firesteel_proto::channel::Handle;
use firesteel_proto::vmm::{Command, POWERED_OFF, RESET, Report};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::time::{ClockId, clock_gettime};
use serde::de::DeserializeOwned;

use crate::config::{self, Action, Config, Logger};
use crate::http::Connection;
use crate::log::{Level, Log};
use crate::machine::Machine;
use crate::metadata::{Metadata, text};
use crate::metrics::Metrics;
use crate::routes::fault;
use crate::settings::{Settings, not_implemented};
use crate::vmm::Custody;
use crate::{Flags, VERSION, snapshot};

/// Of each kind. More clients of the API wait, and more of the guest's are refused.
const MOST_CLIENTS: usize = 64;
const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub struct Instance {
    pub settings: Settings,
    pub machine: Option<Machine>,
    pub metadata: Metadata,
    pub log: Log,
    pub metrics: Metrics,
    pub custody: Custody,
    pub boot_timer: bool,
    /// Whether anything has been set that a snapshot would bring.
    pub is_for_boot: bool,
    /// Whether the request in hand uses something that Firecracker has deprecated.
    pub is_deprecated: bool,
    /// It ends the process, once the request in hand has its answer.
    pub failure: Option<anyhow::Error>,
}

pub fn now(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

pub fn run(flags: Flags) -> Result<()> {
    if flags.version {
        println!("Firecracker v{VERSION}\n\nThis is firesteel {}.", env!("CARGO_PKG_VERSION"));
        return Ok(());
    }
    if flags.snapshot_version || flags.describe_snapshot.is_some() {
        let format =
            flags.describe_snapshot.as_deref().map_or(Ok(snapshot::FORMAT), snapshot::format_of)?;
        println!("v{format}.0.0");
        return Ok(());
    }
    ensure!(!flags.enable_pci, not_implemented("--enable-pci"));
    ensure!(flags.seccomp_filter.is_none(), not_implemented("--seccomp-filter"));
    let mut instance = Instance::new(&flags)?;
    let ended =
        instance.start(&flags).and_then(|api| instance.serve(api, flags.http_api_max_payload_size));
    let _ = instance.act(Action::FlushMetrics);
    match &ended {
        Ok(()) => instance.log.say(Level::Info, "Firecracker exiting successfully. exit_code=0"),
        Err(error) => instance.log.say(
            Level::Error,
            format_args!("Firecracker exiting with error. exit_code=1: {error:#}"),
        ),
    }
    ended
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = fs_err::read_to_string(path)?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("cannot read {}", path.display()))
}

#[allow(unsafe_code, reason = "the descriptor comes by its number")]
fn open_proc(inherited: Option<i32>) -> io::Result<OwnedFd> {
    match inherited {
        // SAFETY: the jailer has left it open for this use alone.
        Some(number @ 3..) => Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(number) }),
        _ => Ok(rustix::fs::open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?),
    }
}

/// A listener whose queue is full refuses.
fn call(path: &str) -> io::Result<Handle> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SOCKET_FLAGS, None)?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(Handle::new(socket))
}

impl Instance {
    fn new(flags: &Flags) -> Result<Self> {
        let mut log = Log::new(&flags.id);
        log.update(Logger {
            log_path: flags.log_path.clone(),
            level: flags.level,
            show_level: Some(flags.show_level),
            show_log_origin: Some(flags.show_log_origin),
            module: flags.module.clone(),
        })?;
        Ok(Self {
            settings: Settings::default(),
            machine: None,
            metadata: Metadata::new(
                flags.mmds_size_limit.unwrap_or(flags.http_api_max_payload_size),
            ),
            log,
            metrics: Metrics::default(),
            custody: Custody {
                is_jailed: !flags.no_seccomp,
                proc: open_proc(flags.proc_descriptor).ok(),
            },
            boot_timer: flags.boot_timer,
            is_for_boot: false,
            is_deprecated: false,
            failure: None,
        })
    }

    fn start(&mut self, flags: &Flags) -> Result<Option<UnixListener>> {
        self.log.say(
            Level::Info,
            format_args!("Running Firecracker v{VERSION}, as played by firesteel"),
        );
        if let Some(metrics_path) = flags.metrics_path.clone() {
            self.metrics.open(
                config::Metrics { metrics_path, emit_id: false, properties: None },
                &flags.id,
            )?;
        }
        flags.metadata.iter().try_for_each(|path| self.metadata.put(read_json(path)?))?;
        let api = (!flags.no_api).then(|| UnixListener::bind(&flags.api_sock)).transpose();
        let api = api.with_context(|| format!("cannot listen on {}", flags.api_sock.display()))?;
        let since = |clock, start| now(clock).saturating_sub(Duration::from_micros(start));
        if let Some(start) = flags.start_time_us {
            self.metrics.set(
                "api_server",
                "process_startup_time_us",
                since(ClockId::Monotonic, start),
            );
        }
        if let Some(start) = flags.start_time_cpu_us {
            let time = since(ClockId::ProcessCPUTime, start)
                + Duration::from_micros(flags.parent_cpu_time_us);
            self.metrics.set("api_server", "process_startup_time_cpu_us", time);
        }
        if let Some(path) = &flags.config_file {
            let mut config: Config = read_json(path)?;
            config.logger.take().into_iter().try_for_each(|it| self.log.update(it))?;
            config
                .metrics
                .take()
                .into_iter()
                .try_for_each(|it| self.metrics.open(it, &flags.id))?;
            self.settings.set_boot_source(config.boot_source.clone())?;
            self.settings.set_all(config)?;
            self.act(Action::InstanceStart)?;
        }
        Ok(api)
    }

    pub fn adopt(&mut self, machine: Machine) {
        // The VMM has its own.
        (self.custody.proc, self.settings.boot, self.settings.drives) = Default::default();
        self.machine = Some(machine);
        let _ = self.act(Action::FlushMetrics);
    }

    /// Returns when the guest has stopped.
    fn serve(&mut self, api: Option<UnixListener>, most_body: usize) -> Result<()> {
        api.iter().try_for_each(|api| api.set_nonblocking(true))?;
        let (mut clients, mut guests): (Vec<Connection>, Vec<Connection>) = Default::default();
        while !self.take_news()? {
            let mut fds = Vec::from_iter(clients.iter().chain(&guests).map(Connection::interest));
            let (listener, machine) =
                (api.as_ref().filter(|_| clients.len() < MOST_CLIENTS), self.machine.as_ref());
            let porch = machine.and(self.settings.porch.as_ref());
            let watched = [
                listener.map(AsFd::as_fd),
                machine.map(|it| it.vmm.as_fd()),
                porch.map(AsFd::as_fd),
            ];
            let is_watched = watched.map(|it| it.is_some());
            fds.extend(
                watched.into_iter().flatten().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)),
            );
            for desk in machine.iter().flat_map(|it| &it.desks) {
                fds.push(PollFd::new(
                    desk,
                    PollFlags::IN
                        | if desk.has_backlog() { PollFlags::OUT } else { PollFlags::empty() },
                ));
            }
            let longest = self
                .metrics
                .due
                .and_then(|due| due.saturating_duration_since(Instant::now()).try_into().ok());
            rustix::io::retry_on_intr(|| poll(&mut fds, longest.as_ref()))?;
            let mut events =
                Vec::from_iter(fds.iter().map(|fd| !fd.revents().is_empty())).into_iter();
            let mut is_ready = || events.next() == Some(true);

            let (asking, reading) = (
                Vec::from_iter(clients.iter().map(|_| is_ready())),
                Vec::from_iter(guests.iter().map(|_| is_ready())),
            );
            let [has_client, has_report, has_caller] =
                is_watched.map(|is_watched| is_watched && is_ready());
            if let Some(machine) = &mut self.machine {
                ensure!(
                    !has_report || machine.vmm.receive()?.is_none(),
                    "the VMM spoke out of turn"
                );
                if let Some((port, caller)) =
                    self.settings.porch.as_mut().filter(|_| has_caller).and_then(|it| it.hear())
                {
                    machine.vmm.send(&Command::Connect {
                        port,
                        socket: Handle::new(caller),
                        greet: true,
                    });
                }
                for desk in machine.desks.iter_mut().filter(|_| is_ready()) {
                    let callers = desk
                        .hear(MOST_CLIENTS - guests.len())
                        .context("the VMM's network has failed")?;
                    self.metrics.count("mmds", "connections_created", callers.len() as u64);
                    guests.extend(callers.into_iter().map(|it| Connection::new(it, most_body)));
                }
            }
            if let Some(config) = &self.settings.config.mmds_config {
                for (guest, _) in guests.iter_mut().zip(reading).filter(|it| it.1) {
                    guest.serve(|request| {
                        request.map_or_else(
                            |why| text(400, why),
                            |it| self.metadata.answer(config, &it),
                        )
                    });
                }
            }
            if let Some(Ok(socket)) =
                api.as_ref().filter(|_| has_client).map(|api| net::accept_with(api, SOCKET_FLAGS))
            {
                clients.push(Connection::new(UnixStream::from(socket), most_body));
            }
            // A new one has mostly sent its request already.
            for (client, _) in
                clients.iter_mut().zip(asking.into_iter().chain([true])).filter(|it| it.1)
            {
                client.serve(|request| {
                    request.map_or_else(|why| fault(400, &why), |it| self.answer(&it))
                });
                self.failure.take().map_or(Ok(()), Err)?;
            }
            [&mut clients, &mut guests]
                .into_iter()
                .for_each(|list| list.retain(|it| !it.is_finished()));
            if self.metrics.due.is_some_and(|due| due <= Instant::now())
                && let Err(error) = self.act(Action::FlushMetrics)
            {
                self.log.say(Level::Warn, format_args!("{error:#}"));
            }
        }
        Ok(())
    }

    /// Says whether the guest has chosen to stop.
    fn take_news(&mut self) -> Result<bool> {
        let Some(machine) = &mut self.machine else { return Ok(false) };
        while let Some(news) = machine.vmm.news.pop_front() {
            match news {
                Report::Call(ports) => {
                    let socket = self
                        .settings
                        .config
                        .vsock
                        .as_ref()
                        .and_then(|it| call(&format!("{}_{}", it.uds_path, ports.host)).ok());
                    machine.vmm.send(&Command::Accept(ports, socket));
                }
                Report::Booted => {
                    let time = machine.started.elapsed();
                    self.log.say(
                        Level::Info,
                        format_args!(
                            "Guest-boot-time = {:>6} us {} ms",
                            time.as_micros(),
                            time.as_millis()
                        ),
                    );
                }
                Report::DiskError(error) => {
                    self.log.say(Level::Error, format_args!("A drive has failed: {error}"))
                }
                Report::Stopped { reason, .. } if [POWERED_OFF, RESET].contains(&&*reason) => {
                    return Ok(true);
                }
                Report::Stopped { reason, .. } => {
                    bail!("the guest has stopped: {}", reason.escape_debug())
                }
                _ => {}
            }
        }
        Ok(false)
    }
}
