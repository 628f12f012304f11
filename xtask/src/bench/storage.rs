//! The rows that work a running guest's disks and shared folders.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use firesteel_testkit::tool;
use fs_err as fs;

use super::firecracker_api::{Machine, timed};
use super::images::{BUSYBOX, GIT, Subject};
use super::living::{Family, PARENT, Side, side};
use super::rows::{Rival, Row, Turn};
use super::turns::Lab;

pub const WRITE: usize = 0;
pub const READ: usize = 1;
pub const SMALL: usize = 2;
/// Each starts 512 MiB into the disk, where an empty volume has only unused space.
const TRANSFERS: [&str; 3] = [
    "if=/dev/zero of=$D bs=1M seek=517 count=120 oflag=direct conv=fsync",
    "if=$D of=/dev/null bs=1M skip=517 count=120 iflag=direct",
    "if=$D of=/dev/null bs=4k skip=132352 count=2000 iflag=direct",
];

const UNTAR: usize = 0;
const STATUS: usize = 1;
const LARGE: usize = 2;
const JOBS: [&str; 3] = [
    "mkdir out; tar -xf files.tar -C out",
    "test -z \"$(git -c safe.directory=* -C repository status --short)\"",
    "cat large >/dev/null",
];
const FOLDERS: usize = 100;
const FILES: usize = 20;

pub fn rows() -> Vec<Row> {
    let block = |measure, ours: Turn, theirs: Turn| Row {
        measure,
        subject: BUSYBOX,
        ours,
        rival: Rival::Firecracker,
        theirs,
        target: 1.0,
        warm_ups: 0,
        turns: 3,
        host_mib: 3072,
    };
    let shared = |measure, ours, theirs| Row {
        subject: GIT,
        rival: Rival::Microsandbox,
        target: 2.0,
        ..block(measure, ours, theirs)
    };
    vec![
        block("drive-write", transfer::<true, WRITE>, their_transfer::<WRITE>),
        block("drive-read", transfer::<true, READ>, their_transfer::<READ>),
        block("drive-4k", transfer::<true, SMALL>, their_transfer::<SMALL>),
        block("volume-write", transfer::<false, WRITE>, their_transfer::<WRITE>),
        block("volume-read", transfer::<false, READ>, their_transfer::<READ>),
        block("volume-4k", transfer::<false, SMALL>, their_transfer::<SMALL>),
        shared("share-untar", in_share::<true, UNTAR>, in_share::<false, UNTAR>),
        shared("share-status", in_share::<true, STATUS>, in_share::<false, STATUS>),
        shared("share-read", in_share::<true, LARGE>, in_share::<false, LARGE>),
    ]
}

/// On a volume, it goes to the device under the filesystem, as Firecracker's side has none.
fn transfer<const DRIVE: bool, const JOB: usize>(lab: &Lab, subject: Subject) -> Result<Duration> {
    let file = lab.state("storage")?.join("drive");
    fs::File::create(&file)?.set_len(1 << 30)?;
    let flags = if DRIVE {
        ["--drive", &file.to_string_lossy()].map(String::from)
    } else {
        ["-v", "/v"].map(String::from)
    };
    let flags = flags.each_ref().map(String::as_str);
    let family = Family::start_with(lab, Side::Firesteel, subject, 256, &flags)?;
    // As on the other side, a shell is waiting for the line.
    let shell = family.command(&["exec", "-i", PARENT, "sh", "-e"])?;
    let mut shell = shell.configure(|it| _ = it.stdin(Stdio::piped())).spawn();
    let mut input = shell.take_stdin();
    let mut ask = |line: &str, word: &str| {
        writeln!(input, "{line} 2>/dev/null; echo {word}")?;
        Ok(shell.wait_for(word))
    };
    ask("D=/dev/raw; mknod $D b $(tr : ' ' </sys/block/vdb/dev)", "made")?;
    if JOB != WRITE {
        ask(&format!("dd {}", TRANSFERS[WRITE]), "filled")?;
    }
    timed(|| ask(&format!("dd {}", TRANSFERS[JOB]), "done"))
}

pub fn their_transfer<const JOB: usize>(lab: &Lab, _: Subject) -> Result<Duration> {
    let mut machine = Machine::boot(lab)?;
    let dd = |job: usize| format!("/dd {} 2>/dev/null", TRANSFERS[job].replace("$D", "/dev/vda"));
    if JOB != WRITE {
        machine.ask(&dd(WRITE))?;
    }
    timed(|| machine.start(&format!("{} && /echo do''ne", dd(JOB)), "done"))
}

fn sh(folder: &Path, script: &str) {
    tool("sh")
        .args(["-ec", script])
        .env("HOME", folder)
        .configure(|it| _ = it.current_dir(folder))
        .run()
        .succeeds();
}

/// A folder with a repository of small files, a tar of those, and a file of 256 MiB.
fn folder(lab: &Lab) -> Result<PathBuf> {
    let top = lab.state("storage")?.join("shared");
    if !top.exists() {
        for number in 0..FOLDERS * FILES {
            let folder = top.join(format!("repository/{}/{}", number % 10, number % FOLDERS));
            fs::create_dir_all(&folder)?;
            fs::write(
                folder.join(format!("{number}.c")),
                format!("line {number}\n").repeat(1 + number * 7 % 900),
            )?;
        }
        // Git reads again every file that is as young as its index.
        thread::sleep(Duration::from_secs(1));
        sh(
            &top,
            "tar -cf files.tar -C repository .; head -c 256M /dev/zero | tr '\\0' x >large; cd repository
            git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm all",
        );
    }
    sh(&top, "rm -rf out");
    Ok(top)
}

/// The job's first run in a new VM. An earlier VM has run it too, so the index is that side's own.
fn in_share<const OURS: bool, const JOB: usize>(lab: &Lab, subject: Subject) -> Result<Duration> {
    let share = format!("{}:/w", folder(lab)?.display());
    let (flags, script) = (["-v", &share], format!("cd /w; {}", JOBS[JOB]));
    let run = || {
        let family = Family::start_with(lab, side(OURS), subject, 256, &flags)?;
        family
            .exec(PARENT, &["sh", "-c", "git --version; tar --version; cat /dev/null"])?
            .run()
            .succeeds();
        let job = family
            .exec(PARENT, &["bash", "-ec", &format!("TIMEFORMAT=%3R; time {{ {script}; }}")])?;
        let seconds = job.run().exits(0).trim().parse()?;
        anyhow::Ok(Duration::from_secs_f64(seconds))
    };
    if JOB == STATUS {
        run()?;
    }
    run()
}
