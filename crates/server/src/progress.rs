//! Watches a build for a caller, and ends it if the caller goes away.

use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};
use firesteel_build::{Event, Observer};
use firesteel_engine::{Command, SessionInput, Workshop};
use firesteel_proto::lock;

const KEPT: usize = 2000;

#[derive(Default)]
struct State {
    /// The end of the steps' output.
    said: Vec<u8>,
    commands: Vec<SessionInput>,
    is_cancelled: bool,
}

type Listener = Box<dyn Fn(usize, Event<'_>) + Send + Sync>;

pub struct Progress(Arc<Mutex<State>>, pub Option<Listener>);

/// Kills the build's commands when it is dropped.
pub struct Cancel(Arc<Mutex<State>>);

pub fn watch() -> (Progress, Cancel) {
    let state = Arc::default();
    (Progress(Arc::clone(&state), None), Cancel(state))
}

impl Progress {
    /// Adds what a failed step has said to an error.
    pub fn explain<T>(&self, result: Result<T>) -> Result<T> {
        let said = String::from_utf8_lossy(&lock(&self.0).said).trim().to_owned();
        result.map_err(|error| {
            match error.is::<firesteel_proto::agent::Failure>() || said.is_empty() {
                true => error,
                false => anyhow!("{error:#}; its output ended with:\n{said}"),
            }
        })
    }
}

impl Observer for Progress {
    fn tell(&self, work: usize, event: Event<'_>) {
        match &self.1 {
            Some(listener) => listener(work, event),
            None => {
                let said = &mut lock(&self.0).said;
                match event {
                    Event::Output(bytes) => said.extend(bytes),
                    Event::Done => said.clear(),
                    _ => {}
                }
                said.drain(..said.len().saturating_sub(KEPT));
            }
        }
    }

    /// As the output of work 0, which there is not.
    fn warn(&self, text: &str) {
        self.1.iter().for_each(|listener| listener(0, Event::Output(text.as_bytes())));
    }

    fn running(&self, input: SessionInput) {
        let mut state = lock(&self.0);
        if state.is_cancelled { input.hang_up() } else { state.commands.push(input) }
    }

    fn inspect(&self, _: usize, _: &Workshop<'_>, _: Command) -> Result<()> {
        Ok(())
    }
}

impl Drop for Cancel {
    fn drop(&mut self) {
        let mut state = lock(&self.0);
        state.is_cancelled = true;
        state.commands.drain(..).for_each(|input| input.hang_up());
    }
}
