//! Firecracker's turns: a cold boot of our kernel with our parameters, and the same kinds of device.
//!
//! Its kernel mounts busybox from virtio-pmem and runs `echo` as init: no agent, overlay or jail.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use firesteel_host::kernel::BOOT_PARAMETERS;
use firesteel_testkit::{Command, tool};
use fs_err::{self as fs, File};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::images::{BUSYBOX, Subject};
use super::turns::{ANSWER, Lab, time_to_output};

pub const SIDE: &str = "firecracker";

pub fn install(binary: &Path, kernel: &Path, programs: &Path) -> Result<()> {
    let folder = programs.join(SIDE);
    fs::create_dir(&folder)?;
    fs::copy(binary, folder.join("firecracker"))?;
    fs::os::unix::fs::symlink("firesteel", programs.join("bin/firecracker"))?;
    fs::copy(kernel, folder.join("vmlinux"))?;

    let root = TempDir::new()?;
    fs::create_dir(root.path().join("dev"))?;
    fs::copy("/bin/busybox", root.path().join("echo"))?;
    fs::copy(programs.join("peer"), root.path().join("peer"))?;
    for name in ["sh", "dd", "ip"] {
        fs::hard_link(root.path().join("echo"), root.path().join(name))?;
    }
    // DAX cannot map data that is packed in with the inodes.
    let mkfs = tool("mkfs.erofs").args(["--all-root", "-Enoinline_data"]);
    mkfs.arg(folder.join("image")).arg(root.path()).run().succeeds();
    Ok(())
}

/// Its best case, whatever the image.
pub fn boot_smallest(lab: &Lab, _: Subject) -> Result<Duration> {
    boot(lab, BUSYBOX)
}

pub fn boot(lab: &Lab, subject: Subject) -> Result<Duration> {
    configure(lab, subject, &format!("init=/echo -- {ANSWER}"), json!([]))?;
    Ok(time_to_output(command(lab)?.args(["--no-api", "--config-file", "machine.json"]))?.0)
}

pub fn command(lab: &Lab) -> Result<Command> {
    Ok(lab.command(SIDE, program(lab))?.args(["--level", "Error"]))
}

pub fn program(lab: &Lab) -> &'static str {
    if lab.stands_in.load(Relaxed) { "bin/firecracker" } else { "firecracker/firecracker" }
}

/// Writes `machine.json`, with a device as large as the image. Nothing reads the rest of the image,
/// on either side.
pub fn configure(lab: &Lab, subject: Subject, init: &str, cards: Value) -> Result<()> {
    lab.reset(SIDE)?;
    let (programs, state) = (lab.programs().join(SIDE), lab.state(SIDE)?);
    fs::copy(programs.join("image"), state.join("image"))?;
    File::options().write(true).open(state.join("image"))?.set_len(subject.mib << 20)?;
    File::create(state.join("disk"))?.set_len(1 << 30)?;
    let root = "rootfstype=erofs rootflags=dax";
    let machine = json!({
        "machine-config": { "vcpu_count": 1, "mem_size_mib": 256 },
        "boot-source": {
            "kernel_image_path": programs.join("vmlinux"),
            "boot_args": format!("console=ttyS0 {BOOT_PARAMETERS} {root} {init}"),
        },
        "pmem": [{ "id": "image", "path_on_host": "image", "root_device": true, "read_only": true }],
        "drives": [{ "drive_id": "disk", "path_on_host": "disk", "is_root_device": false }],
        "vsock": { "guest_cid": 3, "uds_path": "vsock" },
        "network-interfaces": cards,
        "entropy": {},
    });
    Ok(fs::write(state.join("machine.json"), machine.to_string())?)
}
