//! Commands that cannot hang a test.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, ChildStdin, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

/// Enough for the first `run` on a busy machine, which boots an emulated host and a guest in it.
const TIMEOUT: Duration = Duration::from_secs(180);

/// Any other program, as the current user.
pub fn tool(program: impl AsRef<OsStr>) -> Command {
    let mut inner = process::Command::new(program);
    inner.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Command { inner, input: Vec::new(), timeout: TIMEOUT, terminal: false }
}

#[must_use]
pub struct Command {
    inner: process::Command,
    input: Vec<u8>,
    timeout: Duration,
    terminal: bool,
}

impl Command {
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.configure(|command| _ = command.args(args))
    }

    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.configure(|command| _ = command.env(name, value))
    }

    /// Makes `terminal` its stdin, its stdout and its controlling terminal.
    pub fn terminal(self, terminal: &std::fs::File) -> Self {
        let [stdin, stdout] = [(); 2].map(|()| terminal.try_clone().unwrap());
        Self { terminal: true, ..self }.configure(|command| _ = command.stdin(stdin).stdout(stdout))
    }

    /// For all the rest.
    pub fn configure(mut self, change: impl FnOnce(&mut process::Command)) -> Self {
        change(&mut self.inner);
        self
    }

    /// What [`Command::run`] writes to stdin before it closes it.
    pub fn input(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { input: bytes.into(), ..self }
    }

    /// For the command's whole life.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    #[track_caller]
    pub fn run(mut self) -> Output {
        let input = mem::take(&mut self.input);
        let mut running = self.spawn();
        if let Some(mut stdin) = running.child.stdin.take() {
            thread::spawn(move || stdin.write_all(&input));
        }
        running.finish()
    }

    /// Starts it in a session of its own, with stdin open.
    #[track_caller]
    #[allow(unsafe_code, reason = "std has no stable way to start a session")]
    pub fn spawn(mut self) -> Running {
        let args: Vec<_> = self.inner.get_args().collect();
        let line = format!("{} {args:?}", self.inner.get_program().display());
        let terminal = self.terminal.then(rustix::stdio::stdin);
        let lead_session = move || {
            rustix::process::setsid()?;
            Ok(terminal.map_or(Ok(()), rustix::process::ioctl_tiocsctty)?)
        };
        // SAFETY: it only makes system calls, which is allowed between fork and exec.
        unsafe { self.inner.pre_exec(lead_session) };
        let mut child = self.inner.spawn().unwrap_or_else(|error| panic!("{line}: {error}"));
        let (stdout, stderr) = (Stream::new(child.stdout.take()), Stream::new(child.stderr.take()));
        Running { child, line, deadline: Instant::now() + self.timeout, stdout, stderr }
    }
}

/// A command that has started. Dropping it kills its process group.
pub struct Running {
    child: Child,
    line: String,
    deadline: Instant,
    stdout: Stream,
    stderr: Stream,
}

impl Running {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Dropping the pipe closes it.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("stdin is taken or is no pipe")
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits until stdout, from its start, holds `text`, and gives all of it so far.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        loop {
            let printed = String::from_utf8_lossy(&self.stdout.bytes);
            if printed.contains(text) {
                return printed.into();
            }
            if self.stdout.receive(self.deadline).is_err() {
                self.give_up(&format!("did not print {text:?}"));
            }
        }
    }

    /// Waits for the exit and the end of the output. It does not close stdin.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        let process = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty()).unwrap();
        let left = self.deadline.saturating_duration_since(Instant::now()).try_into().unwrap();
        let mut exit = [PollFd::new(&process, PollFlags::IN)];
        if retry_on_intr(|| poll(&mut exit, Some(&left))).unwrap() == 0 {
            self.give_up("timed out");
        }
        if !(self.stdout.drain(self.deadline) && self.stderr.drain(self.deadline)) {
            self.give_up("exited, but something that it started holds its output open");
        }
        self.output()
    }

    #[track_caller]
    fn give_up(&mut self, reason: &str) -> ! {
        self.kill();
        let grace = Instant::now() + Duration::from_secs(1);
        self.stdout.drain(grace);
        self.stderr.drain(grace);
        panic!("the command {reason}: {:?}", self.output());
    }

    fn output(&mut self) -> Output {
        Output {
            line: self.line.clone(),
            status: self.child.wait().unwrap(),
            stdout: mem::take(&mut self.stdout.bytes),
            stderr: String::from_utf8_lossy(&self.stderr.bytes).into_owned(),
        }
    }

    /// The group's id is ours only until the child has been waited for.
    fn kill(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A pipe that a thread keeps reading.
struct Stream {
    chunks: Receiver<Vec<u8>>,
    bytes: Vec<u8>,
}

impl Stream {
    fn new(pipe: Option<impl Read + Send + 'static>) -> Self {
        let (sender, chunks) = mpsc::channel();
        if let Some(mut pipe) = pipe {
            thread::spawn(move || {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(count @ 1..) = pipe.read(&mut buffer)
                    && sender.send(buffer[..count].to_vec()).is_ok()
                {}
            });
        }
        Self { chunks, bytes: Vec::new() }
    }

    fn receive(&mut self, deadline: Instant) -> Result<(), RecvTimeoutError> {
        let left = deadline.checked_duration_since(Instant::now());
        self.bytes.extend(self.chunks.recv_timeout(left.ok_or(RecvTimeoutError::Timeout)?)?);
        Ok(())
    }

    /// Whether the pipe ended in time.
    fn drain(&mut self, deadline: Instant) -> bool {
        loop {
            if let Err(end) = self.receive(deadline) {
                return end == RecvTimeoutError::Disconnected;
            }
        }
    }
}

#[must_use]
pub struct Output {
    line: String,
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Output {
    /// Asserts exit code 0, and gives stdout.
    #[track_caller]
    pub fn succeeds(&self) -> String {
        self.exits(0);
        self.text()
    }

    /// Asserts the exit code, and gives stderr.
    #[track_caller]
    pub fn exits(&self, code: i32) -> &str {
        assert!(self.status == ExitStatus::from_raw(code << 8), "expected code {code}: {self:?}");
        &self.stderr
    }

    /// Stdout.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { line, status, stderr, .. } = self;
        let line = &line[line.ceil_char_boundary(line.len().saturating_sub(600))..];
        write!(f, "{line}\n{status}\n--- stdout\n{:.4000}\n--- stderr\n{stderr}", self.text())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_larger_than_a_pipe_comes_back_whole() {
        let bytes: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
        assert!(tool("cat").input(bytes.clone()).run().stdout == bytes);
    }

    #[test]
    #[should_panic(expected = "the command timed out")]
    fn a_command_that_hangs_fails_the_test() {
        let _ = tool("sleep").arg("1000").timeout(Duration::from_millis(50)).run();
    }

    #[test]
    fn a_running_command_can_be_awaited_and_signalled() {
        let mut running = tool("sh").args(["-c", "echo ready; exec cat"]).spawn();
        running.wait_for("ready");
        running.signal(Signal::TERM);
        assert_eq!(running.finish().status.signal(), Some(Signal::TERM.as_raw()));
    }
}
