//! Tokens, tenants, scopes, quotas and policies.

use std::net::TcpListener;

use serde_json::{Value, json};

use super::{Api, Server, events, eventually, parsed};

#[test]
fn every_route_refuses_no_token_an_expired_one_and_another_tenants() {
    let server = Server::start("");
    let (api, expired, rival) = (
        &server.api,
        server.token("--tenant acme --expires 0"),
        server.token("--tenant rival --scope run,manage"),
    );
    let (anyone, reader) =
        (Api { token: None, ..api.clone() }, server.token("--tenant acme --scope read"));
    let it = api.create(json!({ "image": "busybox", "name": "ours" }));
    api.ok(&format!("POST {it}/snapshots"), json!({ "name": "ours" }));
    api.ok("POST /v1/volumes", json!({ "name": "ours" }));
    let image = api.ok(
        "POST /v1/builds",
        json!({ "dockerfile": "FROM busybox\nENV PRIVATE=ours", "tags": ["ours"] }),
    )["id"]
        .clone();
    api.ok("PUT /v1/templates/ours", json!({ "image": "ours" }));
    api.ok("PUT /v1/pools/ours", json!({ "size": 1 }));
    api.ok("PUT /v1/stacks/ours", json!({ "compose": "services: {a: {image: ours, command: sleep 3600, stop_grace_period: 0s}}" }));
    let holdings = || {
        ["sandboxes", "snapshots", "volumes", "images", "templates", "stacks"]
            .map(|kind| api.get(&format!("/v1/{kind}")))
    };
    let (before, document) = (holdings(), anyone.get("/openapi.json"));

    let methods = document["paths"].as_object().unwrap().iter().flat_map(|(path, all)| {
        all.as_object().unwrap().keys().map(move |it| (it.to_uppercase(), &**path))
    });
    let routes = Vec::from_iter(
        methods.chain([("GET".into(), "/v1/engine")]).filter(|it| it.1 != "/healthz"),
    );
    assert!(routes.len() > 60);
    for (method, route) in routes {
        let line = &format!(
            "{method} {}",
            route.replace("/v1/sandboxes/{id}", &it).replace("{name}", "ours")
        );
        anyone.refuses(line, json!({}), "unauthorized: token");
        expired.refuses(line, json!({}), "expired: token");
        if method != "GET" || route.contains("}/") {
            reader.refuses(line, json!({}), "forbidden: scope");
        }
        let body = match route {
            "/v1/volumes/{name}" => json!({ "size_mib": 100000 }),
            "/v1/pools/{name}" => json!({ "size": 2 }),
            "/v1/images/{name}/tags" | "/v1/stacks/{name}/fork" => json!({ "name": "stolen" }),
            _ => json!({}),
        };
        match (&*method, route) {
            // These would make the rival's own.
            ("PUT", "/v1/templates/{name}" | "/v1/stacks/{name}") => {
                rival.refuses(line, body, "invalid_request: ")
            }
            ("PUT", "/v1/pools/{name}") | (_, "/v1/templates/{name}") => {
                rival.refuses(line, body, "template_not_found: ")
            }
            _ if route.contains('{') => rival.refuses(line, body, "not_found: "),
            ("GET", "/v1/events") => {}
            _ => assert!(!rival.call(line, body).1.to_string().contains("ours"), "{line}"),
        }
    }
    for wish in [
        json!({ "image": "ours" }),
        json!({ "image": image }),
        json!({ "snapshot": "ours" }),
        json!({ "template": "ours" }),
        json!({ "dockerfile": "FROM ours" }),
    ] {
        assert!(rival.call("POST /v1/sandboxes", wish).0 >= 400);
    }
    let theirs = rival.create(json!({ "image": "busybox", "name": "ours" }));
    let first = events(rival.send("GET", "/v1/events?after=0", b"")).nth(1).unwrap();
    assert!(theirs.ends_with(first["sandbox"].as_str().unwrap()));
    assert_eq!(
        holdings().map(|it| it["items"].as_array().unwrap().len()),
        before.map(|it| it["items"].as_array().unwrap().len())
    );
    assert_eq!(api.sh(&it, "echo well"), "well\n");
}

#[test]
fn a_revoked_token_ends_at_once_and_is_stored_only_as_a_hash() {
    let server = Server::start("");
    let token = server.place.ok("firesteel token create ${N}t; firesteel token ls | grep -E \"^${N}t +${N}t +run,manage\" >&2").trim().to_owned();
    server.place.ok(&format!("not grep -rF {token} $FIRESTEEL_HOME/platform"));
    let api = Api { token: Some(token), ..server.api.clone() };
    api.refuses("GET /metrics", Value::Null, "forbidden: metrics");
    let news = events(api.send("GET", "/v1/events", b""));
    server
        .place
        .ok("fs token revoke ${N}t; grep ${N}t $FIRESTEEL_HOME/platform/audit.log | grep /metrics");
    api.refuses("GET /v1/sandboxes", Value::Null, "unauthorized: revoked");
    assert_eq!(news.count(), 0);
}

