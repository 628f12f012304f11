//! The events of all nodes, as one stream.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use firesteel_platform::{Scope, Token};
use firesteel_server::extension::{Answer, Code};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::Gateway;
use super::forward::Head;
use super::members::Member;

const TICK: Duration = Duration::from_secs(1);
const TICKS_OF_SILENCE: u32 = 15;

fn id_of(event: &[u8]) -> Option<u64> {
    str::from_utf8(event).ok()?.lines().find_map(|it| it.strip_prefix("id: ")?.parse().ok())
}

impl Gateway {
    /// An event's id is its time, so every node can carry on from any other's.
    pub(super) async fn events(&'static self, token: &Token, head: &Head) -> Answer<Response> {
        token.grant.require(Scope::Read)?;
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let given = head.header("last-event-id").map(String::from).or(head.query("after"));
        let start = given.map_or(Ok(now()), |it| it.parse());
        let start =
            start.map_err(|_| Code::InvalidRequest.saying("the last event's id is no number"))?;
        let (mut head, (sender, mut events)) = (head.get("/v1/events".into()), mpsc::channel(64));
        head.headers.remove("last-event-id");
        let opening = Bytes::from(format!("id: {start}\n\n"));
        tokio::spawn(async move {
            let (mut followed, mut since) = (BTreeSet::new(), start);
            for tick in 1.. {
                if sender.is_closed() || self.token(&head).is_err() {
                    return drop(
                        sender.send(Err(std::io::Error::other("the token has lapsed"))).await,
                    );
                }
                for member in self.live().into_iter().filter(|it| followed.insert(it.name.clone()))
                {
                    let (head, sender) = (head.clone(), sender.clone());
                    tokio::spawn(async move {
                        tokio::select! {
                            () = self.follow(member, head, since, &sender) => {}
                            () = sender.closed() => {}
                        }
                    });
                }
                if tick % TICKS_OF_SILENCE == 0 {
                    _ = sender.try_send(Ok(":\n\n".into()));
                }
                since = now();
                tokio::time::sleep(TICK).await;
            }
        });
        let all = stream::iter([Ok(opening)])
            .chain(stream::poll_fn(move |context| events.poll_recv(context)));
        let headers =
            [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        Ok((headers, Body::from_stream(all)).into_response())
    }

    async fn follow(
        &self,
        member: Arc<Member>,
        head: Head,
        mut last: u64,
        sender: &mpsc::Sender<std::io::Result<Bytes>>,
    ) {
        loop {
            let mut call = head.get(format!("/v1/events?after={last}")).with(Body::empty());
            if member.is_live()
                && let Ok(response) = self.send(&member, &mut call, None).await
                && response.status().is_success()
            {
                let (mut chunks, mut text) = (response.into_body().into_data_stream(), Vec::new());
                while let Some(Ok(chunk)) = chunks.next().await {
                    text.extend(chunk);
                    while let Some(end) = text.windows(2).position(|it| it == b"\n\n") {
                        let event = Vec::from_iter(text.drain(..end + 2));
                        // The node's own opening has no later id.
                        if let Some(id) = id_of(&event).filter(|&id| id > last) {
                            last = id;
                            _ = sender.send(Ok(event.into())).await;
                        }
                    }
                }
            }
            tokio::time::sleep(TICK).await;
        }
    }
}
