//! How gateways and nodes speak to nodes: over TLS, with an order in one header that only they can write.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::response::Response;
use data_encoding::BASE64URL_NOPAD;
use firesteel_net::policy::Policy;
use firesteel_platform::{Signer, TOKEN_PREFIX};
use firesteel_server::extension::{ApiError, NODE_NAME, trust_nodes};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{Client, Error};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use ring::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::templates::Spec;

pub const HEADER: &str = "firesteel-cluster";
/// For a question that a node answers from its memory, or with one read of the store.
pub const BRIEF: Duration = Duration::from_secs(5);
/// A node closes a connection that is idle for 10 seconds.
const IDLE: Duration = Duration::from_secs(5);
const LONGEST_ANSWER: usize = 64 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Whose {
    pub tenant: String,
    /// An id or a name.
    pub name: String,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Serve the request if you hold this sandbox, and otherwise answer 421.
    IfHolding(Whose),
    /// Serve the request unless you are being drained. First get its image as the first of `sources` has it.
    IfOpen {
        image: Option<Whose>,
        sources: Vec<String>,
        /// With the hash that it is to have.
        template: Option<(Whose, String)>,
    },
    // The rest stand for the request.
    /// Gives its name and its report.
    Report,
    /// Gives a [`Holding`].
    Find(Whose),
    /// Take the sandbox from the store, now or once its lease has run out. Gives a [`Holding`].
    Rescue(Whose),
    /// Remember this node under the key, unless `keep` is set and you know another. Gives what you knew.
    Note {
        key: u64,
        node: Option<String>,
        keep: bool,
    },
    /// How many sandboxes the tenant has.
    Count(String),
    /// The image as a tar; 304 if it has this id, and 204 if you lack it.
    Image {
        image: Whose,
        unless: Option<String>,
    },
    /// Accept the [`Peers::pass`] for this tenant and policy.
    Admit(String, Policy),
    /// Gives the template.
    Build(Box<Spec>),
    RemoveTemplate(Whose),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Holding {
    Yes,
    No,
    /// It exists, and no node that has been asked may use it now.
    Pending,
}

pub struct Peers {
    client: Client<HttpsConnector<HttpConnector>, Body>,
    key: hmac::Key,
    orders: Signer,
}

fn derive(key: &hmac::Key, purpose: &str) -> [u8; 32] {
    hmac::sign(key, purpose.as_bytes()).as_ref().as_chunks().0[0]
}

impl Peers {
    /// `secrets` is a folder with `key` and `ca.crt`.
    pub fn open(secrets: &Path) -> Result<Self> {
        let (path, mut tcp) = (secrets.join("key"), HttpConnector::new());
        let text = fs_err::read(&path)?;
        ensure!(text.trim_ascii().len() >= 32, "{} needs at least 32 random bytes", path.display());
        let key = hmac::Key::new(hmac::HMAC_SHA256, text.trim_ascii());
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(BRIEF / 2));
        tcp.set_keepalive(Some(IDLE * 2));
        tcp.set_keepalive_interval(Some(IDLE / 2));
        let name = Arc::new(FixedServerNameResolver::new(NODE_NAME.try_into()?));
        let tls = HttpsConnector::new(tcp, trust_nodes(&secrets.join("ca.crt"))?, true, name);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE)
            .build(tls);
        Ok(Self { client, orders: Signer::new(&derive(&key, "orders")), key })
    }

    /// For preview URLs and E2B's access tokens, which so hold on every node.
    pub fn signing_key(&self) -> [u8; 32] {
        derive(&self.key, "previews")
    }

    /// The token with which a node moves a VM that has this policy to another.
    pub fn pass(&self, tenant: &str, policy: &Policy) -> String {
        let purpose = serde_json::json!(["move", tenant, policy]).to_string();
        format!("{TOKEN_PREFIX}{}", BASE64URL_NOPAD.encode(&derive(&self.key, &purpose)))
    }

    pub fn seal(&self, order: &Order) -> HeaderValue {
        let text = BASE64URL_NOPAD.encode(&serde_json::to_vec(order).expect("its keys are text"));
        format!("{}.{text}", self.orders.vouch(&text)).try_into().expect("it is ASCII")
    }

    pub fn unseal(&self, header: &HeaderValue) -> Option<Order> {
        let (tag, text) = header.to_str().ok()?.split_once('.')?;
        self.orders.has_vouched(text, tag).then_some(())?;
        serde_json::from_slice(&BASE64URL_NOPAD.decode(text.as_bytes()).ok()?).ok()
    }

    /// The request's URI is whole.
    pub async fn send(&self, request: Request) -> Result<Response, Error> {
        Ok(self.client.request(request).await?.map(Body::new))
    }

    pub async fn order(&self, address: &str, order: &Order) -> Result<Response> {
        let request = Request::get(format!("https://{address}/")).header(HEADER, self.seal(order));
        let response = self.send(request.body(Body::empty())?).await?;
        if response.status().as_u16() >= 400 {
            return Err(anyhow!(json::<ApiError>(response).await?));
        }
        Ok(response)
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        address: &str,
        order: &Order,
        patience: Duration,
    ) -> Result<T> {
        let asking = async { json(self.order(address, order).await?).await };
        let answer = async { tokio::time::timeout(patience, asking).await? };
        answer.await.with_context(|| format!("at the node {address}"))
    }
}

pub async fn bytes(body: Body) -> Result<axum::body::Bytes> {
    Ok(axum::body::to_bytes(body, LONGEST_ANSWER).await?)
}

pub async fn json<T: DeserializeOwned>(response: Response) -> Result<T> {
    Ok(serde_json::from_slice(&bytes(response.into_body()).await?)?)
}
