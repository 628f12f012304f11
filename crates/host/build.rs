//! Builds the guest agent and packs it into the initramfs that this crate embeds.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    for input in ["../guest", "../proto", "../jail", "../share", "../tar", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let agent = fs::read(build_agent(&out)).expect("cannot read the guest agent");

    let mut archive = Vec::new();
    append(&mut archive, "dev", 0o040755, (0, 0), b"");
    append(&mut archive, "dev/console", 0o020600, (5, 1), b"");
    append(&mut archive, "init", 0o100755, (0, 0), &agent);
    append(&mut archive, "TRAILER!!!", 0, (0, 0), b"");
    let mut hasher = DefaultHasher::new();
    hasher.write(&archive);
    println!("cargo::rustc-env=FIRESTEEL_INITRAMFS_ID={:016x}", hasher.finish());
    fs::write(out.join("initramfs.cpio"), archive).expect("cannot write the initramfs");
}

/// The agent is the same whatever the outer build's profile, flags or linter.
fn build_agent(out: &Path) -> PathBuf {
    // OUT_DIR is <target>/<profile>/build/<package>/out. All profiles share one build of the agent.
    let folder = out.ancestors().nth(4).unwrap_or(out).join("agent");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--package", "firesteel-guest", "--profile", "guest", "--target", TARGET])
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .stdout(std::io::stderr())
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "the guest agent did not build");
    folder.join(TARGET).join("guest/firesteel-guest")
}

/// One entry in the "newc" format of the kernel's `early-userspace/buffer-format.rst`.
fn append(archive: &mut Vec<u8>, name: &str, mode: usize, device: (usize, usize), data: &[u8]) {
    let (inode, links, name_size) = (archive.len(), 1, name.len() + 1);
    archive.extend(b"070701");
    for field in [inode, mode, 0, 0, links, 0, data.len(), 0, 0, device.0, device.1, name_size, 0] {
        archive.extend(format!("{field:08x}").bytes());
    }
    for part in [format!("{name}\0").as_bytes(), data] {
        archive.extend(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
