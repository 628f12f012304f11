//! Changing a VM's memory and vCPUs, and the host getting memory back.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::machine::sh;
use crate::vm::Vm;

fn mib(bytes: &Value) -> u64 {
    bytes.as_u64().unwrap() >> 20
}

#[track_caller]
fn total_mib(vm: &Vm) -> u64 {
    vm.sh("awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo").trim().parse().unwrap()
}

/// Counts the vCPUs by running a process on each.
#[track_caller]
fn cpus(vm: &Vm) -> usize {
    let script = "for cpu in $(seq 0 $(($(nproc) - 1))); do taskset -c $cpu cut -d' ' -f39 /proc/self/stat; done";
    let seen = vm.sh(script);
    assert!(seen.lines().zip(0..).all(|(line, cpu)| line == cpu.to_string()), "{seen}");
    seen.lines().count()
}

/// Fills `/dev/shm/data` with `mib` MiB of copies of one random MiB.
#[track_caller]
fn fill(vm: &Vm, mib: u32) {
    vm.sh(&format!(
        "head -c 1m /dev/urandom >/seed; for i in $(seq {mib}); do echo /seed; done >/list
         xargs cat </list >/dev/shm/data"
    ));
}

#[track_caller]
fn check(vm: &Vm) {
    vm.sh("test \"$(xargs cat </list | cksum)\" = \"$(cksum </dev/shm/data)\"");
}

#[track_caller]
fn refused(vm: &Vm, words: &[&str], reason: &str) {
    let output = vm.command(words).run();
    assert!(output.exits(1).contains(reason), "{}", output.exits(1));
}

fn host_mib(vm: &Vm) -> u64 {
    mib(&vm.inspect()["host_memory"])
}

#[test]
fn added_memory_is_usable_and_survives_fork_sleep_and_restart() {
    let vm = Vm::start(&["-m", "64m"], "exec sleep 3600");
    let booted = total_mib(&vm);
    vm.ok(&["update", "--memory", "320m", "--cpus", "3"]);
    fill(&vm, 100);
    let copy = vm.fork();
    vm.ok(&["sleep"]);
    for vm in [&vm, &copy] {
        assert_eq!((total_mib(vm), cpus(vm)), (booted + 256, 3));
        check(vm);
    }
    copy.ok(&["restart", "-t", "0"]);
    assert!(total_mib(&copy).abs_diff(booted + 256) < 8 && cpus(&copy) == 3);
    assert_eq!(mib(&copy.inspect()["memory"]), 320);
}

#[test]
fn a_vm_shrinks_keeps_its_data_and_grows_again() {
    let vm = Vm::start(&["-m", "128m"], "exec sleep 3600");
    let booted = total_mib(&vm);
    vm.ok(&["update", "--memory", "384m", "--cpus", "2"]);
    fill(&vm, 30);
    let large = vm.snapshot();
    vm.ok(&["update", "--memory", "100m", "--cpus", "1"]);
    let copy = vm.fork();
    for vm in [&vm, &copy] {
        assert_eq!((total_mib(vm), cpus(vm)), (booted - 28, 1));
        check(vm);
        vm.ok(&["update", "--memory", "200m", "--cpus", "2"]);
        assert_eq!((total_mib(vm), cpus(vm)), (booted + 72, 2));
    }
    fill(&copy, 60);
    check(&copy.fork());
    vm.command(&["rollback"]).arg(large).run().succeeds();
    assert_eq!((total_mib(&vm), mib(&vm.inspect()["memory"])), (booted + 256, 384));
    check(&vm);
}

#[test]
fn a_copy_is_larger_before_its_workload_runs() {
    let script = "echo up; while [ $(hostname) = original ]; do :; done
                  nproc
                  awk '/MemTotal/ { print ($2 > 2000000) \"done\" }' /proc/meminfo; sleep 3600";
    let vm = Vm::start(&["--hostname", "original", "--max-cpus", "6"], script);
    vm.wait_for_log("up");
    let snapshot = vm.snapshot();
    vm.ok(&["pause"]);
    for [verb, original] in [["restore", &snapshot], ["fork", &vm.name]] {
        let copy = vm.copies(&[verb, "--memory", "2g", "--cpus", "6", original]).remove(0);
        copy.wait_for_log("done");
        assert_eq!(copy.ok(&["logs"]), "6\n1done\n");
        assert_eq!(cpus(&copy), 6);
    }
    let output = vm.firesteel.run(["restore", "--cpus", "7", &snapshot]);
    assert!(output.exits(1).contains("room for 6 vCPUs"), "{}", output.exits(1));
}

