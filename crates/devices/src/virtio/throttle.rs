//! Token buckets that hold a queue to a rate of bytes and of requests.

use std::time::{Duration, Instant};

use firesteel_proto::vmm::{self as wire, Limit};

/// A request is let through whenever no bucket is in debt, and is paid for afterwards. So one that
/// is larger than a bucket still passes, and those after it wait.
#[derive(Default)]
pub struct Throttle {
    bytes: Option<Bucket>,
    requests: Option<Bucket>,
}

struct Bucket {
    size: wire::Bucket,
    /// When it will be full again.
    full_at: Instant,
}

impl Bucket {
    fn take(&mut self, tokens: u64, now: Instant) {
        let free = tokens.min(self.size.bonus);
        self.size.bonus -= free;
        let nanos = u128::from(tokens - free).saturating_mul(self.size.period.as_nanos());
        let nanos = nanos.div_ceil(self.size.tokens.max(1).into());
        let cost = Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX));
        self.full_at = self.full_at.max(now).checked_add(cost).unwrap_or(self.full_at);
    }
}

impl Throttle {
    pub fn new(limit: Limit, now: Instant) -> Self {
        let bucket = |size| Bucket { size, full_at: now };
        Self { bytes: limit.bytes.map(bucket), requests: limit.requests.map(bucket) }
    }

    /// How long the next request must wait, if at all. Without limits, the clock is not read.
    pub fn delay(&self, now: impl Fn() -> Instant) -> Option<Duration> {
        let debt = |it: &Bucket| it.full_at.duration_since(now()).saturating_sub(it.size.depth);
        self.bytes.iter().chain(&self.requests).map(debt).max().filter(|delay| !delay.is_zero())
    }

    /// Pays for one request.
    pub fn charge(&mut self, bytes: usize, now: impl Fn() -> Instant) {
        for (bucket, tokens) in [(&mut self.bytes, bytes as u64), (&mut self.requests, 1)] {
            bucket.iter_mut().for_each(|bucket| bucket.take(tokens, now()));
        }
    }
}

#[cfg(test)]
mod tests {
    use firesteel_proto::ByteSize;
    use firesteel_proto::vmm::Rate;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_bonus_is_spent_first_and_only_once() {
        let (second, now) = (Duration::from_secs(1), Instant::now());
        let bytes = Some(wire::Bucket { tokens: 100, period: second, depth: second, bonus: 500 });
        let mut throttle = Throttle::new(Limit { bytes, requests: None }, now);
        throttle.charge(600, || now);
        assert_eq!(throttle.delay(|| now), None);
        let later = now + 100 * second;
        throttle.charge(600, || later);
        assert_eq!(throttle.delay(|| later), Some(5 * second));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_queue_that_is_never_empty_runs_at_its_rate_whatever_it_saved_up(
            (bytes, requests) in prop_oneof![(1..1u64 << 30, Just(0)), (Just(0), 1..100_000u64)],
            sizes in prop::collection::vec(1..1usize << 20, 1..200),
            idle in 0..1000u64,
        ) {
            let made = Instant::now();
            let mut throttle = Throttle::new(Rate { bytes: ByteSize(bytes), requests }.into(), made);
            let start = made + Duration::from_secs(idle);
            let (mut now, mut owed) = (start, 0.0);
            for size in sizes {
                now += throttle.delay(|| now).unwrap_or_default();
                prop_assert_eq!(throttle.delay(|| now), None);
                let due = (owed - 0.1f64).max(0.0);
                prop_assert!(((now - start).as_secs_f64() - due).abs() < 1e-5);
                throttle.charge(size, || now);
                owed += if bytes > 0 { size as f64 / bytes as f64 } else { 1.0 / requests as f64 };
            }
        }
    }
}
