//! The cgroups of the workload: one around all of it, and within that one for each job.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use firesteel_proto::agent::Usage;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags, openat};

use crate::boot;

const WORKLOAD: &str = "/sys/fs/cgroup/workload";

/// RAM that the workload cannot take. Killing a process does not free what it put into tmpfs, and
/// a kernel with no memory and nobody left to kill panics.
const RESERVE: u64 = 2 << 20;

/// Makes the cgroup around the workload, and gives it the memory that is free now.
pub fn create_workload() -> Result<()> {
    boot::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory")?;
    fs::create_dir(WORKLOAD).context("cannot create the workload's cgroup")?;
    boot::write(&format!("{WORKLOAD}/cgroup.subtree_control"), "+memory")?;
    limit_workload()
}

/// Kills all that is in a job's cgroup, and returns when it has gone.
pub fn empty(name: &str) -> Result<()> {
    boot::write(&format!("{WORKLOAD}/{name}/cgroup.kill"), "1")?;
    let (events, mut text) = (File::open(format!("{WORKLOAD}/{name}/cgroup.events"))?, [0; 11]);
    while events.read_exact_at(&mut text, 0).map(|()| &text != b"populated 0")? {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&events, PollFlags::PRI)], None))?;
    }
    Ok(())
}

/// Lets the workload have what it holds now, and all that is available besides.
pub fn limit_workload() -> Result<()> {
    let read = |name| fs::read_to_string(format!("{WORKLOAD}/memory.{name}"));
    let (current, table) = (read("current")?.trim().parse::<u64>()?, read("stat")?);
    // MemAvailable has counted these already.
    let caches = ["active_file", "inactive_file", "slab_reclaimable"];
    let held = current.saturating_sub(caches.iter().flat_map(|name| field(&table, name)).sum());
    let limit = held + meminfo("MemAvailable:")?.saturating_sub(RESERVE);
    ensure!(limit > 0, "the VM has too little memory");
    boot::write(&format!("{WORKLOAD}/memory.max"), &limit.to_string())
}

/// A line of /proc/meminfo, in bytes.
pub fn meminfo(name: &str) -> Result<u64> {
    let kibibytes = field(&fs::read_to_string("/proc/meminfo")?, name);
    Ok(kibibytes.with_context(|| format!("/proc/meminfo has no {name}"))? << 10)
}

/// The number after `name` in a table of the kernel's.
fn field(table: &str, name: &str) -> Option<u64> {
    table.split_ascii_whitespace().skip_while(|word| *word != name).nth(1)?.parse().ok()
}

/// Reads a short table of the kernel's from its start.
fn read_field(file: &File, name: &str) -> Option<u64> {
    let mut table = [0; 256];
    let length = file.read_at(&mut table, 0).ok()?;
    field(str::from_utf8(&table[..length]).ok()?, name)
}

/// Stops and starts every process of the workload.
pub struct Freezer {
    control: File,
    events: File,
}

impl Freezer {
    /// A process that is still in the kernel after this long stops on its way out, so it runs no
    /// code of its own either.
    const PATIENCE: Duration = Duration::from_millis(100);

    pub fn open() -> Result<Self> {
        let open = |name| {
            File::options()
                .read(true)
                .write(name == "freeze")
                .open(format!("{WORKLOAD}/cgroup.{name}"))
        };
        let both = open("freeze").and_then(|control| Ok(Self { control, events: open("events")? }));
        both.context("cannot open the workload's cgroup")
    }

    pub fn freeze(&self) -> Result<()> {
        self.control.write_all_at(b"1", 0).context("cannot freeze the workload")?;
        // The kernel announces the change only once in 10 ms. The processes need only a turn.
        let began = Instant::now();
        while read_field(&self.events, "frozen") != Some(1) && began.elapsed() < Self::PATIENCE {
            thread::yield_now();
        }
        Ok(())
    }

    pub fn thaw(&self) -> Result<()> {
        self.control.write_all_at(b"0", 0).context("cannot thaw the workload")
    }
}

/// Removes a job's cgroup, and says whether it is gone. One that still has a process stays.
pub fn remove(name: &str) -> bool {
    fs::remove_dir(format!("{WORKLOAD}/{name}"))
        .err()
        .is_none_or(|error| error.kind() == std::io::ErrorKind::NotFound)
}

/// The cgroup of one job: a process and all that it starts.
pub struct Cgroup {
    pub name: String,
    folder: File,
    memory_events: File,
}

impl Cgroup {
    pub fn create(name: &str) -> Result<Self> {
        let path = format!("{WORKLOAD}/{name}");
        let create = || -> std::io::Result<Self> {
            fs::create_dir(&path)?;
            let memory_events = File::open(format!("{path}/memory.events"))?;
            Ok(Self { name: name.into(), folder: File::open(&path)?, memory_events })
        };
        create().with_context(|| format!("cannot create {path}"))
    }

    /// Whether the kernel has killed any process in here for lack of memory.
    pub fn ran_out_of_memory(&self) -> bool {
        read_field(&self.memory_events, "oom_kill").is_some_and(|count| count > 0)
    }

    pub fn usage(&self, duration: Duration) -> Usage {
        let read = |name| {
            let file = openat(&self.folder, name, OFlags::CLOEXEC, Mode::empty()).ok()?;
            std::io::read_to_string(File::from(file)).ok()
        };
        let cpu = read("cpu.stat").and_then(|table| field(&table, "usage_usec"));
        let peak = read("memory.peak").and_then(|text| text.trim().parse().ok());
        Usage {
            duration,
            cpu_time: Duration::from_micros(cpu.unwrap_or(0)),
            peak_memory: peak.unwrap_or(0),
        }
    }

    pub fn kill(&self) -> rustix::io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        rustix::io::write(openat(&self.folder, "cgroup.kill", flags, Mode::empty())?, b"1")
            .map(drop)
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}
