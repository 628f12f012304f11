//! Gives the two sides of each row their turns.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result, bail};
use firesteel_testkit::{Command, Running, tool};
use fs_err as fs;
use rustix::io::Errno;
use rustix::process::{self, WaitOptions};
use tempfile::TempDir;

use super::images::Subject;
use super::report::{Measured, Results, Times};
use super::rows::{Rival, Row};
use super::{Plan, figures, inputs, rows};

/// What every guest echoes. It is short because Firecracker's serial port costs an exit a byte.
pub const ANSWER: &str = "ok!";

/// Enough to load the largest image under emulation. Other commands keep the tests' timeout.
pub const LOAD_TIMEOUT: Duration = Duration::from_secs(3600);

/// The temporary folder that holds the programs and their state.
pub struct Lab {
    folder: TempDir,
    archives: PathBuf,
    /// How long a VM may take to start or to answer.
    pub patience: Duration,
    /// Whether firesteel plays Firecracker's part just now.
    pub stands_in: AtomicBool,
}

impl Lab {
    pub fn programs(&self) -> PathBuf {
        self.folder.path().join("programs")
    }

    /// A side's `HOME`.
    pub fn state(&self, side: &str) -> Result<PathBuf> {
        let folder = self.folder.path().join("state").join(side);
        fs::create_dir_all(&folder)?;
        Ok(folder)
    }

    pub fn reset(&self, side: &str) -> Result<()> {
        settle()?;
        Ok(fs::remove_dir_all(self.state(side)?)?)
    }

    fn clear(&self) -> Result<()> {
        settle()?;
        Ok(fs::remove_dir_all(self.folder.path().join("state"))?)
    }

    pub fn archive(&self, subject: Subject) -> Result<PathBuf> {
        let archive = self.folder.path().join(format!("{}.tar", subject.image.name));
        if !archive.exists() {
            fs::copy(self.archives.join(subject.image.name), &archive)?;
        }
        Ok(archive)
    }

    /// A command with nothing in its environment but folders of its own.
    pub fn command(&self, side: &str, program: impl AsRef<OsStr>) -> Result<Command> {
        let home = self.state(side)?;
        Ok(tool(self.programs().join(program.as_ref())).configure(|command| {
            command.env_clear().env("HOME", &home).env("TMPDIR", &home).current_dir(&home);
            command.stdin(std::process::Stdio::null());
        }))
    }

    /// Runs `load` unless this side has had the image since its last reset.
    pub fn load_once(&self, side: &str, subject: Subject, load: Command) -> Result<()> {
        let mark = self.state(side)?.join(format!("loaded-{}", subject.image.name));
        if !mark.exists() {
            eprintln!("  loading {} into {side}", subject.image.name);
            load.run().succeeds();
            fs::write(mark, "")?;
        }
        Ok(())
    }
}

/// From the first command's start to the exit of the last, which must have printed the answer.
pub fn time_to_exit<const N: usize>(commands: [Command; N]) -> Result<Duration> {
    settle()?;
    let start = Instant::now();
    let printed = commands.map(|command| command.run().succeeds());
    let time = start.elapsed();
    assert_eq!(printed[N - 1].trim_end(), ANSWER);
    Ok(time)
}

/// From the command's start until the answer has been read from it.
pub fn time_to_output(command: Command) -> Result<(Duration, Running)> {
    settle()?;
    let start = Instant::now();
    let mut running = command.spawn();
    running.wait_for(ANSWER);
    Ok((start.elapsed(), running))
}

/// Waits until all that earlier commands left behind has exited, and the kernel has had time to do
/// the work that it deferred, so that one side's teardown is never on the other's clock.
pub fn settle() -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Err(Errno::CHILD) => break,
            Ok(Some(_)) => {}
            _ if Instant::now() > deadline => bail!("a process outlives its turn by a minute"),
            _ => thread::sleep(Duration::from_millis(10)),
        }
    }
    thread::sleep(Duration::from_millis(200));
    Ok(())
}

/// On the counted clock, QEMU now and then hangs microsandbox's guest. The turn's command
/// then times out with a panic, and the turn is taken again.
fn rivals_turn(row: &Row, lab: &Lab) -> Result<Duration> {
    let turn = || (row.theirs)(lab, row.subject);
    for _ in 0..if row.rival == Rival::Microsandbox { 2 } else { 0 } {
        if let Ok(result) = panic::catch_unwind(turn) {
            return result;
        }
        eprintln!("  the rival takes that turn again");
        firesteel_testkit::kill_descendants();
    }
    turn()
}

pub fn measure(plan: &Plan, under: &Path) -> Result<Results> {
    // Processes that detach themselves become our children, for `settle` to wait for.
    process::set_child_subreaper(Some(process::getpid()))?;
    let folder = TempDir::with_prefix_in("bench-", under)?;
    let lab = Lab {
        folder,
        archives: plan.inputs.join("archives"),
        patience: plan.patience,
        stands_in: false.into(),
    };
    inputs::copy(&plan.inputs.join("programs"), &lab.programs());

    let mut rows = rows::all();
    rows.retain(|row| plan.rows.contains(&row.name()));
    let mut results = Vec::new();
    for neighbours in rows.chunk_by(|a, b| a.subject.image.name == b.subject.image.name) {
        for row in neighbours {
            eprintln!("{}", row.name());
            let (mut ours, mut theirs) = (Vec::new(), Vec::new());
            for turn in 0..row.warm_ups + plan.turns.map_or(row.turns, usize::from) {
                ours.push((row.ours)(&lab, row.subject).context("in firesteel's turn")?);
                theirs.push(rivals_turn(row, &lab).context("in the rival's turn")?);
                let note = if turn < row.warm_ups { ", not counted" } else { "" };
                eprintln!("  {:.1?} against {:.1?}{note}", ours[turn], theirs[turn]);
            }
            let [ours, theirs] = [ours, theirs].map(|all| Times::new(&all[row.warm_ups..]));
            results.push(Measured::new(row, ours, theirs));
        }
        lab.clear()?;
    }
    let mut figures = Vec::new();
    for study in figures::all().iter().filter(|study| plan.rows.contains(&study.name())) {
        eprintln!("{}", study.name());
        let found = (study.run)(&lab, study.subject)?;
        found.iter().for_each(|found| eprintln!("  {found}"));
        figures.push((study.name(), found));
        lab.clear()?;
    }
    Ok(Results { rows: results, figures })
}
