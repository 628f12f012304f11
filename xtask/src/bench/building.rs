//! The rows that build Dockerfiles, beside buildah with its overlay store, its cache and crun.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use firesteel_testkit::{Command, tool};
use fs_err as fs;

use super::figures::{Figure, figure};
use super::firesteel;
use super::images::{BUSYBOX, Subject};
use super::rows::{Rival, Row, Turn};
use super::turns::{LOAD_TIMEOUT, Lab, settle};

const CACHED: usize = 0;
const EDITED: usize = 1;
const LONG: usize = 2;

const APP: &str = "FROM busybox
    WORKDIR /app
    COPY needs .
    RUN mkdir lib && for name in $(cat needs); do seq 1000 >lib/$name; done
    ENV MODE=release
    COPY src src
    RUN cat src/* | sha256sum >built
    USER app
    CMD [\"cat\", \"built\"]";

pub fn rows() -> [Row; 3] {
    [
        ("build-cached", build::<true, CACHED> as Turn, build::<false, CACHED> as Turn, 10.0),
        ("build-edit", build::<true, EDITED>, build::<false, EDITED>, 2.0),
        ("build-30", build::<true, LONG>, build::<false, LONG>, 2.0),
    ]
    .map(|(measure, ours, theirs, target)| Row {
        measure,
        subject: BUSYBOX,
        ours,
        rival: Rival::Buildah,
        theirs,
        target,
        warm_ups: 1,
        turns: 3,
        host_mib: 4096,
    })
}

fn buildah(lab: &Lab) -> Result<Command> {
    let home = lab.state("buildah")?;
    let buildah = tool("buildah").configure(|it| _ = it.env_clear().current_dir(&home));
    let buildah = buildah.env("HOME", &home).env("TMPDIR", &home).env("PATH", "/usr/sbin:/usr/bin");
    let folders =
        buildah.arg("--root").arg(home.join("store")).arg("--runroot").arg(home.join("run"));
    Ok(folders
        .args(["--storage-driver", "overlay", "--cgroup-manager", "cgroupfs"])
        .timeout(LOAD_TIMEOUT))
}

fn ours(lab: &Lab, subject: Subject, context: &Path) -> Result<Command> {
    firesteel::have(lab, subject)?;
    Ok(firesteel::firesteel(lab)?.args(["build", "-t", "built"]).arg(context).timeout(LOAD_TIMEOUT))
}

/// The host's network spares it the setting up of one of its own.
fn theirs(lab: &Lab, subject: Subject, context: &Path) -> Result<Command> {
    if !lab.state("buildah")?.join("store").exists() {
        fs::copy(lab.archive(subject)?, lab.state("buildah")?.join("base"))?;
        let id = buildah(lab)?.args(["pull", "-q", "oci-archive:base"]).run().succeeds();
        buildah(lab)?.args(["tag", id.trim(), "busybox"]).run().succeeds();
    }
    Ok(buildah(lab)?
        .args(["bud", "--layers", "--pull-never", "--network", "host", "-t", "built"])
        .arg(context))
}

fn context<const JOB: usize>(lab: &Lab) -> Result<PathBuf> {
    let (top, novelty) =
        (lab.state("contexts")?.join(JOB.to_string()), format!("{:?}\n", SystemTime::now()));
    if !top.exists() {
        fs::create_dir_all(top.join("src"))?;
        for number in 0..200 {
            fs::write(top.join(format!("src/{number}")), format!("line {number}\n").repeat(400))?;
        }
        fs::write(top.join("needs"), "a b c d e")?;
        let triple = |n| format!("COPY src/{n} /in/\nRUN wc /in/{n} >/out{n}\nRUN gzip /out{n}\n");
        let long = format!("FROM busybox\n{}", String::from_iter((0..10).map(triple)));
        fs::write(top.join("Dockerfile"), if JOB == LONG { &long } else { APP })?;
    }
    if JOB != CACHED {
        fs::write(top.join("src/0"), novelty)?;
    }
    Ok(top)
}

fn build<const OURS: bool, const JOB: usize>(lab: &Lab, subject: Subject) -> Result<Duration> {
    let command = if OURS { ours } else { theirs }(lab, subject, &context::<JOB>(lab)?)?;
    settle()?;
    let start = Instant::now();
    command.run().succeeds();
    Ok(start.elapsed())
}

pub fn large_context(lab: &Lab, subject: Subject) -> Result<Vec<Figure>> {
    let top = lab.state("contexts")?;
    for number in 0..100_000 {
        let folder = top.join(format!("package-{}/lib", number / 50));
        fs::create_dir_all(&folder)?;
        fs::write(
            folder.join(format!("module-{number}.js")),
            format!("line {number}\n").repeat(20),
        )?;
    }
    fs::write(top.join("Dockerfile"), "FROM busybox\nCOPY . /app")?;
    let mut figures = Vec::new();
    for round in ["first", "cached"] {
        let command = ours(lab, subject, &top)?;
        settle()?;
        let start = Instant::now();
        command.run().succeeds();
        figures.push(figure(
            format!("COPY of 100,000 files, {round}"),
            start.elapsed().as_secs_f64(),
            "s",
        ));
    }
    let mut timed =
        tool("/usr/bin/time").args(["-f", "%M"]).arg(lab.programs().join("bin/firesteel"));
    timed = timed.args(["build", "-q", "--no-cache"]).arg(&top).timeout(LOAD_TIMEOUT);
    let home = lab.state(firesteel::SIDE)?;
    let output = timed.configure(|it| _ = it.env_clear().env("HOME", home)).run();
    let kib: f64 = output.exits(0).lines().last().context("no figure")?.parse()?;
    Ok(figures.into_iter().chain([figure("Its peak memory", kib / 1024.0, "MiB")]).collect())
}
