//! The flags, the jailer, and another maker's client.

use std::fs;

use firesteel_testkit::tool;
use serde_json::json;

use super::{Yard, boot_source, eventually, in_a_yard};

const CLIENT: &str = r#"
import os, subprocess, sys, time, types

# The package's own start would make folders of the system.
sys.modules["firecracker"] = package = types.ModuleType("firecracker")
package.__path__ = [os.path.join(path, "firecracker") for path in sys.path if path.endswith("site-packages")]
from firecracker.api import Api

def start(socket):
    process = subprocess.Popen(["./firecracker", "--api-sock", socket, "--level", "Off"], stdin=-1, stdout=-1)
    while not os.path.exists(socket):
        time.sleep(0.05)
    return process, Api(socket)

def ask(process, line, answer):
    process.stdin.write(line)
    process.stdin.flush()
    assert any(answer in heard for heard in process.stdout)

process, api = start("first")
api.machine_config.put(vcpu_count=1, mem_size_mib=96)
api.boot.put(kernel_image_path="kernel", boot_args=sys.argv[1])
api.drive.put(drive_id="root", path_on_host="root.ext4", is_root_device=True, is_read_only=True)
api.actions.put(action_type="InstanceStart")
ask(process, b"", b"up")
ask(process, b"1 kept=42\n", b"done 1.")
api.vm.patch(state="Paused")
api.create_snapshot.put(snapshot_path="state", mem_file_path="memory")
process.kill()
process, api = start("second")
api.load_snapshot.put(snapshot_path="state", mem_backend={"backend_type": "File", "backend_path": "memory"}, resume_vm=True)
ask(process, b"2 echo is $kept\n", b"is 42")
print(api.describe.get().json()["state"])
process.kill()
"#;

fn the_python_client_boots_saves_and_restores(yard: &Yard) {
    let python =
        tool(firesteel_host::cache().unwrap().join("python/bin/python")).args(["-c", CLIENT]);
    let python = python
        .arg(boot_source(None)["boot_args"].as_str().unwrap())
        .configure(|it| _ = it.current_dir(yard.path("")));
    assert_eq!(python.timeout(std::time::Duration::from_secs(600)).run().succeeds(), "Running\n");
}

fn a_configuration_file_boots_without_the_api(yard: &Yard) {
    let mut source = boot_source(Some("initrd"));
    source["boot_args"] = format!(
        "{} rdinit=/bin/sh -- -c \"echo said; poweroff -f\"",
        source["boot_args"].as_str().unwrap()
    )
    .into();
    fs::write(
        yard.path("machine.json"),
        format!("\u{feff}{:#}", json!({ "boot-source": source, "drives": [] }))
            .replace('\n', "\r\n"),
    )
    .unwrap();
    assert!(yard.sh("./firecracker --no-api --config-file machine.json").contains("said"));
}

fn the_console_goes_to_a_file_within_its_limit(yard: &Yard) {
    let mut vm = yard.ours();
    vm.ok("PUT /serial", json!({ "serial_out_path": "console", "rate_limiter": { "size": 99, "refill_time": 99_000_000 } }));
    vm.ok(
        "PUT /boot-source",
        json!({ "kernel_image_path": "kernel", "boot_args": "console=ttyS0 panic=-1" }),
    );
    vm.ok("PUT /actions", json!({ "action_type": "InstanceStart" }));
    assert_eq!(vm.process.finish().succeeds(), "");
    let printed = fs::read_to_string(yard.path("console")).unwrap();
    assert!(printed.contains("Linux version") && printed.len() == 100, "{printed}");
}

