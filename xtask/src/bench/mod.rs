//! Times firesteel beside its rivals. docs/speed.md gives the method, and `rows.rs` the rows.

mod building;
mod disks;
mod drop_in;
mod figures;
mod firecracker;
mod firecracker_api;
mod firesteel;
mod images;
mod inputs;
mod living;
mod microsandbox;
mod network;
mod place;
mod report;
mod rows;
mod server;
mod stacks;
mod storage;
mod streams;
mod travel;
mod turns;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use figures::Study;
use place::Clock;
use rows::{Rival, Row};

/// Time firesteel beside its rivals
#[derive(clap::Args)]
pub struct Args {
    /// Run only the rows whose names contain one of these
    filters: Vec<String>,
    /// The binary to time
    #[arg(long)]
    firesteel: PathBuf,
    /// A Firecracker binary; without one, its rows are left out
    #[arg(long)]
    firecracker: Option<PathBuf>,
    /// The default is hardware where there is KVM, and otherwise counted
    #[arg(long)]
    clock: Option<Clock>,
    /// Timed turns for each side, in place of each row's own number
    #[arg(long)]
    turns: Option<NonZeroUsize>,
    /// Where to write the results
    #[arg(long, default_value = "target/bench.json")]
    json: PathBuf,
}

/// What the process that measures is told.
#[derive(Serialize, Deserialize)]
struct Plan {
    inputs: PathBuf,
    rows: Vec<String>,
    patience: Duration,
    turns: Option<NonZeroUsize>,
}

pub fn run(args: Args) -> Result<()> {
    let clock = Clock::choose(args.clock)?;
    let (rows, studies) = choose(&args, clock)?;
    let subjects =
        rows.iter().map(|row| row.subject).chain(studies.iter().map(|study| study.subject));
    let inputs = inputs::gather(&args, subjects)?;
    let names = rows.iter().map(Row::name).chain(studies.iter().map(Study::name)).collect();
    let patience = Duration::from_secs(if clock == Clock::Counted { 4 } else { 180 });
    let plan = Plan { inputs: inputs.path().to_owned(), rows: names, patience, turns: args.turns };
    let sizes =
        rows.iter().map(|row| row.host_mib).chain(studies.iter().map(|study| study.host_mib));
    let report =
        report::Report::new(clock, place::measure(clock, &plan, sizes.max().unwrap_or(0))?)?;
    print!("{report}");
    fs_err::create_dir_all(args.json.with_file_name(""))?;
    fs_err::write(&args.json, serde_json::to_string_pretty(&report)? + "\n")?;
    eprintln!("The same, with every turn, is in {}", args.json.display());
    Ok(())
}

/// The half of the benchmark that runs in the emulated host.
pub fn measure_plan(plan: &str) -> Result<()> {
    place::measure_inside(&serde_json::from_str(plan)?)
}

fn choose(args: &Args, clock: Clock) -> Result<(Vec<Row>, Vec<Study>)> {
    let (mut rows, mut studies) = (rows::all(), figures::all());
    let names: Vec<_> = rows.iter().map(Row::name).chain(studies.iter().map(Study::name)).collect();
    for filter in &args.filters {
        let known = names.iter().any(|name| name.contains(filter));
        ensure!(known, "no row's name contains {filter:?}; the rows are {}", names.join(", "));
    }
    let wanted = |name: String| {
        args.filters.is_empty() || args.filters.iter().any(|filter| name.contains(filter))
    };
    rows.retain(|row| wanted(row.name()));
    studies.retain(|study| wanted(study.name()));
    if args.firecracker.is_none() && rows.iter().any(|row| row.rival == Rival::Firecracker) {
        eprintln!("Leaving out Firecracker's rows: give its binary as FIRECRACKER=PATH");
        rows.retain(|row| row.rival != Rival::Firecracker);
    }
    studies.retain(|study| args.firecracker.is_some() || !study.name().starts_with("drop-in"));
    let is_tap = |row: &Row| row.measure.contains("tap-");
    if clock == Clock::Hardware && !rustix::process::geteuid().is_root() && rows.iter().any(is_tap)
    {
        eprintln!("Leaving out the TAP rows, which need root");
        rows.retain(|row| !is_tap(row));
    }
    ensure!(rows.len() + studies.len() > 0, "no row is left to run");
    Ok((rows, studies))
}
