//! `run`, its flags, and the VMs that it leaves behind.

use std::fs;

use firesteel_testkit::{Firesteel, Image, Signal, User};
use serde_json::Value;

use crate::machine::sh;

/// What `ps -a` says of one VM.
pub fn listed(firesteel: &Firesteel, name: &str) -> Option<Value> {
    let all: Vec<Value> =
        serde_json::from_str(&firesteel.run(["ps", "-a", "--json"]).succeeds()).unwrap();
    all.into_iter().find(|vm| vm["name"] == name)
}

#[test]
fn flags_after_the_image_belong_to_the_command() {
    let firesteel = Firesteel::shared(User::Ordinary);
    let image = firesteel.load(Image::SCRATCH);
    assert_eq!(
        firesteel.run(["run", "--rm", image, "--rm", "--help", "--", "-m"]).succeeds(),
        "--rm --help -- -m\n"
    );
}

#[test]
fn an_entrypoint_replaces_the_images_command_too() {
    let firesteel = Firesteel::shared(User::Ordinary);
    let (busybox, scratch) = (firesteel.load(Image::BUSYBOX), firesteel.load(Image::SCRATCH));
    assert_eq!(firesteel.run(["run", "--rm", "--entrypoint", "echo", busybox]).succeeds(), "\n");
    assert_eq!(
        firesteel.run(["run", "--rm", "--entrypoint", "", scratch, "/echo", "a"]).succeeds(),
        "a\n"
    );
    let output = firesteel.run(["run", "--rm", "--entrypoint", "", scratch]);
    assert!(output.exits(125).contains("no command"), "{output:?}");
}

#[test]
fn variables_come_from_files_then_flags_then_the_caller() {
    let firesteel = Firesteel::shared(User::Ordinary);
    let (image, folder) = (firesteel.load(Image::BUSYBOX), firesteel.scratch());
    let file = folder.path().join("settings.env");
    fs::write(&file, "\u{feff}A=file\r\n# note\r\nB=\"é\" $x \r\nC\r\n").unwrap();
    let command = firesteel
        .command(["run", "--rm", "-e", "A=flag=1", "-e", "D", "-e", "E", "--env-file"])
        .arg(file);
    let output = command.args([image, "sh", "-c", r#"echo "$A|$B|$C|$D|${E-unset}|${F-unset}""#]);
    let output = output.env("C", "c").env("D", "d").env("F", "f").run();
    assert_eq!(output.succeeds(), "flag=1|\"é\" $x |c|d|unset|unset\n");
}

#[test]
fn the_hostname_and_the_working_folder_are_as_asked() {
    let script = "hostname; cat /etc/hostname; echo $HOSTNAME; grep -c box.test /etc/hosts; pwd";
    assert_eq!(
        sh(&["--hostname", "box.test", "-w", "/new/place"], script).succeeds(),
        "box.test\nbox.test\nbox.test\n1\n/new/place\n"
    );
}

#[test]
fn a_wrong_flag_is_refused_with_its_cause() {
    for (flags, cause) in [
        (["-m", "32m"], "32 MiB is too little memory; a VM needs at least 64 MiB"),
        (["-m", "lots"], "`lots` is not a size"),
        (["--cpus", "33"], "1 to 32 vCPUs"),
        (["--cpus", "0"], "1 to 32 vCPUs"),
        (["--disk", "1m"], "too little disk"),
        (["--name", "../x"], "not a valid name"),
        (["--hostname", "a\nb"], "not a valid hostname"),
        (["-w", "here"], "not an absolute path"),
        (["--timeout", "soon"], "like 30s"),
        (["--env-file", "/no/such.env"], "/no/such.env"),
        (["--kernel", "/etc/passwd"], "not an x86-64 ELF file"),
    ] {
        let output = sh(&flags, "true");
        assert!(output.exits(125).contains(cause), "{output:?}");
    }
}

#[test]
fn a_kernel_of_the_users_own_is_booted() {
    let folder = Firesteel::shared(User::Ordinary).scratch();
    let mut kernel = fs::read(firesteel_host::kernel::ensure().unwrap().path).unwrap();
    for at in 0..kernel.len() - 10 {
        if kernel[at..].starts_with(b"-firesteel") {
            kernel[at..at + 10].copy_from_slice(b"-homegrown");
        }
    }
    let path = folder.path().join("vmlinux");
    fs::write(&path, kernel).unwrap();
    assert!(
        sh(&["--kernel", path.to_str().unwrap()], "uname -r").succeeds().ends_with("-homegrown\n")
    );
    assert!(sh(&[], "uname -r").succeeds().ends_with("-firesteel\n"));
}

/// The phases that `--timings` printed, after checking that they add up to its total.
pub fn phases(stderr: &str) -> Vec<String> {
    let rows = stderr.lines().filter_map(|line| line.strip_suffix(" ms")?.rsplit_once(' '));
    let mut rows: Vec<_> =
        rows.map(|(phase, time)| (phase.trim().to_owned(), time.parse::<f64>().unwrap())).collect();
    let (last, total) = rows.pop().unwrap();
    assert_eq!(last, "total");
    assert!((rows.iter().map(|(_, time)| time).sum::<f64>() - total).abs() < 0.1, "{stderr}");
    rows.into_iter().map(|(phase, _)| phase).collect()
}

#[test]
fn only_the_first_start_of_a_shape_boots_unless_it_is_cold() {
    let boots = |flags: &[&str]| {
        let output = sh(&[&["--timings", "-m", "100m"], flags].concat(), "true");
        phases(output.exits(0)).iter().any(|phase| phase.starts_with("boot the kernel"))
    };
    assert_eq!(
        [boots(&[]), boots(&[]), boots(&["--disk", "1g"]), boots(&["--cold"])],
        [true, false, false, true]
    );
}

#[test]
fn concurrent_first_starts_make_one_snapshot() {
    let firesteel = Firesteel::shared(User::Ordinary);
    let words = ["run", "--rm", "--timings", "-m", "102m", firesteel.load(Image::BUSYBOX), "true"];
    let start = || firesteel.run(words).exits(0).contains("boot the kernel");
    let booted = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(start)).map(|thread| thread.join().unwrap())
    });
    assert_eq!(booted.iter().filter(|booted| **booted).count(), 1);
}

