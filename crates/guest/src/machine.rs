//! The VM's stages: blank, primed with an image, running its workload or frozen, and finished.

use std::collections::VecDeque;
use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use firesteel_proto::agent::{Identity, Process, Root};
use firesteel_proto::mounts::Mounts;
use firesteel_proto::vmm::Size;
use rustix::mm::{MlockAllFlags, mlockall};

use crate::accounts::Accounts;
use crate::cgroup::Freezer;
use crate::identity::Nameplate;
use crate::job::{Berth, Job};
use crate::launch::DEFAULT_PATH;
use crate::link::Link;
use crate::mounts::Table;
use crate::network::Cards;
use crate::resize::Resizer;
use crate::rootfs::{self, Disk};
use crate::volume::Volume;
use crate::{boot, cgroup, children};

#[derive(Default)]
pub struct Machine {
    primed: Option<Primed>,
    keep_disk: bool,
    frozen: bool,
    pub workload_ended: bool,
    /// Made before a snapshot, so that its copies share it instead of each making one.
    spare: Option<Berth>,
    berths_made: u64,
    /// The cgroups of execs that have ended and left a process behind.
    in_use: VecDeque<String>,
}

struct Primed {
    disk: Disk,
    nameplate: Nameplate,
    cards: Cards,
    mounts: Table,
    freezer: Freezer,
    resizer: Resizer,
    /// Read ahead of time, which holds only until the workload has had a chance to change them.
    accounts: Accounts,
    /// Taken by the workload.
    berth: Option<Berth>,
}

impl Primed {
    fn assume(&mut self, identity: &Identity) -> Result<()> {
        self.nameplate.assume(identity)?;
        self.cards
            .assume(&identity.addresses, identity.keeps_peers)
            .context("cannot set up the network")
    }
}

impl Machine {
    pub fn prime(&mut self, root: &Root) -> Result<()> {
        ensure!(self.primed.is_none(), "the VM already has a root filesystem");
        let disk = rootfs::enter(root)?;
        let cards = Cards::bring_up(root).context("cannot set up the network")?;
        cgroup::create_workload()?;
        let (nameplate, accounts) = (Nameplate::open()?, Accounts::read()?);
        let (freezer, berth) = (Freezer::open()?, Some(Berth::new("main")?));
        self.primed = Some(Primed {
            disk,
            nameplate,
            cards,
            mounts: Table::default(),
            freezer,
            resizer: Resizer::new()?,
            accounts,
            berth,
        });
        // Nearly every start looks these up; afterwards they are in the kernel's caches.
        for folder in DEFAULT_PATH.split(':') {
            let _ = fs::metadata(format!("{folder}/sh"));
        }
        // This maps all of the agent, so that it takes no page faults of its own after a restore.
        mlockall(MlockAllFlags::CURRENT).context("the VM has too little memory")
    }

    pub fn run(
        &mut self,
        identity: &Identity,
        process: &Process,
        keep_disk: bool,
        link: &mut Link,
    ) -> Result<Job> {
        let primed = self.primed.as_mut().context("the VM has no root filesystem yet")?;
        let berth = primed.berth.take().context("the VM has already started its workload")?;
        self.keep_disk = keep_disk;
        let tune =
            |(path, value): &(String, String)| boot::write(&format!("/proc/sys/{path}"), value);
        let job = (primed.assume(identity))
            .and_then(|()| identity.sysctls.iter().try_for_each(tune))
            .and_then(|()| primed.mounts.furnish(&primed.disk, &identity.mounts, &process.workdir))
            .and_then(|()| primed.accounts.resolve(&process.user))
            .and_then(|user| Job::start(process, &user, berth, None, link));
        job.or_else(|error| self.finish().and(Err(error)))
    }

    pub fn disk(&self) -> Result<&Disk> {
        Ok(&self.primed.as_ref().context("the VM has no root filesystem yet")?.disk)
    }

    fn running(&mut self) -> Result<&mut Primed> {
        let primed = self.primed.as_mut().filter(|primed| primed.berth.is_none());
        primed.context("the VM has not started its workload")
    }

    fn new_berth(&mut self) -> Result<Berth> {
        self.berths_made += 1;
        Berth::new(&format!("exec-{}", self.berths_made))
    }

    pub fn exec(&mut self, process: &Process, link: &mut Link) -> Result<Job> {
        let began = Instant::now();
        self.running()?;
        ensure!(!self.workload_ended, "the VM is stopping");
        let user = Accounts::read()?.resolve(&process.user)?;
        let berth = self.spare.take().map_or_else(|| self.new_berth(), Ok)?;
        let name = berth.cgroup.name.clone();
        Job::start(process, &user, berth, Some(began), link)
            .inspect_err(|_| self.remove_cgroup(name))
    }

    /// Frees what a job that has ended still holds.
    pub fn clear_away(&mut self, job: Job) {
        if !job.is_workload() {
            self.remove_cgroup(job.cgroup.name);
        }
    }

    /// Also comes back to one that a daemon was still using.
    fn remove_cgroup(&mut self, name: String) {
        let names = [self.in_use.pop_front(), Some(name)].into_iter().flatten();
        self.in_use.extend(names.filter(|name| !cgroup::remove(name)));
    }

    /// Kills the processes that execs have left behind.
    pub fn end_leftovers(&self) -> Result<()> {
        self.in_use.iter().try_for_each(|name| cgroup::empty(name))
    }

    pub fn resize(&mut self, slots: &[String], size: Size) -> Result<()> {
        let primed = self.primed.as_mut().context("the VM has no root filesystem yet")?;
        primed.resizer.follow(slots, size)
    }

    pub fn mount(&mut self, mounts: &Mounts) -> Result<()> {
        let primed = self.running()?;
        primed.mounts.change(&primed.disk, mounts)
    }

    pub fn release(&mut self, bay: u8) -> Result<()> {
        self.running()?.mounts.release(bay)
    }

    pub fn volume(&mut self, slot: &str) -> Result<&Volume> {
        self.running()?.mounts.volume(slot)
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen
    }

    pub fn freeze(&mut self) -> Result<()> {
        // A guest that is short of memory can still be frozen.
        self.spare = self.spare.take().or_else(|| self.new_berth().ok());
        let primed = self.running()?;
        primed.nameplate.cover_boot_id()?;
        primed.freezer.freeze()?;
        self.frozen = true;
        Ok(())
    }

    pub fn thaw(&mut self, identity: Option<&Identity>, keep_disk: bool) -> Result<()> {
        let primed = self.running()?;
        if let Some(identity) = identity {
            primed.assume(identity)?;
            primed.mounts.change(&primed.disk, &identity.mounts)?;
        }
        primed.freezer.thaw()?;
        (self.frozen, self.keep_disk) = (false, keep_disk);
        Ok(())
    }

    /// Leaves the VM so that the host can kill it. Every process must have ended or been killed.
    pub fn finish(&self) -> Result<()> {
        let is_kept = |primed: &&Primed| self.keep_disk || primed.mounts.outlive;
        let Some(primed) = self.primed.as_ref().filter(is_kept) else { return Ok(()) };
        children::wait_for_all();
        let others = primed.mounts.seal();
        if self.keep_disk { primed.disk.seal().and(others) } else { others }
    }
}
