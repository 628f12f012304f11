//! What the dashboard shows, and the threads that keep it fresh.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use firesteel_engine::{Engine, Record, SessionInput};
use firesteel_platform::PoolStatus;
use firesteel_proto::lock;

const PAUSE: Duration = Duration::from_secs(1);
const SAMPLES: usize = 300;
const LOG_BYTES: usize = 16 << 10;

pub struct Row {
    pub record: Record,
    /// The lines that join it to the VM that it is a copy of.
    pub branches: String,
}

/// Oldest first.
#[derive(Default)]
pub struct History {
    /// In percent of one core.
    pub cpu: VecDeque<u64>,
    pub memory: VecDeque<u64>,
    last: Option<(Instant, Duration)>,
}

#[derive(Default)]
pub struct Board {
    pub rows: Vec<Row>,
    pub at: usize,
    /// The rows on the screen. Only those are measured.
    pub visible: Range<usize>,
    /// By the VM's id.
    pub histories: BTreeMap<String, History>,
    pub pools: Vec<PoolStatus>,
    /// The end of the chosen VM's log.
    pub log: Arc<Mutex<Vec<u8>>>,
    pub message: String,
}

impl Board {
    pub fn chosen(&self) -> Option<&Row> {
        self.rows.get(self.at)
    }

    pub fn step(&mut self, by: isize) {
        self.at = self.at.saturating_add_signed(by).min(self.rows.len().saturating_sub(1));
    }

    pub fn say(&mut self, message: String) {
        self.message = message;
    }
}

impl History {
    fn add(&mut self, cpu_time: Duration, memory: u64) {
        let now = Instant::now();
        if self.last.is_some_and(|(then, _)| now - then < PAUSE / 2) {
            return;
        }
        if let Some((then, before)) = self.last.replace((now, cpu_time)) {
            self.cpu.push_back(
                (100.0 * cpu_time.saturating_sub(before).div_duration_f64(now - then)) as u64,
            );
        }
        self.memory.push_back(memory);
        for samples in [&mut self.cpu, &mut self.memory] {
            samples.drain(..samples.len().saturating_sub(SAMPLES));
        }
    }
}

/// Each copy comes below its original, and the oldest first.
fn tree(mut vms: Vec<Record>) -> Vec<Row> {
    vms.sort_by_key(|vm| vm.created);
    let (mut earlier, mut copies) = (BTreeSet::new(), BTreeMap::<_, Vec<_>>::new());
    for vm in vms {
        let original = vm.origin.clone().filter(|it| earlier.contains(it));
        earlier.insert(vm.name().to_owned());
        copies.entry(original).or_default().push(vm);
    }
    let roots = copies.remove(&None).unwrap_or_default().into_iter().rev();
    let (mut pending, mut rows) =
        (Vec::from_iter(roots.map(|vm| (vm, String::new(), String::new()))), Vec::new());
    while let Some((record, branches, below)) = pending.pop() {
        let own = copies.remove(&Some(record.name().into())).unwrap_or_default();
        pending.extend(own.into_iter().rev().enumerate().map(|(from_end, vm)| {
            let (branch, trunk) = if from_end == 0 { ("└ ", "  ") } else { ("├ ", "│ ") };
            (vm, [&below, branch].concat(), [&below, trunk].concat())
        }));
        rows.push(Row { record, branches });
    }
    rows
}

/// Follows one VM's log until it is dropped.
struct Follower(String, SessionInput);

impl Drop for Follower {
    fn drop(&mut self) {
        self.1.hang_up();
    }
}

fn follow(engine: &Engine, board: &Mutex<Board>, vm: &Record, what: String) -> Result<Follower> {
    let log = Arc::<Mutex<Vec<u8>>>::default();
    lock(board).log = log.clone();
    let session = engine.logs(&vm.handle(), true, None)?;
    let follower = Follower(what, session.input());
    thread::spawn(move || {
        session.finish(|_, bytes| {
            let log = &mut *lock(&log);
            log.extend(bytes);
            log.drain(..log.len().saturating_sub(LOG_BYTES));
            Ok(())
        })
    });
    Ok(follower)
}

fn survey(engine: &Engine, shared: &Mutex<Board>, follower: &mut Option<Follower>) -> Result<()> {
    let (rows, pools) = (tree(engine.list()?), crate::commands::pool::list()?);
    let mut board = lock(shared);
    let same =
        board.chosen().and_then(|old| rows.iter().position(|it| it.record.id == old.record.id));
    let live = BTreeSet::from_iter(
        rows.iter().filter(|it| it.record.is_live()).map(|it| it.record.id.as_str()),
    );
    board.histories.retain(|id, _| live.contains(id.as_str()));
    (board.at, board.rows, board.pools) = (same.unwrap_or(board.at), rows, pools);
    board.step(0);
    let visible = board.rows.iter().take(board.visible.end).skip(board.visible.start);
    let measured =
        Vec::from_iter(visible.filter(|it| it.record.is_live()).map(|it| it.record.handle()));
    let chosen = board.chosen().map(|it| it.record.clone());
    drop(board);

    // One may have gone since it was listed.
    match chosen.map(|vm| (format!("{} {:?}", vm.id, vm.since), vm)) {
        Some((what, _)) if follower.as_ref().is_some_and(|it| it.0 == what) => {}
        Some((what, vm)) => *follower = follow(engine, shared, &vm, what).ok(),
        None => (*follower, lock(shared).log) = Default::default(),
    }
    for details in measured.iter().flat_map(|vm| engine.inspect(vm)) {
        if let Some(usage) = details.usage {
            lock(shared)
                .histories
                .entry(details.record.id.to_string())
                .or_default()
                .add(usage.cpu_time, usage.private_memory.0);
        }
    }
    Ok(())
}

/// Returns when nobody can hurry it any more.
pub fn keep_up(engine: &Engine, board: &Mutex<Board>, hurried: &Receiver<()>) {
    let mut follower = None;
    loop {
        if let Err(error) = survey(engine, board, &mut follower) {
            lock(board).say(format!("{error:#}"));
        }
        if hurried.recv_timeout(PAUSE) == Err(RecvTimeoutError::Disconnected) {
            return;
        }
        hurried.try_iter().for_each(drop);
    }
}
