//! What is measured. A new row is an entry in [`all`], and a function for each side's turn.

use std::time::Duration;

use anyhow::Result;

use super::images::{self, Subject};
use super::turns::Lab;
use super::{firecracker, firecracker_api, firesteel, living, microsandbox};

/// Does any untimed preparation, then gives the time of the thing itself.
pub type Turn = fn(&Lab, Subject) -> Result<Duration>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rival {
    Buildah,
    Firecracker,
    Microsandbox,
    /// firesteel itself, with `--jailer off`.
    Unjailed,
    /// firesteel itself, with its default network.
    Rootless,
    /// firesteel itself, restoring a snapshot as it is.
    Restore,
    /// firesteel itself, with a `run` for each service.
    Runs,
    /// firesteel itself, with `compose up` of a new stack.
    Up,
    /// firesteel itself, from the command line.
    Cli,
    /// firesteel itself, moving a VM that it has put to sleep, and waking it.
    StopAndCopy,
}

#[derive(Clone, Copy)]
pub struct Row {
    pub measure: &'static str,
    pub subject: Subject,
    pub ours: Turn,
    pub rival: Rival,
    pub theirs: Turn,
    /// How many times faster than the rival firesteel is meant to be.
    pub target: f64,
    /// Untimed turns, which fill the caches that a user's earlier commands would have.
    pub warm_ups: usize,
    pub turns: usize,
    /// The RAM that an emulated host needs for it. Its tmpfs holds the image once for each side.
    pub host_mib: u64,
}

impl Row {
    pub fn name(&self) -> String {
        format!("{}/{}", self.measure, self.subject.image.name)
    }
}

/// Rows with the same image are neighbours, so that it is loaded once.
pub fn all() -> Vec<Row> {
    let mut rows = super::streams::rows();
    for subject in [images::BUSYBOX, images::ONE_GIB, images::FIVE_GIB] {
        let row = |measure, ours, rival, theirs, target| Row {
            measure,
            subject,
            ours,
            rival,
            theirs,
            target,
            warm_ups: 2,
            turns: 9,
            host_mib: 3072 + subject.mib * 5 / 2,
        };
        rows.extend([
            row(
                "run-exit",
                firesteel::run_to_exit as Turn,
                Rival::Microsandbox,
                microsandbox::run_to_exit as Turn,
                20.0,
            ),
            row(
                "run-output",
                firesteel::run_to_output,
                Rival::Firecracker,
                firecracker::boot_smallest,
                4.0,
            ),
            row("cold", firesteel::boot, Rival::Firecracker, firecracker::boot, 1.0),
            row("fork", living::fork::<true>, Rival::Microsandbox, living::fork::<false>, 20.0),
        ]);
        if subject.mib == images::BUSYBOX.mib {
            let (firecracker, save) = (Rival::Firecracker, firecracker_api::snapshot);
            // The jail may add a tenth.
            let (unjailed, tenth_more) = (Rival::Unjailed, 0.91);
            rows.extend([
                row(
                    "jail-run",
                    firesteel::run_to_exit,
                    unjailed,
                    firesteel::run_unjailed,
                    tenth_more,
                ),
                row("jail-fork", living::fork::<true>, unjailed, living::fork_unjailed, tenth_more),
                row("exec", living::exec::<true>, Rival::Microsandbox, living::exec::<false>, 10.0),
                row("snapshot", living::snapshot::<256>, firecracker, save, 20.0),
                row("snapshot-4g", living::snapshot::<4096>, firecracker, save, 20.0),
                row("restore", living::restore, firecracker, firecracker_api::restore, 1.0),
                row("heavy-job", living::heavy_job, firecracker, firecracker_api::heavy_job, 1.0),
            ]);
        }
    }
    rows.extend(super::network::rows());
    rows.extend(super::disks::rows());
    rows.extend(super::storage::rows());
    rows.extend(super::building::rows());
    rows.extend(super::stacks::rows());
    rows.extend(super::server::rows());
    rows.extend(super::drop_in::rows());
    rows.push(Row {
        measure: "load",
        subject: images::TOOLCHAIN,
        ours: firesteel::load_and_run,
        rival: Rival::Microsandbox,
        theirs: microsandbox::load_and_run,
        target: 2.0,
        warm_ups: 0,
        turns: 3,
        host_mib: 4272,
    });
    rows.extend(super::travel::rows());
    rows.push(Row {
        measure: "fork-dirty",
        subject: images::SCRIBBLER,
        ours: living::fork_dirty::<true>,
        rival: Rival::Microsandbox,
        theirs: living::fork_dirty::<false>,
        target: 2.0,
        warm_ups: 0,
        turns: 3,
        host_mib: 14 << 10,
    });
    rows
}
