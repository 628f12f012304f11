//! The chart, and the API through gateways.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Cluster, slowly};
use crate::server::{Api, bytes, events, eventually, parsed};

const TEMPLATES: &str = "/apis/cluster.firesteel/v1/namespaces/sandboxes/sandboxtemplates";

#[test]
#[ignore = "make test-cluster"]
fn the_chart_keeps_its_key_and_gives_each_part_only_its_own_rights() {
    let cluster = Cluster::with(1, false);
    let (kubernetes, api, mut values) =
        (&cluster.kubernetes, &cluster.apis[0], cluster.values.clone());
    let key = kubernetes.secret("firesteel-cluster");
    for gateway in [json!({ "plainHttp": true }), json!({ "tlsSecret": "own" })] {
        (values["gateway"], values["publicUrl"]) = (gateway, json!("https://sandbox.test"));
        values["store"]["secret"] = json!("keys");
        kubernetes.helm(&values);
    }
    assert_eq!(kubernetes.secret("firesteel-cluster"), key);
    let [node, gateway] = ["firesteel-node", "firesteel-gateway"].map(|it| kubernetes.account(it));
    for (account, line) in [
        (&node, "GET /api/v1/namespaces/default/secrets"),
        (&node, "POST /api/v1/namespaces/sandboxes/secrets"),
        (&node, "PATCH /api/v1/nodes/a"),
        (&node, &format!("POST {TEMPLATES}")),
        (&gateway, "PATCH /apis/coordination.k8s.io/v1/namespaces/sandboxes/leases/a"),
        (&gateway, "POST /api/v1/namespaces/sandboxes/pods"),
    ] {
        assert_eq!(kubernetes.attempt(account, line, &json!({})).0, 403, "{line}");
    }

    let token = cluster.token("Ci_1 --scope read --tenant acme");
    let reader = Api { token: Some(token.clone()), ..api.clone() };
    eventually(|| reader.call("GET /v1/images", Value::Null).0 == 200);
    reader.refuses("POST /v1/sandboxes", json!({ "image": "busybox" }), "forbidden: `run`");
    assert!(cluster.operate("token create Ci_1").exits(1).contains("exists"));
    assert_eq!(cluster.operate("token ls -q").succeeds(), "Ci_1\nacme\n");
    assert!(
        !kubernetes
            .ok("GET /api/v1/namespaces/sandboxes/secrets", Value::Null)
            .to_string()
            .contains(&token)
    );
    cluster.operate("token revoke Ci_1").succeeds();
    eventually(|| reader.call("GET /v1/images", Value::Null).0 == 401);
    eventually(|| {
        cluster.nodes[0].firesteel.run(["token", "ls", "-q"]).succeeds() == "cluster/acme\n"
    });
    assert!(cluster.operate("drain nowhere").exits(1).contains("there is no node"));
    // Only a gateway's own orders reach a node.
    let ordered =
        api.attempt("GET", "/nodes/a/v1/images", &[("firesteel-cluster", "0.e30")], b"").unwrap();
    assert_eq!(parsed(ordered).1["items"].as_array().unwrap().len(), 1);
}

