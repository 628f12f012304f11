//! Templates and pools.

use std::time::SystemTime;

use firesteel_testkit::Signal;
use serde_json::{Value, json};

use super::{Server, bytes, eventually, parsed};

#[test]
fn a_pool_leases_each_live_vm_once_and_refills() {
    let mut server = Server::start("");
    let (api, figures) = (server.api.clone(), server.token("--scope metrics"));
    let definition = json!({ "image": "busybox", "setup": ["echo set >/up"], "start": "sleep 1; touch /dev/shm/ready; sleep 3600", "ready": "[ -e /dev/shm/ready ]" });
    let snapshot = api.ok("PUT /v1/templates/t", definition)["snapshot"].clone();
    let vms = |server: &Server| {
        Vec::from_iter(server.place.ok("firesteel --tenant acme ps -aq").lines().map(String::from))
    };
    let is_full = || api.get("/v1/pools/t")["ready"] == 2;
    let leases = |count: u32| {
        String::from_utf8(bytes(figures.send("GET", "/metrics", b"")))
            .unwrap()
            .contains(&format!("start_seconds_count{{from=\"pool\"}} {count}\n"))
    };
    api.ok("PUT /v1/pools/t", json!({ "size": 2 }));
    eventually(is_full);
    assert_eq!(api.get("/v1/sandboxes")["items"], json!([]));

    let (waiting, first) = (vms(&server), api.create(json!({ "template": "t" })));
    assert!(waiting.iter().any(|id| first.ends_with(id)) && leases(1));
    let before = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(api.sh(&first, "date +%s").trim().parse::<u64>().unwrap() + 2 >= before);
    assert_eq!(api.sh(&first, "cat /up /dev/shm/ready; touch /used"), "set\n");
    api.ok(&format!("DELETE {first}"), Value::Null);

    eventually(is_full);
    server.place.ok("mkdir code; echo mounted >code/file; tar -czf code.tgz -C code .");
    let (_, disk) = parsed(api.send(
        "POST",
        "/v1/disks",
        &std::fs::read(server.place.folder.path().join("code.tgz")).unwrap(),
    ));
    let wish = json!({ "template": "t", "code_disks": [{ "disk": disk["id"], "path": "/app" }], "secrets": { "S": "secret" }, "env": { "E": "e" }, "network": { "offline": true } });
    let second = api.create(wish);
    assert_eq!(api.sh(&second, "cat /app/file; echo $S $E; [ ! -e /used ]"), "mounted\nsecret e\n");
    assert!(leases(2) && api.get(&second)["network"]["offline"] == true);

    eventually(is_full);
    let dead = Vec::from_iter(vms(&server).into_iter().filter(|id| !second.ends_with(id)));
    server.place.ok(&format!("fs --tenant acme kill {}", dead.join(" ")));
    let third = api.create(json!({ "template": "t" }));
    assert_eq!(api.sh(&third, "cat /up"), "set\n");
    eventually(|| is_full() && vms(&server).len() == 4);

    api.refuses("DELETE /v1/templates/t", Value::Null, "wrong_state: has a pool");
    api.refuses(
        &format!("DELETE /v1/snapshots/{}", snapshot.as_str().unwrap()),
        Value::Null,
        "wrong_state: template",
    );
    api.ok("PUT /v1/templates/t", json!({ "image": "busybox", "setup": ["echo new >/up"] }));
    assert_eq!(api.sh(&api.create(json!({ "template": "t" })), "cat /up"), "new\n");
    server.end(Signal::TERM);
    assert_eq!(vms(&server).len(), 3);
}

#[test]
fn a_pool_that_cannot_fill_says_why_and_shrinks_when_told() {
    let server = Server::start("");
    server.api.ok("PUT /v1/templates/t", json!({ "image": "busybox" }));
    server.token("--tenant acme --max-sandboxes 2").ok("PUT /v1/pools/t", json!({ "size": 3 }));
    eventually(|| {
        server.api.get("/v1/pools/t")["error"].as_str().is_some_and(|it| it.contains("at most 2"))
    });
    let count = || server.place.ok("firesteel --tenant acme ps -aq | wc -l");
    server.place.ok(&server.afar("fs pool set t 1"));
    eventually(|| count() == "1\n");
    server.place.ok(&server.afar("firesteel pool ls | grep -E '^t +1 +1'; fs pool rm t"));
    eventually(|| count() == "0\n");
}
