//! Many cycles at once, while pooled VMs and the server are killed.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use firesteel_testkit::{Firesteel, Signal, User, on_kvm_host};
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};

use super::{Api, Server, eventually};
use crate::workplace::Workplace;

const AT_ONCE: usize = 16;

/// As a client would, it sends again what has had no answer. It also says whether it had to.
fn persist(api: &Api, method: &str, path: &str, key: &str, body: Value) -> (u16, Value, bool) {
    for attempt in 0..3000 {
        let response =
            api.attempt(method, path, &[("Idempotency-Key", key)], body.to_string().as_bytes());
        if let Ok((status, Ok(text))) =
            response.map(|mut it| (it.status().as_u16(), it.body_mut().read_to_string()))
            && status != 503
        {
            return (status, serde_json::from_str(&text).unwrap_or_default(), attempt > 0);
        }
        thread::sleep(Duration::from_millis(100));
    }
    panic!("{method} {path} gets no answer");
}

/// Gives the sandbox's id, and whether its command has run.
fn cycle(api: &Api, number: usize) -> (String, bool) {
    let (status, sandbox, _) = persist(
        api,
        "POST",
        "/v1/sandboxes",
        &format!("create {number}"),
        json!({ "template": "t" }),
    );
    assert_eq!(status, 201, "{sandbox}");
    let id = sandbox["id"].as_str().unwrap();
    let (it, script) = (format!("/v1/sandboxes/{id}"), format!("touch /tmp/{number}; ls /tmp"));
    let (status, result, _) = persist(
        api,
        "POST",
        &format!("{it}/exec"),
        &format!("exec {number}"),
        json!({ "command": ["sh", "-c", script] }),
    );
    assert!(status != 200 || result["stdout"] == format!("{number}\n"), "{result}");
    let (removal, error, was_sent_again) = persist(api, "DELETE", &it, "-", Value::Null);
    assert!(removal == 204 || removal == 404 && was_sent_again, "{error}");
    (id.into(), status == 200)
}

fn soak(cycles: usize) {
    let firesteel = Firesteel::private(User::Current);
    let mut server = Server::in_place(Workplace::of(&firesteel), "--pool-starts 4");
    let (api, lasting, vms) =
        (server.api.clone(), server.api.busybox(), firesteel.home().join("state/tenants/acme/vms"));
    api.ok("PUT /v1/templates/t", json!({ "image": "busybox" }));
    api.sh(&lasting, "echo kept >/dev/shm/file");
    let files = |server: &Server| {
        server.place.ok("cd $FIRESTEEL_HOME; fs --tenant acme ps; find . -not -path '*/pools*' -not -name sandboxes | sort")
    };
    // Those that a killed server has left are this test's children, which it does not reap.
    let processes = |server: &Server| {
        server
            .place
            .ok("{ cat /proc/[0-9]*/stat 2>/dev/null || true; } | grep -cE '[(](firesteel|exe)[)] [^Z]'")
    };
    let before = (files(&server), processes(&server), server.descriptors());
    api.ok("PUT /v1/pools/t", json!({ "size": AT_ONCE }));
    eventually(|| api.get("/v1/pools/t")["ready"] == AT_ONCE);

    let (next, mut killed, mut restarts, mut random) =
        (AtomicUsize::new(0), BTreeSet::new(), 0, 1u64);
    let results = thread::scope(|scope| {
        let work = || {
            Vec::from_iter(
                std::iter::repeat_with(|| next.fetch_add(1, SeqCst))
                    .take_while(|&it| it < cycles)
                    .map(|it| cycle(&api, it)),
            )
        };
        killed.extend(kill_unclaimed(&firesteel, &vms));
        let workers = [(); AT_ONCE].map(|()| scope.spawn(work));
        let mut due = 0;
        while !workers.iter().all(|it| it.is_finished()) {
            thread::sleep(Duration::from_millis(50));
            if next.load(SeqCst) < due {
                continue;
            }
            random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            due = next.load(SeqCst) + 1 + (random >> 33) as usize % cycles.isqrt();
            if killed.len() > 2 * restarts || random >> 62 == 0 {
                server.end(Signal::KILL);
                server.run();
                restarts += 1;
                println!("killed the server in cycle {}", next.load(SeqCst));
                continue;
            }
            // The server stands still meanwhile, so the VM is surely not yet anyone's when it dies.
            server.process.iter().for_each(|it| it.signal(Signal::STOP));
            killed.extend(kill_unclaimed(&firesteel, &vms));
            server.process.iter().for_each(|it| it.signal(Signal::CONT));
        }
        Vec::from_iter(workers.into_iter().flat_map(|it| it.join().unwrap()))
    });
    println!(
        "{} cycles, {restarts} kills of the server and {} of VMs",
        results.len(),
        killed.len()
    );
    assert!(restarts > 0 && !killed.is_empty());
    assert_eq!(BTreeSet::from_iter(results.iter().map(|it| &it.0)).len(), cycles);
    let failed = Vec::from_iter(results.iter().filter(|it| !it.1 || killed.contains(&it.0)));
    assert!(failed.is_empty(), "{failed:?}, of which these were killed: {killed:?}");

    persist(&api, "DELETE", "/v1/pools/t", "-", Value::Null);
    eventually(|| {
        std::fs::read_dir(firesteel.home().join("platform/tenants/acme/births")).unwrap().count()
            == 0
    });
    assert_eq!(api.get("/v1/sandboxes")["items"].as_array().unwrap().len(), 1);
    assert_eq!(api.sh(&lasting, "cat /dev/shm/file"), "kept\n");
    assert_eq!(files(&server), before.0);
    eventually(|| processes(&server) == before.1 && server.descriptors() <= before.2);
}

/// Kills the keeper of a VM that is waiting in the pool, and gives its id.
fn kill_unclaimed(firesteel: &Firesteel, vms: &std::path::Path) -> Option<String> {
    let records = std::fs::read_dir(vms)
        .unwrap()
        .flatten()
        .flat_map(|it| std::fs::read(it.path().join("vm.json")));
    let waiting = records.flat_map(|it| serde_json::from_slice::<Value>(&it)).find(|vm| {
        let mark = vm["spec"]["labels"]["firesteel.birth"]
            .as_str()
            .unwrap_or_default()
            .split(' ')
            .next()
            .unwrap();
        vm["spec"]["labels"]["firesteel.pool"] == "t"
            && firesteel.home().join("platform/tenants/acme/births").join(mark).is_file()
    })?;
    let name = waiting["spec"]["name"].as_str()?;
    let lock = std::fs::File::open(vms.join(name).join("alive")).ok()?;
    let holder = || {
        rustix::process::fcntl_getlk(&lock, &rustix::process::FlockType::WriteLock.into()).unwrap()
    };
    let keeper: Pid = holder()?.pid?;
    kill_process(keeper, Signal::KILL).ok()?;
    eventually(|| {
        std::fs::read_to_string(format!("/proc/{}/stat", keeper.as_raw_pid()))
            .map_or(true, |it| it.contains(") Z "))
    });
    waiting["id"].as_str().map(String::from)
}

#[test]
#[ignore = "under emulation it takes ten minutes"]
fn a_short_soak_loses_and_leaks_nothing() {
    on_kvm_host(|| soak(80));
}

#[test]
#[ignore = "under emulation it takes an hour"]
fn a_long_soak_loses_and_leaks_nothing() {
    on_kvm_host(|| soak(2000));
}
