//! Firecracker's turns that save and restore, through its API.
//!
//! Its guest is a shell that runs the lines that it reads from the serial port.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{ChildStdin, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use firesteel_testkit::Running;
use serde_json::{Value, json};

use super::firecracker::{self, SIDE};
use super::images::{BUSYBOX, Subject};
use super::living::HEAVY_JOB;
use super::turns::{ANSWER, Lab, settle};

pub struct Machine {
    pub process: Running,
    console: ChildStdin,
    api: UnixStream,
}

impl Machine {
    fn spawn(lab: &Lab, args: &[&str]) -> Result<Self> {
        let command = firecracker::command(lab)?.args(["--api-sock", "api"]).args(args);
        let mut process = command.configure(|command| _ = command.stdin(Stdio::piped())).spawn();
        let (socket, deadline) =
            (lab.state(SIDE)?.join("api"), Instant::now() + Duration::from_secs(60));
        // It gives no other sign that it is listening.
        let api = loop {
            match UnixStream::connect(&socket) {
                Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_micros(200)),
                connected => break connected?,
            }
        };
        Ok(Self { console: process.take_stdin(), process, api })
    }

    pub fn boot(lab: &Lab) -> Result<Self> {
        Self::boot_with(lab, json!([]))
    }

    pub fn boot_with(lab: &Lab, cards: Value) -> Result<Self> {
        firecracker::configure(
            lab,
            BUSYBOX,
            r#"init=/sh -- -c "echo up; while read -r line; do eval $line; done""#,
            cards,
        )?;
        Self::boot_as_configured(lab)
    }

    pub fn boot_as_configured(lab: &Lab) -> Result<Self> {
        let mut machine = Self::spawn(lab, &["--config-file", "machine.json"])?;
        machine.process.wait_for("up\r\n");
        machine.answer("")?;
        thread::sleep(Duration::from_millis(200));
        Ok(machine)
    }

    fn call(&mut self, request: &str, body: Value) -> Result<()> {
        let (body, mut reply) = (body.to_string(), [0; 1024]);
        let request = format!("{request} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        self.api.write_all(request.as_bytes())?;
        let length = self.api.read(&mut reply)?;
        let reply = String::from_utf8_lossy(&reply[..length]);
        ensure!(reply.starts_with("HTTP/1.1 204"), "Firecracker said {reply}");
        Ok(())
    }

    /// The quotes keep the terminal's echo of the line from passing for the answer.
    fn answer(&mut self, first: &str) -> Result<()> {
        let (head, tail) = ANSWER.split_at(1);
        self.start(&format!("{first}/echo {head}''{tail}"), ANSWER).map(drop)
    }

    /// Types a line, and gives all that has been printed once that holds `text`.
    pub fn start(&mut self, line: &str, text: &str) -> Result<String> {
        self.console.write_all(format!("{line}\n").as_bytes())?;
        Ok(self.process.wait_for(text))
    }

    /// Like [`Self::start`], up to the end of the line's work.
    pub fn ask(&mut self, line: &str) -> Result<String> {
        self.start(&format!("{line}; /echo fini''shed"), "finished")
    }

    fn save(&mut self) -> Result<()> {
        self.call("PATCH /vm", json!({ "state": "Paused" }))?;
        self.call(
            "PUT /snapshot/create",
            json!({ "snapshot_path": "state", "mem_file_path": "memory" }),
        )?;
        self.call("PATCH /vm", json!({ "state": "Resumed" }))
    }

    /// Leaves only a snapshot of a machine that has answered once.
    fn retire(lab: &Lab) -> Result<()> {
        Self::boot(lab)?.save()?;
        settle()?;
        Self::free_the_sockets(lab)
    }

    pub fn free_the_sockets(lab: &Lab) -> Result<()> {
        ["api", "vsock"].iter().try_for_each(|name| {
            fs_err::remove_file(lab.state(SIDE)?.join(name)).map_err(anyhow::Error::from)
        })
    }

    fn restore(lab: &Lab) -> Result<Self> {
        let mut machine = Self::spawn(lab, &[])?;
        let memory = json!({ "backend_type": "File", "backend_path": "memory" });
        machine.call(
            "PUT /snapshot/load",
            json!({ "snapshot_path": "state", "mem_backend": memory, "resume_vm": true }),
        )?;
        Ok(machine)
    }
}

pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|_kept| start.elapsed())
}

/// Always of 256 MiB.
pub fn snapshot(lab: &Lab, _: Subject) -> Result<Duration> {
    let mut machine = Machine::boot(lab)?;
    timed(|| machine.save())
}

pub fn restore(lab: &Lab, _: Subject) -> Result<Duration> {
    Machine::retire(lab)?;
    timed(|| Machine::restore(lab).and_then(|mut machine| machine.answer("").map(|()| machine)))
}

pub fn heavy_job(lab: &Lab, _: Subject) -> Result<Duration> {
    Machine::retire(lab)?;
    let mut machine = Machine::restore(lab)?;
    thread::sleep(Duration::from_millis(200));
    timed(|| machine.answer(&format!("/{HEAVY_JOB} 2>&- && ")))
}
