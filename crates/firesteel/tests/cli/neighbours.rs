//! How much of the host one guest can take.

use std::fs;

use firesteel_testkit::{Firesteel, User, on_kvm_host};

use crate::vm::Vm;

#[test]
fn a_neighbour_answers_whatever_a_guest_does() {
    let neighbour = Vm::idle();
    let abuses = [
        "bomb() { bomb | bomb & }; bomb",
        "while :; do tail /dev/zero; done",
        "while :; do cat /dev/urandom >>/filler; sync; done",
        "yes >/dev/console & yes >/dev/kmsg & yes >&2 & yes",
    ];
    for abuse in abuses {
        let script = format!("echo begun; ({abuse}); while :; do :; done");
        let abuser = Vm::start(&["-m", "64m", "--disk", "32m", "-i"], &format!("read _; {script}"));
        let mut output = abuser.command(&["attach"]).spawn();
        std::io::Write::write_all(&mut output.take_stdin(), b"\n").unwrap();
        output.wait_for("begun");
        drop(output);
        for round in 0..10 {
            let script = format!("echo {round} >/note; sync; cat /note");
            assert_eq!(neighbour.sh(&script), format!("{round}\n"), "beside `{abuse}`");
        }
        assert!(abuser.inspect()["unique"].as_u64().unwrap() < 64 << 20);
        abuser.ok(&["rm", "-f"]);
    }
}

#[test]
fn a_vmms_cgroup_follows_the_size_of_its_vm_and_goes_with_it() {
    on_kvm_host(|| {
        let firesteel = Firesteel::private(User::Current);
        let vm = Vm::start_in(&firesteel, &[], "exec sleep 3600");
        let membership = fs::read_to_string(format!("/proc/{}/cgroup", vm.inspect()["vmm_pid"]));
        let cgroup =
            format!("/sys/fs/cgroup{}", membership.unwrap().split_once("0::").unwrap().1.trim());
        if !firesteel.run(["doctor"]).text().contains("memory.max") {
            return assert!(!cgroup.contains("/firesteel/"));
        }
        let limits = || {
            let read = |file| fs::read_to_string(format!("{cgroup}/{file}")).unwrap();
            ["memory.max", "cpu.weight", "cpu.max", "pids.max"].map(read).concat()
        };
        assert_eq!(limits(), format!("{}\n100\n200000 100000\n50\n", 672 << 20));
        vm.ok(&["update", "--cpus", "2", "-m", "512m"]);
        assert_eq!(limits(), format!("{}\n200\n300000 100000\n50\n", 1184 << 20));
        vm.ok(&["rm", "-f"]);
        assert!(!fs::exists(&cgroup).unwrap());
    });
}

#[test]
fn rate_limits_hold_until_they_are_lifted_and_pass_to_copies() {
    let vm = Vm::start(&[], "exec sleep 3600");
    let write = "for n in 1 2 3; do dd if=/dev/zero of=/file bs=1M count=1 oflag=direct; done";
    // Each would take many minutes within its limit.
    for (flag, limit, work) in [
        ("--disk-bps", "1k", write),
        ("--disk-iops", "1", "dd if=/dev/zero of=/file bs=4k count=600 oflag=direct"),
        ("--rng-bps", "1", "mknod /dev/hwrng c 10 183 && head -c 4096 /dev/hwrng >/dev/null"),
    ] {
        vm.ok(&["update", flag, limit]);
        let script = format!("({work} && echo done) & sleep 3; echo slept; wait");
        let mut running = vm.command(&["exec"]).args(["sh", "-c", &script]).spawn();
        running.wait_for("slept");
        vm.ok(&["update", flag, "0"]);
        assert_eq!(running.finish().succeeds(), "slept\ndone\n", "{flag}");
    }
    let limited = Vm::start(&["--disk-bps", "50m", "--disk-iops", "900"], "exec sleep 3600");
    let copy = limited.copies(&["fork", "--disk-iops", "0", &limited.name]).remove(0).inspect();
    assert_eq!([&copy["disk_bps"], &copy["disk_iops"], &copy["rng_bps"]], [50 << 20, 0, 0]);
}
