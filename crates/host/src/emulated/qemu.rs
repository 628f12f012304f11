//! One QEMU process, from its command line to its exit.
#![allow(unsafe_code, reason = "reading the time-stamp counter is an unsafe intrinsic")]

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::{self, Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant, SystemTime};
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow, ensure};
use firesteel_proto::ByteSize;
use firesteel_proto::emulated::{self as inside, Report, Spawn};
use firesteel_proto::mux::{Mux, Side, StreamId};
use fs_err as fs;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Access, access};
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, getrlimit, pidfd_open, setrlimit};

use super::jail;
use crate::{ext4, initramfs, kernel};

const PROGRAM: &str = "qemu-system-x86_64";
/// How long booting or shutting down may take. Either takes seconds, unless the machine is swamped.
const PATIENCE: Duration = Duration::from_secs(150);
/// Before this version, a CPU can keep for good its translation of code that another thread's CPU
/// was patching. Linux patches itself as it runs, and then dies of a breakpoint that is not there.
const SAFE_THREADS: (u32, u32) = (8, 1);

/// QEMU 7.2 can miss an interrupt that another of its threads raises just as a guest of the machine exits
/// (`do_vmexit` changes `interrupt_request` without a lock). If that was the timer's, time stands still in
/// the machine until another one comes.
const HEARTBEAT: Duration = Duration::from_secs(1);

pub fn find_qemu() -> Result<PathBuf> {
    let search = env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin".into());
    let mut paths = env::split_paths(&search).map(|folder| folder.join(PROGRAM));
    let found = paths.find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok());
    let found = found.with_context(|| {
        let install = [
            ("/usr/bin/dnf", "dnf install qemu-system-x86-core"),
            ("/usr/bin/pacman", "pacman -S qemu-system-x86"),
            ("/usr/bin/zypper", "zypper install qemu-x86"),
        ];
        let known = install.into_iter().find(|(manager, _)| Path::new(manager).exists());
        let install = known.map_or("apt-get install qemu-system-x86", |(_, command)| command);
        format!("the emulated host needs {PROGRAM}, which is not on PATH; run `sudo {install}`")
    })?;
    Ok(path::absolute(found)?)
}

/// Whether `qemu` can safely give each CPU a thread.
pub fn runs_in_parallel(qemu: &Path) -> Result<bool> {
    let output = Command::new(qemu).arg("--version").output();
    let output = output.with_context(|| format!("cannot run {}", qemu.display()))?;
    Ok(version(&String::from_utf8_lossy(&output.stdout)) >= Some(SAFE_THREADS))
}

fn version(banner: &str) -> Option<(u32, u32)> {
    let mut numbers = banner.split_once("version ")?.1.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

pub struct Machine<'a> {
    pub qemu: &'a Path,
    pub kernel: &'a Path,
    /// Takes the initramfs and the console's log.
    pub folder: &'a Path,
    pub mode: &'static str,
    pub memory: ByteSize,
    pub cpus: usize,
    /// Whether the clock counts instructions, 1 ns each.
    pub counted: bool,
    /// Added to the kernel's command line.
    pub parameters: &'a str,
    /// Made if it is missing.
    pub disk: &'a Path,
    /// Read-only folders, as (path inside, path here).
    pub shares: &'a [(&'a str, &'a Path)],
}

/// A running machine. Dropping it cuts the power.
pub struct Qemu {
    child: Child,
    log: PathBuf,
}

