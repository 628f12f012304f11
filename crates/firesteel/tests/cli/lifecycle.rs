//! Long-lived VMs: stopping, starting, pausing, logs and attaching.

use std::io::Write;

use firesteel_testkit::{Firesteel, Image, Signal, User};
use serde_json::Value;

use crate::run::listed;
use crate::vm::{Vm, fresh_name};

const COUNTS_STARTS: &str =
    "trap 'echo bye; exit 3' TERM; echo >>/starts; echo start $(wc -l </starts); sleep 3600 & wait";

#[test]
fn a_stopped_vm_keeps_its_disk_its_identity_and_its_log() {
    for user in User::all() {
        let vm = Vm::start_in(Firesteel::shared(user), &[], COUNTS_STARTS);
        vm.wait_for_log("start 1");
        let identity = vm.sh("echo unsynced >/note; rm /bin/ls; hostname; cat /etc/machine-id");
        vm.ok(&["stop"]);
        assert_eq!((vm.ok(&["wait"]), &vm.inspect()["status"]), ("3\n".into(), &"stopped".into()));
        assert!(vm.exec(&[], "true").exits(125).contains("is not running"));
        vm.ok(&["start"]);
        vm.wait_for_log("start 2");
        assert_eq!(
            vm.sh("hostname; cat /etc/machine-id /note; test ! -e /bin/ls"),
            identity + "unsynced\n"
        );
        vm.ok(&["restart"]);
        vm.wait_for_log("start 3");
        vm.ok(&["kill"]);
        assert_eq!(vm.ok(&["logs"]), "start 1\nbye\nstart 2\nbye\nstart 3\n");
        assert_eq!(vm.ok(&["wait"]), "137\n");
    }
}

#[test]
fn stop_sends_the_images_signal_then_kills() {
    const IMAGE: Image = Image {
        name: "stops-by-usr1",
        recipe: "busybox_layer; configure --config.stopsignal SIGUSR1",
    };
    let firesteel = Firesteel::shared(User::Ordinary);
    let script = "trap 'echo asked' USR1; echo up; while :; do sleep 3600 & wait; done";
    let vm = Vm::idle().copies(&["run", "-d", firesteel.load(IMAGE), "sh", "-c", script]).remove(0);
    vm.wait_for_log("up");
    vm.ok(&["stop", "-t", "3"]);
    assert_eq!((vm.ok(&["logs"]), vm.ok(&["wait"])), ("up\nasked\n".into(), "137\n".into()));
}

#[test]
fn kill_sends_any_signal() {
    let vm = Vm::start(&[], "trap 'exit 9' HUP; echo up; sleep 3600 & wait");
    vm.wait_for_log("up");
    vm.ok(&["kill", "-s", "HUP"]);
    assert_eq!(vm.ok(&["wait"]), "9\n");
    assert!(vm.command(&["kill"]).run().exits(1).contains("is not running"));
}

#[test]
fn a_created_vm_runs_only_when_it_is_started() {
    let firesteel = Firesteel::shared(User::Ordinary);
    let vm = Vm { firesteel, name: fresh_name() };
    let script = "cat; echo >>/runs; exit $(wc -l </runs)";
    firesteel
        .run([
            "create",
            "-i",
            "--name",
            &vm.name,
            firesteel.load(Image::BUSYBOX),
            "sh",
            "-c",
            script,
        ])
        .succeeds();
    assert_eq!(vm.inspect()["status"], "created");
    let waiter = vm.command(&["wait"]).spawn();
    for code in [1, 2] {
        let output = vm.command(&["start", "-i"]).input("typed").run();
        assert_eq!((output.exits(code), &*output.text()), ("", "typed"));
    }
    assert!(["1\n", "2\n"].contains(&&*waiter.finish().succeeds()));
}

#[test]
fn a_vm_that_is_to_be_removed_survives_a_restart_and_not_a_stop() {
    let vm = Vm::start(&["--rm"], COUNTS_STARTS);
    vm.wait_for_log("start 1");
    vm.ok(&["restart"]);
    vm.wait_for_log("start 2");
    vm.ok(&["stop"]);
    assert_eq!(listed(vm.firesteel, &vm.name), None);
}

