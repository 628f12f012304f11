//! The machine that a guest finds itself on, cold and restored.

use std::collections::BTreeSet;
use std::time::SystemTime;

use firesteel_testkit::{Firesteel, Image, Output, User};

/// Runs a shell script in a busybox VM that is started with `flags`.
pub fn sh(flags: &[&str], script: &str) -> Output {
    let firesteel = Firesteel::shared(User::Ordinary);
    let image = firesteel.load(Image::BUSYBOX);
    firesteel.command(["run", "--rm"]).args(flags).args([image, "sh", "-c", script]).run()
}

fn number(flags: &[&str], script: &str) -> u64 {
    sh(flags, script).succeeds().trim().parse().unwrap()
}

const MEMORY_MIB: &str = "awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo";

#[test]
fn the_default_is_one_vcpu_and_256_mib() {
    for flags in [&[][..], &["--cold"]] {
        assert_eq!(number(flags, "nproc"), 1);
        assert!((230..=272).contains(&number(flags, MEMORY_MIB)));
    }
}

#[test]
fn every_vcpu_runs_after_a_restore() {
    for count in [2, 32] {
        let script = "for cpu in $(seq 0 $(($(nproc) - 1))); do taskset -c $cpu cut -d' ' -f39 /proc/self/stat; done";
        let seen = sh(&["--cpus", &count.to_string()], script).succeeds();
        assert!(seen.lines().eq((0..count).map(|cpu| cpu.to_string())), "{seen}");
    }
}

#[test]
fn memory_works_from_64_mib_to_past_the_hole() {
    assert!((40..=80).contains(&number(&["-m", "64m"], MEMORY_MIB)));
    let script = format!(
        "grep -q '^100000000-.* System RAM' /proc/iomem && dd if=/dev/urandom of=/dev/shm/a bs=1M count=32 &&
         cp /dev/shm/a /b && sync && cmp /dev/shm/a /b && {MEMORY_MIB}"
    );
    assert!((5900..=6160).contains(&number(&["-m", "6g"], &script)));
}

#[test]
fn guests_cannot_nest() {
    assert_eq!(
        sh(&[], "grep -cwE 'vmx|svm' /proc/cpuinfo; grep -c kvm /proc/misc; true").succeeds(),
        "0\n0\n"
    );
}

#[test]
fn the_devices_are_there_with_room_for_32_more() {
    let script = "cd /sys/bus
                  for d in virtio/devices/*; do basename $(readlink $d/driver); done | sort | xargs
                  ls platform/drivers/vmgenid | grep -c VMGENCTR
                  grep -o 16550A /proc/tty/driver/serial
                  ls -d platform/devices/LNRO0005:* | wc -l";
    assert_eq!(
        sh(&[], script).succeeds(),
        "virtio_blk virtio_net virtio_pmem virtio_rng vmw_vsock_virtio_transport\n1\n16550A\n42\n"
    );
}

#[test]
fn writes_go_to_the_disk_and_not_to_ram() {
    let script = "dd if=/dev/urandom of=/seed bs=1M count=1 && yes /seed | head -n 160 >/list &&
        xargs cat </list >/big && sync && echo 3 >/proc/sys/vm/drop_caches &&
        [ \"$(md5sum </big)\" = \"$(xargs cat </list | md5sum)\" ] && stat -c %s /big";
    assert_eq!(sh(&["-m", "64m"], script).succeeds(), format!("{}\n", 160 << 20));
}

#[test]
fn the_disk_has_the_size_that_was_asked_for() {
    let output = sh(
        &["--disk", "32m"],
        "dd if=/dev/zero of=/fits bs=1M count=20 && dd if=/dev/zero of=/more bs=1M count=20",
    );
    assert!(output.exits(1).contains("No space left on device"), "{output:?}");
    assert!((15_000..16_384).contains(&number(&[], "df -m / | awk 'END { print $4 }'")));
}

#[test]
fn no_vm_sees_what_another_wrote() {
    for _ in 0..2 {
        sh(&[], "test ! -e /mark && test -e /bin/ls && touch /mark && rm /bin/ls && sync")
            .succeeds();
    }
}

#[test]
fn the_image_cannot_be_changed_through_its_device() {
    let sum = "md5sum </bin/busybox";
    let before = sh(&[], sum).succeeds();
    // The guest may or may not live through this.
    let _ = sh(
        &[],
        "mknod /image b $(tr : ' ' </sys/block/pmem0/dev) && dd if=/dev/zero of=/image bs=64k count=2 conv=fsync",
    );
    assert_eq!(sh(&[], sum).succeeds(), before);
}

#[test]
fn each_restore_has_its_own_randomness_and_identity() {
    let script = "head -c 16 /dev/urandom | xxd -p; cat /proc/sys/kernel/random/boot_id /etc/machine-id; hostname";
    let lines: Vec<String> = (0..4).map(|_| sh(&[], script).succeeds()).collect();
    assert_eq!(
        lines.iter().flat_map(|text| text.lines()).collect::<BTreeSet<_>>().len(),
        16,
        "{lines:?}"
    );
}

#[test]
fn a_restored_guest_has_the_right_time_and_its_timers_fire() {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    sh(&[], "sleep 3").succeeds();
    let before = now();
    let seen = number(&[], "date +%s");
    assert!((before - 1..=now() + 1).contains(&seen), "{seen} is not from {before} on");
}

#[test]
fn a_panic_is_one_clear_error_and_drops_the_primed_image() {
    let cached = || {
        let usage = Firesteel::shared(User::Ordinary).run(["df"]).succeeds();
        let line = usage.lines().find(|line| line.starts_with("cache")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    sh(&[], "true").succeeds();
    let before = cached();
    let output = sh(&[], "echo c >/proc/sysrq-trigger");
    assert!(
        output
            .exits(125)
            .ends_with("firesteel: the guest's kernel panicked: sysrq triggered crash\n"),
        "{output:?}"
    );
    assert!(cached() < before);
}

#[test]
fn a_guest_that_turns_itself_off_is_reported() {
    for (command, reason) in [("poweroff -f", "it powered off"), ("reboot -f", "it reset itself")] {
        let output = sh(&[], command);
        assert!(output.exits(125).contains(&format!("the guest stopped: {reason}")), "{output:?}");
    }
}
