//! Bounds the requests that a tenant has at once, so that none takes all of the server's threads.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use firesteel_proto::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Answer, Code};

/// For each tenant's callers, and again for its previews.
const MOST_AT_ONCE: usize = 1024;

pub type Seat = Arc<OwnedSemaphorePermit>;

tokio::task_local! {
    /// That of the request in hand.
    pub static SEAT: Seat;
}

#[derive(Default)]
pub struct Seats(Mutex<HashMap<(String, bool), Arc<Semaphore>>>);

impl Seats {
    pub fn take(&self, tenant: &str, for_preview: bool) -> Answer<Seat> {
        let seats = lock(&self.0)
            .entry((tenant.into(), for_preview))
            .or_insert_with(|| Semaphore::new(MOST_AT_ONCE).into())
            .clone();
        seats.try_acquire_owned().map(Arc::new).map_err(|_| {
            Code::TooManyRequests
                .saying(format_args!("a tenant has at most {MOST_AT_ONCE} requests at once"))
        })
    }
}

/// Starts work that waits on a thread of its own. It keeps its seat even if the caller goes away.
pub fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> tokio::task::JoinHandle<T> {
    let seat = SEAT.try_with(Seat::clone);
    tokio::task::spawn_blocking(move || (work(), seat).0)
}

/// The same, and waits for it. If the caller has gone, its result is dropped.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Answer<T> {
    Ok(spawn(work).await.map_err(|error| Code::Internal.saying(error))??)
}