#[test]
fn a_paused_vm_makes_no_progress() {
    let vm = Vm::start(&[], "i=0; while :; do echo $((i += 1)); sleep 0.05; done");
    vm.wait_for_log("2\n");
    vm.ok(&["pause"]);
    let before = vm.ok(&["logs"]);
    assert_eq!(vm.inspect()["status"], "paused");
    assert!(vm.exec(&[], "true").exits(125).contains("is paused"));
    let copy = vm.fork();
    copy.wait_for_log(&format!("{}\n", before.lines().count() + 5));
    assert_eq!(vm.ok(&["logs"]), before);
    vm.ok(&["resume"]);
    vm.wait_for_log(&format!("{before}{}\n", before.lines().count() + 1));
    vm.ok(&["pause"]);
    vm.ok(&["stop"]);
    assert_eq!(vm.ok(&["wait"]), "143\n");
}

#[test]
fn logs_keep_their_streams_apart_and_are_bounded() {
    let vm = Vm::start(
        &[],
        "echo first; dd if=/dev/zero bs=1M count=20 status=none; echo last; echo error >&2",
    );
    assert!(vm.ok(&["logs", "-f"]).ends_with("last\n"));
    let output = vm.command(&["logs"]).run();
    assert_eq!(output.exits(0), "error\n");
    assert!(
        output.stdout.ends_with(b"last\n") && (8 << 20..17 << 20).contains(&output.stdout.len())
    );
}

#[test]
fn clients_come_and_go_without_ending_stdin() {
    let vm = Vm::start(&["-i"], "while read -r line; do echo got $line; done");
    for word in ["one", "two"] {
        let mut client = vm.command(&["attach"]).spawn();
        writeln!(client.take_stdin(), "{word}").unwrap();
        client.wait_for(&format!("got {word}\n"));
    }
    let mut client = vm.command(&["attach"]).spawn();
    writeln!(client.take_stdin(), "three").unwrap();
    client.wait_for("got three\n");
    client.signal(Signal::TERM);
    client.finish().exits(143);
}

#[test]
fn a_stalled_client_holds_up_no_other() {
    let vm = Vm::start(
        &["-i"],
        "read -r _; dd if=/dev/zero bs=1M count=24 status=none; echo done; sleep 3600",
    );
    let stalled =
        vm.firesteel.shell(&format!("echo | firesteel attach {} | sleep 3600", vm.name)).spawn();
    vm.wait_for_log("done");
    assert_eq!(vm.sh("echo answered"), "answered\n");
    drop(stalled);
}

#[test]
fn labels_choose_what_is_listed_and_pruned() {
    let key = fresh_name();
    let label = |value| format!("{key}={value}");
    let (running, stopped, other) = (
        Vm::start(&["-l", &label("a")], "sleep 3600"),
        Vm::start(&["-l", &label("a")], "true"),
        Vm::start(&["-l", &label("b")], "true"),
    );
    let (firesteel, filter) = (running.firesteel, format!("label={}", label("a")));
    assert_eq!([stopped.ok(&["wait"]), other.ok(&["wait"])], ["0\n", "0\n"]);
    let count =
        |filter: &str| firesteel.run(["ps", "-aq", "--filter", filter]).succeeds().lines().count();
    assert_eq!([count(&format!("label={key}")), count(&filter)], [3, 2]);
    assert!(firesteel.run(["prune", "--filter", &filter]).exits(1).contains("nothing was removed"));
    assert_eq!(
        firesteel.run(["prune", "-f", "--filter", &filter]).succeeds(),
        format!("{}\n", stopped.name)
    );
    assert_eq!(running.fork().inspect()["labels"][&key], "a");
}

#[test]
fn stats_and_df_count_what_a_vm_uses() {
    let firesteel = Firesteel::private(User::Ordinary);
    let vm = Vm::start_in(
        &firesteel,
        &[],
        "dd if=/dev/urandom of=/data bs=1M count=24 status=none; sync; echo up; sleep 3600",
    );
    vm.wait_for_log("up");
    let json =
        |words: &[&str]| serde_json::from_str::<Value>(&firesteel.run(words).succeeds()).unwrap();
    let stats = &json(&["stats", "--json"])[0];
    for field in ["host_memory", "unique"] {
        assert!((24 << 20..80 << 20).contains(&stats[field].as_u64().unwrap()), "{stats}");
    }
    assert!(stats["cpu_seconds"].as_f64().unwrap() > 0.0);
    let counts = || {
        json(&["df", "--json"])
            .as_array()
            .unwrap()
            .iter()
            .map(|kind| kind["count"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(counts(), [1, 1, 0, 0, 2, 0]);
    firesteel.run(["prune", "--cache"]).succeeds();
    assert_eq!(counts(), [1, 1, 0, 0, 0, 0]);
    assert_eq!(vm.fork().sh("wc -c </data"), format!("{}\n", 24 << 20));
}