#[test]
fn a_stopped_vm_keeps_its_name_and_its_image_until_it_is_removed() {
    let firesteel = Firesteel::private(User::Ordinary);
    let image = firesteel.load(Image::BUSYBOX);
    firesteel.run(["run", "--name", "kept", image, "sh", "-c", "exit 7"]).exits(7);
    let vm = listed(&firesteel, "kept").unwrap();
    assert_eq!((&vm["status"], &vm["exit"]["code"]), (&"stopped".into(), &7.into()));
    assert_eq!(firesteel.run(["ps", "-q"]).succeeds(), "");
    assert!(
        firesteel
            .run(["run", "--name", "kept", image, "true"])
            .exits(125)
            .contains("firesteel rm kept")
    );
    assert!(firesteel.run(["rmi", image]).exits(1).contains("used by the VM kept"));
    firesteel.run(["rm", &vm["id"].as_str().unwrap()[..6]]).succeeds();
    for _ in 0..2 {
        firesteel.run(["run", "--rm", "--name", "kept", image, "true"]).succeeds();
    }
    firesteel.run(["run", "--name", "kept", image, "no-such-command"]).exits(127);
    assert_eq!(listed(&firesteel, "kept"), None);
    firesteel.run(["rmi", image]).succeeds();
}

#[test]
fn a_vm_outlives_its_client_and_is_removed_only_by_force() {
    let firesteel = Firesteel::shared(User::Ordinary);
    let image = firesteel.load(Image::BUSYBOX);
    let mut client = firesteel
        .command(["run", "--name", "orphan", image, "sh", "-c", "echo up; sleep 600"])
        .spawn();
    client.wait_for("up");
    client.signal(Signal::KILL);
    drop(client.finish());
    assert_eq!(listed(firesteel, "orphan").unwrap()["status"], "running");
    assert!(firesteel.run(["rm", "orphan"]).exits(1).contains("is running"));
    firesteel.run(["rm", "-f", "orphan"]).succeeds();
    assert_eq!(listed(firesteel, "orphan"), None);
}
