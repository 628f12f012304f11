//! The rows that move bytes and make connections between a running guest and its host.
//!
//! `/peer` is at both ends, and times the work itself. As root, each turn has a network namespace.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use firesteel_testkit::{Running, tool};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde_json::json;

use super::firecracker_api::Machine;
use super::images::{PEER, Subject};
use super::living::{Family, PARENT, Side, side};
use super::rows::{Rival, Row, Turn};
use super::turns::Lab;
use super::{firecracker, firesteel};

pub const UP: usize = 0;
pub const DOWN: usize = 1;
const CALLS: usize = 2;
const MIB: u64 = 64;
const JOBS: [(&str, u64); 3] = [("up", MIB), ("down", MIB), ("calls", 200)];
/// The host's address in its namespace, which has no way out.
const HOST: &str = "11.0.0.1";
const MAKE_TAP: &str = "tuntap add tap mode tap\naddress add 11.1.0.1/30 dev tap\nlink set tap up";
const VSOCK_PORT: &str = "52";

pub fn rows() -> Vec<Row> {
    let row = |measure, ours: Turn, rival, theirs: Turn, target| Row {
        measure,
        subject: PEER,
        ours,
        rival,
        theirs,
        target,
        warm_ups: 0,
        turns: 3,
        host_mib: 3072,
    };
    let (microsandbox, firecracker) = (Rival::Microsandbox, Rival::Firecracker);
    let mut rows = vec![
        row("net-up", rootless::<true, UP>, microsandbox, rootless::<false, UP>, 2.0),
        row("net-down", rootless::<true, DOWN>, microsandbox, rootless::<false, DOWN>, 2.0),
        row("net-calls", rootless::<true, CALLS>, microsandbox, rootless::<false, CALLS>, 2.0),
        row("vsock-up", vsock::<UP>, firecracker, their_vsock::<UP>, 1.0),
        row("vsock-down", vsock::<DOWN>, firecracker, their_vsock::<DOWN>, 1.0),
        row("tap-up", tap::<UP>, firecracker, their_tap::<UP>, 1.0),
        row("tap-down", tap::<DOWN>, firecracker, their_tap::<DOWN>, 1.0),
        row("tap-nat-up", tap_with_nat::<UP>, firecracker, their_tap::<UP>, 1.0),
        row("tap-nat-down", tap_with_nat::<DOWN>, firecracker, their_tap::<DOWN>, 1.0),
    ];
    // The TAP device may add a quarter.
    let start = row("tap-run", run_with_tap, Rival::Rootless, firesteel::run_to_exit, 0.8);
    rows.push(Row { warm_ups: 2, turns: 9, ..start });
    rows
}

/// Has `work`, and all that it starts, run in a network namespace if root can make one.
#[allow(unsafe_code, reason = "rustix cannot tell which flags are given")]
fn apart<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let inside = || {
        // SAFETY: only unsharing the descriptor table could break an assumption of Rust's.
        if unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.is_ok() {
            // microsandbox gives its guest only the families that its host has a route for.
            ip(&format!(
                "link set lo up\nlink add near type veth peer name far\nlink set far up\nlink set near up
                address add {HOST}/24 dev near\nroute add default via 11.0.0.2"
            ));
        }
        work()
    };
    thread::scope(|scope| scope.spawn(inside).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}

fn ip(lines: &str) {
    tool("ip").args(["-batch", "-"]).input(lines).run().succeeds();
}

fn serve(lab: &Lab, address: &str) -> Running {
    let mut server = tool(lab.programs().join("peer")).args(["serve", address]).spawn();
    server.wait_for("ready");
    server
}

/// Runs a job in the parent, against a server at `here` that the guest knows as `there`.
fn time_job(
    lab: &Lab,
    family: &Family<'_>,
    [here, there]: [&str; 2],
    job: usize,
) -> Result<Duration> {
    let (_server, (verb, amount)) = (serve(lab, here), JOBS[job]);
    let job = family.exec(PARENT, &["/peer", verb, there, &amount.to_string()])?;
    Ok(Duration::from_micros(job.timeout(Duration::from_secs(60)).run().succeeds().trim().parse()?))
}

