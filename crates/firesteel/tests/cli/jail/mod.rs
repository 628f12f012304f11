//! What a VMM cannot do, shown by a probe in its jail, and how real VMMs are confined.

mod probe;

use std::fs::{self, File};
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use firesteel_proto::channel::Handle;
use firesteel_testkit::{Firesteel, User, on_kvm_host};
use serde_json::Value;

use self::probe::{Deed, Walls, attempt};
use crate::emulated::Home;
use crate::vm::Vm;

/// Each deed fails in the jail and leaves no trace, and then succeeds without it.
fn try_every_deed() {
    let folder = tempfile::tempdir().unwrap();
    let secret = folder.path().join("secret");
    let mut victim = Command::new("sleep").arg("600").spawn().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let [allowed, other] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    listener.set_nonblocking(true).and_then(|()| other.set_nonblocking(true)).unwrap();
    let elsewhere = other.local_addr().unwrap();
    let aimed = || {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(allowed.local_addr().unwrap()).unwrap();
        Handle::new(socket)
    };
    let opened = || Handle::new(File::open(&secret).unwrap());

    for walls in [Walls::All, Walls::BehindSeccomp, Walls::None] {
        let free = walls == Walls::None;
        for deed in [
            &(|| Deed::Read(secret.clone())) as &dyn Fn() -> Deed,
            &|| Deed::Chmod(secret.clone()),
            &|| Deed::ChmodOpen(opened()),
            &|| Deed::Reopen(opened()),
            &|| Deed::Connect(listener.local_addr().unwrap()),
            &|| Deed::Reconnect(aimed(), elsewhere),
            &|| Deed::SendTo(aimed(), elsewhere),
            &|| Deed::SendMessageTo(aimed(), elsewhere),
            &|| Deed::Execute("/bin/true".into()),
            &|| Deed::Kill(victim.id()),
        ] {
            fs::write(&secret, "secret").unwrap();
            fs::set_permissions(&secret, PermissionsExt::from_mode(0o644)).unwrap();
            assert_eq!(attempt(deed(), walls), free, "{:?} within {walls:?}", deed());
            let traces = [
                fs::read(&secret).unwrap() != b"secret",
                secret.metadata().unwrap().mode() & 0o777 != 0o644,
                listener.accept().is_ok(),
                other.recv(&mut [0]).is_ok(),
            ];
            assert!(free || traces == [false; 4], "{:?} within {walls:?}", deed());
        }
        if !free {
            assert!(victim.try_wait().unwrap().is_none());
            // Unlike Rust's own descriptors, this one stays open across `execve`.
            let _inheritable = rustix::io::dup(&listener).unwrap();
            assert!(!attempt(Deed::Inherit, walls));
        }
    }
    assert_eq!(victim.wait().unwrap().code(), None);

    let share = folder.path().join("share");
    fs::create_dir(&share)
        .and_then(|()| std::os::unix::fs::symlink(&secret, share.join("link")))
        .unwrap();
    let from_share = |path: &Path, writes| {
        attempt(Deed::FromShare { folder: share.clone(), path: path.into(), writes }, Walls::All)
    };
    assert!(from_share("own".as_ref(), true) && from_share("own".as_ref(), false));
    let by_proc = Path::new("/proc/self/root").join(secret.strip_prefix("/").unwrap());
    for path in [&*secret, &by_proc, "../secret".as_ref(), "link".as_ref()] {
        assert!(!from_share(path, false), "{path:?}");
    }
    from_share("../new".as_ref(), true);
    assert!(!folder.path().join("new").exists());
}

#[test]
fn a_probe_reaches_nothing_from_the_jail_on_this_machine() {
    User::all().into_iter().for_each(|user| user.act(try_every_deed));
}

#[test]
fn a_probe_reaches_nothing_from_the_jail_where_vms_run() {
    on_kvm_host(|| User::all().into_iter().for_each(|user| user.act(try_every_deed)));
}

