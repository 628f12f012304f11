//! Sleeping when idle, and expiring.

use firesteel_testkit::Signal;
use serde_json::{Value, json};

use super::{Server, events, eventually};

#[test]
fn an_idle_sandbox_sleeps_and_many_callers_wake_it_once() {
    let server = Server::start("");
    let (api, it) = (
        &server.api,
        server.api.create(json!({ "image": "busybox", "lifetime": { "idle_seconds": 1 } })),
    );
    assert_eq!(api.sh(&it, "sleep 4; echo kept >/dev/shm/file; echo undisturbed"), "undisturbed\n");
    eventually(|| api.get(&it)["status"] == "asleep");
    let news = events(api.send("GET", "/v1/events", b""));
    std::thread::scope(|scope| {
        (0..8).for_each(|_| {
            _ = scope.spawn(|| assert_eq!(api.sh(&it, "cat /dev/shm/file"), "kept\n"))
        })
    });
    assert_eq!(Vec::from_iter(news.take(2).map(|it| it["type"].clone())), ["running", "asleep"]);
}

#[test]
fn use_renews_a_ttl_and_a_restart_keeps_it() {
    let mut server = Server::start("");
    let (api, lasting) = (server.api.clone(), server.api.busybox());
    let it = api.create(json!({ "image": "busybox", "lifetime": { "ttl_seconds": 3600 } }));
    api.ok(&format!("PATCH {it}"), json!({ "lifetime": { "ttl_seconds": 5 } }));
    (0..4).for_each(|_| _ = api.sh(&it, "sleep 2"));
    server.end(Signal::KILL);
    server.run();
    let expired = events(api.attempt("GET", "/v1/events?after=0", &[], b"").unwrap())
        .find(|it| it["type"] == "expired")
        .unwrap();
    assert!(it.ends_with(expired["sandbox"].as_str().unwrap()));
    api.refuses(&format!("GET {it}"), Value::Null, "not_found: no sandbox");
    assert_eq!(api.sh(&lasting, "echo here"), "here\n");
}
