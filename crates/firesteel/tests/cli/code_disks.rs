//! Code disks: packing them, and mounting them in new, restored and running VMs.

use firesteel_testkit::{Firesteel, Image, Output, User};
use tempfile::TempDir;

use crate::vm::{Vm, fresh_name};

/// A folder with the folders v1 and v2, and whatever a script adds.
struct Sources(TempDir);

impl Sources {
    fn new(script: &str) -> Self {
        let sources = Self(Firesteel::shared(User::Ordinary).scratch());
        sources.sh("for v in v1 v2; do mkdir $v; echo $v >$v/version; done").succeeds();
        sources.sh(script).succeeds();
        sources
    }

    fn sh(&self, script: &str) -> Output {
        let script = format!("set -e; PATH=$PATH:/sbin; cd {}; {script}", self.0.path().display());
        Firesteel::shared(User::Ordinary).shell(&script).run()
    }

    fn at(&self, flag: &str) -> String {
        format!("{}/{flag}", self.0.path().display())
    }

    fn start(&self, flags: &[&str], disks: &[&str]) -> Vm<'static> {
        let disks =
            Vec::from_iter(disks.iter().map(|disk| format!("--code-disk={}", self.at(disk))));
        let flags = flags.iter().copied().chain(disks.iter().map(|disk| &**disk));
        Vm::start(&Vec::from_iter(flags), "exec sleep 3600")
    }

    fn change(&self, vm: &Vm, verb: &str, disk: &str) -> Output {
        vm.command(&["disk", verb]).arg(self.at(disk)).run()
    }
}

fn detach(vm: &Vm, mount: &str) -> Output {
    vm.command(&["disk", "detach"]).arg(mount).run()
}

#[test]
fn a_pack_is_reproducible_and_leaves_out_what_is_ignored() {
    let sources = Sources::new(
        "mkdir -p v1/{deep/er,empty,logs,.git}; cd v1; seq 200000 >deep/er/big; : >nothing; touch .wh.kept
        echo secret | tee .env logs/{a,keep} .git/x >/dev/null; ln -s /etc/passwd link; mkfifo pipe
        install -m 700 version tool; printf '.env\\nlogs\\n!logs/keep\\n.git' >.dockerignore; cd ..
        (umask 077; cp -r v1 copy); touch -d 1999-01-01 copy/version",
    );
    let listing = sources.sh(
        "firesteel disk pack v1 -o one; firesteel disk pack copy -o copy/two; firesteel disk pack copy -o copy/two
        cmp one copy/two; fsck.erofs --extract=out one >&2; cmp {v1,out}/deep/er/big
        find out -mindepth 1 ! -type d -printf '%P %l\\n' -o -empty -printf '%P/\\n' | LC_ALL=C sort | xargs",
    );
    assert_eq!(
        listing.succeeds(),
        ".dockerignore .wh.kept deep/er/big empty/ link /etc/passwd logs/keep nothing tool version\n"
    );
    let vm = sources.start(&["-u", "7"], &["one:/one", "v2:/two"]);
    assert_eq!(
        vm.sh("cd /one; stat -c '%a %u' tool version deep; tail -n 1 deep/er/big"),
        "755 0\n644 0\n755 0\n200000\n"
    );
    assert_eq!(vm.sh("stat -c %Y /one/version /one/tool /two/version | uniq | wc -l"), "2\n");

    let failed =
        sources.sh("printf '\\377\\376a\\0' >v1/.firesteelignore; firesteel disk pack v1 -o one");
    assert!(failed.exits(1).contains(".firesteelignore: stream did not contain valid UTF-8"));
    sources.sh("cmp one copy/two").succeeds();
}

#[test]
fn images_of_other_makers_mount_and_bad_ones_leave_the_vm_as_it_was() {
    let sources = Sources::new(
        "mkfs.ext4 -q -b 1024 -d v1 ext4 4097k; seq 99999 >v2/long; mkfs.erofs -zlz4hc erofs v2; echo text >text; head -c 1M ext4 >cut
        cp ext4 damaged; dd if=/dev/zero of=damaged bs=1k seek=2 count=99 conv=notrunc; mkfifo pipe",
    );
    let vm = sources.start(&["--cold", "--read-only"], &["ext4:/a", "erofs:/b/c"]);
    for (verb, disk, reason) in [
        ("swap", "missing:/a", "No such file"),
        ("swap", "text:/a", "no ext4 or EROFS"),
        ("swap", "pipe:/a", "neither a file nor a folder"),
        ("swap", "cut:/a", "cut short"),
        ("swap", "damaged:/a", "does not take the disk as ext4"),
        ("swap", "v1:/new", "has no code disk"),
        ("attach", "v1:/a/", "has a code disk already"),
        ("attach", "v1:/a/b", "within the code disk"),
        ("attach", "v1:/bin/busybox", "no folder"),
    ] {
        let output = sources.change(&vm, verb, disk);
        assert!(output.exits(1).contains(reason), "{disk}: {output:?}");
    }
    vm.sh("cd /a; sleep 3600 >/dev/null 2>&1 & echo $! >/dev/shm/holder");
    assert!(detach(&vm, "/a").exits(1).contains("/a is busy"));
    sources.change(&vm, "attach", "v2:/new").succeeds();
    assert_eq!(vm.sh("cat /a/version /b/c/version /new/version; ! touch /a/x"), "v1\nv2\nv2\n");

    vm.sh("seq 99999 | cmp - /b/c/long");
    detach(&vm, "/b/c").succeeds();
    assert_eq!(vm.sh("ls /b/c"), "");
    assert_eq!(vm.inspect()["code_disks"].as_array().unwrap().len(), 2);
}

