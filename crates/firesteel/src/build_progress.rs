//! Shows a build on stderr: in plain lines as BuildKit does, or on a terminal with a line for each step.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use firesteel_build::{Context, Event, Observer, Options, Recipe};
use firesteel_engine::{Command, Workshop};
use firesteel_image::{Image, Store};
use firesteel_proto::lock;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::stdio::Stdio;

/// Of a step's output, where that is shown only if it fails.
const KEPT_LINES: usize = 200;
/// To hide a shorter one would only garble the output.
const SHORTEST_SECRET: usize = 4;
const LONGEST_LINE: usize = 16 << 10;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Style {
    /// On a terminal a line for each step, and otherwise plain
    #[default]
    Auto,
    /// All output, as it comes
    Plain,
    /// Only the output of a step that fails
    Quiet,
}

#[derive(Clone, Copy, Default)]
pub struct Manner {
    pub style: Style,
    pub debug: bool,
}

pub struct Display {
    manner: Manner,
    screen: Option<MultiProgress>,
    /// The lines of the secrets, in case a step prints them.
    secrets: Vec<String>,
    steps: Mutex<BTreeMap<usize, Step>>,
}

struct Step {
    title: String,
    began: Instant,
    /// What has come of a line that has not ended.
    partial: Vec<u8>,
    kept: VecDeque<String>,
    bar: Option<ProgressBar>,
}

pub fn build(
    store: &Store,
    context: Context,
    recipe: &Recipe,
    options: &Options,
    manner: Manner,
) -> Result<Image> {
    firesteel_build::build(
        (store, &crate::engine),
        context,
        recipe,
        options,
        &Display::new(manner, options),
    )
}

/// Builds a Dockerfile of this machine, here or on the server.
pub fn build_file(context: Option<String>, file: &Path, options: Options) -> Result<Image> {
    let context =
        &context.unwrap_or(Path::new(".").join(file).with_file_name("").display().to_string());
    if let Some(server) = crate::target::server() {
        return crate::remote::build(server, context, file.to_str(), options, Manner::default());
    }
    let (store, recipe) = (crate::images::store()?, Recipe::open(file)?);
    build(&store, Context::open(&store, context, &options)?, &recipe, &options, Manner::default())
}

/// A stranger's output must not steer the terminal.
fn harmless(text: &str) -> String {
    console::strip_ansi_codes(text).replace(|c: char| c.is_control() && c != '\t', "")
}

impl Display {
    pub fn new(mut manner: Manner, options: &Options) -> Self {
        if manner.style == Style::Auto && !io::stderr().is_terminal() {
            manner.style = Style::Plain;
        }
        let secrets = options.secrets.values().map(|secret| String::from_utf8_lossy(secret));
        let lines =
            secrets.flat_map(|text| Vec::from_iter(text.lines().map(|line| harmless(line.trim()))));
        Self {
            manner,
            secrets: lines.filter(|line| line.len() >= SHORTEST_SECRET).collect(),
            screen: (manner.style == Style::Auto).then(MultiProgress::new),
            steps: Mutex::default(),
        }
    }

    fn print(&self, line: &str) {
        match &self.screen {
            Some(screen) => screen.suspend(|| eprintln!("{line}")),
            None => eprintln!("{line}"),
        }
    }

    fn end_line(&self, number: usize, step: &mut Step) {
        let text = String::from_utf8_lossy(&step.partial);
        // A progress bar redraws itself after a carriage return.
        let text = harmless(text.trim_end().rsplit('\r').next().unwrap_or_default());
        let text = self.secrets.iter().fold(text, |text, secret| text.replace(secret, "****"));
        step.partial.clear();
        step.bar.iter().for_each(|bar| bar.set_message(text.clone()));
        let line = format!("#{number} {:.3} {text}", step.began.elapsed().as_secs_f64());
        if self.manner.style == Style::Plain {
            return self.print(&line);
        }
        step.kept.drain(..step.kept.len().saturating_sub(KEPT_LINES - 1));
        step.kept.push_back(line);
    }

    fn end(&self, number: usize, mut step: Step, outcome: &str) {
        if !step.partial.is_empty() {
            self.end_line(number, &mut step);
        }
        step.bar.iter().for_each(ProgressBar::finish_and_clear);
        match self.manner.style {
            Style::Plain => self.print(&format!("#{number} {outcome}")),
            Style::Quiet if outcome != "ERROR" => {}
            _ => self.print(&format!("#{number} {} {outcome}", step.title)),
        }
        step.kept.iter().filter(|_| outcome == "ERROR").for_each(|line| self.print(line));
    }
}

impl Observer for Display {
    fn tell(&self, number: usize, event: Event<'_>) {
        let mut steps = lock(&self.steps);
        match (event, steps.remove(&number)) {
            (Event::Begun(title), _) => {
                let title = harmless(title);
                if self.manner.style == Style::Plain {
                    self.print(&format!("#{number} {title}"));
                }
                let style = ProgressStyle::with_template("{prefix} {elapsed} {wide_msg:.dim}")
                    .expect("the template is valid");
                let bar = self
                    .screen
                    .as_ref()
                    .map(|screen| screen.add(ProgressBar::no_length().with_style(style)));
                for bar in bar.iter() {
                    bar.set_prefix(format!("#{number} {title:.56}"));
                    bar.enable_steady_tick(Duration::from_millis(200));
                }
                steps.insert(
                    number,
                    Step {
                        title,
                        began: Instant::now(),
                        partial: Vec::new(),
                        kept: VecDeque::new(),
                        bar,
                    },
                );
            }
            (_, None) => {}
            (Event::Output(bytes), Some(mut step)) => {
                for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                    step.partial.extend(piece);
                    if piece.ends_with(b"\n") || step.partial.len() > LONGEST_LINE {
                        self.end_line(number, &mut step);
                    }
                }
                steps.insert(number, step);
            }
            (Event::Cached, Some(step)) => self.end(number, step, "CACHED"),
            (Event::Failed, Some(step)) => self.end(number, step, "ERROR"),
            (Event::Done, Some(step)) => {
                let outcome = format!("DONE {:.1}s", step.began.elapsed().as_secs_f64());
                self.end(number, step, &outcome);
            }
        }
    }

    fn warn(&self, text: &str) {
        self.print(&format!("firesteel: {text}"));
    }

    fn inspect(&self, number: usize, workshop: &Workshop<'_>, failed: Command) -> Result<()> {
        if self.manner.debug {
            self.tell(number, Event::Failed);
            self.print(
                "firesteel: this shell is in the VM of the step that failed; `exit` ends the build",
            );
            let terminal = io::stdin().is_terminal();
            let shell = Command { argv: vec!["sh".into()], stdin: true, terminal, ..failed };
            let stdio = Stdio::for_command(&shell)?;
            stdio.relay(workshop.exec(shell, stdio.window())?)?;
        }
        Ok(())
    }
}