#[test]
fn a_size_that_cannot_be_had_is_refused_and_changes_nothing() {
    let vm = Vm::idle();
    let booted = total_mib(&vm);
    fill(&vm, 64);
    refused(&vm, &["update", "--memory", "64m"], "the rest is in use");
    refused(&vm, &["update", "--memory", "1m"], "too little memory");
    refused(&vm, &["update", "--memory", "65g"], "room for 64.2 GiB");
    refused(&vm, &["update", "--balloon", "200m"], "leaves too little");
    refused(&vm, &["update", "--memory", "1g", "--cpus", "20"], "`--max-cpus`");
    refused(&vm, &["update", "--cpus", "0"], "1 to 32 vCPUs");
    vm.ok(&["pause"]);
    refused(&vm, &["update", "--cpus", "2"], "is paused");
    assert_eq!(vm.inspect()["guest_memory"], Value::Null);
    vm.ok(&["resume"]);
    assert_eq!((total_mib(&vm), cpus(&vm), mib(&vm.inspect()["memory"])), (booted, 1, 256));
    check(&vm);
    assert!(sh(&["--cpus", "4", "--max-cpus", "2"], "").exits(125).contains("not 2"));
}

#[test]
fn a_stopped_vm_takes_any_size_at_its_next_start() {
    let vm = Vm::idle();
    vm.ok(&["stop", "-t", "0"]);
    vm.ok(&["update", "--memory", "512m", "--cpus", "9", "--balloon", "256m"]);
    vm.ok(&["start"]);
    assert!((230..=272).contains(&total_mib(&vm)) && cpus(&vm) == 9);
}

#[test]
fn the_balloon_takes_the_guests_caches_and_the_limit_follows() {
    let vm = Vm::idle();
    vm.sh("dd if=/dev/urandom of=/file bs=1M count=160; sync");
    let before = vm.inspect();
    let booted = mib(&before["guest_memory"]["total"]);
    assert_eq!(booted, total_mib(&vm));
    assert!(mib(&before["guest_memory"]["caches"]) >= 160 && mib(&before["host_memory"]) >= 160);
    vm.ok(&["update", "--balloon", "180m"]);
    assert_eq!(mib(&vm.inspect()["guest_memory"]["total"]), booted - 180);
    assert!(host_mib(&vm) < 100);
    let greedy =
        "echo 1 >/proc/sys/vm/overcommit_memory; dd if=/dev/zero of=/dev/null bs=120M count=1";
    vm.exec(&[], greedy).exits(137);
    vm.sh("grep -q '^oom [1-9]' /sys/fs/cgroup/workload/memory.events.local");
    let copy = vm.fork();
    assert_eq!(total_mib(&copy), booted - 180);
    copy.ok(&["update", "--balloon", "0"]);
    copy.sh(greedy);
    assert!(copy.ok(&["stats"]).contains("GUEST USED"));
}

#[test]
fn freed_memory_goes_back_unasked_but_a_small_vm_has_no_balloon() {
    const BOUND: &str = "ls /sys/bus/virtio/drivers/virtio_balloon | grep -c virtio; true";
    let vm = Vm::start(&["-m", "512m"], "exec sleep 3600");
    assert_eq!(vm.sh(BOUND), "0\n");
    fill(&vm, 200);
    assert_eq!(vm.sh(BOUND), "1\n");
    assert!(host_mib(&vm) >= 200);
    vm.sh("rm /dev/shm/data");
    // Nothing announces that the host has the memory back.
    let deadline = Instant::now() + Duration::from_secs(120);
    while host_mib(&vm) > 64 {
        assert!(Instant::now() < deadline, "the VM still holds {} MiB", host_mib(&vm));
        thread::sleep(Duration::from_millis(500));
    }
}
