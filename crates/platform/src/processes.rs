//! Processes that the server has started in a sandbox, and the output that it keeps of them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use anyhow::{Result, ensure};
use firesteel_engine::{Command, Session, SessionInput, Stream};
use firesteel_proto::agent::FailureKind::{Missing, Quota};
use firesteel_proto::agent::{Exit, Input};
use firesteel_proto::lock;
use tokio::sync::{Notify, Semaphore};

use crate::Sandbox;
use crate::events::microseconds_now;

/// Of output that no reader is waiting for.
const KEPT: u64 = 1 << 20;
/// What a piece costs beyond its bytes.
const OVERHEAD: u64 = 64;
const MOST_RUNNING: usize = 256;
const MOST_ENDED: usize = 64;

/// The error says why the server has lost touch with it.
pub type Outcome = Result<Exit, String>;

#[derive(Clone)]
pub enum Piece {
    /// With the offset of its end, counted over both streams.
    Output(Stream, Arc<[u8]>, u64),
    /// So many bytes are no longer kept.
    Gap(u64),
    End(Outcome),
}

#[derive(Default)]
struct State {
    pieces: VecDeque<(Stream, Arc<[u8]>, u64)>,
    /// The offsets of what is kept.
    start: u64,
    end: u64,
    readers: BTreeMap<u64, u64>,
    outcome: Option<Outcome>,
}

pub struct Process {
    pub id: u64,
    /// As it was asked for, without the sandbox's defaults.
    pub command: Command,
    /// One writer of stdin at a time.
    pub turn: Arc<Semaphore>,
    /// Until it has ended.
    input: Mutex<Option<SessionInput>>,
    state: Mutex<State>,
    news: Notify,
    taken: Condvar,
}

/// It misses nothing: the process waits for it.
pub struct Reader {
    pub process: Arc<Process>,
    id: u64,
}

/// Each is above all that this server or an earlier one has given.
fn next_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_max(microseconds_now(), SeqCst);
    LAST.fetch_add(1, SeqCst)
}

impl Sandbox {
    pub fn processes(&self) -> Vec<Arc<Process>> {
        lock(&self.processes).values().cloned().collect()
    }

    pub fn process(&self, id: &str) -> Result<Arc<Process>> {
        let found = id.parse().ok().and_then(|id| lock(&self.processes).get(&id).cloned());
        found.ok_or_else(|| {
            Missing.saying(format_args!("the sandbox has no process {id:.40}")).into()
        })
    }

    /// `start` returns once the program has been executed. The reader is at the start of its output.
    pub fn add_process(
        &self,
        command: &Command,
        start: impl FnOnce() -> Result<Session>,
    ) -> Result<Reader> {
        {
            let mut all = lock(&self.processes);
            let ended =
                Vec::from_iter(all.values().filter(|it| it.outcome().is_some()).map(|it| it.id));
            ensure!(
                all.len() - ended.len() < MOST_RUNNING,
                Quota.saying(format_args!("a sandbox has at most {MOST_RUNNING} such processes"))
            );
            ended.iter().rev().skip(MOST_ENDED).for_each(|id| drop(all.remove(id)));
        }
        let session = start()?;
        let process = Arc::new(Process {
            id: next_id(),
            command: command.clone(),
            turn: Semaphore::new(1).into(),
            input: Some(session.input()).into(),
            state: Mutex::default(),
            news: Notify::new(),
            taken: Condvar::new(),
        });
        let (reader, own) = (process.clone().read(0), process.clone());
        std::thread::Builder::new().spawn(move || own.follow(session))?;
        lock(&self.processes).insert(process.id, process);
        Ok(reader)
    }

    /// Kills it, if it is running.
    pub fn remove_process(&self, process: &Process) {
        lock(&self.processes).remove(&process.id);
        if let Some(input) = process.input() {
            // A guest that reads nothing must not hold the caller up.
            let _ = std::thread::Builder::new().spawn(move || input.send(Input::Kill));
        }
    }
}

impl Process {
    pub fn outcome(&self) -> Option<Outcome> {
        lock(&self.state).outcome.clone()
    }

    pub fn input(&self) -> Option<SessionInput> {
        lock(&self.input).clone()
    }

    /// An offset beyond the end stands for the end.
    pub fn read(self: Arc<Self>, from: u64) -> Reader {
        let (id, mut state) = (next_id(), lock(&self.state));
        let from = from.min(state.end);
        state.readers.insert(id, from);
        drop(state);
        Reader { process: self, id }
    }

    fn follow(&self, session: Session) {
        let ended = session.finish(|stream, bytes| {
            let mut state = lock(&self.state);
            state.end += bytes.len() as u64;
            let piece = (stream, bytes.into(), state.end);
            state.pieces.push_back(piece);
            self.news.notify_waiters();
            while state.end - state.start + OVERHEAD * state.pieces.len() as u64 > KEPT {
                let first = state.pieces[0].2;
                let is_wanted = |state: &mut State| state.readers.values().any(|&at| at < first);
                state =
                    self.taken.wait_while(state, is_wanted).unwrap_or_else(PoisonError::into_inner);
                state.pieces.pop_front();
                state.start = first;
            }
            Ok(())
        });
        lock(&self.input).take();
        lock(&self.state).outcome = Some(ended.map_err(|error| format!("{error:#}")));
        self.news.notify_waiters();
    }
}

impl Reader {
    /// After [`Piece::End`], it gives that again.
    pub async fn next(&self) -> Piece {
        loop {
            let news = self.process.news.notified();
            if let Some(piece) = self.take() {
                return piece;
            }
            news.await;
        }
    }

    fn take(&self) -> Option<Piece> {
        let mut state = lock(&self.process.state);
        let at = state.readers[&self.id];
        let (piece, next) = match state.pieces.get(state.pieces.partition_point(|it| it.2 <= at)) {
            _ if at < state.start => (Piece::Gap(state.start - at), state.start),
            Some((stream, bytes, end)) => {
                let rest = &bytes[bytes.len() - (end - at) as usize..];
                (
                    Piece::Output(
                        *stream,
                        if rest.len() == bytes.len() { bytes.clone() } else { rest.into() },
                        *end,
                    ),
                    *end,
                )
            }
            None => return state.outcome.clone().map(Piece::End),
        };
        state.readers.insert(self.id, next);
        self.process.taken.notify_one();
        Some(piece)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        lock(&self.process.state).readers.remove(&self.id);
        self.process.taken.notify_one();
    }
}
