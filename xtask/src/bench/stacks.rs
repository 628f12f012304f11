//! The rows that bring Compose stacks up, and fork them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use firesteel_testkit::{Command, Image};
use fs_err as fs;

use super::firesteel;
use super::images::{BUSYBOX, Subject};
use super::rows::{Rival, Row, Turn};
use super::turns::{LOAD_TIMEOUT, Lab, settle};

const FLASK: Subject = Subject { image: Image::FLASK, mib: 400 };
const EXAMPLE: [(&str, &str); 5] = [
    ("compose.yaml", include_str!("../../../examples/compose/compose.yaml")),
    ("web/Dockerfile", include_str!("../../../examples/compose/web/Dockerfile")),
    ("web/app.py", include_str!("../../../examples/compose/web/app.py")),
    (".env", "WEB_PORT=0"),
    (
        "compose.override.yaml",
        "services: {db: {image: debian-flask}, web: {build: {additional_contexts: {runtime: 'docker-image://debian-flask'}}}}",
    ),
];
const SERVICES: usize = 10;

pub fn rows() -> [Row; 2] {
    let row = |measure, subject, ours: Turn, rival, theirs: Turn, target| Row {
        measure,
        subject,
        ours,
        rival,
        theirs,
        target,
        warm_ups: 1,
        turns: 3,
        host_mib: 8192,
    };
    [
        row("stack-10", BUSYBOX, ten_services, Rival::Runs, ten_runs, 1.0),
        row("stack-fork", FLASK, fork, Rival::Up, up, 20.0),
    ]
}

/// A project's folder. Its stacks `one` and `two` are taken down when this is dropped.
struct Project<'a>(&'a Lab, PathBuf);

impl<'a> Project<'a> {
    fn new(lab: &'a Lab, subject: Subject, files: &[(&str, &str)]) -> Result<Self> {
        let folder = lab.state("project")?;
        fs::create_dir_all(folder.join("web"))?;
        files.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
        firesteel::have(lab, subject).and_then(|()| settle()).map(|()| Self(lab, folder))
    }

    fn compose(&self, stack: &str, words: &[&str]) -> Result<Command> {
        let command = firesteel::firesteel(self.0)?.args(["compose", "-p", stack]).args(words);
        Ok(command.timeout(LOAD_TIMEOUT).configure(|it| _ = it.current_dir(&self.1)))
    }

    /// From the start of `command` until the app in `stack` has answered from its database.
    fn time_to_answer(&self, command: Command, stack: &str) -> Result<Duration> {
        let (start, mut answer) = (Instant::now(), String::new());
        command.run().succeeds();
        let mut app = TcpStream::connect(
            self.compose(stack, &["port", "web", "8000"])?.run().succeeds().trim(),
        )?;
        app.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| app.read_to_string(&mut answer))?;
        ensure!(answer.contains(" 200 "), "the app has answered {answer:?}");
        Ok(start.elapsed())
    }
}

impl Drop for Project<'_> {
    fn drop(&mut self) {
        for stack in ["one", "two"] {
            let _ = self.compose(stack, &["down", "-v", "-t", "0"]).map(Command::run);
        }
    }
}

fn up(lab: &Lab, subject: Subject) -> Result<Duration> {
    let project = Project::new(lab, subject, &EXAMPLE)?;
    project.time_to_answer(project.compose("one", &["up", "--wait"])?, "one")
}

fn fork(lab: &Lab, subject: Subject) -> Result<Duration> {
    let project = Project::new(lab, subject, &EXAMPLE)?;
    project.time_to_answer(project.compose("one", &["up", "--wait"])?, "one")?;
    project.time_to_answer(project.compose("one", &["fork", "two"])?, "two")
}

fn ten_services(lab: &Lab, subject: Subject) -> Result<Duration> {
    let services = (0..SERVICES)
        .map(|number| format!("\n  s{number}: {{image: busybox, command: sleep 3600}}"));
    let project = Project::new(
        lab,
        subject,
        &[("compose.yaml", &format!("services:{}", String::from_iter(services)))],
    )?;
    let start = Instant::now();
    project.compose("one", &["up", "-d"])?.run().succeeds();
    Ok(start.elapsed())
}

fn ten_runs(lab: &Lab, _: Subject) -> Result<Duration> {
    let run = || {
        anyhow::Ok(
            firesteel::firesteel(lab)?
                .args(["run", "-d", "busybox", "sleep", "3600"])
                .run()
                .succeeds(),
        )
    };
    settle()?;
    let start = Instant::now();
    let ids = (0..SERVICES).map(|_| run()).collect::<Result<Vec<_>>>()?;
    let time = start.elapsed();
    firesteel::firesteel(lab)?
        .args(["rm", "-f"])
        .args(ids.iter().map(|id| id.trim()))
        .run()
        .succeeds();
    Ok(time)
}
