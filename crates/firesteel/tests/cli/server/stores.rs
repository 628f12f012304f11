//! Images, builds, volumes and stacks.

use data_encoding::BASE64;
use firesteel_testkit::{Image, Registry};
use serde_json::{Value, json};

use super::{Server, events, eventually};

#[test]
fn a_pull_goes_only_where_the_token_allows_and_has_only_its_own_credentials() {
    let (server, registry) = (Server::start(""), Registry::start_private());
    registry.push(&Image::SCRATCH.layout(), "team/app");
    let port = registry.host.rsplit_once(':').unwrap().1;
    let (host, login) = (
        format!("host.firesteel.internal:{port}"),
        BASE64.encode(format!("{}:{}", Registry::USER, Registry::PASSWORD).as_bytes()),
    );
    let certificates = server.place.firesteel.user_folder().join(".docker/certs.d").join(&host);
    server.place.ok(&format!(r#"mkdir -p {}; echo '{{"auths": {{"{host}": {{"auth": "{login}"}}}}}}' >~/.docker/config.json"#, certificates.display()));
    std::fs::write(certificates.join("ca.crt"), std::fs::read(registry.ca()).unwrap()).unwrap();
    let (image, allowed) = (
        format!("{host}/team/app"),
        server.token(&format!("--tenant acme --allow-private host:{port}")),
    );
    let wish =
        json!({ "image": image, "username": Registry::USER, "password": Registry::PASSWORD });
    server.api.refuses("POST /v1/pulls", wish.clone(), "failed: the host itself");
    allowed.refuses("POST /v1/pulls", json!({ "image": image }), "failed: wants credentials");
    assert_eq!(allowed.ok("POST /v1/pulls", wish)["settings"]["Entrypoint"], json!(["/echo"]));
    server.place.ok("rm -r ~/.docker");
}

#[test]
fn a_build_hides_its_secrets_and_ends_with_its_caller() {
    let server = Server::start("");
    let api = &server.api;
    let wish = |script: &str| json!({ "dockerfile": format!("FROM busybox\nRUN --mount=type=secret,id=s {script}"), "secrets": { "s": "hunter2" } });
    api.refuses("POST /v1/builds", wish("cat /run/secrets/s; false"), "failed: *******");
    api.ok("POST /v1/builds", json!({ "dockerfile": "FROM busybox\nRUN test $(ls /sys/class/net) = lo", "offline": true }));
    let stream = events(api.send(
        "POST",
        "/v1/builds/stream",
        wish("cat /run/secrets/s; sleep 3600").to_string().as_bytes(),
    ));
    assert!(stream.into_iter().any(|it| it["text"] == "*******"));
    eventually(|| server.place.ok("firesteel --tenant acme ps -aq").is_empty());
}

#[test]
fn volumes_outlive_sandboxes_and_are_cloned() {
    let server = Server::start("");
    let (api, with) = (&server.api, |name: &str| {
        server
            .api
            .create(json!({ "image": "busybox", "volumes": [{ "name": name, "path": "/data" }] }))
    });
    api.ok("POST /v1/volumes", json!({ "name": "one", "size_mib": 64 }));
    let it = with("one");
    api.sh(&it, "echo kept >/data/file");
    assert_eq!(api.ok("PATCH /v1/volumes/one", json!({ "size_mib": 128 }))["size_mib"], 128);
    api.refuses("DELETE /v1/volumes/one", Value::Null, "wrong_state: has the volume");
    api.ok(&format!("DELETE {it}"), Value::Null);
    api.ok("POST /v1/volumes", json!({ "name": "two", "from": "one" }));
    api.ok("DELETE /v1/volumes/one", Value::Null);
    assert_eq!(api.sh(&with("two"), "cat /data/file"), "kept\n");
}

#[test]
fn a_stack_comes_up_forks_and_goes_down() {
    let server = Server::start("");
    let (api, common) = (&server.api, "image: busybox, stop_grace_period: 0s");
    let compose = format!(
        "services:
  web: {{{common}, command: [sh, -c, 'echo $WORD >/tmp/index.html; httpd -f -h /tmp'], healthcheck: {{test: wget -qO- localhost, interval: 200ms, retries: 99}}}}
  client: {{{common}, command: sleep 3600}}"
    );
    api.ok(
        "PUT /v1/stacks/one",
        json!({ "compose": compose, "env": { "WORD": "served" }, "wait": true }),
    );
    let copy = api.ok("POST /v1/stacks/one/fork", json!({ "name": "two" }));
    api.ok("DELETE /v1/stacks/one?volumes=true", Value::Null);
    assert_eq!(
        api.sh(
            &format!("/v1/sandboxes/{}", copy["members"][0]["sandbox"].as_str().unwrap()),
            "wget -qO- web"
        ),
        "served\n"
    );
    server.place.ok(&server.afar("fs compose -p two fork three; fs compose -p two down"));
    assert_eq!(api.get("/v1/stacks")["items"][0]["name"], "three");
}