#[test]
#[ignore = "make test-cluster"]
fn two_gateways_serve_three_nodes_as_one_server() {
    let cluster = Cluster::start();
    let [one, other] = &cluster.apis[..] else { unreachable!() };
    let followed = events(other.send("GET", "/v1/events", b""));
    // Creates at once keep a node busy, and so spread the image that only one of them has.
    let mut all = Vec::new();
    while BTreeSet::from_iter(all.iter().map(|it: &String| cluster.place(1, it).unwrap())).len() < 3
    {
        assert!(all.len() < 40);
        let cpus = std::thread::available_parallelism().unwrap().get();
        std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..cpus + 3).map(|_| scope.spawn(|| one.busybox())));
            all.extend(threads.into_iter().map(|it| it.join().unwrap()));
        });
    }
    let path = |it: &Value| format!("/v1/sandboxes/{}", it.as_str().unwrap());
    let told = followed
        .filter(|it| it["type"] == "running")
        .take(all.len())
        .map(|it| path(&it["sandbox"]));
    assert_eq!(BTreeSet::from_iter(told), BTreeSet::from_iter(all.clone()));
    let (mut listed, mut after) = (Vec::new(), json!(""));
    while let Some(key) = after.as_str() {
        let page = other.get(&format!("/v1/sandboxes?limit=2&after={key}"));
        listed.extend(page["items"].as_array().unwrap().iter().map(|it| path(&it["id"])));
        after = page["next"].clone();
    }
    assert_eq!(
        (listed.len(), BTreeSet::from_iter(&listed)),
        (all.len(), BTreeSet::from_iter(&all))
    );
    let key = [("x-api-key", one.token.as_deref().unwrap())];
    let (mut count, mut query) = (0, Some(String::new()));
    while let Some(next) = query {
        let page = other
            .attempt("GET", &format!("/e2b/api/v2/sandboxes?limit=2{next}"), &key, b"")
            .unwrap();
        query = page
            .headers()
            .get("x-next-token")
            .map(|it| format!("&nextToken={}", it.to_str().unwrap()));
        count += parsed(page).1.as_array().unwrap().len();
    }
    assert_eq!(count, all.len());

    let limited = cluster.token(&format!("limited --tenant acme --max-sandboxes {}", all.len()));
    let [limited, rival] =
        [limited, cluster.token("rival")].map(|it| Api { token: Some(it), ..one.clone() });
    eventually(|| rival.call("GET /v1/sandboxes", Value::Null).0 == 200);
    limited.refuses("POST /v1/sandboxes", json!({ "image": "busybox" }), "quota_exceeded: at most");
    rival.refuses(&format!("GET {}", all[0]), Value::Null, "not_found: no sandbox");
    one.refuses("POST /v1/sandboxes", json!({ "imag": "busybox" }), "invalid_request: imag");

    let large = Vec::from_iter((0..300_000u32).map(|it| (it % 251) as u8));
    let file = format!("{}/files?path=/large", all[0]);
    assert!(other.send("PUT", &file, &large).status().is_success());
    assert!(bytes(one.send("GET", &file, b"")) == large);
    one.ok(&format!("POST {}/snapshots", all[0]), json!({ "name": "saved" }));
    let elsewhere =
        all.iter().find(|it| cluster.place(0, it) != cluster.place(0, &all[0])).unwrap();
    other.refuses(
        &format!("POST {elsewhere}/snapshots"),
        json!({ "name": "saved" }),
        "name_taken: saved",
    );
    let copy = other.create(json!({ "snapshot": "saved", "name": "copy" }));
    assert_eq!(one.sh("/v1/sandboxes/copy", "wc -c </large"), "300000\n");
    one.refuses(
        "POST /v1/sandboxes",
        json!({ "image": "busybox", "name": "copy" }),
        "name_taken: copy",
    );
    one.refuses(&format!("POST {elsewhere}/fork"), json!({ "name": "copy" }), "name_taken: copy");
    let tar = cluster.operator.shell("mkdir d; echo code >d/f; tar -cC d .").run().stdout;
    let disk = parsed(one.send("POST", "/v1/disks", &tar)).1["id"].take();
    for sandbox in [&copy, elsewhere] {
        other.ok(
            &format!("PATCH {sandbox}"),
            json!({ "code_disks": [{ "disk": disk, "path": "/app" }] }),
        );
        assert_eq!(one.sh(sandbox, "cat /app/f"), "code\n");
    }
    for sandbox in all.iter().chain([&copy]) {
        other.ok(&format!("DELETE {sandbox}"), Value::Null);
        one.refuses(&format!("GET {sandbox}"), Value::Null, "not_found: no sandbox");
    }

    let again = |api: &Api| {
        parsed(
            api.attempt(
                "POST",
                "/v1/sandboxes",
                &[("Idempotency-Key", "k")],
                br#"{"image": "busybox"}"#,
            )
            .unwrap(),
        )
    };
    let first = again(one);
    assert_eq!([again(other), again(one), again(other)], [first.clone(), first.clone(), first]);
    let volumes = json!({ "image": "busybox", "volumes": [{ "name": "data", "path": "/data" }] });
    one.ok("POST /nodes/c/v1/volumes", json!({ "name": "data" }));
    assert_eq!(cluster.place(0, &other.create(volumes)), Some(2));
    other.refuses("POST /v1/volumes", json!({ "name": "data" }), "name_taken: data");

    let (_, made) = parsed(
        one.attempt("POST", "/e2b/api/sandboxes", &key, br#"{"templateID": "busybox"}"#).unwrap(),
    );
    let access = ["envdAccessToken", "sandboxID"].map(|it| made[it].as_str().unwrap());
    let access = [("x-access-token", access[0]), ("e2b-sandbox-id", access[1])];
    assert_eq!(other.attempt("GET", "/e2b/sandbox/health", &access, b"").unwrap().status(), 204);
    // The command line's engine goes through an upgrade.
    let afar =
        cluster.operator.command(["--host", &format!("{}/nodes/c", one.url), "volume", "ls", "-q"]);
    assert_eq!(afar.env("FIRESTEEL_TOKEN", key[0].1).run().succeeds(), "data\n");
}

