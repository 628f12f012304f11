//! Long-lived VMs on a host where processes are killed, disks fill up and the power fails.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use firesteel_testkit::{Firesteel, Image, Signal, User, on_kvm_host};
use rustix::process::{Pid, kill_process};
use serde_json::Value;

use crate::emulated::Home;
use crate::start_faults::entries;
use crate::vm::{Dice, Vm};

/// The keepers or the VMMs that have a file of this home open.
fn processes(firesteel: &Firesteel, role: &str) -> BTreeSet<i32> {
    let ours = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let mut files = fs::read_dir(entry.path().join("fd"))
            .ok()?
            .flatten()
            .flat_map(|fd| fs::read_link(fd.path()));
        let plays = fs::read_to_string(entry.path().join("cmdline")).ok()?.contains(role);
        (plays && files.any(|path| path.starts_with(firesteel.home()))).then_some(pid)
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(ours).collect()
}

fn list(firesteel: &Firesteel) -> Vec<Value> {
    serde_json::from_str(&firesteel.run(["ps", "-a", "--json"]).succeeds()).unwrap()
}

/// Waits for the survivors of a kill to finish what they were doing. Then there must be a keeper
/// and a VMM for each live VM and no others, and no half-made folder.
fn settle(firesteel: &Firesteel) -> Vec<Value> {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        let vms = list(firesteel);
        let live =
            vms.iter().filter(|vm| vm["status"] == "running" || vm["status"] == "paused").count();
        let seen = (
            ["--as-keeper", "--as-vmm"].map(|role| processes(firesteel, role).len()),
            entries(firesteel, "tmp"),
        );
        if seen == ([live; 2], vec![]) && vms == list(firesteel) {
            return vms;
        }
        assert!(Instant::now() < deadline, "{live} VMs are live, but there are {seen:?}");
    }
}

#[test]
fn after_a_kill_at_any_step_the_next_command_shows_the_truth() {
    on_kvm_host(|| {
        let firesteel = Firesteel::private(User::Ordinary);
        let vm = Vm::start_in(&firesteel, &[], "exec sleep 3600");
        let (name, mut dice) = (&*vm.name, Dice(7));
        for round in 0..20 {
            vm.sh(&format!("echo {round} >/synced; sync"));
            let began = Instant::now();
            let (saved, taken) = (vm.snapshot(), began.elapsed());
            vm.sh("echo unsynced >>/other");
            let again = format!("{saved}-again");
            let actions = [
                &["fork", "-n", "2", name][..],
                &["snapshot", "create", name, &again],
                &["sleep", name],
                &["rollback", name, &saved],
                &["restart", "-t", "0", name],
            ];
            let client = firesteel.command(actions[round % actions.len()]).spawn();
            thread::sleep(taken * dice.below(150) as u32 / 100);
            let victims = match round % 3 {
                0 => BTreeSet::from([client.id() as i32]),
                1 => processes(&firesteel, "--as-keeper"),
                _ => processes(&firesteel, "--as-vmm"),
            };
            victims
                .into_iter()
                .for_each(|pid| _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL));
            drop(client.finish());

            let mut survivors = Vec::from_iter(
                settle(&firesteel).iter().map(|vm| vm["name"].as_str().unwrap().to_owned()),
            );
            for snapshot in firesteel.run(["snapshot", "ls", "-q"]).succeeds().lines() {
                survivors
                    .extend((snapshot != saved).then(|| {
                        firesteel.run(["restore", snapshot]).succeeds().trim().to_owned()
                    }));
                firesteel.run(["snapshot", "rm", snapshot]).succeeds();
            }
            for survivor in survivors {
                firesteel.run(["start", &survivor]).succeeds();
                assert_eq!(
                    firesteel.run(["exec", &survivor, "cat", "/synced"]).succeeds(),
                    format!("{round}\n")
                );
                if survivor != name {
                    firesteel.run(["rm", "-f", &survivor]).succeeds();
                }
            }
        }
        drop(vm);
        assert_eq!(settle(&firesteel), [] as [Value; 0]);
        assert_eq!(
            [entries(&firesteel, "vms"), entries(&firesteel, "snapshots")].concat(),
            [] as [PathBuf; 0]
        );
    });
}

#[test]
fn a_full_disk_fails_the_snapshot_and_leaves_the_vm_running() {
    on_kvm_host(|| {
        let firesteel = Firesteel::private(User::Current);
        let script = format!(
            "mkdir -p home/state; unshare -m $([ $UID = 0 ] || echo -r) bash -euc 'mount -t tmpfs -o size=100m small home/state
             trap \"firesteel rm -f vm\" EXIT
             firesteel run -d --name vm {} sleep 3600 >/dev/null
             firesteel exec vm sh -c \"dd if=/dev/urandom of=/dev/shm/data bs=1M count=80 status=none\"
             for attempt in \"snapshot create vm saved\" \"fork vm\" \"sleep vm\"; do
                 firesteel $attempt && exit 9
                 firesteel exec vm wc -c /dev/shm/data
             done
             firesteel snapshot ls -q; ls -A home/state/tmp
             mount -o remount,size=400m home/state
             firesteel snapshot create vm saved'",
            firesteel.load(Image::BUSYBOX)
        );
        let output = firesteel.shell(&script).run();
        assert_eq!(output.succeeds(), "83886080 /dev/shm/data\n".repeat(3) + "saved\nvm\n");
        assert_eq!(output.stderr.matches("No space left on device").count(), 3, "{output:?}");
    });
}