impl Machine<'_> {
    /// Returns when PID 1 is ready for a [`Spawn`].
    pub fn boot(&self) -> Result<(Qemu, Mux)> {
        if !self.disk.exists() {
            create_disk(self.disk)?;
        }
        let (initrd, log) = (self.folder.join("initramfs"), self.folder.join("console.log"));
        fs::write(&initrd, initramfs())?;
        fs::write(&log, "")?;
        // Each file that is open in a share is a descriptor of QEMU's, and each stream one of ours.
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;

        let (wire, far) = UnixStream::pair()?;
        let output = fs::OpenOptions::new().append(true).open(&log)?.into_file();
        let mut command = self.command(&initrd)?;
        command.stdin(OwnedFd::from(far)).stdout(output.try_clone()?).stderr(output);
        let shares = self.shares.iter().map(|&(_, path)| path);
        let readable: Vec<_> = shares.chain([self.kernel, &initrd]).collect();
        let child = jail::spawn(&mut command, &readable, &[self.disk, &log, "/dev/null".as_ref()])?;
        // This closes our copy of QEMU's end, so that its exit shows on the wire.
        drop(command);

        let (qemu, mut mux) = (Qemu { child, log }, Mux::new(wire.into(), Side::Outer)?);
        mux.heartbeat = (!self.counted).then_some(HEARTBEAT);
        let started = Instant::now();
        while mux.receive().map_err(|error| qemu.explain(error))? != Some(Report::Ready) {
            let left =
                PATIENCE.checked_sub(started.elapsed()).ok_or(io::ErrorKind::TimedOut.into());
            left.and_then(|left| mux.wait(&[], Some(left))).map_err(|error| qemu.explain(error))?;
        }
        Ok((qemu, mux))
    }

    fn command(&self, initrd: &Path) -> Result<Command> {
        let (accel, tsc_khz): (&[_], _) = match self.counted {
            true => (&["-accel", "tcg", "-icount", "shift=0"], 1_000_000),
            false if self.cpus > 1 && !runs_in_parallel(self.qemu)? => {
                (&["-accel", "tcg,thread=single"], tsc_khz())
            }
            false => (&["-accel", "tcg,thread=multi"], tsc_khz()),
        };
        // Linux cannot time the TSC against an emulated timer on a busy machine, so it is told.
        // Mitigations guard against a real CPU's speculation, which emulated code does not steer.
        let parameters = format!(
            "{} console=ttyS0 reboot=t panic=-1 mitigations=off tsc=reliable \
             tsc_early_khz={tsc_khz} {} -- {}",
            kernel::BOOT_PARAMETERS,
            self.parameters,
            self.mode
        );
        // Nested KVM is known to work on this model, with four levels of page tables. With the
        // "fast string" features, Linux copies and clears memory in a way that QEMU does a byte at
        // a time. The counted clock keeps them, since it stands for real CPUs.
        let cpu = format!("max,la57=off{}", if self.counted { "" } else { ",erms=off,fsrm=off" });
        let mut command = Command::new(self.qemu);
        command.env_clear().current_dir("/").args(accel);
        command.arg("-kernel").arg(self.kernel).arg("-initrd").arg(initrd);
        command.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
        let sandbox = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
        for (option, value) in [
            ("-append", &*parameters),
            ("-machine", "microvm,acpi=on,pit=on,pic=on,rtc=on"),
            ("-cpu", &cpu),
            ("-smp", &self.cpus.to_string()),
            ("-m", &format!("{}M", self.memory.0 >> 20)),
            ("-display", "none"),
            ("-sandbox", sandbox),
            ("-global", "virtio-mmio.force-legacy=false"),
            ("-serial", "chardev:console"),
            ("-chardev", "socket,id=wire,fd=0"),
            ("-device", "virtio-serial-device,max_ports=2"),
            ("-device", "virtserialport,chardev=wire,nr=1"),
            ("-device", "virtio-rng-device"),
            ("-device", "virtio-blk-device,drive=disk"),
        ] {
            command.args([option, value]);
        }
        let console = self.folder.join("console.log");
        command.arg("-chardev").arg(with_path("file,id=console,append=on,path=", &console));
        // Flushes reach the real disk. When that is full, writes fail; QEMU would otherwise pause.
        let drive = "id=disk,if=none,format=raw,cache=writeback,discard=unmap,werror=report,file=";
        command.arg("-drive").arg(with_path(drive, self.disk));
        for (index, (tag, path)) in self.shares.iter().enumerate() {
            let share = "security_model=none,readonly=on,multidevs=remap";
            command.arg("-fsdev").arg(with_path(&format!("local,id=s{index},{share},path="), path));
            command.args(["-device", &format!("virtio-9p-device,fsdev=s{index},mount_tag={tag}")]);
        }
        Ok(command)
    }
}

