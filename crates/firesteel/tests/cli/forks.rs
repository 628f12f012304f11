//! Snapshots, restores, forks, rollbacks and sleep.

use std::collections::BTreeSet;
use std::time::SystemTime;

use firesteel_testkit::{Firesteel, User};
use serde_json::Value;

use crate::run::listed;
use crate::vm::{Vm, fresh_name};

/// A process that remembers a number in its own memory, with a file open.
const REMEMBERS: &str = "mkfifo /ask /reply; exec 3>/open; echo up
    while :; do read -r step </ask; n=$((n + step)); echo $n >&3; echo $n >/reply; done";

fn remembering(flags: &[&str]) -> Vm<'static> {
    let vm = Vm::start(flags, REMEMBERS);
    vm.wait_for_log("up");
    vm
}

/// Adds to the remembered number and gives it, after checking it against the open file.
#[track_caller]
fn add(vm: &Vm, step: u32) -> u32 {
    let script = format!(
        "echo {step} >/ask; n=$(cat /reply); sync; echo 3 >/proc/sys/vm/drop_caches; test $n = $(tail -n1 /open) && echo $n"
    );
    vm.sh(&script).trim().parse().unwrap()
}

#[test]
fn copies_carry_on_and_go_their_own_ways() {
    for user in User::all() {
        let parent = Vm::start_in(Firesteel::shared(user), &["--cpus", "2"], REMEMBERS);
        parent.wait_for_log("up");
        add(&parent, 100);
        let name = fresh_name();
        let copies = parent.copies(&["fork", "--count", "3", "--name", &name, &parent.name]);
        assert_eq!(
            Vec::from_iter((1..).zip(&copies).map(|(step, copy)| add(copy, step))),
            [101, 102, 103]
        );
        assert_eq!(add(&parent, 0), 100);
        let last = copies[2].inspect();
        assert_eq!(
            (&last["name"], &last["origin"]),
            (&format!("{name}-3").into(), &parent.name.as_str().into())
        );
        drop(parent);
        copies[0].ok(&["restart", "-t", "0"]);
        assert_eq!(add(&copies[1], 0), 102);
    }
}

#[test]
fn forks_of_forks_work_past_the_depth_at_which_layers_are_merged() {
    let mut vm = remembering(&[]);
    for depth in 1..=30 {
        assert_eq!(add(&vm, 1), depth);
        vm = vm.fork();
    }
    assert_eq!(
        vm.sh("cat /open | xargs"),
        Vec::from_iter((1..=30).map(|n| n.to_string())).join(" ") + "\n"
    );
}

#[test]
fn every_snapshot_of_a_long_series_restores_without_the_others() {
    let vm = remembering(&[]);
    let snapshots = Vec::from_iter((0..28).map(|_| (add(&vm, 1), vm.snapshot())));
    let (kept, removed): (Vec<_>, Vec<_>) =
        snapshots.into_iter().partition(|(number, _)| number % 9 == 1);
    vm.firesteel
        .command(["snapshot", "rm"])
        .args(removed.iter().map(|(_, name)| name))
        .run()
        .succeeds();
    assert_eq!(add(&vm, 0), 28);
    for (number, name) in kept {
        let restored = vm.copies(&["restore", &name]).remove(0);
        vm.firesteel.run(["snapshot", "rm", &name]).succeeds();
        assert_eq!(add(&restored, 0), number);
    }
}

#[test]
fn a_snapshot_holds_only_what_has_changed() {
    let vm = Vm::idle();
    let size = |name: String| {
        let text = vm.firesteel.run(["snapshot", "inspect", &name]).succeeds();
        serde_json::from_str::<Value>(&text).unwrap()[0]["size"].as_u64().unwrap()
    };
    let first = size(vm.snapshot());
    vm.sh("dd if=/dev/urandom of=/dev/shm/data bs=1M count=20");
    let (second, third) = (size(vm.snapshot()), size(vm.snapshot()));
    assert!(
        (20 << 20..28 << 20).contains(&(second - first)) && third - second < 2 << 20,
        "{first} {second} {third}"
    );
}

#[test]
fn each_copy_has_its_own_identity() {
    let vm = Vm::start(&["--hostname", "a-rather-long-original-name"], "sleep 3600");
    let script = "head -c 16 /dev/urandom | xxd -p; cat /proc/sys/kernel/random/boot_id /etc/machine-id /etc/hostname
                  test $(hostname) = $(cat /etc/hostname) && grep -qx \"127.0.1.1.$(hostname)\" /etc/hosts &&
                  grep -q added /etc/hosts && unshare -Urmpf --mount-proc true";
    vm.sh("echo 10.1.1.1 added >>/etc/hosts");
    let (before, copies) = (vm.sh(script), vm.copies(&["fork", "-n", "3", &vm.name]));
    let grandchild = copies[0].fork();
    let all = Vec::from_iter(copies.iter().chain([&vm, &grandchild]).map(|vm| vm.sh(script)));
    assert_eq!(
        all.iter().flat_map(|text| text.lines()).collect::<BTreeSet<_>>().len(),
        20,
        "{all:?}"
    );
    assert!(all[3].lines().skip(1).eq(before.lines().skip(1)));
}

