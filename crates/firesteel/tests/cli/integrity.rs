//! A busy guest with several vCPUs, saved and restored at random moments.

use std::time::Duration;
use std::{env, thread};

use firesteel_testkit::{Firesteel, Image, User};

use crate::vm::{Dice, Vm, fresh_name};

#[track_caller]
pub fn check(vm: &Vm) {
    let output = vm.command(&["exec"]).args(["/checksummer", "wait"]).run();
    assert!(output.text() == "ok\n", "{output:?}\n{}\n{}", vm.ok(&["logs"]), vm.inspect());
}

/// `ROUNDS=200` makes it the full test.
#[test]
fn a_checksumming_guest_never_sees_a_mismatch() {
    let rounds = env::var("ROUNDS").map_or(16, |text| text.parse().unwrap());
    let firesteel = Firesteel::shared(User::Ordinary);
    let mut vm = Vm { firesteel, name: fresh_name() };
    firesteel
        .run(["run", "-d", "--cpus", "3", "--name", &vm.name, firesteel.load(Image::CHECKSUMMER)])
        .succeeds();
    vm.wait_for_log("up");
    let (mut dice, mut snapshots) = (Dice(1), vec![vm.snapshot()]);
    for _ in 0..rounds {
        thread::sleep(Duration::from_millis(dice.below(100) as u64));
        let (action, saved) = (dice.below(8), snapshots[dice.below(snapshots.len())].clone());
        match action {
            0 | 1 => snapshots.push(vm.snapshot()),
            2 => check(&vm.fork()),
            3 | 4 => vm = vm.fork(),
            5 => {
                snapshots.push(vm.command(&["rollback"]).arg(saved).run().succeeds().trim().into())
            }
            6 => check(&vm.copies(&["restore", &saved])[0]),
            _ => drop(vm.ok(&["sleep"])),
        }
        check(&vm);
        if snapshots.len() > 4 {
            firesteel.run(["snapshot", "rm", &snapshots.remove(dice.below(4))]).succeeds();
        }
    }
    firesteel.command(["snapshot", "rm"]).args(snapshots).run().succeeds();
}