impl Qemu {
    /// Turns the failure of the wire into an error that shows the machine's last words.
    pub fn explain(&self, error: io::Error) -> anyhow::Error {
        let cause = match error.kind() {
            io::ErrorKind::TimedOut => "did not start in time".into(),
            io::ErrorKind::InvalidData => format!("misbehaved ({error})"),
            _ => "stopped".to_string(),
        };
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log).replace(|c: char| c.is_control() && c != '\n', "");
        // The reason for a panic comes before the kernel's own report of it.
        let lines: Vec<_> = log.lines().collect();
        let panic = lines.iter().position(|line| line.contains("Kernel panic"));
        let end = panic.map_or(lines.len(), |line| line + 1);
        let last = lines[end.saturating_sub(8)..end].iter().map(|line| format!("\n  {line}"));
        anyhow!("the emulated host {cause}; see {}{}", self.log.display(), String::from_iter(last))
    }

    /// Closes the wire, at which PID 1 unmounts the disk and stops the machine.
    pub fn shut_down(self, wire: Mux) -> Result<()> {
        drop(wire);
        let process = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
        let patience = Timespec::try_from(PATIENCE)?;
        let exited = poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&patience))?;
        ensure!(exited > 0, "the emulated host did not shut down in time");
        Ok(())
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub fn order(command: inside::Command, streams: [Option<StreamId>; 3]) -> Spawn {
    Spawn { command, streams, now: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() }
}

/// In QEMU's lists of options, a comma within a value is doubled.
fn with_path(options: &str, path: &Path) -> OsString {
    let parts: Vec<_> = path.as_os_str().as_bytes().split(|&byte| byte == b',').collect();
    OsString::from_vec([options.as_bytes(), &parts.join(&b",,"[..])].concat())
}

/// A sparse disk, as large as the filesystem that holds it. It gets its name only when it is whole.
fn create_disk(path: &Path) -> Result<()> {
    let new = fs::File::create(path.with_extension("new"))?;
    let room = rustix::fs::fstatvfs(&new)?;
    let size = ByteSize::mib((room.f_blocks * room.f_frsize) >> 20);
    let size = size.clamp(ByteSize::gib(16), ByteSize::gib(1024));
    new.set_len(size.0)?;
    ext4::format(&new, size.0)?;
    new.sync_all()?;
    fs::rename(new.path(), path)?;
    Ok(fs::File::open(path.parent().unwrap_or(path))?.sync_all()?)
}

/// The rate of this machine's time-stamp counter, which QEMU passes through.
fn tsc_khz() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several readings, the quickest is the one that the scheduler did not interrupt.
    let reading = || {
        let readings = [(); 16].map(|()| (ticks(), Instant::now(), ticks()));
        let quickest =
            readings.into_iter().min_by_key(|&(before, _, after)| after.abs_diff(before));
        quickest.map(|(before, time, after)| (before.midpoint(after), time)).expect("16 readings")
    };
    let (first, start) = reading();
    thread::sleep(Duration::from_millis(10));
    let (last, end) = reading();
    (u128::from(last.abs_diff(first)) * 1_000_000 / (end - start).as_nanos()) as u64
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_compare_as_numbers() {
        let safe = |version| {
            let banner = format!("QEMU emulator version {version} (Debian 1:9.9)\nCopyright");
            super::version(&banner) >= Some(super::SAFE_THREADS)
        };
        assert_eq!(["7.2.22", "8.0.5", "odd"].map(safe), [false; 3]);
        assert_eq!(["8.1.0", "9.0.2", "10.0.0"].map(safe), [true; 3]);
    }
}
