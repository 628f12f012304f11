//! What stays on the node where it was made: snapshots, volumes, images, code disks, pools and stacks.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use axum::body::Body;
use axum::http::{Method, StatusCode, header};
use axum::response::Response;
use firesteel_platform::{Scope, Token};
use firesteel_server::escape;
use firesteel_server::extension::{Answer, Code, arriving, blocking, download, reader};
use futures_util::future::join_all;

use super::Gateway;
use super::forward::{Call, Head};
use super::members::Member;
use crate::hints::mark;
use crate::peers::Whose;
use crate::report::stock;

/// How many nodes get each code disk.
const COPIES: usize = 16;

impl Gateway {
    /// The live nodes that have it, in the tenant's order. The caller's own token asks.
    pub(super) async fn holders(
        &'static self,
        kind: &str,
        thing: &Whose,
        head: &Head,
    ) -> Answer<Vec<Arc<Member>>> {
        let mut head = head.get(format!("/v1/{kind}/{}", escape(&thing.name)));
        if let Some(Ok(key)) = head.header("x-api-key").map(|it| format!("Bearer {it}").parse()) {
            head.headers.entry(header::AUTHORIZATION).or_insert(key);
        }
        let (mut holders, mut silent) = (Vec::new(), None);
        for (member, answer) in
            self.send_to_all(self.order_for(mark(&[&thing.tenant])), &head).await
        {
            match answer.map(|it| it.0.status()) {
                Some(StatusCode::OK) => holders.push(member),
                Some(status)
                    if !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS => {}
                _ => silent = Some(member),
            }
        }
        // Otherwise an empty volume would be made in the place of one that is only out of reach.
        let volume = stock("volume", &thing.tenant, &thing.name);
        let has_it = |it: &Arc<Member>| {
            kind == "volumes" && !it.is_live() && it.report().stock.contains(&volume)
        };
        match self.all().into_iter().find(has_it).or(silent) {
            Some(member) if holders.is_empty() => Err(member.unreachable()),
            _ => Ok(holders),
        }
    }

    pub(super) async fn to_holder(
        &'static self,
        kind: &str,
        thing: &Whose,
        call: &mut Call,
    ) -> Answer<Response> {
        let holders = self.holders(kind, thing, &call.head).await?;
        if kind == "images" && call.head.method == Method::DELETE {
            for copy in holders.iter().skip(1) {
                let response = self.send(copy, call, None).await?;
                if !response.status().is_success() {
                    return Ok(response);
                }
            }
        }
        let first = holders.first().cloned().map_or_else(|| self.home(&thing.tenant), Ok)?;
        Ok(self.send(&first, call, None).await?)
    }

    /// One that has the name refuses, and a clone is made beside its source.
    pub(super) async fn create_volume(
        &'static self,
        tenant: &str,
        call: &mut Call,
    ) -> Answer<Response> {
        let wish = call.json().await?;
        for name in ["name", "from"].into_iter().filter_map(|field| wish[field].as_str()) {
            let volume = Whose { tenant: tenant.into(), name: name.into() };
            if let Some(holder) = self.holders("volumes", &volume, &call.head).await?.first() {
                return Ok(self.send(holder, call, None).await?);
            }
        }
        Ok(self.send(&*self.home(tenant)?, call, None).await?)
    }

    pub(super) async fn snapshot(
        &'static self,
        sandbox: Whose,
        call: &mut Call,
    ) -> Answer<Response> {
        if let Some(name) = call.json().await?["name"].as_str() {
            let snapshot = Whose { name: name.into(), ..sandbox.clone() };
            // Its own node can tell a name that is taken from a request that has come again.
            if let Some(holder) = self.holders("snapshots", &snapshot, &call.head).await?.first()
                && self.search(&sandbox).await?.is_some_and(|it| it.name != holder.name)
            {
                return Err(Code::NameTaken.saying(format_args!("a snapshot named {name} exists")));
            }
        }
        self.to_sandbox(sandbox, call).await
    }

    /// The nodes that get a tenant's code disks.
    pub(super) fn shelves(&self, tenant: &str) -> Vec<Arc<Member>> {
        self.order_for(mark(&[tenant])).into_iter().take(COPIES).collect()
    }

    /// The same content has the same id on each.
    pub(super) async fn spread(&'static self, token: &Token, call: &mut Call) -> Answer<Response> {
        token.grant.require(Scope::Run)?;
        let mut upload = reader(arriving(call.take_body(), self.config.max_upload)?);
        let spool = blocking(move || {
            let mut file = tempfile::tempfile()?;
            Ok(std::io::copy(&mut upload, &mut file).map(|_| Arc::new(file))?)
        });
        let (file, head) = (spool.await?, &call.head);
        let send = |member: Arc<Member>| {
            let file = file.clone();
            async move {
                let body: Body = download((), move |output| pour(&file, output)).await?.into_body();
                Answer::Ok(self.send(&member, &mut head.clone().with(body), None).await?)
            }
        };
        let mut answers = join_all(self.shelves(&token.tenant).into_iter().map(send)).await;
        answers.sort_by_key(|it| it.as_ref().is_ok_and(|it| it.status().is_success()));
        answers.pop().unwrap_or_else(|| Err(Code::Unreachable.saying("no node can be reached")))
    }
}

fn pour(file: &std::fs::File, output: &mut dyn Write) -> anyhow::Result<()> {
    let (mut chunk, mut at) = (vec![0; 256 << 10], 0);
    while let length @ 1.. = file.read_at(&mut chunk, at)? {
        output.write_all(&chunk[..length])?;
        at += length as u64;
    }
    Ok(())
}
