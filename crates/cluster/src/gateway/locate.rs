//! Finding the node of a sandbox, and giving it one if its own is lost.

use std::sync::Arc;

use axum::http::{Method, StatusCode};
use axum::response::Response;
use firesteel_proto::lock;
use firesteel_server::extension::{Answer, Code};
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;

use super::Gateway;
use super::forward::Call;
use super::members::Member;
use crate::hints::mark;
use crate::peers::{BRIEF, HEADER, Holding, Order, Whose};

/// How many nodes are asked at once.
pub const AT_ONCE: usize = 128;
/// How often a sandbox may move away from under one request.
const MOVES: usize = 3;

impl Whose {
    pub(super) fn key(&self) -> u64 {
        mark(&[&self.tenant, &self.name])
    }
}

impl Gateway {
    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        member: &Member,
        order: &Order,
    ) -> Option<T> {
        let answer = self.peers.ask(&member.live()?.address, order, BRIEF).await;
        // A node that has refused has at least been reached.
        let is_refusal =
            |error: &anyhow::Error| error.is::<firesteel_server::extension::ApiError>();
        answer.inspect_err(|error| _ = (!is_refusal(error)).then(|| member.suspect())).ok()
    }

    pub(super) async fn holding(&self, member: &Member, sandbox: &Whose) -> Option<Holding> {
        self.ask(member, &Order::Find(sandbox.clone())).await
    }

    /// Each key has one node that remembers where its sandbox has lately been put.
    pub(super) async fn note(
        &self,
        key: u64,
        node: Option<&Member>,
        keep: bool,
    ) -> Option<Arc<Member>> {
        let order = Order::Note { key, node: node.map(|it| it.name.clone()), keep };
        let known: Option<String> = self.ask(&*self.first_for(key).ok()?, &order).await?;
        lock(&self.members).get(&known?)
    }

    pub(super) fn remember(&'static self, key: u64, member: &Arc<Member>) {
        lock(&self.members).saw(key, Some(member));
        let member = member.clone();
        tokio::spawn(async move { self.note(key, Some(&member), false).await });
    }

    /// Asks the likely nodes, then all, and then the store. It gives nothing if there is no such sandbox.
    pub(super) async fn search(&'static self, sandbox: &Whose) -> Answer<Option<Arc<Member>>> {
        let key = sandbox.key();
        let guess = lock(&self.members).guess(key);
        let likely = [self.note(key, None, true).await, guess];
        for member in likely.iter().flatten() {
            if self.holding(member, sandbox).await == Some(Holding::Yes) {
                lock(&self.members).saw(key, Some(member));
                return Ok(Some(member.clone()));
            }
        }
        let ask = |it: Arc<Member>| async move { (self.holding(&it, sandbox).await, it) };
        let (mut answers, mut doubt, mut paused) =
            (stream::iter(self.live()).map(ask).buffer_unordered(AT_ONCE), None, None);
        while let Some((answer, member)) = answers.next().await {
            match answer {
                Some(Holding::Yes) => {
                    self.remember(key, &member);
                    return Ok(Some(member));
                }
                Some(Holding::No) => {}
                Some(Holding::Pending) => paused = Some(member),
                None => doubt = Some(member.unreachable()),
            }
        }
        if let Some(Member { name, .. }) = paused.as_deref() {
            let reason = format!("it is paused, since its node, {name}, has lost its lease");
            return Err(Code::Unreachable.saying(reason));
        }
        // The store knows it by its id.
        let listed = |member: &Arc<Member>| {
            let is_it = |(tenant, it): &(String, crate::report::Listed)| {
                *tenant == sandbox.tenant && [&it.id, &it.name].contains(&&sandbox.name)
            };
            Some((member.residents().into_iter().find(is_it)?.1, member.unreachable()))
        };
        let (listed, lost) = self.all().iter().filter(|it| !it.is_live()).find_map(listed).unzip();
        let id = Whose { name: listed.map_or(sandbox.name.clone(), |it| it.id), ..sandbox.clone() };
        let unlisted = |it: &&Arc<Member>| {
            let report = it.report();
            let mut all = report.listed().map(|it| it.1);
            !it.is_live() && !all.any(|it| [&it.id, &it.name].contains(&&sandbox.name))
        };
        let doubt =
            lost.or(likely.iter().flatten().find(unlisted).map(|it| it.unreachable())).or(doubt);
        match self.rescue(&id).await? {
            (Holding::Yes, member) => {
                self.remember(key, &member);
                Ok(Some(member))
            }
            (Holding::No, _) => doubt.map_or(Ok(None), Err),
            (Holding::Pending, _) => {
                Err(doubt.unwrap_or_else(|| Code::Unreachable.saying("its node is unreachable")))
            }
        }
    }

    async fn rescue(&self, sandbox: &Whose) -> Answer<(Holding, Arc<Member>)> {
        let (member, order) = (self.rescuer(sandbox.key())?, Order::Rescue(sandbox.clone()));
        let answer = self.peers.ask(&member.report().address, &order, BRIEF * 12).await;
        let failed =
            |error| Code::Unreachable.saying(format_args!("cannot look in the store: {error:#}"));
        Ok((answer.map_err(failed)?, member))
    }

    /// Finds other nodes for what a node whose Lease has lapsed had in the store. Says whether all have one.
    pub(super) async fn rescue_all(&'static self, lost: &Arc<Member>) -> bool {
        let rescue = |(tenant, listed): (String, crate::report::Listed)| async move {
            let sandbox = Whose { tenant, name: listed.id };
            let guess = lock(&self.members).guess(sandbox.key());
            // If it answers, it keeps all but those that it has had to pause.
            if self.holding(lost, &sandbox).await == Some(Holding::Yes) {
                return false;
            }
            let is_settled = match guess.filter(|it| it.name != lost.name) {
                Some(other) if self.holding(&other, &sandbox).await == Some(Holding::Yes) => true,
                _ => match self.rescue(&sandbox).await {
                    Ok((Holding::Yes, member)) => {
                        self.remember(sandbox.key(), &member);
                        true
                    }
                    answer => matches!(answer, Ok((Holding::No, _))),
                },
            };
            is_settled.then(|| lost.has_lost(sandbox.name)).is_some()
        };
        let stowed = Vec::from_iter(lost.residents().into_iter().filter(|it| it.1.is_stowed));
        let outcomes: Vec<bool> =
            stream::iter(stowed).map(rescue).buffer_unordered(8).collect().await;
        !outcomes.contains(&false)
    }

    /// Passes a request on to the node of its sandbox.
    pub(super) async fn to_sandbox(
        &'static self,
        sandbox: Whose,
        call: &mut Call,
    ) -> Answer<Response> {
        let (order, mut guess) =
            (Order::IfHolding(sandbox.clone()), lock(&self.members).guess(sandbox.key()));
        if let Some(member) = guess.clone().filter(|_| !call.can_repeat()) {
            let is_there = self.holding(&member, &sandbox).await == Some(Holding::Yes);
            guess = guess.filter(|_| is_there);
        }
        for _ in 0..=MOVES {
            let member = match guess.take().filter(|it| it.is_live()) {
                Some(member) => member,
                None if let Some(found) = self.search(&sandbox).await? => found,
                // Any node says so, in the words that the route's clients expect.
                None => return Ok(self.send(&*self.first_for(sandbox.key())?, call, None).await?),
            };
            let response = match self.send(&member, call, Some(&order)).await {
                Err(lost)
                    if call.can_repeat() && (!lost.was_sent || call.head.method == Method::GET) =>
                {
                    continue;
                }
                outcome => outcome?,
            };
            let has_moved = match response.status() {
                StatusCode::MISDIRECTED_REQUEST => response.headers().contains_key(HEADER),
                StatusCode::NOT_FOUND | StatusCode::CONFLICT => {
                    self.holding(&member, &sandbox).await == Some(Holding::No)
                }
                _ => false,
            };
            match has_moved {
                false => return Ok(response),
                true if call.can_repeat() => lock(&self.members).saw(sandbox.key(), None),
                true => break,
            }
        }
        Err(Code::Unreachable.saying("the sandbox is moving; try again"))
    }
}
