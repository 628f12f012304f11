//! Folders and files of the host, shared with a VM.

use firesteel_testkit::{Firesteel, Image, User, on_kvm_host};

use crate::workplace::Workplace;

fn changes_show_on_both_sides(place: &Workplace) {
    place.ok("mkdir 'a b'; echo first >'a b/note'; echo one >single; idle a -v './a b:/w' -v ./single:/etc/new/single");
    let edits = "for text in short 'much longer' 'MUCH LONGER'; do echo $text >'a b/note'; within a 'cat /w/note'; done
        echo swapped >next; mv next 'a b/note'; echo two >single; within a 'cat /w/note /etc/new/single'";
    assert_eq!(place.ok(edits), "short\nmuch longer\nMUCH LONGER\nswapped\ntwo\n");
    place.ok("within a 'cd /w; mkdir -p d/e; seq 900000 >d/e/big; cp d/e/big copy; ln copy hard; ln -s copy soft; mkfifo pipe
        mv d moved; truncate -s 5 note; chmod 640 note; touch -d 2001-02-03 note; echo three >>/etc/new/single
        exec 3>gone 4<gone; rm gone; echo open >&3; cat <&4 >kept; for n in $(seq 300); do : >moved/$n; done'
        cd 'a b'; seq 900000 | cmp - moved/e/big; cmp soft moved/e/big; test -p pipe -a copy -ef hard; seq 800000 >copy");
    let facts = "cd 'a b'; TZ=UTC stat -c '%a %s %.10y' note; cat kept ../single; within a 'ls /w/moved | wc -l; md5sum </w/hard' | uniq";
    assert_eq!(
        place.ok(facts),
        format!("640 5 2001-02-03\nopen\ntwo\nthree\n301\n{}", place.ok("seq 800000 | md5sum"))
    );
    assert_eq!(place.ok("within a 'rm -r /w/*; sync'; ls -A 'a b'"), "");
}

#[test]
fn changes_show_on_both_sides_for_each_user() {
    for user in User::all() {
        changes_show_on_both_sides(&Workplace::of(Firesteel::shared(user)));
    }
}

/// Only here can the server lend the VMM its files.
#[test]
fn changes_show_on_both_sides_where_vms_run() {
    on_kvm_host(|| changes_show_on_both_sides(&Workplace::of(&Firesteel::private(User::Ordinary))));
}

#[test]
fn the_users_files_are_the_workloads() {
    for user in User::all() {
        let place = Workplace::of(Firesteel::shared(user));
        let is_root = place.ok("id -u") == "0\n";
        place.ok("mkdir w; echo host >w/old; [ $UID != 0 ] || chown -R 1000:1000 w
            once -u app -v ./w:/w 'cd /w; echo more >>old; mkdir -m 700 new; echo guest >new/file'
            once -v ./w:/w 'cd /w; mkdir -m 555 shut; touch shut/file; chmod 0 shut/file; chown 70:71 shut/file
                echo root >shut/file; chmod 444 shut/file'");
        let seen = place
            .ok("once -u app -v ./w:/w 'cd /w; cat old new/file; stat -c %u:%g:%a new shut/file'");
        assert_eq!(seen, "host\nmore\nguest\n1000:1000:700\n70:71:444\n");
        let others = place.ok("find w -mindepth 1 ! -user $UID | wc -l; chmod -R u+w w");
        assert_eq!(others, if is_root { "4\n" } else { "0\n" });
    }
}

#[test]
fn nothing_leads_outside_and_nothing_privileged_is_made() {
    for user in User::all() {
        let place = Workplace::of(Firesteel::shared(user));
        place.ok("mkdir w r; echo secret | tee secret r/file; ln -s ../secret w/up; ln -s $PWD w/out
            idle a -v ./w:/w --mount type=bind,src=r,dst=/r,ro; within a 'cp /bin/busybox /w/sh; chmod 6755 /w/sh'");
        for (deed, reason) in [
            ("cat /w/up", "No such file"),
            ("cat /w/out/secret", "No such file"),
            ("cat /w/../secret", "No such file"),
            ("mknod /w/disk b 8 0", "not permitted"),
            ("touch /r/new", "Read-only"),
            ("mount -o remount,bind,rw /r; echo >/r/file", "Read-only"),
            ("chmod 777 /r/file", "Read-only"),
        ] {
            place.fails(&format!("within a '{deed}'"), reason);
        }
        assert_eq!(place.ok("stat -c %a w/sh; cat r/*"), "755\nsecret\n");

        // A guest makes a link of what another VM is to share.
        place.ok("mkdir w/inner; fs create --name ${N}b -v ./w/inner:/w busybox; within a 'rmdir /w/inner; ln -s .. /w/inner'");
        place.fails("fs start ${N}b", "cannot share");
    }
}

#[test]
fn a_snapshot_carries_on_and_a_second_writer_takes_a_choice() {
    let place = Workplace::new();
    place.ok("mkdir -p w/deep r; echo ro >r/file; mkfifo order
        fs run -d --name ${N}a -v ./w:/w -v ./r:/r:ro busybox sh -c '
            mkfifo /order; cd /w/deep; exec 3>>log; echo up; while read -r word </order; do echo $word $(pwd -P) >&3; echo $? >/done; done'
        until firesteel logs ${N}a | grep -q up; do :; done");
    let say = |vm: &str| {
        format!("within {vm} 'rm -f /done; mkfifo /done; echo {vm} >/order; cat /done /r/file'")
    };
    place.ok(&format!(
        "fs sleep ${{N}}a; {}; fs snapshot create ${{N}}a ${{N}}s; fs commit ${{N}}a",
        say("a")
    ));
    for command in ["fork ${N}a", "restore ${N}s"] {
        place.fails(&format!("fs {command}"), "the VM $Na can write");
    }
    place.ok("fs fork --name ${N}ro --host-paths ro ${N}a; fs fork -n 2 --name ${N}own --host-paths copy ${N}a");
    assert_eq!(place.ok(&[say("ro"), say("own-2"), say("a")].join(";")), "1\nro\n0\nro\n0\nro\n");
    let logs = "for w in w w.${N}own-{1,2}; do xargs <$w/deep/log; done";
    assert_eq!(place.ok(logs), "a /w/deep a /w/deep\na /w/deep\na /w/deep own-2 /w/deep\n");

    place.fails("fs rm -f ${N}a; fs fork -n 2 ${N}s", "each copy could write");
    place.fails("fs restore --name ${N}first ${N}s; fs restore ${N}s", "the VM $Nfirst can write");
    place.ok(&format!(
        "fs restore --name ${{N}}second --host-paths share ${{N}}s; {}; {}",
        say("first"),
        say("second")
    ));
    assert_eq!(place.ok("tail -n 2 w/deep/log"), "first /w/deep\nsecond /w/deep\n");

    place.fails(
        "firesteel snapshot export ${N}s | fs snapshot import ${N}far; fs restore ${N}far",
        "`-v SOURCE:/w`",
    );
    place.ok(&format!(
        "cp -a w x; fs restore --name ${{N}}far -v ./x:/w -v ./r:/r:ro -v ./w:/more ${{N}}far; {}",
        say("far")
    ));
    assert_eq!(
        place.ok("tail -n 1 x/deep/log; within far 'tail -n 1 /more/deep/log'"),
        "far /w/deep\nsecond /w/deep\n"
    );
}

#[test]
fn a_clone_a_build_and_a_status_are_right_from_both_sides() {
    let place = Workplace::new();
    let image = place.firesteel.load(Image::WORKSHOP);
    place.ok(&format!(
        r#"git init -q -b main origin; cd origin; mkdir docs; for n in $(seq 40); do seq $n >docs/$n; done
        printf '#include <stdio.h>\nint main() {{ puts("one"); }}\n' >hello.c; ln -s hello.c link
        printf 'hello: hello.c\n\ttcc -o $@ $<\n' >Makefile; echo hello >.gitignore; chmod +x docs/1
        git add .; git -c user.name=a -c user.email=a@example.com commit -qm first; cd ..
        fs run -d --name ${{N}}a -u 1000 -v .:/w -w /w {image} sleep 3600"#
    ));
    let build = "cd work; make -s; ./hello; git status --short";
    assert_eq!(
        place.ok(&format!("within a 'git clone -q --no-local origin work; {build}'")),
        "one\n"
    );
    let host = "git -C work fsck --no-progress; git -C work status --short; diff -r -x .git -x hello origin work; work/hello";
    assert_eq!(place.ok(host), "one\n");
    let changed = place.ok(&format!(
        "sed -i s/one/two/ work/hello.c; rm work/docs/2; touch work/new; within a '{build}'"
    ));
    assert_eq!(changed, "two\n D docs/2\n M hello.c\n?? new\n");
    place.ok("within a 'cd work; git add -A; git -c user.name=a -c user.email=a@example.com commit -qm second; git gc -q'");
    assert_eq!(
        place.ok("cd work; git fsck --no-progress; git status --short; git log --format=%s"),
        "second\nfirst\n"
    );
}

#[test]
fn a_share_that_cannot_work_is_refused() {
    let place = Workplace::new();
    place.ok("touch file; mkfifo pipe");
    for (flags, reason) in [
        ("-v ./none:/a", "cannot share ./none: No such file"),
        ("-v ./pipe:/a", "neither a file nor a folder"),
        ("-v some/path:/a", "write ./some/path"),
        ("-v ./file:/bin", "it is a folder"),
        ("-v .:/bin/busybox", "it is no folder"),
        ("-v .:a", "an absolute path"),
        ("-v .:/a:fast", "no option"),
        ("-v .:/a -v /a", "two mounts"),
        ("-v ${N}v:/a -v ${N}v:/b:ro", "given twice"),
        ("--mount type=bind,dst=/a", "needs a source"),
        ("--mount type=bind,src=.,dst=/a,tmpfs-size=1m", "has no tmpfs-size"),
        ("--mount dst=/a,volume-driver=nfs", "is not supported"),
    ] {
        place.fails(&format!("once --name ${{N}}a {flags} true"), reason);
    }
    let tmpfs = "once --name ${N}a --mount type=tmpfs,target=/a,tmpfs-mode=700 'stat -c %a /a'";
    assert_eq!(place.ok(tmpfs), "700\n");
}

#[test]
fn a_file_that_the_host_never_stops_writing_can_be_opened() {
    let script = r#"touch busy; while :; do echo >>busy; done & trap "kill $!" EXIT
        once -v .:/w 'for i in $(seq 50); do : </w/busy; done; echo opened'"#;
    assert_eq!(Workplace::new().ok(script), "opened\n");
}