#[test]
fn a_descriptor_that_a_vmm_has_kept_cannot_alter_a_snapshot() {
    on_kvm_host(|| {
        let firesteel = Firesteel::private(User::Ordinary);
        let vm = Vm::start_in(&firesteel, &[], "exec sleep 3600");
        vm.sh("echo original >/note; sync");
        let folder = firesteel.home().join("state/vms").join(&vm.name);
        let record: Value =
            serde_json::from_slice(&fs::read(folder.join("vm.json")).unwrap()).unwrap();
        let top = record["layers"]["disk"].as_array().unwrap().last().unwrap().as_str().unwrap();
        let kept = File::options().write(true).open(folder.join(top)).unwrap();

        let snapshot = vm.snapshot();
        assert!(attempt(Deed::Scribble(Handle::new(kept), 4 << 20), Walls::All));
        assert_eq!(vm.copies(&["restore", "--cold", &snapshot])[0].sh("cat /note"), "original\n");
    });
}

#[test]
fn every_thread_of_a_vmm_is_confined_unless_the_jailer_is_off() {
    on_kvm_host(|| {
        for user in User::all() {
            let firesteel = Firesteel::private(user);
            let off = Vm::start_in(&firesteel, &["--jailer", "off"], "exec sleep 3600");
            let (first, second) = (off.fork(), off.fork());
            let mut uids = Vec::new();
            for (vm, jailer) in [(&off, "off"), (&first, "on"), (&second, "on")] {
                vm.sh("true");
                let details = vm.inspect();
                assert_eq!(details["jailer"], jailer);
                let mut filters = Vec::new();
                for task in fs::read_dir(format!("/proc/{}/task", details["vmm_pid"])).unwrap() {
                    let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap();
                    let field = |name| status.split_once(name).unwrap().1.split_whitespace().next();
                    let field = |name| field(name).unwrap().to_owned();
                    if jailer == "on" {
                        assert_eq!(["NoNewPrivs:", "CapPrm:"].map(field), ["1", &"0".repeat(16)]);
                    }
                    if !field("Name:").starts_with("kvm-") {
                        filters.push(field("Seccomp_filters:").parse::<u32>().unwrap());
                    }
                    uids.push(field("Uid:"));
                }
                // The main thread comes first, and each other thread has a filter more.
                let more = u32::from(jailer == "on");
                assert!(filters.len() > 2 && filters[0] >= more, "{filters:?}");
                assert!(filters[1..].iter().all(|&count| count == filters[0] + more));
            }
            uids.dedup();
            assert_eq!(uids.len(), if uids[0] == "0" { 3 } else { 1 }, "{uids:?}");
        }
    });
}

#[test]
fn a_host_gets_the_layers_that_it_allows_or_a_refusal() {
    let no_namespaces = "sysctl.user.max_user_namespaces=0";
    let neither = &*format!("{no_namespaces} lsm=none");
    let for_root = [
        ("", "Landlock, empty root, own uid, user namespace", "FAIL"),
        (neither, "no capabilities, empty root, own uid, mount namespace", "FAIL"),
    ];
    let for_others = [
        ("", "Landlock, empty root, user namespace", "own uid"),
        ("lsm=none", "empty root", "Landlock"),
        (no_namespaces, "Landlock, memory.max, cpu.weight, cpu.max, pids.max", "namespace"),
        (neither, "neither Landlock nor user namespaces", "seccomp"),
    ];
    let is_root = Firesteel::shared(User::Ordinary).shell("id -u").run().succeeds() == "0\n";
    for &(parameters, has, lacks) in if is_root { &for_root[..] } else { &for_others } {
        let home = Home::new();
        let run = |words: &str| {
            let command = home.set(home.firesteel.command(words.split(' ')));
            command.env("FIRESTEEL_EMULATED_KERNEL_PARAMETERS", parameters).run()
        };
        let report = run("doctor").text();
        let jail = report.lines().find(|line| line.contains("  jail  ")).unwrap();
        assert!(jail.contains(has) && !jail.contains(lacks), "with {parameters:?}: {jail}");
        if jail.starts_with("FAIL") {
            assert!(run("run --rm box true").exits(125).contains(has));
            run("run --rm --jailer off box true").succeeds();
        } else {
            run("run --rm box true").succeeds();
        }
    }
}
