//! Making sandboxes, and their life cycle.

use std::io::Write;

use firesteel_testkit::Signal;
use serde_json::{Value, json};

use super::{Server, bytes, events, eventually, parsed};

#[test]
fn a_sandbox_goes_through_every_status_and_each_is_an_event() {
    let server = Server::start("");
    let (api, news) = (&server.api, events(server.api.send("GET", "/v1/events", b"")));
    let it = api.create(json!({ "image": "busybox", "name": "one", "env": { "A": "b" }, "user": "app", "workdir": "/tmp", "labels": { "team": "x" } }));
    assert_eq!(api.sh("/v1/sandboxes/one", "echo $A $(whoami) $PWD | tee kept"), "b app /tmp\n");
    let change = |verb: &str| api.ok(&format!("POST {it}/{verb}"), json!({}))["status"].clone();
    assert_eq!(change("pause"), "paused");
    api.refuses(&format!("POST {it}/exec"), json!({ "command": ["true"] }), "wrong_state: paused");
    assert_eq!(
        ["resume", "sleep", "wake", "stop", "start"].map(change),
        ["running", "asleep", "running", "stopped", "running"]
    );
    let changed = api.ok(
        &format!("PATCH {it}"),
        json!({ "cpus": 2, "memory_mib": 512, "labels": { "more": "y" }, "env": { "A": "c" } }),
    );
    assert_eq!(
        (&changed["memory_mib"], &changed["labels"]),
        (&json!(512), &json!({ "more": "y", "team": "x" }))
    );
    assert_eq!(api.sh(&it, "cat kept; nproc; echo $A"), "b app /tmp\n2\nc\n");
    api.refuses(
        "POST /v1/sandboxes",
        json!({ "image": "busybox", "name": "one" }),
        "name_taken: one",
    );
    api.ok(&format!("DELETE {it}"), Value::Null);
    api.refuses(&format!("GET {it}"), Value::Null, "not_found: no sandbox");

    let seen = Vec::from_iter(news.take(8));
    let kinds =
        |all: &[Value]| Vec::from_iter(all.iter().map(|it| it["type"].as_str().unwrap())).join(" ");
    assert_eq!(kinds(&seen), "running paused running asleep running stopped running removed");
    let resumed = api
        .attempt("GET", "/v1/events", &[("Last-Event-ID", &seen[5]["id"].to_string())], b"")
        .unwrap();
    assert_eq!(Vec::from_iter(events(resumed).take(2)), seen[6..]);
    assert_eq!(
        kinds(&Vec::from_iter(events(api.send("GET", "/v1/events?after=1", b"")).take(2))),
        "gap running"
    );
}

#[test]
fn forks_snapshots_and_rollbacks_keep_what_they_should() {
    let server = Server::start("");
    let (api, it) = (
        &server.api,
        server.api.create(json!({ "dockerfile": "FROM busybox\nRUN echo built >/file" })),
    );
    assert_eq!(
        api.ok(&format!("POST {it}/snapshots"), json!({ "name": "saved" }))["has_memory"],
        true
    );
    api.sh(&it, "echo later >/file");
    api.ok(
        &format!("POST {it}/fork"),
        json!({ "count": 2, "name": "twin", "labels": { "kind": "twin" } }),
    );
    assert_eq!(api.sh("/v1/sandboxes/twin-2", "cat /file"), "later\n");
    assert_eq!(api.sh(&api.create(json!({ "snapshot": "saved" })), "cat /file"), "built\n");
    let undo =
        api.ok(&format!("POST {it}/rollback"), json!({ "snapshot": "saved" }))["undo"].clone();
    assert_eq!(api.sh(&it, "cat /file"), "built\n");
    assert_eq!(api.sh(&api.create(json!({ "snapshot": undo })), "cat /file"), "later\n");
    api.ok("DELETE /v1/snapshots/saved", Value::Null);
    assert_eq!(api.get("/v1/snapshots")["items"][0]["name"], undo);

    let first = api.get("/v1/sandboxes?limit=3");
    let rest = api.get(&format!("/v1/sandboxes?limit=3&after={}", first["next"].as_str().unwrap()));
    assert_eq!([&first, &rest].map(|page| page["items"].as_array().unwrap().len()), [3, 2]);
    assert_eq!((&rest["next"], &first["items"][0]["id"]), (&Value::Null, &api.get(&it)["id"]));
    assert_eq!(api.get("/v1/sandboxes?label=kind%3Dtwin")["items"].as_array().unwrap().len(), 2);
}