#[test]
fn a_hundred_swaps_are_each_atomic_and_open_files_stay() {
    let sources = Sources::new(
        "seq 100000 >v1/big; for n in $(seq 100); do mkdir $n; echo $n >$n/version; done",
    );
    let vm = sources.start(&[], &["v1:/app"]);
    vm.sh("exec 3</app/big >/dev/null 2>&1
        (until [ -e /stop ]; do read v </app/version || echo gap >>/seen; usleep 5000; done
        echo 3 >/proc/sys/vm/drop_caches; wc -l <&3 >>/seen; touch /done) &");
    for round in 1..=100 {
        sources.change(&vm, "swap", &format!("{round}:/app")).succeeds();
        if round % 10 == 0 {
            assert_eq!(vm.sh("cat /app/version"), format!("{round}\n"));
        }
    }
    // A copy has the first disk too, for as long as it needs it.
    for vm in [&vm.fork(), &vm] {
        let end = "touch /stop; until [ -e /done ]; do sleep 0.1; done; cat /seen; grep -c ' /app ' /proc/mounts";
        assert_eq!(vm.sh(end), "100000\n1\n");
    }
    assert!(vm.sh("grep -c 'vdb[0-9]' /proc/partitions").trim().parse::<u8>().unwrap() <= 3);
}

#[test]
fn the_most_disks_attach_at_once_and_one_more_is_refused() {
    let sources = Sources::new("for n in $(seq 64); do mkdir $n; echo $n >$n/n; done");
    let disks = Vec::from_iter((1..=64).map(|n| format!("{n}:/d/{n}")));
    let vm = sources.start(&[], &Vec::from_iter(disks.iter().map(|disk| &**disk)));
    assert!(sources.change(&vm, "attach", "v1:/more").exits(1).contains("at most 64"));
    assert_eq!(vm.fork().sh("for n in $(seq 64); do grep -x $n /d/$n/n; done | wc -l"), "64\n");
}

#[test]
fn disks_and_their_changes_go_along_wherever_the_vm_goes() {
    let sources = Sources::new("");
    let vm = sources.start(&[], &["v1:/app:rw"]);
    let firesteel = vm.firesteel;
    vm.sh("echo mine >>/app/version; sync");
    let (snapshot, state) = (vm.snapshot(), |vm: &Vm| vm.sh("cat /app/version | xargs"));
    for flags in [&[][..], &["--cold"]] {
        let new = ["restore", "--code-disk", &sources.at("v2:/app"), &snapshot];
        assert_eq!(state(&vm.copies(&[&new[..1], flags, &new[1..]].concat())[0]), "v2\n");
    }
    sources.change(&vm, "swap", "v2:/app:rw").succeeds();
    assert_eq!(state(&vm), "v2\n");
    vm.ok(&["sleep"]);
    sources.change(&vm, "swap", "v1:/app:rw").succeeds();
    assert_eq!(state(&vm), "v1 mine\n");

    vm.ok(&["stop", "-t", "0"]);
    sources.change(&vm, "swap", "v2:/app").succeeds();
    assert_eq!(sources.sh("cat v1/version; rm -r v1 v2").succeeds(), "v1\n");
    sources.sh(&format!("firesteel cp {}:/app/version .; grep -x v2 version", vm.name)).succeeds();
    vm.ok(&["start"]);
    assert_eq!(state(&vm), "v2\n");
    vm.command(&["rollback"]).arg(&snapshot).run().succeeds();
    assert_eq!(state(&vm), "v1 mine\n");

    let imported = fresh_name();
    let file = firesteel.run(["snapshot", "export", &snapshot]).stdout;
    firesteel.command(["snapshot", "import", &imported]).input(file).run().succeeds();
    let copy = vm.copies(&["restore", &imported]).remove(0);
    copy.sh("echo 3 >/proc/sys/vm/drop_caches; rm /app/version; ! ls /app/version");
    // A saved machine keeps its shelf without any disk too.
    detach(&copy, "/app").succeeds();
    assert_eq!(copy.fork().sh("ls /app"), "");
}

#[test]
fn a_created_vm_keeps_its_disk_when_the_cache_goes() {
    let (firesteel, sources) = (Firesteel::private(User::Ordinary), Sources::new(""));
    let image = firesteel.load(Image::BUSYBOX);
    let create = ["create", "--name", "a", "--code-disk", &sources.at("v1:/app"), image];
    firesteel.command(create).args(["cat", "/app/version"]).run().succeeds();
    firesteel.run(["snapshot", "create", "a", "saved"]).succeeds();
    firesteel.run(["prune", "-f", "--cache"]).succeeds();
    assert_eq!(
        firesteel.run(["df", "--json"]).succeeds().parse::<serde_json::Value>().unwrap()[4]["count"],
        0
    );
    firesteel.run(["restore", "--name", "b", "saved"]).succeeds();
    assert_eq!(firesteel.run(["logs", "-f", "b"]).succeeds(), "v1\n");
}

#[test]
fn the_example_deploys_two_versions_and_rolls_back() {
    let firesteel = Firesteel::shared(User::Ordinary);
    let script = format!("sh -s {}", firesteel.load(Image::BUSYBOX));
    let output =
        firesteel.shell(&script).input(include_str!("../../../../examples/deploy.sh")).run();
    assert_eq!(output.succeeds(), "v1 serves page v1\nv2 serves page v2\nv2 serves page v1\n");
}
