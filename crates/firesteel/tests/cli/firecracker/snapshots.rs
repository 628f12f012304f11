//! Full and diff snapshots, with each back end.

#![allow(unsafe_code, reason = "a handler of page faults makes an ioctl")]

use std::collections::VecDeque;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::{fs, thread};

use firesteel_proto::channel::Carrier;
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::{Value, json};

use super::devices::{add_network, set_network_up, use_vsock};
use super::{Instance, Yard, boot_source, eventually, in_a_yard};

const UFFDIO_COPY: libc::c_ulong = 0xc028_aa03;
const PAGE_FAULT: u8 = 0x12;

/// Serves one machine's faults from the file `memory`.
fn handle_faults(yard: &Yard) {
    let (listener, memory) = (
        UnixListener::bind(yard.path("handler")).unwrap(),
        fs::File::open(yard.path("memory")).unwrap(),
    );
    thread::spawn(move || {
        let ((socket, _), mut text, mut handles) =
            (listener.accept().unwrap(), [0; 999], VecDeque::new());
        let length = Carrier(&socket, &mut handles).read(&mut text).unwrap();
        let regions: Value = serde_json::from_slice(&text[..length]).unwrap();
        let [base, offset] =
            ["base_host_virt_addr", "offset"].map(|name| regions[0][name].as_u64().unwrap());
        let (mut faults, mut event, mut page) =
            (handles.pop_front().unwrap().into_file(), [0; 32], [0; 4096]);
        while poll(&mut [PollFd::new(&faults, PollFlags::IN)], None).is_ok() {
            if faults.read(&mut event).is_ok() && event[0] == PAGE_FAULT {
                let address = u64::from_ne_bytes(event[16..24].try_into().unwrap()) & !4095;
                memory.read_exact_at(&mut page, address - base + offset).unwrap();
                // SAFETY: the array is a `uffdio_copy`, and the page outlives the call.
                unsafe {
                    libc::ioctl(
                        faults.as_raw_fd(),
                        UFFDIO_COPY,
                        &mut [address, page.as_ptr() as u64, 4096, 0, 0],
                    )
                };
            }
        }
    });
}

fn save(vm: &mut Instance, kind: &str, memory: &str) {
    vm.ok("PATCH /vm", json!({ "state": "Paused" }));
    vm.ok(
        "PUT /snapshot/create",
        json!({ "snapshot_type": kind, "snapshot_path": "state", "mem_file_path": memory }),
    );
}

fn load(yard: &Yard, old: Instance, kind: &str, path: &str) -> Instance {
    drop(old);
    yard.sh("rm vsock");
    let mut vm = yard.ours();
    let backend = json!({ "backend_type": kind, "backend_path": path });
    vm.ok("PUT /snapshot/load", json!({ "snapshot_path": "state", "mem_backend": backend, "resume_vm": true, "track_dirty_pages": true }));
    vm
}

#[test]
fn a_guest_goes_on_from_each_kind_of_snapshot() {
    in_a_yard(|yard| {
        let mut vm = yard.ours();
        vm.ok(
            "PUT /machine-config",
            json!({ "vcpu_count": 1, "mem_size_mib": 128, "track_dirty_pages": true }),
        );
        vm.ok("PUT /hotplug/memory", json!({ "total_size_mib": 128 }));
        add_network(&mut vm, "V1");
        vm.boot(boot_source(Some("initrd")));
        set_network_up(&mut vm);
        vm.ok("PATCH /hotplug/memory", json!({ "requested_size_mib": 16 }));
        eventually(|| (vm.get("/hotplug/memory")["plugged_size_mib"] == 16).then_some(()));
        let change = "seq $((n += 1)) 99999 >/tmp/$n; md5sum /tmp/[0-9] >/tmp/sums; echo $n";
        assert_eq!(vm.sh(change), "1");
        yard.sh("head -c 256m <(yes) >memory");
        save(&mut vm, "Full", "memory");
        let room = |name| yard.path(name).metadata().unwrap().blocks() >> 11;
        assert!(room("memory") < 80, "{} MiB", room("memory"));

        // A diff is merged as Firecracker's tools do it: all that is no hole goes onto the base.
        vm.ok("PATCH /vm", json!({ "state": "Resumed" }));
        assert_eq!(vm.sh(change), "2");
        save(&mut vm, "Diff", "diff");
        assert!(room("diff") < room("memory") / 4, "{} MiB", room("diff"));
        let (diff, base) = (
            fs::File::open(yard.path("diff")).unwrap(),
            fs::File::options().write(true).open(yard.path("memory")).unwrap(),
        );
        for run in firesteel_layers::file::data_runs(&diff, 256 << 20).unwrap() {
            let mut bytes = vec![0; (run.end - run.start) as usize];
            diff.read_exact_at(&mut bytes, run.start)
                .and_then(|()| base.write_all_at(&bytes, run.start))
                .unwrap();
        }

        let check = format!("md5sum -sc /tmp/sums && {change}");
        let mut vm = load(yard, vm, "File", "memory");
        assert_eq!(vm.sh(&check), "3");
        vm.ok("PUT /mmds", json!({ "a": "anew" }));
        assert_eq!(
            vm.sh(
                "ask 'GET /a'; ip neigh flush all >/dev/null; ping -c 1 -W 60 10.0.0.1 >/dev/null"
            ),
            "200 anew"
        );
        use_vsock(yard, &mut vm);
        for (kind, number) in [("Diff", "4"), ("Full", "5")] {
            save(&mut vm, kind, "memory");
            vm = load(yard, vm, "File", "memory");
            assert_eq!(vm.sh(&check), number);
        }
        assert_eq!(vm.get("/hotplug/memory")["plugged_size_mib"], 16);

        if fs::File::open("/dev/userfaultfd").is_err() {
            return eprintln!("The Uffd back end is skipped: /dev/userfaultfd cannot be used");
        }
        handle_faults(yard);
        assert_eq!(load(yard, vm, "Uffd", "handler").sh(&check), "5");
    });
}
