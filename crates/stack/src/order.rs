//! Doing something to many VMs side by side, each after those that it must wait for.

use std::sync::OnceLock;
use std::thread;

use anyhow::Result;

use crate::member::Role;

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// What is needed comes first, and one that fails holds back those that need it.
    NeededFirst,
    NeededLast,
}

/// Gives the first error.
pub fn in_order<T: Sync>(
    items: &[T],
    role: fn(&T) -> &Role,
    order: Order,
    work: impl Fn(&T) -> Result<()> + Sync,
) -> Result<()> {
    let awaits = |late: usize, early: usize| match order {
        Order::NeededFirst => role(&items[late]).needs(role(&items[early])),
        Order::NeededLast => role(&items[early]).needs(role(&items[late])),
    };
    let first = OnceLock::new();
    let (results, error) = (&Vec::from_iter(items.iter().map(|_| OnceLock::new())), &first);
    let mut counts = Vec::from_iter(
        (0..items.len()).map(|late| (0..items.len()).filter(|&early| awaits(late, early)).count()),
    );
    let (mut left, mut begun, work) = (Vec::from_iter(0..items.len()), Vec::new(), &work);
    thread::scope(|scope| {
        while !left.is_empty() {
            // VMs of different versions of a file can need each other.
            let next = left.remove(left.iter().position(|&index| counts[index] == 0).unwrap_or(0));
            left.iter().filter(|&&late| awaits(late, next)).for_each(|&late| counts[late] -= 1);
            let earlier =
                Vec::from_iter(begun.iter().copied().filter(|&early| awaits(next, early)));
            begun.push(next);
            scope.spawn(move || {
                let failed =
                    earlier.into_iter().filter(|&early: &usize| !results[early].wait()).count();
                let may = failed == 0 || order == Order::NeededLast;
                results[next]
                    .set(may && work(&items[next]).map_err(|failure| error.set(failure)).is_ok())
            });
        }
    });
    first.into_inner().map_or(Ok(()), Err)
}
