//! Placement on 1,000 nodes, by gateways that see only old reports. `--nocapture` prints the figures.

use std::time::Instant;

use super::*;
use crate::hints::mark;
use crate::report::Listed;

const NODES: usize = 1000;
const GATEWAYS: usize = 10;
const TEMPLATES: u64 = 200;
/// In all, between two reports of each node.
const BETWEEN_REPORTS: usize = 5000;

fn node(free_memory_mib: u64) -> Report {
    Report { cpus: 32, free_memory_mib, ..Report::default() }
}

fn offers<'a>(reports: &'a [Report], marks: &[u64], placed: &[u64]) -> Vec<Offer<'a>> {
    let offer = |(at, report)| Offer { mark: marks[at], report, placed: placed[at], starting: 0 };
    reports.iter().enumerate().map(offer).collect()
}

#[test]
#[ignore = "make test-cluster"]
fn a_thousand_nodes_fill_to_nine_tenths_with_few_cold_starts_and_refusals() {
    let marks = Vec::from_iter((0..NODES).map(|at| mark(&[&format!("node-{at}")])));
    let sizes = Vec::from_iter((0..NODES).map(|at| [16u64, 32, 64][at % 3] << 10));
    let mut nodes = Vec::from_iter(sizes.iter().map(|&it| node(it)));
    let (mut seen, mut placed) = (Vec::new(), Vec::new());
    let (total, began) = (sizes.iter().sum::<u64>(), Instant::now());
    let (mut used, mut creates, mut cold, mut refusals) = (0, 0, 0, 0);
    while used < total * 9 / 10 {
        if creates % BETWEEN_REPORTS == 0 {
            (seen, placed) = (nodes.clone(), vec![vec![0; NODES]; GATEWAYS]);
        }
        let (dice, own) =
            (|salt: u64| draw(creates as u64, salt << 32), &mut placed[creates % GATEWAYS]);
        // A few templates have most of the starts.
        let source = (dice(1) % (1 + dice(2) % (1 + dice(3) % TEMPLATES))) as u32;
        let size = [64u64, 128, 256, 1024][dice(4) as usize % 4];
        let wants = Wants { pool: None, source: Some(source) };
        let order = rank(&offers(&seen, &marks, own), wants, dice(5));
        let tries = order.iter().position(|&it| nodes[it].free_memory_mib >= size);
        let chosen = order[tries.expect("one of those tried has room")];
        // A gateway takes a node that has refused for full.
        order[..tries.unwrap()].iter().for_each(|&it| own[it] = u32::MAX.into());
        cold += usize::from(nodes[chosen].stock.insert(source));
        nodes[chosen].free_memory_mib -= size;
        own[chosen] += 1;
        (used, creates, refusals) = (used + size, creates + 1, refusals + tries.unwrap());
    }
    let each = began.elapsed() / creates as u32;
    let mut rooms = Vec::from_iter(nodes.iter().map(|it| it.free_memory_mib));
    let mean = (total - used) / NODES as u64;
    rooms.sort();
    let listed = |at| Listed::from((format!("{at:012x}"), format!("sb-{at:012x}"), 1 << 41, false));
    let roster = [("acme".into(), (0..creates / NODES).map(listed).collect())].into();
    let lease = Report { roster, ..nodes[1].clone() }.into_lease("node", None).unwrap().to_string();
    let (full, roomy) = (rooms.partition_point(|&it| it < 1024), rooms[NODES - NODES / 20]);
    println!(
        "{creates} creates, {each:?} each, {cold} cold, {refusals} refusals; {full} nodes are full; free MiB: \
         {mean} on average, {roomy} at the 95th percentile; a Lease has {} bytes",
        lease.len()
    );
    assert!(refusals * 10 < creates && cold * 4 < creates && roomy < mean * 3);
}

#[test]
fn layers_are_preferred_only_on_a_node_that_is_open_and_has_room_and_time() {
    let first = |change: fn(&mut Report), starting| {
        let mut reports = [node(8000), node(8000), Report { stock: [7].into(), ..node(8000) }];
        change(&mut reports[2]);
        let mut offers = offers(&reports, &[1, 2, 3], &[0; 3]);
        offers[2].starting = starting;
        let wants = Wants { pool: None, source: Some(7) };
        (0..100).filter(|&seed| rank(&offers, wants, seed)[0] == 2).count()
    };
    assert_eq!([first(|_| {}, 0), first(|_| {}, 32)], [100, 0]);
    assert_eq!(first(|it| it.free_memory_mib = 1000, 0), 0);
    assert_eq!(first(|it| it.is_draining = true, 0), 0);
    assert_eq!(first(|it| it.trouble = Some("no KVM".into()), 0), 0);
}