fn rootless<const OURS: bool, const JOB: usize>(lab: &Lab, subject: Subject) -> Result<Duration> {
    apart(|| {
        let here = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let rule = format!("host:{}", here.port());
        let (name, flags) = match OURS {
            true => ("firesteel", ["--allow-private", &rule]),
            false => ("microsandbox", ["--net", "host"]),
        };
        let family = Family::start_with(lab, side(OURS), subject, 256, &flags)?;
        let there = format!("host.{name}.internal:{}", here.port());
        time_job(lab, &family, [&here.to_string(), &there], JOB)
    })
}

fn tap<const JOB: usize>(lab: &Lab, subject: Subject) -> Result<Duration> {
    apart(|| {
        ip(MAKE_TAP);
        let flags = ["--tap", "tap", "--ip", "11.1.0.2/30", "--gateway", "11.1.0.1"];
        let family = Family::start_with(lab, Side::Firesteel, subject, 256, &flags)?;
        time_job(lab, &family, [&*format!("{HOST}:7000"); 2], JOB)
    })
}

fn tap_with_nat<const JOB: usize>(lab: &Lab, subject: Subject) -> Result<Duration> {
    apart(|| {
        let flags = ["--net", "tap", "--allow-private", HOST];
        let family = Family::start_with(lab, Side::Firesteel, subject, 256, &flags)?;
        time_job(lab, &family, [&*format!("{HOST}:7000"); 2], JOB)
    })
}

pub fn their_tap<const JOB: usize>(lab: &Lab, _: Subject) -> Result<Duration> {
    apart(|| {
        ip(MAKE_TAP);
        let card = json!([{ "iface_id": "eth0", "host_dev_name": "tap" }]);
        let mut machine = Machine::boot_with(lab, card)?;
        let (_server, (verb, amount)) = (serve(lab, &format!("{HOST}:7000")), JOBS[JOB]);
        let printed = machine.ask(&format!(
            "/ip a add 11.1.0.2/30 dev eth0; /ip l set eth0 up; /ip r add default via 11.1.0.1; \
             /peer {verb} {HOST}:7000 {amount}"
        ))?;
        let time = printed.lines().rev().find_map(|line| line.trim().parse().ok());
        time.map(Duration::from_micros).with_context(|| format!("the guest said {printed}"))
    })
}

/// Here the host calls, so `up` is from the host to the guest.
fn time_vsock(socket: &Path, job: usize) -> Result<Duration> {
    let (start, mut line) = (Instant::now(), String::new());
    let mut stream = &UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes())?;
    BufReader::new(stream).read_line(&mut line)?;
    ensure!(line.starts_with("OK "), "the guest refused the call");
    stream.write_all(format!("{} {MIB}\n", JOBS[job].0).as_bytes())?;
    let mut block = vec![1; 1 << 17];
    for _ in 0..MIB << 3 {
        if job == UP { stream.write_all(&block) } else { stream.read_exact(&mut block) }?;
    }
    ensure!(io::read_to_string(stream.take(5))? == "done\n", "bytes were lost");
    Ok(start.elapsed())
}

fn vsock<const JOB: usize>(lab: &Lab, subject: Subject) -> Result<Duration> {
    let family = Family::start_with(lab, Side::Firesteel, subject, 256, &["--vsock", "vsock"])?;
    let mut server = family.exec(PARENT, &["/peer", "serve", VSOCK_PORT])?.spawn();
    server.wait_for("ready");
    time_vsock(&lab.state(firesteel::SIDE)?.join("vsock"), JOB)
}

pub fn their_vsock<const JOB: usize>(lab: &Lab, _: Subject) -> Result<Duration> {
    let mut machine = Machine::boot(lab)?;
    machine.start(&format!("/peer serve {VSOCK_PORT}"), "ready")?;
    time_vsock(&lab.state(firecracker::SIDE)?.join("vsock"), JOB)
}

fn run_with_tap(lab: &Lab, subject: Subject) -> Result<Duration> {
    apart(|| firesteel::run_with(lab, subject, &["--net", "tap"]))
}
