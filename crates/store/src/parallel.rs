//! Many requests at once, since each mostly waits.

use std::sync::Mutex;
use std::thread;

use anyhow::Result;
use firesteel_proto::lock;

pub const WORKERS: usize = 16;

/// Stops at the first error. Each thread has one `S` for all of its items.
pub fn for_each<T, S: Default>(
    items: impl IntoIterator<Item = T, IntoIter: Send>,
    work: impl Fn(&mut S, T) -> Result<()> + Sync,
) -> Result<()> {
    let items = items.into_iter();
    let count = items.size_hint().1.unwrap_or(WORKERS).min(WORKERS);
    let left = Mutex::new(Some(items));
    let next = || lock(&left).as_mut()?.next();
    let serve = || {
        let mut own = S::default();
        let done = std::iter::from_fn(next).try_for_each(|item| work(&mut own, item));
        done.inspect_err(|_| *lock(&left) = None)
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|_| scope.spawn(serve)));
        threads.into_iter().try_for_each(|it| it.join().expect("a panic ends the process"))
    })
}

pub(crate) fn map<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let mut results = Vec::from_iter(items.iter().map(|_| None));
    for_each(items.iter().zip(&mut results), |(): &mut (), (item, result)| {
        work(item).map(|done| *result = Some(done))
    })?;
    Ok(results.into_iter().flatten().collect())
}
