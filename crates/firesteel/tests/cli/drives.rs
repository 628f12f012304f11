//! Files of the host as raw disks.

use firesteel_testkit::{Firesteel, User, on_kvm_host};

use crate::workplace::Workplace;

fn drives_work(place: &Workplace) {
    place.ok("truncate -s 20m one; mkfs.ext4 -q one; seq 200000 >two; mkdir code; cp two before");
    let work =
        "mount /dev/vdb /tmp; echo unsynced >/tmp/note; head -n 2 /dev/vdc; ! echo >/dev/vdc";
    for cold in ["", "--cold"] {
        let flags = format!("{cold} -v /own --code-disk code:/code --drive one --drive two:ro");
        assert_eq!(place.ok(&format!("once {flags} '{work}'")), "1\n2\n");
    }
    assert_eq!(
        place.ok("cmp two before; e2fsck -fp one >&2; debugfs -R 'cat note' one"),
        "unsynced\n"
    );

    place.ok("idle a -u 7 --drive two; within a 'echo a | dd of=/dev/vdb conv=fsync'; fs snapshot create ${N}a ${N}s");
    place.fails("once --drive two:ro true", "another VM or program is using it");
    place.fails("fs fork ${N}a", "--host-paths");
    place.ok("fs sleep ${N}a; fs wake ${N}a; fs fork --name ${N}b --host-paths copy ${N}a; fs fork --name ${N}c --host-paths ro ${N}a
        for vm in a b; do within $vm \"echo $vm$vm | dd of=/dev/vdb conv=fsync\"; done");
    place.fails("within c 'echo c | dd of=/dev/vdb conv=fsync'", "Input/output error");
    assert_eq!(place.ok("head -qn 1 two two.${N}b"), "aa\nbb\n");

    place.fails("fs rm -f ${N}a; fs restore ${N}s", "a drive has been written since");
    assert_eq!(
        place.ok("fs restore --cold --name ${N}d ${N}s; within d 'head -n 1 /dev/vdb'"),
        "aa\n"
    );
    for (file, reason) in [
        ("none", "No such file"),
        ("code:ro", "neither a file nor a disk"),
        ("empty", "one sector"),
    ] {
        place.fails(&format!("touch empty; once --drive {file} true"), reason);
    }
}

#[test]
fn drives_work_from_this_machine() {
    drives_work(&Workplace::new());
}

#[test]
fn drives_work_where_vms_run() {
    on_kvm_host(|| drives_work(&Workplace::of(&Firesteel::private(User::Ordinary))));
}
