//! Firecracker's API and jailer. With `FIRECRACKER=PATH`, the conformance test is of that binary.

mod conformance;
mod devices;
mod programs;
mod snapshots;

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ChildStdin;
use std::time::{Duration, Instant};
use std::{fs, thread};

use firesteel_testkit::{Image, Running, on_kvm_host, tool};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Starts what follows in a network of its own, with the TAP devices tap0, at 10.0.0.1, and tap1.
const WITH_TAPS: &str = r#"ip tuntap add tap0 mode tap && ip tuntap add tap1 mode tap &&
    ip address add 10.0.0.1/24 dev tap0 && ip link set tap0 up && exec "$@""#;

/// A folder with a link `firecracker`, our `kernel`, and the files of [`Image::OWN_GUEST`].
pub struct Yard(TempDir);

fn in_a_yard(body: impl FnOnce(&Yard)) {
    Image::OWN_GUEST.cached().unwrap();
    on_kvm_host(|| body(&Yard::new()));
}

#[track_caller]
fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        match attempt() {
            Some(found) => return found,
            None => assert!(Instant::now() < deadline, "it has not happened in time"),
        }
        thread::sleep(Duration::from_millis(20));
    }
}

impl Yard {
    fn new() -> Self {
        let (yard, guest) = (Self(TempDir::new().unwrap()), Image::OWN_GUEST.cached().unwrap());
        let links = ["initrd", "vmlinuz", "modules"].map(|name| (guest.join(name), name));
        let own = [
            (firesteel_testkit::binary(), "firecracker"),
            (firesteel_host::kernel::ensure().unwrap().path, "kernel"),
        ];
        for (target, name) in links.into_iter().chain(own) {
            std::os::unix::fs::symlink(target, yard.path(name)).unwrap();
        }
        fs::copy(guest.join("root.ext4"), yard.path("root.ext4")).unwrap();
        yard
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        tool("bash")
            .args(["-euo", "pipefail", "-c", script])
            .configure(|it| _ = it.current_dir(&self.0))
            .run()
            .succeeds()
    }

    /// `words` are a program and its flags, which make it listen at `socket`.
    fn start(&self, words: &[&str], socket: &str) -> Instance {
        let _ = fs::remove_file(self.path(socket));
        let command = tool("env").args(words).timeout(Duration::from_secs(900));
        let mut process = command.configure(|it| _ = it.current_dir(&self.0)).spawn();
        let api = eventually(|| UnixStream::connect(self.path(socket)).ok());
        api.set_read_timeout(Some(Duration::from_secs(180))).unwrap();
        Instance { console: process.take_stdin(), process, api: BufReader::new(api), lines: 0 }
    }

    fn launch(&self, program: &str, flags: &str, has_taps: bool) -> Instance {
        let taps = ["unshare", "-Urn", "sh", "-c", WITH_TAPS, "-"].into_iter().filter(|_| has_taps);
        self.start(
            &Vec::from_iter(
                taps.chain([program, "--api-sock", "api"]).chain(flags.split_whitespace()),
            ),
            "api",
        )
    }

    fn ours(&self) -> Instance {
        self.launch("./firecracker", "--log-path log --boot-timer", true)
    }
}

pub struct Instance {
    process: Running,
    console: ChildStdin,
    api: BufReader<UnixStream>,
    lines: u32,
}

fn boot_source(initrd: Option<&str>) -> Value {
    let parameters = format!(
        "console=ttyS0 reboot=k panic=-1 init=/init {}",
        firesteel_host::kernel::BOOT_PARAMETERS
    );
    json!({ "kernel_image_path": "kernel", "initrd_path": initrd, "boot_args": parameters })
}

impl Instance {
    /// Gives the status, the headers and the body.
    #[track_caller]
    fn request(&mut self, request: &str, body: &str) -> (u16, String, String) {
        let message = format!("{request} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        self.api.get_mut().write_all(message.as_bytes()).unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert!(self.api.read_line(&mut head).unwrap() > 0, "{request} has no answer");
        }
        let length =
            head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        let body = std::io::read_to_string(self.api.by_ref().take(length.unwrap_or(0))).unwrap();
        (head[9..12].parse().unwrap(), head, body)
    }

    #[track_caller]
    fn ok(&mut self, request: &str, body: Value) {
        let (status, _, answer) = self.request(request, &body.to_string());
        assert_eq!(status, 204, "{request}: {answer}");
    }

    #[track_caller]
    fn get(&mut self, path: &str) -> Value {
        serde_json::from_str(&self.request(&format!("GET {path}"), "").2).unwrap()
    }

    fn root(&mut self) {
        self.ok(
            "PUT /drives/root",
            json!({ "drive_id": "root", "path_on_host": "root.ext4", "is_root_device": true }),
        );
    }

    #[track_caller]
    fn boot(&mut self, source: Value) {
        self.ok("PUT /boot-source", source);
        self.ok("PUT /actions", json!({ "action_type": "InstanceStart" }));
        self.process.wait_for("up\r\n");
    }

    /// Runs a line in the guest, where it must succeed. Gives its words.
    #[track_caller]
    fn sh(&mut self, line: &str) -> String {
        self.lines += 1;
        let (start, end) = (format!("start {}\r\n", self.lines), format!(" done {}.", self.lines));
        writeln!(self.console, "{0} echo start {0}; {1}", self.lines, line.replace('\n', " "))
            .unwrap();
        let printed = self.process.wait_for(&end);
        let output = printed.rsplit_once(&start).unwrap().1.rsplit_once(&end).unwrap().0;
        let output = output.strip_suffix("=0").unwrap_or_else(|| panic!("{line}: {output}"));
        Vec::from_iter(output.split_whitespace()).join(" ")
    }
}
