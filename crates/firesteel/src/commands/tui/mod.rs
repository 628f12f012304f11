//! `firesteel tui`

mod screen;
mod survey;

use std::io::{self, IsTerminal};
use std::process::{Command, ExitCode};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, ensure};
use firesteel_engine::{CopyOptions, Engine, Original, Record, random_hex};
use firesteel_proto::lock;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use self::survey::Board;

/// The longest that news waits to be drawn.
const TICK: Duration = Duration::from_millis(200);
const SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";

/// Watch VMs on a dashboard, and work on them by keys
#[derive(clap::Args)]
pub struct Args {}

struct Dashboard {
    engine: Engine,
    board: Arc<Mutex<Board>>,
    /// Has the next survey begin at once.
    hurry: Sender<()>,
    /// The VM that the next key decides on.
    doomed: Option<Record>,
}

impl Dashboard {
    /// The screen goes on meanwhile.
    fn begin(&self, doing: &str, vm: Record, work: fn(&Engine, &Record) -> Result<String>) {
        let (engine, board, hurry) = (self.engine.clone(), self.board.clone(), self.hurry.clone());
        lock(&board).say(format!("{doing} {}…", vm.name()));
        thread::spawn(move || {
            let news = work(&engine, &vm).unwrap_or_else(|error| format!("{error:#}"));
            lock(&board).say(news);
            hurry.send(())
        });
    }

    fn shell(&self, terminal: &mut DefaultTerminal, vm: &Record) -> Result<()> {
        ratatui::try_restore().and_then(|()| terminal.show_cursor())?;
        // The flags before the command choose the server and the tenant.
        let mut flags = Vec::from_iter(env::args_os().skip(1));
        flags.pop();
        let ended = Command::new("/proc/self/exe")
            .args(flags)
            .args(["exec", "-it", &vm.handle(), "sh", "-c", SHELL])
            .status();
        *terminal = ratatui::try_init()?;
        lock(&self.board).say(format!("the shell in {} has ended, with {}", vm.name(), ended?));
        Ok(terminal.clear()?)
    }

    fn press(&mut self, terminal: &mut DefaultTerminal, key: KeyCode) -> Result<()> {
        if let Some(vm) = self.doomed.take() {
            match key {
                KeyCode::Char('y') => self.begin("deleting", vm, |engine, vm| {
                    engine.remove(&vm.handle(), true).map(|()| format!("deleted {}", vm.name()))
                }),
                _ => lock(&self.board).say(format!("kept {}", vm.name())),
            }
            return Ok(());
        }
        let Some(vm) = lock(&self.board).chosen().map(|row| row.record.clone()) else {
            return Ok(());
        };
        let step = match key {
            KeyCode::Up | KeyCode::Char('k') => -1,
            KeyCode::Down | KeyCode::Char('j') => 1,
            KeyCode::PageUp => -10,
            KeyCode::PageDown => 10,
            KeyCode::Enter => return self.shell(terminal, &vm),
            _ => 0,
        };
        match key {
            KeyCode::Char('s') => self.begin("saving", vm, |engine, vm| {
                let name = format!("{:.50}-{}", vm.name(), random_hex(6));
                engine.create_snapshot(&vm.handle(), &name).map(|()| format!("saved as {name}"))
            }),
            KeyCode::Char('f') => self.begin("forking", vm, |engine, vm| {
                let name = format!("{:.50}-{}", vm.name(), random_hex(4));
                let options = CopyOptions { name: Some(name.clone()), ..CopyOptions::default() };
                engine
                    .fork(Original::Vm(vm.handle()), 1, options)
                    .map(|_| format!("forked as {name}"))
            }),
            KeyCode::Char('d') => {
                lock(&self.board).say(format!("delete {} and its disk? y/n", vm.name()));
                self.doomed = Some(vm);
            }
            _ => lock(&self.board).step(step),
        }
        Ok(self.hurry.send(())?)
    }

    fn show(&mut self, terminal: &mut DefaultTerminal) -> Result<()> {
        loop {
            terminal.draw(|frame| screen::draw(frame, &mut lock(&self.board)))?;
            if event::poll(TICK)?
                && let Event::Key(key) = event::read()?
            {
                match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
                    (KeyCode::Char('q'), false) | (KeyCode::Char('c'), true) => return Ok(()),
                    (code, false) => self.press(terminal, code)?,
                    _ => {}
                }
            }
        }
    }
}

pub fn run(_: Args) -> Result<ExitCode> {
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "this needs a terminal; `firesteel stats` prints the figures"
    );
    let (engine, board, (hurry, hurried)) = (crate::engine()?, Arc::default(), mpsc::channel());
    // What is wrong from the start is an error like any other.
    engine.list()?;
    let mut dashboard =
        Dashboard { engine: engine.clone(), board: Arc::clone(&board), hurry, doomed: None };
    thread::spawn(move || survey::keep_up(&engine, &board, &hurried));
    let shown = dashboard.show(&mut ratatui::try_init()?);
    ratatui::try_restore()?;
    shown.map(|()| ExitCode::SUCCESS)
}
