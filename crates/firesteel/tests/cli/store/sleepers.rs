//! VMs that fall asleep on one host and wake on another.

use firesteel_testkit::Fate;

use super::Pair;

const OUT_OF_DATE: &str = "another host has had the VM $Na since";

#[test]
fn a_sleeping_vm_wakes_on_any_host_but_never_on_two() {
    let Pair { here, there, link } = &Pair::new();
    let id = here.ok("idle a; within a 'echo 1 >/dev/shm/count; hostname'; fs sleep ${N}a");
    let add = "within a 'read n </dev/shm/count; echo $((n + 1)) | tee /dev/shm/count'";
    assert_eq!(there.ok(&format!("fs wake ${{N}}a; within a hostname; {add}")), format!("{id}2\n"));
    for command in ["wake ${N}a", "exec ${N}a true", "start --cold ${N}a"] {
        here.fails(&format!("fs {command}"), OUT_OF_DATE);
    }

    there.ok("fs sleep ${N}a");
    here.fails("within a true", OUT_OF_DATE);
    assert_eq!(here.ok(&format!("fs wake ${{N}}a; {add}; fs sleep ${{N}}a")), "3\n");
    let woken = std::thread::scope(|scope| {
        let tries =
            [here, there].map(|place| scope.spawn(|| place.run("fs wake ${N}a").status.success()));
        tries.map(|it| it.join().unwrap())
    });
    assert_ne!(woken[0], woken[1]);
    let (winner, loser) = if woken[0] { (here, there) } else { (there, here) };
    assert_eq!(winner.ok(&format!("{add}; fs sleep ${{N}}a")), "4\n");
    loser.ok("not fs inspect ${N}a || fs rm -f ${N}a; firesteel store ls | grep \"${N}a (free)\"");

    there.ok("fs wake ${N}a; fs sleep ${N}a");
    link.judge(|_| Fate::Cut);
    there.fails("within a true", "cannot make sure that no other host has the VM");
    link.judge(|_| Fate::Pass);
    assert_eq!(there.ok(&format!("{add}; fs rm -f ${{N}}a; firesteel store ls -q")), "5\n");
}

#[test]
fn a_vm_with_something_of_its_hosts_sleeps_there_alone() {
    let Pair { here, .. } = &Pair::new();
    assert_eq!(
        here.ok("idle a -v ${N}v:/v; fs sleep ${N}a; firesteel store ls -q; within a 'echo up'"),
        "up\n"
    );
}
