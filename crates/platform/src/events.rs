//! What has lately happened to a tenant's sandboxes.

use std::collections::VecDeque;
use std::time::SystemTime;

use serde::Serialize;
use tokio::sync::watch;
use utoipa::ToSchema;

const KEPT: usize = 10_000;

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Event {
    /// Its time, in microseconds since the Unix epoch. Each is above the one before.
    pub id: u64,
    /// A status, `removed`, `expired`, or `moved` to another server. After `gap`, some events are missing.
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub sandbox: Option<String>,
    pub name: Option<String>,
}

struct Recent {
    events: VecDeque<Event>,
    /// Every event after this id is here.
    floor: u64,
}

pub struct Events(watch::Sender<Recent>);

pub fn microseconds_now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

impl Recent {
    fn last(&self) -> u64 {
        self.events.back().map_or(self.floor, |it| it.id)
    }
}

impl Events {
    pub(crate) fn new() -> Self {
        Self(watch::Sender::new(Recent { events: VecDeque::new(), floor: microseconds_now() }))
    }

    pub(crate) fn add(&self, kind: &'static str, sandbox: &str, name: &str) {
        self.0.send_modify(|recent| {
            let id = microseconds_now().max(recent.last() + 1);
            recent.events.push_back(Event {
                id,
                kind,
                sandbox: Some(sandbox.into()),
                name: Some(name.into()),
            });
            if recent.events.len() > KEPT {
                recent.floor = recent.events.pop_front().map_or(id, |it| it.id);
            }
        });
    }

    pub(crate) fn is_followed(&self) -> bool {
        !self.0.is_closed()
    }

    pub fn last(&self) -> u64 {
        self.0.borrow().last()
    }

    /// Waits for the event that follows `id`.
    pub async fn after(&self, id: u64) -> Event {
        let mut changes = self.0.subscribe();
        let recent =
            changes.wait_for(|recent| recent.last() > id).await.expect("the sender is here");
        match id < recent.floor {
            true => Event { id: recent.floor, kind: "gap", sandbox: None, name: None },
            false => recent.events[recent.events.partition_point(|it| it.id <= id)].clone(),
        }
    }
}
