//! A VM's folder, which is named after it: finding it, and telling whether the VM is alive.
//!
//! A VM is alive exactly while its keeper holds the lock on [`ALIVE`], whatever its record says.
//! The folder's own `flock` is held only across a change: starting, stopping or removing.

use std::fs::File;
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::{Context, Result, bail};
use firesteel_proto::agent::FailureKind::{Missing, Taken};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FlockOperation, OFlags, fcntl_lock};
use rustix::process::{Flock, FlockType, Pid, PidfdFlags, Signal};
use rustix::process::{fcntl_getlk, pidfd_open, pidfd_send_signal};

use crate::calls::Place;
use crate::folder::{Document, Folder, if_found};
use crate::migration::Departure;
use crate::record::Remarks;
use crate::record::{Ending, KILLED, Record, Status};
use crate::spec::check_name;
use crate::state::{Area, Draft, State};
use crate::storage::stowage::{self, Stowage};
use crate::{brake, lease};

const ALIVE: &str = "alive";
const CONTROL: &str = "control";

pub struct Vm {
    pub folder: Folder,
    pub record: Record,
}

/// What a keeper holds for as long as its VM runs.
pub struct Presence {
    _lock: File,
    pub control: UnixListener,
}

impl Presence {
    /// The lock is a POSIX one, so that others can see it without taking it. It would be lost if
    /// this process opened the file again.
    pub fn take(folder: &Folder) -> Result<Self> {
        let lock = folder.open_file(ALIVE, OFlags::RDWR | OFlags::CREATE)?;
        fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive).context("the VM is running")?;
        [CONTROL, brake::FILE, lease::DEADLINE].iter().try_for_each(|it| folder.remove_file(it))?;
        let control = UnixListener::bind(folder.short_path(CONTROL));
        Ok(Self { _lock: lock, control: control.context("cannot create the VM's control socket")? })
    }
}

impl Vm {
    /// Gives a new VM its name. The folder stays locked.
    pub fn publish(state: &State, mut draft: Draft, record: Record) -> Result<Self> {
        let name = record.name();
        draft.write(&record, record.is_durable())?;
        for _ in 0..2 {
            match draft.publish(state, Area::Vms, name)? {
                Ok(folder) => {
                    if record.is_durable() {
                        state.open_area(Area::Vms)?.sync()?;
                    }
                    return Ok(Self { folder, record });
                }
                // Looking at the holder removes it if it is only the remains of a crash.
                Err(refused) => (draft, _) = (refused, Self::open(state, name)?),
            }
        }
        Err(taken(name))
    }

    /// The VM with this folder name, as it really is now.
    pub fn open(state: &State, name: &str) -> Result<Option<Self>> {
        let Some(folder) = state.open(Area::Vms, name)? else { return Ok(None) };
        let record = match folder.read::<Record>() {
            Ok(record) => record,
            // Only the record of a VM that was to be removed is ever left unsynced, so this is
            // what a power cut has left of one, or the folder has just gone.
            Err(_) if is_blank(&folder)? => {
                folder.as_file().lock()?;
                return if folder.is_in_place() {
                    state.withdraw(folder).map(|_| None)
                } else {
                    Ok(None)
                };
            }
            Err(error) => bail!("{error:#}; `firesteel rm -f {name}` deletes that VM"),
        };
        let vm = Self { folder, record };
        if !vm.record.is_live() || vm.keeper()?.is_some() {
            return vm.with_remarks().map(Some);
        }
        let vm = vm.lock(state)?;
        vm.iter().try_for_each(Self::unlock)?;
        vm.map(Self::with_remarks).transpose()
    }

    fn with_remarks(mut self) -> Result<Self> {
        let (folder, is_live) = (&self.folder, self.record.is_live());
        self.record.remarks = Remarks {
            held: if is_live { brake::reason_in(folder)? } else { None },
            moving_to: Departure::of(folder)?.map(|it| it.url),
            is_stowed: !is_live && Stowage::of(folder)?.is_some_and(|it| it.is_released()),
        };
        if self.record.remarks.held.is_some() {
            self.record.status = Status::Paused;
        }
        Ok(self)
    }

    /// Makes sure that no other host has, or can come to have, a locked VM that is to run or change.
    pub fn make_own(&self, place: &Place) -> Result<()> {
        Departure::check_none(self)?;
        if self.record.is_live() { Ok(()) } else { stowage::claim(place, self) }
    }

