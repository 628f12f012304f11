//! The rows and studies that go through `firesteel serve`, with a token, on one connection to its socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use firesteel_testkit::{Image, Running, Signal, tool};
use serde_json::{Value, json};

use super::figures::{Figure, figure};
use super::firesteel::{self, SIDE};
use super::images::{BUSYBOX, Subject};
use super::microsandbox::{self, msb};
use super::rows::{Rival, Row, Turn};
use super::turns::{ANSWER, LOAD_TIMEOUT, Lab, settle};

pub const RUNTIMES: Subject = Subject {
    image: Image { name: "runtimes", recipe: "debian_tar nodejs,python3 | tar_layer" },
    mib: 280,
};
const POOL: usize = 4;
const LEASES: usize = 100;
const TURNS: usize = 5;
/// For the teardown of what came before.
const REST: Duration = Duration::from_millis(200);

pub fn rows() -> [Row; 2] {
    let row = |measure, ours: Turn, rival, theirs: Turn, target| Row {
        measure,
        subject: BUSYBOX,
        ours,
        rival,
        theirs,
        target,
        warm_ups: 2,
        turns: 9,
        host_mib: 3072,
    };
    [
        row("pool", pooled, Rival::Microsandbox, unpooled, 50.0),
        row("api-create", create, Rival::Cli, run, 1.0),
    ]
}

struct Server {
    process: Option<Running>,
    connection: BufReader<UnixStream>,
    token: String,
}

impl Server {
    fn start(lab: &Lab, subject: Subject) -> Result<Self> {
        firesteel::have(lab, subject).and_then(|()| settle())?;
        let (socket, command) = (lab.state(SIDE)?.join("socket"), || firesteel::firesteel(lab));
        let _ = command()?.args(["token", "revoke", "bench"]).run();
        let token = command()?
            .args(["token", "create", "bench", "--tenant", "local"])
            .run()
            .succeeds()
            .trim()
            .into();
        let serve = command()?.args(["serve", "--keep-disk", "0", "--socket"]).arg(&socket);
        let log = std::fs::File::create(lab.state(SIDE)?.join("log"))?;
        let process = Some(serve.configure(|it| _ = it.stderr(log)).timeout(LOAD_TIMEOUT).spawn());
        let connect = |_| UnixStream::connect(&socket).inspect_err(|_| thread::sleep(REST)).ok();
        Ok(Self {
            process,
            connection: BufReader::new(
                (0..50).find_map(connect).context("the server does not answer")?,
            ),
            token,
        })
    }

