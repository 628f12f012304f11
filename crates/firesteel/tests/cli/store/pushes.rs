//! Snapshots, volumes, templates and code disks, from one host to another.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use firesteel_testkit::{Fate, Firesteel, Image, Storage, User, on_kvm_host, tool};

use super::{Pair, STORAGE, exports};
use crate::vm::Vm;
use crate::workplace::Workplace;

const FILL: &str = "head -c 6m /dev/urandom | tee /dev/shm/data /data >/v/data; sync";
const SUM: &str = "cat /dev/shm/data /data /v/data /code/file | md5sum";

#[test]
fn a_snapshot_goes_to_another_host_whole_and_only_once() {
    let Pair { here, there, .. } = &Pair::new();
    let sum = here.ok(&format!(
        "mkdir code; echo text >code/file; idle a -v /v --code-disk code:/code; within a '{FILL}; {SUM}'
        fs snapshot create ${{N}}a ${{N}}s; fs snapshot push ${{N}}s"
    ));
    here.fails("fs snapshot push ${N}s", "the store has a snapshot $Ns; `--replace`");
    assert_eq!(here.ok("fs snapshot push ${N}s twin 2>&1"), "Sent 0 B\n");
    here.ok("fs store rm snapshot twin; firesteel store prune | grep -x 'Deleted 0 chunks, 0 B'");

    // Each of these needs all of a layer that has not arrived.
    let read = format!("within b '{SUM}'; fs rm -f ${{N}}b");
    for script in [
        "fs snapshot pull ${N}s ${N}t --lazy; firesteel snapshot export ${N}t | fs snapshot import ${N}u; fs restore --name ${N}b ${N}u",
        "fs snapshot rm ${N}t ${N}u; fs store prune; fs restore --name ${N}c ${N}s; fs fork --name ${N}b ${N}c; fs sleep ${N}b; fs rm -f ${N}c",
        "fs snapshot rm ${N}s; fs store prune; fs snapshot pull ${N}s; fs store rm snapshot ${N}s; fs store prune; fs restore --name ${N}b ${N}s",
    ] {
        assert_eq!(there.ok(&format!("{script}; {read}")), sum, "{script}");
    }
    there.fails("fs restore ${N}x", "the store has no snapshot $Nx");
    assert_eq!(
        there.ok("fs store prune; firesteel store ls -q; firesteel store prune 2>&1"),
        "Deleted 0 chunks, 0 B\n"
    );
}

#[test]
fn a_prune_spares_what_a_host_has_yet_to_fetch() {
    let Pair { here, there, .. } = &Pair::new();
    let sum = here.ok("idle a -v ${N}v:/v; within a 'head -c 3m /dev/urandom | tee /v/data | md5sum'; fs volume push ${N}v");
    there.firesteel.load(Image::BUSYBOX);
    there.ok("fs volume pull --lazy ${N}v");
    let pruned = here.ok("fs store rm volume ${N}v; firesteel store prune 2>&1");
    assert_eq!(pruned, "Kept 1 layers that hosts are still fetching\nDeleted 0 chunks, 0 B\n");
    assert_eq!(there.ok("once -v ${N}v:/v 'echo new >/v/more; md5sum </v/data'"), sum);
    there.ok("fs volume export -o image ${N}v; e2fsck -fn image; firesteel store prune 2>&1 | not grep Kept");
}

#[test]
fn a_template_starts_on_a_host_that_has_never_had_it() {
    let Pair { here, there, .. } = &Pair::new();
    here.ok("fs template create ${N}t --image busybox --setup 'echo made >/mark'");
    let snapshot = "$(firesteel template inspect ${N}t | grep -o 'template-[0-9a-f]*')";
    assert_eq!(
        there.ok(&format!("fs restore --name ${{N}}b {snapshot}; within b 'cat /mark'")),
        "made\n"
    );
    assert_eq!(there.ok("fs template rm ${N}t; firesteel store ls -q"), "");
}

#[test]
fn a_code_disk_in_s3_is_fetched_once_for_each_version() {
    let (Pair { here, link, .. }, fetches) = (&Pair::new(), Arc::new(AtomicUsize::new(0)));
    let own = fetches.clone();
    link.judge(move |it| {
        own.fetch_add(it.bytes.starts_with(b"GET ").into(), SeqCst);
        Fate::Pass
    });
    let (key, file) = (format!("/{}disk", here.prefix), here.folder.path().join("disk"));
    let read = format!(
        "{} once --code-disk {}{key}:/code 'cat /code/file'",
        exports(&link.host),
        Storage::URL
    );
    here.fails(&read, "there is no such object");
    for (count, text) in [(1, "one\n"), (2, "two\n")] {
        here.ok(&format!("mkdir -p code; printf '{text}' >code/file; fs disk pack code -o disk"));
        assert!(STORAGE.try_put(&key, file.to_str().unwrap()));
        assert_eq!([here.ok(&read), here.ok(&read)], [text; 2]);
        assert_eq!(fetches.load(SeqCst), count);
    }
}

#[test]
fn a_store_that_cannot_be_used_is_not_set() {
    let place = Workplace::new();
    let wrong_key = exports(&STORAGE.host) + "AWS_SECRET_ACCESS_KEY=wrong fs store set s3://bucket";
    place.fails(&wrong_key, "cannot use s3://bucket");
    place.fails("fs store set bucket", "s3://BUCKET[/PREFIX] or a folder's absolute path");
    place.fails("fs store ls", "no store is set");
}

/// Within an emulated host, only root has userfaultfd.
#[test]
fn a_folder_serves_as_a_store_with_userfaultfd_or_without() {
    on_kvm_host(|| {
        for user in User::all() {
            let firesteel = Firesteel::private(user);
            let place = Workplace::of(&firesteel);
            let sum = place.ok(
                "fs store set $PWD/store; idle a; within a 'head -c 2m /dev/urandom | tee /dev/shm/data | md5sum'
                fs snapshot create ${N}a s; fs snapshot push s; fs snapshot rm s",
            );
            let read = "fs restore --name ${N}b s; within b 'md5sum </dev/shm/data'";
            assert_eq!(place.ok(read), sum);
            let vm = Vm { firesteel: &firesteel, name: format!("{}b", place.prefix) };
            let open =
                tool("ls").args(["-l", &format!("/proc/{}/fd", vm.inspect()["vmm_pid"])]).run();
            // Only root can look into a jail.
            if rustix::process::geteuid().is_root() {
                let is_permitted = place.run("test -w /dev/userfaultfd").status.success();
                assert_eq!(open.succeeds().contains("[userfaultfd]"), is_permitted);
            }
        }
    });
}