    /// Waits until nobody else is changing the VM, and settles what a crash has left untrue.
    pub fn lock(mut self, state: &State) -> Result<Option<Self>> {
        self.folder.as_file().lock()?;
        if !self.folder.is_in_place() {
            return Ok(None);
        }
        self.record = self.folder.read()?;
        if self.record.is_live() && self.keeper()?.is_none() {
            if self.record.spec.remove {
                return state.withdraw(self.folder).map(|_| None);
            }
            let ending = Ending::failed(KILLED, "its keeper was killed, or the host went down");
            self.record.set_status(Status::Stopped(ending));
            self.record.layers.memory = None;
            // With a full disk the truth cannot be written, but it can still be told.
            let _ = self.save_and_tidy();
        }
        Ok(Some(self))
    }

    pub fn unlock(&self) -> Result<()> {
        Ok(self.folder.as_file().unlock()?)
    }

    pub fn save(&self) -> Result<()> {
        self.folder.write(&self.record, self.record.is_durable())
    }

    /// Saves the record, and deletes the layers that it no longer names.
    pub fn save_and_tidy(&self) -> Result<()> {
        self.save()?;
        self.record.layers.remove_others(&self.folder)
    }

    /// Finds a VM and locks it.
    pub fn claim(state: &State, wanted: &str) -> Result<Self> {
        Self::find(state, wanted)?.lock(state)?.ok_or_else(|| missing(wanted))
    }

    /// The process that keeps the VM, if it is alive. A keeper must not ask this of its own VM.
    pub fn keeper(&self) -> Result<Option<Pid>> {
        keeper_of(&self.folder)
    }

    /// A connection to the keeper, if there is one.
    pub fn connect(&self) -> Option<UnixStream> {
        UnixStream::connect(self.folder.short_path(CONTROL)).ok()
    }

    /// Every VM, newest first.
    pub fn all(state: &State) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        for name in state.names(Area::Vms)? {
            records.extend(Self::open(state, &name)?.map(|vm| vm.record));
        }
        records.sort_by_key(|record| std::cmp::Reverse(record.created));
        Ok(records)
    }

    /// Finds a VM by its name, its id, the start of its id, or its [`Record::handle`].
    pub fn find(state: &State, wanted: &str) -> Result<Self> {
        if let Some((name, id)) = wanted.split_once('@') {
            check_name("VM name", name)?;
            return Self::open(state, name)?
                .filter(|vm| vm.record.id.as_str() == id)
                .ok_or_else(|| missing(name));
        }
        check_name("VM name", wanted)?;
        if let Some(vm) = Self::open(state, wanted)? {
            return Ok(vm);
        }
        let mut matches = Self::all(state)?;
        matches.retain(|record| record.id.as_str().starts_with(wanted));
        match &matches[..] {
            [] => Err(missing(wanted)),
            [only] => Self::open(state, only.name())?.ok_or_else(|| missing(wanted)),
            _ => bail!("{wanted} is the start of {} VMs' ids; give more of it", matches.len()),
        }
    }
}

fn keeper_of(folder: &Folder) -> Result<Option<Pid>> {
    let Some(file) = if_found(folder.read_file(ALIVE))? else { return Ok(None) };
    let holder = fcntl_getlk(file, &Flock::from(FlockType::WriteLock))?;
    // A keeper in another PID namespace has no number here.
    Ok(holder.map(|lock| lock.pid.unwrap_or(Pid::INIT)))
}

/// Kills the keeper of the VM in `folder`, if it has one, and so its VMM. Waits until it has gone.
pub fn kill_keeper(folder: &Folder) -> Result<()> {
    let Some(pid) = keeper_of(folder)?.filter(|pid| !pid.is_init()) else { return Ok(()) };
    let process = pidfd_open(pid, PidfdFlags::empty());
    // Otherwise the number may have gone to another process before it was opened.
    if keeper_of(folder)? == Some(pid) {
        let process = process.context("cannot kill the VM's keeper")?;
        let _ = pidfd_send_signal(&process, Signal::KILL);
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], None))?;
    }
    Ok(())
}

fn is_blank(folder: &Folder) -> Result<bool> {
    let text = if_found(folder.read_file(Record::FILE))?.map(std::io::read_to_string);
    Ok(text.is_none_or(|text| text.is_ok_and(|text| text.bytes().all(|byte| byte == 0))))
}

pub fn taken(name: &str) -> anyhow::Error {
    Taken
        .saying(format_args!(
            "a VM named {name} exists; remove it with `firesteel rm {name}`, or choose another name"
        ))
        .into()
}

pub fn missing(name: &str) -> anyhow::Error {
    Missing.saying(format_args!("there is no VM {name}; `firesteel ps -a` lists them")).into()
}
