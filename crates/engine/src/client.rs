//! The engine as its users see it.

mod commit;
mod copy;
mod disks;
mod export;
mod files;
mod fork;
mod group;
mod guard;
mod images;
mod migrate;
mod network;
mod relay;
mod remote_disks;
mod stdout;
mod store;
mod volumes;
mod watch;
mod workshop;

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use firesteel_host::Host;
use firesteel_host::kernel::{self, Kernel};
use firesteel_image::Digest;
use firesteel_proto::agent::{self, Process, WindowSize};
use firesteel_proto::frame;
use serde::de::DeserializeOwned;

use self::relay::Kind;
use crate::calls::{
    Call, Description, KernelRef, Launch, Original, Place, Started, Subject, Tools, receive_answer,
};
use crate::care::Restart;
use crate::record::{Ending, Record, VmId};
use crate::service::{Details, DiskUsage, Headroom, SnapshotDetails};
use crate::session::Session;
use crate::spec::{Command, Update, VmSpec};
use crate::timings::Timings;
use crate::{roles, service};

pub use self::copy::CopyFiles;
pub use self::files::FileAt;
pub use self::guard::{Guard, Need, Ticket};
pub use self::migrate::{Destination, is_missing};
pub use self::relay::{Access, Request};
pub use self::stdout::Stdout;
pub use self::watch::Watch;
pub use self::workshop::Workshop;

#[derive(Clone)]
pub struct Engine {
    way: Way,
    guard: Option<Arc<dyn Guard>>,
}

#[derive(Clone)]
enum Way {
    Here(Host),
    /// Each call gives a socket to [`Engine::relay`] on another machine.
    Afar(Arc<dyn Fn() -> Result<UnixStream> + Send + Sync>),
}

impl Engine {
    pub fn new(host: Host) -> Self {
        Self { way: Way::Here(host), guard: None }
    }

    pub fn remote(connect: impl Fn() -> Result<UnixStream> + Send + Sync + 'static) -> Self {
        Self { way: Way::Afar(Arc::new(connect)), guard: None }
    }

    /// The same, for a caller who may do only what `guard` allows.
    pub fn guarded(&self, guard: Arc<dyn Guard>) -> Self {
        Self { way: self.way.clone(), guard: Some(guard) }
    }

    fn place(host: &Host) -> Result<Place> {
        let binary =
            std::fs::metadata("/proc/self/exe").context("cannot find firesteel's own file")?;
        let build = format!("{}-{}-{}", binary.size(), binary.mtime(), binary.mtime_nsec());
        Ok(Place {
            state: host.state().into(),
            images: host.images().into(),
            outside: host.outside(),
            tenancy: host.tenancy().clone(),
            build,
        })
    }

    /// Every request passes here. The ticket is to be kept until the answer has come.
    fn send(&self, mut request: Request) -> Result<(UnixStream, Option<Ticket>)> {
        let host = match &self.way {
            Way::Here(host) => host,
            Way::Afar(connect) => {
                let socket = connect()?;
                return Ok(frame::send(&socket, &request).map(|()| (socket, None))?);
            }
        };
        let ticket = self.vet(&mut request)?;
        let socket = match request.0 {
            Kind::Launch { subject, tools, attach } => {
                let socket = host.spawn(roles::KEEPER)?;
                frame::send(&socket, &Launch { place: Self::place(host)?, tools, subject, attach })
                    .map(|()| socket)?
            }
            Kind::Image(id) => {
                migrate::receive_image(firesteel_image::Store::open(host.tenancy().images())?, id)?
            }
            Kind::Call(call) => {
                let socket = host.call(roles::SERVICE, service::serve)?;
                frame::send(&socket, &(Self::place(host)?, call)).map(|()| socket)?
            }
        };
        Ok((socket, ticket))
    }

    /// Returns the answer, and the socket for what follows it.
    fn open<T: DeserializeOwned>(&self, call: Call) -> Result<(T, UnixStream)> {
        let (socket, _ticket) = self.send(Request(Kind::Call(call)))?;
        Ok((receive_answer(&socket)?, socket))
    }

    /// Lets VMs have a file or a folder of this machine.
    fn grant(&self, path: &Path, writable: bool) -> Result<()> {
        match (&self.way, &self.guard) {
            (Way::Afar(_), _) => Ok(()),
            (Way::Here(host), guard) => {
                guard.iter().try_for_each(|guard| guard.check_path(path, writable))?;
                host.grant(path, writable)
            }
        }
    }

    fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        Ok(self.open(call)?.0)
    }

    /// For a call whose answer is known where no VM has ever been. It starts no emulated host.
    fn call_if_used<T: DeserializeOwned + Default>(&self, call: Call) -> Result<T> {
        match &self.way {
            Way::Here(host) if !host.has_state() => Ok(T::default()),
            _ => self.call(call),
        }
    }

    fn tools(&self, spec: &VmSpec) -> Result<Tools> {
        self.tools_with(spec.kernel.as_deref())
    }

    fn tools_with(&self, kernel: Option<&Path>) -> Result<Tools> {
        let Way::Here(host) = &self.way else { return Ok(Tools::none()) };
        if let (Some(guard), Some(path)) = (&self.guard, kernel) {
            guard.check_path(path, false)?;
        }
        let Kernel { path, id } = kernel.map_or_else(kernel::ensure, Kernel::from_path)?;
        Ok(Tools { kernel: Some(KernelRef { path: host.expose(&path, &id)?, id }) })
    }

    /// What it takes to start something that exists. With its memory, it needs no kernel.
    fn tools_for(&self, original: Original, cold: bool) -> Result<Tools> {
        self.tools_to_start(&self.call(Call::Describe(original))?, cold)
    }

    fn tools_to_start(&self, it: &Description, cold: bool) -> Result<Tools> {
        if it.has_memory && !cold && it.spec.restart == Restart::No {
            Ok(Tools::none())
        } else {
            self.tools(&it.spec)
        }
    }

    /// Checks a new VM's spec, and lets it have the host paths in that.
    fn admit(&self, spec: &VmSpec) -> Result<()> {
        spec.check()?;
        spec.mounts.host_paths().try_for_each(|(path, writable)| self.grant(path, writable))
    }

    fn launch(
        &self,
        subject: Subject,
        tools: Tools,
        attach: Option<WindowSize>,
    ) -> Result<(Started, Session)> {
        let (socket, _ticket) = self.send(Request(Kind::Launch { subject, tools, attach }))?;
        Ok((receive_answer(&socket)?, Session::new(socket)))
    }

    /// Starts a new VM. Its image must not be removed until this returns. The session is of use
    /// only with `attach`, the size of the caller's terminal.
    pub fn run(
        &self,
        spec: VmSpec,
        attach: Option<WindowSize>,
        timings: &mut Timings,
    ) -> Result<(VmId, Session)> {
        self.admit(&spec)?;
        let tools = self.tools(&spec)?;
        timings.end("find the kernel");
        let (started, session) = self.launch(Subject::New(spec.into()), tools, attach)?;
        timings.end_around("start the keeper", started.timings);
        Ok((started.id, session))
    }

    /// Records a VM without starting it. Its image must not be removed until this returns.
    pub fn create(&self, spec: VmSpec) -> Result<VmId> {
        self.admit(&spec)?;
        self.call(Call::Create(spec.into()))
    }

    /// Starts a VM that is not running, as [`Self::run`] does. One that is asleep wakes, or with
    /// `cold` boots from its disk.
    pub fn start(&self, vm: &str, cold: bool, attach: Option<WindowSize>) -> Result<Session> {
        let tools = self.tools_for(Original::Vm(vm.into()), cold)?;
        Ok(self.launch(Subject::Existing { vm: vm.into(), cold }, tools, attach)?.1)
    }

    /// The layers of a VMM's jail where the VMs run, or why there can be none.
    pub fn try_jail(&self) -> Result<Vec<String>> {
        self.call(Call::TryJail)
    }

    /// Every VM, newest first.
    pub fn list(&self) -> Result<Vec<Record>> {
        self.call_if_used(Call::List)
    }

    pub fn inspect(&self, vm: &str) -> Result<Details> {
        self.call(Call::Inspect(vm.into()))
    }

    /// Removes a VM and its disk. One that is running or asleep needs `force`.
    pub fn remove(&self, vm: &str, force: bool) -> Result<()> {
        self.call(Call::Remove { vm: vm.into(), force })
    }

    /// Removes a VM in any state. Its VMM has been killed, but may still be giving its memory back.
    pub fn discard(&self, vm: &str) -> Result<()> {
        self.call(Call::Discard(vm.into()))
    }

    /// Sends the stop signal, and kills the workload after `grace`. The disk is written out.
    pub fn stop(&self, vm: &str, grace: Duration) -> Result<()> {
        self.call(Call::Stop { vm: vm.into(), grace, keep: false })
    }

    pub fn restart(&self, vm: &str, grace: Duration) -> Result<()> {
        self.call::<()>(Call::Stop { vm: vm.into(), grace, keep: true })?;
        self.start(vm, false, None).map(drop)
    }

    /// Signals the workload. For SIGKILL, it returns when the VM has stopped.
    pub fn signal(&self, vm: &str, signal: i32) -> Result<()> {
        self.call(Call::Signal { vm: vm.into(), signal })
    }

    /// Returns when the VM has stopped.
    pub fn wait(&self, vm: &str) -> Result<Ending> {
        self.call(Call::Wait(vm.into()))
    }

    pub fn pause(&self, vm: &str) -> Result<()> {
        self.call(Call::Pause(vm.into()))
    }

    pub fn resume(&self, vm: &str) -> Result<()> {
        self.call(Call::Resume(vm.into()))
    }

    pub fn sleep(&self, vm: &str) -> Result<()> {
        self.call(Call::Sleep(vm.into()))
    }

    pub fn wake(&self, vm: &str) -> Result<()> {
        self.call(Call::Wake(vm.into()))
    }

    /// Changes a VM, now if it is running and for its later starts. One that sleeps wakes.
    pub fn update(&self, vm: &str, update: Update) -> Result<()> {
        self.call(Call::Update { vm: vm.into(), update })
    }

    /// Joins the workload from now on, and gives the command that it runs.
    pub fn attach(&self, vm: &str) -> Result<(Command, Session)> {
        let (record, socket): (Record, _) = self.open(Call::Attach(vm.into()))?;
        Ok((record.spec.command, Session::new(socket)))
    }

    /// What the workload has written, and with `follow` what it writes until it stops.
    pub fn logs(&self, vm: &str, follow: bool, since: Option<SystemTime>) -> Result<Session> {
        Ok(Session::new(self.open::<()>(Call::Logs { vm: vm.into(), follow, since })?.1))
    }

    /// Returns when its health check has come to a verdict, if it has one, or it has stopped.
    pub fn await_health(&self, vm: &str) -> Result<Record> {
        self.call(Call::AwaitHealth(vm.into()))
    }

    /// Starts one more process in a running VM, waking it if it sleeps. `command` is given the
    /// workload's command, whose user, folder and variables are the defaults.
    pub fn exec(
        &self,
        vm: &str,
        window: WindowSize,
        command: impl FnOnce(Command) -> Result<Command>,
    ) -> Result<Session> {
        self.start_process(vm, None, |record| {
            let command = command(record.spec.command.clone())?;
            command.check()?;
            Ok(command.process(record.hostname(), window))
        })
    }

    /// With `visit`, a stopped VM is booted for this process alone, and stays stopped.
    fn start_process(
        &self,
        vm: &str,
        visit: Option<Tools>,
        process: impl FnOnce(&Record) -> Result<Process>,
    ) -> Result<Session> {
        let (record, socket): (Record, _) = self.open(Call::Agent { vm: vm.into(), visit })?;
        let process = process(&record)?;
        let timeout = process.timeout;
        let request = match record.is_live() {
            true => agent::Request::Exec(process),
            false => agent::Request::Run { identity: record.identity()?, process, keep_disk: true },
        };
        frame::send(&socket, &request).context("the VM has stopped")?;
        Ok(Session::new(socket).with_timeout(timeout))
    }

    /// Saves a VM, which carries on. When this returns, the snapshot survives a power cut.
    pub fn create_snapshot(&self, vm: &str, name: &str) -> Result<()> {
        self.call(Call::CreateSnapshot { vm: vm.into(), name: name.into() })
    }

    /// Every snapshot, newest first.
    pub fn snapshots(&self) -> Result<Vec<SnapshotDetails>> {
        self.call_if_used(Call::Snapshots)
    }

    pub fn remove_snapshot(&self, name: &str) -> Result<()> {
        self.call(Call::RemoveSnapshot(name.into()))
    }

    /// Puts a VM back to a snapshot. Returns the name of a new snapshot of what that replaced.
    pub fn rollback(&self, vm: &str, snapshot: &str) -> Result<String> {
        self.call(Call::Rollback { vm: vm.into(), snapshot: snapshot.into() })
    }

    /// Sets secrets, or removes those without a value, for the processes that start from now on.
    /// Gives the names of all.
    pub fn change_secrets(
        &self,
        vm: &str,
        changes: std::collections::BTreeMap<String, Option<String>>,
    ) -> Result<Vec<String>> {
        self.call(Call::ChangeSecrets { vm: vm.into(), changes })
    }

    /// A VM's record, without the figures that [`Self::inspect`] asks it for.
    pub fn record(&self, vm: &str) -> Result<Record> {
        self.call(Call::Record(vm.into()))
    }

    /// What a VM or a snapshot is made from.
    pub fn spec_of(&self, original: Original) -> Result<VmSpec> {
        Ok(self.call::<Description>(Call::Describe(original))?.spec)
    }

    pub fn headroom(&self) -> Result<Headroom> {
        self.call(Call::Headroom)
    }

    pub fn disk_usage(&self) -> Result<DiskUsage> {
        self.call_if_used(Call::DiskUsage)
    }

    /// Deletes the cached snapshots of one image, or all cached snapshots and code disks. They are
    /// made again when needed.
    pub fn clear_cache(&self, image: Option<Digest>) -> Result<()> {
        self.call_if_used(Call::ClearCache(image))
    }
}
