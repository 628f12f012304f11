//! A guest that is paging from a store that misbehaves.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use firesteel_testkit::{Fate, Image, Passage};

use super::Pair;
use crate::integrity::check;
use crate::server::eventually;
use crate::vm::Vm;

const ERROR: &str = "HTTP/1.1 500 Internal Server Error\r\ncontent-length: 0\r\n\r\n";

fn chunk_asked_for(it: &Passage<'_>) -> Option<String> {
    let line = String::from_utf8_lossy(it.bytes.split(|&byte| byte == b'\r').next()?);
    (line.starts_with("GET ") && line.contains("/chunks/")).then(|| line.into())
}

#[test]
fn a_checksumming_guest_survives_errors_stalls_and_corrupt_chunks() {
    let Pair { here, there, link } = &Pair::new();
    let image = here.firesteel.load(Image::CHECKSUMMER);
    here.ok(&format!(
        "fs run -d --cpus 2 --name ${{N}}a {image}; up() {{ firesteel logs ${{N}}a | grep up; }}; eventually up
        fs snapshot create ${{N}}a ${{N}}s; fs rm -f ${{N}}a; fs snapshot push ${{N}}s"
    ));
    // Each chunk meets one fault at most, so that all of them come in the end.
    let (faults, seen, spoiled) = (
        Arc::new([0; 3].map(AtomicUsize::new)),
        Mutex::new(BTreeSet::new()),
        Mutex::new(BTreeSet::new()),
    );
    let own = faults.clone();
    link.judge(move |it| {
        if !it.to_server && spoiled.lock().unwrap().remove(&it.connection) {
            *it.bytes.last_mut().unwrap() ^= 0x10;
            own[2].fetch_add(1, SeqCst);
        }
        let mut seen = seen.lock().unwrap();
        if chunk_asked_for(&it).is_none_or(|chunk| !seen.insert(chunk)) {
            return Fate::Pass;
        }
        match seen.len() {
            count if count % 4 == 0 => _ = spoiled.lock().unwrap().insert(it.connection),
            count if count % 4 == 1 => return (own[0].fetch_add(1, SeqCst), Fate::Answer(ERROR)).1,
            count if count % 64 == 30 => return (own[1].fetch_add(1, SeqCst), Fate::Swallow).1,
            _ => {}
        }
        Fate::Pass
    });
    there.ok("fs restore --name ${N}b ${N}s");
    let vm = Vm { firesteel: there.firesteel, name: format!("{}b", there.prefix) };
    check(&vm);
    check(&vm.fork());
    eventually(|| !here.ok("firesteel store prune 2>&1").contains("Kept"));
    link.judge(|_| Fate::Cut);
    check(&vm);
    check(&vm.fork());
    assert!(faults.iter().all(|count| count.load(SeqCst) > 0), "{faults:?}");
}

#[test]
fn a_long_outage_pauses_a_vm_until_the_store_is_back() {
    let Pair { here, there, link } = &Pair::new();
    let sums = here.ok(
        "idle a; within a 'for file in /dev/shm/data /data; do head -c 8m /dev/urandom | tee $file | md5sum; done; sync'
        within a 'echo 3 >/proc/sys/vm/drop_caches' || true
        fs snapshot create ${N}a ${N}s; fs snapshot push ${N}s",
    );
    // Without its hints, a keeper fetches nothing ahead until that request has failed for good.
    let is_down = Arc::new(AtomicBool::new(false));
    let own = is_down.clone();
    link.judge(move |it| match String::from_utf8_lossy(&it.bytes[..it.bytes.len().min(100)]) {
        _ if own.load(SeqCst) => Fate::Cut,
        line if line.contains("/hints/") => Fate::Swallow,
        _ => Fate::Pass,
    });
    there.ok("fs restore --name ${N}b ${N}s");
    is_down.store(true, SeqCst);
    let vm = Vm { firesteel: there.firesteel, name: format!("{}b", there.prefix) };
    let reader =
        vm.command(&["exec"]).args(["sh", "-c", "md5sum </dev/shm/data; md5sum </data"]).spawn();
    eventually(|| vm.inspect()["status"] == "paused");
    assert!(vm.inspect()["paused_because"].as_str().unwrap().contains("cannot read s3://bucket/"));
    there.ok("firesteel ps | grep 'Paused (it is waiting for the store)'");
    there.fails("fs snapshot create ${N}b ${N}t", "is paused: it is waiting for the store");
    link.judge(|_| Fate::Pass);
    assert_eq!(reader.finish().succeeds(), sums);
    assert_eq!(vm.inspect()["status"], "running");

    // A start does not wait.
    here.ok("fs snapshot create ${N}a ${N}u; fs snapshot push ${N}u");
    there.ok("fs snapshot pull --lazy ${N}u");
    link.judge(|_| Fate::Cut);
    there.fails("fs restore --name ${N}c ${N}u", "cannot read s3://bucket/");
    there.ok("not fs inspect ${N}c");
}
