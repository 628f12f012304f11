//! Tells what the guest is using.

use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;
use firesteel_proto::copy::Load;
use firesteel_proto::files::Verdict;
use firesteel_proto::frame;

use crate::copy::stdout;

/// The numbers on the line that starts with `word`.
fn numbers<'a>(text: &'a str, word: &str) -> impl Iterator<Item = u64> + 'a {
    let line = text.lines().find_map(|line| line.strip_prefix(word)).unwrap_or_default();
    line.split(' ').flat_map(str::parse)
}

/// All ticks so far, and the idle ones. proc_stat(5) has the columns.
fn ticks() -> Result<(u64, u64)> {
    let text = fs::read_to_string("/proc/stat")?;
    Ok((numbers(&text, "cpu ").take(8).sum(), numbers(&text, "cpu ").skip(3).take(2).sum()))
}

pub fn report() -> Result<()> {
    let before = ticks()?;
    thread::sleep(Duration::from_millis(100));
    let (after, memory, disk) =
        (ticks()?, fs::read_to_string("/proc/meminfo")?, rustix::fs::statvfs("/")?);
    let (all, idle) = (after.0.saturating_sub(before.0), after.1.saturating_sub(before.1));
    let bytes = |word| numbers(&memory, word).next().unwrap_or(0) << 10;
    let load = Load {
        cpu_percent: 100 * all.saturating_sub(idle) / all.max(1),
        memory_total: bytes("MemTotal:"),
        memory_used: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_cached: bytes("Cached:"),
        disk_total: disk.f_blocks * disk.f_frsize,
        disk_used: (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
    };
    Ok(frame::send(stdout()?, &Verdict::Ok(load))?)
}
