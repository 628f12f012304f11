//! Files, archives, watching and git.

use std::io::Write;
use std::net::TcpStream;

use firesteel_testkit::Image;
use serde_json::{Value, json};

use super::{Server, bytes, events, eventually, parsed};

#[test]
fn files_are_written_read_listed_moved_and_removed() {
    let server = Server::start("");
    let (api, it) = (&server.api, server.api.create(json!({ "image": "busybox", "user": "app" })));
    let content = Vec::from_iter((0..3_000_001u32).map(|it| (it % 251) as u8));
    let (_, written) =
        parsed(api.send("PUT", &format!("{it}/files?path=/new/deep/a%20b&mode=750"), &content));
    assert_eq!(
        [&written["name"], &written["mode"], &written["size"]],
        [&json!("a b"), &json!("750"), &json!(3_000_001)]
    );
    assert!(bytes(api.send("GET", &format!("{it}/files?path=/new/deep/a%20b"), b"")) == content);
    assert_eq!(
        api.sh(&it, "cd /new; stat -c %U . deep/*; touch c d; ln -s c link; mkfifo pipe"),
        "app\napp\n"
    );
    api.send("PUT", &format!("{it}/files?path=/new/link"), b"through");
    assert_eq!(api.get(&format!("{it}/files/stat?path=/new/link"))["target"], "c");
    api.ok(&format!("POST {it}/files/chmod"), json!({ "path": "/new/c", "mode": "600" }));
    api.refuses(
        &format!("POST {it}/files/move"),
        json!({ "from": "/new/c", "to": "/new/d" }),
        "name_taken: exists",
    );
    api.ok(
        &format!("POST {it}/files/move"),
        json!({ "from": "/new/c", "to": "/new/d", "replace": true }),
    );
    api.ok(&format!("POST {it}/files/mkdir"), json!({ "path": "/new/e/f" }));
    assert_eq!(api.sh(&it, "stat -c %a /new/d; cat /new/d"), "600\nthrough");
    let page = api.get(&format!("{it}/files/list?path=/new&after=d&limit=2"));
    assert_eq!(
        [&page["items"][0]["name"], &page["items"][1]["type"], &page["next"]],
        ["deep", "folder", "e"]
    );
    api.refuses(&format!("GET {it}/files?path=/new/pipe"), Value::Null, "failed: no regular file");
    api.refuses(&format!("GET {it}/files?path=/nothing"), Value::Null, "not_found: /nothing");
    api.refuses(&format!("GET {it}/files?path=relative"), Value::Null, "invalid_request: slash");

    let tar = bytes(api.send("GET", &format!("{it}/archive?path=/new/deep"), b""));
    assert_eq!(api.send("PUT", &format!("{it}/archive?path=/other"), &tar).status(), 204);
    api.sh(&it, "cmp /new/deep/* /other/deep/*");
    api.refuses(&format!("DELETE {it}/files?path=/new"), Value::Null, "wrong_state: not empty");
    api.ok(&format!("DELETE {it}/files?path=/new&recursive=true"), Value::Null);
    api.refuses(&format!("GET {it}/archive?path=/new"), Value::Null, "not_found: /new");
}

#[test]
fn an_upload_that_breaks_off_changes_nothing() {
    let server = Server::start("");
    let (api, it) = (&server.api, server.api.busybox());
    api.send("PUT", &format!("{it}/files?path=/work/file"), b"old");
    let mut stream = TcpStream::connect(&api.url["http://".len()..]).unwrap();
    let token = api.token.as_ref().unwrap();
    write!(stream, "PUT {it}/files?path=/work/file HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nContent-Length: 99\r\n\r\nnew").unwrap();
    eventually(|| api.sh(&it, "ls -A /work").contains(".upload"));
    drop(stream);
    eventually(|| api.sh(&it, "ls -A /work; cat /work/file") == "file\nold");
}

#[test]
fn a_watch_follows_new_folders() {
    let server = Server::start("");
    let (api, it) = (&server.api, server.api.busybox());
    let mut changes =
        events(api.send("GET", &format!("{it}/files/watch?path=/tmp&recursive=true"), b""));
    api.sh(&it, "mkdir /tmp/a");
    assert_eq!(changes.next().unwrap(), json!({ "type": "created", "path": "/tmp/a" }));
    api.sh(&it, "cd /tmp/a; echo >b; chmod 600 b; rm b");
    let kinds = changes
        .take(4)
        .inspect(|it| assert_eq!(it["path"], "/tmp/a/b"))
        .map(|it| it["type"].clone());
    assert_eq!(Vec::from_iter(kinds), ["created", "written", "attributes", "removed"]);
}

#[test]
fn git_clones_and_tells_what_has_changed() {
    let server = Server::start("--public-image debian-workshop");
    let (api, it) = (
        &server.api,
        server.api.create(json!({ "image": server.place.firesteel.load(Image::WORKSHOP) })),
    );
    let commit = "git -c user.name=a -c user.email=a@example.com commit -qam";
    api.sh(&it, &format!("git init -qb trunk /origin; cd /origin; echo 1 >'a b'; echo 2 >c; git add .; {commit} one"));
    let cloned = api.ok(
        &format!("POST {it}/git/clone"),
        json!({ "url": "file:///origin", "path": "/work", "depth": 1, "password": "hunter2" }),
    );
    assert_eq!([&cloned["branch"], &cloned["upstream"]], ["trunk", "origin/trunk"]);
    api.sh(&it, &format!("cd /work; ! grep -r Basic .git/config; echo 3 >c; {commit} two; git mv 'a b' 'd e'; echo 4 >c; touch 'f g'"));
    let status = api.get(&format!("{it}/git/status?path=/work"));
    let file = |path: &str, status: &str, from: Option<&str>| json!({ "path": path, "status": status, "renamed_from": from });
    assert_eq!(
        status["files"],
        json!([file("c", ".M", None), file("d e", "R.", Some("a b")), file("f g", "??", None)])
    );
    assert_eq!(status["ahead"], 1);
    api.refuses(
        &format!("POST {it}/git/clone"),
        json!({ "url": "--upload-pack=touch /x", "path": "/other" }),
        "failed: git has failed",
    );
}
