//! What is measured once and not in turns: memory, density, idle CPU and the costs of a fork.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fs_err as fs;
use serde::{Deserialize, Serialize};

use super::images::{BUSYBOX, FIVE_GIB, ONE_GIB, SCRIBBLER, Subject};
use super::living::{self, Family, PARENT, Side};
use super::turns::Lab;

#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub what: String,
    pub value: f64,
    pub unit: String,
}

pub fn figure(what: impl Into<String>, value: f64, unit: &str) -> Figure {
    Figure { what: what.into(), value, unit: unit.into() }
}

#[derive(Clone, Copy)]
pub struct Study {
    measure: &'static str,
    pub subject: Subject,
    /// The RAM that an emulated host needs for it.
    pub host_mib: u64,
    pub run: fn(&Lab, Subject) -> Result<Vec<Figure>>,
}

impl Study {
    pub fn name(&self) -> String {
        format!("{}/{}", self.measure, self.subject.image.name)
    }
}

pub fn all() -> Vec<Study> {
    let study =
        |measure, subject: Subject, host_mib, run| Study { measure, subject, host_mib, run };
    let mut all = Vec::from_iter(
        [BUSYBOX, ONE_GIB, FIVE_GIB]
            .map(|subject| study("memory", subject, 4096 + subject.mib * 5 / 2, memory as _)),
    );
    all.extend([
        study("fan-out", BUSYBOX, 4096, fan_out as _),
        study("idle", BUSYBOX, 4096, idle as _),
        study("density", BUSYBOX, 8192, density as _),
        study("context", BUSYBOX, 4096, super::building::large_context as _),
        study("lease", BUSYBOX, 4096, super::server::leases as _),
        study("first-output", super::server::RUNTIMES, 4096, super::server::first_output as _),
        study("sdk-python", BUSYBOX, 4096, super::server::python_sdk as _),
        study("sdk-typescript", BUSYBOX, 4096, super::server::typescript_sdk as _),
        study("sdk-go", BUSYBOX, 4096, super::server::go_sdk as _),
        study("drop-in-memory", BUSYBOX, 3072, super::drop_in::memory as _),
        study("remote-start", BUSYBOX, 18 << 10, super::travel::first_answer as _),
        study("pause", SCRIBBLER, 8192, pause as _),
    ]);
    all
}

fn available_mib() -> Result<f64> {
    thread::sleep(Duration::from_secs(3));
    let table = fs::read_to_string("/proc/meminfo")?;
    let kib = table.split_whitespace().skip_while(|word| *word != "MemAvailable:").nth(1);
    Ok(kib.context("no MemAvailable")?.parse::<f64>()? / 1024.0)
}

/// Forks `count` copies and has each answer. Gives the time, and the MiB that each one took.
fn multiply(family: &mut Family<'_>, count: usize) -> Result<(Duration, f64)> {
    let before = available_mib()?;
    Ok((family.time_fork(count)?, (before - available_mib()?) / count as f64))
}

fn memory(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    let sides = [(Side::Firesteel, "firesteel", 32), (Side::Microsandbox, "microsandbox", 4)];
    let measure = |(side, name, count)| {
        let (_, mib) = multiply(&mut Family::start(lab, side, subject, 256)?, count)?;
        Ok(figure(format!("Host memory for each of {count} idle forks, {name}"), mib, "MiB"))
    };
    sides.into_iter().map(measure).collect()
}

fn fan_out(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    let measure = |count| {
        let time = Family::start(lab, Side::Firesteel, subject, 256)?.time_fork(count)?;
        Ok(figure(
            format!("Fork of {count}, and an answer from each"),
            time.as_secs_f64() * 1e3 / count as f64,
            "ms a copy",
        ))
    };
    [1, 4, 16, 64, 128].into_iter().map(measure).collect()
}

/// The CPU time of every thread of the machine so far, the kernel's included.
fn cpu_time() -> Result<Duration> {
    let threads = fs::read_dir("/proc")?
        .flatten()
        .flat_map(|process| std::fs::read_dir(process.path().join("task")));
    let figures = threads
        .flatten()
        .flatten()
        .flat_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")));
    Ok(Duration::from_nanos(
        figures.filter_map(|text| text.split(' ').next()?.parse::<u64>().ok()).sum(),
    ))
}

fn idle(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    let mut family = Family::start(lab, Side::Firesteel, subject, 256)?;
    family.time_fork(99)?;
    thread::sleep(Duration::from_secs(30));
    let (before, start) = (cpu_time()?, Instant::now());
    thread::sleep(Duration::from_secs(60));
    let (time, used) = (start.elapsed(), cpu_time()?.saturating_sub(before));
    Ok(vec![figure(
        "Host CPU with 100 idle VMs",
        100.0 * used.div_duration_f64(time),
        "% of a core",
    )])
}

fn density(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    let (time, mib) = multiply(&mut Family::start(lab, Side::Firesteel, subject, 256)?, 1024)?;
    Ok(vec![
        figure("1,024 live forks, and an answer from each", time.as_secs_f64(), "s"),
        figure("Host memory for each of them", mib, "MiB"),
    ])
}

/// As the parent sees it: the longest that a millisecond's sleep takes while it is being saved.
fn pause(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    let measure = |mib| {
        let family = Family::start_dirty(lab, Side::Firesteel, subject, mib)?;
        family.exec(PARENT, &["/scribbler", "watch"])?.run().succeeds();
        living::time(family.command(&["snapshot", "create", PARENT, "saved"])?, Vec::new());
        thread::sleep(Duration::from_millis(200));
        let gap: f64 =
            family.exec(PARENT, &["/scribbler", "gap"])?.run().succeeds().trim().parse()?;
        Ok(figure(
            format!("The parent's pause with {mib} MiB dirty in scattered pages"),
            gap / 1e3,
            "ms",
        ))
    };
    [16, 1024].into_iter().map(measure).collect()
}
