//! Short marks for names, and a bounded memory of where things were last seen.

use std::collections::HashMap;

use ring::digest::{Context, SHA256};

/// For each of two generations.
const MOST: usize = 100_000;

/// It is the same in every process and version.
pub fn mark(parts: &[&str]) -> u64 {
    let mut hash = Context::new(&SHA256);
    for part in parts {
        hash.update(&part.len().to_le_bytes());
        hash.update(part.as_bytes());
    }
    u64::from_le_bytes(hash.finish().as_ref().as_chunks().0[0])
}

/// It forgets the oldest.
pub struct Hints<T>([HashMap<u64, T>; 2]);

impl<T> Default for Hints<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T> Hints<T> {
    pub fn get(&self, key: u64) -> Option<&T> {
        self.0.iter().find_map(|it| it.get(&key))
    }

    pub fn insert(&mut self, key: u64, value: T) {
        if self.0[0].len() >= MOST {
            self.0[1] = std::mem::take(&mut self.0[0]);
        }
        self.0[0].insert(key, value);
    }

    pub fn remove(&mut self, key: u64) {
        self.0.iter_mut().for_each(|it| drop(it.remove(&key)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hints_keep_the_latest_within_a_bound() {
        let mut hints = Hints::default();
        (0..5 * MOST as u64).for_each(|key| hints.insert(key, key));
        hints.insert(4 * MOST as u64, 7);
        assert_eq!([0, 4 * MOST as u64].map(|key| hints.get(key)), [None, Some(&7)]);
        assert!(hints.0.iter().all(|it| it.len() <= MOST));
        assert_ne!(mark(&["ab", "c"]), mark(&["a", "bc"]));
    }
}
