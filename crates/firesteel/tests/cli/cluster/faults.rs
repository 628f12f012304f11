//! Lost nodes, partitions and outages. What each node runs is watched from its own machine.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use serde_json::{Value, json};

use super::{Cluster, Counter, LEASE, Node, slowly};

fn failover() -> Value {
    json!({ "failover_seconds": 20 })
}

impl Node {
    fn runs(&self, counter: &Counter) -> bool {
        let all: Vec<Value> = serde_json::from_str(&self.local("ps -a --json").succeeds()).unwrap();
        all.iter().any(|it| it["name"] == counter.name && it["status"] == "running")
    }

    /// The last step that the guest itself has logged here.
    fn logged(&self, counter: &Counter) -> Option<u64> {
        self.local(&format!("logs {}", counter.name)).text().lines().last()?.parse().ok()
    }
}

/// While `work` goes on, no look at the nodes finds two of them running it.
fn with_one_copy<T>(nodes: &[Node], counter: &Counter, work: impl FnOnce() -> T) -> T {
    let (is_over, homes) = (AtomicBool::new(false), nodes);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                // It may move between two looks, but not there and back.
                let look = || {
                    Vec::from_iter(homes.iter().filter(|it| it.runs(counter)).map(|it| &it.name))
                };
                let first = look();
                assert!(first.len() < 2 || look().len() < 2, "it runs on {first:?}");
                thread::sleep(LEASE / 6);
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, SeqCst);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn status(cluster: &Cluster, counter: &Counter) -> Vec<Value> {
    let all = cluster.apis[0].get("/v1/sandboxes")["items"].take();
    let own = all.as_array().unwrap().iter().filter(|it| it["name"] == counter.name);
    own.map(|it| it["status"].clone()).collect()
}

#[test]
#[ignore = "make test-cluster"]
fn a_killed_nodes_sandboxes_wake_elsewhere_if_they_slept_or_have_failover() {
    let mut cluster = Cluster::start();
    let [safe, sleeper, plain] =
        [failover(), json!({}), json!({})].map(|it| cluster.counter(0, it));
    let [one, other] = [0, 1].map(|it| cluster.apis[it].clone());
    let slept = sleeper.passes(&one, 0);
    one.ok(&format!("POST {}/sleep", sleeper.path), Value::Null);
    // By then there has been a checkpoint after this count.
    let saved = safe.passes(&one, 0);
    safe.passes(&one, saved + 40);
    cluster.nodes[0].cut_power();

    assert!(sleeper.passes(&other, 0) >= slept);
    other.refuses(&format!("GET {}", plain.path), Value::Null, "unreachable: its node, a,");
    assert_eq!(status(&cluster, &plain), ["unreachable"]);
    with_one_copy(&cluster.nodes[1..], &safe, || {
        // No request is needed for that.
        slowly(|| cluster.nodes[1..].iter().any(|it| it.runs(&safe)));
        assert!(safe.passes(&one, 0) >= saved);
    });
    let places = [&safe, &sleeper].map(|it| cluster.place(1, &it.path));

    cluster.nodes[0].run();
    with_one_copy(&cluster.nodes, &safe, || {
        slowly(|| status(&cluster, &plain) == ["stopped"]);
        slowly(|| cluster.nodes[0].local("ps -aq").succeeds().lines().count() == 1);
    });
    assert_eq!([&safe, &sleeper].map(|it| cluster.place(0, &it.path)), places);
    assert_eq!([&safe, &sleeper].map(|it| status(&cluster, it)), [["running"], ["running"]]);
}

#[test]
#[ignore = "make test-cluster"]
fn a_partition_pauses_a_sandbox_with_failover_before_it_wakes_elsewhere() {
    let cluster = Cluster::start();
    let [safe, plain] = [failover(), json!({})].map(|it| cluster.counter(0, it));
    let mut holder = 0;
    // First from everything, and then from Kubernetes alone.
    for cuts in [0..3, 1..2] {
        let node = &cluster.nodes[holder];
        with_one_copy(&cluster.nodes, &safe, || {
            node.cuts[cuts.clone()].iter().for_each(|it| it.store(true, SeqCst));
            slowly(|| !node.runs(&safe));
            let (last, going) = (node.logged(&safe).unwrap(), cluster.nodes[0].logged(&plain));
            let other = || (0..3).find(|&it| it != holder && cluster.nodes[it].runs(&safe));
            assert_eq!(other(), None);
            slowly(|| other().is_some());
            holder = other().unwrap();
            safe.passes(&cluster.apis[0], last);
            assert_eq!(cluster.place(1, &safe.path), Some(holder));
            assert_eq!(node.logged(&safe), Some(last));
            assert!(cluster.nodes[0].logged(&plain) > going);
            assert_eq!(
                status(&cluster, &plain),
                [if cuts.contains(&0) { "unreachable" } else { "running" }]
            );

            node.cuts.iter().for_each(|it| it.store(false, SeqCst));
            slowly(|| node.logged(&safe).inspect(|&it| assert_eq!(it, last)).is_none());
            cluster.await_nodes();
            plain.passes(&cluster.apis[1], going.unwrap());
            assert_eq!(status(&cluster, &safe), ["running"]);
        });
    }
}

#[test]
#[ignore = "make test-cluster"]
fn an_outage_of_kubernetes_pauses_only_sandboxes_with_failover() {
    let mut cluster = Cluster::start();
    let [safe, plain] = [failover(), json!({})].map(|it| cluster.counter(0, it));
    let [one, other] = [0, 1].map(|it| cluster.apis[it].clone());
    cluster.kubernetes.kill();
    let last = with_one_copy(&cluster.nodes, &safe, || {
        let count = plain.passes(&one, 0);
        slowly(|| !cluster.nodes[0].runs(&safe));
        let last = cluster.nodes[0].logged(&safe).unwrap();
        other.refuses(
            &format!("POST {}/exec", safe.path),
            json!({ "command": ["true"] }),
            "unreachable: lost its lease",
        );
        assert_eq!(other.sh(&one.busybox(), "echo new"), "new\n");
        // That is longer than a rescue takes.
        slowly(|| plain.read(&other).expect("it answers throughout") > count + LEASE.as_secs() * 4);
        assert!(cluster.nodes.iter().all(|it| !it.runs(&safe)));
        assert_eq!(cluster.nodes[0].logged(&safe), Some(last));
        last
    });
    with_one_copy(&cluster.nodes, &safe, || {
        cluster.kubernetes.run();
        assert!(safe.passes(&one, 0) >= last);
        safe.passes(&other, last + LEASE.as_secs() * 2);
    });
    assert_eq!(cluster.place(0, &safe.path), Some(0));
}