#[test]
fn a_damaged_snapshot_is_refused_with_the_reason() {
    on_kvm_host(|| {
        let firesteel = Firesteel::private(User::Ordinary);
        let vm = Vm::start_in(&firesteel, &[], "exec sleep 3600");
        vm.sh("echo kept >/note; sync");
        let snapshot = vm.snapshot();
        let folder = format!("home/state/snapshots/{snapshot}");
        firesteel.shell(&format!("cp -a {folder} whole")).run().succeeds();
        for (damage, reason, disk_is_whole) in [
            ("truncate -s -1 *.machine", "cut or damaged", true),
            ("echo other | tee *.machine", "not saved by firesteel", true),
            ("sed -i 's/\"agent\":[0-9]*/\"agent\":99/' snapshot.json", "another version", true),
            ("truncate -s -1 *.layer", "cut or damaged", false),
            ("rm *.layer", "No such file", false),
            ("sed -i 's/\"format\":1/\"format\":99/' snapshot.json", "a newer firesteel", false),
            ("truncate -s 20 snapshot.json", "snapshot.json", false),
        ] {
            firesteel
                .shell(&format!("rm -r {folder}; cp -a whole {folder}; cd {folder}; {damage}"))
                .run()
                .succeeds();
            let output = firesteel.run(["restore", &snapshot]);
            assert!(output.exits(1).contains(reason), "after {damage}: {output:?}");
            if disk_is_whole {
                assert_eq!(
                    vm.copies(&["restore", "--cold", &snapshot])[0].sh("cat /note"),
                    "kept\n"
                );
            }
            assert_eq!(list(&firesteel).len(), 1);
        }
        firesteel.run(["snapshot", "rm", &snapshot]).succeeds();
    });
}

#[test]
fn a_vm_can_be_removed_with_its_record_damaged_or_its_vmm_silent() {
    on_kvm_host(|| {
        let firesteel = Firesteel::private(User::Ordinary);
        let vm = Vm::start_in(&firesteel, &[], "exec sleep 3600");
        fs::write(firesteel.home().join("state/vms").join(&vm.name).join("vm.json"), "{").unwrap();
        assert!(firesteel.run(["ps"]).exits(1).contains(&format!("rm -f {}`", vm.name)));
        vm.ok(&["rm", "-f"]);

        let vm = Vm::start_in(&firesteel, &[], "exec sleep 3600");
        let vmm = vm.inspect()["vmm_pid"].as_i64().unwrap();
        vm.ok(&["pause"]);
        kill_process(Pid::from_raw(vmm as i32).unwrap(), Signal::STOP).unwrap();
        // The keeper waits for the VMM over one of these orders, or obeys the second first.
        let resume = vm.command(&["resume"]).spawn();
        vm.ok(&["inspect"]);
        vm.ok(&["rm", "-f"]);
        resume.finish().exits(1);
        assert_eq!(settle(&firesteel), [] as [Value; 0]);
    });
}

/// Killing the emulated host loses its page cache, as a power cut would.
#[test]
fn what_was_synced_or_reported_survives_a_power_cut() {
    let home = Home::new();
    let ok = |args: &[&str]| home.set(home.firesteel.command(args)).run().succeeds();
    let writer = "n=$(ls /records | wc -l); while :; do
                      seq $((n += 1)) 3000 >/next; sync /next; mv /next /records/$n; sync /records; echo acked $n; done";
    let verify = |vm: &str, count: usize| {
        let script =
            format!("for n in $(seq {count}); do seq $n 3000 | cmp - /records/$n || exit; done");
        ok(&["exec", vm, "sh", "-c", &script]);
    };
    ok(&["run", "-d", "--name", "vm", "-w", "/records", "box", "sleep", "3600"]);
    let mut acked = 0;
    for round in ["first", "second", "third"] {
        let mut load = home.set(home.firesteel.command(["exec", "vm", "sh", "-c", writer])).spawn();
        load.wait_for(&format!("acked {}\n", acked + 4));
        ok(&["snapshot", "create", "vm", round]);
        ok(&["fork", "--name", &format!("{round}-fork"), "vm"]);
        ok(&["exec", &format!("{round}-fork"), "sh", "-c", "echo own >/note; sync /note /"]);
        load.wait_for(&format!("acked {}\n", acked + 12));
        kill_process(home.processes()[1], Signal::KILL).unwrap();
        let last = load
            .finish()
            .text()
            .lines()
            .rev()
            .find_map(|line| line.strip_prefix("acked ")?.parse().ok());

        ok(&["start", "vm", &format!("{round}-fork")]);
        verify("vm", last.unwrap());
        assert_eq!(ok(&["exec", &format!("{round}-fork"), "cat", "/note"]), "own\n");
        let restored = ok(&["restore", round]);
        for copy in [restored.trim(), &format!("{round}-fork")] {
            verify(copy, acked + 4);
            ok(&["rm", "-f", copy]);
        }
        acked = last.unwrap();
    }
}
