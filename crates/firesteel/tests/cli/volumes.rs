//! Named volumes, and those that a VM has to itself.

use firesteel_testkit::{Firesteel, Image, User, on_kvm_host};
use serde_json::Value;

use crate::workplace::Workplace;

fn inspect(place: &Workplace, name: &str) -> Value {
    place.ok(&format!("firesteel volume inspect ${{N}}{name}")).parse::<Value>().unwrap()[0].take()
}

#[test]
fn a_new_volume_starts_as_the_image_and_keeps_all_that_is_written() {
    let place = Workplace::new();
    let facts = "ls -A /home /etc; stat -c '%a %u' /tmp /new";
    let flags = "-u 1000 -v ${N}a:/home -v ${N}b:/tmp/ -v ${N}c:/new -v ${N}d:/etc:nocopy";
    let seen = place.ok(&format!("once {flags} \"{facts}\""));
    assert_eq!(seen, "/etc:\n\n/home:\napp\n1777 0\n755 1000\n");
    let bin = "once -v ${N}bin:/bin 'readlink /bin/ls; rm /bin/ls'; once -v ${N}bin:/bin 'test ! -e /bin/ls'";
    assert_eq!(place.ok(bin), "busybox\n");

    // None of these writes is synced.
    place.ok("once --mount src=${N}c,dst=/v 'echo exit >/v/log'
        idle a -v ${N}c:/v; within a 'echo removed >>/v/log'; fs rm -f ${N}a
        idle a --rm -v ${N}c:/v; within a 'echo asleep >>/v/log'; fs sleep ${N}a; fs rm -f ${N}a
        idle a -v ${N}c:/v; within a 'echo paused >>/v/log'; fs pause ${N}a; fs sleep ${N}a; fs rm -f ${N}a
        fs create --name ${N}a -v ${N}c:/v busybox; echo copied >note; fs cp note ${N}a:/v");
    assert_eq!(
        place.ok("once -v ${N}c:/v:ro 'cat /v/log /v/note'"),
        "exit\nremoved\nasleep\npaused\ncopied\n"
    );

    assert_eq!(inspect(&place, "c")["vms"][0], format!("{}a", place.prefix));
    place.fails("fs volume rm ${N}c", "the VM $Na has the volume");
    let left = "fs rm ${N}a; fs volume rm ${N}{a,c,d,bin}; firesteel volume ls -q | grep ^$N";
    assert_eq!(place.ok(left), format!("{}b\n", place.prefix));
}

#[test]
fn a_volume_has_one_writer_and_readers_see_it_as_of_their_start() {
    let place = Workplace::new();
    place.ok(
        "idle writer -v ${N}v:/v; within writer 'echo one >/v/note'; idle reader -v ${N}v:/v:ro",
    );
    place.fails("once -v ${N}v:/v true", "the VM $Nwriter is writing the volume $Nv");
    place.fails("within reader 'touch /v/file'", "Read-only");
    place.ok("within writer 'echo two >/v/note'; within reader 'mount -o remount,bind,rw /v; touch /v/own; sync'");
    assert_eq!(
        place.ok(
            "within reader 'cat /v/note'; fs restart -t 0 ${N}reader; within reader 'cat /v/*'"
        ),
        "one\ntwo\n"
    );

    place.fails("fs sleep ${N}writer; once -v ${N}v:/v true", "the VM $Nwriter is writing");
    assert_eq!(inspect(&place, "v")["writer"], format!("{}writer", place.prefix));
    place.ok("fs stop -t 0 ${N}writer; idle next -v ${N}v:/v");
    place.fails("fs start ${N}writer", "the VM $Nnext is writing");
    let race = "for n in 1 2 3 4; do (idle $n -v ${N}race:/v 2>&- && echo won) & done; wait";
    assert_eq!(place.ok(race), "won\n");
}

#[test]
fn clones_and_exports_are_whole_even_of_a_volume_in_use() {
    let place = Workplace::new();
    place.ok("fs volume create --size 100m ${N}v; idle a -v ${N}v:/v; within a 'seq 100000 >/v/numbers'
        firesteel exec ${N}a sh -c 'while [ ! -e /stop ]; do seq 999 >/v/busy; rm /v/busy; done' &
        fs volume clone ${N}v ${N}clone; fs volume export -o live ${N}v
        within a 'touch /stop; rm /v/numbers'; wait; fs rm -f ${N}a; fs volume export -o rest ${N}v
        e2fsck -fn live; e2fsck -fn rest; fs volume rm ${N}v; fs volume import -i live ${N}imported");
    assert!(
        place.ok("du -k live").split_whitespace().next().unwrap().parse::<u32>().unwrap() < 8000
    );
    let tails = "once -v ${N}clone:/a -v ${N}imported:/b 'tail -qn 1 /a/numbers /b/numbers'";
    assert_eq!(place.ok(tails), "100000\n100000\n");

    let foreign =
        "mkdir top; echo own >top/note; mkfs.ext4 -q -b 1024 -d top foreign 20001k >/dev/null
        fs volume import -i foreign ${N}foreign; once -v ${N}foreign:/etc/x 'cat /etc/x/note'";
    assert_eq!(place.ok(foreign), "own\n");
    for (command, reason) in [
        ("import -i top/note ${N}x", "no ext4"),
        ("import -i <(cat live) ${N}x", "no file"),
        ("import -i live ${N}clone", "exists"),
        ("clone ${N}none ${N}x", "there is no volume"),
        ("export -o live ${N}none", "there is no volume"),
        ("export -o top ${N}clone", "no file"),
        ("create ../x", "not a valid volume name"),
        ("create --size 1m ${N}x", "16 MiB to 1 TiB"),
        ("grow ${N}clone 16m", "cannot shrink"),
    ] {
        place.fails(&format!("fs volume {command}"), reason);
    }
    place.fails("e2fsck -fn live; fs volume inspect ${N}x", "there is no volume");
}

#[test]
fn a_volume_grows_in_use_or_not_and_gives_freed_room_back() {
    let place = Workplace::new();
    let size = "within a \"df -Pm /v | awk 'END { print int(\\$2 / 1000) }'\"";
    place.ok("fs volume create --size 16m ${N}v; idle a -v ${N}v:/v");
    place.fails("within a 'dd if=/dev/zero of=/v/big bs=1M count=30'", "No space");
    assert_eq!(
        place.ok(&format!(
            "fs snapshot create ${{N}}a ${{N}}small; fs volume grow ${{N}}v 2g; {size}"
        )),
        "2\n"
    );
    place.ok("within a 'dd if=/dev/urandom of=/v/big bs=1M count=30; sync'");
    let full = inspect(&place, "v")["size"].as_u64().unwrap();
    place.ok("within a 'rm /v/big; sync'; fs stop -t 0 ${N}a");
    assert!(inspect(&place, "v")["size"].as_u64().unwrap() < full - (15 << 20));

    // Beyond 16 GiB, ext4 has to move its table of groups.
    assert_eq!(place.ok(&format!("fs volume grow ${{N}}v 18g; fs start ${{N}}a; {size}")), "18\n");
    place.ok("fs volume export -o image ${N}v; e2fsck -fn image");
    assert_eq!(inspect(&place, "v")["capacity"], 18u64 << 30);
    assert_eq!(place.ok(&format!("fs rollback ${{N}}a ${{N}}small; {size}")), "0\n");
}

#[test]
fn snapshots_hold_volumes_and_each_copy_has_a_branch() {
    let place = Workplace::new();
    place.ok("idle a -v ${N}v:/v -v /own; within a 'echo 1 | tee /v/n >/own/n'; fs snapshot create ${N}a ${N}one
        fs fork --name ${N}b ${N}a; within b 'echo b | tee /v/n >/own/n'; within a 'echo 2 | tee /v/n >/own/n'
        fs restore --name ${N}c -v ${N}extra:/extra ${N}one; within c 'echo c >/extra/n'
        firesteel snapshot export ${N}one | fs snapshot import ${N}far; fs restore --name ${N}d ${N}far
        fs commit ${N}a ${N}image; fs restart -t 0 ${N}b; fs volume clone ${N}b:/v ${N}kept");
    let all = "for vm in a b c d; do within $vm 'sync; echo 3 >/proc/sys/vm/drop_caches; cat /v/n /own/n'; done | xargs";
    assert_eq!(place.ok(all), "2 2 b b 1 1 1 1\n");
    assert_eq!(place.ok("once -v ${N}kept:/a -v ${N}extra:/b:ro 'cat /a/n /b/n'; firesteel run --rm ${N}image ls -A /own"), "b\nc\n");
    place.fails("fs restore -v ${N}kept:/v ${N}one", "`--cold`");

    let named = "once -v ${N}v:/v:ro 'cat /v/n'";
    assert_eq!(place.ok(&format!("firesteel rollback ${{N}}a ${{N}}one >undo; {named}")), "1\n");
    assert_eq!(
        place.ok(&format!("fs rollback ${{N}}b ${{N}}one; within b 'echo b >/v/n'; {named}")),
        "1\n"
    );
    assert_eq!(place.ok(&format!("fs rollback ${{N}}a $(cat undo); {named}")), "2\n");

    place.ok(
        "fs stop -t 0 ${N}a; fs snapshot create ${N}a ${N}cold; once -v ${N}v:/v 'echo 3 >/v/n'",
    );
    assert_eq!(place.ok(&format!("firesteel rollback ${{N}}a ${{N}}cold >undo; {named}")), "2\n");
    assert_eq!(place.ok(&format!("fs rollback ${{N}}a $(cat undo); {named}")), "3\n");
    let other = "fs restore --name ${N}e -v ${N}kept:/v ${N}cold; within e 'cat /v/n /own/n'";
    assert_eq!(place.ok(other), "b\n2\n");
}

#[test]
fn a_volume_stays_whole_through_many_sleeps_and_clones() {
    let place = Workplace::new();
    place.ok("idle a -v ${N}v:/v -v /own; for n in $(seq 14); do
        within a \"echo $n | tee -a /v/log >>/own/log; sync\"; fs sleep ${N}a; fs volume clone ${N}v ${N}$n
        done; fs restart -t 0 ${N}a");
    let counts = "within a 'cat /v/log /own/log | wc -l'; once -v ${N}5:/v 'xargs </v/log'";
    assert_eq!(place.ok(counts), "28\n1 2 3 4 5\n");
}

#[test]
fn an_images_volume_is_the_vms_own_unless_it_is_named() {
    let place = Workplace::new();
    let image = place.firesteel.load(Image::WORKSHOP);
    let look = format!(
        "firesteel run --rm --read-only $V {image} sh -c 'touch /data/$1; stat -c %U /data; ls -A /data' -"
    );
    let runs = format!("V=; {look} a; {look} b; V=\"-v ${{N}}v:/data\"; {look} c; {look} d");
    assert_eq!(
        place.ok(&runs).replace('\n', " "),
        "postgres a postgres b postgres c postgres c d "
    );
}

#[test]
fn thirty_two_volumes_mount_at_once() {
    let place = Workplace::new();
    let flags = "$(for n in $(seq 32); do echo -v $N$n:/v/$n; done)";
    place.ok(&format!("idle a {flags}; within a 'for n in /v/*; do echo $n >$n/name; done'; fs fork --name ${{N}}b ${{N}}a"));
    assert_eq!(place.ok("within b 'cat /v/*/name | sort -u | wc -l'; fs rm -f ${N}a; once -v ${N}32:/v 'cat /v/name'"), "32\n/v/32\n");
    place.fails(&format!("once {flags} -v /more true"), "at most 32 volumes and drives");
}

#[test]
fn a_full_host_disk_is_an_error_in_the_guest_and_loses_nothing_that_was_synced() {
    on_kvm_host(|| {
        let firesteel = Firesteel::private(User::Current);
        // With saved memory, its untouched pages would need room in the tmpfs too.
        let script = format!(
            r#"mkdir -p home/state; unshare -m $([ $UID = 0 ] || echo -r) bash -euc 'mount -t tmpfs -o size=200m small home/state
             trap "firesteel rm -f vm" EXIT
             firesteel run -d --cold --name vm -v data:/v {} sleep 3600 >/dev/null
             firesteel exec vm sh -c "echo kept >/v/note; sync"
             cat /dev/zero >home/state/filler 2>&- || truncate -s -1M home/state/filler
             firesteel exec vm sh -c "yes | dd of=/v/big bs=1k count=8000 conv=fsync" && exit 9
             rm home/state/filler; firesteel stop -t 0 vm; firesteel inspect vm | grep -c "No space left"
             firesteel start vm; firesteel exec vm cat /v/note'"#,
            firesteel.load(Image::BUSYBOX)
        );
        let output = firesteel.shell(&script).run();
        assert_eq!(output.succeeds(), "vm\n1\nvm\nkept\nvm\n");
        assert!(output.stderr.contains("Input/output error"), "{output:?}");
    });
}
