//! Drains, and restarts of a node's pod.

use firesteel_testkit::Signal;
use serde_json::{Value, json};

use super::Cluster;

#[test]
#[ignore = "make test-cluster"]
fn a_drain_moves_sandboxes_with_their_ids_and_previews() {
    let cluster = Cluster::start();
    let [one, other] = &cluster.apis[..] else { unreachable!() };
    let wishes = [
        json!({ "name": "box", "secrets": { "KEY": "kept" } }),
        json!({ "failover_seconds": 600 }),
        json!({}),
    ];
    let all = wishes.map(|wish| cluster.counter(0, wish));
    let counts = all.each_ref().map(|it| it.passes(one, 0));
    one.ok(&format!("POST {}/sleep", all[2].path), Value::Null);
    cluster.operate("drain a").succeeds();
    assert_eq!(cluster.nodes[0].local("ps -aq").succeeds(), "");
    assert_eq!(one.get(&all[2].path)["status"], "asleep");
    for (counter, count) in all.iter().zip(counts) {
        assert!(counter.read(other) >= Some(count));
        counter.passes(one, count + 2);
        assert!(cluster.place(0, &counter.path) > Some(0));
    }
    assert_eq!(other.sh("/v1/sandboxes/box", "echo $KEY"), "kept\n");
    assert!(cluster.place(1, &other.busybox()) > Some(0));
    assert_eq!(one.get("/v1/sandboxes")["items"].as_array().unwrap().len(), 4);
    // Its lease is now the new node's to renew.
    all[1].passes(one, all[1].passes(one, 0) + super::LEASE.as_secs());
    cluster.operate("uncordon a").succeeds();
    cluster.await_nodes();
}

#[test]
#[ignore = "make test-cluster"]
fn sandboxes_outlive_their_nodes_pod() {
    let mut cluster = Cluster::with(1, false);
    let counter = cluster.counter(0, json!({}));
    for is_killed in [true, false] {
        let (count, node) = (counter.passes(&cluster.apis[0], 0), &mut cluster.nodes[0]);
        if !is_killed {
            let process = node.process.get_mut().unwrap().take().unwrap();
            process.signal(Signal::TERM);
            process.finish().succeeds();
        }
        node.kill_pod();
        assert_eq!(node.local("ps -q").succeeds().lines().count(), 1);
        cluster.apis[1].refuses(&format!("GET {}", counter.path), Value::Null, "unreachable: ");
        node.run();
        assert!(counter.passes(&cluster.apis[1], 0) >= count);
    }
}
