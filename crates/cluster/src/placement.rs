//! Choosing nodes. Every gateway does it alone, from reports that are seconds old.

use crate::report::Report;

/// What a new sandbox is taken to use, until its node reports again.
const EACH_MIB: u64 = 256;
/// How many nodes a create is offered to.
const TRIES: usize = 8;
/// Between two reports, one chooser gives a node only this part of its room for the sake of its layers.
const SHARE: u64 = 64;
/// After so many the layers no longer count, since other gateways may have filled all who have them.
const WARM_TRIES: usize = 2;

pub struct Offer<'a> {
    /// That of the node's name.
    pub mark: u64,
    pub report: &'a Report,
    /// By this chooser, since that report.
    pub placed: u64,
    /// Those of them that are still starting.
    pub starting: u32,
}

/// The [`crate::report::stock`] marks of a pool and of the layers that a sandbox would start from.
#[derive(Clone, Copy, Default)]
pub struct Wants {
    pub pool: Option<u32>,
    pub source: Option<u32>,
}

/// Of several nodes, the one with the highest draw for a key is the same for everyone, and stays so when
/// others go (rendezvous hashing). The mixing is SplitMix64's.
pub fn draw(node: u64, key: u64) -> u64 {
    let mix = |bits: u64, (shift, factor): (u32, u64)| (bits ^ bits >> shift).wrapping_mul(factor);
    [(30, 0xbf58476d1ce4e5b9), (27, 0x94d049bb133111eb), (31, 1)].into_iter().fold(node ^ key, mix)
}

impl Offer<'_> {
    fn room(&self) -> u64 {
        self.report.free_memory_mib.saturating_sub(self.placed * EACH_MIB)
    }
}

/// The places in `offers` of the nodes to try, in order.
///
/// A node with a pool, the layers or twice the mean room comes first, unless it is busy or short of room. Among
/// equals, the chance to be first is in proportion to room, so that gateways do not all rush to one node.
pub fn rank(offers: &[Offer], wants: Wants, seed: u64) -> Vec<usize> {
    let open = || offers.iter().enumerate().filter(|(_, it)| it.report.is_open());
    let mean = open().map(|(_, it)| it.room()).sum::<u64>() / open().count().max(1) as u64;
    let mut scores = Vec::from_iter(open().map(|(place, it)| {
        let has = |mark: Option<u32>| mark.is_some_and(|mark| it.report.stock.contains(&mark));
        let tier = match it.room() {
            0 => 0,
            room if room < mean * 3 / 4 || it.starting >= it.report.cpus => 1,
            _ if has(wants.pool) => 4,
            _ if has(wants.source) && it.placed * EACH_MIB * SHARE <= it.room() => 3,
            room if room > mean * 2 => 3,
            _ => 2,
        };
        let chance = ((draw(it.mark, seed) >> 11) + 1) as f64 / (1u64 << 53) as f64;
        // Floats that are not negative are in the order of their bits.
        let score = ((it.room() + 1) as f64 / chance.ln().abs()).to_bits();
        (tier, score, place)
    }));
    let mut order = Vec::new();
    while order.len() < TRIES
        && let Some((best, _)) = scores.iter().enumerate().max_by_key(|it| it.1)
    {
        order.push(scores.swap_remove(best).2);
        if order.len() == WARM_TRIES {
            scores.iter_mut().for_each(|(tier, ..)| *tier = 2.min(*tier));
        }
    }
    order
}

#[cfg(test)]
mod simulation;
