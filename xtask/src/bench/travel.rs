//! The rows that take a VM to another host: another home on the same machine.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use firesteel_testkit::{Command, tool};

use super::figures::{Figure, figure};
use super::firesteel::{self, SIDE};
use super::images::{SCRIBBLER, Subject};
use super::rows::{Rival, Row};
use super::turns::{ANSWER, LOAD_TIMEOUT, Lab, settle};

const OTHER: &str = "other";
const SNAPSHOT_MIB: u64 = 4096;

pub fn rows() -> [Row; 1] {
    [Row {
        measure: "migrate-pause",
        subject: SCRIBBLER,
        ours: pause::<true>,
        rival: Rival::StopAndCopy,
        theirs: pause::<false>,
        target: 10.0,
        warm_ups: 0,
        turns: 3,
        host_mib: 3072,
    }]
}

fn command(lab: &Lab, side: &str, words: &str) -> Result<Command> {
    Ok(lab.command(side, "bin/firesteel")?.args(words.split(' ')).timeout(LOAD_TIMEOUT))
}

fn run(lab: &Lab, side: &str, words: &str) -> Result<String> {
    Ok(command(lab, side, words)?.run().succeeds())
}

/// The longest that the guest, with 256 MiB of RAM written, goes without seeing the wall clock.
fn pause<const LIVE: bool>(lab: &Lab, subject: Subject) -> Result<Duration> {
    firesteel::have(lab, subject).and_then(|()| settle())?;
    let socket = lab.state(OTHER)?.join("socket");
    let serve = command(lab, OTHER, "serve --keep-disk 0 --socket")?.arg(&socket).spawn();
    run(lab, SIDE, &format!("run -d -m 384m --name vm {} /scribbler 128", subject.image.name))?;
    let watches = |_| {
        command(lab, SIDE, "exec vm /scribbler watch").is_ok_and(|it| {
            thread::sleep(Duration::from_secs(1));
            it.run().status.success()
        })
    };
    ensure!((0..600).any(watches), "the guest does not answer");
    if !LIVE {
        run(lab, SIDE, "sleep vm")?;
    }
    run(lab, SIDE, &format!("migrate vm --to unix://{}", socket.display()))?;
    run(lab, OTHER, "wake vm")?;
    thread::sleep(Duration::from_millis(200));
    let gap = run(lab, OTHER, "exec vm /scribbler gap")?.trim().parse()?;
    run(lab, OTHER, "rm -f vm")?;
    drop(serve);
    lab.reset(OTHER).map(|()| Duration::from_micros(gap))
}

/// From an empty home to the first answer of a guest whose RAM is full of random bytes.
pub fn first_answer(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    firesteel::have(lab, subject)?;
    let set = format!("store set {}", lab.state("bucket")?.display());
    let (memory, image) = (SNAPSHOT_MIB + 256, subject.image.name);
    run(
        lab,
        SIDE,
        &format!("run -d -m {memory}m --shm-size {memory}m --name vm {image} sleep 86400"),
    )?;
    run(
        lab,
        SIDE,
        &format!("exec vm dd if=/dev/urandom of=/dev/shm/data bs=1M count={SNAPSHOT_MIB}"),
    )?;
    for words in ["snapshot create vm big", "rm -f vm", &set] {
        run(lab, SIDE, words)?;
    }
    let start = Instant::now();
    run(lab, SIDE, "snapshot push big")?;
    let mut figures = vec![figure("Push of 4 GiB", start.elapsed().as_secs_f64() * 1e3, "ms")];
    lab.reset(SIDE)?;

    for (what, first) in
        [("on demand", None), ("with hints", None), ("after a download", Some("snapshot pull big"))]
    {
        run(lab, OTHER, &set).and_then(|_| settle())?;
        let start = Instant::now();
        first.map(|words| run(lab, OTHER, words)).transpose()?;
        run(lab, OTHER, "restore --name vm big")?;
        let mut answer = command(lab, OTHER, &format!("exec vm echo {ANSWER}"))?.spawn();
        answer.wait_for(ANSWER);
        figures.push(figure(
            format!("First answer, {what}"),
            start.elapsed().as_secs_f64() * 1e3,
            "ms",
        ));
        // Each chunk that has been fetched is in the cache.
        let cache = lab.state(OTHER)?.join(".local/share/firesteel/chunks");
        let used = tool("du").arg("-sk").arg(cache).run().text();
        let mib = used.split('\t').next().context("du has failed")?.parse::<f64>()? / 1024.0;
        figures.push(figure("Fetched by then", 100.0 * mib / SNAPSHOT_MIB as f64, "%"));
        answer.finish().succeeds();
        // The hints are recorded once the guest has been quiet for two seconds.
        thread::sleep(Duration::from_millis(2200));
        run(lab, OTHER, "rm -f vm").and_then(|_| lab.reset(OTHER))?;
    }
    Ok(figures)
}