#[test]
fn a_running_program_sees_no_stale_randomness_or_time_and_can_tell_that_it_was_forked() {
    let script = "first=$(cat /etc/machine-id); echo up
                  while read -r id </etc/machine-id; [ $id = $first ]; do :; done
                  read -r uuid </proc/sys/kernel/random/uuid; echo $uuid $(date +%s) .";
    let vm = Vm::start(&[], script);
    vm.wait_for_log("up");
    let snapshot = vm.snapshot();
    vm.ok(&["pause"]);
    Vm::start(&[], "sleep 3").ok(&["wait"]);
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, mut seen) = (now(), BTreeSet::new());
    for copy in vm.copies(&["fork", "-n", "4", &snapshot]) {
        let log = copy.ok(&["logs", "-f"]);
        let [uuid, time, _] = Vec::from_iter(log.split(' '))[..] else { panic!("{log}") };
        assert!(
            seen.insert(uuid.to_owned())
                && (before - 1..=now() + 1).contains(&time.parse().unwrap()),
            "{log}"
        );
    }
}

#[test]
fn a_sleeping_process_wakes_in_the_copy() {
    let vm = Vm::start(&[], "echo up; while :; do sleep 1; echo tick; done");
    vm.wait_for_log("up");
    vm.fork().wait_for_log("tick\ntick\n");
}

#[test]
fn a_sleeping_vm_has_no_process_and_loses_no_output() {
    let vm = Vm::start(&[], "i=0; while :; do echo $((i += 1)); usleep 2000; done");
    let identity = vm.sh("hostname; cat /etc/machine-id /proc/sys/kernel/random/boot_id");
    let waiter = vm.command(&["wait"]).spawn();
    for _ in 0..3 {
        vm.ok(&["sleep"]);
        let details = vm.inspect();
        assert_eq!((&details["status"], &details["vmm_pid"]), (&"asleep".into(), &Value::Null));
        assert!(vm.command(&["rm"]).run().exits(1).contains("is asleep"));
        let callers = [(); 3].map(|()| {
            vm.command(&["exec"])
                .args(["sh", "-c", "hostname; cat /etc/machine-id /proc/sys/kernel/random/boot_id"])
                .spawn()
        });
        callers.into_iter().for_each(|caller| assert_eq!(caller.finish().succeeds(), identity));
    }
    vm.ok(&["sleep"]);
    vm.ok(&["wake"]);
    vm.sh("echo unsynced >/note");
    vm.ok(&["sleep"]);
    vm.ok(&["stop"]);
    assert_eq!(waiter.finish().succeeds(), "143\n");
    assert!(vm.ok(&["logs"]).lines().zip(1..).all(|(line, number)| line == number.to_string()));
    vm.ok(&["start"]);
    assert_eq!(vm.sh("cat /note"), "unsynced\n");
}

#[test]
fn a_rollback_can_be_undone() {
    let vm = remembering(&[]);
    add(&vm, 1);
    let (snapshot, hostname) = (vm.snapshot(), vm.sh("hostname"));
    add(&vm, 10);
    let undo = vm.command(&["rollback"]).arg(&snapshot).run().succeeds();
    assert_eq!((add(&vm, 100), vm.sh("hostname")), (101, hostname));
    vm.command(&["rollback"]).arg(undo.trim()).run().succeeds();
    assert_eq!(add(&vm, 0), 11);
    vm.ok(&["kill"]);
    vm.command(&["rollback"]).arg(&snapshot).run().succeeds();
    assert_eq!(add(&vm, 0), 1);
}

#[test]
fn the_disk_alone_can_be_saved_and_started() {
    let vm = Vm::start(&[], "echo start >>/starts; sync; echo up; sleep 3600");
    vm.wait_for_log("up");
    let with_memory = vm.snapshot();
    vm.ok(&["kill"]);
    let disk_only = vm.snapshot();
    vm.ok(&["start"]);
    vm.sh("echo later >>/starts; sync");
    for words in [&["restore", &disk_only][..], &["restore", "--cold", &with_memory]] {
        let copy = vm.copies(words).remove(0);
        copy.wait_for_log("up");
        assert_eq!(copy.sh("cat /starts"), "start\nstart\n");
    }
}

#[test]
fn a_fork_that_fails_leaves_no_copy() {
    let (vm, name) = (Vm::idle(), fresh_name());
    let _in_the_way = vm.copies(&["fork", "--name", &format!("{name}-3"), &vm.name]);
    assert!(vm.command(&["fork", "-n", "4", "--name", &name]).run().exits(1).contains("exists"));
    assert!(
        [1, 2, 4].iter().all(|number| listed(vm.firesteel, &format!("{name}-{number}")).is_none())
    );
    let snapshot = vm.snapshot();
    assert!(vm.command(&["snapshot", "create"]).arg(&snapshot).run().exits(1).contains("exists"));
    assert!(
        vm.firesteel.run(["restore", "absent"]).exits(1).contains("there is no snapshot absent")
    );
}