    /// `line` is a method and a path. The time leaves out the parsing of the answer.
    fn timed(&mut self, line: &str, body: &Value) -> Result<(Duration, Value)> {
        let (body, token) =
            (if body.is_null() { String::new() } else { body.to_string() }, &self.token);
        let request = format!(
            "{line} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let (start, mut head) = (Instant::now(), String::new());
        self.connection.get_mut().write_all(request.as_bytes())?;
        while self.connection.read_line(&mut head)? > 2 {}
        let length = head.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
        let mut answer = vec![0; length.unwrap_or(0)];
        self.connection.read_exact(&mut answer)?;
        let time = start.elapsed();
        ensure!(
            head.starts_with("HTTP/1.1 2"),
            "{line}: {head}{}",
            String::from_utf8_lossy(&answer)
        );
        Ok((time, serde_json::from_slice(&answer).unwrap_or_default()))
    }

    fn call(&mut self, line: &str, body: Value) -> Result<Value> {
        Ok(self.timed(line, &body)?.1)
    }

    fn remove(&mut self, sandbox: &Value) -> Result<()> {
        self.call(
            &format!("DELETE /v1/sandboxes/{}", sandbox["id"].as_str().unwrap_or_default()),
            Value::Null,
        )
        .map(drop)
    }

    /// Makes a sandbox and runs a command. Gives the time until its output, and until it has been removed.
    fn cycle(&mut self, wish: &Value, command: &[&str]) -> Result<[Duration; 2]> {
        thread::sleep(REST);
        let (start, sandbox) = (Instant::now(), self.call("POST /v1/sandboxes", wish.clone())?);
        let result = self.call(
            &format!("POST /v1/sandboxes/{}/exec", sandbox["id"].as_str().unwrap_or_default()),
            json!({ "command": command }),
        )?;
        let output = start.elapsed();
        ensure!(result["exit"]["code"] == 0 && result["stdout"] != "", "{result}");
        self.remove(&sandbox).map(|()| [output, start.elapsed()])
    }

    fn fill_pool(&mut self) -> Result<()> {
        self.call("PUT /v1/pools/t", json!({ "size": POOL }))?;
        for _ in 0..300 {
            thread::sleep(REST);
            if self.call("GET /v1/pools/t", Value::Null)?["ready"] == POOL {
                return Ok(());
            }
        }
        anyhow::bail!("the pool does not fill")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.call("DELETE /v1/pools/t", Value::Null);
        if let Some(process) = self.process.take() {
            process.signal(Signal::TERM);
            let _ = process.finish();
        }
    }
}

fn pooled(lab: &Lab, subject: Subject) -> Result<Duration> {
    let mut server = Server::start(lab, subject)?;
    server.call("PUT /v1/templates/t", json!({ "image": subject.image.name }))?;
    // The first is also this server's first request of each kind.
    let mut cycle = || {
        server
            .fill_pool()
            .and_then(|()| server.cycle(&json!({ "template": "t" }), &["echo", ANSWER]))
    };
    Ok(cycle().and_then(|_| cycle())?[1])
}

fn unpooled(lab: &Lab, subject: Subject) -> Result<Duration> {
    microsandbox::have(lab, subject).and_then(|()| settle())?;
    let create = [
        "create",
        "--quiet",
        "--name",
        "it",
        "--pull",
        "never",
        "--cpus",
        "1",
        "--memory",
        "256M",
        subject.image.name,
    ];
    let start = Instant::now();
    for words in [&create[..], &["exec", "it", "--", "echo", ANSWER], &["rm", "-f", "it"]] {
        msb(lab)?.args(words).timeout(lab.patience).run().succeeds();
    }
    Ok(start.elapsed())
}

fn create(lab: &Lab, subject: Subject) -> Result<Duration> {
    let (mut server, wish) = (
        Server::start(lab, subject)?,
        json!({ "image": subject.image.name, "command": ["sleep", "3600"] }),
    );
    let mut create = || {
        thread::sleep(REST);
        server
            .timed("POST /v1/sandboxes", &wish)
            .and_then(|(time, sandbox)| server.remove(&sandbox).map(|()| time))
    };
    create().and_then(|_| create())
}

fn run(lab: &Lab, subject: Subject) -> Result<Duration> {
    settle()?;
    let (command, start) = (
        firesteel::firesteel(lab)?.args(["run", "-d", subject.image.name, "sleep", "3600"]),
        Instant::now(),
    );
    let (id, time) = (command.run().succeeds(), start.elapsed());
    firesteel::firesteel(lab)?.args(["rm", "-f", id.trim()]).run().succeeds();
    Ok(time)
}

fn percentile(times: &mut [Duration], part: usize) -> f64 {
    times.sort();
    times[(times.len() * part).div_ceil(100) - 1].as_secs_f64() * 1e3
}

/// In turns, each after the same rest.
pub fn leases(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    let (mut server, [mut checks, mut reads, mut leases]) =
        (Server::start(lab, subject)?, [const { Vec::new() }; 3]);
    server.call("PUT /v1/templates/t", json!({ "image": subject.image.name }))?;
    for _ in 0..LEASES {
        server.fill_pool().inspect(|()| thread::sleep(REST / 10))?;
        checks.push(server.timed("GET /healthz", &Value::Null)?.0);
        thread::sleep(REST / 10);
        reads.push(server.timed("GET /v1/templates/t", &Value::Null)?.0);
        thread::sleep(REST / 10);
        let (time, sandbox) = server.timed("POST /v1/sandboxes", &json!({ "template": "t" }))?;
        leases.push(time);
        server.remove(&sandbox)?;
    }
    let all =
        [("/healthz", checks), ("Inspecting a template", reads), ("A lease", leases)].into_iter();
    Ok(all
        .flat_map(|(what, mut times)| {
            [50, 95]
                .map(|part| figure(format!("{what}, p{part}"), percentile(&mut times, part), "ms"))
        })
        .collect())
}

pub fn first_output(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    let (mut server, image, mut figures) =
        (Server::start(lab, subject)?, subject.image.name, Vec::new());
    for command in [&["node", "-v"][..], &["python3", "-c", "import asyncio, json; print(1)"]] {
        let ready = Vec::from_iter(command.iter().map(|word| format!("'{word}'"))).join(" ");
        server.call("PUT /v1/templates/t", json!({ "image": image, "ready": ready }))?;
        for (from, wish) in [
            ("its image", json!({ "image": image })),
            ("a template", json!({ "template": "t" })),
            ("a pool", json!({ "template": "t" })),
        ] {
            let mut turn = |_| {
                if from == "a pool" {
                    server.fill_pool()?;
                }
                Ok(server.cycle(&wish, command)?[0])
            };
            let mut times = (0..=TURNS).map(&mut turn).collect::<Result<Vec<_>>>()?;
            figures.push(figure(
                format!("{}, from {from}", command[0]),
                percentile(&mut times[1..], 50),
                "ms",
            ));
        }
        server.call("DELETE /v1/pools/t", Value::Null)?;
    }
    Ok(figures)
}

/// `program` is a bash command in the folder `sdk`, which prints a side, a call and its seconds on each line.
fn beside_bare_http(lab: &Lab, subject: Subject, program: &str) -> Result<Vec<Figure>> {
    let (mut server, cache) = (Server::start(lab, subject)?, firesteel_host::cache()?);
    server.call("PUT /v1/templates/t", json!({ "image": subject.image.name }))?;
    server.fill_pool()?;
    let script = format!(
        "cd {}/../sdk; PATH=$CACHE/node/bin:$PATH {program} \"$@\" 15 3 100000000",
        env!("CARGO_MANIFEST_DIR")
    );
    let command = tool("bash")
        .args(["-c", &script, "-"])
        .arg(lab.state(SIDE)?.join("socket"))
        .arg(&server.token);
    let printed = command.env("CACHE", cache).timeout(LOAD_TIMEOUT).run().succeeds();
    let median = |name: String| {
        let seconds = printed.lines().filter_map(|line| line.strip_prefix(&name)?.parse().ok());
        percentile(&mut Vec::from_iter(seconds.map(Duration::from_secs_f64)), 50)
    };
    let both = |call| {
        ["sdk", "bare"]
            .map(|side| figure(format!("{call}, {side}"), median(format!("{side} {call} ")), "ms"))
    };
    Ok(["lease", "exec", "delete", "upload", "download"].into_iter().flat_map(both).collect())
}

pub fn python_sdk(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    beside_bare_http(
        lab,
        subject,
        "PYTHONPATH=python/src $CACHE/python/bin/python python/tests/bench.py",
    )
}

pub fn typescript_sdk(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    beside_bare_http(lab, subject, "node typescript/test/bench.mjs")
}

pub fn go_sdk(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    beside_bare_http(lab, subject, "$CACHE/bench/sdk-go")
}
