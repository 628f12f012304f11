//! What a gateway adds. `--nocapture` prints the figures.

use std::fs;
use std::time::Duration;

use firesteel_testkit::tool;
use serde_json::{Value, json};

use super::kubernetes::LIFE;
use super::{Cluster, slowly};

#[test]
#[ignore = "make test-cluster"]
fn a_gateway_with_tls_is_timed_beside_its_node() {
    let mut cluster = Cluster::with(1, false);
    let (gateway, node) = (cluster.add_gateway(true), cluster.nodes[0].port);
    let script =
        tool("python3").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/time-gateway.py"));
    let script = script
        .args([format!("localhost:{gateway}"), format!("127.0.0.1:{node}"), "busybox".into()])
        .env(
            "SSL_CERT_FILE",
            cluster.kubernetes.path("deployments/firesteel-gateway/etc/firesteel/cluster/ca.crt"),
        )
        .env("FIRESTEEL_TOKEN", cluster.apis[0].token.as_ref().unwrap());
    let figures = script.timeout(LIFE).run().succeeds();
    println!("{figures}");
    assert!(["create", "exec"].iter().all(|row| figures.contains(row)));
}

/// The Leases are real, and all lead to the one node.
#[test]
#[ignore = "make test-cluster"]
fn a_gateway_follows_a_thousand_leases() {
    const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/sandboxes/leases";
    const REPORT: &str = "cluster.firesteel/report";
    let cluster = Cluster::with(1, false);
    let (api, real) =
        (&cluster.apis[0], cluster.kubernetes.ok(&format!("GET {LEASES}/a"), Value::Null));
    let mut report: Value =
        serde_json::from_str(real["metadata"]["annotations"][REPORT].as_str().unwrap()).unwrap();
    let lease = |node: u64| {
        let listed =
            |at: u64| json!([format!("{at:012x}"), format!("sb-{at:012x}"), 1u64 << 41, false]);
        report["roster"] =
            json!({ "others": Vec::from_iter((node * 100..node * 100 + 100).map(listed)) });
        report["lease_seconds"] = json!(3600);
        let metadata = json!({ "name": format!("n{node}"), "labels": real["metadata"]["labels"], "annotations": { REPORT: report.to_string() } });
        json!({ "metadata": metadata, "spec": real["spec"] })
    };
    let process = format!("/proc/{}", cluster.gateways[0].id());
    let used = || {
        let stat = fs::read_to_string(format!("{process}/stat")).unwrap();
        let ticks: u64 =
            stat.split(' ').skip(13).take(2).map(|it| it.parse::<u64>().unwrap()).sum();
        Duration::from_millis(ticks * 10)
    };
    let before = used();
    cluster.kubernetes.create_all(LEASES, (1..1000).map(lease));
    slowly(|| api.call("GET /nodes/n999/v1/pools", Value::Null).0 == 200);
    println!(
        "the gateway's CPU time for a Lease with 100 new sandboxes: {:?}",
        (used() - before) / 999
    );
    for (line, status, times) in [
        ("POST /v1/sandboxes", 400, 500),
        ("GET /v1/sandboxes/unknown", 404, 10),
        ("GET /v1/pools", 200, 10),
    ] {
        let before = used();
        (0..times).for_each(|_| assert_eq!(api.call(line, json!({})).0, status));
        println!("for {line}: {:?}", (used() - before) / times);
    }
    let status = fs::read_to_string(format!("{process}/status")).unwrap();
    println!("{}", status.lines().find(|it| it.starts_with("RssAnon")).unwrap());
}