#[test]
#[ignore = "make test-cluster"]
fn templates_are_resources_and_start_on_any_node() {
    let cluster = Cluster::start();
    let ([one, other], kubernetes) = (&cluster.apis[..], &cluster.kubernetes) else {
        unreachable!()
    };
    let definition = |word: &str| json!({ "image": "busybox", "start": format!("echo {word} >/word; exec sleep 9999"), "ready": "test -s /word" });
    let words = |template: &str| {
        let word = |node: &super::Node| {
            let made = one.ok(
                &format!("POST /nodes/{}/v1/sandboxes", node.name),
                json!({ "template": template }),
            );
            other.sh(&format!("/v1/sandboxes/{}", made["id"].as_str().unwrap()), "cat /word")
        };
        String::from_iter(cluster.nodes.iter().map(word))
    };
    let made = one.ok("PUT /v1/templates/By_Api", definition("first"));
    let resource = kubernetes.ok(&format!("GET {TEMPLATES}"), Value::Null)["items"][0].take();
    assert_eq!(
        [&resource["spec"]["name"], &resource["status"]["template"]["hash"]],
        [&made["name"], &made["hash"]]
    );
    eventually(|| other.get("/v1/templates")["items"] == json!([made]));
    assert_eq!(words("By_Api"), "first\n".repeat(3));
    let made = other.ok("PUT /v1/templates/By_Api", definition("second"));
    assert_eq!(other.sh(&other.create(json!({ "template": "By_Api" })), "cat /word"), "second\n");
    // A call that names its node passes the gateway's check by.
    for node in &cluster.nodes {
        let line = format!("GET /nodes/{}/v1/templates/By_Api", node.name);
        slowly(|| one.call(&line, Value::Null).1["hash"] == made["hash"]);
    }
    eventually(|| one.get("/v1/templates")["items"] == json!([made]));
    assert_eq!(words("By_Api"), "second\n".repeat(3));

    one.ok("PUT /v1/pools/By_Api", json!({ "size": 1 }));
    slowly(|| other.get("/v1/pools/By_Api")["ready"] == 1);
    other.refuses("DELETE /v1/templates/By_Api", Value::Null, "wrong_state: has a pool");
    other.ok("DELETE /v1/pools/By_Api", Value::Null);
    other.ok("DELETE /v1/templates/By_Api", Value::Null);

    for (name, definition) in
        [("applied", definition("third")), ("broken", json!({ "from": "cobol" }))]
    {
        let spec = json!({ "tenant": "acme", "definition": definition, "policy": { "allow_only": ["*.invalid"] } });
        let resource = json!({ "apiVersion": "cluster.firesteel/v1", "kind": "SandboxTemplate", "metadata": { "name": name }, "spec": spec });
        kubernetes.ok(&format!("POST {TEMPLATES}"), resource);
    }
    let status = |name: &str| {
        kubernetes.ok(&format!("GET {TEMPLATES}/{name}"), Value::Null)["status"].take()
    };
    slowly(|| ["applied", "broken"].iter().all(|it| status(it)["observedGeneration"] == 1));
    assert!(status("broken")["error"].as_str().unwrap().contains("start from one of"));
    assert_eq!(one.sh(&one.create(json!({ "template": "applied" })), "cat /word"), "third\n");
    kubernetes.ok(&format!("DELETE {TEMPLATES}/applied"), Value::Null);
    for (node, name) in cluster.nodes.iter().flat_map(|it| [(it, "applied"), (it, "By_Api")]) {
        slowly(|| {
            one.call(&format!("GET /nodes/{}/v1/templates/{name}", node.name), Value::Null).0 == 404
        });
    }
}
