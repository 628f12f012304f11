//! E2B's own packages, pointed at our server by their environment alone.

use serde_json::{Value, json};

use super::{IMAGE, script, serve};
use crate::server::{Api, parsed};

fn play(program: &str) {
    let (server, api) = serve();
    // They stand in for the ready-made ones of these names.
    for name in ["base", "code-interpreter-v1"] {
        api.ok(
            &format!("PUT /v1/templates/{name}"),
            json!({ "image": IMAGE, "workdir": "/home/user", "memory_mib": 300 }),
        );
    }
    let command = script(
        &server.place,
        &program.replace("HERE", "$CHECKOUT/crates/firesteel/tests/cli/clients"),
    );
    let command = command
        .env("E2B_API_URL", format!("{}/e2b/api", api.url))
        .env("E2B_SANDBOX_URL", format!("{}/e2b/sandbox", api.url));
    assert_eq!(command.env("E2B_API_KEY", api.token.as_ref().unwrap()).run().succeeds(), "done\n");
    assert_eq!(api.get("/v1/sandboxes")["items"], json!([]));
}

#[test]
fn the_python_packages_work() {
    play("python HERE/with_e2b.py");
}

#[test]
fn the_javascript_packages_work() {
    play("node HERE/with_e2b.mjs");
}

#[test]
fn an_access_token_opens_one_sandbox_and_only_while_its_token_lasts() {
    let server = crate::server::Server::start("");
    let key =
        server.place.ok("firesteel token create ${N}t --tenant acme --allow-only '*.invalid'");
    let (anyone, rival) =
        (Api { token: None, ..server.api.clone() }, server.token("--tenant rival").token.unwrap());
    let call = |line: &str, headers: &[(&str, &str)], body: Value| {
        let (method, path) = line.split_once(' ').unwrap();
        parsed(
            anyone
                .attempt(method, &format!("/e2b/{path}"), headers, body.to_string().as_bytes())
                .unwrap(),
        )
    };
    let create = |wish| call("POST api/v2/sandboxes", &[("X-API-Key", key.trim())], wish);
    let [first, second] = [(); 2].map(|()| create(json!({ "templateID": "busybox" })).1);
    let ([id, other], access) = (
        [&first, &second].map(|it| it["sandboxID"].as_str().unwrap()),
        first["envdAccessToken"].as_str().unwrap(),
    );
    let health = |id, access| {
        call(
            "GET sandbox/health",
            &[("E2b-Sandbox-Id", id), ("X-Access-Token", access)],
            Value::Null,
        )
        .0
    };
    assert_eq!(
        [health(id, access), health(other, access), health(id, key.trim()), health(id, "")],
        [204, 401, 401, 401]
    );
    assert_eq!(health(id, first["trafficAccessToken"].as_str().unwrap()), 401);
    let inspect = |headers: &[_]| call(&format!("GET api/sandboxes/{id}"), headers, Value::Null).0;
    assert_eq!(
        inspect(&[("E2b-Sandbox-Id", id), ("X-Access-Token", access), ("X-API-Key", access)]),
        401
    );
    assert_eq!([inspect(&[]), inspect(&[("X-API-Key", &rival)])], [401, 404]);
    Api { token: Some(access.into()), ..anyone.clone() }.refuses(
        "GET /v1/sandboxes",
        Value::Null,
        "unauthorized: unknown",
    );
    let (status, refusal) = create(json!({ "templateID": "busybox", "mcp": {} }));
    assert!(
        status == 400 && refusal["message"].as_str().unwrap().contains("unknown field `mcp`"),
        "{refusal}"
    );
    server.place.ok("fs token revoke ${N}t");
    assert_eq!(health(id, access), 401);
}
