//! Output that fits in an agent's context.

use std::collections::VecDeque;
use std::fmt;

/// Of the start, and again of the end.
pub const KEPT: usize = 8 << 10;

#[derive(Default)]
pub struct Excerpt {
    start: Vec<u8>,
    end: VecDeque<u8>,
    cut: usize,
}

impl Excerpt {
    pub fn add(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(KEPT - self.start.len()));
        self.start.extend(first);
        self.end.extend(rest);
        self.cut += self.end.drain(..self.end.len().saturating_sub(KEPT)).len();
    }

    pub fn is_empty(&self) -> bool {
        self.start.is_empty()
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (end, cut) = (self.end.as_slices(), self.cut);
        let note = if cut > 0 { format!("\n[{cut} bytes were cut here]\n") } else { String::new() };
        f.write_str(&String::from_utf8_lossy(
            &[&self.start, note.as_bytes(), end.0, end.1].concat(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 32, ..Default::default() })]
        #[test]
        fn it_has_both_ends_and_counts_the_rest(length in 0..3 * KEPT, step in 1..3 * KEPT) {
            let (text, mut excerpt) = (String::from_iter(('a'..='w').cycle().take(length)), Excerpt::default());
            text.as_bytes().chunks(step).for_each(|chunk| excerpt.add(chunk));
            let expected = match length.saturating_sub(2 * KEPT) {
                0 => text.clone(),
                cut => format!("{}\n[{cut} bytes were cut here]\n{}", &text[..KEPT], &text[length - KEPT..]),
            };
            prop_assert_eq!(excerpt.to_string(), expected);
        }
    }
}