#[test]
fn the_command_line_and_the_socket_see_the_same_vms() {
    let server = Server::start("");
    let script = r#"call() { curl -fsS --unix-socket $FIRESTEEL_HOME/server.sock "http://localhost/v1/$1" "${@:2}"; }
        stat -c %a $FIRESTEEL_HOME/server.sock
        for word in first second; do
            idle a -e WORD=$word; call sandboxes/${N}a/exec -d '{"command": ["env"]}' | grep -o =$word; fs rm -f ${N}a
        done
        call sandboxes -d '{"image": "busybox", "name": "'${N}b'"}' >/dev/null; within b 'echo reached'
        firesteel serve --emulate 2>&1 | grep -o 'another server' || true"#;
    assert_eq!(server.place.ok(script), "600\n=first\n=second\nreached\nanother server\n");
    server.api.create(json!({ "image": "busybox", "name": "theirs" }));
    assert_eq!(
        server.place.ok(
            "firesteel --tenant acme exec theirs echo hi; firesteel ps -a | grep -c theirs || true"
        ),
        "hi\n0\n"
    );
}

#[test]
fn a_key_gives_the_same_sandbox_even_after_a_kill() {
    let mut server = Server::start("");
    let api = server.api.clone();
    let create = |body: &str| {
        parsed(
            api.attempt(
                "POST",
                "/v1/sandboxes",
                &[("Idempotency-Key", "k"), ("Connection", "close")],
                body.as_bytes(),
            )
            .unwrap(),
        )
    };
    let wish = r#"{"image": "busybox"}"#;
    let [first, second] = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| create(wish))).map(|it| it.join().unwrap())
    });
    assert_eq!((first.0, &first), (201, &second));
    server.end(Signal::KILL);
    server.run();
    assert_eq!(create(r#"{"image": "busybox", "cpus": 2}"#).1["code"], "key_reused");
    assert_eq!(create(wish), first);
    assert_eq!(api.get("/v1/sandboxes")["items"], json!([first.1]));
}

#[test]
fn secrets_reach_processes_and_nothing_else() {
    let server = Server::start("");
    let (api, command) = (&server.api, ["sh", "-c", "echo got $KEY; echo oops >&2; sleep 3600"]);
    let it = api.create(json!({ "image": "busybox", "name": "keeper", "command": command, "secrets": { "KEY": "hunter2-x" } }));
    eventually(|| {
        bytes(api.send("GET", &format!("{it}/logs?stream=stdout"), b"")) == b"got *********\n"
    });
    assert_eq!(
        api.ok(&format!("PATCH {it}/secrets"), json!({ "MORE": "hunter2-y" }))["names"],
        json!(["KEY", "MORE"])
    );
    api.ok(&format!("POST {it}/sleep"), json!({}));
    assert_eq!(api.sh(&it, "echo $KEY $MORE"), "hunter2-x hunter2-y\n");
    api.ok(&format!("POST {it}/fork"), json!({ "name": "copy" }));
    assert_eq!(api.sh("/v1/sandboxes/copy", "echo ${KEY:-none}"), "none\n");
    api.ok(&format!("POST {it}/snapshots"), json!({}));
    let shown = server.place.ok("export FIRESTEEL_TENANT=acme; firesteel inspect keeper; firesteel logs keeper; firesteel snapshot ls --json; cat $FIRESTEEL_HOME/platform/audit.log");
    let all = [shown, api.get("/v1/sandboxes").to_string(), server.log()].concat();
    assert!(
        all.contains("/secrets")
            && !all.contains("hunter2")
            && !all.contains(api.token.as_ref().unwrap())
    );
    assert_eq!(
        api.ok(&format!("PATCH {it}/secrets"), json!({ "KEY": null }))["names"],
        json!(["MORE"])
    );
}

#[test]
fn one_whose_caller_has_gone_before_the_answer_is_removed() {
    let server = Server::start("");
    let (api, wish) = (&server.api, r#"{"image": "busybox", "name": "unwanted"}"#);
    let births = server.place.firesteel.home().join("platform/tenants/acme/births");
    api.ok(&format!("DELETE {}", api.busybox()), Value::Null);
    let count = || std::fs::read_dir(&births).unwrap().count();
    eventually(|| count() == 0);
    // The server waits for this lock, and so cannot answer before the caller has gone.
    let images =
        std::fs::File::open(server.place.firesteel.home().join("images/tenants/acme/lock"))
            .unwrap();
    images.lock().unwrap();
    let mut stream = std::net::TcpStream::connect(&api.url["http://".len()..]).unwrap();
    let (token, length) = (api.token.as_ref().unwrap(), wish.len());
    write!(stream, "POST /v1/sandboxes HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n\r\n{wish}").unwrap();
    eventually(|| count() == 1);
    drop(stream);
    eventually(|| server.log().contains(r#""status":null"#));
    drop(images);
    eventually(|| count() == 0);
    assert_eq!(server.place.ok("firesteel --tenant acme ps -aq"), "");
}