#[test]
fn quotas_hold_for_requests_that_come_at_once() {
    let server = Server::start("");
    let api = server.token("--tenant acme --max-sandboxes 3 --max-cpus 1 --max-memory 300m");
    let create = || api.call("POST /v1/sandboxes", json!({ "image": "busybox" }));
    let all = std::thread::scope(|scope| {
        [(); 6].map(|()| scope.spawn(create)).map(|it| it.join().unwrap())
    });
    assert_eq!(all.iter().filter(|it| it.1["code"] == "quota_exceeded").count(), 3, "{all:?}");
    let it = format!("/v1/sandboxes/{}", all.iter().find_map(|it| it.1["id"].as_str()).unwrap());
    api.refuses(&format!("POST {it}/fork"), json!({}), "quota_exceeded: at most 3");
    api.refuses(&format!("PATCH {it}"), json!({ "memory_mib": 512 }), "quota_exceeded: 300 MiB");
    server.token("--tenant acme --max-storage 1k").refuses(
        &format!("POST {it}/snapshots"),
        json!({}),
        "quota_exceeded: storage",
    );
    api.ok(&format!("DELETE {it}"), Value::Null);
    api.refuses(
        "POST /v1/sandboxes",
        json!({ "image": "busybox", "cpus": 2 }),
        "quota_exceeded: vCPUs",
    );
    assert_eq!(create().0, 201);
}

#[test]
fn a_full_host_says_to_try_again() {
    for (flags, reason) in [("--keep-memory 1000t", "memory"), ("--keep-disk 1000t", "disk")] {
        let server = Server::start(flags);
        let response = server.api.send("POST", "/v1/sandboxes", br#"{"image": "busybox"}"#);
        assert!(response.headers().contains_key("retry-after"));
        let (status, error) = parsed(response);
        assert!(
            status == 503
                && error["retryable"] == true
                && error["message"].as_str().unwrap().contains(reason),
            "{error}"
        );
    }
}

#[test]
fn no_caller_goes_beyond_its_folders_or_its_policy() {
    let (server, listener) =
        (Server::start("--open-port 587"), TcpListener::bind("127.0.0.1:0").unwrap());
    let (folder, port) =
        (server.place.folder.path().display().to_string(), listener.local_addr().unwrap().port());
    server.place.ok("mkdir open closed; echo seen >open/file; ln -s ../closed open/link");
    let api = server
        .token(&format!("--tenant acme --folder {folder}/open:ro --allow-private host:{port}"));
    let sharing = |path: &str, read_only: bool| json!({ "image": "busybox", "shares": [{ "source": format!("{folder}/{path}"), "path": "/mnt", "read_only": read_only }] });
    for wish in [sharing("closed", true), sharing("open/../closed", true), sharing("open", false)] {
        api.refuses("POST /v1/sandboxes", wish, "forbidden: no folder");
    }
    api.refuses("POST /v1/sandboxes", sharing("open/link", true), "failed: link");
    let it = api.create(sharing("open", true));
    assert_eq!(api.sh(&it, "cat /mnt/file"), "seen\n");

    let network = api.get(&it)["network"].clone();
    let is_closed = |port: &str| network["deny"].as_array().unwrap().contains(&json!(port));
    assert!(
        is_closed(":25")
            && is_closed(":3333")
            && !is_closed(":587")
            && network["allow_only"] == json!(["*.invalid"])
    );
    for wider in [
        json!({ "allow_only": ["example.test"] }),
        json!({ "allow_private": ["host:1"] }),
        json!({ "allow_private": ["10.0.0.0/8"] }),
    ] {
        api.refuses(&format!("PATCH {it}"), json!({ "network": wider }), "forbidden: beyond");
        api.refuses(
            "POST /v1/sandboxes",
            json!({ "image": "busybox", "network": wider }),
            "forbidden: beyond",
        );
    }
    let connects = || {
        api.sh(
            &it,
            &format!(
                "nc host.firesteel.internal {port} -e true 2>/dev/null && echo yes || echo no"
            ),
        )
    };
    assert_eq!(connects(), "yes\n");
    listener.accept().unwrap();
    api.ok(&format!("PATCH {it}"), json!({ "network": { "offline": true } }));
    assert_eq!(connects(), "no\n");

    for (line, wish) in [
        ("POST /v1/pulls", json!({ "image": format!("127.0.0.1:{port}/image") })),
        ("POST /v1/builds", json!({ "dockerfile": format!("FROM 127.0.0.1:{port}/image") })),
        ("POST /v1/builds", json!({ "git": format!("http://127.0.0.1:{port}/a.git") })),
    ] {
        server.api.refuses(line, wish, "failed: loopback");
    }
    server.api.refuses(
        "POST /v1/builds",
        json!({ "git": format!("file://{folder}") }),
        "failed: only http",
    );
    for (key, reason) in [
        ("env_file: /etc/hostname", "failed: one text"),
        ("extends: {file: /etc/hostname, service: a}", "failed: one text"),
        ("volumes: ['/new:/a']", "forbidden: path of the host"),
        ("build: /etc", "forbidden: build"),
        ("ports: ['80']", "forbidden: `ports`"),
    ] {
        server.api.refuses(
            "PUT /v1/stacks/s",
            json!({ "compose": format!("services: {{a: {{image: busybox, {key}}}}}") }),
            reason,
        );
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
    for (flags, reason) in [
        ("-v $PWD/closed:/a", "no folder"),
        ("--jailer off", "jail"),
        ("--kernel /etc/hostname", "no folder"),
        ("-p 80", "`ports`"),
        ("--dns 127.0.0.1", "name servers"),
        ("--vsock here", "socket"),
        ("--allow-private host:1", "beyond"),
    ] {
        server.place.fails(&server.afar(&format!("once {flags} true")), reason);
    }
    eventually(|| api.get("/v1/sandboxes")["items"].as_array().unwrap().len() == 1);
}