fn the_jailer_lays_out_its_root_and_the_vmm_is_jailed_within(yard: &Yard) {
    let (id, root) = (
        format!("test-{}", std::process::id()),
        format!("jails/firecracker/test-{}/root", std::process::id()),
    );
    yard.sh(&format!("ln -s firecracker jailer; mkdir -p {root}; cp kernel initrd {root}"));
    let flags = format!(
        "./jailer --id {id} --exec-file firecracker --uid 123 --gid 100 --chroot-base-dir jails --cgroup-version 2 --parent-cgroup {id}
         --cgroup pids.max=77 --resource-limit no-file=999 -- --log-path log"
    );
    let mut vm = yard.start(
        &Vec::from_iter(flags.split_whitespace()),
        &format!("{root}/run/firecracker.socket"),
    );
    vm.boot(boot_source(Some("initrd")));
    vm.ok("PATCH /vm", json!({ "state": "Paused" }));
    vm.ok("PUT /snapshot/create", json!({ "snapshot_path": "/state", "mem_file_path": "/memory" }));
    assert_eq!(vm.get("/")["id"], *id);
    let facts = yard.sh(&format!(
        "cd {root}; pid=$(cat firecracker.pid); vmm=$(cat /proc/$pid/task/$pid/children | xargs)
        stat -c '%u:%g %a' . dev/kvm dev/net/tun; test -s state; ls /proc/$pid/root/dev/net
        awk '/open files/ {{ print $4 }}' /proc/$pid/limits; cat /sys/fs/cgroup/$(sed -n s/^0:://p /proc/$vmm/cgroup)/pids.max
        ls -l /proc/$pid/fd /proc/$vmm/fd | grep -c '> /proc$' || true; ls -A /proc/$vmm/root | wc -l; grep Seccomp: /proc/$vmm/status"
    ));
    assert_eq!(
        Vec::from_iter(facts.split_whitespace()).join(" "),
        "123:100 700 123:100 600 123:100 600 tun 999 77 0 0 Seccomp: 2"
    );
    drop(vm);
    for group in [format!("/sys/fs/cgroup/{id}/{id}"), format!("/sys/fs/cgroup/{id}")] {
        eventually(|| fs::remove_dir(&group).ok());
    }

    let namespaces = yard.sh(&format!(
        "rm {root}/run/*; unshare -n sleep 600 >&- 2>&- & net=$!; until [ $(readlink /proc/$net/ns/net) != $(readlink /proc/self/ns/net) ]; do :; done
        ./jailer --id {id} --exec-file firecracker --uid 123 --gid 100 --chroot-base-dir jails --daemonize --new-pid-ns --netns /proc/$net/ns/net
        until [ -S {root}/run/firecracker.socket -a -s {root}/firecracker.pid ]; do sleep 0.1; done; pid=$(cat {root}/firecracker.pid)
        readlink /proc/$net/ns/net /proc/$pid/ns/net | uniq | wc -l; awk '/NSpid/ {{ print $3 }}' /proc/$pid/status; kill -9 $pid $net"
    ));
    assert_eq!(namespaces, "1\n1\n");
}

#[test]
fn tools_drive_it() {
    in_a_yard(|yard| {
        the_python_client_boots_saves_and_restores(yard);
        a_configuration_file_boots_without_the_api(yard);
        the_console_goes_to_a_file_within_its_limit(yard);
        match rustix::process::geteuid().is_root() {
            true => the_jailer_lays_out_its_root_and_the_vmm_is_jailed_within(yard),
            false => eprintln!("The jailer is skipped: it needs root"),
        }
    });
}

#[test]
fn flags_are_firecrackers() {
    let yard = Yard::new();
    let run = |flags: &str| {
        tool(firesteel_testkit::binary())
            .args(flags.split(' '))
            .configure(|it| _ = it.current_dir(yard.path("")))
            .run()
    };
    assert!(yard.sh("./firecracker --version").starts_with("Firecracker v1.17.0\n"));
    assert_eq!(run("jailer --version").succeeds(), "Jailer v1.17.0\n");
    // The start of a file of Firecracker 1.17 has its magic number.
    fs::write(
        yard.path("theirs"),
        [&[0][..], &0x0710_1984_8664_0000u64.to_le_bytes(), &[0; 99]].concat(),
    )
    .unwrap();
    for (flags, code, reason) in [
        ("--no-api", 153, "--config-file"),
        ("--id a_b", 153, "letters, digits and hyphens"),
        ("--enable-pci", 1, "does not implement --enable-pci"),
        ("--api-sock root.ext4", 1, "cannot listen on root.ext4"),
        ("--no-api --config-file root.ext4", 1, "root.ext4"),
        ("--describe-snapshot theirs", 1, "a snapshot state file of Firecracker's"),
    ] {
        assert!(run(&format!("firecracker {flags}")).exits(code).contains(reason), "{flags}");
    }
}
